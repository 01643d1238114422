//! Chooses each tensor's type so that a file of a given size loses least.
//!
//! A trial quant shows, on a text, how much KL divergence each tensor's noise causes. Encoding a few rows shows how much
//! noise each type has. Divergence grows in proportion to noise, so bytes go where they remove the most of it.

use std::collections::HashMap;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use rayon::prelude::*;

use super::{ChosenBy, Plan, Planned, Rule, Settings, encode_rows, fitting_type};
use crate::commands::{Model, Monitor, RunSettings, TextSettings, TextSource, diff_outputs, diff_weights};
use crate::gguf::Tensor;
use crate::metrics::budget::{Choice, rules, spend};
use crate::metrics::perplexity::Chunking;
use crate::quant::{WeightType, encode};

/// It fits most tensors, is quick to encode, and is noisy enough to be measured at any precision.
const TRIAL_TYPE: &str = "Q4_0";
const TRIAL_CHUNKS: usize = 4;
/// What is encoded of each tensor to measure a type's noise: this many weights, in at least this many rows.
const SAMPLE: (usize, usize) = (1 << 14, 16);
/// Types from this id on are ik_llama.cpp's own.
const FIRST_IK_TYPE: u32 = 100;

/// Everything about a search for types but the plan.
pub struct Sizing<'a> {
    /// The plan's model, described with `all_rows`.
    pub model: &'a Model,
    /// Without one, a short English text that is built in is used.
    pub text: Option<&'a TextSettings>,
    pub chunking: Chunking,
    pub run: &'a RunSettings,
    /// Where the trial quant lies for a while.
    pub folder: &'a Path,
    pub monitor: &'a dyn Monitor,
}

pub struct Resized {
    pub plan: Plan,
    /// What was added to the settings' rules, as values of `--tensor-type`.
    pub rules: Vec<String>,
}

