//! Non-linear types: a code chooses from unevenly spaced levels, which one bit a sub-block may shift.

use super::*;
use crate::quant::bits::in_runs;
use crate::quant::formula::Values;

pub(super) fn all() -> Vec<WeightType> {
    vec![
        row(23, "IQ4_XS", 256, "d:2 sh:2 sl:4 qs:128", iq4_xs),
        row(137, "IQ2_K", 256, "d:2 ex:2 sl:8 qs:64", |b| k(b, b.packed("sl", 4).minus(8), two_bits(b))),
        row(138, "IQ3_K", 256, "d:2 ex:2 sh:2 sl:8 qs:64 qh:32", iq3_k),
        row(139, "IQ4_K", 256, "d:2 ex:2 sh:4 sl:8 qs:128", |b| k(b, six_bit_scales(b), four_bits(b))),
        row(140, "IQ5_K", 256, "d:2 ex:2 sh:4 sl:8 qs:128 qh:32", |b| k(b, six_bit_scales(b), five_bits(b))),
        row(141, "IQ6_K", 256, "d:2 ex:2 sc:16 qs:128 qh:64", iq6_k),
        row(144, "IQ4_KS", 256, "sc:8 qs:128", |b| ks(b, four_bits(b))).header(4),
        row(145, "IQ2_KS", 256, "ex:1 sh:1 sl:4 qs:64", |b| low_ks(b, b.packed("sl", 4), two_bits(b))).header(2),
        row(146, "IQ4_KSS", 256, "qs:128", iq4_kss).header(4),
        row(152, "IQ5_KS", 256, "sc:8 qs:128 qh:32", |b| ks(b, five_bits(b))).header(4),
        row(156, "IQ3_KS", 256, "sh:1 ex:1 sl:4 qs:64 qh:32", iq3_ks).header(2),
        row(157, "IQ2_KL", 256, "sh:2 sl:4 qs:64 qh:16", iq2_kl).header(2),
        row(223, "IQ4_XS_R8", 256, "d:2 sh:2/1 sl:4/1 qs:128/4", iq4_xs_r8).rows(8),
        row(337, "IQ2_K_R4", 256, "d:2 ex:2/1 sl:8/1 qs:64/4", iq2_k_r4).rows(4),
        row(338, "IQ3_K_R4", 256, "d:2 ex:2/1 sh:2/1 sl:8/1 qs:64/4 qh:32/4", iq3_k_r4).rows(4),
        row(339, "IQ4_K_R4", 256, "d:2 ex:2/1 sh:4/1 sl:8/1 qs:128/4", iq4_k_r4).rows(4),
        row(340, "IQ5_K_R4", 256, "d:2 ex:2/1 sh:4/1 sl:8/1 qs:128/4 qh:32/4", iq5_k_r4).rows(4),
        row(344, "IQ4_KS_R4", 256, "sc:8/1 qs:128/4", |b| ks(b, zipped_nibbles(b))).header(4).rows(4),
        row(352, "IQ5_KS_R4", 256, "sc:8/1 qs:128/4 qh:32/4", |b| ks(b, zipped_five_bits(b))).header(4).rows(4),
    ]
}

const NL2: [i8; 4] = [-31, -13, 1, 17];
const NL3: [i8; 8] = [-63, -40, -23, -10, 1, 13, 28, 47];
const NL5: [i8; 32] = [
    -126, -114, -103, -92, -83, -74, -65, -57, -50, -43, -36, -30, -24, -18, -12, -6, -1, 5, 11, 17, 23, 29, 36, 43,
    51, 59, 68, 77, 87, 97, 109, 121,
];
const NL6: [i8; 64] = [
    -127, -121, -115, -109, -104, -98, -93, -88, -84, -79, -74, -70, -66, -62, -58, -54, -51, -47, -44, -40, -37, -34,
    -31, -28, -25, -22, -19, -16, -13, -11, -8, -5, -2, 0, 3, 6, 9, 12, 14, 17, 20, 23, 27, 30, 33, 36, 40, 44, 47, 51,
    55, 59, 63, 68, 72, 77, 82, 87, 92, 98, 103, 109, 115, 121,
];
const PAIRS: [i8; 64] = [
    -63, -23, -63, 13, -40, -63, -40, -10, -40, 13, -40, 47, -23, -40, -23, -23, -23, 1, -23, 13, -23, 28, -10, -63,
    -10, 1, -10, 13, -10, 47, 1, -23, 1, -10, 1, 1, 1, 13, 1, 28, 13, -40, 13, -23, 13, -10, 13, 1, 13, 13, 28, -63,
    28, -23, 28, 1, 28, 28, 28, 47, 47, -23, 47, 13,
];

/// The codes' width decides the levels, and how far the bit `shifted` moves them.
fn nonlinear(d: Float, scale: Numbers, shifted: Bits, codes: Bits) -> Formula {
    let (levels, step): (&[i8], _) = match codes.width() {
        2 => (&NL2, 5),
        3 => (&NL3, 4),
        4 => (&NL4, 4),
        5 => (&NL5, 2),
        _ => (&NL6, 1),
    };
    Formula::scaled(d, scale, codes.look_up(levels)).shift(shifted.look_up(&[0, step]))
}

