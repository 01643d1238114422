//! Causal attention as two matrix products with a running softmax between them.
//!
//! Each key head of each sequence is packed once. Blocks of queries then walk its keys a span at a time, so no more
//! than one span of scores exists, whatever the context.

use std::array::from_fn;
use std::ops::Range;

use anyhow::Result;
use fearless_simd::prelude::*;
use fearless_simd::{f32x16, i32x16};

use super::context::{Array, Context};
use super::kernel::{Multiplication, Operand};
use super::memory::{Local, Scattered};
use super::pack::Layout;
use super::tile::ROWS;
use super::vector;
use crate::backend::Site;
use crate::program::{Attention, Sequence};
use crate::simd::*;

/// Also the step in which a segment of keys can be cut short.
const QUERY_BLOCK: usize = 32;
/// The keys whose scores exist at a time: whole segments.
const KEY_SPAN: usize = 512;
/// Heads are packed until they have this many words for each thread.
const ROUND_WORDS: usize = 1 << 17;

pub fn attention(context: &Context, op: &Attention) -> Result<()> {
    let (queries, keys, values) = (context.read(op.queries)?, context.read(op.keys)?, context.read(op.values)?);
    let (shared_keys, mut output) = (context.read_optional(op.shared_keys)?, context.write(op.output)?);
    let (output, group, kernel) = (Scattered::new(&mut output), op.heads / op.kv_heads, context.arithmetic.kernel);
    let (key_size, value_size) = (queries.width / op.heads, values.width / op.kv_heads);
    let sequences = context.call.batch.sequences.iter();
    let mut heads = sequences.flat_map(|sequence| (0..op.kv_heads).map(move |index| (sequence, index))).peekable();
    while heads.peek().is_some() {
        let (mut round, mut words) = (Vec::new(), 0);
        while let Some((sequence, index)) = heads.next_if(|_| words < ROUND_WORDS * context.team.threads) {
            let keys = Packed::new(kernel.layout(key_size), sequence.length());
            let values = Packed::new(kernel.layout_with(sequence.length(), kernel.segment), value_size);
            words += keys.strips.len() + values.strips.len();
            round.push(Head { context, op, sequence, index, keys, values });
        }
        let strips = round.iter_mut().flat_map(|Head { sequence, index, keys, values, .. }| {
            let (of_keys, of_values) =
                (keys.pieces().map(|piece| (true, piece)), values.pieces().map(|piece| (false, piece)));
            of_values.chain(of_keys).map(|piece| (*sequence, *index, piece))
        });
        context.team.each(strips, |(sequence, head, (is_keys, piece))| match is_keys {
            true => pack_keys(sequence, (&keys, shared_keys.as_ref()), head, piece),
            false => pack_values(sequence, &values, head * value_size, piece),
        });
        // Later queries see more keys, so they go first, and the threads end together.
        let blocks = round.iter().flat_map(|head| {
            let Range { start, end } = head.sequence.rows;
            (start..end).step_by(QUERY_BLOCK).rev().map(move |first| (head, first..end.min(first + QUERY_BLOCK)))
        });
        context.team.each(blocks, |(head, rows)| {
            for query_head in head.index * group..(head.index + 1) * group {
                for row in rows.clone() {
                    queries.prefetch(row, query_head * key_size, key_size);
                    let start = (row * op.heads + query_head) * value_size;
                    vectors(value_size).for_each(|column| prefetch(output.address(start + column)));
                }
                head.attend(
                    rows.clone(),
                    |row| &queries.row(row)[query_head * key_size..],
                    |row, result| {
                        context.settle(op.output, row, result);
                        // SAFETY: each head of each row belongs to one task.
                        unsafe { output.piece((row * op.heads + query_head) * value_size, value_size) }
                            .copy_from_slice(result);
                    },
                );
            }
        });
    }
    Ok(())
}

/// The keys or the values of one head.
struct Packed {
    strips: Local,
    layout: Layout,
    count: usize,
}

/// The strips that one task packs.
struct Piece<'a> {
    strips: &'a mut [f32],
    layout: Layout,
    vectors: Range<usize>,
}

impl Packed {
    fn new(layout: Layout, count: usize) -> Self {
        Self { strips: Local::new(layout.strips(count)), layout, count }
    }

    fn pieces(&mut self) -> impl Iterator<Item = Piece<'_>> {
        let (layout, count) = (self.layout, self.count);
        let step = (16_384 / layout.depth).max(1).next_multiple_of(layout.lanes);
        let pieces = self.strips.chunks_mut(layout.strips(step)).zip((0..).step_by(step));
        pieces.map(move |(strips, first)| Piece { strips, layout, vectors: first..count.min(first + step) })
    }

    fn operand(&self, vectors: Range<usize>) -> Operand<'_> {
        Operand { words: &self.strips[self.layout.strips(vectors.start)..], layout: self.layout, count: vectors.len() }
    }
}