impl Sizing<'_> {
    /// Chooses anew the types that `plan` took from its recipe, for files of at most `bytes` in all.
    pub fn fit(&self, plan: &Plan, bytes: usize) -> Result<Resized> {
        let base = plan.settings.recipe.base().filter(|kind| kind.is_quantized());
        let base = base.context("--target-size needs a quantized recipe, such as Q4_K_M")?;
        let free: Vec<_> =
            (0..plan.tensors.len()).filter(|&at| plan.tensors[at].chosen_by == ChosenBy::Recipe).collect();
        let with = |kinds: &mut dyn Iterator<Item = &'static WeightType>| {
            let mut plan = plan.clone();
            free.iter().zip(kinds).for_each(|(&at, kind)| plan.tensors[at].kind = kind);
            plan
        };
        let tensors: Vec<&Planned> = free.iter().map(|&at| &plan.tensors[at]).collect();
        let ladder = |tensor: &&Planned| {
            let is_weighted = plan.settings.calibrated || plan.is_weighted(tensor);
            let loads = |kind: &WeightType| kind.id < FIRST_IK_TYPE || base.id >= FIRST_IK_TYPE;
            ladder(tensor, |kind| loads(kind) && (is_weighted || kind.name != "IQ2_KT"))
        };
        let mut ladders: Vec<_> = tensors.iter().map(ladder).collect();
        let room = |ladders: &[Vec<&'static WeightType>]| {
            let least = with(&mut ladders.iter().map(|ladder| ladder[0])).file_bytes()?;
            ensure!(least <= bytes, "no choice of types fits {bytes} bytes: the smallest file has {least}");
            Ok(bytes - least)
        };
        room(&ladders)?;

        let trial_type = WeightType::by_name(TRIAL_TYPE).expect("it is in the table of types");
        let in_trial = |tensor: &Planned| fitting_type(trial_type, tensor.source.columns());
        let harms = self.harms(&with(&mut tensors.iter().map(|tensor| in_trial(tensor))))?;
        let alignment = plan.metadata.optional("general.alignment")?.unwrap_or(32);
        let choices = tensors.par_iter().zip(&mut ladders).map(|(tensor, ladder)| {
            self.monitor.step(1.0, "measuring types")?;
            // What the text does not use, such as a layer that predicts further tokens, keeps the recipe's type.
            let Some(harm) = harms.get(&tensor.name) else {
                *ladder = vec![tensor.kind];
                return Ok(vec![]);
            };
            let unit = noise(&tensor.source, in_trial(tensor))?.max(f64::MIN_POSITIVE);
            let choice = |&kind: &&'static WeightType| {
                let bytes = Planned { kind, ..Planned::clone(tensor) }.size().next_multiple_of(alignment);
                Ok(Choice { bytes, harm: harm * noise(&tensor.source, kind)? / unit })
            };
            ladder.iter().map(choice).collect()
        });
        let choices: Vec<Vec<Choice>> = choices.collect::<Result<_>>()?;

        let mut chosen: Vec<_> =
            tensors.iter().zip(&ladders).map(|(tensor, ladder)| (&*tensor.name, ladder[0].name)).collect();
        for purchase in spend(&choices, room(&ladders)?) {
            chosen[purchase.tensor].1 = ladders[purchase.tensor][purchase.choice].name;
        }
        let (rules, mut settings) = (rules(chosen), Settings::clone(&plan.settings));
        settings.rules.extend(rules.iter().map(|rule| Rule::parse(rule)).collect::<Result<Vec<_>>>()?);
        Ok(Resized { plan: Plan::new(&plan.model, &settings)?, rules })
    }

    /// The KL divergence that each tensor of a trial quant causes, by name.
    fn harms(&self, trial: &Plan) -> Result<HashMap<String, f64>> {
        let scratch = tempfile::Builder::new().prefix(".gperplexity-").tempdir_in(self.folder);
        let scratch = scratch.with_context(|| format!("cannot write a trial quant in {}", self.folder.display()))?;
        let outputs = trial.outputs(&scratch.path().join("trial.gguf"), &[])?;
        trial.write(&outputs, &|_| Ok(None), self.monitor, |_, _| Ok(()))?;
        let quant = Model::open(outputs[0].path(), &self.model.settings)?;

        let built_in = TextSettings::new(TextSource::Bytes(include_bytes!("../../../models/sample.txt").into()));
        let limit = Some(self.chunking.limit.map_or(TRIAL_CHUNKS, |limit| limit.min(TRIAL_CHUNKS)));
        let (text, chunking) = (self.text.unwrap_or(&built_in), Chunking { limit, ..self.chunking });
        let mut diff = diff_weights(&self.model.file, &quant.file, self.monitor)?;
        diff_outputs(&mut diff, [self.model, &quant], text, chunking, self.run, self.monitor)?;
        Ok(diff.tensors.into_iter().filter_map(|tensor| Some((tensor.name, tensor.effect?.estimated_kld))).collect())
    }
}

/// The types that a tensor may have, the smallest first and its own last.
fn ladder(
    &Planned { source: ref tensor, kind: recipe_s, .. }: &Planned,
    allowed: impl Fn(&WeightType) -> bool,
) -> Vec<&'static WeightType> {
    let bytes = |kind: &WeightType| kind.tensor_bytes(tensor.rows(), tensor.columns());
    let fits = |kind: &&WeightType| tensor.columns().is_multiple_of(kind.block) && bytes(kind) < tensor.size();
    let kinds = encode::writable().filter_map(WeightType::by_name).filter(fits);
    let mut kinds: Vec<_> = kinds.filter(|kind| allowed(kind)).collect();
    kinds.sort_by_key(|kind| bytes(kind));
    kinds.extend(Some(tensor.kind).filter(|kind| encode::check_writable(kind).is_ok()));
    if kinds.is_empty() { vec![recipe_s] } else { kinds }
}

/// The squared error of rows from all over a tensor.
fn noise(tensor: &Tensor, kind: &'static WeightType) -> Result<f64> {
    if kind == tensor.kind {
        return Ok(0.0);
    }
    let count = SAMPLE.0.div_ceil(tensor.columns()).max(SAMPLE.1).min(tensor.rows());
    let mut out = vec![0; kind.row_bytes(tensor.columns())];
    let rows = (0..count).map(|index| (2 * index + 1) * tensor.rows() / (2 * count));
    rows.map(|row| Ok(encode_rows(tensor, row..row + 1, kind, None, &mut out)?.noise)).sum()
}