fn two_bits(b: &Block) -> Bits {
    b.runs("qs", 2, 32)
}

fn three_bits(b: &Block) -> Bits {
    two_bits(b).then(b.runs("qh", 1, 32))
}

fn four_bits(b: &Block) -> Bits {
    b.runs("qs", 4, 16)
}

fn five_bits(b: &Block) -> Bits {
    b.runs("qs", 4, 32).then(b.runs("qh", 1, 32))
}

fn zipped_five_bits(b: &Block) -> Bits {
    zipped_nibbles(b).then(b.quads("qh", 1, HALVES_ZIPPED))
}

fn six_bit_scales(b: &Block) -> Numbers {
    b.packed("sl", 4).then(b.packed("sh", 2)).minus(32)
}

/// An odd magnitude in the low 4 bits, and above them its sign.
fn sign_and_odd(code: usize) -> f32 {
    (2 * (code % 16) + 1) as f32 * [1.0, -1.0][code / 16]
}

fn iq4_xs(b: &Block) -> Formula {
    Formula::scaled(b.half("d"), six_bit_scales(b), four_bits(b).look_up(&NL4))
}

fn iq4_xs_r8(b: &Block) -> Formula {
    let scale = b.runs("sl", 4, 4).then(b.runs("sh", 2, 2)).minus(32);
    Formula::scaled(b.half("d"), scale, b.quads("qs", 4, IN_ORDER).look_up(&NL4))
}

fn k(b: &Block, scale: Numbers, codes: Bits) -> Formula {
    nonlinear(b.half("d"), scale, b.packed("ex", 1), codes)
}

fn iq3_k(b: &Block) -> Formula {
    k(b, b.packed("sl", 4).then(b.packed("sh", 1)).map(sign_and_odd), three_bits(b))
}

fn iq6_k(b: &Block) -> Formula {
    k(b, b.packed("sc", 8).signed(), b.runs("qs", 4, 32).then(b.runs("qh", 2, 32)))
}

fn k_r4(b: &Block, scale: Numbers, codes: Bits) -> Formula {
    nonlinear(b.half("d"), scale, b.runs("ex", 1, 2), codes)
}

fn iq2_k_r4(b: &Block) -> Formula {
    k_r4(b, b.runs("sl", 4, 8).minus(8), b.quads("qs", 2, IN_ORDER))
}

fn iq3_k_r4(b: &Block) -> Formula {
    let scale = b.runs("sl", 4, 8).then(b.runs("sh", 1, 2)).map(sign_and_odd);
    k_r4(b, scale, b.quads("qs", 2, IN_ORDER).then(b.quads("qh", 1, IN_ORDER)))
}

fn iq4_k_r4(b: &Block) -> Formula {
    k_r4(b, six_bit_runs(b), zipped_nibbles(b))
}

fn iq5_k_r4(b: &Block) -> Formula {
    k_r4(b, six_bit_runs(b), zipped_five_bits(b))
}

fn low_ks(b: &Block, low_scale: Bits, codes: Bits) -> Formula {
    nonlinear(Float::Row, low_scale.then(b.packed("sh", 1)).minus(16), b.packed("ex", 1), codes)
}

fn iq3_ks(b: &Block) -> Formula {
    low_ks(b, b.runs("sl", 4, 4), three_bits(b))
}

fn odd_byte(seven: Bits) -> Numbers {
    seven.map(|code| 2.0 * code as f32 - 127.0)
}

fn ks(b: &Block, codes: Bits) -> Formula {
    nonlinear(Float::Row, odd_byte(b.items("sc", 8, 7, |g| 8 * g + 1)), b.items("sc", 8, 1, |g| 8 * g), codes)
}

/// IQ4_KS with its scale bytes in the lowest bits of 16-bit words. The other 15 bits, each combined with the one above
/// it, give four codes, so those always have an even number of set bits.
fn iq4_kss(b: &Block) -> Formula {
    let nibble = |j| in_runs(j, 4, 16);
    let three = b.items("qs", 256, 3, |j| nibble(j) + 1);
    let own = b.items("qs", 256, 1, |j| Some(nibble(j)).filter(|bit| bit % 16 != 0)).then(three.clone());
    let above = three.then(b.items("qs", 256, 1, |j| Some(nibble(j) + 4).filter(|bit| bit % 16 != 0)));
    let scale = b.scattered("qs", 8, 7, |g, bit| 16 * (8 * g + bit + 1));
    nonlinear(Float::Row, odd_byte(scale), b.items("qs", 8, 1, |g| 128 * g), own.xor(above))
}

fn iq2_kl(b: &Block) -> Formula {
    let pairs = Values::Grid(four_bits(b).then(b.runs("qh", 1, 16)), PAIRS.into());
    Formula::scaled(Float::Row, b.runs("sl", 4, 4).then(b.packed("sh", 2)).minus(32), pairs)
}
