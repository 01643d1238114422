//! The main job: a model's perplexity on a text.

use anyhow::{Result, ensure};

use super::{Model, Monitor, RunSettings, Runner, TextSettings, Tokens};
use crate::metrics::perplexity::{Chunk, Chunking, Perplexity};
use crate::placement::Plan;
use crate::program::Tally;

/// A text that is ready to be scored: tokenized, cut and planned, with no weight read yet.
pub struct Scoring<'a> {
    pub model: &'a Model,
    #[doc(hidden)]
    pub tokens: Tokens,
    pub chunking: Chunking,
    #[doc(hidden)]
    pub runner: Runner<'a>,
    #[doc(hidden)]
    pub plan: Plan,
}

impl<'a> Scoring<'a> {
    /// Tokenizes while the devices open. Too short a text, and a plan that cannot fit, are refused here.
    pub fn prepare(
        model: &'a Model,
        text: &TextSettings,
        chunking: Chunking,
        settings: &'a RunSettings,
        monitor: &'a dyn Monitor,
    ) -> Result<Self> {
        chunking.check()?;
        let tokenize = || text.tokenize(&model.tokenizer()?, chunking.tokens_needed());
        let (runner, tokens) = Runner::open_during(settings, monitor, tokenize)?;
        Self::new(model, tokens, chunking, runner)
    }

    /// The same for a text that has been tokenized, on devices that have been found.
    #[doc(hidden)]
    pub fn new(model: &'a Model, tokens: Tokens, chunking: Chunking, mut runner: Runner<'a>) -> Result<Self> {
        let samples = chunking.samples(&tokens.ids, tokens.bos)?;
        runner.skipped = chunking.skipped;
        let plan = runner.plan(model, model.description.program.clone(), samples)?;
        Ok(Self { model, tokens, chunking, runner, plan })
    }

    /// Scores all chunks, and shows each to `on_chunk`, in order.
    pub fn run(&self, mut on_chunk: impl FnMut(&Chunk) -> Result<()> + Send) -> Result<Perplexity> {
        let (mut result, skipped) = (Perplexity::default(), self.chunking.skipped);
        self.runner.tallies(self.model, &self.plan, |sample, tallies| {
            on_chunk(result.push(skipped + sample, tallies.iter().map(Tally::loss).collect()))
        })?;
        let estimate = result.estimate();
        ensure!(estimate.error().is_finite(), "a mean loss of {:e} has no finite perplexity", estimate.mean());
        Ok(result)
    }
}
