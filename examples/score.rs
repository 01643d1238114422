//! Scores a text through the library: `cargo run --example score -- [MODEL [TEXT]]`.

use std::path::PathBuf;

use gperplexity::commands::{Model, ModelSettings, Monitor, RunSettings, Scoring, TextSettings, TextSource};
use gperplexity::metrics::perplexity::Chunking;

struct Percent;

impl Monitor for Percent {
    fn progress(&self, done: f64, _activity: &str) {
        eprint!("{:3.0}%\r", 100.0 * done);
    }
}

fn main() -> anyhow::Result<()> {
    let argument = |index, default: &str| std::env::args_os().nth(index).map_or(default.into(), PathBuf::from);
    let model = Model::open(&argument(1, "models/tiny-lfm2moe-Q4_K_M.gguf"), &ModelSettings::default())?;
    let text = TextSettings::new(TextSource::File(argument(2, "models/sample.txt")));
    let (chunking, settings) = (Chunking { limit: Some(4), ..Chunking::default() }, RunSettings::default());

    let scoring = Scoring::prepare(&model, &text, chunking, &settings, &Percent)?;
    let result = scoring.run(|chunk| {
        println!("after chunk {}: {:.4}", chunk.index + 1, chunk.running.perplexity());
        Ok(())
    })?;
    println!("perplexity {:.4} +/- {:.4}", result.estimate().perplexity(), result.estimate().error());
    Ok(())
}
