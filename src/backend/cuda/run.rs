//! Launches the kernels of one call, with `products`. Nothing here waits for the GPU.
//!
//! Each list of arguments follows the kernel's parameters in `cuda/`. Before any launch, every buffer is checked to be as
//! large as the program and the batch say, which is all that a kernel touches.

use std::sync::Arc;

use anyhow::{Context, Result};

use super::driver::{Region, Stream};
use super::launch::{Argument, Function as Loaded};
use super::layout::{Layout, padded};
use super::tables::{SPAN_ROWS, Tables};
use super::{Cuda, region};
use crate::backend::{ALIGNMENT, Buffer, Call, F16_MAX, Place, Precision, Sizes};
use crate::program::*;

/// `Watch` in `common.cuh`.
#[derive(Clone, Copy)]
pub struct Watch {
    pub peaks: u64,
    pub bad_rows: u64,
    pub token_rows: u64,
    pub first_row: u32,
    pub step: u32,
    pub sum_limit: f32,
}

impl Argument for Watch {
    fn push(&self, words: &mut Vec<u64>) -> Result<()> {
        let place = u64::from(self.first_row) | u64::from(self.step) << 32;
        words.extend([self.peaks, self.bad_rows, self.token_rows, place, self.sum_limit.to_bits().into()]);
        Ok(())
    }
}

/// The address of a buffer that has at least `bytes`.
fn address(buffer: &Buffer, bytes: usize) -> Result<u64> {
    Ok(region(buffer)?.part(0, bytes)?.address)
}

pub fn decode(layout: Layout, function: &Loaded, part: &Part, stored: &Buffer, to: &Buffer) -> Result<()> {
    let Part { matrix, experts, outputs } = part;
    let (stored, to) = (address(stored, part.stored_bytes().len())?, address(to, layout.decoded_bytes(part))?);
    let (runs, columns, expert_rows) = (matrix.runs, matrix.tensor.columns(), matrix.expert_rows() as u64);
    let rows = if matrix.transposed { 0..runs.total() } else { outputs.clone() };
    let expert_values = (padded(outputs.len()) * matrix.inputs()) as u64;
    let (factors, mut done) = (matrix.factors(), 0);
    // Experts with one factor, which is nearly always all of them, share a launch.
    for equal in factors[experts.clone()].chunk_by(|a, b| a == b) {
        let to = to + done * expert_values * layout.operand(matrix).bytes() as u64;
        let first = (experts.start as u64 + done) * expert_rows + runs.first as u64;
        let first = first.wrapping_sub(part.stored_rows().start as u64);
        // A thread's first turn costs half as much again as a later one, so it gets eight.
        let grid = [function.looping(rows.len() * columns.div_ceil(64), usize::MAX)[0], equal.len()];
        let place: [&dyn Argument; _] = [&to, &stored, &expert_values, &expert_rows, &first];
        let shape: [&dyn Argument; _] = [&runs.length, &runs.stride, &rows.start, &rows.len(), &columns, &equal[0]];
        // SAFETY: both buffers have the sizes of this part.
        unsafe { function.launch(grid, &[&place[..], &shape].concat()) }?;
        done += equal.len() as u64;
    }
    Ok(())
}

pub struct Runner<'a> {
    pub layout: Layout,
    pub queue: &'a Stream,
    pub gpu: &'a Cuda,
    /// What [`Target::kernels`](super::Target::kernels) lists for the call's operation.
    pub functions: &'a [Arc<Loaded>],
    pub call: &'a Call<'a>,
    /// Of a kernel whose blocks loop over their work.
    pub most_blocks: usize,
}

