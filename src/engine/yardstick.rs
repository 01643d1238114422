//! Measures how fast this machine can compute and move memory, for a profile to be read against.

use std::hint::black_box;
use std::time::Instant;

use anyhow::Result;
use fearless_simd::dispatch;
use fearless_simd::prelude::*;
use fearless_simd_macros::simd;
use serde::Serialize;

use crate::backend::Device;
use crate::program::Format;

/// More than caches hold.
const COPY_BYTES: usize = 256 << 20;

#[derive(Clone, Copy, Debug, Serialize)]
pub struct Yardstick {
    pub operations_per_second: f64,
    /// Read plus written.
    pub bytes_per_second: f64,
    pub method: &'static str,
}

/// The best rate of a few tries of `work`, which returns how much it did.
fn best_rate(mut work: impl FnMut() -> f64) -> f64 {
    let rate = |_| {
        let start = Instant::now();
        work() / start.elapsed().as_secs_f64()
    };
    (0..4).map(rate).fold(0.0, f64::max)
}

fn on_threads<T: Send>(inputs: impl Iterator<Item = T>, work: impl Fn(T) -> f64 + Sync) -> f64 {
    std::thread::scope(|scope| {
        let threads: Vec<_> = inputs.map(|input| scope.spawn(|| work(input))).collect();
        threads.into_iter().map(|thread| thread.join().expect("a measurement does not panic")).sum()
    })
}

/// Keeps enough independent sums in registers to hide the latency of a multiply-add. Returns the operations done.
#[simd]
fn multiply_add<S: Simd>(simd: S) -> f64 {
    const SUMS: usize = 12;
    const ROUNDS: usize = 1 << 22;
    let factor = S::f32s::splat(simd, black_box(0.5));
    let mut sums = black_box([factor; SUMS]);
    for _ in 0..ROUNDS {
        for sum in &mut sums {
            *sum = sum.mul_add(factor, factor);
        }
    }
    black_box(sums);
    (2 * ROUNDS * SUMS * S::f32s::LEN) as f64
}

impl Yardstick {
    pub(super) fn of_cpu(threads: usize) -> Self {
        let compute = |_| dispatch!(crate::simd::level(), simd => multiply_add(simd));
        let mut memory = vec![1u8; 2 * COPY_BYTES];
        let copy = |own: &mut [u8]| {
            own.copy_within(..own.len() / 2, own.len() / 2);
            black_box(own).len() as f64
        };
        Self {
            operations_per_second: best_rate(|| on_threads(0..threads, compute)),
            bytes_per_second: best_rate(|| on_threads(memory.chunks_mut((2 * COPY_BYTES).div_ceil(threads)), copy)),
            method: "F32 multiply-adds in registers, which integer products can pass, and a copy in main memory",
        }
    }

    /// The vendor's dense product is the accepted yardstick on a GPU, and the run has timed it already.
    pub(super) fn of_gpu(device: &Device, fastest_product: f64) -> Result<Self> {
        let bytes = COPY_BYTES.min(device.limit / 2);
        let (from, to, mut copied) = (device.allocate(bytes)?, device.allocate(bytes)?, Ok(()));
        let bytes_per_second = best_rate(|| {
            copied = device.copy_from(device, &from, &to, Format::Wide);
            2.0 * bytes as f64
        });
        let method = "the fastest product of the run, and a copy on the device";
        copied.map(|()| Self { operations_per_second: fastest_product, bytes_per_second, method })
    }
}
