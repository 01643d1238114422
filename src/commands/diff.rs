//! Where a quant differs from its base: in the weights of any two files, and in what two models compute on a text.

use std::ops::Range;

use anyhow::Result;

use super::{Model, Monitor, RunSettings, Runner, Scoring, TextSettings};
use crate::diagnose::Fault;
use crate::engine::{Exchange, NonFinite, Observer};
use crate::gguf::{ModelFile, check_unchanged};
use crate::metrics::diff::{Diff, Measures, Probes};
use crate::metrics::perplexity::Chunking;
use crate::placement::Plan;

/// Compares the weights, on the current `rayon` pool. Values that are not finite are counted, and are no error here.
pub fn diff_weights(base: &ModelFile, quant: &ModelFile, monitor: &dyn Monitor) -> Result<Diff> {
    let diff = Diff::of_weights(base, quant, |done, name| monitor.step(done, name))?;
    check_unchanged(base.tensors().iter().chain(quant.tensors())).map(|()| diff)
}

/// Adds to the `diff` of two models' weights what each difference does to a text. The tokens are the base's.
pub fn diff_outputs(
    diff: &mut Diff,
    [base, quant]: [&Model; 2],
    text: &TextSettings,
    chunking: Chunking,
    settings: &RunSettings,
    monitor: &dyn Monitor,
) -> Result<()> {
    let (program, probes) = Probes::build(&base.description, &quant.description, &quant.file, diff)?;
    let tokenize = || text.tokenize(&base.tokenizer()?, chunking.tokens_needed());
    let (mut runner, tokens) = Runner::open_during(settings, monitor, tokenize)?;
    runner.skipped = chunking.skipped;
    let plan = runner.plan(base, program, chunking.samples(&tokens.ids, tokens.bos)?)?;
    tracing::info!("measuring on {} chunks; arithmetic: {}", plan.samples.len(), runner.arithmetic(&plan));
    let probing = Probing { measures: Measures::new(&plan.program, probes, plan.samples.len()), plan: &plan };
    match runner.run(base, &plan, &probing).and_then(|()| check_unchanged(quant.file.tensors())) {
        Ok(()) => probing.measures.add_to(diff),
        Err(error) if error.is::<Fault>() => {
            // The program mixes both files, so only a run of each alone tells whose fault it is.
            for model in [base, quant] {
                Scoring::new(model, tokens.clone(), chunking, Runner::new(settings, monitor)?)?.run(|_| Ok(()))?;
            }
            return Err(error.context("each model runs alone, but the base fails with a tensor of the quant"));
        }
        Err(error) => return Err(error),
    }
    Ok(())
}

struct Probing<'a> {
    measures: Measures,
    plan: &'a Plan,
}

impl Observer for Probing<'_> {
    fn emit(&self, from: &Exchange, mut values: &[f32]) -> Result<()> {
        for sample in from.samples.clone() {
            let count = self.plan.samples[sample].scored.len() * self.measures.width(from.value);
            self.measures.record(sample, from.value, values.split_off(..count).expect("each sample has its rows"));
        }
        Ok(())
    }

    fn finished(&self, samples: Range<usize>, bad: &[NonFinite]) -> Result<()> {
        samples
            .filter(|&sample| bad.iter().all(|bad| bad.sample != sample))
            .for_each(|sample| self.measures.finish(sample));
        Ok(())
    }
}
