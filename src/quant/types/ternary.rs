//! Types for models trained with the weights -1, 0 and 1.

use super::*;
use crate::quant::formula::Values;

pub(super) fn all() -> Vec<WeightType> {
    vec![
        row(34, "TQ1_0", 256, "qs:52 d:2", tq1_0),
        row(35, "TQ2_0", 256, "qs:64 d:2", |b| Formula::new(b.half("d"), b.runs("qs", 2, 32).minus(1))),
        row(36, "I2_S", 128, "qs:32", i2_s),
        row(134, "IQ1_BN", 64, "qs:13", iq1_bn).header(2),
        row(135, "IQ2_BN", 64, "qs:16", |b| Formula::new(Float::Row, b.runs("qs", 2, 16).minus(1))).header(4),
        row(335, "IQ2_BN_R4", 64, "qs:16/4", iq2_bn_r4).header(4).rows(4),
    ]
}

/// `place` gives a weight's byte, and which base-3 digit of it.
fn trits(b: &Block, place: fn(usize) -> (usize, usize)) -> Values {
    let powers = (0..b.weights).map(|j| 3u8.pow(place(j).1 as u32)).collect();
    Values::Trits(b.items("qs", b.weights, 8, |j| 8 * place(j).0), powers)
}

fn tq1_0(b: &Block) -> Formula {
    let place = |j| match j {
        ..160 => (j % 32, j / 32),
        160..240 => (32 + j % 16, (j - 160) / 16),
        _ => (48 + j % 4, (j - 240) / 4),
    };
    Formula::new(b.half("d"), trits(b, place))
}

fn iq1_bn(b: &Block) -> Formula {
    let place = |j| match (j / 16, j % 16) {
        (h, 15) => (12, 4 - h),
        (h, i) => (3 * h + i / 5, 4 - i % 5),
    };
    Formula::new(Float::Row, trits(b, place))
}

fn iq2_bn_r4(b: &Block) -> Formula {
    Formula::new(Float::Row, b.quads("qs", 2, IN_ORDER).minus(1))
}

/// The only scale is the tensor's.
fn i2_s(b: &Block) -> Formula {
    Formula::new(unscaled(), b.items("qs", 128, 2, |j| 8 * (j % 32) + 6 - 2 * (j / 32)).minus(1))
}