fn pack_keys(sequence: &Sequence, (own, shared): (&Array, Option<&Array>), head: usize, piece: Piece) {
    let Piece { strips, layout, vectors } = piece;
    let own_size = layout.depth - shared.map_or(0, |shared| shared.width);
    for segment in 0..layout.segments() {
        let start = layout.values(segment).start;
        layout.pack_strips(segment, vectors.len(), strips, |first, out| {
            let rows: [_; LANES] = from_fn(|lane| sequence.row_at((vectors.start + first + lane).min(vectors.end - 1)));
            rows.iter().for_each(|row| own.prefetch(row + LANES, head * own_size, own_size));
            let (of_own, of_shared) = out.split_at_mut(out.len().min(own_size.saturating_sub(start)));
            to_lanes(rows.map(|row| &own.row(row)[head * own_size + start.min(own_size)..]), of_own);
            if let Some(shared) = shared {
                to_lanes(rows.map(|row| &shared.row(row)[start.saturating_sub(own_size)..]), of_shared);
            }
        });
    }
}

/// Here the positions are the summed axis.
fn pack_values(sequence: &Sequence, values: &Array, first_column: usize, piece: Piece) {
    let Piece { strips, layout, vectors: columns } = piece;
    for segment in 0..layout.segments() {
        layout.pack_strips(segment, columns.len(), strips, |first, out| {
            let (start, count) = (first_column + columns.start + first, LANES.min(columns.len() - first));
            for (position, out) in layout.values(segment).zip(out) {
                let row = sequence.row_at(position);
                values.prefetch(row + LANES, start, count);
                match values.row(row)[start..].first_chunk() {
                    Some(whole) => *out = *whole,
                    None => out[..count].copy_from_slice(&values.row(row)[start..][..count]),
                }
            }
        });
    }
}

/// One key head of one sequence.
struct Head<'a> {
    context: &'a Context<'a>,
    op: &'a Attention,
    sequence: &'a Sequence,
    index: usize,
    keys: Packed,
    values: Packed,
}

impl Head<'_> {
    /// The positions that a row's query sees.
    fn visible(&self, row: usize) -> Range<usize> {
        let end = self.sequence.prefix.len() + row - self.sequence.rows.start + 1;
        self.op.window.map_or(0, |window| end.saturating_sub(window))..end
    }

    fn attend<'q>(&self, rows: Range<usize>, query: impl Fn(usize) -> &'q [f32], finish: impl Fn(usize, &mut [f32])) {
        let (kernel, count, scale) = (self.context.arithmetic.kernel, rows.len(), self.op.scale);
        let (of_queries, value_size) = (self.keys.layout, self.values.count);
        let (score_stride, sum_stride) = (KEY_SPAN + LANES, value_size.next_multiple_of(kernel.lanes));
        let mut queries = Local::new(of_queries.tiles(QUERY_BLOCK));
        let (mut scores, mut sums) = (Local::new(QUERY_BLOCK * score_stride), Local::new(QUERY_BLOCK * sum_stride));
        let mut shares = Local::new(kernel.layout_with(KEY_SPAN, kernel.segment).tiles(QUERY_BLOCK));
        let (mut tops, mut totals) = ([f32::MIN; QUERY_BLOCK], [0.0; QUERY_BLOCK]);
        of_queries.pack_tiles(count, &mut queries, |index| query(rows.start + index));

        let seen = self.visible(rows.start).start / kernel.segment * kernel.segment..self.visible(rows.end - 1).end;
        for first in seen.clone().step_by(KEY_SPAN) {
            let (keys, add) = (first..seen.end.min(first + KEY_SPAN), first > seen.start);
            let left = Operand { words: &queries, layout: of_queries, count };
            kernel.multiply(Multiplication::new(left, self.keys.operand(keys.clone()), &mut scores, score_stride));
            let layout = kernel.layout_with(keys.len().next_multiple_of(LANES), kernel.segment);
            let tiles = scores.chunks_mut(ROWS * score_stride).zip(shares.chunks_mut(layout.tiles(1)));
            for (first_row, (scores, packed)) in (0..count).step_by(ROWS).zip(tiles) {
                let visible = from_fn(|index| {
                    let visible = self.visible(rows.start + (first_row + index).min(count - 1));
                    visible.start.clamp(keys.start, keys.end) - first..visible.end.clamp(keys.start, keys.end) - first
                });
                let found = softmax(scores, layout.depth, visible, from_fn(|index| tops[first_row + index]), scale);
                for (index, (magnitude, top, total)) in (first_row..count).zip(found) {
                    self.context.note(Site::Sums, rows.start + index, magnitude);
                    if add && top > tops[index] {
                        let shrink = ((tops[index] - top) * scale).exp();
                        totals[index] *= shrink;
                        vector::scale(&mut sums[index * sum_stride..][..sum_stride], shrink, None);
                    }
                    (tops[index], totals[index]) = (top, totals[index] + total);
                }
                layout.pack_tiles(ROWS, packed, |index| &scores[index * score_stride..]);
            }
            let (left, right) = (Operand { words: &shares, layout, count }, self.values.operand(0..value_size));
            let job = Multiplication::new(left, right, &mut sums, sum_stride);
            kernel.multiply(Multiplication { first_segment: first / kernel.segment, add, ..job });
        }
        for ((row, sums), total) in rows.zip(sums.chunks_mut(sum_stride)).zip(totals) {
            vector::scale(&mut sums[..value_size], total.recip(), None);
            finish(row, &mut sums[..value_size]);
        }
    }
}

