//! The name under which a run's work is kept: a hash of all that decides what the run emits.
//!
//! Weights count by their content, so work follows a model to another path or machine, and never outlives a change.

use std::hash::Hash;

use anyhow::Result;
use rayon::prelude::*;
use xxhash_rust::xxh3::{Xxh3, xxh3_128};

use super::Run;
use crate::commands::Runner;
use crate::engine::Exchange;
use crate::gguf::Tensor;
use crate::program::Op;

/// Stays in a core's cache between reading and hashing.
const PIECE_BYTES: usize = 512 << 10;

pub(super) fn of(run: &Run) -> Result<String> {
    let (plan, mut hash) = (run.plan, Xxh3::new());
    // The program holds every setting that changes the model's arithmetic.
    format!("{} {:?} {:?}", env!("CARGO_PKG_VERSION"), run.runner.settings.hardware.precision, plan.program)
        .hash(&mut hash);
    plan.samples.hash(&mut hash);
    for (step, own) in plan.program.steps.iter().enumerate() {
        run.runner.machine.capacities()[plan.device_of(0, step)].sizes.arithmetic().hash(&mut hash);
        let Op::Feed(value) = own.op else { continue };
        for sample in 0..plan.samples.len() {
            let mut values = vec![0.0; plan.length(value, sample)];
            run.observer.feed(&Exchange { step, value, samples: sample..sample + 1 }, &mut values)?;
            hash.update(bytemuck::cast_slice(&values));
        }
    }
    let tensors = plan.program.tensors();
    let contents: Vec<_> = tensors.par_iter().map(|tensor| content(run.runner, tensor)).collect::<Result<_>>()?;
    contents.hash(&mut hash);
    Ok(format!("{:032x}", hash.digest128()))
}

fn content(runner: &Runner, tensor: &Tensor) -> Result<Vec<u128>> {
    let piece = |buffer: &mut Vec<u8>, start: usize| {
        runner.monitor.goes_on()?;
        buffer.resize(PIECE_BYTES.min(tensor.size() - start), 0);
        tensor.read_at(start, buffer).map(|()| xxh3_128(buffer))
    };
    (0..tensor.size()).into_par_iter().step_by(PIECE_BYTES).map_init(Vec::new, piece).collect()
}
