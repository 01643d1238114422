//! A batch as the kernels find it: a few arrays of 32-bit words, one after another.

use crate::program::{Batch, Sequence};

/// The most rows of a span. `common.cuh` has the same number.
pub const SPAN_ROWS: usize = 64;

/// Words of `Span` in `common.cuh`.
const SPAN_WORDS: usize = 5;

/// Where each array starts, in bytes.
pub struct Tables {
    /// For each row, its position.
    pub positions: usize,
    /// For each row, its index among the distinct tokens.
    pub distinct: usize,
    pub scored_rows: usize,
    pub targets: usize,
    /// A span for each whole sequence.
    pub sequences: usize,
    /// The sequences' own rows in spans of at most [`SPAN_ROWS`], the last and dearest of each sequence first.
    pub spans: usize,
    pub span_count: usize,
    pub size: usize,
}

impl Tables {
    pub fn of(batch: &Batch) -> Self {
        let span_count = batch.sequences.iter().map(|sequence| sequence.rows.len().div_ceil(SPAN_ROWS)).sum();
        let mut size = 0;
        let mut next = |words: usize| {
            size += 4 * words;
            size - 4 * words
        };
        Self {
            positions: next(batch.tokens.len()),
            distinct: next(batch.tokens.len()),
            scored_rows: next(batch.scored.len()),
            targets: next(batch.scored.len()),
            sequences: next(SPAN_WORDS * batch.sequences.len()),
            spans: next(SPAN_WORDS * span_count),
            span_count,
            size,
        }
    }

    pub fn bytes(batch: &Batch) -> Vec<u8> {
        let span = |sequence: &Sequence, first: usize, most: usize| -> [u32; SPAN_WORDS] {
            let (prefix, end) = (&sequence.prefix, sequence.length().min(first + most));
            [prefix.start, prefix.len(), sequence.rows.start, first, end].map(|word| word as u32)
        };
        let mut words = batch.positions();
        words.extend(batch.distinct_tokens().1);
        words.extend(batch.scored.iter().map(|scored| scored.row as u32));
        words.extend(batch.scored.iter().map(|scored| scored.target));
        words.extend(batch.sequences.iter().flat_map(|whole| span(whole, whole.prefix.len(), whole.rows.len())));
        for sequence in &batch.sequences {
            let firsts = (sequence.prefix.len()..sequence.length()).step_by(SPAN_ROWS).rev();
            words.extend(firsts.flat_map(|first| span(sequence, first, SPAN_ROWS)));
        }
        bytemuck::cast_slice(&words).to_vec()
    }
}
