//! Launches the operations that have weights: dense products, routed experts and heads.

use anyhow::{Result, ensure};

use super::blas;
use super::kernels::{HOPPER_PRODUCT, PRODUCT};
use super::launch::{Argument, Function, TensorMap};
use super::layout::{LOGIT_ROWS, TILE_OUTPUTS, TILE_ROWS, most_tiles, padded};
use super::run::{Launcher, Watch};
use crate::backend::{Element, Precision, Sizes};
use crate::program::{Matrix, Product, Routing, Score, VOCABULARY_STEP, Value};

/// What one of our two kernels for products works on.
#[derive(Default)]
struct Work {
    input: u64,
    /// For Hopper, unless it gathers: the input's rows in the order of the tiles, and their number.
    arranged: (u64, usize),
    most_tiles: usize,
    /// The tiles and the lists of `schedule.cuh`; null for a dense product.
    schedule: [u64; 2],
    /// For a head.
    targets: u64,
}

impl Launcher<'_> {
    /// # Safety
    /// As for [`Function::launch`]. The header of `run` says why that holds for all that is launched here.
    unsafe fn loop_over(&self, function: &Function, threads: usize, arguments: &[&dyn Argument]) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { function.launch(self.looping(function, threads), arguments) }
    }

    fn dense_work(&self, input: Value) -> Result<Work> {
        let (input, most_tiles) = (self.runner.value(input)?, self.rows.div_ceil(TILE_ROWS));
        Ok(Work { input, arranged: (input, self.rows), most_tiles, ..Work::default() })
    }

    /// The operation's kernel for products, if it has one of ours.
    fn own_product(&self) -> Option<&Function> {
        let mut functions = self.runner.functions.iter().map(|function| &**function);
        functions.find(|function| [PRODUCT, HOPPER_PRODUCT].contains(&function.kernel.name))
    }

    /// Multiplies by the call's part of the operation's matrices.
    fn multiply(&self, function: &Function, to: u64, work: Work) -> Result<()> {
        let (Self { runner: r, rows, watch, .. }, op) = (self, self.runner.call.op());
        let Work { input, arranged, most_tiles, schedule: [tiles, lists], targets } = work;
        let (part, gated) = (op.part(op.matrices()[0], &r.call.slab), op.matrices().len() > 1);
        let (inputs, outputs, weights) =
            (part.matrix.inputs(), part.outputs.len(), [r.weights(0)?, r.weights(gated.into())?]);
        let jobs =
            most_tiles.next_multiple_of(function.kernel.cluster) * outputs.div_ceil(TILE_OUTPUTS >> gated as u32);
        let launch = |matrices: &[&dyn Argument], rest: &[&dyn Argument]| {
            let arguments =
                [&[&to as _, &input as _], matrices, &[&tiles, &lists, rows, &inputs, &outputs], rest].concat();
            // SAFETY: see `loop_over`.
            unsafe { self.loop_over(function, jobs * function.kernel.threads, &arguments) }
        };
        if function.kernel.name == PRODUCT {
            return launch(&[&weights[0], &weights[1]], &[&((padded(outputs) * inputs) as u64), watch]);
        }
        let map = |(address, rows)| TensorMap::new(r.queue, address, rows, inputs);
        let [first, second] = weights.map(|address| map((address, part.experts.len() * outputs)));
        launch(&[&map(arranged)?, &first?, &second?], &[&targets, &part.outputs.start, watch])
    }

    fn shape(&self, matrix: &Matrix, outputs: usize, sums: Element) -> blas::Shape {
        let (layout, inputs) = (self.runner.layout, matrix.inputs());
        let tf32 = layout.precision == Precision::Fine && !matrix.exact;
        blas::Shape { inputs, outputs: padded(outputs), operands: layout.operand(matrix), sums, tf32 }
    }

    pub fn dense(&self, op: &Product) -> Result<()> {
        let Self { runner: r, rows, width, .. } = self;
        ensure!(*width == op.matrix.outputs(), "the output is not as wide as the weights");
        if let Some(function) = self.own_product() {
            return self.multiply(function, self.output, self.dense_work(op.input)?);
        }
        let [mut sums, gate_sums] = r.scratch(*rows)?.map(|part| part.address);
        if r.layout.sums_in_place(r.call.program, op) {
            sums = self.output;
        }
        let multiply = |index, bias, to| {
            let shape = self.shape(&op.matrix, *width, r.layout.sums(r.call.program, op, bias));
            // SAFETY: see `loop_over`.
            unsafe { r.gpu.blas()?.multiply(shape, *rows, [to, r.value(op.input)?, r.weights(index)?]) }
        };
        multiply(0, op.bias, sums)?;
        let (gate_sums, gate_bias) = match &op.gate {
            Some(gate) => multiply(1, gate.bias, gate_sums).map(|()| (gate_sums, gate.bias))?,
            None => (0, None),
        };
        let (bias, gate_bias) = (r.constant(op.bias)?, r.constant(gate_bias)?);
        self.finish(self.walk(*rows), &[&sums, &bias, &gate_sums, &gate_bias, rows, width, &padded(*width)])
    }

    pub fn experts(&self, op: &Product, routing: &Routing) -> Result<()> {
        let Self { runner: r, rows, width, .. } = self;
        let [sort, schedule, next, ..] = r.functions else { unreachable!("experts are sorted and scheduled first") };
        let (first, experts, chosen, routes) =
            (r.call.slab.start, r.call.slab.len(), routing.chosen, r.value(routing.routes)?);
        ensure!(rows * chosen < 1 << 30, "{rows} rows are too many for one launch; use a shorter context");
        let (scratch, most_tiles) = (r.scratch(*rows)?, most_tiles(*rows, chosen, experts));
        let [counts, lists, tiles, unweighted, copies] = scratch.map(|part| part.address);
        let (to, slots_a_row) = if op.accumulate { (unweighted, 1) } else { (self.output, chosen) };
        let mut work = Work { most_tiles, schedule: [tiles, lists], ..self.dense_work(op.input)? };
        r.queue.clear(scratch[0])?;
        // SAFETY: see `loop_over`. A route names each expert once at most, so the lists have room.
        unsafe {
            self.loop_over(sort, rows * chosen, &[&lists, &counts, &routes, rows, &chosen, &first, &experts])?;
            self.loop_over(schedule, 1, &[&tiles, &counts, &experts])?;
            if next.kernel.name == "arrange" {
                work.arranged = (copies, most_tiles * TILE_ROWS);
                let chunks = op.matrix.inputs() / 8;
                let arguments: [&dyn Argument; _] = [&copies, &work.input, &tiles, &lists, rows, &slots_a_row, &chunks];
                self.loop_over(next, work.arranged.1 * chunks, &arguments)?;
            }
        }
        self.multiply(self.own_product().expect("only our kernels multiply experts"), to, work)?;
        if op.accumulate {
            self.finish(self.walk(*rows), &[&unweighted, &routes, rows, width, &first, &experts])?;
        }
        Ok(())
    }

    /// Our kernel stores no logits. From cuBLASLt they come for one step of the vocabulary and a few thousand rows at a
    /// time, and are reduced at once. Two heads also have `gaps`.
    pub fn score(&self, heads: &[&Score], gaps: Option<Value>) -> Result<()> {
        let (r, slab) = (self.runner, &self.runner.call.slab);
        let logits: [u64; 2] = r.scratch(self.rows)?.map(|part| part.address);
        ensure!(self.watch.token_rows != 0, "the head's rows are not the scored ones");
        if let Some(function) = self.own_product() {
            let (targets, count) = (self.table(self.tables.targets), slab.len().div_ceil(TILE_OUTPUTS));
            self.multiply(function, logits[0], Work { targets, ..self.dense_work(heads[0].input)? })?;
            // SAFETY: see `loop_over`.
            return unsafe {
                self.loop_over(self.last(), self.rows, &[&self.output, &logits[0], &self.rows, &count, &slab.start])
            };
        }
        let blocks = (0..self.rows).step_by(LOGIT_ROWS);
        let pieces = blocks.flat_map(|row| slab.clone().step_by(VOCABULARY_STEP).map(move |token| (row, token)));
        for (first_row, first) in pieces {
            let (rows, tokens) = (LOGIT_ROWS.min(self.rows - first_row), VOCABULARY_STEP.min(slab.end - first));
            let own =
                |value| anyhow::Ok(r.value(value)? + (first_row * r.layout.row_bytes(r.call.shape(value))) as u64);
            let targets = self.table(self.tables.targets + 4 * first_row);
            let watch = Watch { token_rows: self.watch.token_rows + 4 * first_row as u64, ..self.watch };
            let (pitch, mut made) = (padded(tokens), Vec::new());
            let piece: [&dyn Argument; _] = [&rows, &first, &tokens, &pitch];
            for (index, (head, tally)) in heads.iter().zip(r.functions).enumerate() {
                let row_bytes = head.matrix.inputs() * r.layout.operand(&head.matrix).bytes();
                let weights = r.weights(index)? + ((first - slab.start) * row_bytes) as u64;
                let (tallies, bias, cap) = (own(head.output)?, r.constant(head.bias)?, head.cap.unwrap_or(0.0));
                let memory: [&dyn Argument; _] = [&tallies, &logits[index], &bias, &targets];
                let shape = self.shape(&head.matrix, tokens, Element::F32);
                // SAFETY: see `loop_over`.
                unsafe {
                    r.gpu.blas()?.multiply(shape, rows, [logits[index], own(head.input)?, weights])?;
                    self.loop_over(tally, 32 * rows, &[&memory[..], &piece, &[&cap, &watch]].concat())?;
                }
                made.push((tallies, bias, cap));
            }
            if let (Some(gaps), [(_, bias, cap), (base_tallies, base_bias, base_cap)]) = (gaps, &made[..]) {
                let memory: [&dyn Argument; _] =
                    [&own(gaps)?, base_tallies, &logits[0], bias, cap, &logits[1], base_bias, base_cap];
                // SAFETY: see `loop_over`.
                unsafe { self.loop_over(self.last(), 32 * rows, &[&memory[..], &piece].concat()) }?;
            }
        }
        Ok(())
    }
}
