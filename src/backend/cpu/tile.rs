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
/// The same with AVX-VNNI, which processors without AVX-512 may have, and must have for this.
pub const WINOGRAD_VNNI: u8 = 3;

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
        if METHOD >= WINOGRAD && WIDTH == 1 {
            // There are too few registers to mix the two kinds.
            unrolled!(word in [0, 1, 2, 3, 4] { folded::<S, WIDTH, USED, METHOD>(simd, left, right, word, &mut sums) });
            unrolled!(word in [0, 1, 2, 3, 4, 5] {
                plain::<S, WIDTH, USED, METHOD>(simd, left, right, UNFOLDED[word], &mut sums);
            });
        } else if METHOD >= WINOGRAD {
            unrolled!(word in [0, 1, 2, 3, 4] { folded::<S, WIDTH, USED, METHOD>(simd, left, right, word, &mut sums) });
            plain::<S, WIDTH, USED, METHOD>(simd, left, right, UNFOLDED[FOLDED], &mut sums);
        } else {
            for quad in 0..LANES / 4 {
                unrolled!(word in [0, 1, 2, 3] {
                    plain::<S, WIDTH, USED, METHOD>(simd, left, right, 4 * quad + word, &mut sums);
                });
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
                _ => add_products::<S, METHOD>(sum.bitcast(), left.bitcast(), right.bitcast()).bitcast(),
            };
        });
    });
}

/// One folded pair of words. In a wide strip a plain word takes turns with it, instruction by instruction: of the orders
/// tried on Zen 5, this shares the pipes best.
#[inline(always)]
fn folded<S: Simd, const WIDTH: usize, const USED: usize, const METHOD: u8>(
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
            sums[row][vector] = add_products::<S, METHOD>(sums[row][vector].bitcast(), a + d, b + c).bitcast();
            if WIDTH > 1 {
                sums[other][vector] = add_products::<S, METHOD>(sums[other][vector].bitcast(), e, f).bitcast();
            }
        });
    });
}

/// `sum + a.pairwise_dot_product(b)`, wrapping. On x86 it is spelled out, because the compiler would split the fused
/// instructions in two, and reorder the plain sums until they no longer fit the registers.
#[inline(always)]
fn add_products<S: Simd, const METHOD: u8>(sum: i32x16<S>, a: i16x32<S>, b: i16x32<S>) -> i32x16<S> {
    #[cfg(target_arch = "x86_64")]
    {
        let simd = sum.simd;
        if simd.level().as_avx512().is_some() {
            // SAFETY: this level includes VNNI.
            return unsafe { x86::wide(sum.into(), a.into(), b.into()) }.simd_into(simd);
        }
        if simd.level().as_avx2().is_some() {
            let (sum, a, b) = (sum.split(), a.split(), b.split());
            // SAFETY: the level has AVX2, and a kernel takes the VNNI method only where it has detected that.
            return unsafe {
                let low = x86::narrow::<METHOD>(sum.0.into(), a.0.into(), b.0.into());
                fearless_simd::i32x8::simd_from(simd, low).combine(x86::narrow::<METHOD>(
                    sum.1.into(),
                    a.1.into(),
                    b.1.into(),
                ))
            };
        }
    }
    sum + a.pairwise_dot_product(b)
}

#[cfg(target_arch = "x86_64")]
mod x86 {
    use std::arch::asm;
    use std::arch::x86_64::{__m256i, __m512i, _mm256_madd_epi16};

    macro_rules! add_to {
        ($sum:ident, $instruction:literal, $class:ident, $($input:expr),*) => {
            // SAFETY: the instruction touches only its registers.
            unsafe {
                asm!($instruction, inout($class) $sum, $(in($class) $input,)* options(pure, nomem, nostack, preserves_flags))
            }
        };
    }

    #[inline]
    #[target_feature(enable = "avx512vnni")]
    pub fn wide(mut sum: __m512i, a: __m512i, b: __m512i) -> __m512i {
        add_to!(sum, "vpdpwssd {0}, {1}, {2}", zmm_reg, a, b);
        sum
    }

    #[inline]
    #[target_feature(enable = "avx2")]
    pub fn narrow<const METHOD: u8>(mut sum: __m256i, a: __m256i, b: __m256i) -> __m256i {
        if METHOD == super::WINOGRAD_VNNI {
            add_to!(sum, "{{vex}} vpdpwssd {0}, {1}, {2}", ymm_reg, a, b);
        } else {
            let products = _mm256_madd_epi16(a, b);
            add_to!(sum, "vpaddd {0}, {0}, {1}", ymm_reg, products);
        }
        sum
    }
}
