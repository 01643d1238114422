//! Types with one scale a block, or a row.

use super::*;
use crate::quant::scalar::e4m3_to_f32;

pub(super) fn all() -> Vec<WeightType> {
    vec![
        row(2, "Q4_0", 32, "d:2 qs:16", q4_0),
        row(3, "Q4_1", 32, "d:2 m:2 qs:16", |b| plus_m(b, nibbles(b))),
        row(6, "Q5_0", 32, "d:2 qh:4 qs:16", |b| Formula::new(b.half("d"), five_bits(b).minus(16))),
        row(7, "Q5_1", 32, "d:2 m:2 qh:4 qs:16", |b| plus_m(b, five_bits(b))),
        row(8, "Q8_0", 32, "d:2 qs:32", q8_0),
        row(20, "IQ4_NL", 32, "d:2 qs:16", |b| Formula::new(b.half("d"), nibbles(b).look_up(&NL4))),
        row(31, "Q4_0_4_4", 32, "d:2 qs:16/4", q4_0_arm).rows(4),
        row(32, "Q4_0_4_8", 32, "d:2 qs:16/8", q4_0_arm).rows(4),
        row(33, "Q4_0_8_8", 32, "d:2 qs:16/8", q4_0_arm).rows(8),
        row(39, "MXFP4", 32, "e:1 qs:16", mxfp4),
        row(40, "NVFP4", 64, "e:4 qs:32", nvfp4),
        row(41, "Q1_0", 128, "d:2 qs:16", |b| Formula::new(b.half("d"), b.packed("qs", 1).look_up(&[-1, 1]))),
        row(42, "Q2_0", 64, "d:2 qs:16", |b| Formula::new(b.half("d"), b.packed("qs", 2).minus(1))),
        row(133, "Q6_0", 32, "d:2 qh:8 qs:16", q6_0),
        row(151, "Q8_KV", 32, "qs:32", q8_kv).header(8),
        row(202, "Q4_0_R8", 32, "d:2 qs:16/4", q4_0).rows(8),
        row(206, "Q5_0_R4", 32, "d:2 qh:4 qs:16/4", q5_0_r4).rows(4),
        row(208, "Q8_0_R8", 32, "d:2 qs:32/4", q8_0).rows(8),
        row(220, "IQ4_NL_R4", 32, "d:2 qs:16/4", |b| Formula::new(b.half("d"), zipped_nibbles(b).look_up(&NL4)))
            .rows(4),
        row(233, "Q6_0_R4", 32, "d:2 qh:8/4 qs:16/4", q6_0_r4).rows(4),
        row(353, "MXFP4_R8", 32, "e:1 qs:16/4", mxfp4).rows(8),
        row(397, "Q8_K_R16", 256, "d:2 qs:256/4", |b| offset_binary(b, b.packed("qs", 8), 128.0)).rows(16),
        row(398, "Q8_KV_R8", 32, "qs:32/4", q8_kv).header(4).rows(8),
        row(399, "Q8_K_R8", 256, "d:2 qs:256/4", q8_0).rows(8),
    ]
}

/// The E2M1 values doubled; the scales are halved to match.
const FP4: [i8; 16] = [0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12];

fn nibbles(b: &Block) -> Bits {
    b.runs("qs", 4, 16)
}

fn five_bits(b: &Block) -> Bits {
    nibbles(b).then(b.packed("qh", 1))
}

fn plus_m(b: &Block, codes: Bits) -> Formula {
    Formula::new(b.half("d"), codes.plain()).minimum(b.half("m"), Numbers::constant(-1.0))
}

fn q4_0(b: &Block) -> Formula {
    Formula::new(b.half("d"), nibbles(b).minus(8))
}

fn q4_0_arm(b: &Block) -> Formula {
    Formula::new(b.half("d"), nibbles(b).flipped(8).minus(8))
}

fn q5_0_r4(b: &Block) -> Formula {
    offset_binary(b, zipped_nibbles(b).then(b.quads("qh", 1, EVENS_FIRST)), 16.0)
}

fn q6_0(b: &Block) -> Formula {
    let high = b.items("qh", 32, 2, |j| 8 * (j % 8) + 4 * (j / 8 % 2) + 2 * (j / 16));
    Formula::new(b.half("d"), nibbles(b).then(high).minus(32))
}

fn q6_0_r4(b: &Block) -> Formula {
    offset_binary(b, zipped_nibbles(b).then(b.quads("qh", 2, IN_ORDER)), 32.0)
}

fn q8_0(b: &Block) -> Formula {
    Formula::new(b.half("d"), b.packed("qs", 8).signed())
}

fn q8_kv(b: &Block) -> Formula {
    Formula::new(Float::Row, b.packed("qs", 8).signed())
}

fn mxfp4(b: &Block) -> Formula {
    let d = b.packed("e", 8).map(|exponent| 2f64.powi(exponent as i32 - 128) as f32);
    Formula::new(Float::Table(d), nibbles(b).look_up(&FP4))
}

/// As llama.cpp's CPU decoder has it, the scale's sign is ignored, and the two NaN patterns are numbers.
fn nvfp4(b: &Block) -> Formula {
    let d = b.packed("e", 8).map(|byte| match byte {
        0x7f => 0.0,
        0xff => 240.0,
        _ => e4m3_to_f32(byte as u8 & 127) / 2.0,
    });
    Formula::new(Float::Table(d), b.runs("qs", 4, 8).look_up(&FP4))
}
