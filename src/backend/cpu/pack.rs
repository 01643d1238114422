//! The layout of both operands of a product, and the rounding to 16-bit integers.
//!
//! A *strip* is a few vectors side by side, its lanes: rows of activations, or outputs of a weight matrix. It is cut
//! along the summed axis into segments, and each is stored as a scale for every lane, then `[word][lane]`. A word is one
//! F32 or two integers; either way it is kept in an `f32`.
//!
//! A lane's integers are scaled so that their Euclidean norm over the segment stays below the root of 2^31. By the
//! Cauchy-Schwarz inequality no dot product of two lanes can then overflow, and typical values keep 13 bits.

use std::ops::Range;

use fearless_simd::prelude::*;
use fearless_simd::{f32x4, f32x16, i32x16};

use super::simd::*;

/// The root of 2^31, less what rounding can add to a norm.
const NORM_LIMIT: f32 = 46_300.0;
const VALUE_LIMIT: f32 = 32_767.0;

#[derive(Clone, Copy)]
pub struct Layout {
    /// A multiple of 4.
    pub lanes: usize,
    /// The length of the summed axis.
    pub depth: usize,
    /// Values in a full segment: a multiple of 32.
    pub segment: usize,
    pub integer: bool,
}

impl Layout {
    /// The words of one lane that hold `values` values.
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

    /// Where a segment starts in its strip.
    pub fn offset(&self, segment: usize) -> usize {
        segment * (1 + self.words(self.segment)) * self.lanes
    }

    /// The length of a strip.
    pub fn size(&self) -> usize {
        (self.segments() + self.words(self.depth)) * self.lanes
    }

    /// The length of the strips for `count` vectors.
    pub fn size_of(&self, count: usize) -> usize {
        count.div_ceil(self.lanes) * self.size()
    }

    /// Packs the vectors `index..index + 4` of consecutive strips.
    pub fn pack(&self, vectors: [&[f32]; 4], strips: &mut [f32], index: usize) {
        let strip = &mut strips[index / self.lanes * self.size()..];
        pack_four(self, vectors, strip, index % self.lanes);
    }

    /// Packs `count` vectors. Lanes past the last repeat it, and their results are not used.
    pub fn pack_all<'a>(&self, count: usize, vector: impl Fn(usize) -> &'a [f32], strips: &mut [f32]) {
        for index in (0..count.next_multiple_of(self.lanes)).step_by(4) {
            self.pack([0, 1, 2, 3].map(|lane| vector((index + lane).min(count - 1))), strips, index);
        }
    }
}

vectorized! {
    fn pack_four(simd; layout: &Layout, vectors: [&[f32]; 4], strip: &mut [f32], lane: usize) {
        let lanes = layout.lanes;
        for segment in 0..layout.segments() {
            let values = layout.values(segment);
            let parts = [0, 1, 2, 3].map(|index| &vectors[index][values.clone()]);
            let (scales, body) = strip[layout.offset(segment)..].split_at_mut(lanes);
            let mut factors = [1.0; 4];
            if layout.integer {
                for index in 0..4 {
                    factors[index] = factor(simd, parts[index]);
                }
            }
            scales[lane..lane + 4].copy_from_slice(&factors.map(f32::recip));
            for (step, out) in body[..layout.words(values.len()) * lanes].chunks_exact_mut(LANES * lanes).enumerate() {
                let mut words = [[0.0; LANES]; 4];
                for index in 0..4 {
                    words[index] = match layout.integer {
                        true => integer_pairs(simd, parts[index], 2 * LANES * step, factors[index]),
                        false => load(simd, parts[index], LANES * step),
                    }
                    .to_array();
                }
                for (quad, out) in out.chunks_exact_mut(4 * lanes).enumerate() {
                    let take = |index: usize| f32x4::from_slice(simd, &words[index][4 * quad..][..4]);
                    let (even, odd) = (take(0).interleave(take(2)), take(1).interleave(take(3)));
                    let (low, high) = (even.0.interleave(odd.0), even.1.interleave(odd.1));
                    for (word, across) in [low.0, low.1, high.0, high.1].into_iter().enumerate() {
                        across.store_slice(&mut out[word * lanes + lane..][..4]);
                    }
                }
            }
        }
    }
}

/// What to multiply `x` by before rounding. It is NaN if a value is not finite, so that the conversion hides nothing.
#[inline(always)]
fn factor<S: Simd>(simd: S, x: &[f32]) -> f32 {
    let (mut largest, mut squares) = (i32x16::splat(simd, 0), [f32x16::splat(simd, 0.0); 2]);
    for at in (0..x.len()).step_by(2 * LANES) {
        for (half, sum) in squares.iter_mut().enumerate() {
            let x = load(simd, x, at + half * LANES);
            largest = largest.max(magnitude_bits(x));
            *sum = x.mul_add(x, *sum);
        }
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

/// Pairs each value with the one 16 later, which takes no shuffle. Both operands do so, so the sums are unchanged.
#[inline(always)]
fn integer_pairs<S: Simd>(simd: S, x: &[f32], at: usize, factor: f32) -> f32x16<S> {
    let low: i32x16<S> = load(simd, x, at).mul_add(factor, ROUNDER).bitcast();
    let high: i32x16<S> = load(simd, x, at + LANES).mul_add(factor, ROUNDER).bitcast();
    ((low & 0xffff) | (high << 16)).bitcast()
}
