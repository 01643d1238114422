//! What a user can change about a model's forward pass.

use crate::program::CacheType;

#[derive(Clone, Debug, Default)]
pub struct Options {
    pub rope: RopeOverrides,
    /// Rounds keys as a KV cache of this type would; for latent attention, the latent.
    pub cache_k: Option<CacheType>,
    pub cache_v: Option<CacheType>,
    /// Leaves out the Hadamard rotation that llama.cpp puts around block-type caches.
    pub no_cache_rotation: bool,
    /// See [`Route::reduction`](crate::program::Route::reduction).
    pub expert_reduction: Option<(usize, f32)>,
    /// Takes every row through the last layer, and not just the scored ones.
    pub all_rows: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum, serde::Serialize)]
#[serde(rename_all = "lowercase")]
pub enum RopeScaling {
    None,
    Linear,
    Yarn,
}

/// Each replaces the model's own setting.
#[derive(Clone, Debug, Default, serde::Serialize)]
pub struct RopeOverrides {
    pub scaling: Option<RopeScaling>,
    pub freq_base: Option<f64>,
    /// The reciprocal of the factor by which the context is stretched.
    pub freq_scale: Option<f64>,
    pub yarn_orig_ctx: Option<usize>,
    pub yarn_ext_factor: Option<f64>,
    /// Multiplies the model's own amplitude.
    pub yarn_attn_factor: Option<f64>,
    pub yarn_beta_fast: Option<f64>,
    pub yarn_beta_slow: Option<f64>,
}
