//! `gperplexity check`: scans a model's weights, for any architecture and with no text.

use std::time::Instant;

use anyhow::{Context, Result};
use serde_json::json;

use super::flag::{Group, input};
use super::{Given, Session, Subcommand, Usage, settings, table};
use crate::commands;
use crate::diagnose::Fault;
use crate::gguf::ModelFile;
use crate::report::bytes;

pub static COMMAND: Subcommand = Subcommand {
    name: "check",
    about: "Scans the weights of a GGUF file for NaN, holes and other damage",
    groups: &[&CHECK, &table::SOURCE],
    run,
};

const CHECK: Group = Group {
    heading: "Check",
    flags: &[input("MODEL", "The GGUF file, of any architecture, or any of its shards"), table::THREADS],
};

fn run(given: &Given, session: &Session) -> Result<()> {
    let path = match given.path("MODEL") {
        Some(_) if given.is_typed("--model") || given.is_typed("--hf-repo") => {
            return Err(Usage("check takes one model, and two are named".into()).into());
        }
        Some(path) => path,
        None => settings::model_path(given, session)?,
    };
    let (threads, file) = (settings::threads(given)?, ModelFile::open(&path)?);
    let (tensors, size) = (file.tensors().len(), file.tensors().iter().map(|tensor| tensor.size()).sum());
    session.json.set("model", json!({ "path": file.path.to_string_lossy(), "tensors": tensors, "bytes": size }));
    let (pool, started) = (rayon::ThreadPoolBuilder::new().num_threads(threads).build(), Instant::now());
    let findings = pool.context("cannot start the threads")?.install(|| commands::check(&file, session))?;
    session.console.end_progress();
    session.add_timing("scan", started.elapsed());
    session.json.set("findings", &findings);
    for finding in &findings {
        session.console.line(&format!("{}: {finding}", if finding.fault { "fault" } else { "note" }))?;
    }
    session.json.set("fault", None::<Fault>);
    match Fault::of_damage(&file, &findings) {
        Some(fault) => Err(fault.into()),
        None => session.console.line(&format!("No damage found in {tensors} tensors, {}.", bytes(size))),
    }
}
