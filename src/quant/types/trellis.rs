//! Trellis types: a seed generates the values of 4 or 8 weights.
//!
//! The factors 1.05 and 1.01 are those of ik_llama.cpp's matrix products, which give its perplexity. Its row decoder
//! leaves them out.

use super::*;
use crate::quant::formula::Values;

pub(super) fn all() -> Vec<WeightType> {
    vec![
        row(153, "IQ2_KT", 256, "sl:4 ql:64", iq2_kt).header(4),
        row(154, "IQ3_KT", 256, "sl:4 ql:64 sg:32", iq3_kt).header(4),
        row(155, "IQ4_KT", 256, "sw:32 ql:64 qh:32", iq4_kt).header(4),
        row(158, "IQ1_KT", 256, "sc:8 ql:32 qh:16", iq1_kt).header(4),
    ]
}

fn trellis(scale: Numbers, seeds: Bits) -> Formula {
    Formula::scaled(Float::Row, scale, Values::Trellis { seeds, absolute: false })
}

fn iq1_kt(b: &Block) -> Formula {
    let seeds = b.packed("ql", 8).then(b.runs("qh", 4, 16)).then(b.items("sc", 32, 1, |o| 8 * (o / 4) + 4 + o % 4));
    trellis(b.items("sc", 8, 4, |g| 8 * g).look_up(&NL4), seeds)
}

fn iq2_kt(b: &Block) -> Formula {
    trellis(b.runs("sl", 4, 4).look_up(&NL4), b.packed("ql", 16)).factor(1.05)
}

fn iq3_kt(b: &Block) -> Formula {
    let magnitudes = Values::Trellis { seeds: b.packed("ql", 16), absolute: true };
    let signs = b.scattered("sg", 32, 8, |o, bit| 8 * (8 * (o % 4) + bit) + o / 4).plain();
    Formula::scaled(Float::Row, b.runs("sl", 4, 4).plain(), magnitudes).factor(1.01).signs(signs)
}

/// Every 32 weights have a word with the seeds' shared top bit, the scale, and three more bits of each seed.
fn iq4_kt(b: &Block) -> Formula {
    let own =
        b.packed("ql", 8).then(b.runs("qh", 4, 32)).then(b.items("sw", 64, 3, |c| 32 * (c / 8) + 8 + 3 * (c % 8)));
    trellis(b.items("sw", 8, 7, |g| 32 * g + 1).minus(64), own.then(b.items("sw", 8, 1, |g| 32 * g)))
}
