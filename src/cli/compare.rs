//! `gperplexity compare`: ranks quants by their KL divergence from a base.

use std::path::Path;

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};

use super::flag::{Group, input, switch, value};
use super::gates::{Exceeded, GATES, Gates};
use super::pages::PAGES;
use super::{Given, Session, Status, Subcommand, Usage, settings, table, work};
use crate::commands::{Base, Comparison, Head, Model, ModelSettings, Passage, RunSettings, diff_weights};
use crate::metrics::divergence::{Divergence, rank};
use crate::report::perplexity::chunks_json;
use crate::report::{OutputFile, comparison, divergence, printable};

pub static COMMAND: Subcommand = Subcommand {
    name: "compare",
    about: "Ranks quants by their KL divergence from a base, with no file of logits",
    groups: &[
        &FLAGS,
        &table::TEXT,
        &GATES,
        &table::DEVICES,
        &table::MODEL,
        &PAGES,
        &work::FLAGS,
        &table::WITHOUT_EFFECT,
    ],
    run,
};

const FLAGS: Group = Group {
    heading: "Models",
    flags: &[
        input("QUANT...", "The GGUF files to rank"),
        input("--base", "The model to measure from, or a file that --save-base wrote").prominent(),
        value("--save-base", "FILE", "Store the base's states and head, to stand in for it later").prominent(),
        switch("--overwrite", "Let --save-base replace an existing file"),
    ],
};

/// What each run of the engine leaves in the JSON, which here belongs to one model.
const RUN_FIELDS: [&str; 8] =
    ["fault", "replay", "bad_chunks", "findings", "f16_overflows", "usage", "plan", "placement"];

fn run(given: &Given, session: &Session) -> Result<()> {
    let (run, options, gates) = (settings::fine_run(given)?, settings::model(given)?, Gates::read(given, 3)?);
    let (base_path, paths) = (given.required_path("--base")?, given.all("QUANT..."));
    let has_work = !paths.is_empty() || given.path("--save-base").is_some();
    ensure!(has_work, Usage("nothing to compare: name one or more quants after --base FILE".into()));
    let model = if Base::is_saved(&base_path) { None } else { Some(Model::open(&base_path, &options)?) };
    session.json.set("base", model.as_ref().map(|model| session.describe(model)));
    let quants = paths.iter().map(|path| Model::open(path.as_ref(), &options)).collect::<Result<Vec<_>>>()?;
    let unscored = |(path, quant): (&&std::ffi::OsStr, _)| {
        let rest = json!({ "path": path.to_string_lossy(), "status": null, "ppl": null, "kld": null });
        merged(session.describe(quant), rest)
    };
    session.json.set("models", Vec::from_iter(paths.iter().zip(&quants).map(unscored)));

    let setup = Setup { given, session, run: &run, quants: quants.iter().collect() };
    let comparison = match &model {
        Some(model) => setup.run_base(model)?,
        None => setup.open_base(&base_path, &options)?,
    };
    let outcome = measure_all(session, &comparison, &quants, &gates);
    let is_whole =
        outcome.as_ref().err().is_none_or(|error| matches!(Status::of(error), Status::Fault | Status::Threshold));
    session.json.set("partial", !is_whole);
    comparison::tables(&session.json.document()).into_iter().try_for_each(|table| session.show(table))?;
    if let Some(base) = model.as_ref().filter(|_| is_whole && session.report("--html").is_some()) {
        let pool = rayon::ThreadPoolBuilder::new().num_threads(run.hardware.threads).build()?;
        for (index, quant) in quants.iter().enumerate() {
            let diff = pool.install(|| diff_weights(&base.file, &quant.file, session))?;
            session.json.update("models", |models| models[index]["tensors"] = json!(diff.tensors));
            session.console.end_progress();
        }
    }
    outcome
}

fn merged(mut fields: Value, more: Value) -> Value {
    if let (Value::Object(fields), Value::Object(more)) = (&mut fields, more) {
        fields.extend(more);
    }
    fields
}

fn take_run_fields(session: &Session) -> Value {
    RUN_FIELDS.into_iter().filter_map(|key| Some((key, session.json.take(key)?))).collect()
}

struct Setup<'a> {
    given: &'a Given,
    session: &'a Session,
    run: &'a RunSettings,
    quants: Vec<&'a Model>,
}

