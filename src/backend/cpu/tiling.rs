//! Shares a product among threads, in tiles that fit a core's cache, and hands each row of sums to the caller.

use std::ops::Range;

use super::context::TASK_VALUES;
use super::kernel::{Kernel, Operand};
use super::memory::Local;
use super::team::Team;
use super::tile::ROWS;
use super::weights::Weights;
use crate::simd::{prefetch_all, prefetch_near, vectors};

const TILE_ROWS: usize = 128;
/// Divides the vocabulary step, so that the head's sums fall into the same groups for any slab.
const TILE_COLUMNS: usize = 256;
/// The most rows for which stored weights are decoded at a time.
const STORED_ROWS: usize = 1024;
/// Smaller weights stay in the shared cache while every thread reads them.
const SHARED_WORDS: usize = 2 << 20;
const SHORT_ROW: usize = 512;
/// A task's sums stay in the second-level cache.
const TASK_SUMS: usize = 80 << 10;

/// One row of a product.
#[derive(Clone, Copy)]
pub struct Slot {
    /// The row of the batch.
    pub row: usize,
    /// Which of the row's experts this is.
    pub choice: usize,
    /// That expert's share.
    pub weight: f32,
}

/// The rows that one expert multiplies.
pub struct Run<'a> {
    pub expert: usize,
    pub slots: &'a [Slot],
}

/// What must be finished in order, and so by one thread.
#[derive(Clone, Copy, PartialEq)]
pub enum Order {
    Any,
    /// For each column, run after run.
    Runs,
    /// For each slot, column after column.
    Columns,
}

/// The most rows that share one pass over some weights. Deep weights come from main memory, so they get more.
fn tile_rows(depth: usize) -> usize {
    if depth < 4096 { TILE_ROWS } else { 2 * TILE_ROWS }
}

/// The most slots that are packed at a time.
fn round_slots() -> usize {
    2048.max(TILE_ROWS * super::cores())
}

/// The scratch, in words, for a product over `slots` slots.
pub fn scratch_words(kernel: Kernel, depth: usize, slots: usize, experts: usize) -> usize {
    kernel.layout(depth).tiles(round_slots().min(slots + experts * ROWS))
}

/// Gets a slot, some columns, and each matrix's sums there; the second are empty if there is one matrix.
pub type Finish<'a> = &'a (dyn Fn(Slot, Range<usize>, [&mut [f32]; 2]) + Sync);

/// The address of what [`Finish`] will write for a slot and a column.
type Destination<'a> = &'a (dyn Fn(Slot, usize) -> *const f32 + Sync);

pub struct Tiling<'a> {
    pub team: &'a Team,
    /// One matrix, or two of the same shape.
    pub weights: &'a [Weights<'a>],
    pub order: Order,
    pub input: &'a (dyn Fn(Slot) -> &'a [f32] + Sync),
    /// If that is worth fetching beforehand.
    pub destination: Option<Destination<'a>>,
    /// Each column of each slot comes exactly once.
    pub finish: Finish<'a>,
}

