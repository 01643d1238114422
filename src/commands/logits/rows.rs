//! Brings whole rows of logits to the host, a bounded number at a time, from a base's states and head.

use std::ops::Range;
use std::sync::Mutex;

use anyhow::{Result, bail};
use rayon::prelude::*;

use crate::backend::cpu::vector;
use crate::commands::{Base, Cancelled, Head, Monitor, Scoring};
use crate::engine::{self, End, Exchange, NonFinite, Observer, Progress};
use crate::placement::{self, CPU, Plan};
use crate::program::{Batch, Format, Matrix, Op, Product, Program, RowRuns, RowSet, Sequence, Shape, Step};

/// What the logits of a wave may take. Each wave decodes the head again, so a smaller one is slower.
const WAVE_BYTES: usize = 256 << 20;
const SLAB: usize = 4096;
/// The most rows in a sample, of which a wave has a whole number.
const SAMPLE_ROWS: usize = 32;

/// Calls `each` with the index of a first scored row and the logits of some rows from it on, for all rows in order.
/// `each` runs in a pool of the run's threads. `base` is what `scoring` left.
pub fn for_each(scoring: &Scoring, base: &Base, each: impl FnMut(usize, &[f32]) -> Result<()> + Send) -> Result<()> {
    let (Scoring { model, runner, .. }, vocabulary) = (scoring, base.head.matrix.outputs());
    let (total, wave_rows) = (base.passage.chunks() * base.passage.scored(), WAVE_BYTES.div_ceil(4 * vocabulary));
    let sample = |rows| Batch {
        tokens: vec![0; rows],
        sequences: vec![Sequence { prefix: 0..0, rows: 0..rows }],
        scored: vec![],
    };
    let size = SAMPLE_ROWS.min(wave_rows);
    let samples = (0..total).step_by(size).map(|first| sample(size.min(total - first))).collect();

    // One device finishes its waves in order, and the file is slower than it is.
    let (device, capacities) =
        (scoring.plan.device_of(0, scoring.plan.program.steps.len() - 1), runner.machine.capacities());
    let devices = Some(Vec::from_iter((device != CPU).then(|| capacities[device].name.clone())));
    let flags = placement::Settings { devices, wave_rows: Some(wave_rows), ..Default::default() };
    let plan = &placement::plan(&flags, capacities, &model.file, program(&base.head), samples)?;

    let wave = Wave { first: 0, logits: vec![0.0; plan.summary.wave_tokens * vocabulary], each };
    let gatherer = Gatherer {
        plan,
        head: &base.head,
        bias: base.head.bias.as_ref().map(|bias| bias.values(0)),
        states: base.states(),
        monitor: runner.monitor,
        pool: rayon::ThreadPoolBuilder::new().num_threads(runner.settings.hardware.threads).build()?,
        wave: Mutex::new(wave),
    };
    // The scoring has checked these weights and this very product, so the runner's checks would add nothing.
    let options = engine::Options { cancel: runner.monitor.cancel_flag(), ..Default::default() };
    match engine::run(&runner.machine, plan, &gatherer, &options)?.end {
        End::Finished => Ok(()),
        End::Cancelled => Err(Cancelled.into()),
        _ => bail!(
            "{} gave logits that are not finite from states that gave finite ones before",
            capacities[device].name
        ),
    }
}

/// A feed, then a product and its emission for each slab of the vocabulary.
fn program(Head { matrix, .. }: &Head) -> Program {
    let mut program = Program::default();
    let input = program.new_value(Shape { rows: RowSet::All, width: matrix.inputs(), format: Format::Narrow });
    program.steps.push(Step { name: "head.feed", layer: None, block: 0, op: Op::Feed(input) });
    for (block, first) in (1..).zip((0..matrix.outputs()).step_by(SLAB)) {
        let matrix = Matrix { runs: RowRuns::of(first..matrix.outputs().min(first + SLAB)), ..matrix.clone() };
        let output = program.new_value(Shape { rows: RowSet::All, width: matrix.outputs(), format: Format::Wide });
        let product = Product { input, matrix, bias: None, gate: None, routing: None, output, accumulate: false };
        let ops = [Op::Product(product), Op::Emit(output)];
        program.steps.extend(ops.map(|op| Step { name: "head.logits", layer: None, block, op }));
    }
    program
}

struct Gatherer<'a, F> {
    plan: &'a Plan,
    head: &'a Head,
    bias: Option<Vec<f32>>,
    states: Vec<&'a [f32]>,
    monitor: &'a dyn Monitor,
    pool: rayon::ThreadPool,
    wave: Mutex<Wave<F>>,
}

struct Wave<F> {
    /// Its first row.
    first: usize,
    logits: Vec<f32>,
    each: F,
}

impl<F: FnMut(usize, &[f32]) -> Result<()> + Send> Observer for Gatherer<'_, F> {
    fn feed(&self, to: &Exchange, values: &mut [f32]) -> Result<()> {
        let (width, first) = (self.head.matrix.inputs(), self.plan.samples.rows(0..to.samples.start));
        let scored = self.states[0].len() / width;
        for (row, out) in (first..).zip(values.chunks_exact_mut(width)) {
            out.copy_from_slice(&self.states[row / scored][row % scored * width..][..width]);
        }
        Ok(())
    }

    fn emit(&self, from: &Exchange, values: &[f32]) -> Result<()> {
        let (program, wave) = (&self.plan.program, &mut *self.wave.lock().expect("a panic ends the run"));
        let (first, width) = ((program.steps[from.step].block - 1) * SLAB, program.shape(from.value).width);
        let (vocabulary, row) =
            (self.head.matrix.outputs(), self.plan.samples.rows(0..from.samples.start) - wave.first);
        let rows = wave.logits[row * vocabulary..].par_chunks_mut(vocabulary).zip(values.par_chunks(width));
        let finish = |(row, sums): (&mut [f32], &[f32])| {
            let logits = &mut row[first..][..width];
            logits.copy_from_slice(sums);
            self.bias.iter().for_each(|bias| vector::add_scaled(logits, &bias[first..][..width], 1.0));
            self.head.cap.iter().for_each(|&cap| vector::soft_cap(logits, cap));
        };
        self.pool.install(|| rows.for_each(finish));
        Ok(())
    }

    fn finished(&self, samples: Range<usize>, _: &[NonFinite]) -> Result<()> {
        let Wave { first, logits, each } = &mut *self.wave.lock().expect("a panic ends the run");
        let rows = self.plan.samples.rows(samples);
        self.pool.install(|| each(*first, &logits[..rows * self.head.matrix.outputs()]))?;
        *first += rows;
        Ok(())
    }

    fn progress(&self, progress: Progress) {
        self.monitor.progress(progress.fraction, "logits");
    }
}
