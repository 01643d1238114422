//! Opening a model for scoring. This reads its header only, and finds every fault that the header can show.

use std::path::Path;
use std::sync::{Arc, OnceLock};

use anyhow::{Context, Result, bail, ensure};

use crate::arch;
use crate::diagnose::scan::Finding;
use crate::gguf::{ModelFile, Value};
use crate::report::{printable, shell_word};
use crate::tokenizer::Tokenizer;

/// The keys outside an architecture's own that can change a result.
const GENERAL_KEYS: &[&str] = &[
    "general.architecture",
    "general.name",
    "tokenizer.ggml.add_bos_token",
    "tokenizer.ggml.add_eos_token",
    "tokenizer.ggml.add_space_prefix",
    "tokenizer.ggml.bos_token_id",
    "tokenizer.ggml.model",
    "tokenizer.ggml.pre",
];

/// What a user can change about a model. The default changes nothing.
#[derive(Clone, Debug, Default)]
pub struct ModelSettings {
    /// Metadata to replace or add.
    pub overrides: Vec<(String, Value)>,
    pub options: arch::Options,
}

/// A model that can be run.
#[derive(Clone, Debug)]
pub struct Model {
    #[doc(hidden)]
    pub file: ModelFile,
    #[doc(hidden)]
    pub description: arch::Model,
    /// What the first run's scan found in the file, so that later runs need none.
    pub(crate) findings: Arc<OnceLock<Vec<Finding>>>,
    pub settings: ModelSettings,
}

impl Model {
    /// Opens a GGUF file, or a split model by any of its shards. Warnings are logged through `tracing`.
    pub fn open(path: &Path, settings: &ModelSettings) -> Result<Self> {
        let mut file = ModelFile::open(path)?;
        for (key, value) in &settings.overrides {
            file.metadata.set(key, value.clone());
        }
        let description = arch::describe(&file, &settings.options)?;
        let is_overridden = |key: &&String| settings.overrides.iter().any(|(name, _)| name == *key);
        if let Some(key) = description.unknown_keys.iter().find(|key| !is_overridden(key)) {
            bail!(
                "{}: key {key} is not known, and ignoring it could give a wrong result. If it does not change the \
                 model's output, set it aside with --override-kv {}",
                path.display(),
                shell_word(format!("{key}=bool:false").as_ref())
            );
        }
        for warning in &description.warnings {
            tracing::warn!("{}", printable(warning));
        }
        for (key, _) in &settings.overrides {
            if !description.keys_read.contains(key) && !GENERAL_KEYS.contains(&key.as_str()) {
                let architecture = &description.architecture;
                tracing::warn!("--override-kv {} has no effect: {architecture} does not read that key", printable(key));
            }
        }
        Ok(Self { file, description, settings: settings.clone(), findings: Arc::default() })
    }

    /// Builds the tokenizer, which takes a moment for a large vocabulary.
    #[doc(hidden)]
    pub fn tokenizer(&self) -> Result<Tokenizer<'_>> {
        let build = || {
            let tokenizer = Tokenizer::new(&self.file.metadata)?;
            let (tokens, rows) = (tokenizer.size(), self.description.vocabulary);
            ensure!(tokens <= rows, "the tokenizer has {tokens} tokens, but the embedding has only {rows} rows");
            Ok(tokenizer)
        };
        build().with_context(|| self.file.path.display().to_string())
    }

    /// The bytes of all tensors.
    pub fn size(&self) -> usize {
        self.file.tensors().iter().map(|tensor| tensor.size()).sum()
    }

    pub fn weights(&self) -> usize {
        self.file.tensors().iter().map(|tensor| tensor.elements()).sum()
    }

    pub fn bits_per_weight(&self) -> f64 {
        8.0 * self.size() as f64 / self.weights() as f64
    }
}
