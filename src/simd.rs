//! The choice of instruction set, and the few vector functions that the others are written with.

use std::sync::LazyLock;

use fearless_simd::prelude::*;
use fearless_simd::{Level, f32x16, i32x16};

pub const LANES: usize = 16;

/// One value of each of 16 rows.
pub type Lanes = [f32; LANES];

/// `GPERPLEXITY_SIMD=avx2` or `avx-vnni` holds the processor to that, to time or test those paths.
#[cfg(target_arch = "x86_64")]
static LIMIT: LazyLock<String> = LazyLock::new(|| std::env::var("GPERPLEXITY_SIMD").unwrap_or_default());

/// The best level that the processor has.
pub fn level() -> Level {
    static LEVEL: LazyLock<Level> = LazyLock::new(|| {
        #[cfg(target_arch = "x86_64")]
        if matches!(LIMIT.as_str(), "avx2" | "avx-vnni") {
            return Level::new().as_avx2().map_or(Level::new(), Level::Avx2);
        }
        Level::new()
    });
    *LEVEL
}

/// Whether the level is AVX2, and has the integer products of AVX-VNNI.
pub fn has_avx_vnni() -> bool {
    match level() {
        #[cfg(target_arch = "x86_64")]
        Level::Avx2(_) => *LIMIT != "avx2" && is_x86_feature_detected!("avxvnni"),
        _ => false,
    }
}

/// The name of the instruction set in use.
pub fn instruction_set() -> &'static str {
    match level() {
        #[cfg(target_arch = "x86_64")]
        Level::Avx512(_) => "AVX-512 VNNI",
        #[cfg(target_arch = "x86_64")]
        Level::Avx2(_) if has_avx_vnni() => "AVX-VNNI",
        #[cfg(target_arch = "x86_64")]
        Level::Avx2(_) => "AVX2",
        _ if cfg!(target_arch = "x86_64") => "SSE",
        _ if cfg!(target_arch = "aarch64") => "NEON",
        _ => "scalar",
    }
}

