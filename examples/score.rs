//! Scores a quant and compares it with its base, through the library:
//! `cargo run --example score -- BASE.gguf QUANT.gguf TEXT [SECONDS]`. It gives up after SECONDS.

use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Instant;

use anyhow::{Result, bail};
use gperplexity::{Chunking, Comparison, Model, Monitor, RunSettings, Scoring, TextSettings, TextSource};

/// Shows the progress, and cancels the job when its time is up.
struct Watch {
    started: Instant,
    seconds: f64,
    cancel: AtomicBool,
}

impl Monitor for Watch {
    fn cancel_flag(&self) -> Option<&AtomicBool> {
        Some(&self.cancel)
    }

    fn progress(&self, done: f64, activity: &str) {
        eprint!("{:3.0}% {activity:20}\r", 100.0 * done);
        self.cancel.fetch_or(self.started.elapsed().as_secs_f64() > self.seconds, Ordering::Relaxed);
    }
}

/// The quant's perplexity, and its mean KL divergence from the base.
fn measure(base: &Path, quant: &Path, text: &Path, seconds: f64) -> Result<(f64, f64)> {
    let watch = Watch { started: Instant::now(), seconds, cancel: AtomicBool::new(false) };
    let (base, quant) = (Model::open(base, &Default::default())?, Model::open(quant, &Default::default())?);
    let text = TextSettings::new(TextSource::File(text.into()));
    let chunking = Chunking { limit: Some(2), ..Chunking::default() };

    let result = Scoring::prepare(&quant, &text, chunking, &RunSettings::default(), &watch)?.run(|chunk| {
        println!("perplexity after chunk {}: {:.4}", chunk.index + 1, chunk.running.perplexity());
        Ok(())
    })?;

    let settings = RunSettings::fine();
    let comparison = Comparison::prepare(&base, &[&quant], &text, chunking, &settings, &watch)?.run()?;
    Ok((result.estimate().perplexity(), comparison.measure(&quant)?.statistics().kld.mean))
}

fn main() -> Result<()> {
    let arguments: Vec<_> = std::env::args().skip(1).collect();
    let [base, quant, text, rest @ ..] = &arguments[..] else { bail!("give BASE.gguf QUANT.gguf TEXT [SECONDS]") };
    let seconds = rest.first().map_or(Ok(f64::INFINITY), |seconds| seconds.parse())?;
    let (perplexity, kld) = measure(base.as_ref(), quant.as_ref(), text.as_ref(), seconds)?;
    println!("perplexity {perplexity:.4}, mean KL divergence {kld:.6}");
    Ok(())
}

#[test]
fn it_measures_and_can_be_cancelled() {
    let [base, quant, text] =
        ["models/tiny-lfm2moe-Q8_0.gguf", "models/tiny-lfm2moe-Q4_K_M.gguf", "models/sample.txt"].map(Path::new);
    let (perplexity, kld) = measure(base, quant, text, f64::INFINITY).unwrap();
    assert!(perplexity > 1.0 && kld > 0.0);
    assert_eq!(measure(quant, quant, text, f64::INFINITY).unwrap(), (perplexity, 0.0));
    assert!(measure(base, quant, text, 0.0).unwrap_err().is::<gperplexity::Cancelled>());
}
