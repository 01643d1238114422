//! The mean KLD that each arithmetic alone adds to a model, against F32: `cargo bench --bench noise -- MODEL TEXT [CHUNKS]`.

mod job;

use anyhow::Result;
use gperplexity::backend::Precision;
use gperplexity::commands::{Comparison, Model, RunSettings, Runner};

fn main() -> Result<()> {
    let Some((path, text, chunking)) = job::from_arguments()? else { return Ok(()) };
    let model = Model::open(&path, &Default::default())?;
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