/// Defines plain functions whose bodies are compiled for each instruction set, with its token under the given name.
macro_rules! vectorized {
    ($($(#[$meta:meta])* $visibility:vis fn $name:ident($simd:ident; $($argument:ident: $kind:ty),* $(,)?) $(-> $result:ty)? $body:block)*) => {$(
        $(#[$meta])*
        $visibility fn $name($($argument: $kind),*) $(-> $result)? {
            #[inline(always)]
            fn generic<S: fearless_simd::Simd>($simd: S, $($argument: $kind),*) $(-> $result)? $body
            fearless_simd::dispatch!($crate::simd::level(), simd => generic(simd, $($argument),*))
        }
    )*};
}
pub(crate) use vectorized;

/// Repeats a block for each listed value, or for all below 16 or a constant of up to 4. Vectors in an array stay in
/// registers only if every loop over it is unrolled, and the compiler gives up on the larger ones.
macro_rules! unrolled {
    ($name:ident in [$($value:literal),*] $body:block) => {{$({
        let $name: usize = $value;
        $body
    })*}};
    ($name:ident < 16 $body:block) => {
        $crate::simd::unrolled!($name in [0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15] $body)
    };
    ($name:ident < $end:ident $body:block) => {
        $crate::simd::unrolled!($name in [0, 1, 2, 3] { if $name < $end $body })
    };
}
pub(crate) use unrolled;

/// The values from `at` on, with `padding` past the end.
#[inline(always)]
pub fn load_or<S: Simd>(simd: S, values: &[f32], at: usize, padding: f32) -> f32x16<S> {
    #[cold]
    fn padded(values: &[f32], at: usize, padding: f32) -> [f32; LANES] {
        std::array::from_fn(|lane| values.get(at + lane).copied().unwrap_or(padding))
    }
    match values.get(at..at + LANES) {
        Some(whole) => f32x16::from_slice(simd, whole),
        None => padded(values, at, padding).simd_into(simd),
    }
}

#[inline(always)]
pub fn load<S: Simd>(simd: S, values: &[f32], at: usize) -> f32x16<S> {
    load_or(simd, values, at, 0.0)
}

/// Stores as many lanes as fit from `at` on.
#[inline(always)]
pub fn store<S: Simd>(vector: f32x16<S>, values: &mut [f32], at: usize) {
    #[cold]
    fn partial(lanes: [f32; LANES], values: &mut [f32]) {
        values.copy_from_slice(&lanes[..values.len()]);
    }
    match values.get_mut(at..at + LANES) {
        Some(whole) => vector.store_slice(whole),
        None => partial(vector.to_array(), &mut values[at..]),
    }
}

/// The starts of the vectors that cover `length` values.
#[inline(always)]
pub fn vectors(length: usize) -> impl Iterator<Item = usize> {
    (0..length.div_ceil(LANES)).map(|index| index * LANES)
}

/// Swaps the indices of vectors and lanes.
#[inline(always)]
pub fn transposed<S: Simd>(mut block: [f32x16<S>; LANES]) -> [f32x16<S>; LANES] {
    // Each round is a perfect shuffle of all values.
    unrolled!(_round in [0, 1, 2, 3] {
        let before = block;
        unrolled!(index in [0, 1, 2, 3, 4, 5, 6, 7] {
            (block[2 * index], block[2 * index + 1]) = before[index].interleave(before[index + LANES / 2]);
        });
    });
    block
}

vectorized! {
    /// `out[index][lane] = rows[lane][index]`.
    pub fn to_lanes(simd; rows: [&[f32]; LANES], out: &mut [Lanes]) {
        let (whole, rest) = out.as_chunks_mut::<LANES>();
        for (step, out) in whole.iter_mut().enumerate() {
            let mut block = [f32x16::splat(simd, 0.0); LANES];
            unrolled!(lane < 16 { block[lane] = f32x16::load_array_ref(simd, &rows[lane].as_chunks().0[step]) });
            let block = transposed(block);
            unrolled!(index < 16 { block[index].store_array(&mut out[index]) });
        }
        for (index, out) in (whole.len() * LANES..).zip(rest) {
            *out = rows.map(|row| row[index]);
        }
    }

    /// `rows[lane][index] = lanes[index][lane]`, as far as each row goes in whole vectors.
    pub fn to_rows(simd; lanes: &[Lanes], rows: [&mut [f32]; LANES]) {
        for (step, lanes) in lanes.as_chunks::<LANES>().0.iter().enumerate() {
            let mut block = [f32x16::splat(simd, 0.0); LANES];
            unrolled!(index < 16 { block[index] = f32x16::load_array_ref(simd, &lanes[index]) });
            let block = transposed(block);
            unrolled!(lane < 16 {
                if let Some(out) = rows[lane].as_chunks_mut().0.get_mut(step) {
                    block[lane].store_array(out);
                }
            });
        }
    }
}

/// Combines all lanes of each of four vectors, into the first four lanes. That is quicker than one by one.
#[inline(always)]
pub fn reduce_four<S: Simd, V: SimdBase<S>>(vectors: [V; 4], combine: impl Fn(V, V) -> V) -> V {
    let [(a, b), (c, d)] = [vectors[0].deinterleave(vectors[1]), vectors[2].deinterleave(vectors[3])];
    let (mut even, mut odd) = combine(a, b).deinterleave(combine(c, d));
    unrolled!(_round in [0, 1] { (even, odd) = combine(even, odd).deinterleave(combine(even, odd)) });
    combine(even, odd)
}

/// Adding this leaves the nearest integer in the low bits of the sum.
pub const ROUNDER: f32 = 12_582_912.0;

/// The bits of the absolute values. As integers they order like magnitudes, with NaN above infinity.
#[inline(always)]
pub fn magnitude_bits<S: Simd>(x: f32x16<S>) -> i32x16<S> {
    x.bitcast::<i32x16<S>>() & i32::MAX
}

/// `e^x` within 3e-7, relative. It saturates at `e^-87` and `e^87`, and NaN stays NaN.
#[inline(always)]
pub fn exp<S: Simd>(simd: S, x: f32x16<S>) -> f32x16<S> {
    let splat = |value: f32| f32x16::splat(simd, value);
    // On x86 these return their second operand if it is NaN, and elsewhere they return NaN.
    let x = splat(87.0).min(splat(-87.0).max(x));
    let shifted = x.mul_add(std::f32::consts::LOG2_E, ROUNDER);
    let power = shifted - ROUNDER;
    let rest = power.mul_add(2.121_944_4e-4, power.mul_add(-0.693_359_4, x));
    let mut series = splat(1.394_858_1e-3);
    for coefficient in [8.375_126e-3, 4.166_621_8e-2, 0.166_664_15, 0.5, 1.0, 1.0] {
        series = series.mul_add(rest, coefficient);
    }
    series * ((shifted.bitcast::<i32x16<S>>() + 127) << 23).bitcast::<f32x16<S>>()
}

/// `numerator / (1 + e^-x)`.
#[inline(always)]
pub fn times_sigmoid<S: Simd>(simd: S, numerator: f32x16<S>, x: f32x16<S>) -> f32x16<S> {
    numerator / (exp(simd, -x) + 1.0)
}

/// Starts to bring a cache line into the second-level cache.
#[inline(always)]
pub fn prefetch(_address: *const f32) {
    // SAFETY: a prefetch reads nothing and cannot fault, whatever the address.
    #[cfg(target_arch = "x86_64")]
    unsafe {
        std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T1 }>(_address.cast());
    }
}

/// The same for the first-level cache.
#[inline(always)]
pub fn prefetch_near(_address: *const f32) {
    // SAFETY: as above.
    #[cfg(target_arch = "x86_64")]
    unsafe {
        std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T0 }>(_address.cast());
    }
}

/// [`prefetch`] for all of a slice, or for none if there is none.
#[inline(always)]
pub fn prefetch_all(values: Option<&[f32]>) {
    values.unwrap_or_default().chunks(LANES).for_each(|line| prefetch(line.as_ptr()));
}
