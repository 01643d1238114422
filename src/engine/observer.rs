//! What a run tells its caller while it goes, and asks of it.

use std::ops::Range;
use std::sync::Arc;

use anyhow::{Result, bail};

use super::{NonFinite, Peak};
use crate::gguf::Tensor;
use crate::program::Value;

/// An `Emit` or `Feed` step meeting some samples.
#[derive(Clone, Debug)]
pub struct Exchange {
    /// Indexes the steps of [`Plan::program`](crate::placement::Plan::program).
    pub step: usize,
    pub value: Value,
    pub samples: Range<usize>,
}

#[derive(Clone, Copy, Debug)]
pub struct Progress {
    /// Of the whole run's arithmetic; it only grows.
    pub fraction: f64,
    /// The layer that a wave has just left; None for the embedding and the head.
    pub layer: Option<usize>,
}

/// A wave that has been through the steps before `step`, with every value finite.
pub struct Passed<'a> {
    pub samples: Range<usize>,
    pub step: usize,
    /// Gives those of the run so far, which include this wave's.
    pub peaks: &'a dyn Fn() -> Vec<Peak>,
}

/// The error with which an observer ends a run and still gets its [`Outcome`](super::Outcome).
#[derive(Debug, thiserror::Error)]
#[error("the run was stopped")]
pub struct Stop;

/// The run's threads call these, several at a time. Waves may finish in any order. An error ends the run with that error.
pub trait Observer: Sync {
    /// The value's rows for these samples, one sample after another.
    fn emit(&self, from: &Exchange, values: &[f32]) -> Result<()>;

    /// Whether to read these rows from the device and call [`Self::emit`].
    fn wants(&self, _from: &Exchange) -> bool {
        true
    }

    /// Fills in the same for a `Feed` step.
    fn feed(&self, _to: &Exchange, _values: &mut [f32]) -> Result<()> {
        bail!("the program takes values from the host, but nothing supplies them")
    }

    /// Called at least at the end of each layer, and of the program.
    fn passed(&self, _wave: &Passed) -> Result<()> {
        Ok(())
    }

    /// These samples have been through the whole program, and what they emitted can be trusted, but for those in `bad`.
    /// That is empty unless the run keeps going.
    fn finished(&self, _samples: Range<usize>, _bad: &[NonFinite]) -> Result<()> {
        Ok(())
    }

    fn progress(&self, _progress: Progress) {}

    /// Whether to call [`Self::weights`].
    fn wants_weights(&self) -> bool {
        false
    }

    /// Whole stored rows (interleaved groups of them) from byte `offset` of a tensor, on a thread that computes nothing.
    /// A finished run has shown each row of each of [`Plan::tensors`](crate::placement::Plan::tensors) exactly once,
    /// used or not, and has read those that it uses no more often for that.
    fn weights(&self, _tensor: &Arc<Tensor>, _offset: usize, _bytes: &[u8]) -> Result<()> {
        Ok(())
    }
}