impl<'a> Setup<'a> {
    fn run_base(&self, model: &'a Model) -> Result<Comparison<'a>> {
        let &Self { given, session, run, .. } = self;
        let (text, chunking) = (settings::text(given)?, settings::chunking(given)?);
        let prepared = Comparison::prepare(model, &self.quants, &text, chunking, run, session)?;
        let (scoring, passage) = (&prepared.scoring, Passage::of(&prepared.scoring)?);
        session.describe_run(&scoring.runner, &scoring.plan, &passage.chunking);
        session.json.set("text_hash", &scoring.tokens.text_hash);
        // A job that is started again finds the file that it saved before, and loses nothing by replacing that.
        let is_same =
            |path: &Path| Base::open(path).is_ok_and(|old| old.origin == prepared.origin() && old.passage == passage);
        let file = self.file_to_save(&passage, &Head::of(model), is_same)?;
        tracing::info!("running the base over {} chunks", passage.chunks());
        let comparison = prepared.run().context("the base")?;
        self.finish_base(&comparison.base, take_run_fields(session), file)?;
        Ok(comparison)
    }

    fn open_base(&self, path: &Path, options: &ModelSettings) -> Result<Comparison<'a>> {
        let &Self { given, session, run, .. } = self;
        let base = Base::open(path)?;
        let (origin, same_settings) = (&base.origin, base.origin.settings_hash == options.hash());
        tracing::info!("base: saved from {}, computed with {}", printable(&origin.file), printable(&origin.arithmetic));
        if !same_settings {
            tracing::warn!(
                "the base was saved with other model settings, such as -ctk; their effect counts as the quants' error"
            );
        }
        session.json.set("text_hash", &origin.text_hash);
        let (text, chunking) =
            (settings::optional_text(given), settings::chunking_within(given, base.passage.chunking)?);
        let comparison = Comparison::with_saved(base, &self.quants, text.as_ref(), chunking, run, session)?;
        let Base { passage, head, .. } = &comparison.base;
        session.json.set("settings", json!({ "ctx": passage.chunking.context, "chunks": passage.chunks() }));
        let fields = json!({ "path": path.to_string_lossy(), "same_settings": same_settings });
        self.finish_base(&comparison.base, fields, self.file_to_save(passage, head, |_| false)?)?;
        Ok(comparison)
    }

    fn file_to_save(
        &self,
        passage: &Passage,
        head: &Head,
        is_same: impl Fn(&Path) -> bool,
    ) -> Result<Option<OutputFile>> {
        let Some(path) = self.given.path("--save-base").filter(|_| self.session.leads()) else { return Ok(None) };
        let taken = (!is_same(&path)).then_some("--base reads a saved base");
        let file = self.session.base_file(self.given, &path, taken)?;
        file.ensure_room(Base::saved_bytes(passage, head))?;
        Ok(Some(file))
    }

    fn finish_base(&self, base: &Base, fields: Value, file: Option<OutputFile>) -> Result<()> {
        let result = base.perplexity();
        let (ppl, error) = (result.estimate().perplexity(), result.estimate().error());
        tracing::info!("base: PPL {ppl:.4}");
        let scores = json!({ "ppl": ppl, "error": error, "chunks": chunks_json(&result) });
        let parts = [self.session.json.take("base").unwrap_or_default(), json!(base.origin), scores, fields];
        self.session.json.set("base", parts.into_iter().fold(json!({}), merged));
        file.map_or(Ok(()), |file| file.write(|out| base.save(out)))
    }
}

/// A quant with a fault does not stop the others. The first fault is the error, or else all gates that were not passed.
fn measure_all(session: &Session, comparison: &Comparison, quants: &[Model], gates: &Gates) -> Result<()> {
    let (tokenizer, Passage { ids, chunking }) = (comparison.base.tokenizer()?, &comparison.base.passage);
    let (mut results, mut faults, mut exceeded) = (Vec::<Option<Divergence>>::new(), vec![], vec![]);
    for (index, quant) in quants.iter().enumerate() {
        let name = printable(&quant.file.path.to_string_lossy());
        tracing::info!("running {name} ({} of {})", index + 1, quants.len());
        let measured = comparison.plan(quant).and_then(|plan| {
            session.describe_run(&comparison.runner, &plan, chunking);
            comparison.measure_as_planned(quant, &plan)
        });
        let (fields, result) = match measured.context(name.clone()) {
            Ok(result) => {
                let fields = Value::Object(divergence::fields(&result, chunking, ids, |id| tokenizer.piece(id)));
                tracing::info!(
                    "{name}: PPL {:.4}, mean KLD {:.6}",
                    result.total().tested.perplexity(),
                    result.total().kld.mean()
                );
                let verdict = match gates.check(&fields) {
                    Ok(()) => json!({ "status": Status::Ok }),
                    Err(reason) => {
                        exceeded.push(format!("{name}: {reason}"));
                        json!({ "status": Status::Threshold, "message": reason.0 })
                    }
                };
                (merged(fields, verdict), Some(result))
            }
            Err(error) if Status::of(&error) == Status::Fault => {
                let message = session.explain(&error);
                faults.push((error, message.clone()));
                (json!({ "status": Status::Fault, "message": message }), None)
            }
            Err(error) => return Err(error),
        };
        results.push(result);
        let fields = merged(fields, take_run_fields(session));
        session.json.update("models", |models| models[index] = merged(models[index].take(), fields));
        session.json.set("ranking", rank(&results));
    }
    session.json.set("fault", Value::Null);
    let mut faults = faults.into_iter();
    let Some((first, _)) = faults.next() else {
        ensure!(exceeded.is_empty(), Exceeded(exceeded.join("\n")));
        return Ok(());
    };
    let others = faults.map(|(_, message)| message).chain(exceeded);
    others.filter(|_| session.leads()).for_each(|message| session.console.error(&message));
    Err(first)
}
