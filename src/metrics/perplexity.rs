//! Perplexity as llama-perplexity defines it: which tokens are scored, and the running estimate.
//!
//! Losses are summed in F64 in the order of the text, so the result does not depend on how the work was divided.

use anyhow::{Result, bail, ensure};

use crate::program::{Batch, Sample};

/// The shortest context in which a token is scored.
pub const MIN_CONTEXT: usize = 3;
pub const MAX_CONTEXT: usize = 1 << 22;

/// llama.cpp grants contexts in multiples of this, and a strided run uses all that it was granted.
const WINDOW_STEP: usize = 256;

/// How a text is cut.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize)]
pub struct Chunking {
    /// Tokens in a chunk, of which the second half is scored.
    pub context: usize,
    /// Instead, overlapping windows that start this far apart, of which this many tokens are scored.
    pub stride: Option<usize>,
    /// Chunks left out at the start.
    pub skipped: usize,
    /// The most chunks to score.
    pub limit: Option<usize>,
}

impl Default for Chunking {
    fn default() -> Self {
        Self { context: 512, stride: None, skipped: 0, limit: None }
    }
}

impl Chunking {
    /// Tokens in a chunk or a window.
    pub fn window(&self) -> usize {
        self.stride.map_or(self.context, |stride| (self.context + stride / 2).next_multiple_of(WINDOW_STEP))
    }

    /// Where chunk `index` of the text starts.
    pub fn offset(&self, index: usize) -> usize {
        index * self.stride.unwrap_or(self.context)
    }

    /// The first position whose logits are scored.
    pub fn first_scored(&self) -> usize {
        self.stride.map_or(self.context / 2, |stride| self.window() - stride - 1)
    }

    /// How many tokens of a long text give the same chunks as all of it; none if all are needed.
    pub fn tokens_needed(&self) -> Option<usize> {
        let last = self.offset(self.skipped + self.limit?.saturating_sub(1));
        // A window is used only if a token follows it.
        Some((last + self.window() + usize::from(self.stride.is_some())).max(2 * self.window()))
    }

    pub fn check(&self) -> Result<()> {
        let context = self.context;
        ensure!((MIN_CONTEXT..=MAX_CONTEXT).contains(&context), "-c must be from {MIN_CONTEXT} to {MAX_CONTEXT}");
        ensure!(self.limit != Some(0), "--chunks 0 leaves nothing to score");
        if let Some(stride) = self.stride {
            let fits = stride > 0 && stride < self.window();
            ensure!(fits, "--ppl-stride {stride} must be less than the window of {}: raise -c", self.window());
        }
        Ok(())
    }

    /// The chunks of `tokens`. A model that asks for `bos` gets it in place of each chunk's first token, but not in
    /// strided windows, where llama.cpp's replacement has no effect.
    #[doc(hidden)]
    pub fn samples(&self, tokens: &[u32], bos: Option<u32>) -> Result<Vec<Sample>> {
        self.check()?;
        let (count, window) = (tokens.len(), self.window());
        if count < 2 * window {
            let advice = match self.largest_context(count) {
                Some(context) => format!("use a longer text, or -c {context} or less"),
                None => "use a longer text".to_owned(),
            };
            bail!("the text has {count} tokens, and a context of {window} needs {}: {advice}", 2 * window);
        }
        let available = self.stride.map_or(count / window, |stride| (count - window).div_ceil(stride));
        ensure!(self.skipped < available, "the text has only {available} chunks");
        let sample = |index| {
            let mut sample = Batch::chunk(&tokens[self.offset(index)..][..window], self.first_scored());
            if let (Some(bos), None) = (bos, self.stride) {
                sample.tokens[0] = bos;
            }
            sample
        };
        Ok((self.skipped..available).take(self.limit.unwrap_or(available)).map(sample).collect())
    }

    /// The same chunks for watching a model's activations: every token has a row, and all rows reach the head.
    pub fn whole_samples(&self, tokens: &[u32], bos: Option<u32>) -> Result<Vec<Sample>> {
        let whole = |mut sample: Sample| {
            // The last token was only a target, and now gets a target of no meaning.
            sample.tokens.extend(sample.scored.last().map(|last| last.target).into_iter().chain([0]));
            Batch::chunk(&sample.tokens, 0)
        };
        Ok(self.samples(tokens, bos)?.into_iter().map(whole).collect())
    }

    fn largest_context(&self, tokens: usize) -> Option<usize> {
        let context = match self.stride {
            None => tokens / 2,
            Some(stride) => (tokens / 2 / WINDOW_STEP * WINDOW_STEP).checked_sub(stride / 2)?,
        };
        Self { context, ..*self }.check().is_ok().then_some(context)
    }
}

