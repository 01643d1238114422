//! Everything that a back end gets for one operation on one batch.

use std::collections::HashMap;
use std::ops::Range;

use super::Buffer;
use crate::program::{Batch, ConstantId, Op, Program, Shape, Value};

pub struct Call<'a> {
    pub program: &'a Program,
    /// Indexes `program.steps`.
    pub step: usize,
    pub batch: &'a Batch,
    /// What [`Sizes::batch_tables`](super::Sizes::batch_tables) gave for this batch, on the device.
    pub tables: &'a Buffer,
    /// This batch's rows of at least every value that the operation reads or writes. They start at a whole row of a
    /// larger buffer, so they are only as aligned as their width makes them.
    pub values: &'a HashMap<Value, Buffer>,
    /// At least the operation's constants, in F32.
    pub constants: &'a HashMap<ConstantId, Buffer>,
    /// The decoded part of each of [`Op::matrices`]. For an embedding, the looked-up rows of
    /// [`Batch::distinct_tokens`], in F32.
    pub weights: &'a [Buffer],
    /// The experts or tokens that this call covers, if the operation has [`Op::slabs`].
    pub slab: Range<usize>,
    /// At least [`Sizes::scratch_bytes`](super::Sizes::scratch_bytes), with any content.
    pub scratch: &'a Buffer,
    pub watch: Watch<'a>,
}

impl<'a> Call<'a> {
    pub fn op(&self) -> &'a Op {
        &self.program.steps[self.step].op
    }

    pub fn shape(&self, value: Value) -> Shape {
        self.program.shape(value)
    }

    pub fn rows(&self, value: Value) -> usize {
        self.batch.rows(self.shape(value).rows)
    }

    pub fn buffer(&self, value: Value) -> &'a Buffer {
        &self.values[&value]
    }

    pub fn constant(&self, id: ConstantId) -> &'a Buffer {
        &self.constants[&id]
    }

    /// Every buffer that the operation may touch.
    pub fn buffers(&self) -> impl Iterator<Item = &'a Buffer> {
        let op = self.op();
        let values = op.reads().into_iter().chain(op.writes()).map(|value| self.buffer(value));
        let constants = op.constants().into_iter().map(|id| self.constant(id));
        let rest = [self.tables, self.scratch, self.watch.peaks, self.watch.bad_rows];
        values.chain(constants).chain(self.weights).chain(rest)
    }
}

/// Where in an operation magnitudes are watched.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Site {
    /// A product's sums (both, if it is gated), attention's unmasked scores before their scale, or the head's logits
    /// before their cap. Other engines hold these in F16.
    Sums,
    /// All that the operation writes, as stored. Of a route only the weights count, and of a score nothing.
    Output,
}

/// A step and a site in one number, which grows in the order of execution.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Place(pub u32);

impl Place {
    pub fn new(step: usize, site: Site) -> Self {
        Self(2 * step as u32 + site as u32)
    }

    pub fn count(program: &Program) -> usize {
        2 * program.steps.len()
    }

    pub fn step(self) -> usize {
        self.0 as usize / 2
    }

    pub fn site(self) -> Site {
        if self.0.is_multiple_of(2) { Site::Sums } else { Site::Output }
    }
}

/// Where an operation reports the largest magnitude of each row at each of its sites. Only integer maxima are taken, so
/// the order of reports does not matter. Both buffers start as zeros.
///
/// Rows are those of the batch's tokens; a scored row reports as the token that it was selected from.
#[derive(Clone, Copy)]
pub struct Watch<'a> {
    /// A `u64` for each [`Place`] of the program: the maximum of `magnitude bits << 32 | !(first_row + row)` over finite
    /// magnitudes.
    pub peaks: &'a Buffer,
    /// A `u32` for each row of the batch: the maximum of `!place` over the places where the row was not finite. At F16
    /// precision, sums above 65504 count as not finite, unless the product is exact.
    pub bad_rows: &'a Buffer,
    /// What the batch's row 0 is called in `peaks`.
    pub first_row: u32,
}

impl Watch<'_> {
    /// The magnitude and the row in an entry of `peaks`, unless nothing was reported there.
    pub fn peak(entry: u64) -> Option<(f32, usize)> {
        (entry != 0).then(|| (f32::from_bits((entry >> 32) as u32), !(entry as u32) as usize))
    }
}
