//! The search for the scales of every type that has levels.
//!
//! An aim places a group's extremes among the levels, and so proposes a step and an offset. Where a group has floats of
//! its own, each proposal is improved by least squares. Where it has integers under a block's floats, those floats are
//! fixed first and each proposal is rounded to integers before it is tried: a step that was found first and rounded
//! afterwards would lose the luck for which it was chosen.

use fearless_simd::prelude::*;
use fearless_simd::{f32x16, mask32x16};

use super::batch::{Batch, inverse};
use super::effort::{Effort, spaced};
use super::levels::{Levels, within};
use super::{Group, Storage, WeightType, peak, storable};
use crate::simd::{LANES, load, store, vectors};

/// What a search may change.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Scope {
    Blocks,
    Groups,
    Codes,
}

struct Aim {
    /// The step, as a share of the group's span.
    share: f32,
    /// The offset from the group's anchor, in steps.
    shift: f32,
}

/// Evenly spaced integers.
struct Ladder {
    first: f32,
    stride: f32,
    rungs: f32,
}

impl Ladder {
    fn new(ascending: &[f32]) -> Self {
        let stride = ascending.get(1).map_or(0.0, |second| second - ascending[0]);
        Self { first: ascending[0], stride, rungs: (ascending.len() - 1) as f32 }
    }

    #[inline(always)]
    fn nearest<S: Simd>(&self, value: f32x16<S>) -> f32x16<S> {
        let rung = within((value - self.first) * self.stride.recip(), 0.0, self.rungs).round_ties_even();
        rung.mul_add(self.stride, self.first)
    }

    fn farthest(&self) -> f32 {
        if self.first < 0.0 { self.first } else { self.first + self.rungs * self.stride }
    }
}

/// A [`Group`] in each lane, and its error.
#[derive(Clone, Copy)]
struct Choice<S: Simd> {
    d: f32x16<S>,
    dmin: f32x16<S>,
    scale: f32x16<S>,
    min: f32x16<S>,
    shift: f32x16<S>,
    error: f32x16<S>,
}

impl<S: Simd> Choice<S> {
    #[inline(always)]
    fn of(simd: S, groups: &[Group]) -> Self {
        let zero = f32x16::splat(simd, 0.0);
        let mut choice = Self { d: zero, dmin: zero, scale: zero, min: zero, shift: zero, error: zero + f32::INFINITY };
        for (lane, group) in groups.iter().enumerate() {
            (choice.d[lane], choice.dmin[lane], choice.shift[lane]) = (group.d, group.dmin, group.shift);
            (choice.scale[lane], choice.min[lane]) = (group.scale, group.min);
        }
        choice
    }

    #[inline(always)]
    fn store(&self, groups: &mut [Group]) {
        for (lane, group) in groups.iter_mut().enumerate() {
            (group.d, group.dmin, group.shift) = (self.d[lane], self.dmin[lane], self.shift[lane]);
            (group.scale, group.min) = (self.scale[lane], self.min[lane]);
        }
    }

    #[inline(always)]
    fn step(&self) -> f32x16<S> {
        self.d * self.scale
    }

    #[inline(always)]
    fn offset(&self) -> f32x16<S> {
        self.step() * self.shift - self.dmin * self.min
    }

    #[inline(always)]
    fn take(&mut self, other: &Self, lanes: mask32x16<S>) {
        (self.d, self.dmin) = (lanes.select(other.d, self.d), lanes.select(other.dmin, self.dmin));
        (self.scale, self.min) = (lanes.select(other.scale, self.scale), lanes.select(other.min, self.min));
        (self.shift, self.error) = (lanes.select(other.shift, self.shift), lanes.select(other.error, self.error));
    }

    /// An error that is NaN is never less.
    #[inline(always)]
    fn keep_better(&mut self, other: &Self) {
        self.take(other, other.error.simd_lt(self.error));
    }
}

pub(super) struct Search<L> {
    levels: L,
    width: usize,
    /// Groups in a block; none if a row's header holds `d`.
    block: Option<usize>,
    has_minimum: bool,
    /// The level, or for a type with minimums the distance between levels, that a group's span is measured against.
    outermost: f32,
    scales: Ladder,
    mins: Ladder,
    aims: Vec<Aim>,
    tops: &'static [f32],
}

