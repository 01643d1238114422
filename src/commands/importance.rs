//! Collects an imatrix: the model's program hands each product's input to the host, which sums its squares.
//!
//! Only sums are kept, so the model and the text may be of any size. The head is never run.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::ops::Range;
use std::sync::{Mutex, MutexGuard};

use anyhow::{Context, Result};

use super::{Model, Runner};
use crate::engine::{Exchange, Observer};
use crate::imatrix::{Entry, Imatrix};
use crate::placement::Plan;
use crate::program::*;

/// What is done with the rows of an emitted value.
enum Use {
    /// They wait for a later step: routes for their product's input, or a latent to be fed back.
    Keep,
    Sum(Probe),
}

struct Probe {
    /// The tensors whose input this is.
    weights: Vec<String>,
    experts: usize,
    routing: Option<Routing>,
    /// The values of a row, or of one of its slots, that are summed.
    taken: RowRuns,
    /// Where their sums go among an expert's columns.
    placed: RowRuns,
    columns: usize,
}

/// A value that is fed with some columns of a kept one, once for each head.
struct Repeat {
    source: Value,
    columns: Range<usize>,
    head_size: usize,
}

#[derive(Default)]
struct Probes {
    /// One for each `Emit` step, in order.
    uses: Vec<Use>,
    repeats: HashMap<Value, Repeat>,
}

/// Runs `samples`, made by [`Chunking::whole_samples`](crate::metrics::perplexity::Chunking::whole_samples), through
/// the model. With `head`, the output matrix gets an entry too.
pub fn collect_imatrix(model: &Model, runner: &Runner, samples: Vec<Sample>, head: bool) -> Result<Imatrix> {
    let (chunks, chunk_size) = (samples.len() as u32, samples.first().map_or(0, |sample| sample.tokens.len()) as u32);
    let (program, Probes { uses, repeats }) = instrument(&model.description.program, head)?;
    let plan = runner.plan(model, program, samples)?;
    let emits = plan.program.steps.iter().enumerate().filter(|(_, step)| matches!(step.op, Op::Emit(_)));
    let uses = emits.map(|(step, _)| step).zip(uses).collect();
    let collector = Collector { plan: &plan, uses, repeats, kept: Mutex::default(), sums: Mutex::default() };
    runner.run(model, &plan, &collector)?;

    let (mut entries, mut all_sums) = (BTreeMap::new(), locked(&collector.sums));
    for probe in collector.uses.values().filter_map(|own| if let Use::Sum(probe) = own { Some(probe) } else { None }) {
        let Some(Sums { squares, counts }) = all_sums.remove(&probe.weights[0]) else { continue };
        let [sums, counts] = [squares, counts].map(|values| values.into_iter().map(|value| value as f32).collect());
        let entry = Entry { sums, counts };
        entries.extend(probe.weights.iter().map(|name| (name.clone(), entry.clone())));
    }
    Ok(Imatrix { entries, datasets: vec![], chunks, chunk_size })
}

/// The program up to its last product of interest, with an `Emit` for each distinct input.
fn instrument(model: &Program, head: bool) -> Result<(Program, Probes)> {
    let (mut program, mut probes) = (Program { steps: vec![], ..model.clone() }, Probes::default());
    // Tensors that have a probe, and the probe of each input.
    let (mut seen, mut by_input) = (HashSet::new(), HashMap::new());
    for step in &model.steps {
        let (input, routing) = match &step.op {
            Op::Product(op) if step.layer.is_some() => (op.input, op.routing),
            Op::Score(op) if head => (op.input, None),
            Op::Score(_) => break,
            Op::Attention(attention) => {
                probes.absorbed(model, &mut program, step, attention);
                program.steps.push(step.clone());
                continue;
            }
            _ => {
                program.steps.push(step.clone());
                continue;
            }
        };
        for matrix in step.op.matrices().into_iter().filter(|matrix| !is_by_head(matrix)) {
            let name = &matrix.tensor.name;
            if !seen.insert(name) {
                continue;
            }
            let at = *by_input.entry((input, routing.is_some())).or_insert_with(|| {
                if let Some(routing) = routing {
                    probes.emit(&mut program, step, routing.routes, Use::Keep);
                }
                let (columns, all) = (matrix.inputs(), RowRuns::of(0..matrix.inputs()));
                let probe =
                    Probe { weights: vec![], experts: matrix.experts, routing, taken: all, placed: all, columns };
                probes.emit(&mut program, step, input, Use::Sum(probe));
                probes.uses.len() - 1
            });
            if let Use::Sum(probe) = &mut probes.uses[at] {
                probe.weights.push(name.clone());
            }
        }
        if let Op::Score(_) = step.op {
            break;
        }
        program.steps.push(step.clone());
    }
    let last = program.steps.iter().rposition(|step| matches!(step.op, Op::Emit(_)));
    program.steps.truncate(last.context("the model has no products")? + 1);
    Ok((program, probes))
}

/// Latent attention's `attn_k_b` and `attn_v_b`: a matrix for each head, which other engines apply to other inputs.
fn is_by_head(matrix: &Matrix) -> bool {
    matrix.transposed || matrix.experts == 1 && matrix.tensor.dim(2) > 1
}

impl Probes {
    fn emit(&mut self, program: &mut Program, beside: &Step, value: Value, purpose: Use) {
        program.steps.push(Step { name: "imatrix.emit", op: Op::Emit(value), ..*beside });
        self.uses.push(purpose);
    }

