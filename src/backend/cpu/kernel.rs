//! The innermost product: strips of rows times a strip of columns, over one segment.
//!
//! Integer sums are exact, and each F32 sum runs in order, so a result depends on its own row and column alone.

use fearless_simd::prelude::*;
use fearless_simd::{f32x16, i16x32, i32x16};

use super::pack::Layout;
use super::simd::{LANES, vectorized};

/// Words in a segment, which keeps a strip of columns in the first-level cache.
const SEGMENT_WORDS: usize = 256;

#[derive(Clone, Copy)]
pub struct Kernel {
    pub integer: bool,
    /// Lanes of the left operand's strips.
    pub rows: usize,
    /// Lanes of the right operand's.
    pub columns: usize,
    /// The most values in a segment.
    pub segment: usize,
}

/// One segment of some strips of rows and of some strips of columns.
pub struct Operands<'a> {
    /// Starts at the segment in the first strip.
    pub left: &'a [f32],
    pub left_stride: usize,
    pub right: &'a [f32],
    pub right_stride: usize,
    pub rows: usize,
    pub columns: usize,
    /// It may be less than the segment has.
    pub words: usize,
}

impl Kernel {
    pub fn new(integer: bool) -> Self {
        let (rows, columns) = tile_shape();
        Self { integer, rows, columns, segment: if integer { 2 * SEGMENT_WORDS } else { SEGMENT_WORDS } }
    }

    /// The layouts of the left and the right operand. Segments are made even, with no short one at the end.
    pub fn layouts(&self, depth: usize) -> (Layout, Layout) {
        let count = (depth - depth / 8).div_ceil(self.segment);
        self.layouts_with(depth, depth.div_ceil(count).next_multiple_of(2 * LANES))
    }

    pub fn layouts_with(&self, depth: usize, segment: usize) -> (Layout, Layout) {
        let left = Layout { lanes: self.rows, depth, segment, integer: self.integer };
        (left, Layout { lanes: self.columns, ..left })
    }

    /// `sums[row * stride + column] = left[row] · right[column]` over the whole depth. Whole strips are written.
    pub fn multiply(
        &self,
        depth: usize,
        left: (&[f32], usize),
        right: (&[f32], usize),
        sums: &mut [f32],
        stride: usize,
    ) {
        let (of_rows, of_columns) = self.layouts(depth);
        for segment in 0..of_rows.segments() {
            let operands = Operands {
                left: &left.0[of_rows.offset(segment)..],
                left_stride: of_rows.size(),
                right: &right.0[of_columns.offset(segment)..],
                right_stride: of_columns.size(),
                rows: left.1,
                columns: right.1,
                words: of_rows.words(of_rows.values(segment).len()),
            };
            self.multiply_segment(&operands, sums, stride, segment > 0);
        }
    }

    pub fn multiply_segment(&self, operands: &Operands, sums: &mut [f32], stride: usize, add: bool) {
        segment_product(self.integer, operands, sums, stride, add);
    }
}

vectorized! {
    fn tile_shape(_simd;) -> (usize, usize) {
        if S::f32s::LEN == LANES { (8, 2 * LANES) } else { (4, LANES) }
    }

    fn segment_product(simd; integer: bool, operands: &Operands, sums: &mut [f32], stride: usize, add: bool) {
        match (S::f32s::LEN == LANES, integer) {
            (true, true) => tiles::<S, 8, 2, true>(simd, operands, sums, stride, add),
            (true, false) => tiles::<S, 8, 2, false>(simd, operands, sums, stride, add),
            (false, true) => tiles::<S, 4, 1, true>(simd, operands, sums, stride, add),
            (false, false) => tiles::<S, 4, 1, false>(simd, operands, sums, stride, add),
        }
    }
}

