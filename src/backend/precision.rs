//! The arithmetic that a user can ask for, and the number formats behind it.

use std::borrow::Cow;

use half::prelude::*;

/// The largest finite F16 value.
pub const F16_MAX: f32 = 65504.0;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, clap::ValueEnum, serde::Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Precision {
    /// BF16 on a GPU; on a CPU, 16-bit integers, which are faster and more exact
    #[default]
    Auto,
    /// BF16 operands and F32 sums
    Bf16,
    /// F16 operands; overflows at 65504, as other engines do
    F16,
    /// The fastest arithmetic that adds at most 1e-5 of KL divergence and cannot overflow
    Fine,
    /// The reference; may be slow
    F32,
}

/// How a device stores one value.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Element {
    F32,
    Bf16,
    F16,
}

impl Element {
    pub fn bytes(self) -> usize {
        if self == Self::F32 { 4 } else { 2 }
    }

    /// The first `count` elements in the bytes of `words`, as F32.
    pub(super) fn widen(self, words: Vec<f32>, count: usize) -> Vec<f32> {
        match self {
            Self::F32 => words,
            Self::Bf16 => bytemuck::cast_slice::<_, bf16>(&words)[..count].to_f32_vec(),
            Self::F16 => bytemuck::cast_slice::<_, f16>(&words)[..count].to_f32_vec(),
        }
    }

    /// The values as they would be stored.
    pub fn rounded(self, values: &[f32]) -> Vec<f32> {
        self.widen(bytemuck::pod_collect_to_vec(&self.narrow(values)), values.len())
    }

    pub(super) fn narrow(self, values: &[f32]) -> Cow<'_, [u8]> {
        match self {
            Self::F32 => bytemuck::cast_slice(values).into(),
            Self::Bf16 => values.iter().flat_map(|&x| bf16::from_f32(x).to_le_bytes()).collect(),
            Self::F16 => values.iter().flat_map(|&x| f16::from_f32(x).to_le_bytes()).collect(),
        }
    }
}
