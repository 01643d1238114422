//! The time of each call that scores a text through the library, three times in one process:
//! `cargo bench --bench library -- MODEL TEXT [CHUNKS]`.

mod job;

use std::time::Instant;

use anyhow::Result;
use gperplexity::{Model, RunSettings, Scoring};

fn main() -> Result<()> {
    let Some((path, text, chunking)) = job::from_arguments()? else { return Ok(()) };
    for _ in 0..3 {
        let start = Instant::now();
        let (model, settings) = (Model::open(&path, &Default::default())?, RunSettings::default());
        let opened = start.elapsed();
        let scoring = Scoring::prepare(&model, &text, chunking, &settings, &())?;
        let prepared = start.elapsed();
        let perplexity = scoring.run(|_| Ok(()))?.estimate().perplexity();
        let total = start.elapsed();
        let (prepare, run) = (prepared - opened, total - prepared);
        println!("open {opened:.1?}, prepare {prepare:.1?}, run {run:.2?}: {total:.2?} for perplexity {perplexity:.4}");
    }
    Ok(())
}
