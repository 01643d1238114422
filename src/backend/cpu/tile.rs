//! The innermost product: four rows times a strip, over one segment, in registers.
//!
//! Integer sums are exact, and each F32 sum runs in order, so a result depends on its own row and column alone.
//!
//! Winograd's inner product uses `a·c + b·d = (a + d)(b + c) - a·b - c·d`, where the last two terms each belong to one
//! operand, and packing has them ready. It trades a multiplication for two additions, which pays on cores that have
//! more vector pipes than multipliers. Its sums are the plain ones, bit for bit.

use fearless_simd::prelude::*;
use fearless_simd::{f32x16, i16x32, i32x16};

use crate::simd::{LANES, prefetch, unrolled};

pub const ROWS: usize = 4;
/// Of each 16 words, this many are folded with the one 8 later. The rest are multiplied plainly, to keep all pipes busy.
pub const FOLDED: usize = 5;
const UNFOLDED: [usize; LANES - 2 * FOLDED] = [5, 6, 7, 13, 14, 15];

pub const FLOATS: u8 = 0;
pub const INTEGERS: u8 = 1;
pub const WINOGRAD: u8 = 2;

/// One word of each lane of a strip that is `WIDTH` vectors wide.
pub type Line<const WIDTH: usize> = [[f32; LANES]; WIDTH];

/// What later tiles will need. It is fetched a little at each step, because a burst would stall the products.
pub struct Streams {
    pub left: *const f32,
    pub right: *const f32,
    /// Cache lines of the right operand a step.
    pub right_lines: usize,
}

impl Streams {
    #[inline(always)]
    fn advance(&mut self) {
        unrolled!(line < ROWS { prefetch(self.left.wrapping_add(line * LANES)) });
        self.left = self.left.wrapping_add(ROWS * LANES);
        for _ in 0..self.right_lines {
            prefetch(self.right);
            self.right = self.right.wrapping_add(LANES);
        }
    }
}

/// The products for the first `USED` vectors of the strip: the bits of integers, unless `METHOD` is [`FLOATS`].
/// Winograd's still hold the operands' own terms.
#[inline(always)]
pub fn products<S: Simd, const WIDTH: usize, const USED: usize, const METHOD: u8>(
    simd: S,
    left: [&[[f32; LANES]]; ROWS],
    right: &[[Line<WIDTH>; LANES]],
    streams: &mut Streams,
) -> [[f32x16<S>; USED]; ROWS] {
    let mut sums = [[f32x16::splat(simd, 0.0); USED]; ROWS];
    let steps = left[0].iter().zip(left[1]).zip(left[2].iter().zip(left[3]));
    for (((first, second), (third, fourth)), right) in steps.zip(right) {
        let left = [first, second, third, fourth];
        streams.advance();
        if METHOD == WINOGRAD && WIDTH == 1 {
            // There are too few registers to mix the two kinds.
            unrolled!(word in [0, 1, 2, 3, 4] { folded::<S, WIDTH, USED, false>(simd, left, right, word, &mut sums) });
            unrolled!(word in [0, 1, 2, 3, 4, 5] { plain::<S, WIDTH, USED, METHOD>(simd, left, right, UNFOLDED[word], &mut sums) });
        } else if METHOD == WINOGRAD {
            unrolled!(word in [0, 1, 2, 3, 4] { folded::<S, WIDTH, USED, true>(simd, left, right, word, &mut sums) });
            plain::<S, WIDTH, USED, METHOD>(simd, left, right, UNFOLDED[FOLDED], &mut sums);
        } else {
            for quad in 0..LANES / 4 {
                unrolled!(word in [0, 1, 2, 3] { plain::<S, WIDTH, USED, METHOD>(simd, left, right, 4 * quad + word, &mut sums) });
            }
        }
    }
    sums
}

#[inline(always)]
fn plain<S: Simd, const WIDTH: usize, const USED: usize, const METHOD: u8>(
    simd: S,
    left: [&[f32; LANES]; ROWS],
    right: &[Line<WIDTH>; LANES],
    word: usize,
    sums: &mut [[f32x16<S>; USED]; ROWS],
) {
    unrolled!(row < ROWS {
        let left = f32x16::splat(simd, left[row][word]);
        unrolled!(vector < USED {
            let (right, sum) = (f32x16::load_array_ref(simd, &right[word][vector]), &mut sums[row][vector]);
            *sum = match METHOD {
                FLOATS => right.mul_add(left, *sum),
                _ => add_products(sum.bitcast(), left.bitcast(), right.bitcast()).bitcast(),
            };
        });
    });
}

/// One folded pair of words. If `MIXED`, a plain word takes turns with it, instruction by instruction: of the orders
/// tried on Zen 5, this shares the pipes best.
#[inline(always)]
fn folded<S: Simd, const WIDTH: usize, const USED: usize, const MIXED: bool>(
    simd: S,
    left: [&[f32; LANES]; ROWS],
    right: &[Line<WIDTH>; LANES],
    word: usize,
    sums: &mut [[f32x16<S>; USED]; ROWS],
) {
    let words = [word, word + LANES / 2, UNFOLDED[word]];
    unrolled!(row < ROWS {
        let other = (row + ROWS / 2) % ROWS;
        let a: i16x32<S> = f32x16::splat(simd, left[row][words[0]]).bitcast();
        let b: i16x32<S> = f32x16::splat(simd, left[row][words[1]]).bitcast();
        let e: i16x32<S> = f32x16::splat(simd, left[other][words[2]]).bitcast();
        unrolled!(vector < USED {
            let c: i16x32<S> = f32x16::load_array_ref(simd, &right[words[0]][vector]).bitcast();
            let d: i16x32<S> = f32x16::load_array_ref(simd, &right[words[1]][vector]).bitcast();
            let f: i16x32<S> = f32x16::load_array_ref(simd, &right[words[2]][vector]).bitcast();
            sums[row][vector] = add_products(sums[row][vector].bitcast(), a + d, b + c).bitcast();
            if MIXED {
                sums[other][vector] = add_products(sums[other][vector].bitcast(), e, f).bitcast();
            }
        });
    });
}

/// `sum + a.pairwise_dot_product(b)`, wrapping.
#[inline(always)]
fn add_products<S: Simd>(sum: i32x16<S>, a: i16x32<S>, b: i16x32<S>) -> i32x16<S> {
    #[cfg(target_arch = "x86_64")]
    if sum.simd.level().as_avx512().is_some() {
        use std::arch::x86_64::__m512i;
        /// The compiler would split the instruction in two, which is slower.
        #[inline]
        #[target_feature(enable = "avx512vnni")]
        fn fused(mut sum: __m512i, a: __m512i, b: __m512i) -> __m512i {
            // SAFETY: the instruction touches only its registers.
            unsafe {
                std::arch::asm!(
                    "vpdpwssd {}, {}, {}", inout(zmm_reg) sum, in(zmm_reg) a, in(zmm_reg) b,
                    options(pure, nomem, nostack, preserves_flags)
                );
            }
            sum
        }
        // SAFETY: this level includes VNNI.
        return unsafe { fused(sum.into(), a.into(), b.into()) }.simd_into(sum.simd);
    }
    sum + a.pairwise_dot_product(b)
}
