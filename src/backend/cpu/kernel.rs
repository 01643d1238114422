//! One thread's product of packed rows and strips, in an order that keeps a strip's segment in the first-level cache.

use std::ops::Range;

use fearless_simd::prelude::*;
use fearless_simd::{f32x16, i32x16};

use super::pack::Layout;
use super::tile::{self, FLOATS, INTEGERS, Line, ROWS, Streams, WINOGRAD, WINOGRAD_VNNI};
use crate::simd::{LANES, has_avx_vnni, prefetch, prefetch_near, unrolled, vectorized};

/// Words in a segment.
const SEGMENT_WORDS: usize = 128;
/// How far ahead the left operand is fetched.
const TILES_AHEAD: usize = 3;

#[derive(Clone, Copy)]
pub struct Kernel {
    pub integer: bool,
    /// Lanes of the right operand's strips.
    pub lanes: usize,
    /// The values in a usual segment.
    pub segment: usize,
    /// For whole segments of integers.
    method: u8,
}

/// Tiles or strips.
#[derive(Clone, Copy)]
pub struct Operand<'a> {
    pub words: &'a [f32],
    pub layout: Layout,
    pub count: usize,
}

/// `sums[row * stride + column] = left[row] · right[column]`. Whole tiles of rows and vectors of columns are written.
pub struct Multiplication<'a> {
    pub left: Operand<'a>,
    pub right: Operand<'a>,
    /// Those of `left` to multiply.
    pub segments: Range<usize>,
    /// The segment of `right` that goes with the first of them. The last may end before its partner does.
    pub first_segment: usize,
    pub sums: &'a mut [f32],
    pub stride: usize,
    /// Whether to add to the sums.
    pub add: bool,
    /// For each row, or for none, where its results will go. That memory is fetched meanwhile.
    pub destinations: &'a [*const f32],
}

impl<'a> Multiplication<'a> {
    pub fn new(left: Operand<'a>, right: Operand<'a>, sums: &'a mut [f32], stride: usize) -> Self {
        Self {
            left,
            right,
            segments: 0..left.layout.segments(),
            first_segment: 0,
            sums,
            stride,
            add: false,
            destinations: &[],
        }
    }

    fn partner(&self, segment: usize) -> usize {
        self.first_segment + segment - self.segments.start
    }
}

impl Kernel {
    pub fn new(integer: bool) -> Self {
        let segment = if integer { 2 * SEGMENT_WORDS } else { SEGMENT_WORDS };
        Self { integer, lanes: strip_lanes(), segment, method: best_method() }
    }

    /// Segments are made even, with no short one at the end.
    pub fn layout(&self, depth: usize) -> Layout {
        let count = (depth - depth / 8).div_ceil(self.segment).max(depth / self.segment);
        self.layout_with(depth, depth.div_ceil(count).next_multiple_of(2 * LANES))
    }

    pub fn layout_with(&self, depth: usize, segment: usize) -> Layout {
        Layout { depth, segment, integer: self.integer, lanes: self.lanes }
    }

    pub fn multiply(&self, mut job: Multiplication) {
        for segment in job.segments.clone() {
            // Winograd's terms are those of whole segments.
            let whole = job.left.layout.body(segment).len() == job.right.layout.body(job.partner(segment)).len();
            match self.method {
                _ if !self.integer => multiply_floats(&mut job, segment),
                WINOGRAD if whole => multiply_folded(&mut job, segment),
                WINOGRAD_VNNI if whole => multiply_folded_vnni(&mut job, segment),
                _ => multiply_integers(&mut job, segment),
            }
        }
    }
}

/// Winograd's product needs vector pipes that add while the others multiply. AMD's cores have them. Intel's have one at
/// 256 bits, and it is free only if VNNI does the plain sums.
fn best_method() -> u8 {
    if has_avx_vnni() {
        return WINOGRAD_VNNI;
    }
    #[cfg(target_arch = "x86_64")]
    if is_x86_feature_detected!("sse4a") {
        return WINOGRAD;
    }
    INTEGERS
}

