//! The table of all types, one file a family.
//!
//! Fields have the same names throughout: `d`, `m` and `dmin` are half floats; `qs` or `ql` holds the low bits of the
//! codes and `qh` the high ones; `sc`, or `sl` and `sh`, the scales of sub-blocks; `sg` signs; `ex` shifts.
//! The constant tables are those of the formats' owners, llama.cpp and ik_llama.cpp.

mod grid;
mod k_quants;
mod nonlinear;
mod small;
mod ternary;
mod trellis;

use super::bits::{Bits, Block};
use super::formula::{Float, Formula, Numbers};
use super::{Coding, Scalar, WeightType};

pub(super) fn all() -> Vec<WeightType> {
    let families = [scalars, small::all, k_quants::all, grid::all, nonlinear::all, trellis::all, ternary::all];
    let mut types: Vec<_> = families.into_iter().flat_map(|family| family()).collect();
    types.sort_by_key(|kind| kind.id);
    types
}

fn scalars() -> Vec<WeightType> {
    let row = |id, name, block, layout, scalar| WeightType::new(id, name, block, layout, Coding::Scalar(scalar));
    vec![
        row(0, "F32", 1, "v:4", Scalar::F32),
        row(1, "F16", 1, "v:2", Scalar::F16),
        row(24, "I8", 1, "v:1", Scalar::I8),
        row(25, "I16", 1, "v:2", Scalar::I16),
        row(26, "I32", 1, "v:4", Scalar::I32),
        row(27, "I64", 1, "v:8", Scalar::I64),
        row(28, "F64", 1, "v:8", Scalar::F64),
        row(30, "BF16", 1, "v:2", Scalar::BF16),
        row(43, "F8_E4M3", 1, "v:1", Scalar::F8),
        row(230, "BF16_R16", 2, "v:4", Scalar::BF16).rows(16),
    ]
}

fn row(id: u32, name: &'static str, block: usize, layout: &'static str, formula: fn(&Block) -> Formula) -> WeightType {
    WeightType::new(id, name, block, layout, Coding::Blocks(formula))
}

// The orders in which interleaved types store the eight quads of 32 weights.
const IN_ORDER: [usize; 8] = [0, 1, 2, 3, 4, 5, 6, 7];
const EVENS_FIRST: [usize; 8] = [0, 2, 4, 6, 1, 3, 5, 7];
const MIDDLES_SWAPPED: [usize; 8] = [0, 2, 1, 3, 4, 6, 5, 7];
const HALVES_ZIPPED: [usize; 8] = [0, 4, 1, 5, 2, 6, 3, 7];

pub(crate) const NL4: [i8; 16] = [-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113];

/// The low 4 bits of the codes of most interleaved types.
fn zipped_nibbles(b: &Block) -> Bits {
    b.quads("qs", 4, HALVES_ZIPPED)
}

/// Sixteen signed 6-bit scales, as Q3_K and several interleaved types store them.
fn six_bit_runs(b: &Block) -> Numbers {
    b.runs("sl", 4, 8).then(b.runs("sh", 2, 4)).minus(32)
}

/// `d * code - d * zero`, which differs from `d * (code - zero)` only in that its zeros are all positive.
fn offset_binary(b: &Block, codes: Bits, zero: f32) -> Formula {
    Formula::new(b.half("d"), codes.plain()).minimum(b.half("d"), Numbers::constant(zero))
}

/// The formula's `d` for a type that has none.
fn unscaled() -> Float {
    Float::Table(Numbers::constant(1.0))
}
