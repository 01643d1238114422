//! Two heads side by side. The base's logits for a block of rows and one slab wait in scratch for the tested head's.

use std::ops::Range;

use anyhow::Result;
use fearless_simd::f32x16;
use fearless_simd::prelude::*;

use super::context::Context;
use super::memory::{self, Scattered};
use super::product::score_rows;
use super::{Arithmetic, tiling, vector};
use crate::program::{Contrast, Gap, Score};
use crate::simd::{exp, load, load_or, vectorized, vectors};

/// Enough to give each thread whole tiles, and few enough that the waiting logits stay in the last-level cache.
fn block_rows() -> usize {
    1024.max(64 * super::cores())
}

pub fn scratch_words(arithmetic: Arithmetic, op: &Contrast, rows: usize, slab: usize) -> usize {
    let rows = rows.min(block_rows());
    let packed =
        |Score { matrix, .. }: &Score| tiling::scratch_words(arithmetic.kernel_for(matrix), matrix.inputs(), rows, 1);
    rows * stride(slab) + packed(&op.tested).max(packed(&op.base))
}

/// What follows the waiting logits in scratch starts at a whole cache line.
fn stride(slab: usize) -> usize {
    slab.next_multiple_of(16)
}

pub fn contrast(context: &Context, op: &Contrast) -> Result<()> {
    let (call, weights) = (context.call, context.weights()?);
    let (rows, stride) = (call.rows(op.output), stride(call.slab.len()));
    let (mut scratch, mut gaps) = (memory::write::<f32>(call.scratch)?, context.write(op.output)?);
    if call.slab.start == 0 {
        bytemuck::cast_slice_mut(&mut gaps).fill(Gap { max: f32::MIN, sum: 0.0 });
    }
    let (waiting, scratch) = scratch.split_at_mut(rows.min(block_rows()) * stride);
    let (waiting, gaps) = (Scattered::new(waiting), Scattered::new(&mut gaps));
    for first in (0..rows).step_by(block_rows()) {
        let block = first..rows.min(first + block_rows());
        // Tile after tile, so that a task walks straight through memory. Both heads cut the columns alike.
        // SAFETY: one thread has all the columns of a row, and takes one piece at a time.
        let base_logits = |row: usize, columns: Range<usize>| unsafe {
            waiting.piece(columns.start * block.len() + (row - first) * columns.len(), columns.len())
        };
        score_rows(context, &op.base, &weights[1..], block.clone(), scratch, |row, columns, logits| {
            base_logits(row, columns).copy_from_slice(logits);
        })?;
        score_rows(context, &op.tested, &weights[..1], block.clone(), scratch, |row, columns, tested| {
            // SAFETY: as above.
            let gap = unsafe { gaps.piece(row * Gap::WIDTH, Gap::WIDTH) };
            widen(&mut bytemuck::cast_slice_mut(gap)[0], base_logits(row, columns), tested);
        })?;
    }
    Ok(())
}

fn widen(gap: &mut Gap, base: &[f32], tested: &[f32]) {
    let largest = vector::maximum(base);
    if largest > gap.max {
        *gap = Gap { max: largest, sum: gap.sum * (gap.max - largest).exp() };
    }
    gap.sum += weighted_difference(base, tested, gap.max);
}

vectorized! {
    /// `Σ exp(base - top) * (base - tested)`.
    fn weighted_difference(simd; base: &[f32], tested: &[f32], top: f32) -> f32 {
        let mut sum = f32x16::splat(simd, 0.0);
        for at in vectors(base.len()) {
            let weight = exp(simd, load_or(simd, base, at, top) - top);
            sum = weight.mul_add(load(simd, base, at) - load(simd, tested, at), sum);
        }
        sum.reduce_sum()
    }
}