impl Tiling<'_> {
    pub fn run<'s>(&self, runs: impl Iterator<Item = Run<'s>>, scratch: &mut [f32]) {
        let (mut round, mut taken) = (Vec::new(), 0);
        for Run { expert, slots } in runs.filter(|run| !run.slots.is_empty()) {
            for slots in slots.chunks(even(slots.len(), round_slots())) {
                if taken + slots.len() > round_slots() {
                    self.round(&std::mem::take(&mut round), scratch);
                    taken = 0;
                }
                round.push(Run { expert, slots });
                taken += slots.len().next_multiple_of(ROWS);
            }
        }
        self.round(&round, scratch);
    }

    /// Packs the runs' rows.
    fn pack<'s>(&self, runs: &[Run], mut scratch: &'s mut [f32]) -> Vec<&'s mut [f32]> {
        let layout = self.weights[0].layout();
        let rows = TASK_VALUES.div_ceil(layout.depth).next_multiple_of(ROWS);
        let take = |run: &Run| scratch.split_off_mut(..layout.tiles(run.slots.len()));
        let mut packed: Vec<_> = runs.iter().map(take).map(|rows| rows.expect("scratch was sized")).collect();
        let pieces = runs.iter().zip(&mut packed);
        let tasks = pieces.flat_map(|(run, packed)| run.slots.chunks(rows).zip(packed.chunks_mut(layout.tiles(rows))));
        self.team.each(tasks, |(slots, packed)| {
            layout.pack_tiles(slots.len(), packed, |index| {
                // The processor foresees a long row by itself.
                prefetch_all(slots.get(index + ROWS).map(|&next| &(self.input)(next)[..layout.depth.min(SHORT_ROW)]));
                (self.input)(slots[index])
            });
        });
        packed
    }

    /// The most columns and rows of a task.
    fn task_size(&self, runs: &[Run]) -> (usize, usize) {
        let (weights, threads) = (&self.weights[0], self.team.threads);
        let (outputs, depth, lengths) =
            (weights.outputs(), weights.layout().depth, runs.iter().map(|run| run.slots.len()));
        let (total, longest): (usize, _) = (lengths.clone().sum(), lengths.max().unwrap_or(0));
        let side_by_side = if self.order == Order::Runs { 1 } else { runs.len() };
        let too_wide = |width: usize| {
            outputs * side_by_side < 4 * threads * width || longest * self.weights.len() * width > TASK_SUMS
        };
        let mut width = TILE_COLUMNS;
        while width > 64 && weights.is_stored() && too_wide(width) {
            width /= 2;
        }
        // Stored weights are decoded by each task, so they get more rows.
        let (least, most) = if weights.is_stored() { (TILE_ROWS, STORED_ROWS) } else { (8 * ROWS, tile_rows(depth)) };
        let shared_out = match self.order {
            Order::Any => total * outputs.div_ceil(width) / (8 * threads),
            Order::Runs => most,
            Order::Columns => total / (2 * threads),
        };
        (width, shared_out.clamp(least, most))
    }

    fn round(&self, runs: &[Run], scratch: &mut [f32]) {
        let (packed, weights, threads) = (self.pack(runs, scratch), &self.weights[0], self.team.threads);
        let (layout, (width, most_rows)) = (weights.layout(), self.task_size(runs));
        let groups = weights.outputs().div_ceil(width);
        let columns = |group: usize| group * width..weights.outputs().min((group + 1) * width);
        let mut pieces = Vec::new();
        for (run, packed) in runs.iter().zip(&packed) {
            let rows = even(run.slots.len(), most_rows);
            let parts = run.slots.chunks(rows).zip(packed.chunks(layout.tiles(rows)));
            pieces.extend(parts.map(|(slots, packed)| (Run { expert: run.expert, slots }, packed)));
        }
        let task = |piece: usize, group: usize| self.task(&pieces[piece].0, pieces[piece].1, columns(group));
        let (team, count) = (self.team, pieces.len());
        match self.order {
            Order::Any => {
                // A thread keeps to its own rows, or to its own columns if the weights are the larger operand. Within a
                // band of pieces, each part of the weights is used up while it is in cache.
                let band = match layout.strips(weights.outputs()) * self.weights.len() {
                    _ if weights.is_stored() => 1,
                    ..SHARED_WORDS => count.div_ceil(threads),
                    _ => count,
                };
                let of_band = |first: usize| {
                    (0..groups).flat_map(move |group| (first..count.min(first + band)).map(move |piece| (piece, group)))
                };
                team.each((0..count).step_by(band.max(1)).flat_map(of_band), |(piece, group)| task(piece, group));
            }
            Order::Runs => team.each(0..groups, |group| (0..count).for_each(|piece| task(piece, group))),
            Order::Columns => team.each(0..count, |piece| (0..groups).for_each(|group| task(piece, group))),
        }
    }

    fn task(&self, &Run { expert, slots }: &Run, words: &[f32], columns: Range<usize>) {
        let (layout, matrices) = (self.weights[0].layout(), self.weights.len());
        // One line more than the width keeps a tile's rows out of each other's cache sets.
        let padded = columns.len().next_multiple_of(layout.lanes);
        let stride = matrices * padded + 16;
        let mut sums = Local::new(slots.len().next_multiple_of(ROWS) * stride);
        let destinations = |of: Destination| slots.iter().map(|&slot| of(slot, columns.start)).collect();
        let destinations: Vec<_> = self.destination.map(destinations).unwrap_or_default();
        for (matrix, weights) in self.weights.iter().enumerate() {
            let (left, sums) = (Operand { words, layout, count: slots.len() }, &mut sums[matrix * padded..]);
            let destinations = if matrix + 1 == matrices { &destinations[..] } else { &[] };
            weights.multiply(left, (expert, columns.clone()), (sums, stride), destinations);
        }
        for (index, (&slot, sums)) in slots.iter().zip(sums.chunks_mut(stride)).enumerate() {
            if let Some(later) = destinations.get(index + 3) {
                vectors(columns.len()).for_each(|column| prefetch_near(later.wrapping_add(column)));
            }
            let (first, second) = sums.split_at_mut(padded);
            let second = &mut second[..(matrices - 1) * columns.len()];
            (self.finish)(slot, columns.clone(), [&mut first[..columns.len()], second]);
        }
    }
}

/// The size, in whole tiles, that cuts `total` rows into even pieces of about `most` or fewer.
fn even(total: usize, most: usize) -> usize {
    total.div_ceil(total.div_ceil(most)).next_multiple_of(ROWS)
}
