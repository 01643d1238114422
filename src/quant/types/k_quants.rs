//! K-quants: evenly spaced levels, with an integer scale, and in some a minimum, for every 16 or 32 weights.

use super::*;

pub(super) fn all() -> Vec<WeightType> {
    vec![
        row(10, "Q2_K", 256, "sc:16 qs:64 d:2 dmin:2", |b| q2_k(b, b.runs("qs", 2, 32))),
        row(11, "Q3_K", 256, "qh:32 qs:64 sl:8 sh:4 d:2", |b| q3_k(b, b.runs("qs", 2, 32).then(b.runs("qh", 1, 32)))),
        row(12, "Q4_K", 256, "d:2 dmin:2 sc:12 qs:128", |b| q4_k(b, b.runs("qs", 4, 32))),
        row(13, "Q5_K", 256, "d:2 dmin:2 sc:12 qh:32 qs:128", q5_k),
        row(14, "Q6_K", 256, "qs:128 qh:64 sc:16 d:2", |b| q6_k(b, b.runs("qs", 4, 64).then(b.runs("qh", 2, 32)))),
        row(210, "Q2_K_R4", 256, "d:2 dmin:2 sc:16/1 qs:64/4", |b| q2_k(b, b.quads("qs", 2, IN_ORDER))).rows(4),
        row(211, "Q3_K_R4", 256, "d:2 sh:4/1 sl:8/1 qh:32/4 qs:64/4", q3_k_r4).rows(4),
        row(212, "Q4_K_R4", 256, "d:2 dmin:2 sh:4/1 sl:8/1 qs:128/4", |b| q4_k_r4(b, zipped_nibbles(b))).rows(4),
        row(213, "Q5_K_R4", 256, "d:2 dmin:2 sh:4/1 sl:8/1 qh:32/4 qs:128/4", q5_k_r4).rows(4),
        row(214, "Q6_K_R4", 256, "d:2 sc:16/1 qh:64/4 qs:128/4", q6_k_r4).rows(4),
    ]
}

fn affine(b: &Block, [scale, min]: [Bits; 2], codes: Bits) -> Formula {
    Formula::scaled(b.half("d"), scale.plain(), codes.plain()).minimum(b.half("dmin"), min.plain())
}

fn q2_k(b: &Block, codes: Bits) -> Formula {
    affine(b, [0, 1].map(|min| b.items("sc", 16, 4, |h| 8 * h + 4 * min)), codes)
}

fn q3_k(b: &Block, codes: Bits) -> Formula {
    Formula::scaled(b.half("d"), six_bit_runs(b), codes.minus(4))
}

fn q3_k_r4(b: &Block) -> Formula {
    q3_k(b, b.quads("qs", 2, IN_ORDER).then(b.quads("qh", 1, IN_ORDER)))
}

/// The first four scales and minimums have a byte each, whose top bits belong to the last four.
fn q4_k(b: &Block, codes: Bits) -> Formula {
    let six_bits = |min: usize| {
        let low = b.items("sc", 8, 4, |g| if g < 4 { 8 * (g + 4 * min) } else { 8 * (g + 4) + 4 * min });
        low.then(b.items("sc", 8, 2, |g| 8 * (g % 4 + 4 * min) + 4 + 2 * (g / 4)))
    };
    affine(b, [0, 1].map(six_bits), codes)
}

fn q4_k_r4(b: &Block, codes: Bits) -> Formula {
    let six_bits = |min: usize| {
        b.items("sl", 8, 4, |g| 8 * g + 4 * min).then(b.items("sh", 8, 2, |g| 8 * (g % 4) + 4 * (g / 4) + 2 * min))
    };
    affine(b, [0, 1].map(six_bits), codes)
}

fn q5_k(b: &Block) -> Formula {
    q4_k(b, b.runs("qs", 4, 32).then(b.runs("qh", 1, 32)))
}

fn q5_k_r4(b: &Block) -> Formula {
    q4_k_r4(b, zipped_nibbles(b).then(b.quads("qh", 1, MIDDLES_SWAPPED)))
}

fn q6_k(b: &Block, codes: Bits) -> Formula {
    Formula::scaled(b.half("d"), b.packed("sc", 8).signed(), codes.minus(32))
}

fn q6_k_r4(b: &Block) -> Formula {
    q6_k(b, zipped_nibbles(b).then(b.quads("qh", 2, MIDDLES_SWAPPED)))
}
