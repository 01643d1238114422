//! Grid types: one index chooses 4 or 8 values from a fixed table, and signs or an offset are stored apart.

use super::*;
use crate::quant::bits::in_runs;
use crate::quant::formula::Values;

pub(super) fn all() -> Vec<WeightType> {
    vec![
        row(16, "IQ2_XXS", 256, "d:2 qs:64", iq2_xxs),
        row(17, "IQ2_XS", 256, "d:2 qs:64 sc:8", |b| iq2_xs(b, even_parity)),
        row(18, "IQ3_XXS", 256, "d:2 qs:64 ss:32", iq3_xxs),
        row(19, "IQ1_S", 256, "d:2 qs:32 qh:16", |b| iq1_s(b, b.half("d"))),
        row(21, "IQ3_S", 256, "d:2 qs:64 qh:8 sg:32 sc:4", iq3_s),
        row(22, "IQ2_S", 256, "d:2 qs:32 sg:32 qh:8 sc:8", iq2_s),
        row(29, "IQ1_M", 256, "qs:32 qh:16 sc:8", iq1_m),
        row(216, "IQ2_XXS_R4", 256, "d:2 ss:32/4 qs:32/4", |b| xxs_r4(b, &IQ2_XXS)).rows(4),
        row(217, "IQ2_XS_R4", 256, "d:2 qs:64/8 sc:8/1", |b| iq2_xs(b, differences)).rows(4),
        row(218, "IQ3_XXS_R4", 256, "d:2 ss:32/4 qs:64/8", |b| xxs_r4(b, &IQ3_XXS)).rows(4),
        row(219, "IQ1_S_R4", 32, "qs:4/1 qh:2", |b| iq1_s(b, Float::Row)).header(2).rows(4),
        row(221, "IQ3_S_R4", 256, "d:2 qs:64/1 qh:8/1 sg:32/4 sc:4/1", iq3_s_r4).rows(4),
        row(222, "IQ2_S_R4", 256, "d:2 qs:32/4 qh:8/1 sg:32/4 sc:8/1", iq2_s).rows(4),
        row(229, "IQ1_M_R4", 32, "qs:4/1 qh:2/1 sc:1", iq1_m_r4).header(2).rows(4),
    ]
}

struct Grid {
    /// A word for each entry, with a digit for each value, which indexes `levels`.
    digits: &'static str,
    levels: &'static [i8],
    factor: f32,
}

const IQ1: Grid = Grid { digits: include_str!("grids/iq1.txt"), levels: &[-1, 0, 1], factor: 1.0 };
const IQ2_XXS: Grid = Grid { digits: include_str!("grids/iq2_xxs.txt"), levels: &[8, 25, 43], factor: 0.125 };
const IQ2_XS: Grid = Grid { digits: include_str!("grids/iq2_xs.txt"), ..IQ2_XXS };
const IQ2_S: Grid = Grid { digits: include_str!("grids/iq2_s.txt"), ..IQ2_XXS };
const IQ3_XXS: Grid =
    Grid { digits: include_str!("grids/iq3_xxs.txt"), levels: &[4, 12, 20, 28, 36, 44, 52, 62], factor: 0.25 };
const IQ3_S: Grid = Grid { digits: include_str!("grids/iq3_s.txt"), levels: &[1, 3, 5, 7, 9, 11, 13, 15], factor: 1.0 };

impl Grid {
    fn formula(&self, d: Float, scale: Numbers, index: Bits) -> Formula {
        let digits = self.digits.chars().filter_map(|digit| digit.to_digit(10));
        let values = Values::Grid(index, digits.map(|digit| self.levels[digit as usize]).collect());
        Formula::scaled(d, scale, values).factor(self.factor)
    }
}

/// Eight signs from seven: the last makes the number of negative ones even.
fn even_parity(seven: usize) -> f32 {
    (seven + 128 * (seven.count_ones() as usize % 2)) as f32
}

/// Eight signs from seven, each the difference of two neighbours.
fn differences(seven: usize) -> f32 {
    (seven ^ (seven << 1)) as f32
}