impl Runner<'_> {
    pub fn run(&self) -> Result<()> {
        let (call, op) = (self.call, self.call.op());
        let output = *op.writes().first().context("the operation is not one for a device")?;
        let (rows, tables) = (call.rows(output), Tables::of(call.batch));
        if rows == 0 {
            return Ok(());
        }
        let base = address(call.tables, tables.size)?;
        let exact = op.matrices().iter().any(|matrix| matrix.exact);
        let watch = Watch {
            peaks: address(call.watch.peaks, 8 * Place::count(call.program))?,
            bad_rows: address(call.watch.bad_rows, 4 * call.batch.tokens.len())?,
            token_rows: if call.shape(output).rows == RowSet::Scored { base + tables.scored_rows as u64 } else { 0 },
            first_row: call.watch.first_row,
            step: call.step as u32,
            sum_limit: if self.layout.precision == Precision::F16 && !exact { F16_MAX } else { f32::MAX },
        };
        let (width, output) = (call.shape(output).width, self.value(output)?);
        Launcher { runner: self, rows, width, output, watch, base, tables }.launch(op)
    }

    pub fn value(&self, value: impl Into<Option<Value>>) -> Result<u64> {
        let Some(value) = value.into() else { return Ok(0) };
        address(self.call.buffer(value), self.call.rows(value) * self.layout.row_bytes(self.call.shape(value)))
    }

    pub fn constant(&self, id: impl Into<Option<ConstantId>>) -> Result<u64> {
        let Some(id) = id.into() else { return Ok(0) };
        address(self.call.constant(id), 4 * self.call.program.constants[id.0].count(self.call.batch.longest()))
    }

    /// The decoded part of the operation's `index`th matrix; null if there is none.
    pub fn weights(&self, index: usize) -> Result<u64> {
        let op = self.call.op();
        let Some(part) = op.matrices().get(index).map(|matrix| op.part(matrix, &self.call.slab)) else { return Ok(0) };
        address(&self.call.weights[index], self.layout.decoded_bytes(&part))
    }

    pub fn scratch<const N: usize>(&self, rows: usize) -> Result<[Region; N]> {
        let sizes = self.layout.scratch(self.call.program, self.call.op(), rows, self.call.slab.len());
        let (mut parts, mut start) = ([region(self.call.scratch)?; N], 0);
        for (part, size) in parts.iter_mut().zip(sizes) {
            *part = part.part(start, size).context("the scratch buffer is too small")?;
            start += size.next_multiple_of(ALIGNMENT);
        }
        Ok(parts)
    }
}

pub struct Launcher<'a> {
    pub runner: &'a Runner<'a>,
    /// The rows, width and address of the main output.
    pub rows: usize,
    pub width: usize,
    pub output: u64,
    pub watch: Watch,
    base: u64,
    pub tables: Tables,
}

