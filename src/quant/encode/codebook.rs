//! Finds the seed whose generated values lie nearest to 4 or 8 weights, without trying all seeds.
//!
//! Space is cut into cells that are about equally likely, by cutting each axis. A cell lists the entries nearest to its
//! middle, laid out for vector loads, so a look-up is one index and a few loads, with no branch.

use std::ops::{Range, RangeInclusive};

use fearless_simd::prelude::*;
use fearless_simd::{dispatch, f32x16, i32x16};

use crate::quant::formula::{TRELLIS_MEAN, TRELLIS_POWERS, TRELLIS_START};
use crate::simd::{LANES, level, prefetch};

/// The root mean square of generated values: the sum of four numbers, each uniform from 0 to 63.
pub(super) const SPREAD: f32 = 36.95;

/// Four values of each of 16 entries, a byte each.
#[derive(Clone, Copy)]
#[repr(align(64))]
struct Line([i32; LANES]);

/// How an index is cut up. More cells cost memory, and longer lists time.
#[derive(Clone, Copy)]
pub(super) struct Grid {
    pub cuts: usize,
    pub listed: usize,
    /// Cuts are even in `value / sqrt(value² + bend²)`.
    pub bend: f32,
}

/// Entries of `4 * QUADS` values.
pub(super) struct Codebook<const QUADS: usize> {
    grid: Grid,
    absolute: bool,
    lines: Vec<[Line; QUADS]>,
    seeds: Vec<u16>,
}

/// The distance from a point is `Σ (root * value - aim)²`.
#[derive(Clone, Copy)]
pub(super) struct Query<'a> {
    pub roots: &'a [f32],
    pub aims: &'a [f32],
}

/// The value that a seed generates at a place.
pub(super) fn generated(seed: u16, place: usize, absolute: bool) -> i8 {
    let state = (u32::from(seed) + TRELLIS_START).wrapping_mul(TRELLIS_POWERS[place]);
    let value = (state & 0x3f3f_3f3f).to_le_bytes().map(i32::from).iter().sum::<i32>() - TRELLIS_MEAN;
    (if absolute { value.abs() } else { value }) as i8
}

#[inline(always)]
fn distances<S: Simd, const QUADS: usize>(simd: S, lines: &[Line; QUADS], query: Query) -> f32x16<S> {
    let (mut sum, roots, aims) = (f32x16::splat(simd, 0.0), &query.roots[..4 * QUADS], &query.aims[..4 * QUADS]);
    for axis in 0..4 * QUADS {
        let packed = i32x16::simd_from(simd, lines[axis / 4].0);
        let values: f32x16<S> = ((packed << (24 - 8 * (axis as u32 % 4))) >> 24).to_float();
        let difference = values.mul_sub(roots[axis], aims[axis]);
        sum = difference.mul_add(difference, sum);
    }
    sum
}

impl<const QUADS: usize> Codebook<QUADS> {
    pub fn new(seeds: RangeInclusive<u16>, absolute: bool, grid: Grid) -> Self {
        let mut seeds: Vec<_> = seeds.collect();
        // In this order, those near a point lie in one range.
        seeds.sort_by_cached_key(|&seed| generated(seed, 0, absolute));
        let word = |seed, quad: usize| [0, 1, 2, 3].map(|at| generated(seed, 4 * quad + at, absolute) as u8);
        let words: Vec<[i32; QUADS]> =
            seeds.iter().map(|&seed| std::array::from_fn(|quad| i32::from_le_bytes(word(seed, quad)))).collect();
        let lay_out = |entries: &[usize]| -> Vec<[Line; QUADS]> {
            let line = |entries: &[usize], quad: usize| Line(std::array::from_fn(|lane| words[entries[lane]][quad]));
            entries.chunks(LANES).map(|entries| std::array::from_fn(|quad| line(entries, quad))).collect()
        };
        let mut book = Self { grid, absolute, lines: vec![], seeds: vec![] };
        let (cells, mut entries) = (grid.cuts.pow(4 * QUADS as u32), Vec::from_iter(0..seeds.len()));
        let (all, mut near, mut radii) = (lay_out(&entries), Vec::new(), vec![SPREAD; grid.cuts]);
        for cell in 0..cells {
            let mut middle = [0.0; 8];
            for (axis, middle) in middle[..4 * QUADS].iter_mut().enumerate() {
                *middle = book.middle(cell / grid.cuts.pow(axis as u32) % grid.cuts);
            }
            // The cell at this place in the row before needed about the same.
            let radius = &mut radii[cell % grid.cuts];
            near.clear();
            while near.len() < grid.listed {
                *radius *= 1.0 + 0.3 / QUADS as f32;
                let (first, last) = (middle[0] - radius.sqrt(), middle[0] + radius.sqrt());
                let lead = |lines: &[Line; QUADS], lane: usize| f32::from(lines[0].0[lane] as i8);
                let slab = all.partition_point(|lines| lead(lines, LANES - 1) < first)
                    ..all.partition_point(|lines| lead(lines, 0) <= last);
                dispatch!(level(), simd => within(simd, &all, slab, middle, *radius, &mut near));
            }
            *radius = f32::from_bits((*near.select_nth_unstable(grid.listed - 1).1 >> 32) as u32);
            entries.clear();
            entries.extend(near[..grid.listed].iter().map(|&found| found as u32 as usize));
            book.lines.extend(lay_out(&entries));
            book.seeds.extend(entries.iter().map(|&entry| seeds[entry]));
        }
        book
    }

