//! Where a quant differs from its base: in the weights, and in what they compute on a text.
//!
//! Errors are relative: `noise` over `signal` for weights, and root mean squares over tokens for activations.

mod advice;
mod outputs;
mod probe;
mod weights;

use std::collections::BTreeMap;

use serde::Serialize;

use super::error::Error;
pub use advice::{Advice, Upgrade};
pub use outputs::{LayerError, Measures, ModuleError, Outputs};
pub use probe::Probes;

#[derive(Clone, Debug, Default, Serialize)]
pub struct Diff {
    /// Those that both files have in one shape, the worst first.
    pub tensors: Vec<TensorDiff>,
    pub only_in_base: Vec<String>,
    pub only_in_quant: Vec<String>,
    pub different_shape: Vec<String>,
    /// Set by [`Measures::add_to`].
    pub outputs: Option<Outputs>,
}

/// One cell of a map by layer and role.
#[derive(Clone, Debug, Serialize)]
pub struct TensorDiff {
    pub name: String,
    /// None outside the repeating layers.
    pub layer: Option<usize>,
    /// The name without its layer and `.weight`.
    pub role: String,
    pub base_type: &'static str,
    pub quant_type: &'static str,
    pub columns: usize,
    pub weights: usize,
    pub base_bytes: usize,
    pub bytes: usize,
    #[serde(flatten)]
    pub error: Error,
    /// Up to five, the worst first.
    pub worst_experts: Vec<ExpertError>,
    /// What it does to a text, if one was run and this tensor differs and takes part.
    pub effect: Option<Effect>,
}

#[derive(Clone, Debug, Serialize)]
pub struct ExpertError {
    pub expert: usize,
    #[serde(flatten)]
    pub error: Error,
}

/// Of one tensor alone, on the base's own inputs.
#[derive(Clone, Copy, Debug, Default, Serialize)]
pub struct Effect {
    /// The error of its module's output, relative to that output. None for the head.
    pub output_error: Option<f64>,
    /// Its share of [`Outputs::kld`].
    pub estimated_kld: f64,
}

/// Some tensors together.
#[derive(Clone, Debug, Serialize)]
pub struct Total {
    pub tensors: usize,
    pub weights: usize,
    pub bytes: usize,
    #[serde(flatten)]
    pub error: Error,
    pub estimated_kld: Option<f64>,
}

impl Total {
    fn of(tensors: &[&TensorDiff]) -> Self {
        let effects = tensors.iter().filter_map(|tensor| tensor.effect);
        Self {
            tensors: tensors.len(),
            weights: tensors.iter().map(|tensor| tensor.weights).sum(),
            bytes: tensors.iter().map(|tensor| tensor.bytes).sum(),
            error: tensors.iter().map(|tensor| tensor.error).sum(),
            estimated_kld: effects.map(|effect| effect.estimated_kld).reduce(|a, b| a + b),
        }
    }
}

impl Diff {
    pub fn total(&self) -> Total {
        Total::of(&Vec::from_iter(&self.tensors))
    }

    pub fn by_role(&self) -> BTreeMap<&str, Total> {
        self.totals(|tensor| Some(tensor.role.as_str()))
    }

    pub fn by_layer(&self) -> BTreeMap<usize, Total> {
        self.totals(|tensor| tensor.layer)
    }

    fn totals<'a, K: Ord>(&'a self, key: impl Fn(&'a TensorDiff) -> Option<K>) -> BTreeMap<K, Total> {
        let mut groups = BTreeMap::<K, Vec<_>>::new();
        for (key, tensor) in self.tensors.iter().filter_map(|tensor| Some((key(tensor)?, tensor))) {
            groups.entry(key).or_default().push(tensor);
        }
        groups.into_iter().map(|(key, tensors)| (key, Total::of(&tensors))).collect()
    }
}
