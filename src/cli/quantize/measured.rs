//! The parts of `quantize` that run the model: `--target-size` and `--calibration`.

use std::io::Read;
use std::path::Path;
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use serde_json::json;

use crate::arch::Options;
use crate::cli::flag::{Group, input, switch, value};
use crate::cli::{Given, Session, Usage, settings};
use crate::commands::quantize::{Plan, Planned, Resized, Sizing};
use crate::commands::{Calibrated, Calibration, Model, ModelSettings, RunSettings, Store, TextSettings, TextSource};
use crate::metrics::perplexity::Chunking;
use crate::report::{OutputFile, printable, shell_word};

pub(super) const FLAGS: Group = Group {
    heading: "Calibration",
    flags: &[
        input("--calibration", "Round with GPTQ, for the inputs that this text gives each matrix").prominent(),
        value("--target-size", "SIZE", "Choose the types that lose least in this size: 4.2G, 3.9GiB, 4.5bpw or bytes")
            .prominent(),
        value("-c --ctx-size", "N", "Tokens in a chunk of the text [default: 512]"),
        value("--chunks", "N", "Use at most this many chunks"),
        switch("--parse-special", "Read control tokens such as <|im_end|> as tokens"),
    ],
};

const UNITS: [(&str, f64); 5] = [("", 0.0), ("k", 1.0), ("m", 2.0), ("g", 3.0), ("t", 4.0)];

/// A model that is to be run, and how.
pub(super) struct Measured<'a> {
    session: &'a Session,
    model: Model,
    text: Option<TextSettings>,
    target: Option<usize>,
    chunking: Chunking,
    run: RunSettings,
}

fn size(text: &str, weights: usize) -> Result<usize> {
    let text = text.trim().to_lowercase();
    let (number, unit) = text.split_at(text.find(char::is_alphabetic).unwrap_or(text.len()));
    let (prefix, base) = match unit.trim_end_matches('b').strip_suffix('i') {
        Some(prefix) => (prefix, 1024f64),
        None => (unit.trim_end_matches('b'), 1000.0),
    };
    let power = UNITS.iter().find(|(name, _)| *name == prefix).map(|&(_, power)| base.powf(power));
    let factor = if unit == "bpw" { Some(weights as f64 / 8.0) } else { power };
    let bytes = number.trim().parse::<f64>().ok().zip(factor).map(|(number, factor)| number * factor);
    Ok(bytes.filter(|&bytes| bytes >= 1.0).context("expected a size such as 4.2G, 3.9GiB, 4.5bpw or 4200000000")?
        as usize)
}

impl<'a> Measured<'a> {
    /// None unless a flag asks for it.
    pub fn read(given: &Given, session: &'a Session, plan: &Plan, threads: usize) -> Result<Option<Self>> {
        let parse_special = given.has("--parse-special");
        let text = |path| TextSettings { parse_special, ..TextSettings::new(TextSource::File(path)) };
        let weights = plan.tensors.iter().map(|tensor| tensor.source.elements()).sum();
        let (text, target) =
            (given.path("--calibration").map(text), given.parse("--target-size", |text| size(text, weights))?);
        if let Some(flag) = ["--ctx-size", "--chunks", "--parse-special"].into_iter().find(|flag| given.is_typed(flag))
        {
            ensure!(text.is_some(), Usage(format!("{flag} needs --calibration")));
        }
        if text.is_none() && target.is_none() {
            return Ok(None);
        }
        let pruning = "--calibration and --target-size measure the whole model: prune it first, with the recipe COPY";
        ensure!(plan.settings.pruned_layers.is_empty(), Usage(pruning.into()));
        let is_quantized = plan.settings.recipe.base().is_some_and(|kind| kind.is_quantized());
        ensure!(is_quantized, Usage("--calibration and --target-size need a quantized recipe, such as Q4_K_M".into()));
        let (chunking, mut run) = (settings::chunking(given)?, settings::run(given)?);
        run.hardware.threads = threads;
        let (overrides, options) = (plan.settings.overrides.clone(), Options { all_rows: true, ..Options::default() });
        let model = Model::open(&plan.model.path, &ModelSettings { overrides, options })?;
        // Two jobs may read the text, and a pipe can be read only once.
        let in_memory =
            |text: TextSettings| anyhow::Ok(TextSettings { source: TextSource::Bytes(text.read()?), ..text });
        Ok(Some(Self { session, model, text: text.map(in_memory).transpose()?, target, chunking, run }))
    }