    fn middle(&self, interval: usize) -> f32 {
        let share = (interval as f32 + 0.5) / self.grid.cuts as f32;
        let bent = if self.absolute { share } else { 2.0 * share - 1.0 };
        self.grid.bend * bent / (1.0 - bent * bent).sqrt()
    }

    /// The cells of `4 / QUADS` points, each in the first lane of its values.
    #[inline(always)]
    pub fn cells<S: Simd>(&self, simd: S, values: f32x16<S>) -> [i32; LANES] {
        let (cuts, bend) = (self.grid.cuts as i32, self.grid.bend);
        let bent = values / values.mul_add(values, bend * bend).sqrt();
        let share = if self.absolute { bent } else { bent.mul_add(0.5, 0.5) };
        let mut cells = (share * cuts as f32).to_int::<i32x16<S>>().max(0).min(cuts - 1);
        cells += cells.rotate_elements_left::<1>() * i32x16::splat(simd, cuts);
        cells += cells.rotate_elements_left::<2>() * i32x16::splat(simd, cuts * cuts);
        if QUADS == 2 {
            cells += cells.rotate_elements_left::<4>() * i32x16::splat(simd, cuts * cuts * cuts * cuts);
        }
        cells.to_array()
    }

    #[inline(always)]
    fn list(&self, cell: i32) -> &[[Line; QUADS]] {
        let length = self.grid.listed / LANES;
        &self.lines[cell as usize * length..][..length]
    }

    /// In some lane, the least distance of any entry that a cell lists.
    #[inline(always)]
    pub fn least<S: Simd>(&self, simd: S, cell: i32, query: Query) -> f32x16<S> {
        let mut least = f32x16::splat(simd, f32::INFINITY);
        for lines in self.list(cell) {
            least = least.min(distances(simd, lines, query));
        }
        least
    }

    /// The least distance in a cell's list, and its entry's place for [`Self::seed`].
    #[inline(always)]
    pub fn nearest<S: Simd>(&self, simd: S, cell: i32, query: Query) -> (f32, usize) {
        let (mut least, mut places) = (f32x16::splat(simd, f32::INFINITY), i32x16::splat(simd, 0));
        for (place, lines) in self.list(cell).iter().enumerate() {
            let found = distances(simd, lines, query);
            let nearer = found.simd_lt(least);
            (least, places) = (nearer.select(found, least), nearer.select(i32x16::splat(simd, place as i32), places));
        }
        let distance = least.reduce_min();
        let lane = least.simd_eq(distance).to_bitmask().trailing_zeros() as usize % LANES;
        (distance, cell as usize * self.grid.listed + places[lane] as usize * LANES + lane)
    }

    #[inline]
    pub fn seed(&self, place: usize) -> u16 {
        self.seeds[place]
    }

    /// Starts to bring these cells' lists into the cache.
    #[inline(always)]
    pub fn fetch<'a>(&self, cells: impl Iterator<Item = &'a i32>) {
        cells.for_each(|&cell| prefetch(self.list(cell).as_ptr().cast()));
    }
}

/// Lists the entries within a squared `radius`, each below the bits of its distance, which order as it does.
#[inline(always)]
fn within<S: Simd, const QUADS: usize>(
    simd: S,
    all: &[[Line; QUADS]],
    among: Range<usize>,
    aims: [f32; 8],
    radius: f32,
    near: &mut Vec<u64>,
) {
    near.clear();
    for index in among {
        let found = distances(simd, &all[index], Query { roots: &[1.0; 8], aims: &aims });
        let mut lanes = found.simd_le(radius).to_bitmask();
        while lanes != 0 {
            let lane = lanes.trailing_zeros() as usize % LANES;
            near.push(u64::from(found[lane].to_bits()) << 32 | (index * LANES + lane) as u64);
            lanes &= lanes - 1;
        }
    }
}
