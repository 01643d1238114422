//! The search for the trellis types.
//!
//! Their seeds are independent of each other, so there is no path to search: each type is a fixed random codebook for 4
//! or 8 weights. Another scale, sign or half of the seeds moves a group's weights among other entries, which is a new
//! draw of its error. So the search tries many, and gains about 2 dB from keeping the luckiest.

use fearless_simd::f32x16;
use fearless_simd::prelude::*;

use super::Group;
use super::batch::LEAST_IMPORTANCE;
use super::codebook::{Codebook, Query, SPREAD, generated};
use super::effort::{Effort, spaced};
use super::peak;
use super::search::Scope;
use crate::simd::LANES;

const GROUP: usize = 32;
/// Few entries hold a value beyond this many times [`SPREAD`], so a group with one that is larger needs a larger step.
const PEAK: f32 = 2.8;

/// Where else to look: along which axis, counted from the least important, and how far.
const PROBES: [(usize, f32); 6] = [(0, 0.5), (0, -0.5), (1, 0.6), (1, -0.6), (0, 0.85), (0, -0.85)];

pub(super) struct Trellis<const QUADS: usize> {
    books: Vec<Codebook<QUADS>>,
    /// Entries are magnitudes, and each weight has a sign bit.
    absolute: bool,
    scales: Vec<f32>,
    reach: (f32, f32, usize),
    top: f32,
}

/// A group's weights, or fewer and then zeros.
struct Target {
    x: [f32; GROUP],
    /// Of the importance, as a share of the largest.
    roots: [f32; GROUP],
    aims: [f32; GROUP],
}

impl Target {
    #[inline(always)]
    fn roots_times(&self, step: f32) -> [f32; GROUP] {
        let mut roots = self.roots;
        roots.iter_mut().for_each(|root| *root *= step);
        roots
    }
}

/// One for each unit of a group.
type Cells = [i32; GROUP / 4];

/// The step at which the entries are as wide as these weights.
#[inline(always)]
fn matching_step(x: &[f32]) -> f32 {
    let peak = peak(x).min(f32::MAX);
    let mean = x.iter().map(|x| (x / peak) * (x / peak)).sum::<f32>() / x.len() as f32;
    // For zeros the mean is NaN, which `max` passes over.
    peak * mean.sqrt().max(PEAK.recip()) / SPREAD
}

impl<const QUADS: usize> Trellis<QUADS> {
    const WIDTH: usize = 4 * QUADS;

    pub fn new(halves: bool, absolute: bool, scales: &[f32], effort: &Effort) -> Self {
        let ranges = if halves { vec![0..=0x7fff, 0x8000..=0xffff] } else { vec![0..=0xffff] };
        let books = ranges.into_iter().map(|seeds| Codebook::new(seeds, absolute, effort.grid)).collect();
        Self { books, absolute, scales: scales.into(), reach: effort.reach, top: effort.tops[0] }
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
        if scope == Scope::Blocks {
            let widest = x.chunks(GROUP).map(matching_step).fold(0.0, f32::max);
            groups.fill(Group { d: widest / (self.top * peak(&self.scales)), ..Group::default() });
        }
        let (inputs, mut trials) = (x.chunks(GROUP).zip(importance.chunks(GROUP)), Vec::new());
        for ((x, importance), (group, codes)) in inputs.zip(groups.iter_mut().zip(codes.chunks_mut(GROUP))) {
            let mut target = Target { x: [0.0; _], roots: [0.0; _], aims: [0.0; _] };
            let share = peak(importance).max(f32::MIN_POSITIVE).recip();
            for (at, (&x, importance)) in x.iter().zip(importance).enumerate() {
                target.x[at] = if self.absolute { x.abs() } else { x };
                target.roots[at] = (importance * share + LEAST_IMPORTANCE).sqrt();
                target.aims[at] = target.x[at] * target.roots[at];
            }
            if scope != Scope::Codes {
                self.choose(simd, &target, group, &mut trials);
            }
            self.round(simd, &target, group, codes);
            for (x, codes) in x.chunks(Self::WIDTH).zip(codes.chunks_mut(Self::WIDTH)) {
                codes[1] = x.iter().rfold(0, |signs, &x| 2 * signs + u16::from(self.absolute && x < 0.0));
            }
        }
    }

    /// The cell of each unit, for weights in steps.
    #[inline(always)]
    fn cells<S: Simd>(&self, simd: S, x: &[f32; GROUP], per_step: f32) -> Cells {
        let mut cells = [0; _];
        for first in [0, LANES] {
            let found = self.books[0].cells(simd, f32x16::from_slice(simd, &x[first..][..LANES]) * per_step);
            for unit in 0..LANES / Self::WIDTH {
                cells[first / Self::WIDTH + unit] = found[unit * Self::WIDTH];
            }
        }
        cells
    }