vectorized! {
    /// For the first `length` scores of each row of a tile: turns the visible ones into `exp((score - top) * scale)`,
    /// and the others into 0. Gives the visible scores' [`vector::magnitude`], the largest of them and `top`, which is
    /// the one used, and the sum of the results.
    fn softmax(
        simd; scores: &mut [f32], length: usize, visible: [Range<usize>; ROWS], tops: [f32; ROWS], scale: f32,
    ) -> [(u32, f32, f32); ROWS] {
        let (stride, zero) = (scores.len() / ROWS, f32x16::splat(simd, 0.0));
        let (mut magnitudes, mut largests, mut totals) = ([i32x16::splat(simd, 0); ROWS], [zero; ROWS], [zero; ROWS]);
        for (row, visible) in visible.iter().enumerate() {
            let scores = scores[row * stride..][..length].as_chunks::<LANES>().0;
            let (mut magnitude, mut largest) = (i32x16::splat(simd, 0), f32x16::splat(simd, tops[row]));
            let [early, inner, late] = parts(visible, scores.len());
            for scores in &scores[inner] {
                let x = f32x16::load_array_ref(simd, scores);
                (magnitude, largest) = (magnitude.max(magnitude_bits(x)), largest.max(x));
            }
            for index in early.chain(late) {
                let x = f32x16::load_array_ref(simd, &scores[index]);
                magnitude = magnitude.max(magnitude_bits(masked(x, index, visible, zero)));
                largest = largest.max(masked(x, index, visible, largest));
            }
            (magnitudes[row], largests[row]) = (magnitude, largest);
        }
        let tops = reduce_four(largests, #[inline(always)] |a, b| a.max(b)).to_array();
        for (row, visible) in visible.iter().enumerate() {
            let (scores, top, mut total) = (scores[row * stride..][..length].as_chunks_mut::<LANES>().0, tops[row], zero);
            let [_, inner, _] = parts(visible, scores.len());
            for (index, scores) in scores.iter_mut().enumerate() {
                let mut share = exp(simd, (f32x16::load_array_ref(simd, scores) - top) * scale);
                if !inner.contains(&index) {
                    share = masked(share, index, visible, zero);
                }
                total += share;
                share.store_array(scores);
            }
            totals[row] = total;
        }
        let magnitudes = reduce_four(magnitudes, #[inline(always)] |a, b| a.max(b)).to_array();
        let totals = reduce_four(totals, #[inline(always)] |a, b| a + b).to_array();
        from_fn(|row| (magnitudes[row] as u32, tops[row], totals[row]))
    }
}

/// Of `count` vectors: those before the wholly visible ones, these, and those after them.
#[inline(always)]
fn parts(visible: &Range<usize>, count: usize) -> [Range<usize>; 3] {
    let start = visible.start.div_ceil(LANES);
    let end = start.max(visible.end / LANES);
    [0..start, start..end, end..count]
}

/// The `index`th vector of a row, with `other` in the lanes that are not visible.
#[inline(always)]
fn masked<S: Simd>(x: f32x16<S>, index: usize, visible: &Range<usize>, other: f32x16<S>) -> f32x16<S> {
    let positions = i32x16::from_fn(x.simd, |lane| lane as i32) + (index * LANES) as i32;
    (positions.simd_ge(visible.start as i32) & positions.simd_lt(visible.end as i32)).select(x, other)
}
