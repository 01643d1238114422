//! Shares a product among threads, in tiles that fit a core's cache, and hands each row of sums to the caller.

use std::ops::Range;

use rayon::prelude::*;

use super::kernel::Kernel;
use super::memory::Local;
use super::weights::Weights;

const TILE_ROWS: usize = 128;
/// Divides the vocabulary step, so that the head's sums fall into the same groups for any slab.
const TILE_COLUMNS: usize = 256;
/// What a task may decode at a time, in words.
const FRESH_WORDS: usize = 1 << 16;

/// One row of a product.
#[derive(Clone, Copy)]
pub struct Slot {
    /// The row of the batch.
    pub row: usize,
    /// Which of the row's experts this is.
    pub choice: usize,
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

/// The most slots that are packed at a time.
fn round_slots() -> usize {
    2048.max(TILE_ROWS * super::cores())
}

/// The scratch, in words, for a product over `slots` slots.
pub fn scratch_words(kernel: Kernel, depth: usize, slots: usize, experts: usize) -> usize {
    kernel.layouts(depth).0.size_of(round_slots().min(slots + experts * kernel.rows))
}

pub struct Tiling<'a, Input, Finish> {
    /// One matrix, or two of the same shape.
    pub weights: &'a [Weights<'a>],
    pub order: Order,
    pub input: Input,
    /// Gets a slot, some columns, and each matrix's sums there; the second are empty if there is one matrix.
    /// Each column of each slot comes exactly once.
    pub finish: Finish,
}

impl<'a, Input, Finish> Tiling<'a, Input, Finish>
where
    Input: Fn(Slot) -> &'a [f32] + Sync,
    Finish: Fn(Slot, Range<usize>, [&mut [f32]; 2]) + Sync,
{
    pub fn run<'s>(&self, runs: impl Iterator<Item = Run<'s>>, scratch: &mut [f32]) {
        let lanes = self.weights[0].kernel.rows;
        let (mut round, mut taken) = (Vec::new(), 0);
        for Run { expert, slots } in runs.filter(|run| !run.slots.is_empty()) {
            for slots in slots.chunks(slots.len().div_ceil(slots.len().div_ceil(round_slots()))) {
                if taken + slots.len() > round_slots() {
                    self.round(&std::mem::take(&mut round), scratch);
                    taken = 0;
                }
                round.push(Run { expert, slots });
                taken += slots.len().next_multiple_of(lanes);
            }
        }
        self.round(&round, scratch);
    }

    fn round(&self, runs: &[Run], mut scratch: &mut [f32]) {
        let weights = &self.weights[0];
        let (layout, of_columns) = weights.kernel.layouts(weights.depth());
        let mut take = |run: &Run| scratch.split_off_mut(..layout.size_of(run.slots.len())).expect("scratch was sized");
        let mut packed: Vec<_> = runs.iter().map(|run| (run, take(run))).collect();
        packed.par_iter_mut().for_each(|(run, strips)| {
            let pieces = strips.par_chunks_mut(layout.size()).zip(run.slots.par_chunks(layout.lanes));
            pieces
                .with_min_len(4)
                .for_each(|(strip, slots)| layout.pack_all(slots.len(), |at| (self.input)(slots[at]), strip));
        });

        let threads = rayon::current_num_threads();
        let mut width = TILE_COLUMNS / self.weights.len();
        let crowded = |width: usize| self.order == Order::Runs && weights.outputs() < 2 * threads * width;
        while width > 64 && (crowded(width) || weights.is_stored() && of_columns.size_of(width) > FRESH_WORDS * 9 / 8) {
            width /= 2;
        }
        let groups = weights.outputs().div_ceil(width);
        let columns = |group: usize| group * width..weights.outputs().min((group + 1) * width);

        // Stored weights are decoded by each task, so they get all of their rows in one.
        let total: usize = runs.iter().map(|run| run.slots.len()).sum();
        let tasks_a_tile = if self.order == Order::Columns { 1 } else { groups };
        let most_rows = (total * tasks_a_tile / (2 * threads)).clamp(2 * layout.lanes, TILE_ROWS);
        let mut pieces = Vec::new();
        for (run, strips) in &packed {
            let rows = if weights.is_stored() { round_slots() } else { even(run.slots.len(), most_rows, layout.lanes) };
            let parts = run.slots.chunks(rows).zip(strips.chunks(layout.size_of(rows)));
            pieces.extend(parts.map(|(slots, strips)| (Run { expert: run.expert, slots }, strips)));
        }
        let task = |piece: usize, group: usize| self.task(&pieces[piece].0, pieces[piece].1, columns(group));
        let each = |count: usize| (0..count).into_par_iter().with_max_len(1);
        match self.order {
            Order::Any => each(pieces.len() * groups).for_each(|at| task(at / groups, at % groups)),
            Order::Runs => each(groups).for_each(|group| (0..pieces.len()).for_each(|piece| task(piece, group))),
            Order::Columns => each(pieces.len()).for_each(|piece| (0..groups).for_each(|group| task(piece, group))),
        }
    }

    fn task(&self, run: &Run, packed: &[f32], columns: Range<usize>) {
        let (kernel, depth) = (self.weights[0].kernel, self.weights[0].depth());
        let strips: Vec<_> = self.weights.iter().map(|weights| weights.strips(run.expert, columns.clone())).collect();
        // One line more than the width keeps a tile's rows out of each other's cache sets.
        let (padded, rows) =
            (columns.len().next_multiple_of(kernel.columns), even(run.slots.len(), TILE_ROWS, kernel.rows));
        let stride = strips.len() * padded + 16;
        let mut sums = Local::new(rows * stride);
        for (slots, left) in run.slots.chunks(rows).zip(packed.chunks(kernel.layouts(depth).0.size_of(rows))) {
            for (matrix, right) in strips.iter().enumerate() {
                kernel.multiply(
                    depth,
                    (left, slots.len()),
                    (right, columns.len()),
                    &mut sums[matrix * padded..],
                    stride,
                );
            }
            for (&slot, sums) in slots.iter().zip(sums.chunks_mut(stride)) {
                let (first, second) = sums.split_at_mut(padded);
                let second = &mut second[..(strips.len() - 1) * columns.len()];
                (self.finish)(slot, columns.clone(), [&mut first[..columns.len()], second]);
            }
        }
    }
}

/// The size, a multiple of `step`, that cuts `total` into even pieces of about `most` or fewer.
fn even(total: usize, most: usize, step: usize) -> usize {
    total.div_ceil(total.div_ceil(most)).next_multiple_of(step)
}