#[inline(always)]
fn tiles<S: Simd, const ROWS: usize, const VECTORS: usize, const INTEGER: bool>(
    simd: S,
    operands: &Operands,
    sums: &mut [f32],
    stride: usize,
    add: bool,
) {
    let (columns, length, row_strips) = (VECTORS * LANES, 1 + operands.words, operands.rows.div_ceil(ROWS));
    let share = (length * VECTORS).div_ceil(row_strips);
    for strip in 0..operands.columns.div_ceil(columns) {
        let right = &operands.right[strip * operands.right_stride..][..length * columns];
        let (column_scales, right) =
            right.as_chunks::<LANES>().0.as_chunks::<VECTORS>().0.split_first().expect("has scales");
        let next = right.as_ptr().cast::<f32>().wrapping_add(operands.right_stride).wrapping_sub(columns);
        for tile in 0..row_strips {
            // The next strip comes from memory, so each tile fetches a part of it.
            for line in tile * share..(tile + 1) * share {
                prefetch(next.wrapping_add(line * LANES));
            }
            let left = &operands.left[tile * operands.left_stride..][..length * ROWS];
            let (row_scales, left) = left.as_chunks::<ROWS>().0.split_first().expect("has scales");
            let products = if INTEGER { integer_tile(simd, left, right) } else { float_tile(simd, left, right) };
            for row in 0..ROWS {
                let out = &mut sums[(tile * ROWS + row) * stride + strip * columns..][..columns];
                for (vector, out) in out.as_chunks_mut::<LANES>().0.iter_mut().enumerate() {
                    let scaled = products[row][vector] * f32x16::load_array_ref(simd, &column_scales[vector]);
                    let before = if add { f32x16::load_array_ref(simd, out) } else { f32x16::splat(simd, 0.0) };
                    scaled.mul_add(row_scales[row], before).store_array(out);
                }
            }
        }
    }
}

#[inline(always)]
fn float_tile<S: Simd, const ROWS: usize, const VECTORS: usize>(
    simd: S,
    left: &[[f32; ROWS]],
    right: &[[[f32; LANES]; VECTORS]],
) -> [[f32x16<S>; VECTORS]; ROWS] {
    let mut sums = [[f32x16::splat(simd, 0.0); VECTORS]; ROWS];
    for (left, right) in left.as_chunks::<4>().0.iter().zip(right.as_chunks::<4>().0) {
        for word in 0..4 {
            for (row, sums) in sums.iter_mut().enumerate() {
                for (vector, sum) in sums.iter_mut().enumerate() {
                    *sum = f32x16::load_array_ref(simd, &right[word][vector]).mul_add(left[word][row], *sum);
                }
            }
        }
    }
    sums
}

/// The compiler joins the multiplication and the addition into one instruction where VNNI has it.
#[inline(always)]
fn integer_tile<S: Simd, const ROWS: usize, const VECTORS: usize>(
    simd: S,
    left: &[[f32; ROWS]],
    right: &[[[f32; LANES]; VECTORS]],
) -> [[f32x16<S>; VECTORS]; ROWS] {
    let mut sums = [[i32x16::splat(simd, 0); VECTORS]; ROWS];
    for (left, right) in left.iter().zip(right) {
        for (row, sums) in sums.iter_mut().enumerate() {
            let pair: i16x32<S> = f32x16::splat(simd, left[row]).bitcast();
            for (vector, sum) in sums.iter_mut().enumerate() {
                *sum += pair.pairwise_dot_product(f32x16::load_array_ref(simd, &right[vector]).bitcast::<i16x32<S>>());
            }
        }
    }
    let mut floats = [[f32x16::splat(simd, 0.0); VECTORS]; ROWS];
    for (float, sum) in floats.as_flattened_mut().iter_mut().zip(sums.as_flattened()) {
        *float = f32x16::float_from(*sum);
    }
    floats
}

#[inline(always)]
fn prefetch(_address: *const f32) {
    // SAFETY: a prefetch reads nothing and cannot fault, whatever the address.
    #[cfg(target_arch = "x86_64")]
    unsafe {
        std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T1 }>(_address.cast());
    }
}
