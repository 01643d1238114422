//! The default command: llama-perplexity's job.

use anyhow::Result;

use super::{Given, Session, Subcommand, table};

pub static COMMAND: Subcommand = Subcommand {
    name: "perplexity",
    about: "Measures the perplexity of a GGUF model on a text, with llama-perplexity's flags and result lines",
    groups: &[
        &table::SOURCE,
        &table::TEXT,
        &table::DEVICES,
        &table::PERPLEXITY,
        &table::MODEL,
        &table::TASKS,
        &table::WITHOUT_EFFECT,
    ],
    run,
};

fn run(given: &Given, _session: &mut Session) -> Result<()> {
    crate::gguf::ModelFile::open(&given.required_path("--model")?)?;
    anyhow::bail!("this version cannot score a text")
}
