//! What an operation works with on the host: its values as slices, and the watch on what it computes.

use std::sync::atomic::{AtomicU32, AtomicU64, Ordering::Relaxed};

use anyhow::Result;

use super::memory::{self, Local, Reading, Writing};
use super::team::Team;
use super::weights::Weights;
use super::{Arithmetic, vector};
use crate::backend::{Call, Element, F16_MAX, Place, Site};
use crate::program::{ConstantId, Format, RowSet, Value};
use crate::simd::prefetch_all;

/// The values that a task of a light operation has.
pub const TASK_VALUES: usize = 1 << 15;

pub struct Context<'a> {
    pub call: &'a Call<'a>,
    pub team: &'a Team,
    pub arithmetic: Arithmetic,
    /// Whether the operation's rows are the scored ones.
    scored: bool,
    sums_limit: f32,
    peaks: [AtomicU64; 2],
    bad_rows: Vec<AtomicU32>,
}

/// A value's rows.
pub struct Array<'a> {
    values: Reading<'a, f32>,
    pub width: usize,
}

impl Array<'_> {
    pub fn row(&self, row: usize) -> &[f32] {
        &self.values[row * self.width..][..self.width]
    }

    /// Starts to fetch some columns of a row, if it exists. A processor does not foresee such short runs.
    pub fn prefetch(&self, row: usize, first: usize, count: usize) {
        prefetch_all(self.values.get(row * self.width + first..).and_then(|rest| rest.get(..count)));
    }
}

impl<'a> Context<'a> {
    pub fn new(call: &'a Call<'a>, team: &'a Team, arithmetic: Arithmetic) -> Self {
        let scored = call.op().writes().iter().any(|&value| call.shape(value).rows == RowSet::Scored);
        let overflows = arithmetic.narrow == Element::F16 && !call.op().matrices().iter().any(|matrix| matrix.exact);
        let (sums_limit, bad_rows) = (if overflows { F16_MAX } else { f32::MAX }, call.batch.tokens.iter());
        Self {
            call,
            team,
            arithmetic,
            scored,
            sums_limit,
            peaks: Default::default(),
            bad_rows: bad_rows.map(|_| 0.into()).collect(),
        }
    }

    pub fn read(&self, value: Value) -> Result<Array<'a>> {
        Ok(Array { values: memory::read(self.call.buffer(value))?, width: self.call.shape(value).width })
    }

    pub fn read_optional(&self, value: Option<Value>) -> Result<Option<Array<'a>>> {
        value.map(|value| self.read(value)).transpose()
    }

    pub fn write(&self, value: Value) -> Result<Writing<'a, f32>> {
        memory::write(self.call.buffer(value))
    }

    pub fn constant(&self, id: ConstantId) -> Result<Reading<'a, f32>> {
        memory::read(self.call.constant(id))
    }

    pub fn optional_constant(&self, id: Option<ConstantId>) -> Result<Option<Reading<'a, f32>>> {
        id.map(|id| self.constant(id)).transpose()
    }

    pub fn weights(&self) -> Result<Vec<Weights<'a>>> {
        let Call { weights, slab, .. } = self.call;
        let op = self.call.op();
        let open = |(matrix, buffer)| Weights::new(self.arithmetic, op.part(matrix, slab), buffer);
        op.matrices().into_iter().zip(*weights).map(open).collect()
    }

    /// Reports some of a row's values at a site.
    pub fn watch(&self, site: Site, row: usize, values: &[f32]) {
        self.note(site, row, vector::magnitude(values));
    }

    /// The same, given their [`vector::magnitude`].
    #[inline]
    pub fn note(&self, site: Site, row: usize, magnitude: u32) {
        let limit = if site == Site::Sums { self.sums_limit } else { f32::MAX };
        let row = if self.scored { self.call.batch.scored[row].row } else { row };
        if magnitude > limit.to_bits() {
            self.bad_rows[row].fetch_max(!Place::new(self.call.step, site).0, Relaxed);
        }
        let key = u64::from(magnitude) << 32 | u64::from(!(self.call.watch.first_row + row as u32));
        // The plain load keeps threads from taking the line from each other for every row.
        if magnitude <= f32::MAX.to_bits() && key > self.peaks[site as usize].load(Relaxed) {
            self.peaks[site as usize].fetch_max(key, Relaxed);
        }
    }

    /// Rounds part of a row of `value` as its format asks, and reports it.
    pub fn settle(&self, value: Value, row: usize, values: &mut [f32]) {
        vector::round(values, self.element(value));
        self.watch(Site::Output, row, values);
    }

    /// What a value is rounded to.
    pub fn element(&self, value: Value) -> Element {
        if self.call.shape(value).format == Format::Narrow { self.arithmetic.narrow } else { Element::F32 }
    }

    /// Calls `update` on each row of `output`, in parallel, and settles the row.
    pub fn each_row(&self, output: Value, update: impl Fn(usize, &mut [f32]) + Sync) -> Result<()> {
        let width = self.call.shape(output).width;
        let mut values = self.write(output)?;
        let rows = TASK_VALUES.div_ceil(width);
        let tasks = values[..self.call.rows(output) * width].chunks_mut(rows * width).enumerate();
        self.team.each(tasks, |(task, values)| {
            for (row, values) in (task * rows..).zip(values.chunks_mut(width)) {
                update(row, values);
                self.settle(output, row, values);
            }
        });
        Ok(())
    }

    /// Like [`Self::each_row`], where `compute` fills a row that is then stored or added.
    pub fn produce(&self, output: Value, accumulate: bool, compute: impl Fn(usize, &mut [f32]) + Sync) -> Result<()> {
        self.each_row(output, |row, values| {
            if !accumulate {
                return compute(row, values);
            }
            let mut term = Local::new(values.len());
            compute(row, &mut term);
            vector::add_scaled(values, &term, 1.0);
        })
    }

    /// Merges what was watched into the call's buffers.
    pub fn report(self) -> Result<()> {
        let mut peaks = memory::write::<u64>(self.call.watch.peaks)?;
        for (site, peak) in [Site::Sums, Site::Output].into_iter().zip(self.peaks) {
            let stored = &mut peaks[Place::new(self.call.step, site).0 as usize];
            *stored = peak.into_inner().max(*stored);
        }
        for (stored, bad) in memory::write::<u32>(self.call.watch.bad_rows)?.iter_mut().zip(self.bad_rows) {
            *stored = bad.into_inner().max(*stored);
        }
        Ok(())
    }
}