impl<L: Levels> Search<L> {
    pub fn new(kind: &WeightType, width: usize, storage: &Storage, effort: &Effort) -> Self {
        let (low, high) = (storage.levels[0].max(-127.0), storage.levels[storage.levels.len() - 1]);
        let (has_minimum, even) = (low == 0.0, storage.levels[1] - storage.levels[0] == 1.0);
        // Evenly spaced levels are their own mirror image, so only the longer end is worth aiming at.
        let ends = if has_minimum {
            vec![high]
        } else if even {
            vec![low]
        } else {
            vec![low, high]
        };
        let ((from, to, reaches), (sway, places), mut aims) = (effort.reach, effort.sway, Vec::new());
        let shifts: Vec<_> = match has_minimum {
            true => spaced(-sway, sway, places).map(|sway| sway - high / 2.0).collect(),
            false => storage.shifts.clone(),
        };
        for (end, &shift) in ends.iter().flat_map(|end| shifts.iter().map(move |shift| (end, shift))) {
            let end = if has_minimum { *end } else { end + shift };
            aims.extend(spaced(from, to, reaches).map(|reach| Aim { share: (end * reach).recip(), shift }));
        }
        Self {
            levels: L::new(&storage.levels),
            width,
            block: (kind.row_header == 0).then_some(kind.block / width),
            has_minimum,
            outermost: ends[0],
            scales: Ladder::new(&storage.scales),
            mins: Ladder::new(&storage.mins),
            aims,
            tops: effort.tops,
        }
    }

    #[inline(always)]
    pub fn run<S: Simd>(
        &self,
        simd: S,
        scope: Scope,
        x: &[f32],
        importance: &[f32],
        groups: &mut [Group],
        codes: &mut [u16],
    ) {
        if scope == Scope::Blocks && self.block.is_none() {
            let span = peak(x).min(f32::MAX);
            groups.fill(Group { d: self.d_for(span, self.tops[0]), ..Group::default() });
        }
        let (mut batch, size) = (Batch::new(simd, self.width), LANES * self.width);
        let inputs = x.chunks(size).zip(importance.chunks(size));
        for ((x, importance), (groups, codes)) in inputs.zip(groups.chunks_mut(LANES).zip(codes.chunks_mut(size))) {
            batch.load(x, importance);
            let mut choice = Choice::of(simd, groups);
            if scope != Scope::Codes {
                choice = match self.tops {
                    [] => self.choose_floats(simd, &batch),
                    _ => self.choose_integers(&batch, choice, self.block.filter(|_| scope == Scope::Blocks)),
                };
                choice.store(groups);
            }
            batch.codes(&self.levels, choice.step(), choice.offset(), codes);
        }
    }

    /// What aims are relative to: the middle and the width of a group, or 0 and its value of largest magnitude.
    #[inline(always)]
    fn anchor_and_span<S: Simd>(&self, batch: &Batch<S>) -> (f32x16<S>, f32x16<S>) {
        let (lowest, highest) = (batch.lowest, batch.highest);
        if !self.has_minimum {
            return (f32x16::splat(lowest.simd, 0.0), highest.simd_gt(-lowest).select(highest, lowest));
        }
        // An integer minimum only subtracts.
        let lowest = if self.tops.is_empty() { lowest } else { lowest.min(0.0) };
        ((lowest + highest) * 0.5, highest - lowest)
    }

    /// For types whose groups have their own `d`, and perhaps `dmin`.
    #[inline(always)]
    fn choose_floats<S: Simd>(&self, simd: S, batch: &Batch<S>) -> Choice<S> {
        let ((anchor, span), total) = (self.anchor_and_span(batch), batch.total_importance());
        let mut best = Choice::of(simd, &[]);
        (best.scale, best.min) = (f32x16::splat(simd, 1.0), f32x16::splat(simd, self.mins.first));
        // The last round starts from the best so far.
        for round in 0..=self.aims.len() {
            let (step, offset) = match self.aims.get(round) {
                Some(aim) => (span * aim.share, (span * aim.share).mul_add(aim.shift, anchor)),
                None => (best.step(), best.offset()),
            };
            let (more_step, more_offset, error) = if self.has_minimum {
                let sums = batch.trial(&self.levels, step, offset);
                let (mean, spread) = (sums.l / total, sums.ll - sums.l * sums.l / total);
                // If all levels are the same, the spread is rounding noise.
                let slope = spread.simd_gt(sums.ll * 1e-5).select((sums.rl - mean * sums.r) / spread, mean * 0.0);
                let lift = sums.r / total - slope * mean;
                (slope, lift, sums.rr - slope * sums.rl - lift * sums.r)
            } else {
                let sums = batch.trial(&self.levels, step, f32x16::splat(simd, 0.0));
                let slope = sums.rl * inverse(sums.ll);
                (slope, anchor, sums.rr - slope * sums.rl)
            };
            best.keep_better(&Choice { d: step + more_step, dmin: offset + more_offset, error, ..best });
        }
        for lane in 0..LANES {
            best.d[lane] = storable(best.d[lane]);
            best.dmin[lane] = if self.has_minimum { storable(best.dmin[lane]) } else { 0.0 };
        }
        best
    }

