//! What can be told of a model's speed without a GPU: what NVRTC makes of its kernels, and the launches and bytes of a
//! run, by count. `cargo bench --bench kernels -- 90 MODEL.gguf`
//!
//! The kernel cache must be empty for the times to mean anything.

use std::collections::{BTreeMap, HashSet};
use std::time::Instant;

use anyhow::{Context, Result};
use gperplexity::backend::Precision;
use gperplexity::backend::cuda::{self, Compiler, Need, Target};
use gperplexity::commands::Model;
use gperplexity::placement::row_operations;
use gperplexity::program::{Format, Op, Product, Program, RowSet, Tally, VOCABULARY_STEP};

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

#[derive(Default)]
struct Count {
    launches: usize,
    bytes: usize,
    operations: f64,
}

/// For 561 chunks of 512 in one wave, with whole matrices and the best batches. Only decoding counts the bytes of weights.
fn count(program: &Program, target: Target) -> Result<()> {
    let (sizes, mut counts) = (cuda::sizes(target.precision), BTreeMap::<&str, Count>::new());
    let mut add = |kind, launches, bytes, operations| {
        let count = counts.entry(kind).or_default();
        (count.launches, count.bytes) = (count.launches + launches, count.bytes + bytes);
        count.operations += operations;
    };
    for step in &program.steps {
        let (op, kernels) = (&step.op, target.kernels(program, &step.op)?);
        let Some(output) = op.writes().first().map(|&value| program.shape(value)) else { continue };
        let has = |name| kernels.iter().any(|kernel| kernel.name == name);
        let rows: usize = 561 * if output.rows == RowSet::All { 511 } else { 255 };
        let (batches, width) = ((561 * 511usize).div_ceil(sizes.best_rows(op)), |value| program.shape(value).width);
        let values: usize =
            op.reads().into_iter().chain(op.writes()).map(|own| sizes.row_bytes(program.shape(own))).sum();
        let (mut launches, mut operations) = (batches * kernels.len(), row_operations(step));
        // What passes through scratch is written and read.
        let (kind, passing) = match op {
            Op::Score(head) if has("tally") => {
                launches = 2 * head.matrix.outputs().div_ceil(VOCABULARY_STEP) * rows.div_ceil(4096);
                ("head", 2 * 4 * head.matrix.outputs())
            }
            Op::Score(head) => ("head", 2 * size_of::<Tally>() * head.matrix.outputs().div_ceil(256)),
            Op::Product(Product { routing: Some(routing), matrix, accumulate, .. }) => {
                launches += batches;
                let slot = usize::from(*accumulate) * matrix.outputs() + usize::from(has("arrange")) * matrix.inputs();
                ("experts", 2 * routing.chosen * slot * sizes.element(Format::Narrow).bytes())
            }
            Op::Product(product) => {
                if has("finish") {
                    // Sums that go straight to the output are read for the watch.
                    let scratch = sizes.scratch_bytes(program, op, 1 << 16, 1) >> 16;
                    let in_place = usize::from(scratch == 0 || product.gate.is_some()) * sizes.row_bytes(output);
                    add("finishing products", batches * op.matrices().len(), rows * (2 * scratch + in_place), 0.0);
                }
                (if product.matrix.exact { "products in F32" } else { "dense products" }, 0)
            }
            Op::Attention(attention) => {
                // A query meets 256 keys on average.
                operations = (2 * 256 * (width(attention.queries) + width(attention.output))) as f64;
                ("attention", 0)
            }
            Op::DeltaNet(_) => ("delta rule", 0),
            _ => ("norms and other passes", 0),
        };
        add(kind, launches, rows * (values + passing), rows as f64 * operations);
        for matrix in op.matrices() {
            let part = op.part(matrix, &(0..op.slabs().map_or(1, |(count, _)| count)));
            add("decoding", 1, part.stored_bytes().len() + sizes.decoded_bytes(&part), 0.0);
        }
    }
    println!("561 chunks              launches      TB   TFLOP");
    for (kind, Count { launches, bytes, operations }) in counts {
        println!("{kind:23} {launches:8} {:7.3} {:7.1}", bytes as f64 / 1e12, operations / 1e12);
    }
    Ok(())
}
