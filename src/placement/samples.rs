//! The samples of a run, and cutting them into waves and micro-batches of even size.

use std::ops::{Deref, Range};
use std::sync::Arc;

use super::Capacity;
use crate::backend::ALIGNMENT;
use crate::program::{RowSet, Sample};

/// How large some samples are together.
#[derive(Clone, Copy, Debug, Default)]
pub struct Extent {
    all: usize,
    scored: usize,
    /// A bound on the bytes of their batch tables, however they are cut into batches.
    pub(super) tables: usize,
}

impl Extent {
    pub fn rows(&self, set: RowSet) -> usize {
        if set == RowSet::All { self.all } else { self.scored }
    }

    fn combine(self, other: Self, with: fn(usize, usize) -> usize) -> Self {
        let (all, scored) = (with(self.all, other.all), with(self.scored, other.scored));
        Self { all, scored, tables: with(self.tables, other.tables) }
    }
}

pub struct Samples {
    list: Vec<Sample>,
    /// The extent of all samples before each, and of all.
    before: Vec<Extent>,
    positions: usize,
}

impl Deref for Samples {
    type Target = [Sample];

    fn deref(&self) -> &[Sample] {
        &self.list
    }
}

impl Samples {
    pub(super) fn new(list: Vec<Sample>, devices: &[&Capacity]) -> Self {
        let mut kinds: Vec<_> = devices.iter().map(|device| &device.sizes).collect();
        kinds.dedup_by(|a, b| Arc::ptr_eq(a, b));
        let mut before = vec![Extent::default()];
        for (index, sample) in list.iter().enumerate() {
            let tables = kinds.iter().map(|sizes| sizes.batch_tables(sample).len()).max().unwrap_or(0);
            let own = Extent { all: sample.tokens.len(), scored: sample.scored.len(), tables: tables + ALIGNMENT };
            before.push(before[index].combine(own, |a, b| a + b));
        }
        Self { positions: list.iter().map(Sample::longest).max().unwrap_or(0), list, before }
    }

    /// The length of the longest sequence.
    pub fn positions(&self) -> usize {
        self.positions
    }

    pub fn extent(&self, range: Range<usize>) -> Extent {
        self.before[range.end].combine(self.before[range.start], |a, b| a - b)
    }

    /// The number of tokens.
    pub fn rows(&self, range: Range<usize>) -> usize {
        self.extent(range).all
    }

    /// The sample that holds a row, counted through all samples, and the row within it.
    pub fn locate(&self, row: usize) -> (usize, usize) {
        let sample = self.before.partition_point(|before| before.all <= row) - 1;
        (sample, row - self.before[sample].all)
    }

    pub(super) fn largest(&self, ranges: impl Iterator<Item = Range<usize>>) -> Extent {
        ranges.fold(Extent::default(), |largest, range| largest.combine(self.extent(range), usize::max))
    }

    /// Cuts `range` into even pieces of about `rows` rows.
    pub fn cut(&self, range: Range<usize>, rows: usize) -> Vec<Range<usize>> {
        self.split(range.clone(), self.rows(range).div_ceil(rows))
    }

    /// Cuts `range` into `count` even pieces, or into single samples if it has fewer.
    pub(super) fn split(&self, range: Range<usize>, count: usize) -> Vec<Range<usize>> {
        let mut start = range.start;
        let piece = |left: usize| {
            let goal = self.before[start].all + self.rows(start..range.end) / left;
            let above = self.before.partition_point(|before| before.all < goal).max(1);
            let below_is_nearer = goal.abs_diff(self.before[above - 1].all) < self.before[above].all - goal;
            let end = (above - usize::from(below_is_nearer)).clamp(start + 1, range.end + 1 - left);
            std::mem::replace(&mut start, end)..end
        };
        (1..=count.min(range.len())).rev().map(piece).collect()
    }
}