impl Launcher<'_> {
    pub fn table(&self, offset: usize) -> u64 {
        self.base + offset as u64
    }

    /// Launches the operation's last kernel, whose first parameter is the output and whose last is the watch.
    pub fn finish(&self, grid: [usize; 2], arguments: &[&dyn Argument]) -> Result<()> {
        let arguments = [&[&self.output as &dyn Argument], arguments, &[&self.watch]].concat();
        // SAFETY: see the module's header.
        unsafe { self.last().launch(grid, &arguments) }
    }

    pub fn last(&self) -> &Loaded {
        self.runner.functions.last().expect("every operation has a kernel")
    }

    fn setting(&self, name: &str) -> usize {
        self.last().kernel.get(name)
    }

    pub fn looping(&self, function: &Loaded, threads: usize) -> [usize; 2] {
        function.looping(threads, self.runner.most_blocks)
    }

    /// The grid for a kernel that walks over this many rows of the output's width.
    pub fn walk(&self, rows: usize) -> [usize; 2] {
        self.looping(self.last(), rows * self.width / self.setting("VEC"))
    }

    fn launch(&self, op: &Op) -> Result<()> {
        let Self { runner: r, rows, width, tables, .. } = self;
        match op {
            Op::Embed(op) => {
                let distinct = r.call.batch.distinct_tokens().0.len();
                let looked_up = address(&r.call.weights[0], 4 * distinct * width)?;
                self.finish(self.walk(*rows), &[&looked_up, &self.table(tables.distinct), rows, width, &op.scale])
            }
            Op::Select { input, .. } => {
                self.finish(self.walk(*rows), &[&r.value(*input)?, &self.table(tables.scored_rows), rows, width, &1f32])
            }
            Op::Norm(op) => {
                let (Rms { size, epsilon, weight }, runs) = (op.rms, rows * width / op.rms.size);
                let (copy, input, gate) = (r.value(op.wide_copy)?, r.value(op.input)?, r.value(op.gate)?);
                let grid = self.looping(self.last(), runs * self.setting("GROUP"));
                self.finish(
                    grid,
                    &[&copy, &input, &r.constant(weight)?, &gate, &runs, &(width / size), &epsilon, &op.scale],
                )
            }
            Op::Product(op @ Product { routing: Some(routing), .. }) => self.experts(op, routing),
            Op::Product(op) => self.dense(op),
            Op::Pointwise(op) => {
                let (second, factor) = match op.function {
                    Function::Scale(constant) => (r.constant(constant)?, 1.0),
                    Function::Sum(factor) => (r.value(op.second)?, factor),
                    Function::Gated(_) | Function::SigmoidGate => (r.value(op.second)?, 1.0),
                };
                self.finish(self.walk(*rows), &[&r.value(op.first)?, &second, rows, width, &factor])
            }
            Op::Rope(op) => {
                let (weight, epsilon) = op.norm.map_or((None, 0.0), |rms| (rms.weight, rms.epsilon));
                let (weight, table, heat) = (r.constant(weight)?, r.constant(op.table)?, r.constant(op.temperature)?);
                let (heads, positions) = (width / op.head_size, self.table(tables.positions));
                let grid = self.looping(self.last(), rows * heads * self.setting("GROUP"));
                self.finish(grid, &[&weight, &table, &heat, &positions, &(rows * heads), &heads, &epsilon])
            }
            Op::Round(op) => {
                let runs = rows * width.div_ceil(op.rotation.max(32));
                self.finish(self.looping(self.last(), 32 * runs), &[&runs, width])
            }
            Op::Attention(op) => {
                let parts = SPAN_ROWS / (self.last().kernel.threads / 2);
                let slices = self.setting("VALUE_SIZE").div_ceil(self.setting("SLICE"));
                let grid = [tables.span_count * parts * (op.heads / op.kv_heads), op.kv_heads * slices];
                let (queries, keys, shared) = (r.value(op.queries)?, r.value(op.keys)?, r.value(op.shared_keys)?);
                let (values, spans) = (r.value(op.values)?, self.table(tables.spans));
                let window = op.window.unwrap_or(usize::MAX).min(1 << 30);
                self.finish(
                    grid,
                    &[&queries, &keys, &shared, &values, &spans, &op.heads, &op.kv_heads, &window, &op.scale],
                )
            }
            Op::Conv(op) => {
                let (input, before, after) = (r.value(op.input)?, r.value(op.before)?, r.value(op.after)?);
                let (taps, spans, count) = (r.constant(op.taps)?, self.table(tables.spans), tables.span_count);
                self.finish(self.walk(2 * count), &[&input, &before, &after, &taps, &spans, &count, width])
            }
            Op::DeltaNet(op) => {
                let (slices, heads) = (op.head_size.div_ceil(self.last().kernel.threads / 2), op.value_heads);
                let grid = [r.call.batch.sequences.len() * heads * slices, 1];
                let (mixed, beta, alpha) = (r.value(op.mixed)?, r.value(op.beta)?, r.value(op.alpha)?);
                let (rate, bias, sequences) =
                    (r.constant(op.rate)?, r.constant(op.bias)?, self.table(tables.sequences));
                self.finish(
                    grid,
                    &[&mixed, &beta, &alpha, &rate, &bias, &sequences, &op.key_heads, &heads, &op.epsilon],
                )
            }
            Op::Route(op) => {
                let (kept, threshold) = op.reduction.unwrap_or((op.chosen, 0.0));
                let (logits, bias, kept) = (r.value(op.logits)?, r.constant(op.selection_bias)?, kept.min(op.chosen));
                self.finish(self.looping(self.last(), 32 * rows), &[&logits, &bias, rows, &kept, &threshold, &op.scale])
            }
            Op::Score(op) => self.score(&[op], None),
            Op::Contrast(op) => self.score(&[&op.tested, &op.base], Some(op.output)),
            Op::Emit(_) | Op::Feed(_) => anyhow::bail!("the operation is not one for a device"),
        }
    }
}