vectorized! {
    fn strip_lanes(_simd;) -> usize {
        if S::f32s::LEN == LANES { 4 * LANES } else { LANES }
    }

    fn multiply_floats(simd; job: &mut Multiplication, segment: usize) {
        strips::<S, FLOATS>(simd, job, segment);
    }

    fn multiply_integers(simd; job: &mut Multiplication, segment: usize) {
        strips::<S, INTEGERS>(simd, job, segment);
    }

    fn multiply_folded(simd; job: &mut Multiplication, segment: usize) {
        strips::<S, WINOGRAD>(simd, job, segment);
    }

    fn multiply_folded_vnni(simd; job: &mut Multiplication, segment: usize) {
        // Only AVX2 comes here, so the other levels need no copy of their own.
        if S::f32s::LEN != LANES / 2 {
            return multiply_folded(job, segment);
        }
        strips::<S, WINOGRAD_VNNI>(simd, job, segment);
    }
}

#[inline(always)]
fn strips<S: Simd, const METHOD: u8>(simd: S, job: &mut Multiplication, segment: usize) {
    let Operand { layout, count, .. } = job.right;
    for first in (0..count).step_by(layout.lanes) {
        let columns = first..count.min(first + layout.lanes);
        match columns.len().div_ceil(LANES) {
            _ if S::f32s::LEN < LANES => tiles::<S, 1, 1, METHOD>(simd, job, segment, columns),
            1 | 2 => tiles::<S, 4, 2, METHOD>(simd, job, segment, columns),
            _ => tiles::<S, 4, 4, METHOD>(simd, job, segment, columns),
        }
    }
}

