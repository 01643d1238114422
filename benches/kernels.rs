//! What can be told of a model's speed without a GPU: what NVRTC makes of its kernels, and the launches and bytes of a
//! run, by count. `cargo bench --bench kernels -- 90 MODEL.gguf`
//!
//! The kernel cache must be empty for the times to mean anything.

use std::collections::HashSet;
use std::time::Instant;

use anyhow::{Context, Result};
use gperplexity::backend::Precision;
use gperplexity::backend::cuda::{self, Compiler, Need, Target};
use gperplexity::commands::Model;
use gperplexity::placement::row_operations;
use gperplexity::program::{Op, Program, RowSet, VOCABULARY_STEP};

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
    count(program, target)
}

/// For 561 chunks of 512 in one wave, with whole matrices and the best batches. Weights are left out of the bytes.
fn count(program: &Program, target: Target) -> Result<()> {
    let sizes = cuda::sizes(target.precision);
    let (mut launches, mut bytes, mut operations) = (0, 0, 0.0);
    for step in &program.steps {
        let (op, kernels) = (&step.op, target.kernels(program, &step.op)?.len());
        let Some(output) = op.writes().first().map(|&value| program.shape(value)) else { continue };
        let rows: usize = 561 * if output.rows == RowSet::All { 511 } else { 255 };
        let (batches, values) = (rows.div_ceil(sizes.best_rows(op)), op.reads().into_iter().chain(op.writes()));
        // What passes through scratch is written and read; sums that go straight to the output are read for the watch.
        let (own_launches, passing) = match op {
            Op::Score(op) => {
                let steps = op.matrix.outputs().div_ceil(VOCABULARY_STEP);
                let block = sizes.scratch_bytes(program, &step.op, rows, VOCABULARY_STEP) / (4 * VOCABULARY_STEP);
                (2 * steps * rows.div_ceil(block), 2 * 4 * op.matrix.outputs())
            }
            Op::Product(product) => {
                let scratch = sizes.scratch_bytes(program, op, 1 << 16, 1) >> 16;
                let in_place = product.routing.is_none() && (scratch == 0 || product.gate.is_some());
                let extra = if product.routing.is_some() { 1 } else { op.matrices().len() };
                (batches * (kernels + extra), 2 * scratch + usize::from(in_place) * sizes.row_bytes(output))
            }
            _ => (batches * kernels, 0),
        };
        launches += own_launches + op.matrices().len();
        bytes += rows * (values.map(|value| sizes.row_bytes(program.shape(value))).sum::<usize>() + passing);
        operations += rows as f64 * row_operations(step);
    }
    let (terabytes, tera_operations) = (bytes as f64 / 1e12, operations / 1e12);
    println!(
        "561 chunks: {launches} launches, {terabytes:.2} TB of activations, {tera_operations:.0} TFLOP of products"
    );
    Ok(())
}