/// Running sums of tokens' losses.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Estimate {
    pub tokens: usize,
    sum: f64,
    squares: f64,
}

impl Estimate {
    pub fn of(losses: &[f64]) -> Self {
        let mut estimate = Self::default();
        estimate.add(losses);
        estimate
    }

    pub fn add(&mut self, losses: &[f64]) {
        self.tokens += losses.len();
        for loss in losses {
            self.sum += loss;
            self.squares += loss * loss;
        }
    }

    /// The mean loss, in nats.
    pub fn mean(&self) -> f64 {
        self.sum / self.tokens as f64
    }

    /// The standard error of the mean, taking the tokens as independent; 0 if they do not vary.
    pub fn mean_error(&self) -> f64 {
        let variance = self.squares / self.tokens as f64 - self.mean().powi(2);
        if variance <= 0.0 || self.tokens < 2 { 0.0 } else { (variance / (self.tokens - 1) as f64).sqrt() }
    }

    pub fn perplexity(&self) -> f64 {
        self.mean().exp()
    }

    /// The `+/-` of the perplexity.
    pub fn error(&self) -> f64 {
        self.perplexity() * self.mean_error()
    }
}

/// A chunk that has been scored.
#[derive(Clone, Debug)]
pub struct Chunk {
    /// Its place in the text, from 0. Reports count from 1.
    pub index: usize,
    /// `-ln p` of each scored token.
    pub losses: Vec<f64>,
    /// Over the scored chunks up to and including this one.
    pub running: Estimate,
}

/// The chunks scored so far, in the order of the text.
#[derive(Clone, Debug, Default)]
pub struct Perplexity {
    pub chunks: Vec<Chunk>,
}

impl Perplexity {
    pub fn push(&mut self, index: usize, losses: Vec<f64>) -> &Chunk {
        let mut running = self.estimate();
        running.add(&losses);
        self.chunks.push(Chunk { index, losses, running });
        &self.chunks[self.chunks.len() - 1]
    }

    pub fn estimate(&self) -> Estimate {
        self.chunks.last().map(|chunk| chunk.running).unwrap_or_default()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn targets(sample: &Sample) -> Vec<u32> {
        sample.scored.iter().map(|scored| scored.target).collect()
    }

    #[test]
    fn a_chunk_scores_its_second_half_and_starts_with_bos() {
        let tokens: Vec<u32> = (0..23).collect();
        let samples = Chunking { context: 7, ..Default::default() }.samples(&tokens, Some(99)).unwrap();
        assert_eq!(samples.len(), 3);
        assert_eq!(samples[1].tokens, [99, 8, 9, 10, 11, 12]);
        assert_eq!(targets(&samples[1]), [11, 12, 13]);
    }

    #[test]
    fn windows_score_each_token_once() {
        let tokens: Vec<u32> = (0..600).collect();
        let chunking = Chunking { context: 128, stride: Some(32), ..Default::default() };
        let samples = chunking.samples(&tokens, Some(9999)).unwrap();
        assert_eq!(samples[1].tokens[0], 32);
        assert_eq!(samples.iter().flat_map(targets).collect::<Vec<_>>(), (224..576).collect::<Vec<_>>());
    }

    #[test]
    fn the_advised_context_is_the_largest_that_works() {
        for (stride, count) in [(None, 7), (None, 1023), (Some(32), 1100), (Some(200), 513)] {
            let (chunking, tokens) = (Chunking { stride, ..Default::default() }, vec![0; count]);
            let context = chunking.largest_context(count).unwrap();
            assert!(Chunking { context, ..chunking }.samples(&tokens, None).is_ok());
            assert!(Chunking { context: context + 1, ..chunking }.samples(&tokens, None).is_err());
        }
    }

    #[test]
    fn the_needed_tokens_give_the_same_chunks() {
        let tokens: Vec<u32> = (0..5000).collect();
        for (stride, skipped, limit) in [(None, 0, 1), (None, 2, 3), (Some(32), 0, 2), (Some(100), 3, 9)] {
            let chunking = Chunking { context: 128, stride, skipped, limit: Some(limit) };
            let start = &tokens[..chunking.tokens_needed().unwrap()];
            assert_eq!(chunking.samples(start, None).unwrap(), chunking.samples(&tokens, None).unwrap());
        }
    }

    #[test]
    fn the_error_is_one_standard_error() {
        let estimate = Estimate::of(&[1.0, 2.0, 3.0, 6.0]);
        approx::assert_relative_eq!(estimate.error(), 3f64.exp() * (14.0f64 / 3.0 / 4.0).sqrt(), max_relative = 1e-12);
        assert!(Estimate::of(&[1.0, f64::NAN]).error().is_nan());
    }
}
