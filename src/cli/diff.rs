//! `gperplexity diff`: where a quant differs from its base, and where more bits would help most.

use std::time::Instant;

use anyhow::{Context, Result, bail, ensure};
use serde_json::json;

use super::flag::{Group, input, value};
use super::pages::PAGES;
use super::{Given, Session, Subcommand, Usage, settings, table};
use crate::commands::{self, Model};
use crate::diagnose::Fault;
use crate::gguf::ModelFile;
use crate::metrics::diff::Diff;
use crate::report;

pub static COMMAND: Subcommand = Subcommand {
    name: "diff",
    about: "Finds the tensors in which a quant differs most from its base, and with -f those that cost the most",
    groups: &[&DIFF, &table::TEXT, &table::DEVICES, &table::MODEL, &PAGES],
    run,
};

const DIFF: Group = Group {
    heading: "Diff",
    flags: &[
        input("BASE", "The GGUF file to compare with"),
        input("QUANT", "The GGUF file to judge"),
        value("--grow", "PERCENT", "How much the advice may add to the quant's size [default: 5]").prominent(),
    ],
};

/// The ranking settles long before a perplexity does, and a chunk costs as much as five of a plain run.
const USUAL_CHUNKS: usize = 8;

fn run(given: &Given, session: &Session) -> Result<()> {
    let paths = [given.required_path("BASE")?, given.required_path("QUANT")?];
    let growth = given.get::<f64>("--grow")?.unwrap_or(5.0) / 100.0;
    ensure!(growth >= 0.0, Usage("--grow takes a percentage of 0 or more".into()));
    let (run, mut model, mut chunking) =
        (settings::fine_run(given)?, settings::model(given)?, settings::chunking(given)?);
    if !given.is_typed("--chunks") {
        chunking.limit = Some(USUAL_CHUNKS);
    }
    // The last layer's modules are then measured as the others are.
    model.options.all_rows = true;
    let text = settings::optional_text(given);
    let open = |path| Model::open(path, &model);
    let models = text.as_ref().map(|_| anyhow::Ok([open(&paths[0])?, open(&paths[1])?])).transpose()?;
    let [base, quant] = match &models {
        Some(models) => models.each_ref().map(|model| model.file.clone()),
        None => [ModelFile::open(&paths[0])?, ModelFile::open(&paths[1])?],
    };
    session.json.set("base", json!({ "path": base.path.to_string_lossy() }));
    session.json.set("quant", json!({ "path": quant.path.to_string_lossy() }));
    let used =
        json!({ "ctx": chunking.context, "first_chunk": chunking.skipped + 1, "precision": run.hardware.precision });
    session.json.set("settings", text.as_ref().map(|_| used));

    let pool = rayon::ThreadPoolBuilder::new().num_threads(run.hardware.threads).build();
    let (pool, started) = (pool.context("cannot start the threads")?, Instant::now());
    let mut diff = pool.install(|| commands::diff_weights(&base, &quant, session))?;
    session.console.end_progress();
    session.add_timing("weights", started.elapsed());
    let outcome = pool.install(|| verdict(&diff, [&base, &quant], session)).and_then(|()| match (&models, &text) {
        (Some(models), Some(text)) => {
            commands::diff_outputs(&mut diff, models.each_ref(), text, chunking, &run, session)
        }
        _ => Ok(()),
    });
    // The weights' errors stand even if the run failed, and may show why it did.
    report::diff::fields(&diff).into_iter().for_each(|(key, value)| session.json.set(key, value));
    report::diff::tables(&diff).into_iter().try_for_each(|table| session.show(table))?;
    outcome?;
    let advice = diff.advice(growth);
    session.json.set("advice", &advice);
    if advice.upgrades.is_empty() {
        return session.console.line("No tensor would gain from more bits.");
    }
    session.show(report::diff::advice(&advice))
}

/// Fails if nothing could be compared, or if either file has values that are not finite.
fn verdict(diff: &Diff, files: [&ModelFile; 2], session: &Session) -> Result<()> {
    ensure!(!diff.tensors.is_empty(), "the two files have no tensor of the same name and shape");
    for (side, file) in files.into_iter().enumerate() {
        let Some(tensor) = diff.tensors.iter().find(|tensor| tensor.error.non_finite[side] > 0) else { continue };
        match Fault::of_damage(file, &commands::check(file, session)?) {
            Some(fault) => return Err(fault.into()),
            None => bail!("{}: {} has values that are not finite", file.path.display(), tensor.name),
        }
    }
    Ok(())
}