#[inline(always)]
fn tiles<S: Simd, const WIDTH: usize, const USED: usize, const METHOD: u8>(
    simd: S,
    job: &mut Multiplication,
    segment: usize,
    columns: Range<usize>,
) {
    let (left, right, stride, partner) = (job.left, job.right, job.stride, job.partner(segment));
    let (block, pitch, length) = (left.layout.block(segment), left.layout.tiles(1), left.layout.body(segment).len());
    let (all, lines) = (right.words.as_chunks().0.as_chunks().0, right.layout.strips(1) / (WIDTH * LANES));
    let (strip, start) = (columns.start / (WIDTH * LANES) * lines, right.layout.body(partner).start);
    let steps: &[[Line<WIDTH>; LANES]] = all[strip + start..][..length].as_chunks().0;
    let [column_scales, column_terms] = &all[strip + right.layout.scale(partner)..][..2] else { return };
    let (add, last) = (job.add || segment > 0, segment + 1 == left.layout.segments());
    let (is_last_strip, tile_count) = (columns.end == right.count, left.count.div_ceil(ROWS));
    let mut destinations = if last { job.destinations } else { &[] }.chunks(ROWS);

    // The next pass over the tiles is with the next strip, or else with the first strip's next segment.
    let (next_right, next_left) = if is_last_strip {
        (start + length, if last { 0 } else { block.end })
    } else {
        (strip + lines + start, block.start)
    };
    let has_next = !is_last_strip || partner + 1 < right.layout.segments();
    let right_lines = if has_next { (WIDTH * LANES).div_ceil(tile_count).min(4) } else { 0 };
    let mut streams =
        Streams { left: left.words.as_ptr(), right: all.as_ptr().wrapping_add(next_right).cast(), right_lines };

    for tile in 0..tile_count {
        let later = tile + TILES_AHEAD.min(tile_count);
        let later =
            if later < tile_count { later * pitch + block.start } else { (later - tile_count) * pitch + next_left };
        streams.left = left.words.as_ptr().wrapping_add(later);
        prefetch(streams.left.wrapping_add(ROWS * length));
        for destination in destinations.next().unwrap_or_default() {
            (0..USED).for_each(|vector| prefetch(destination.wrapping_add(columns.start + vector * LANES)));
        }
        let (rows, scales) = left.words[tile * pitch + block.start..][..ROWS * length + LANES].split_at(ROWS * length);
        prefetch_near(scales.as_ptr());
        let mut words = [&[][..]; ROWS];
        unrolled!(index < ROWS { words[index] = rows[index * length..][..length].as_chunks().0 });
        let products = tile::products::<S, WIDTH, USED, METHOD>(simd, words, steps, &mut streams);
        unrolled!(index < ROWS {
            let (row_scale, row_term) = (scales[index], scales[ROWS + index]);
            let out = &mut job.sums[(tile * ROWS + index) * stride + columns.start..][..USED * LANES];
            unrolled!(vector < USED {
                let (mut product, out) = (products[index][vector], &mut out.as_chunks_mut().0[vector]);
                if METHOD != FLOATS {
                    let mut exact: i32x16<S> = product.bitcast();
                    if METHOD >= WINOGRAD {
                        let column_term: i32x16<S> = f32x16::load_array_ref(simd, &column_terms[vector]).bitcast();
                        exact -= column_term + row_term.to_bits() as i32;
                    }
                    product = f32x16::float_from(exact) * f32x16::load_array_ref(simd, &column_scales[vector]);
                }
                let before = if add { f32x16::load_array_ref(simd, out) } else { f32x16::splat(simd, 0.0) };
                product.mul_add(row_scale, before).store_array(out);
            });
        });
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::super::memory::Local;
    use super::*;

    fn product(kernel: Kernel, depth: usize, left: &[f32], right: &[f32]) -> Vec<f32> {
        let (layout, rows, columns) = (kernel.layout(depth), left.len() / depth, right.len() / depth);
        let (padded, stride) = (rows.next_multiple_of(ROWS), columns.next_multiple_of(kernel.lanes));
        let [mut packed, mut strips, mut sums] =
            [layout.tiles(rows), layout.strips(columns), padded * stride].map(Local::new);
        layout.pack_tiles(rows, &mut packed, |row| &left[row * depth..]);
        for segment in 0..layout.segments() {
            layout.pack_strips(segment, columns, &mut strips, |first, out| {
                let start = |lane: usize| (first + lane).min(columns - 1) * depth + layout.values(segment).start;
                crate::simd::to_lanes(std::array::from_fn(|lane| &right[start(lane)..]), out);
            });
        }
        let operand = |words, count| Operand { words, layout, count };
        kernel.multiply(Multiplication::new(operand(&packed, rows), operand(&strips, columns), &mut sums, stride));
        sums.chunks(stride).take(rows).flat_map(|row| &row[..columns]).copied().collect()
    }

    /// Vectors that are flat, which reaches the limit of the norm; one spike, which reaches that of a value; or noise.
    fn vectors(count: usize, depth: usize, seed: u32, size: f32) -> Vec<f32> {
        let value = |at: usize| {
            let noise = (at as u32 ^ seed).wrapping_mul(0x9e37_79b9).rotate_left(13).wrapping_mul(0x85eb_ca6b);
            [1.0, f32::from(at % depth % 256 < 9), noise as i32 as f32 / 2e9][at / depth % 3] * size
        };
        (0..count * depth).map(value).collect()
    }

    proptest! {
        #![proptest_config(ProptestConfig { cases: 64, rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn every_method_agrees_with_float64(
            rows in 1..10usize, columns in 1..140usize, depth in 1..700usize, seed: u32, exponent in -25..25,
        ) {
            let size = 10f32.powi(exponent);
            let (left, right) = (vectors(rows, depth, seed, size), vectors(columns, depth, !seed, size.recip()));
            let [floats, plain, folded, best] = [(false, FLOATS), (true, INTEGERS), (true, WINOGRAD), (true, best_method())]
                .map(|(integer, method)| product(Kernel { method, ..Kernel::new(integer) }, depth, &left, &right));
            prop_assert_eq!(&plain, &folded);
            prop_assert_eq!(&plain, &best);
            let dot = |a: &[f32], b: &[f32]| a.iter().zip(b).map(|(&a, &b)| f64::from(a) * f64::from(b)).sum::<f64>();
            for (at, (float, integer)) in floats.into_iter().zip(plain).enumerate() {
                let (a, b) = (&left[at / columns * depth..][..depth], &right[at % columns * depth..][..depth]);
                let (exact, most) = (dot(a, b), (dot(a, a) * dot(b, b)).sqrt());
                prop_assert!((f64::from(float) - exact).abs() <= 1e-5 * most, "{float} is not {exact}");
                prop_assert!((f64::from(integer) - exact).abs() <= 1e-3 * most, "{integer} is not {exact}");
            }
        }
    }
}
