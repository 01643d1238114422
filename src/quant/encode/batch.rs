//! Sixteen groups of weights, one in each lane, and what a step and an offset do to them.
//!
//! With groups across the lanes a search needs no sums within a vector, and its choices are selects, not branches.

use fearless_simd::prelude::*;
use fearless_simd::{f32x16, i32x16};

use super::levels::{Levels, Rounded};
use crate::simd::{LANES, transposed};

const LARGEST_GROUP: usize = 32;
/// Of a group's largest importance, the share that every weight has at least, so that sums of it are never 0.
pub(super) const LEAST_IMPORTANCE: f32 = 1e-7;

type Columns<S> = [f32x16<S>; LARGEST_GROUP];

pub(super) struct Batch<S: Simd> {
    simd: S,
    width: usize,
    x: Columns<S>,
    /// As shares of `heaviest`.
    importance: Columns<S>,
    pub heaviest: f32x16<S>,
    pub lowest: f32x16<S>,
    pub highest: f32x16<S>,
}

/// Sums under importance, of the residual `r` and the level `l`.
pub(super) struct Sums<S: Simd> {
    pub rr: f32x16<S>,
    pub rl: f32x16<S>,
    pub ll: f32x16<S>,
    pub r: f32x16<S>,
    pub l: f32x16<S>,
}

/// 0 for 0.
#[inline(always)]
pub(super) fn inverse<S: Simd>(value: f32x16<S>) -> f32x16<S> {
    value.abs().simd_gt(f32::MIN_POSITIVE).select(1.0 / value, f32x16::splat(value.simd, 0.0))
}

#[inline(always)]
fn load<S: Simd>(simd: S, values: &[f32], width: usize, columns: &mut Columns<S>) {
    for (part, square) in columns[..width].as_chunks_mut::<LANES>().0.iter_mut().enumerate() {
        for (lane, vector) in square.iter_mut().enumerate() {
            *vector = match values.get(lane * width + part * LANES..).and_then(<[f32]>::first_chunk::<LANES>) {
                Some(&values) => values.simd_into(simd),
                None => f32x16::splat(simd, 0.0),
            };
        }
        *square = transposed(*square);
    }
}

impl<S: Simd> Batch<S> {
    #[inline(always)]
    pub fn new(simd: S, width: usize) -> Self {
        let zero = f32x16::splat(simd, 0.0);
        Self { simd, width, x: [zero; _], importance: [zero; _], heaviest: zero, lowest: zero, highest: zero }
    }

    /// Takes up to 16 groups.
    #[inline(always)]
    pub fn load(&mut self, x: &[f32], importance: &[f32]) {
        load(self.simd, x, self.width, &mut self.x);
        load(self.simd, importance, self.width, &mut self.importance);
        (self.heaviest, self.lowest, self.highest) = (self.importance[0], self.x[0], self.x[0]);
        for (&x, &importance) in self.x[..self.width].iter().zip(&self.importance) {
            (self.lowest, self.highest) = (self.lowest.min(x), self.highest.max(x));
            self.heaviest = self.heaviest.max(importance);
        }
        let share = inverse(self.heaviest);
        for importance in &mut self.importance[..self.width] {
            *importance = importance.mul_add(share, LEAST_IMPORTANCE);
        }
    }

    #[inline(always)]
    pub fn total_importance(&self) -> f32x16<S> {
        let mut total = f32x16::splat(self.simd, 0.0);
        for &importance in &self.importance[..self.width] {
            total += importance;
        }
        total
    }

    /// The columns of a quad: those whose codes share a 16-bit word in IQ4_KSS.
    #[inline(always)]
    fn quad(&self, index: usize) -> [usize; 4] {
        let (early, late) = (2 * index % LANES, (2 * index % LANES + self.width / 2) % (LARGEST_GROUP - 1));
        [early, early + 1, late, late + 1]
    }

    #[inline(always)]
    fn round<const EXACT: bool>(
        &self,
        levels: &impl Levels,
        columns: [usize; 4],
        per_step: f32x16<S>,
        offset: f32x16<S>,
    ) -> [Rounded<S>; 4] {
        let (mut values, mut importance) = ([offset; 4], [offset; 4]);
        let mut rounded = [Rounded { code: i32x16::splat(self.simd, 0), level: offset }; 4];
        for at in 0..4 {
            (values[at], importance[at]) = ((self.x[columns[at]] - offset) * per_step, self.importance[columns[at]]);
            rounded[at] = levels.nearest::<S, EXACT>(self.simd, values[at]);
        }
        levels.reconcile(self.simd, &values, &importance, &mut rounded);
        rounded
    }

    /// Rounds every weight. The sums that a caller leaves unread are not computed, since this is inlined.
    #[inline(always)]
    pub fn trial(&self, levels: &impl Levels, step: f32x16<S>, offset: f32x16<S>) -> Sums<S> {
        let (zero, per_step, back) = (f32x16::splat(self.simd, 0.0), inverse(step), -step);
        let (mut sums, mut other_rr) = (Sums { rr: zero, rl: zero, ll: zero, r: zero, l: zero }, zero);
        for index in 0..self.width / 4 {
            let columns = self.quad(index);
            let rounded = self.round::<false>(levels, columns, per_step, offset);
            for at in 0..4 {
                let (level, importance) = (rounded[at].level, self.importance[columns[at]]);
                let residual = level.mul_add(back, self.x[columns[at]] - offset);
                let (r, l) = (importance * residual, importance * level);
                // Two sums in turn, so that neither waits for its last addition.
                (sums.rr, other_rr) = (other_rr, r.mul_add(residual, sums.rr));
                (sums.rl, sums.ll) = (r.mul_add(level, sums.rl), l.mul_add(level, sums.ll));
                (sums.r, sums.l) = (sums.r + r, sums.l + l);
            }
        }
        Sums { rr: sums.rr + other_rr, ..sums }
    }

    /// Writes the codes of as many groups as `codes` holds.
    #[inline(always)]
    pub fn codes(&self, levels: &impl Levels, step: f32x16<S>, offset: f32x16<S>, codes: &mut [u16]) {
        let (per_step, mut found) = (inverse(step), [step; LARGEST_GROUP]);
        for index in 0..self.width / 4 {
            let columns = self.quad(index);
            let rounded = self.round::<true>(levels, columns, per_step, offset);
            for at in 0..4 {
                found[columns[at]] = rounded[at].code.bitcast();
            }
        }
        for (part, square) in found[..self.width].as_chunks_mut::<LANES>().0.iter_mut().enumerate() {
            *square = transposed(*square);
            for (group, vector) in codes.chunks_exact_mut(self.width).zip(square) {
                for (code, bits) in group[part * LANES..][..LANES].iter_mut().zip(vector.to_array()) {
                    *code = bits.to_bits() as u16;
                }
            }
        }
    }
}
