//! The layout of both operands of a product, and the rounding to 16-bit integers.
//!
//! A vector (a row of activations, or one output's weights) is cut along the summed axis into segments, and packed as
//! words. A word is one F32 or two integers; either way it is kept in an `f32`. Each segment also has two words of its
//! own: its scale, and the term that Winograd's product has to take back.
//!
//! The left operand is *tiles* of four rows. For each segment a tile has a block: the rows' words, and then a cache line
//! with their scales and terms. The right operand is *strips* of a few vectors, as `[word][lane]`, with all scales and
//! terms at the end.
//!
//! Integers are scaled so that their Euclidean norm over the segment stays below the root of 2^31. By the Cauchy-Schwarz
//! inequality no dot product of two segments can then overflow, and typical values keep 13 bits.

use std::ops::Range;

use fearless_simd::prelude::*;
use fearless_simd::{f32x16, i16x32, i32x8, i32x16};

use super::memory::Local;
use super::tile::{FOLDED, ROWS};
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

    /// The layout of vectors that have only this segment.
    pub fn alone(&self, segment: usize) -> Self {
        Self { depth: self.values(segment).len(), ..*self }
    }

    /// The words that hold a segment's values.
    pub fn body(&self, segment: usize) -> Range<usize> {
        let values = self.values(segment);
        self.words(values.start)..self.words(values.end)
    }

    /// The word of a strip that holds a segment's scale.
    pub fn scale(&self, segment: usize) -> usize {
        self.words(self.depth) + 2 * segment
    }

    /// The words of the strips for `count` vectors.
    pub fn strips(&self, count: usize) -> usize {
        count.next_multiple_of(self.lanes) * self.scale(self.segments())
    }

    /// Where a segment's block is in a tile.
    pub fn block(&self, segment: usize) -> Range<usize> {
        let body = self.body(segment);
        ROWS * body.start + LANES * segment..ROWS * body.end + LANES * (segment + 1)
    }

    /// The words of the tiles for `count` rows.
    pub fn tiles(&self, count: usize) -> usize {
        count.div_ceil(ROWS) * (ROWS * self.words(self.depth) + LANES * self.segments())
    }

    /// Packs `count` rows. The last tile is filled up with the last row.
    pub fn pack_tiles<'a>(&self, count: usize, tiles: &mut [f32], row: impl Fn(usize) -> &'a [f32]) {
        for (first, tile) in (0..count).step_by(ROWS).zip(tiles.chunks_mut(self.tiles(1))) {
            pack_tile(self, std::array::from_fn(|index| row((first + index).min(count - 1))), tile);
        }
    }

    /// Packs one segment of `count` vectors. `fill` gives the segment's values of the 16 from the given one on; results
    /// in lanes past the last vector are not used.
    pub fn pack_strips(
        &self,
        segment: usize,
        count: usize,
        strips: &mut [f32],
        mut fill: impl FnMut(usize, &mut [Lanes]),
    ) {
        let length = self.values(segment).len();
        let mut room = Local::new(LANES * length.next_multiple_of(if self.integer { 2 * LANES } else { LANES }));
        let values = room.as_chunks_mut().0;
        values[length..].fill([0.0; LANES]);
        for first in vectors(count) {
            fill(first, &mut values[..length]);
            let strip = &mut strips[first / self.lanes * self.strips(1) + first % self.lanes..];
            pack_lanes(self, segment, values, strip.as_chunks_mut().0);
        }
    }
}