    /// The plan with the types of `--target-size`, if that was given.
    pub fn choose_types(&self, plan: Plan, output: &Path) -> Result<Plan> {
        let (&Self { session, ref model, chunking, ref run, .. }, started) = (self, Instant::now());
        let Some(target) = self.target else { return Ok(plan) };
        plan.check()?;
        tracing::info!("measuring what each tensor's error costs, on a trial quant");
        let sizing =
            Sizing { model, text: self.text.as_ref(), chunking, run, folder: folder(output), monitor: session };
        let Resized { plan, rules } = sizing.fit(&plan, target)?;
        session.console.end_progress();
        session.add_timing("target_size", started.elapsed());
        let bytes = plan.file_bytes()?;
        session.console.line(&format!("these rules give {bytes} of the {target} bytes:"))?;
        for rule in &rules {
            session.console.line(&format!("  --tensor-type {}", shell_word(rule.as_ref())))?;
        }
        session.json.set("target_size", json!({ "target": target, "file_bytes": bytes, "rules": rules }));
        Ok(plan)
    }

    /// The tensors that `--calibration` rounds, if that was given.
    pub fn calibrate(&self, plan: &Plan, output: &OutputFile) -> Result<Option<Store>> {
        let (&Self { session, ref model, .. }, started) = (self, Instant::now());
        let Some(text) = &self.text else { return Ok(None) };
        // The rounded tensors wait in a scratch file.
        output.ensure_room(2 * plan.file_bytes()?)?;
        let calibration = Calibration::prepare(model, text, self.chunking, &self.run, session)?;
        let (chunks, context, hash) = (calibration.samples.len(), self.chunking.context, &calibration.tokens.text_hash);
        tracing::info!("calibrating on {chunks} chunks, n_ctx={context}");
        session.json.set("calibration", json!({ "text_hash": hash, "chunks": chunks, "ctx": context, "modules": [] }));
        let converted = plan.tensors.iter().filter(|tensor| tensor.is_converted());
        let types = converted.map(|tensor| (tensor.name.clone(), tensor.kind)).collect();
        let store = calibration.run(&types, folder(output.path()), |tensor| {
            log(&tensor);
            session.json.update("calibration", |all| {
                all["modules"].as_array_mut().into_iter().for_each(|all| all.push(json!(tensor)))
            });
            Ok(())
        })?;
        session.console.end_progress();
        session.add_timing("calibration", started.elapsed());
        Ok(Some(store))
    }
}

fn folder(output: &Path) -> &Path {
    output.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(".".as_ref())
}

fn log(&Calibrated { ref name, kind, loss, corrected, samples, fewest_samples, damping, seconds, .. }: &Calibrated) {
    let fewest = if fewest_samples < samples { format!(" (one expert {fewest_samples})") } else { String::new() };
    tracing::info!(
        "gptq: {:36} {kind:>7}, loss {loss:.3e}, corrected {corrected:.3e}, {samples} samples{fewest}, damping \
         {damping:.3}, {seconds:.2} s",
        printable(name)
    );
}

/// A tensor's bytes, if calibration has made them.
pub(super) fn encoded<'a>(store: Option<&'a Store>, tensor: &Planned) -> Option<Box<dyn Read + 'a>> {
    Some(Box::new(store?.tensor(&tensor.name)?.bytes()))
}
