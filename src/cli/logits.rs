//! `--kl-divergence-base` and `--kl-divergence`: writing llama.cpp's base files, and measuring against them.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use serde_json::json;

use super::{Given, Session, Usage, settings};
use crate::commands::{AgainstFile, Base, LogitsFile, Model, RunSettings, Scoring};
use crate::metrics::divergence::Divergence;
use crate::metrics::perplexity::{Chunk, Perplexity};
use crate::report::{OutputFile, bytes, comparison, divergence};

/// What a run does with a base file.
pub(super) enum Logits {
    Neither,
    Write(OutputFile),
    Read(PathBuf),
}

impl Logits {
    /// One flag names the file for both uses, so this comes before any complaint about the others.
    pub fn of(given: &Given, session: &Session) -> Result<Self> {
        let path = given.path("--kl-divergence-base");
        if given.has("--kl-divergence") {
            return path.map(Self::Read).context(Usage("--kl-divergence needs --kl-divergence-base FILE".into()));
        }
        let Some(path) = path else { return Ok(Self::Neither) };
        Ok(Self::Write(session.base_file(given, &path, Some("did you mean --kl-divergence, which reads it?"))?))
    }
}

impl Session {
    /// A base of either kind may be hours of work, so it is replaced only on request. `taken` is the advice for a file
    /// that exists, or none if that may be replaced anyway.
    pub(super) fn base_file(&self, given: &Given, path: &Path, taken: Option<&str>) -> Result<OutputFile> {
        let file = OutputFile::new(path, &given.inputs())?;
        let shown = path.display();
        if let Some((flag, _)) =
            given.reports().iter().find(|(flag, _)| self.report(flag).is_some_and(|own| own.collides_with(&file)))
        {
            return Err(Usage(format!("{flag} also writes {shown}")).into());
        }
        let start = file.existing_start();
        ensure!(!start.starts_with(b"GGUF") || Base::is_saved(path), "cannot write {shown}: it is a GGUF file");
        if let Some(advice) = taken.filter(|_| !start.is_empty() && !given.has("--overwrite")) {
            anyhow::bail!("{shown} exists; {advice} --overwrite replaces it.");
        }
        if file.is_stdout() {
            self.console.move_results_to_stderr();
        }
        Ok(file)
    }
}

/// Runs a scoring, and writes its base file.
pub(super) fn write(
    session: &Session,
    scoring: &Scoring,
    file: &OutputFile,
    on_chunk: impl FnMut(&Chunk) -> Result<()> + Send,
) -> Result<Perplexity> {
    let size = LogitsFile::bytes(scoring).map_err(|error| Usage(error.to_string()))?;
    file.ensure_room(size)?;
    let free = file.free_bytes()?.map_or(String::new(), |free| format!(", of {} that are free", bytes(free)));
    tracing::info!(
        "{} will take {}{free}; `gperplexity compare` needs no such file",
        file.path().display(),
        bytes(size)
    );
    let base = Base::run(scoring, on_chunk)?;
    file.write(|out| LogitsFile::write(scoring, &base, out))?;
    session.console.end_progress();
    Ok(base.perplexity())
}

/// Measures a model against a base file.
pub(super) fn read(given: &Given, session: &Session, model: &Model, path: &Path, run: &RunSettings) -> Result<()> {
    let Session { console, json, .. } = session;
    ensure!(session.report("--per-token").is_none(), Usage("--per-token does not go with --kl-divergence".into()));
    let (file, text) = (LogitsFile::open(path)?, settings::optional_text(given));
    let chunking = settings::chunking_within(given, file.passage.chunking)?;
    let scoring = file.scoring(model, text.as_ref(), chunking, run, session)?;
    if given.has("--dry-run") {
        return console.line(&scoring.plan.summary.to_string());
    }
    session.describe_run(&scoring.runner, &scoring.plan, &chunking);
    json.set("base", json!({ "path": path.to_string_lossy() }));
    tracing::info!("{}\n{}", scoring.plan.summary, comparison::arithmetic(&json.document()["settings"]));
    tracing::info!("kl_divergence: computing over {} chunks, n_ctx={}", scoring.plan.samples.len(), chunking.context);

    let mut so_far = Divergence::default();
    let outcome = file.compare(&scoring, |chunk| {
        if so_far.chunks.is_empty() {
            console.line(&format!("\n{}", divergence::HEADER))?;
        }
        so_far.chunks.push(chunk.clone());
        console.line(&divergence::row(chunk))
    });
    console.end_progress();
    json.set("partial", outcome.is_err());
    json.set("chunks", divergence::chunks_json(&so_far));
    let (AgainstFile { divergence: result, clamped_targets }, tokenizer) = (outcome?, model.tokenizer()?);
    for (key, value) in divergence::fields(&result, &chunking, &scoring.tokens.ids, |id| tokenizer.piece(id)) {
        json.set(&key, value);
    }
    json.set("clamped_targets", clamped_targets);
    let statistics = result.statistics();
    json.update("base", |base| base["ppl"] = statistics.base_ppl.into());
    if clamped_targets > 0 {
        tracing::warn!(
            "{clamped_targets} of {} tokens are less likely than the base file can record, so PPL(base) is too low and \
             the ratios are too high; `gperplexity compare` is exact",
            statistics.scored_tokens
        );
    }
    console.print(&divergence::blocks(&statistics))?;
    comparison::tables(&json.document()).into_iter().for_each(|table| session.keep(table));
    Ok(())
}
