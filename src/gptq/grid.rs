//! Chooses the scale of one group of many rows, by rounding the group under each of several scales.
//!
//! Each trial feeds its errors forward within the group, so its loss is the true one, and the best of a few dozen is
//! well below their mean. Arrays are `[column][row]`, so that vectors run across rows.

use fearless_simd::f32x16;
use fearless_simd::prelude::*;
use nalgebra::DMatrixView;

use crate::quant::encode::{Encoder, Group, storable};
use crate::simd::{LANES, vectorized};

/// Rows that are rounded side by side. Their group then stays in the first-level cache.
pub const ROWS_AT_ONCE: usize = 128;
const VECTORS: usize = ROWS_AT_ONCE / LANES;

pub(super) type Across<T = f32> = [T; ROWS_AT_ONCE];

/// Scales tried for a group. Twice as many would take about 1% off the loss.
const TRIALS: usize = 48;
/// The most steps that are left unused beyond a group's extreme, for each root of the steps from there to 0, and the
/// most by which the extreme is clipped.
const SYMMETRIC: (f32, f32) = (0.45, 1.1);
/// For types with a minimum: the most steps that are left unused at either end, and that are clipped.
const AFFINE: (f32, f32) = (0.7, 0.8);

/// One group of some rows, on its way to codes.
pub(super) struct Search<'a> {
    encoder: &'a Encoder,
    /// What each column would be, were the group exact.
    pub targets: Vec<Across>,
    /// Each row's group. The caller sets the factors that a whole block shares.
    pub groups: Across<Group>,
    pub codes: Vec<Across<u16>>,
    /// The targets less their decoded values.
    pub errors: Vec<Across>,
    pub losses: Across,
}

impl<'a> Search<'a> {
    pub fn new(encoder: &'a Encoder) -> Self {
        let zeros = vec![[0.0; ROWS_AT_ONCE]; encoder.group];
        let (groups, codes) = ([Group::default(); ROWS_AT_ONCE], vec![[0; ROWS_AT_ONCE]; encoder.group]);
        Self { encoder, targets: zeros.clone(), groups, codes, errors: zeros, losses: [0.0; ROWS_AT_ONCE] }
    }

    /// Fills in the groups, codes, errors and losses. `upper` is the group's own square of the factor.
    pub fn run(&mut self, upper: DMatrixView<f32>) {
        let size = self.encoder.group;
        let pivots: Vec<f32> = (0..size).map(|column| upper[(column, column)]).collect();
        let feedback: Vec<f32> = (0..size * size).map(|at| upper[(at / size, at % size)] / pivots[at / size]).collect();
        let (mut low, mut high) = (self.targets[0], self.targets[0]);
        for targets in &self.targets {
            for row in 0..ROWS_AT_ONCE {
                (low[row], high[row]) = (low[row].min(targets[row]), high[row].max(targets[row]));
            }
        }
        let (mut best, mut least) = (self.groups, [f32::INFINITY; ROWS_AT_ONCE]);
        for trial in 0..TRIALS {
            self.aim(trial, &low, &high);
            self.round(&pivots, &feedback);
            for row in 0..ROWS_AT_ONCE {
                if trial == 0 || self.losses[row] < least[row] {
                    (best[row], least[row]) = (self.groups[row], self.losses[row]);
                }
            }
        }
        self.groups = best;
        self.round(&pivots, &feedback);
    }

