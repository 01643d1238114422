//! Makes a quant: chooses each tensor's type as llama-quantize does, and streams the model into a new file.
//!
//! A [`Plan`] is a pure function of the model's header and the [`Settings`]. Its types may be changed before it is
//! written, and any tensor's bytes may come from elsewhere.
//!
//! ```no_run
//! use gperplexity::commands::quantize::{Plan, Recipe, Settings};
//! use gperplexity::gguf::ModelFile;
//!
//! let model = ModelFile::open("model-BF16.gguf".as_ref())?;
//! let plan = Plan::new(&model, &Settings::new(Recipe::parse("Q4_K_M")?))?;
//! let outputs = plan.outputs("model-Q4_K_M.gguf".as_ref(), &[])?;
//! plan.write(&outputs, &|_| Ok(None), &(), |_, error| Ok(println!("{:.2} dB", error.sqnr_db())))?;
//! # anyhow::Ok(())
//! ```

mod convert;
mod keys;
mod plan;
mod recipe;
mod rules;
mod sizing;
mod tensors;
mod write;

use std::collections::BTreeSet;
use std::sync::Arc;

pub use convert::encode_rows;
pub use plan::{ChosenBy, Plan, Planned};
pub use recipe::Recipe;
pub use rules::{Rule, RuleSummary, writable_type};
pub use sizing::{Resized, Sizing};
pub use tensors::{fitting_type, is_quantizable};
pub use write::Encoded;

use crate::gguf::Value;
use crate::imatrix::Imatrix;
use crate::quant::WeightType;

#[derive(Clone, Debug)]
pub struct Settings {
    pub recipe: Recipe,
    /// The first that matches a tensor gives its type.
    pub rules: Vec<Rule>,
    /// These win over the rules, and have no fallback.
    pub embedding_type: Option<&'static WeightType>,
    pub per_layer_embedding_type: Option<&'static WeightType>,
    pub output_type: Option<&'static WeightType>,
    pub router_type: Option<&'static WeightType>,
    pub leave_output: bool,
    /// The recipe's base type throughout.
    pub pure: bool,
    pub allow_requantize: bool,
    pub importance: Option<Importance>,
    /// The tensors will be rounded by a [`Calibration`](super::Calibration), which counts as having an imatrix.
    pub calibrated: bool,
    /// The types that need an imatrix may do without.
    pub ignore_imatrix_rules: bool,
    pub pruned_layers: BTreeSet<usize>,
    pub overrides: Vec<(String, Value)>,
    pub keep_split: bool,
    /// The most memory for rows on their way to the file.
    pub buffer_bytes: usize,
}

#[derive(Clone, Debug)]
pub struct Importance {
    pub imatrix: Arc<Imatrix>,
    /// What the new file's keys call the imatrix. Without a name they say nothing of its origin.
    pub name: Option<String>,
}

impl Settings {
    pub fn new(recipe: Recipe) -> Self {
        Self {
            recipe,
            rules: vec![],
            embedding_type: None,
            per_layer_embedding_type: None,
            output_type: None,
            router_type: None,
            leave_output: false,
            pure: false,
            allow_requantize: false,
            importance: None,
            calibrated: false,
            ignore_imatrix_rules: false,
            pruned_layers: BTreeSet::new(),
            overrides: vec![],
            keep_split: false,
            buffer_bytes: usize::MAX,
        }
    }
}
