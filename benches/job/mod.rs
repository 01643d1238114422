//! The arguments of the benchmarks that score a text: `MODEL TEXT [CHUNKS]`.

use std::path::PathBuf;

use anyhow::Result;
use gperplexity::{Chunking, TextSettings, TextSource};

/// None without them, so that a plain `cargo bench` goes on to the next benchmark.
pub fn from_arguments() -> Result<Option<(PathBuf, TextSettings, Chunking)>> {
    let arguments: Vec<_> = std::env::args().skip(1).filter(|argument| argument != "--bench").collect();
    let [model, text, chunks @ ..] = &arguments[..] else {
        println!("give a model and a text");
        return Ok(None);
    };
    let limit = Some(chunks.first().map_or(Ok(16), |count| count.parse())?);
    Ok(Some((model.into(), TextSettings::new(TextSource::File(text.into())), Chunking { limit, ..Default::default() })))
}
