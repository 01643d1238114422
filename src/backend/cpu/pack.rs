//! The layout of both operands of a product, and the rounding to 16-bit integers.
//!
//! A vector (a row of activations, or one output's weights) is cut along the summed axis into segments, and packed as
//! words. A word is one F32 or two integers; either way it is kept in an `f32`. After the values come two words for each
//! segment: its scale, and the term that Winograd's product has to take back. The left operand is such rows. The right
//! operand is *strips*: a few of them transposed, `[word][lane]`.
//!
//! Integers are scaled so that their Euclidean norm over the segment stays below the root of 2^31. By the Cauchy-Schwarz
//! inequality no dot product of two segments can then overflow, and typical values keep 13 bits.

use std::ops::Range;

use fearless_simd::prelude::*;
use fearless_simd::{f32x16, i16x32, i32x8, i32x16};

use super::memory::Local;
use super::tile::FOLDED;
use crate::simd::*;

/// The root of 2^31, less what rounding can add to a norm.
const NORM_LIMIT: f32 = 46_300.0;
/// Leaves room for adding two values, as Winograd's product does.
const VALUE_LIMIT: f32 = 16_383.0;

#[derive(Clone, Copy)]
pub struct Layout {
    /// The length of the summed axis.
    pub depth: usize,
    /// Values in a full segment: a multiple of 32.
    pub segment: usize,
    pub integer: bool,
    /// The vectors in a strip: a multiple of 16.
    pub lanes: usize,
}

impl Layout {
    /// The words that hold `values` values.
    pub fn words(&self, values: usize) -> usize {
        if self.integer { values.div_ceil(2 * LANES) * LANES } else { values.next_multiple_of(LANES) }
    }

    pub fn segments(&self) -> usize {
        self.depth.div_ceil(self.segment)
    }

    /// The stretch of the summed axis that a segment covers.
    pub fn values(&self, segment: usize) -> Range<usize> {
        segment * self.segment..self.depth.min((segment + 1) * self.segment)
    }

    /// The words that hold a segment's values.
    pub fn body(&self, segment: usize) -> Range<usize> {
        let values = self.values(segment);
        self.words(values.start)..self.words(values.end)
    }

    /// The word that holds a segment's scale.
    pub fn scale(&self, segment: usize) -> usize {
        self.words(self.depth) + 2 * segment
    }

    /// The words of a packed row.
    pub fn row(&self) -> usize {
        self.scale(self.segments()).next_multiple_of(LANES)
    }

    /// The words of the strips for `count` vectors.
    pub fn strips(&self, count: usize) -> usize {
        count.next_multiple_of(self.lanes) * self.row()
    }

    pub fn pack_row(&self, values: &[f32], row: &mut [f32]) {
        pack_row(self, &values[..self.depth], row);
    }

    /// Makes strips of `count` vectors, each of which `pack` turns into a packed row.
    pub fn pack_strips(&self, count: usize, strips: &mut [f32], mut pack: impl FnMut(usize, &mut [f32])) {
        let size = self.row();
        let mut rows = Local::new(LANES * size);
        for first in (0..count).step_by(LANES) {
            (first..count).zip(rows.chunks_mut(size)).for_each(|(index, row)| pack(index, row));
            // Lanes past the last vector repeat it, and their results are not used.
            let rows = std::array::from_fn(|lane| &rows[lane.min(count - first - 1) * size..][..size]);
            transpose(rows, &mut strips[first / self.lanes * self.lanes * size + first % self.lanes..], self.lanes);
        }
    }
}