/// Every 32 weights have a 32-bit word, `stride` bits after the last, with four times seven signs and then the scale.
fn xxs(b: &Block, grid: &Grid, index: Bits, field: &str, stride: usize) -> Formula {
    let word = |g: usize| stride * (g + 1) - 32;
    let signs = b.items(field, 32, 7, |o| word(o / 4) + 7 * (o % 4)).map(even_parity);
    grid.formula(b.half("d"), b.items(field, 8, 4, |g| word(g) + 28).odd(), index).signs(signs)
}

fn iq2_xxs(b: &Block) -> Formula {
    xxs(b, &IQ2_XXS, b.items("qs", 32, 8, |o| 64 * (o / 4) + 8 * (o % 4)), "qs", 64)
}

fn iq3_xxs(b: &Block) -> Formula {
    xxs(b, &IQ3_XXS, b.packed("qs", 8), "ss", 32)
}

fn xxs_r4(b: &Block, grid: &Grid) -> Formula {
    let scale = b.scattered("ss", 8, 4, |g, bit| 8 * (4 * g + bit)).odd();
    grid.formula(b.half("d"), scale, b.packed("qs", 8)).signs(b.items("ss", 32, 7, |o| 8 * o + 1).map(differences))
}

fn iq2_xs(b: &Block, signs: fn(usize) -> f32) -> Formula {
    let (index, signs) = (b.items("qs", 32, 9, |o| 16 * o), b.items("qs", 32, 7, |o| 16 * o + 9).map(signs));
    IQ2_XS.formula(b.half("d"), b.packed("sc", 4).odd(), index).signs(signs)
}

fn iq2_s(b: &Block) -> Formula {
    let index = b.packed("qs", 8).then(b.packed("qh", 2));
    IQ2_S.formula(b.half("d"), b.packed("sc", 4).odd(), index).signs(b.packed("sg", 8).plain())
}

fn iq3_s(b: &Block) -> Formula {
    let index = b.packed("qs", 8).then(b.packed("qh", 1));
    IQ3_S.formula(b.half("d"), b.packed("sc", 4).odd(), index).signs(b.packed("sg", 8).plain())
}

fn iq3_s_r4(b: &Block) -> Formula {
    let index = b.items("qs", 64, 8, |c| 8 * (c / 8 * 8 + EVENS_FIRST[c % 8])).then(b.packed("qh", 1));
    let signs = b.scattered("sg", 32, 8, |o, bit| in_runs(8 * o + bit, 1, 4)).plain();
    IQ3_S.formula(b.half("d"), b.runs("sc", 4, 4).odd(), index).signs(signs)
}

fn eighth(negative: Bits) -> Numbers {
    negative.map(|bit| [0.125, -0.125][bit])
}

fn iq1_s(b: &Block, d: Float) -> Formula {
    let (octets, groups) = (b.weights / 8, b.weights / 32);
    let index = b.packed("qs", 8).then(b.items("qh", octets, 3, |o| 16 * (o / 4) + 3 * (o % 4)));
    let scale = b.items("qh", groups, 3, |g| 16 * g + 12).odd();
    IQ1.formula(d, scale, index).shift(eighth(b.items("qh", groups, 1, |g| 16 * g + 15)))
}

fn iq1_m_with(b: &Block, d: Float, scale: Numbers) -> Formula {
    let octets = b.weights / 8;
    let index = b.packed("qs", 8).then(b.items("qh", octets, 3, |o| 4 * o));
    IQ1.formula(d, scale, index).shift(eighth(b.items("qh", octets, 1, |o| 4 * o + 3)))
}

/// The half float is spread over the top nibbles of the four words that hold the scales.
fn iq1_m(b: &Block) -> Formula {
    let d = (0..4).map(|word| b.items("sc", 1, 4, |_| 16 * word + 12)).fold(Bits::default(), Bits::then);
    iq1_m_with(b, Float::Half(d), b.items("sc", 16, 3, |h| 16 * (h / 4) + 3 * (h % 4)).odd())
}

fn iq1_m_r4(b: &Block) -> Formula {
    iq1_m_with(b, Float::Row, b.packed("sc", 4).plain())
}
