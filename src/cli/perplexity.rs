//! The default command: llama-perplexity's job.

use std::time::Instant;

use anyhow::Result;

use super::gates::{GATES, Gates};
use super::logits::{self, Logits};
use super::pages::PAGES;
use super::{Given, Session, Subcommand, settings, table, work};
use crate::commands::{Cancelled, Model, RunSettings, Runner, Scoring, TextSettings};
use crate::engine::Machine;
use crate::metrics::perplexity::{Chunk, Chunking, Perplexity};
use crate::report::comparison;
use crate::report::perplexity::{Layout, chunks_json, final_line, partial_line, running_value, write_per_token};

pub static COMMAND: Subcommand = Subcommand {
    name: "perplexity",
    about: "Measures the perplexity of a GGUF model on a text, with llama-perplexity's flags and result lines",
    groups: &[
        &table::SOURCE,
        &table::TEXT,
        &table::DEVICES,
        &table::PERPLEXITY,
        &GATES,
        &PAGES,
        &table::MODEL,
        &table::TASKS,
        &work::FLAGS,
        &table::WITHOUT_EFFECT,
    ],
    run,
};

/// About what `wiki.test.raw` has.
const USUAL_TOKENS: usize = 300_000;

fn run(given: &Given, session: &Session) -> Result<()> {
    let run =
        if given.path("--kl-divergence-base").is_some() { settings::fine_run(given)? } else { settings::run(given)? };
    let (model, chunking) = (settings::model(given)?, settings::chunking(given)?);
    if given.has("--list-devices") {
        return session.console.line(&Machine::discover(&run.hardware)?.to_string());
    }
    if let Some(tasks) = super::tasks::settings(given)? {
        Gates::read(given, 0)?;
        return super::tasks::run(given, session, &tasks);
    }
    let layout = if given.get("--ppl-output-type")?.unwrap_or(0) == 0 { Layout::List } else { Layout::Columns };
    let (logits, is_dry) = (Logits::of(given, session)?, given.has("--dry-run"));
    let has_base = matches!(logits, Logits::Read(_));
    let gates = Gates::read(given, if has_base { 3 } else { 1 })?;
    let path = settings::model_path(given, session)?;
    let text = if is_dry || has_base { settings::optional_text(given) } else { Some(settings::text(given)?) };
    let model = Model::open(&path, &model)?;
    session.json.set("model", session.describe(&model));
    match (&logits, text) {
        (Logits::Read(path), _) => logits::read(given, session, &model, path, &run)?,
        (_, Some(text)) if !is_dry => score(session, &model, &text, chunking, &run, layout, &logits)?,
        (_, text) => dry_run(session, &model, text, chunking, &run)?,
    }
    if is_dry { Ok(()) } else { Ok(gates.check(&session.json.document())?) }
}

fn dry_run(
    session: &Session,
    model: &Model,
    text: Option<TextSettings>,
    chunking: Chunking,
    run: &RunSettings,
) -> Result<()> {
    let needed = chunking.tokens_needed();
    let tokens = match text {
        Some(text) => text.tokenize(&model.tokenizer()?, needed)?.ids,
        None => {
            let count = USUAL_TOKENS.max(2 * chunking.window());
            tracing::info!("no text is given, so this is the plan for one of {count} tokens");
            vec![0; count]
        }
    };
    let samples = chunking.samples(&tokens, None)?;
    let plan = Runner::new(run, session)?.plan(model, model.description.program.clone(), samples)?;
    session.console.line(&plan.summary.to_string())
}

fn score(
    session: &Session,
    model: &Model,
    text: &TextSettings,
    chunking: Chunking,
    run: &RunSettings,
    layout: Layout,
    logits: &Logits,
) -> Result<()> {
    let (Session { console, json, .. }, started) = (session, Instant::now());
    tracing::info!("perplexity: tokenizing the input ..");
    let scoring = Scoring::prepare(model, text, chunking, run, session)?;
    session.add_timing("prepare", started.elapsed());
    let Scoring { tokens, plan, runner, .. } = &scoring;
    let (arithmetic, window) = (runner.arithmetic(plan), chunking.window());
    session.describe_run(runner, plan, &chunking);
    json.update("settings", |settings| {
        settings["bos"] = tokens.bos.into();
        settings["escape"] = text.escape.into();
        settings["parse_special"] = text.parse_special.into();
    });
    json.set("text_hash", &tokens.text_hash);
    json.set("tokens_hash", &tokens.hash);
    json.set("tokens", tokens.ids.len());
    tracing::info!("{}\narithmetic: {arithmetic}", plan.summary);
    tracing::info!("perplexity: calculating perplexity over {} chunks, n_ctx={window}", plan.samples.len());

    let (mut so_far, started) = (Perplexity::default(), Instant::now());
    let on_chunk = |chunk: &Chunk| {
        so_far.chunks.push(chunk.clone());
        console.print(&running_value(chunk, &chunking, layout))
    };
    let outcome = match logits {
        Logits::Write(file) => logits::write(session, &scoring, file, on_chunk),
        _ => scoring.run(on_chunk),
    };
    json.set("partial", outcome.is_err());
    json.set("ppl", outcome.as_ref().ok().map(|result| result.estimate().perplexity()));
    json.set("error", outcome.as_ref().ok().map(|result| result.estimate().error()));
    json.set("chunks", chunks_json(&so_far));
    if outcome.as_ref().is_err_and(|error| error.is::<Cancelled>()) && !so_far.chunks.is_empty() {
        console.end_line()?;
        console.line(&partial_line(&so_far, plan.samples.len()))?;
    }
    let result = outcome?;
    let (milliseconds, count) = (1e3 * started.elapsed().as_secs_f64(), plan.samples.len() * window);
    let each = milliseconds / count as f64;
    tracing::info!(
        "prompt eval time = {milliseconds:10.2} ms / {count:5} tokens ({each:8.2} ms per token, {:8.2} tokens per second)",
        1e3 / each
    );
    if let Some(file) = session.report("--per-token") {
        let tokenizer = model.tokenizer()?;
        file.write(|out| write_per_token(out, &result, &chunking, &tokens.ids, |id| tokenizer.piece(id)))?;
    }
    session.keep(comparison::alone(&json.document()));
    console.line(&final_line(&result.estimate()))
}