vectorized! {
    fn pack_row(simd; layout: &Layout, values: &[f32], row: &mut [f32]) {
        let (body, scales) = row.split_at_mut(layout.scale(0));
        let scales = &mut scales.as_chunks_mut::<2>().0[..layout.segments()];
        if !layout.integer {
            body[..values.len()].copy_from_slice(values);
            body[values.len()..].fill(0.0);
            return scales.fill([1.0, 0.0]);
        }
        // All factors come first: each ends in a long chain of dependent steps, and these then overlap.
        for (values, scales) in values.chunks(layout.segment).zip(scales.iter_mut()) {
            scales[0] = factor(simd, values);
        }
        let folded = i32x8::from_fn(simd, |word| -i32::from(word < FOLDED));
        for ((values, body), scales) in values.chunks(layout.segment).zip(body.chunks_mut(layout.segment / 2)).zip(scales) {
            let (factor, mut own_products) = (f32x16::splat(simd, scales[0]), i32x8::splat(simd, 0));
            for (step, out) in body.as_chunks_mut::<LANES>().0.iter_mut().enumerate() {
                // Each value is paired with the one 16 later, which takes no shuffle.
                let [low, high] = load_two(simd, values, 2 * LANES * step);
                let low: i32x16<S> = low.mul_add(factor, ROUNDER).bitcast();
                let high: i32x16<S> = high.mul_add(factor, ROUNDER).bitcast();
                let words: i16x32<S> = ((low & 0xffff) | (high << 16)).bitcast();
                let (early, late) = words.split();
                own_products += early.pairwise_dot_product(late);
                words.bitcast::<f32x16<S>>().store_array(out);
            }
            *scales = [scales[0].recip(), f32::from_bits((own_products & folded).reduce_sum() as u32)];
        }
    }

    /// `out[index * stride + lane] = rows[lane][index]`, for rows of one length.
    pub fn transpose(simd; rows: [&[f32]; LANES], out: &mut [f32], stride: usize) {
        let length = rows[0].len();
        let mut whole = [&[][..]; LANES];
        for (whole, row) in whole.iter_mut().zip(rows) {
            *whole = row[..length].as_chunks().0;
        }
        for (step, out) in out.chunks_mut(LANES * stride).take(length / LANES).enumerate() {
            let mut block = [f32x16::splat(simd, 0.0); LANES];
            unrolled!(lane in [0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15] {
                block[lane] = f32x16::load_array_ref(simd, &whole[lane][step]);
            });
            let (block, out) = (shuffled(shuffled(shuffled(shuffled(block)))), &mut out[..(LANES - 1) * stride + LANES]);
            unrolled!(index in [0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15] {
                block[index].store_slice(&mut out[index * stride..][..LANES]);
            });
        }
        for index in length / LANES * LANES..length {
            out[index * stride..].iter_mut().zip(rows).for_each(|(out, row)| *out = row[index]);
        }
    }
}

/// A perfect shuffle of all values. Four of them transpose the block.
#[inline(always)]
fn shuffled<S: Simd>(block: [f32x16<S>; LANES]) -> [f32x16<S>; LANES] {
    let mut out = block;
    unrolled!(index in [0, 1, 2, 3, 4, 5, 6, 7] {
        (out[2 * index], out[2 * index + 1]) = block[index].interleave(block[index + LANES / 2]);
    });
    out
}

#[inline(always)]
fn load_two<S: Simd>(simd: S, x: &[f32], at: usize) -> [f32x16<S>; 2] {
    match x.get(at..at + 2 * LANES) {
        Some(both) => [f32x16::from_slice(simd, &both[..LANES]), f32x16::from_slice(simd, &both[LANES..])],
        None => [load(simd, x, at), load(simd, x, at + LANES)],
    }
}

/// What to multiply `x` by before rounding. It is NaN if a value is not finite, so that the conversion hides nothing.
#[inline(always)]
fn factor<S: Simd>(simd: S, x: &[f32]) -> f32 {
    let (mut largest, mut squares) = (i32x16::splat(simd, 0), [f32x16::splat(simd, 0.0); 2]);
    for step in 0..x.len().div_ceil(2 * LANES) {
        let [low, high] = load_two(simd, x, 2 * LANES * step);
        largest = largest.max(magnitude_bits(low).max(magnitude_bits(high)));
        squares = [low.mul_add(low, squares[0]), high.mul_add(high, squares[1])];
    }
    let largest = f32::from_bits(largest.reduce_max() as u32);
    if (1e-15..1e15).contains(&largest) {
        (VALUE_LIMIT / largest).min(NORM_LIMIT / (squares[0] + squares[1]).reduce_sum().sqrt())
    } else if largest.is_finite() {
        // The squares have left F32's range, so bound the norm by the largest value.
        VALUE_LIMIT / (x.len() as f32).sqrt() / largest.max(1e-33)
    } else {
        f32::NAN
    }
}
