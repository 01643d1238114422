//! All that a comparison needs of a base: its head, and what went into that head at each scored position.

use std::sync::Arc;

use anyhow::{Result, ensure};
use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::Xxh3;

use super::head::emitting_states;
use super::passage::tokenizer_keys;
use super::{Head, Passage};
use crate::commands::input::hash;
use crate::commands::tallies::tallies;
use crate::commands::{ModelSettings, Scoring};
use crate::gguf::{Metadata, ModelFile, Tensor, Writer};
use crate::metrics::perplexity::{Chunk, Chunking, Perplexity};
use crate::placement;
use crate::program::Tally;
use crate::tokenizer::Tokenizer;

/// What a comparison keeps of its base, which [`Self::save`] can store.
pub struct Base {
    #[doc(hidden)]
    pub origin: Origin,
    #[doc(hidden)]
    pub passage: Passage,
    #[doc(hidden)]
    pub head: Head,
    pub(super) tokenizer_keys: Metadata,
    pub(super) tallies: Rows,
    pub(super) states: Rows,
    /// The chunks of those two that come before the passage.
    pub(super) left_out: usize,
}

/// What a base was made from.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Origin {
    /// The model's file, without its folder.
    pub file: String,
    pub bytes: usize,
    pub bits_per_weight: f64,
    pub model_hash: String,
    pub text_hash: String,
    /// Of all that the user changed about the model; none if nothing.
    pub settings_hash: Option<String>,
    pub bos: Option<u32>,
    pub arithmetic: String,
}

/// F32 values for each chunk.
pub(super) enum Rows {
    Computed(Vec<Vec<f32>>),
    /// A tensor with a matrix for each chunk.
    Mapped(Arc<Tensor>),
}

impl Rows {
    fn of(&self, chunk: usize) -> &[f32] {
        match self {
            Self::Computed(chunks) => &chunks[chunk],
            Self::Mapped(tensor) => {
                let length = tensor.dim(0) * tensor.dim(1);
                &bytemuck::cast_slice(tensor.bytes())[chunk * length..][..length]
            }
        }
    }
}

impl Origin {
    pub(super) fn of(Scoring { model, tokens, runner, plan, .. }: &Scoring) -> Self {
        Self {
            file: model.file.path.file_name().unwrap_or_default().to_string_lossy().into(),
            bytes: model.size(),
            bits_per_weight: model.bits_per_weight(),
            model_hash: fingerprint(&model.file),
            text_hash: tokens.text_hash.clone(),
            settings_hash: model.settings.hash(),
            bos: tokens.bos,
            arithmetic: runner.arithmetic(plan),
        }
    }
}

/// A hash of the header and of each tensor's start, middle and end. Hashing all would read a large model once more.
fn fingerprint(file: &ModelFile) -> String {
    const SAMPLE_BYTES: usize = 4096;
    let mut hasher = Xxh3::new();
    for tensor in file.tensors() {
        hasher.update(format!("{} {:?} {}", tensor.name, tensor.dims, tensor.kind.name).as_bytes());
        let last = tensor.size().saturating_sub(SAMPLE_BYTES);
        [0, last / 2, last].iter().for_each(|&start| hasher.update(&tensor.bytes()[start..][..tensor.size() - last]));
    }
    // Only an alignment that a user has overridden can fail, and the tensors still tell the model.
    let _ = Writer::new(&mut hasher, &file.metadata, &[]);
    format!("{:032x}", hasher.digest128())
}

impl ModelSettings {
    /// None if they change nothing.
    pub fn hash(&self) -> Option<String> {
        let [own, plain] = [self, &Self::default()].map(|settings| format!("{settings:?}"));
        (own != plain).then(|| hash(own.as_bytes()))
    }
}

impl Passage {
    pub fn of(scoring: &Scoring) -> Result<Self> {
        Self::new(&scoring.tokens.ids, scoring.chunking, scoring.plan.samples.len())
    }
}

impl Base {
    /// Runs a scoring, and shows each chunk to `on_chunk`, in order.
    #[doc(hidden)]
    pub fn run(scoring: &Scoring, mut on_chunk: impl FnMut(&Chunk) -> Result<()> + Send) -> Result<Self> {
        let Scoring { model, chunking, runner, plan, .. } = scoring;
        // The scoring's own plan has told the user all that this one would.
        let (flags, capacities) = (&runner.settings.placement, runner.machine.capacities());
        let plan = &placement::plan(flags, capacities, &model.file, emitting_states(model), plan.samples.to_vec())?;
        let (mut so_far, mut scores, mut states) = (Perplexity::default(), vec![], vec![]);
        runner.emitted(model, plan, &[], |sample, emitted| {
            let [own_scores, own_states] = super::exactly(emitted)?;
            let losses = tallies(&own_scores)?.iter().map(Tally::loss).collect();
            scores.push(own_scores);
            states.push(own_states);
            on_chunk(so_far.push(chunking.skipped + sample, losses))
        })?;
        let estimate = so_far.estimate();
        ensure!(estimate.error().is_finite(), "a mean loss of {:e} has no finite perplexity", estimate.mean());
        Ok(Self {
            origin: Origin::of(scoring),
            passage: Passage::of(scoring)?,
            head: Head::of(model),
            tokenizer_keys: tokenizer_keys(&model.file.metadata),
            tallies: Rows::Computed(scores),
            states: Rows::Computed(states),
            left_out: 0,
        })
    }

    /// Keeps only the chunks that `wanted` asks for.
    pub(super) fn narrow(&mut self, wanted: Chunking) -> Result<()> {
        let part = self.passage.part(wanted)?;
        self.left_out += wanted.skipped - self.passage.chunking.skipped;
        self.passage = part;
        Ok(())
    }

    /// For each chunk of the passage, the scored rows' last hidden states.
    #[doc(hidden)]
    pub fn states(&self) -> Vec<&[f32]> {
        (0..self.passage.chunks()).map(|chunk| self.states.of(self.left_out + chunk)).collect()
    }

    /// The same for their tallies.
    #[doc(hidden)]
    pub fn tallies(&self) -> Vec<&[Tally]> {
        (0..self.passage.chunks()).map(|chunk| bytemuck::cast_slice(self.tallies.of(self.left_out + chunk))).collect()
    }

    pub fn perplexity(&self) -> Perplexity {
        let mut result = Perplexity::default();
        for (index, tallies) in (self.passage.chunking.skipped..).zip(self.tallies()) {
            result.push(index, tallies.iter().map(Tally::loss).collect());
        }
        result
    }

    #[doc(hidden)]
    pub fn tokenizer(&self) -> Result<Tokenizer<'_>> {
        Tokenizer::new(&self.tokenizer_keys)
    }
}