vectorized! {
    fn pack_tile(simd; layout: &Layout, rows: [&[f32]; ROWS], tile: &mut [f32]) {
        let folded = i32x16::from_fn(simd, |word| -i32::from(word < FOLDED));
        for segment in 0..layout.segments() {
            let (values, length) = (layout.values(segment), layout.body(segment).len());
            let (bodies, scales) = tile[layout.block(segment)].split_at_mut(ROWS * length);
            if !layout.integer {
                for (body, row) in bodies.chunks_mut(length).zip(rows) {
                    body[..values.len()].copy_from_slice(&row[values.clone()]);
                    body[values.len()..].fill(0.0);
                }
                scales[..ROWS].fill(1.0);
                continue;
            }
            let (mut largest, mut squares) = ([folded; ROWS], [f32x16::splat(simd, 0.0); ROWS]);
            unrolled!(row < ROWS {
                let (values, mut size) = (&rows[row][values.clone()], Size::new(simd));
                for step in 0..length / LANES {
                    size.add(load_two(simd, values, 2 * LANES * step));
                }
                (largest[row], squares[row]) = (size.largest, size.squares());
            });
            let largest = reduce_four(largest, #[inline(always)] |a, b| a.max(b));
            let factors = factors(largest, reduce_four(squares, #[inline(always)] |a, b| a + b), layout.segment);
            let mut own_products = [folded; ROWS];
            unrolled!(row < ROWS {
                let (values, factor) = (&rows[row][values.clone()], f32x16::splat(simd, factors[row]));
                let mut products = i32x8::splat(simd, 0);
                for (step, out) in bodies[row * length..][..length].as_chunks_mut::<LANES>().0.iter_mut().enumerate() {
                    let words = paired(load_two(simd, values, 2 * LANES * step), factor);
                    let (early, late) = words.split();
                    products += early.pairwise_dot_product(late);
                    words.bitcast::<f32x16<S>>().store_array(out);
                }
                own_products[row] &= products.combine(products);
            });
            let terms: f32x16<S> = reduce_four(own_products, #[inline(always)] |a, b| a + b).bitcast();
            scales[..ROWS].copy_from_slice(&(1.0 / factors).to_array()[..ROWS]);
            scales[ROWS..2 * ROWS].copy_from_slice(&terms.to_array()[..ROWS]);
        }
    }

    /// `strip` starts at the first word of these lanes.
    fn pack_lanes(simd; layout: &Layout, segment: usize, values: &[Lanes], strip: &mut [Lanes]) {
        let (width, body, scale) = (layout.lanes / LANES, layout.body(segment), layout.scale(segment));
        if !layout.integer {
            return values.iter().zip(body).for_each(|(values, word)| strip[word * width] = *values);
        }
        let mut sizes = [Size::new(simd); 2];
        for quad in values.as_chunks::<4>().0 {
            unrolled!(at in [0, 1] {
                sizes[at].add([f32x16::load_array_ref(simd, &quad[at]), f32x16::load_array_ref(simd, &quad[at + 2])]);
            });
        }
        let (largest, squares) = (sizes[0].largest.max(sizes[1].largest), sizes[0].squares() + sizes[1].squares());
        let (factors, mut own_products) = (factors(largest, squares, layout.segment), i32x16::splat(simd, 0));
        for (step, values) in values.as_chunks::<{ 2 * LANES }>().0.iter().enumerate() {
            let out = &mut strip[(body.start + step * LANES) * width..][..(LANES - 1) * width + 1];
            unrolled!(word in [0, 1, 2, 3, 4, 5, 6, 7] {
                let mut words = [i16x32::splat(simd, 0); 2];
                unrolled!(half in [0, 1] {
                    let at = word + half * LANES / 2;
                    let pair = [f32x16::load_array_ref(simd, &values[at]), f32x16::load_array_ref(simd, &values[at + LANES])];
                    words[half] = paired(pair, factors);
                    words[half].bitcast::<f32x16<S>>().store_array(&mut out[at * width]);
                });
                if word < FOLDED {
                    own_products += words[0].pairwise_dot_product(words[1]);
                }
            });
        }
        (1.0 / factors).store_array(&mut strip[scale * width]);
        own_products.bitcast::<f32x16<S>>().store_array(&mut strip[(scale + 1) * width]);
    }
}

/// Rounds values, and those 16 later, into the halves of words. That pairing takes no shuffle.
#[inline(always)]
fn paired<S: Simd>([low, high]: [f32x16<S>; 2], factors: f32x16<S>) -> i16x32<S> {
    let low: i32x16<S> = low.mul_add(factors, ROUNDER).bitcast();
    let high: i32x16<S> = high.mul_add(factors, ROUNDER).bitcast();
    ((low & 0xffff) | (high << 16)).bitcast()
}

#[inline(always)]
fn load_two<S: Simd>(simd: S, x: &[f32], at: usize) -> [f32x16<S>; 2] {
    match x.get(at..at + 2 * LANES) {
        Some(both) => [f32x16::from_slice(simd, &both[..LANES]), f32x16::from_slice(simd, &both[LANES..])],
        None => [load(simd, x, at), load(simd, x, at + LANES)],
    }
}

/// How large some values are, lane by lane.
#[derive(Clone, Copy)]
struct Size<S: Simd> {
    largest: i32x16<S>,
    squares: [f32x16<S>; 2],
}

impl<S: Simd> Size<S> {
    #[inline(always)]
    fn new(simd: S) -> Self {
        Self { largest: i32x16::splat(simd, 0), squares: [f32x16::splat(simd, 0.0); 2] }
    }

    #[inline(always)]
    fn add(&mut self, [low, high]: [f32x16<S>; 2]) {
        self.largest = self.largest.max(magnitude_bits(low).max(magnitude_bits(high)));
        self.squares = [low.mul_add(low, self.squares[0]), high.mul_add(high, self.squares[1])];
    }

    #[inline(always)]
    fn squares(&self) -> f32x16<S> {
        self.squares[0] + self.squares[1]
    }
}

/// What to multiply segments by before rounding. It is NaN if a value is not finite, so that the conversion hides
/// nothing.
#[inline(always)]
fn factors<S: Simd>(largest: i32x16<S>, squares: f32x16<S>, length: usize) -> f32x16<S> {
    let (simd, largest) = (largest.simd, largest.bitcast::<f32x16<S>>());
    let by_value = VALUE_LIMIT / largest.max(1e-33);
    // Where the squares have left F32's range, the largest value bounds the norm.
    let has_norm = largest.simd_ge(1e-15) & largest.simd_lt(1e15);
    let factors = has_norm.select(by_value.min(NORM_LIMIT / squares.sqrt()), by_value * (length as f32).sqrt().recip());
    largest.simd_le(f32::MAX).select(factors, f32x16::splat(simd, f32::NAN))
}
