//! Causal attention as two matrix products with a running softmax between them.
//!
//! Each key head of each sequence is packed once. Blocks of queries then walk its keys a segment at a time, so no more
//! than one segment of scores exists, whatever the context.

use std::ops::Range;

use anyhow::Result;
use rayon::prelude::*;

use super::context::{Array, Context};
use super::kernel::{Kernel, Operands};
use super::memory::{Local, Scattered};
use super::vector;
use crate::backend::Site;
use crate::program::{Attention, Sequence};

/// Also the step in which a segment of keys can be cut short.
const QUERY_BLOCK: usize = 32;

pub fn attention(context: &Context, op: &Attention) -> Result<()> {
    let (queries, keys, values) = (context.read(op.queries)?, context.read(op.keys)?, context.read(op.values)?);
    let (shared_keys, mut output) = (context.read_optional(op.shared_keys)?, context.write(op.output)?);
    let (output, group) = (Scattered::new(&mut output), op.heads / op.kv_heads);
    let (kernel, key_size, value_size) =
        (context.arithmetic.kernel, queries.width / op.heads, values.width / op.kv_heads);
    let sequences = &context.call.batch.sequences;
    (0..sequences.len() * op.kv_heads).into_par_iter().with_max_len(1).for_each(|task| {
        let (sequence, kv_head) = (&sequences[task / op.kv_heads], task % op.kv_heads);
        let head = Head {
            keys: pack_keys(kernel, sequence, (&keys, shared_keys.as_ref()), kv_head, key_size),
            values: pack_values(kernel, sequence, &values, kv_head * value_size..(kv_head + 1) * value_size),
            context,
            op,
            sequence,
            key_size,
            value_size,
        };
        let blocks = sequence.rows.len().div_ceil(QUERY_BLOCK);
        (0..blocks * group).into_par_iter().for_each(|task| {
            let (first, query_head) =
                (sequence.rows.start + task / group * QUERY_BLOCK, kv_head * group + task % group);
            let rows = first..sequence.rows.end.min(first + QUERY_BLOCK);
            let query = |index: usize| &queries.row(first + index)[query_head * key_size..][..key_size];
            head.attend(rows, query, |row, result| {
                context.settle(op.output, row, result);
                // SAFETY: each head of each row belongs to one task.
                unsafe { output.piece((row * op.heads + query_head) * value_size, value_size) }.copy_from_slice(result);
            });
        });
    });
    Ok(())
}

fn pack_keys(
    kernel: Kernel,
    sequence: &Sequence,
    (own, shared): (&Array, Option<&Array>),
    head: usize,
    size: usize,
) -> Local {
    let (layout, own_size) = (kernel.layouts(size).1, size - shared.map_or(0, |shared| shared.width));
    let (mut strips, mut keys) = (Local::new(layout.size_of(sequence.length())), Local::new(layout.lanes * size));
    for (first, strip) in (0..).step_by(layout.lanes).zip(strips.chunks_mut(layout.size())) {
        let positions = first..sequence.length().min(first + layout.lanes);
        for (row, key) in positions.clone().map(|position| sequence.row_at(position)).zip(keys.chunks_mut(size)) {
            key[..own_size].copy_from_slice(&own.row(row)[head * own_size..][..own_size]);
            key[own_size..].copy_from_slice(shared.map_or(&[], |shared| shared.row(row)));
        }
        layout.pack_all(positions.len(), |index| &keys[index * size..][..size], strip);
    }
    strips
}

/// Here the positions are the summed axis, so the values are transposed first.
fn pack_values(kernel: Kernel, sequence: &Sequence, values: &Array, columns: Range<usize>) -> Local {
    let length = sequence.length();
    let (layout, stride) = (kernel.layouts_with(length, kernel.segment).1, length.next_multiple_of(32) + 16);
    let (mut strips, mut transposed) = (Local::new(layout.size_of(columns.len())), Local::new(layout.lanes * stride));
    for (first, strip) in columns.clone().step_by(layout.lanes).zip(strips.chunks_mut(layout.size())) {
        let columns = first..columns.end.min(first + layout.lanes);
        for position in 0..length {
            for (lane, &value) in values.row(sequence.row_at(position))[columns.clone()].iter().enumerate() {
                transposed[lane * stride + position] = value;
            }
        }
        layout.pack_all(columns.len(), |lane| &transposed[lane * stride..][..length], strip);
    }
    strips
}