    /// Sets the groups of one trial, from each row's extremes.
    fn aim(&mut self, trial: usize, low: &Across, high: &Across) {
        let encoder = self.encoder;
        let (levels, scales, mins) = (encoder.levels(), Ladder::new(encoder.scales()), Ladder::new(encoder.mins()));
        let (first, last) = (levels[0], levels[levels.len() - 1]);
        let rows = self.groups.iter_mut().zip(low.iter().zip(high));
        if encoder.mins() == [0.0] {
            // The largest value goes near one end of the levels, which are seldom the same on both sides. The more
            // levels there are, the less it costs to leave some unused.
            let (end, next) =
                if trial.is_multiple_of(2) { (first, levels[1]) } else { (last, levels[levels.len() - 2]) };
            let (spacing, place) = (end - next, ((trial / 2) as f32 + 0.5) / (TRIALS / 2) as f32);
            let unused = SYMMETRIC.0 * (end / spacing).abs().sqrt();
            let shift = encoder.shifts()[trial / 2 % encoder.shifts().len()];
            let reach = (end + shift + spacing * (place * (unused + SYMMETRIC.1) - unused)).recip();
            for (group, (&low, &high)) in rows {
                scales.store(if high > -low { high } else { low } * reach, &mut group.d, &mut group.scale);
                group.shift = shift;
            }
        } else {
            // Each end moves in or out by part of a step. These two irrational strides cover that square evenly.
            let inward =
                |stride: f32| ((0.5 + trial as f32 * stride).fract() * (AFFINE.0 + AFFINE.1) - AFFINE.0) / last;
            let (raise, lower) = (inward(0.754_877_7), inward(0.569_840_3));
            for (group, (&low, &high)) in rows {
                mins.store(-low - raise * (high - low), &mut group.dmin, &mut group.min);
                let span = high - lower * (high - low) + group.dmin * group.min;
                scales.store(span / last, &mut group.d, &mut group.scale);
            }
        }
    }

    /// Rounds all columns under the present groups, from the last to the first.
    fn round(&mut self, pivots: &[f32], feedback: &[f32]) {
        let (steps, offsets) = (self.groups.each_ref().map(Group::step), self.groups.each_ref().map(Group::offset));
        let (size, mut wanted) = (pivots.len(), [0.0; ROWS_AT_ONCE]);
        self.losses.fill(0.0);
        for column in (0..size).rev() {
            let (own, later) = self.errors[column..].split_first_mut().expect("the column exists");
            let targets = &self.targets[column];
            feed_forward(targets, later, &feedback[column * size..][column + 1..size], &mut wanted, own);
            self.encoder.round(own, &steps, &offsets, &mut self.codes[column]);
            settle(targets, &wanted, pivots[column], own, &mut self.losses);
        }
    }
}

/// The evenly spaced integers that a factor of a block is multiplied by.
struct Ladder<'a> {
    rungs: &'a [f32],
    per_unit: f32,
}

impl<'a> Ladder<'a> {
    fn new(rungs: &'a [f32]) -> Self {
        Self { rungs, per_unit: (rungs.len() - 1) as f32 / (rungs[rungs.len() - 1] - rungs[0]) }
    }

    /// Brings `factor * rung` near `value`: by the rung if there is a choice, and else by the factor.
    #[inline(always)]
    fn store(&self, value: f32, factor: &mut f32, rung: &mut f32) {
        match self.rungs {
            &[only] => (*factor, *rung) = (storable(value * only), only),
            rungs => {
                let place = (value / *factor - rungs[0]) * self.per_unit + 0.5;
                *rung = rungs[(place as usize).min(rungs.len() - 1)];
            }
        }
    }
}

vectorized! {
    /// Writes `targets + Σ shares * errors` to both outputs.
    fn feed_forward(simd; targets: &Across, errors: &[Across], shares: &[f32], wanted: &mut Across, copy: &mut Across) {
        let mut sums = [f32x16::splat(simd, 0.0); VECTORS];
        for (sum, targets) in sums.iter_mut().zip(targets.as_chunks().0) {
            *sum = f32x16::load_array_ref(simd, targets);
        }
        for (errors, &share) in errors.iter().zip(shares) {
            for (sum, errors) in sums.iter_mut().zip(errors.as_chunks().0) {
                *sum = f32x16::load_array_ref(simd, errors).mul_add(share, *sum);
            }
        }
        for (vector, sum) in sums.into_iter().enumerate() {
            sum.store_slice(&mut wanted[vector * LANES..][..LANES]);
            sum.store_slice(&mut copy[vector * LANES..][..LANES]);
        }
    }

    /// Adds a column's loss, and turns its decoded values into its errors.
    fn settle(_simd; targets: &Across, wanted: &Across, pivot: f32, decoded: &mut Across, losses: &mut Across) {
        for row in 0..ROWS_AT_ONCE {
            let missed = pivot * (wanted[row] - decoded[row]);
            (losses[row], decoded[row]) = (losses[row] + missed * missed, targets[row] - decoded[row]);
        }
    }
}