    /// The `d` under which the largest scale aims `span` at `reach`.
    fn d_for(&self, span: f32, reach: f32) -> f32 {
        span / (self.outermost * reach * self.scales.farthest())
    }

    /// For types with integer scales. It chooses `d` and `dmin` for every `block` groups, or else keeps those `given`.
    #[inline(always)]
    fn choose_integers<S: Simd>(&self, batch: &Batch<S>, mut given: Choice<S>, block: Option<usize>) -> Choice<S> {
        let (simd, (anchor, span)) = (given.d.simd, self.anchor_and_span(batch));
        (given.scale, given.min) = (f32x16::splat(simd, self.scales.first), f32x16::splat(simd, 0.0));
        given.shift = given.min;
        let (mut best, mut least) = (given, f32x16::splat(simd, f32::NAN));
        for &top in &self.tops[..if block.is_some() { self.tops.len() } else { 1 }] {
            if let Some(block) = block {
                let depth = span * (0.5 / top) - anchor;
                for first in (0..LANES).step_by(block) {
                    let d = covering(self.d_for(farthest(&span.as_slice()[first..][..block]), top));
                    given.d.as_mut_slice()[first..][..block].fill(d);
                    if self.has_minimum {
                        let deepest = depth.as_slice()[first..][..block].iter().copied().fold(0.0, f32::max);
                        given.dmin.as_mut_slice()[first..][..block].fill(covering(deepest / self.mins.farthest()));
                    }
                }
            }
            let found = self.scan(batch, given, anchor, span);
            let mut error = found.error * batch.heaviest;
            for lanes in error.as_mut_slice().chunks_mut(block.unwrap_or(1)) {
                lanes.fill(lanes.iter().sum());
            }
            let better = !error.simd_ge(least);
            best.take(&found, better);
            least = better.select(error, least);
        }
        best
    }

    /// Tries every aim under the floats of `best`, and then the integers next to the winner's.
    #[inline(always)]
    fn scan<S: Simd>(&self, batch: &Batch<S>, mut best: Choice<S>, anchor: f32x16<S>, span: f32x16<S>) -> Choice<S> {
        const MOVES: [[f32; 2]; 8] =
            [[1., 0.], [-1., 0.], [0., 1.], [0., -1.], [1., 1.], [-1., -1.], [1., -1.], [-1., 1.]];
        let (span_in_d, per_dmin) = (span * inverse(best.d), inverse(best.dmin));
        let mut winner = best;
        for round in 0..self.aims.len() + if self.has_minimum { MOVES.len() } else { 2 } {
            let mut next = winner;
            if let Some(aim) = self.aims.get(round) {
                next.scale = self.scales.nearest(span_in_d * aim.share);
                match self.has_minimum {
                    true => next.min = self.mins.nearest(-next.step().mul_add(aim.shift, anchor) * per_dmin),
                    false => next.shift = f32x16::splat(span.simd, aim.shift),
                }
            } else {
                if round == self.aims.len() {
                    (winner, next) = (best, best);
                }
                let [scale, min] = MOVES[round - self.aims.len()];
                next.scale = self.scales.nearest(next.scale + scale * self.scales.stride);
                next.min = within(next.min + min, 0.0, self.mins.rungs);
            }
            next.error = batch.trial(&self.levels, next.step(), next.offset()).rr;
            best.keep_better(&next);
        }
        best
    }

    #[inline(always)]
    pub fn round<S: Simd>(&self, simd: S, x: &mut [f32], steps: &[f32], offsets: &[f32], codes: &mut [u16]) {
        for at in vectors(x.len()) {
            let (step, offset) = (load(simd, steps, at), load(simd, offsets, at));
            let rounded = self.levels.nearest::<S, true>(simd, (load(simd, x, at) - offset) * inverse(step));
            store(rounded.level.mul_add(step, offset), x, at);
            let mut found = [0; LANES];
            for (found, code) in found.iter_mut().zip(rounded.code.as_array()) {
                *found = *code as u16;
            }
            match &mut codes[at..] {
                rest if rest.len() < LANES => rest.copy_from_slice(&found[..rest.len()]),
                rest => rest[..LANES].copy_from_slice(&found),
            }
        }
    }
}

fn farthest(values: &[f32]) -> f32 {
    values.iter().fold(0.0, |far: f32, &value| if value.abs() > far.abs() { value } else { far })
}

/// A half float near `value`. Subnormal ones are far apart, so among them it is the next larger, which clips nothing.
fn covering(value: f32) -> f32 {
    const SUBNORMAL: f32 = 1.0 / (1 << 24) as f32;
    storable((value.abs() / SUBNORMAL).ceil().copysign(value) * SUBNORMAL)
}
