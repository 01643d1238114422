//! What NVRTC makes of a model's kernels: `cargo bench --bench kernels -- 90 MODEL.gguf`. It needs no GPU.
//!
//! The kernel cache must be empty for the times to mean anything.

use std::collections::HashSet;
use std::time::Instant;

use anyhow::{Context, Result};
use gperplexity::backend::Precision;
use gperplexity::backend::cuda::{Compiler, Need, Target};
use gperplexity::commands::Model;

fn main() -> Result<()> {
    let arguments: Vec<_> = std::env::args().skip(1).filter(|argument| argument != "--bench").collect();
    let [architecture, path] = &arguments[..] else {
        println!("give an architecture, such as 90, and a model");
        return Ok(());
    };
    let target = Target { precision: Precision::Auto, architecture: architecture.parse()? };
    let (model, compiler) = (Model::open(path.as_ref(), &Default::default())?, Compiler::new(target.architecture, 13)?);
    let (program, mut seen, start) = (&model.description.program, HashSet::new(), Instant::now());
    println!("kernel          for                  threads registers spilled  shared KiB  warps an SM  seconds");
    for (need, kernels) in Need::all_of(program, target)? {
        let purpose = match need {
            Need::Step(_, step) => program.steps[step].name,
            Need::Decoder(matrix) => matrix.tensor.kind.name,
        };
        for kernel in kernels.iter().filter(|&kernel| seen.insert(kernel.clone())) {
            let (own, compiled) = (Instant::now(), compiler.compile(kernel)?);
            let figure = |unit| compiled.figure(unit).with_context(|| compiled.log.clone());
            let (registers, spilled) = (figure("registers")?, figure("bytes spill stores")?);
            let (name, threads, shared) = (kernel.name, kernel.threads, kernel.shared_bytes.div_ceil(1024));
            // A multiprocessor has 64 Ki registers, and 1 KiB more shared memory than a block, which each block takes.
            let most_threads = if target.shared_bytes() > 99 << 10 { 2048 } else { 1536 };
            let by_memory = (target.shared_bytes() / 1024 + 1) / (shared + 1);
            let blocks = (most_threads.min(65536 / registers.next_multiple_of(8)) / threads).min(by_memory).min(16);
            let (warps, seconds) = (blocks * threads / 32, own.elapsed().as_secs_f64());
            println!(
                "{name:15} {purpose:20} {threads:7} {registers:9} {spilled:7} {shared:11} {warps:12} {seconds:8.2}"
            );
        }
    }
    println!("{} kernels in {:.1} s on one thread", seen.len(), start.elapsed().as_secs_f64());
    Ok(())
}