    /// Sets the group's scale and book. The stages are apart so that the processor overlaps their waits for memory.
    #[inline(always)]
    fn choose<S: Simd>(&self, simd: S, target: &Target, group: &mut Group, trials: &mut Vec<(f32, Cells)>) {
        let (matching, (from, to, most)) = (matching_step(&target.x) / group.d, self.reach);
        trials.clear();
        for sign in [1.0, -1.0].into_iter().take(if self.scales[0] < 0.0 { 2 } else { 1 }) {
            let (one, other) = (self.nearest_scale(sign * matching / from), self.nearest_scale(sign * matching / to));
            let count = (one.abs_diff(other) + 1).min(most);
            for place in spaced(one as f32, other as f32, count) {
                let scale = self.scales[(place + 0.5) as usize];
                trials.push((scale, self.cells(simd, &target.x, (group.d * scale).recip())));
            }
        }
        let mut least = f32::INFINITY;
        (group.scale, group.book) = (trials[0].0, 0);
        for (index, book) in self.books.iter().enumerate() {
            book.fetch(trials.iter().flat_map(|(_, cells)| &cells[..GROUP / Self::WIDTH]));
            for (scale, cells) in &*trials {
                let error = Self::trial(simd, book, target, group.d * scale, cells);
                if error < least {
                    (least, group.scale, group.book) = (error, *scale, index as u16);
                }
            }
        }
    }

    /// Its place among the scales.
    #[inline(always)]
    fn nearest_scale(&self, wanted: f32) -> usize {
        let above = self.scales.partition_point(|&scale| scale < wanted).clamp(1, self.scales.len() - 1);
        above - usize::from(2.0 * wanted < self.scales[above - 1] + self.scales[above])
    }

    /// The group's error under a step.
    #[inline(always)]
    fn trial<S: Simd>(simd: S, book: &Codebook<QUADS>, target: &Target, step: f32, cells: &Cells) -> f32 {
        let (roots, mut least) = (target.roots_times(step), [f32x16::splat(simd, 0.0); GROUP / 4]);
        for unit in 0..GROUP / Self::WIDTH {
            let query = Query { roots: &roots[unit * Self::WIDTH..], aims: &target.aims[unit * Self::WIDTH..] };
            least[unit] = book.least(simd, cells[unit], query);
        }
        // Each round halves the lanes that a unit's distances take, until one is left.
        let mut vectors = GROUP / Self::WIDTH;
        for _ in 0..4 {
            for at in 0..vectors.div_ceil(2) {
                let (even, odd) = least[2 * at].deinterleave(least[(2 * at + 1).min(vectors - 1)]);
                least[at] = even.min(odd);
            }
            vectors = vectors.div_ceil(2);
        }
        least[0].reduce_sum()
    }

    /// Puts each unit's seed in its first code.
    ///
    /// Cells list entries by plain distance. So this also looks in the cells along the axes that matter least, about as
    /// far away as a better entry could lie.
    #[inline(always)]
    fn round<S: Simd>(&self, simd: S, target: &Target, group: &Group, codes: &mut [u16]) {
        let (book, step, units) = (&self.books[usize::from(group.book)], group.step(), codes.len() / Self::WIDTH);
        let (roots, mut best) = (target.roots_times(step), [(f32::INFINITY, 0); GROUP / 4]);
        let mut axes: [u8; GROUP] = std::array::from_fn(|at| at as u8);
        for axes in axes.chunks_mut(Self::WIDTH).take(units) {
            axes.sort_unstable_by_key(|&at| target.roots[usize::from(at)].to_bits());
        }
        let home = self.cells(simd, &target.x, step.recip());
        for probe in 0..=PROBES.len() {
            let mut moved = target.x;
            for unit in (0..units).filter(|_| probe > 0) {
                let (rank, share) = PROBES[probe - 1];
                let at = usize::from(axes[unit * Self::WIDTH + rank]);
                moved[at] += share * best[unit].0.sqrt() / target.roots[at];
            }
            let cells = self.cells(simd, &moved, step.recip());
            // For a short list, a wrong guess at this branch costs more than looking again.
            for unit in (0..units).filter(|&unit| QUADS == 1 || probe == 0 || cells[unit] != home[unit]) {
                let query = Query { roots: &roots[unit * Self::WIDTH..], aims: &target.aims[unit * Self::WIDTH..] };
                let found = book.nearest(simd, cells[unit], query);
                best[unit] = std::hint::select_unpredictable(found.0 < best[unit].0, found, best[unit]);
            }
        }
        codes.fill(0);
        for (codes, (_, place)) in codes.chunks_mut(Self::WIDTH).zip(best) {
            codes[0] = book.seed(place);
        }
    }

    /// The levels of a unit's weights.
    pub fn levels(&self, codes: &[u16]) -> impl Iterator<Item = f32> {
        let sign = |place: usize| if codes[1] >> place & 1 == 1 { -1.0 } else { 1.0 };
        (0..Self::WIDTH).map(move |place| sign(place) * f32::from(generated(codes[0], place, self.absolute)))
    }
}