/// One key head of one sequence.
struct Head<'a> {
    context: &'a Context<'a>,
    op: &'a Attention,
    sequence: &'a Sequence,
    keys: Local,
    values: Local,
    key_size: usize,
    value_size: usize,
}

impl Head<'_> {
    /// The positions that a row's query sees.
    fn visible(&self, row: usize) -> Range<usize> {
        let end = self.sequence.prefix.len() + row - self.sequence.rows.start + 1;
        self.op.window.map_or(0, |window| end.saturating_sub(window))..end
    }

    fn attend<'q>(&self, rows: Range<usize>, query: impl Fn(usize) -> &'q [f32], finish: impl Fn(usize, &mut [f32])) {
        let (kernel, count, scale) = (self.context.arithmetic.kernel, rows.len(), self.op.scale);
        let (of_queries, of_keys) = kernel.layouts(self.key_size);
        let (of_shares, of_values) = kernel.layouts_with(self.sequence.length(), kernel.segment);
        let (score_stride, sum_stride) = (kernel.segment + 16, self.value_size.next_multiple_of(kernel.columns));
        let mut queries = Local::new(of_queries.size_of(count));
        let (mut scores, mut sums) = (Local::new(QUERY_BLOCK * score_stride), Local::new(QUERY_BLOCK * sum_stride));
        let mut shares = Local::new(QUERY_BLOCK * (1 + of_shares.words(kernel.segment)));
        let (mut tops, mut totals) = ([f32::MIN; QUERY_BLOCK], [0.0; QUERY_BLOCK]);
        of_queries.pack_all(count, query, &mut queries);

        let seen = self.visible(rows.start).start..self.visible(rows.end - 1).end;
        let segments = seen.start / kernel.segment..seen.end.div_ceil(kernel.segment);
        for segment in segments.clone() {
            let keys = segment * kernel.segment..seen.end.min((segment + 1) * kernel.segment);
            let strips = &self.keys[of_keys.size_of(keys.start)..];
            kernel.multiply(self.key_size, (&queries, count), (strips, keys.len()), &mut scores, score_stride);
            let later = segment > segments.start;
            for (index, scores) in scores.chunks_mut(score_stride).take(count).enumerate() {
                let visible = self.visible(rows.start + index);
                let [start, end] =
                    [visible.start, visible.end].map(|edge| edge.clamp(keys.start, keys.end) - keys.start);
                scores[..start].fill(0.0);
                scores[end..keys.len()].fill(0.0);
                let scores = &mut scores[start..end];
                self.context.watch(Site::Sums, rows.start + index, scores);
                let top = tops[index].max(vector::maximum(scores));
                if later && top > tops[index] {
                    let shrink = ((tops[index] - top) * scale).exp();
                    totals[index] *= shrink;
                    vector::scale(&mut sums[index * sum_stride..][..sum_stride], shrink, None);
                }
                tops[index] = top;
                totals[index] += vector::exponentiate(scores, top, scale);
            }
            let layout = kernel.layouts_with(keys.len(), kernel.segment).0;
            layout.pack_all(count, |index| &scores[index * score_stride..][..keys.len()], &mut shares);
            let operands = Operands {
                left: &shares,
                left_stride: layout.size(),
                right: &self.values[of_values.offset(segment)..],
                right_stride: of_values.size(),
                rows: count,
                columns: self.value_size,
                words: layout.words(keys.len()),
            };
            kernel.multiply_segment(&operands, &mut sums, sum_stride, later);
        }
        for ((row, sums), total) in rows.zip(sums.chunks_mut(sum_stride)).zip(totals) {
            vector::scale(&mut sums[..self.value_size], total.recip(), None);
            finish(row, &mut sums[..self.value_size]);
        }
    }
}
