//! The operation behind KL divergence: two heads side by side, so that no row of logits is ever stored whole.

use super::{Score, Tally, Value};

/// Runs two [`Score`]s of one vocabulary, and reduces the difference of their logits to a [`Gap`] for each scored row.
///
/// Slabs are taken as by a score, and their size does not change the bits. Equal heads on equal inputs give equal
/// tallies and a gap of exactly 0.
#[derive(Clone, Debug)]
pub struct Contrast {
    pub tested: Score,
    pub base: Score,
    pub output: Value,
}

/// A row of [`Contrast`]'s wide output.
#[derive(Clone, Copy, Debug, PartialEq, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
pub struct Gap {
    /// The base's largest logit.
    pub max: f32,
    /// `Σ exp(base - max) * (base - tested)`.
    pub sum: f32,
}

impl Gap {
    pub const WIDTH: usize = 2;

    /// KL(base ‖ tested) in nats. Rounding can leave it some 1e-7 below 0.
    pub fn divergence(&self, tested: &Tally, base: &Tally) -> f64 {
        let normalisers =
            f64::from(tested.max) - f64::from(base.max) + (f64::from(tested.sum) / f64::from(base.sum)).ln();
        f64::from(self.sum) / f64::from(base.sum) + normalisers
    }
}
