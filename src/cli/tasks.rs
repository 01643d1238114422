//! The default command's task modes: `--hellaswag`, `--winogrande` and `--multiple-choice`.

use std::time::Instant;

use anyhow::{Result, ensure};
use serde_json::json;

use super::{Given, Session, Usage, settings};
use crate::commands::{Model, TaskScoring, TaskSettings};
use crate::metrics::tasks::Mode;
use crate::report::tasks::{ending, header, row};

/// Each mode's flag and its default number of tasks. As in llama.cpp, the first that is given wins.
const MODES: [(&str, Mode, usize); 3] = [
    ("--hellaswag", Mode::Hellaswag, 400),
    ("--winogrande", Mode::Winogrande, 0),
    ("--multiple-choice", Mode::MultipleChoice, 0),
];

/// Flags that llama-perplexity takes with a task, and that do not change its score.
const IDLE: &[&str] = &["--ctx-size", "--chunks", "--ppl-stride", "--ppl-output-type", "--kl-divergence"];

/// Flags that ask for something that a task run cannot deliver.
const FOR_TEXTS: &[&str] = &["--per-token", "--first-chunk", "--kl-divergence-base", "--markdown", "--html"];

/// None if no task mode is asked for.
pub(super) fn settings(given: &Given) -> Result<Option<TaskSettings>> {
    let mut asked = MODES.into_iter().filter(|(flag, ..)| given.has(flag));
    let Some((flag, mode, usual)) = asked.next() else {
        let count = MODES.into_iter().find(|(flag, ..)| given.is_typed(&format!("{flag}-tasks")));
        count.inspect(|(flag, ..)| tracing::warn!("{flag}-tasks has no effect without {flag}"));
        return Ok(None);
    };
    for name in FOR_TEXTS {
        ensure!(!given.is_typed(name), Usage(format!("{name} is for a text, and does not go with {flag}")));
    }
    let idle = IDLE.iter().copied().filter(|name| given.is_typed(name)).chain(asked.map(|(flag, ..)| flag));
    let idle = idle.collect::<Vec<_>>().join(" ");
    if !idle.is_empty() {
        tracing::info!("flags without effect with {flag}: {idle}");
    }
    let wanted = given.count(&format!("{flag}-tasks"))?;
    let wanted = wanted.unwrap_or(if given.is_typed(&format!("{flag}-tasks")) { 0 } else { usual });
    Ok(Some(TaskSettings { mode, file: settings::text(given)?, wanted }))
}

pub(super) fn run(given: &Given, session: &Session, tasks: &TaskSettings) -> Result<()> {
    let (Session { console, json, .. }, mode) = (session, tasks.mode);
    let (run, model) = (settings::run(given)?, settings::model(given)?);
    let model = Model::open(&settings::model_path(given, session)?, &model)?;
    json.set("model", session.describe(&model));
    let started = Instant::now();
    let scoring = TaskScoring::prepare(&model, tasks, &run, session)?;
    session.add_timing("prepare", started.elapsed());
    let TaskScoring { exam, plan, runner, .. } = &scoring;
    if given.has("--dry-run") {
        return console.line(&plan.summary.to_string());
    }
    let arithmetic = runner.arithmetic(plan);
    tracing::info!("{}\narithmetic: {arithmetic}", plan.summary);
    json.set("settings", json!({ "mode": mode, "precision": run.hardware.precision, "arithmetic": arithmetic }));

    console.print(&header(mode, exam.questions.iter().map(Vec::len).sum()))?;
    let mut answers = vec![];
    let outcome = scoring.run(|answer, running| {
        answers.push(answer.clone());
        console.print(&row(mode, answer, running))
    });
    let (read, skipped, scored) = (exam.read, exam.skipped.len(), answers.len());
    tracing::info!("tasks: {read} read, {skipped} skipped, {scored} scored");
    json.set("partial", outcome.is_err());
    json.set("tasks", json!({ "read": read, "skipped": exam.skipped, "scored": scored }));
    json.set("accuracy", outcome.as_ref().ok());
    json.set("answers", answers);
    console.print(&ending(mode, &outcome?))
}
