//! The mean KLD that each arithmetic alone adds to a model, against F32: `cargo bench --bench noise -- MODEL TEXT [CHUNKS]`.

use anyhow::Result;
use gperplexity::backend::Precision;
use gperplexity::commands::{Comparison, Model, RunSettings, Runner, TextSettings, TextSource};
use gperplexity::metrics::perplexity::Chunking;

fn main() -> Result<()> {
    let arguments: Vec<_> = std::env::args().skip(1).filter(|argument| argument != "--bench").collect();
    let [model, text, chunks @ ..] = &arguments[..] else {
        println!("give a model and a text");
        return Ok(());
    };
    let (model, text) =
        (Model::open(model.as_ref(), &Default::default())?, TextSettings::new(TextSource::File(text.into())));
    let chunking =
        Chunking { limit: Some(chunks.first().map_or(Ok(16), |count| count.parse())?), ..Default::default() };
    let [exact, tested @ ..] =
        [Precision::F32, Precision::Auto, Precision::Fine, Precision::F16, Precision::Bf16].map(|precision| {
            let mut settings = RunSettings::default();
            settings.hardware.precision = precision;
            settings
        });
    let mut comparison = Comparison::prepare(&model, &[], &text, chunking, &exact, &())?.run()?;
    // Otherwise both heads would be rounded alike, and that part of the error would cancel.
    comparison.base.head.matrix.exact = true;
    for settings in &tested {
        comparison.runner = Runner::new(settings, &())?;
        let plan = comparison.plan(&model)?;
        let kld = comparison.measure_as_planned(&model, &plan)?.statistics().kld.mean;
        println!("{:?} ({}): {kld:.2e}", settings.hardware.precision, comparison.runner.arithmetic(&plan));
    }
    Ok(())
}