    /// Other engines absorb latent attention's expansions: `attn_k_b` multiplies each head's query, and `attn_v_b` each
    /// head's weighted mean of the latents. Those means come from attending again, with slices of the latent as values.
    fn absorbed(&mut self, model: &Program, program: &mut Program, step: &Step, attention: &Attention) {
        let maker = |value: Value| {
            model.steps.iter().find_map(|step| match &step.op {
                Op::Product(op) if op.output == value && is_by_head(&op.matrix) => Some(op),
                _ => None,
            })
        };
        let (Some(keys), Some(values)) = (maker(attention.keys), maker(attention.values)) else { return };
        let heads = attention.heads;
        let by_head = |first, length, stride| RowRuns { first, length, stride, count: heads };
        let probe = |product: &Product, taken, placed| {
            let (weights, columns) =
                (vec![product.matrix.tensor.name.clone()], heads * product.matrix.tensor.columns());
            Use::Sum(Probe { weights, experts: 1, routing: None, taken, placed, columns })
        };
        let (plain, query_size) = (keys.matrix.tensor.columns(), model.shape(attention.queries).width / heads);
        let queries = probe(keys, by_head(0, plain, query_size), by_head(0, plain, plain));
        self.emit(program, step, attention.queries, queries);

        let (rank, head_size) = (values.matrix.inputs(), model.shape(attention.values).width / heads);
        self.emit(program, step, values.input, Use::Keep);
        let output = program.new_value(model.shape(attention.output));
        for first in (0..rank).step_by(head_size) {
            let (fed, length) = (program.new_value(model.shape(attention.values)), head_size.min(rank - first));
            self.repeats.insert(fed, Repeat { source: values.input, columns: first..first + length, head_size });
            let ops = [Op::Feed(fed), Op::Attention(Attention { values: fed, output, ..attention.clone() })];
            program.steps.extend(ops.map(|op| Step { op, ..*step }));
            self.emit(
                program,
                step,
                output,
                probe(values, by_head(0, length, head_size), by_head(first, length, rank)),
            );
        }
    }
}

struct Sums {
    squares: Vec<f64>,
    counts: Vec<f64>,
}

struct Collector<'a> {
    plan: &'a Plan,
    /// By step.
    uses: HashMap<usize, Use>,
    repeats: HashMap<Value, Repeat>,
    /// By sample: the value that it emitted last for [`Use::Keep`].
    kept: Mutex<HashMap<usize, Vec<f32>>>,
    /// By a probe's first weight.
    sums: Mutex<HashMap<String, Sums>>,
}

fn locked<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().expect("a panic ends the run")
}

impl Collector<'_> {
    /// Sums one sample in F32, for each expert that it reached, and adds that to the totals in F64.
    fn sum(&self, probe: &Probe, sample: usize, width: usize, values: &[f32]) {
        let routes = probe.routing.map(|routing| (routing.chosen, locked(&self.kept)[&sample].clone()));
        let mut inputs = BTreeMap::<usize, Vec<&[f32]>>::new();
        for (row, values) in values.chunks_exact(width).enumerate() {
            let Some((chosen, routes)) = &routes else {
                inputs.entry(0).or_default().push(values);
                continue;
            };
            // Either each of the row's experts has a slot of its own, or all take the whole row.
            for (&expert, slot) in
                routes[2 * chosen * row..][..*chosen].iter().zip(values.chunks(probe.columns).cycle())
            {
                inputs.entry(expert as usize).or_default().push(slot);
            }
        }
        for (expert, inputs) in inputs {
            let mut squares = vec![0.0f32; inputs[0].len()];
            inputs.iter().for_each(|input| squares.iter_mut().zip(*input).for_each(|(sum, x)| *sum += x * x));
            let mut all = locked(&self.sums);
            let sums = all.entry(probe.weights[0].clone()).or_insert_with(|| Sums {
                squares: vec![0.0; probe.experts * probe.columns],
                counts: vec![0.0; probe.experts],
            });
            let (own, RowRuns { length, count, .. }) = (&mut sums.squares[expert * probe.columns..], probe.taken);
            for first in (0..count).map(|run| run * length) {
                let pairs = own[probe.placed.row(first)..].iter_mut().zip(&squares[probe.taken.row(first)..][..length]);
                pairs.for_each(|(sum, &square)| *sum += f64::from(square));
            }
            if probe.placed.first == 0 {
                sums.counts[expert] += inputs.len() as f64;
            }
        }
    }
}

impl Observer for Collector<'_> {
    fn emit(&self, from: &Exchange, mut values: &[f32]) -> Result<()> {
        let width = self.plan.program.shape(from.value).width;
        for sample in from.samples.clone() {
            let own = values.split_off(..self.plan.samples[sample].tokens.len() * width).context("too few rows")?;
            match &self.uses[&from.step] {
                Use::Keep => drop(locked(&self.kept).insert(sample, own.to_vec())),
                Use::Sum(probe) => self.sum(probe, sample, width, own),
            }
        }
        Ok(())
    }

    fn feed(&self, to: &Exchange, values: &mut [f32]) -> Result<()> {
        let (Repeat { source, columns, head_size }, kept) = (&self.repeats[&to.value], locked(&self.kept));
        let [width, rank] = [to.value, *source].map(|value| self.plan.program.shape(value).width);
        let latents = to.samples.clone().flat_map(|sample| kept.get(&sample)).flat_map(|rows| rows.chunks_exact(rank));
        for (row, latent) in values.chunks_exact_mut(width).zip(latents) {
            row.chunks_mut(*head_size).for_each(|head| head[..columns.len()].copy_from_slice(&latent[columns.clone()]));
        }
        Ok(())
    }

    fn finished(&self, samples: Range<usize>, _bad: &[crate::engine::NonFinite]) -> Result<()> {
        locked(&self.kept).retain(|sample, _| !samples.contains(sample));
        Ok(())
    }
}
