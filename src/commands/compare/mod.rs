//! KL divergence of quants from a base, with no file of logits.
//!
//! The base runs once, and leaves its last hidden states. Each quant then runs with the base's head beside its own, and
//! the two are reduced slab by slab on the device, so memory grows with the scored tokens but not with the vocabulary.

mod base;
mod head;
mod passage;
mod saved;

use anyhow::{Context, Result, anyhow, ensure};

pub use base::{Base, Origin};
pub use head::Head;
pub use passage::Passage;
use passage::Vocabulary;

use super::tallies::tallies;
use super::{Model, Monitor, RunSettings, Runner, Scoring, TextSettings, TextSource};
use crate::backend::Precision;
use crate::engine::Hardware;
use crate::metrics::divergence::{Divergence, Pair};
use crate::metrics::perplexity::Chunking;
use crate::placement::Plan;
use crate::program::Gap;

/// A base that has been run, on devices that can run others.
pub struct Comparison<'a> {
    pub base: Base,
    #[doc(hidden)]
    pub runner: Runner<'a>,
    text: Option<TextSettings>,
}

/// A base that is ready to run, and whose quants are known to share its tokens.
pub struct Prepared<'a> {
    pub scoring: Scoring<'a>,
    text: TextSettings,
}

impl<'a> Prepared<'a> {
    /// What the base will say that it was made from.
    #[doc(hidden)]
    pub fn origin(&self) -> Origin {
        Origin::of(&self.scoring)
    }

    pub fn run(self) -> Result<Comparison<'a>> {
        let base = Base::run(&self.scoring, |_| Ok(()))?;
        Ok(Comparison { base, runner: self.scoring.runner, text: Some(self.text) })
    }
}

impl<'a> Comparison<'a> {
    /// Tokenizes the text, and refuses a quant whose tokens differ. No weight is read yet.
    pub fn prepare(
        base: &'a Model,
        quants: &[&Model],
        text: &TextSettings,
        chunking: Chunking,
        settings: &'a RunSettings,
        monitor: &'a dyn Monitor,
    ) -> Result<Prepared<'a>> {
        let text = in_memory(text)?;
        let scoring = Scoring::prepare(base, &text, chunking, settings, monitor)?;
        let (keys, passage) = (&base.file.metadata, Passage::of(&scoring)?);
        let vocabulary = Vocabulary { keys, rows: base.description.vocabulary, bos: scoring.tokens.bos };
        quants.iter().try_for_each(|quant| admit(&vocabulary, quant, &passage, Some(&text)))?;
        Ok(Prepared { scoring, text })
    }

    /// With a base from [`Base::open`], of which `chunking` may ask for a part. A text is only checked against it.
    pub fn with_saved(
        mut base: Base,
        quants: &[&Model],
        text: Option<&TextSettings>,
        chunking: Chunking,
        settings: &'a RunSettings,
        monitor: &'a dyn Monitor,
    ) -> Result<Self> {
        base.narrow(chunking).context("the saved base")?;
        let text = text.map(in_memory).transpose()?;
        if let Some(text) = &text {
            base.passage.check_text(text, &base.tokenizer()?)?;
        }
        let mut runner = Runner::new(settings, monitor)?;
        runner.skipped = chunking.skipped;
        let comparison = Self { base, runner, text };
        quants.iter().try_for_each(|quant| comparison.admit(quant))?;
        Ok(comparison)
    }

    fn admit(&self, quant: &Model) -> Result<()> {
        let Base { tokenizer_keys: keys, head, origin, passage, .. } = &self.base;
        admit(&Vocabulary { keys, rows: head.matrix.outputs(), bos: origin.bos }, quant, passage, self.text.as_ref())
    }

    /// Runs `quant` against the base.
    pub fn measure(&self, quant: &Model) -> Result<Divergence> {
        self.measure_as_planned(quant, &self.plan(quant)?)
    }

    /// The first half of [`Self::measure`].
    #[doc(hidden)]
    pub fn plan(&self, quant: &Model) -> Result<Plan> {
        self.admit(quant)?;
        let Base { head, passage, origin, .. } = &self.base;
        self.runner.plan(quant, head.beside(quant), passage.samples(origin.bos)?)
    }

    /// The second half.
    #[doc(hidden)]
    pub fn measure_as_planned(&self, quant: &Model, plan: &Plan) -> Result<Divergence> {
        let (mut result, skipped) = (Divergence::default(), self.base.passage.chunking.skipped);
        self.runner.emitted(quant, plan, &self.base.states(), |sample, emitted| {
            let [tested, base, gaps] = exactly(emitted)?;
            let rows = tallies(&tested)?.iter().zip(tallies(&base)?).zip(bytemuck::cast_slice::<_, Gap>(&gaps));
            let pairs = rows.map(|((tested, base), gap)| {
                let kld = gap.divergence(tested, base);
                ensure!(kld.is_finite(), "a device gave a divergence that is not finite from logits that were");
                Ok(Pair { base: base.into(), tested: tested.into(), kld: kld.max(0.0) })
            });
            result.push(skipped + sample, pairs.collect::<Result<_>>()?);
            Ok(())
        })?;
        Ok(result)
    }
}

impl RunSettings {
    /// The default devices at [`Precision::Fine`], whose rounding is small beside any quant's error.
    pub fn fine() -> Self {
        Self { hardware: Hardware { precision: Precision::Fine, ..Default::default() }, ..Default::default() }
    }
}

impl Runner<'_> {
    /// The mean KLD that a plan's arithmetic alone adds on SmolLM2-135M, where `benches/noise.rs` has measured it.
    pub fn noise_floor(&self, plan: &Plan) -> Option<f64> {
        let on_gpu = plan.devices().any(|device| self.machine.capacities()[device].gpu);
        (!on_gpu).then_some(match self.settings.hardware.precision {
            Precision::Auto | Precision::Fine => 2.1e-6,
            Precision::F16 => 2.7e-6,
            Precision::Bf16 => 1.7e-4,
            Precision::F32 => 0.0,
        })
    }
}

fn admit(vocabulary: &Vocabulary, quant: &Model, passage: &Passage, text: Option<&TextSettings>) -> Result<()> {
    vocabulary.check(quant, passage, text).with_context(|| format!("cannot compare {}", quant.file.path.display()))
}

/// Each model may have to tokenize the text, and a pipe can be read only once.
fn in_memory(text: &TextSettings) -> Result<TextSettings> {
    let bytes = TextSettings { escape: false, ..text.clone() }.read()?;
    Ok(TextSettings { source: TextSource::Bytes(bytes), ..text.clone() })
}

fn exactly<const COUNT: usize>(emitted: Vec<Vec<f32>>) -> Result<[Vec<f32>; COUNT]> {
    emitted.try_into().map_err(|found: Vec<_>| anyhow!("the program emits {} values, not {COUNT}", found.len()))
}
