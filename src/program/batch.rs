//! The tokens that go through a program together, and which of them are scored.

use std::ops::Range;

/// Rows that continue `prefix`: the causal sequence is the prefix's rows, then these. The prefix is empty, or is the
/// `rows` of an earlier sequence with an empty prefix, so candidates of a task share their context's work.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Sequence {
    pub prefix: Range<usize>,
    pub rows: Range<usize>,
}

impl Sequence {
    /// The number of positions, the prefix included.
    pub fn length(&self) -> usize {
        self.prefix.len() + self.rows.len()
    }

    pub fn row_at(&self, position: usize) -> usize {
        match position.checked_sub(self.prefix.len()) {
            Some(own) => self.rows.start + own,
            None => self.prefix.start + position,
        }
    }
}

/// The logits of `row` are scored against the token `target`. A row may be scored more than once.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Scored {
    pub row: usize,
    pub target: u32,
}

/// Packed sequences. Their `rows` are not empty and cover the tokens in order.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Batch {
    pub tokens: Vec<u32>,
    pub sequences: Vec<Sequence>,
    pub scored: Vec<Scored>,
}

/// The smallest batch that can run alone: a chunk of text, or a task with its candidates.
pub type Sample = Batch;

impl Batch {
    /// One sequence, in which positions from `first_scored` on predict their successors. The last token is only a
    /// target, so it gets no row.
    pub fn chunk(tokens: &[u32], first_scored: usize) -> Sample {
        let rows = tokens.len() - 1;
        Self {
            tokens: tokens[..rows].to_vec(),
            sequences: vec![Sequence { prefix: 0..0, rows: 0..rows }],
            scored: (first_scored..rows).map(|row| Scored { row, target: tokens[row + 1] }).collect(),
        }
    }

    pub fn pack<'a>(samples: impl IntoIterator<Item = &'a Sample>) -> Self {
        let mut batch = Self::default();
        for sample in samples {
            let base = batch.tokens.len();
            let shift = |range: &Range<usize>| range.start + base..range.end + base;
            batch.tokens.extend(&sample.tokens);
            let sequences = sample.sequences.iter();
            batch.sequences.extend(sequences.map(|s| Sequence { prefix: shift(&s.prefix), rows: shift(&s.rows) }));
            batch.scored.extend(sample.scored.iter().map(|s| Scored { row: s.row + base, ..*s }));
        }
        batch
    }

    pub fn rows(&self, set: super::RowSet) -> usize {
        match set {
            super::RowSet::All => self.tokens.len(),
            super::RowSet::Scored => self.scored.len(),
        }
    }

    /// Each row's position in its sequence.
    pub fn positions(&self) -> Vec<u32> {
        self.sequences.iter().flat_map(|sequence| sequence.prefix.len() as u32..sequence.length() as u32).collect()
    }

    /// The length of the longest sequence.
    pub fn longest(&self) -> usize {
        self.sequences.iter().map(Sequence::length).max().unwrap_or(0)
    }

    /// The distinct tokens in increasing order, and each row's index among them.
    pub fn distinct_tokens(&self) -> (Vec<u32>, Vec<u32>) {
        let mut distinct = self.tokens.clone();
        distinct.sort_unstable();
        distinct.dedup();
        let index = self.tokens.iter().map(|token| distinct.partition_point(|other| other < token) as u32).collect();
        (distinct, index)
    }
}
