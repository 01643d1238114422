//! Launches the operations that have weights: dense products, routed experts and heads.

use anyhow::{Result, ensure};

use super::blas;
use super::kernels::HOPPER_PRODUCT;
use super::launch::{Argument, Function, TensorMap};
use super::layout::{EXPERT_TILE_ROWS, LOGIT_ROWS, most_tiles, padded};
use super::run::{Launcher, Watch};
use crate::backend::{Element, Precision, Sizes};
use crate::program::{Matrix, Product, Routing, Score, VOCABULARY_STEP, Value};

/// The rows that a product takes.
struct Work {
    /// Rows that are in the order of the tiles, and their number.
    arranged: (u64, usize),
    most_tiles: usize,
    /// The tiles and the lists of `schedule.cuh`; null for a dense product.
    schedule: [u64; 2],
}

impl Launcher<'_> {
    fn shape(&self, matrix: &Matrix, outputs: usize, sums: Element) -> blas::Shape {
        let (layout, inputs) = (self.runner.layout, matrix.inputs());
        let tf32 = layout.precision == Precision::Fine && !matrix.exact;
        blas::Shape { inputs, outputs: padded(outputs), operands: layout.operand(matrix), sums, tf32 }
    }

    fn hopper(&self, function: &Function, op: &Product, to: u64, work: Work) -> Result<()> {
        let (Self { runner: r, rows, watch, .. }, Work { arranged, most_tiles, schedule: [tiles, lists] }) =
            (self, work);
        let (inputs, outputs, gated) = (op.matrix.inputs(), op.matrix.outputs(), op.gate.is_some());
        let weight_rows = outputs * op.routing.map_or(1, |_| r.call.slab.len());
        let map = |(address, rows)| TensorMap::new(r.queue, address, rows, inputs);
        let maps = [map(arranged)?, map((r.weights(0)?, weight_rows))?, map((r.weights(gated.into())?, weight_rows))?];
        let jobs = most_tiles.next_multiple_of(2) * outputs.div_ceil(if gated { 128 } else { 256 });
        let arguments: [&dyn Argument; _] =
            [&to, &r.value(op.input)?, &maps[0], &maps[1], &maps[2], &tiles, &lists, rows, &inputs, &outputs, watch];
        // SAFETY: see the header of `run`.
        unsafe { function.launch(self.looping(function, jobs * function.kernel.threads), &arguments) }
    }

    pub fn dense(&self, op: &Product) -> Result<()> {
        let Self { runner: r, rows, width, .. } = self;
        ensure!(*width == op.matrix.outputs(), "the output is not as wide as the weights");
        if self.last().kernel.name == HOPPER_PRODUCT {
            let (arranged, most_tiles) = ((r.value(op.input)?, *rows), rows.div_ceil(EXPERT_TILE_ROWS));
            return self.hopper(self.last(), op, self.output, Work { arranged, most_tiles, schedule: [0; 2] });
        }
        let [mut sums, gate_sums] = r.scratch(*rows)?.map(|part| part.address);
        if r.layout.sums_in_place(r.call.program, op) {
            sums = self.output;
        }
        let multiply = |index, bias, to| {
            let shape = self.shape(&op.matrix, *width, r.layout.sums(r.call.program, op, bias));
            // SAFETY: see the header of `run`.
            unsafe { r.blas.multiply(shape, *rows, [to, r.value(op.input)?, r.weights(index)?]) }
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
        let Self { runner: r, rows, width, watch, .. } = self;
        let named = |name| r.functions.iter().find(|function| function.kernel.name == name);
        let [sort, schedule, ..] = r.functions else { unreachable!("experts are sorted and scheduled first") };
        let (first, experts, chosen, routes) =
            (r.call.slab.start, r.call.slab.len(), routing.chosen, r.value(routing.routes)?);
        let (scratch, most_tiles) = (r.scratch(*rows)?, most_tiles(*rows, chosen, experts));
        ensure!(rows * chosen < 1 << 30, "{rows} rows are too many for one launch; use a shorter context");
        let [counts, lists, tiles, unweighted, copies] = scratch.map(|part| part.address);
        let (input, inputs, outputs) = (r.value(op.input)?, op.matrix.inputs(), op.matrix.outputs());
        let (to, slots_a_row) = if op.accumulate { (unweighted, 1) } else { (self.output, chosen) };
        // SAFETY: see the header of `run`. A route names each expert once at most, so the lists have room.
        let launch = |function: &Function, threads, arguments: &[&dyn Argument]| unsafe {
            function.launch(self.looping(function, threads), arguments)
        };
        r.queue.clear(scratch[0])?;
        launch(sort, rows * chosen, &[&lists, &counts, &routes, rows, &chosen, &first, &experts])?;
        launch(schedule, 1, &[&tiles, &counts, &experts])?;
        // A kernel that gathers its rows does not look at this.
        let mut arranged = (input, *rows);
        if let Some(arrange) = named("arrange") {
            arranged = (copies, most_tiles * EXPERT_TILE_ROWS);
            launch(
                arrange,
                arranged.1 * inputs / 8,
                &[&copies, &input, &tiles, &lists, rows, &slots_a_row, &(inputs / 8)],
            )?;
        }
        if let Some(products) = named("experts") {
            let (weights, gate, expert_values) = (r.weights(0)?, r.weights(1)?, (padded(outputs) * inputs) as u64);
            let memory: [&dyn Argument; _] = [&to, &input, &weights, &gate, &tiles, &lists];
            let sizes: [&dyn Argument; _] = [rows, &chosen, &slots_a_row, &inputs, &outputs, &expert_values, watch];
            launch(
                products,
                most_tiles * outputs.div_ceil(128) * products.kernel.threads,
                &[&memory[..], &sizes].concat(),
            )?;
        } else {
            let products = named(HOPPER_PRODUCT).expect("one of the two kernels multiplies");
            self.hopper(products, op, to, Work { arranged, most_tiles, schedule: [tiles, lists] })?;
        }
        if op.accumulate {
            self.finish(self.walk(*rows), &[&unweighted, &routes, rows, width, &first, &experts])?;
        }
        Ok(())
    }

    /// Logits exist for one step of the vocabulary and a few thousand rows at a time, and are reduced at once. Two heads
    /// also have `gaps`.
    pub fn score(&self, heads: &[&Score], gaps: Option<Value>) -> Result<()> {
        let (r, slab) = (self.runner, &self.runner.call.slab);
        let logits: [u64; 2] = r.scratch(self.rows)?.map(|part| part.address);
        ensure!(self.watch.token_rows != 0, "the head's rows are not the scored ones");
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
                // SAFETY: see the header of `run`.
                unsafe {
                    r.blas.multiply(shape, rows, [logits[index], own(head.input)?, weights])?;
                    tally.launch(self.looping(tally, 32 * rows), &[&memory[..], &piece, &[&cap, &watch]].concat())?;
                }
                made.push((tallies, bias, cap));
            }
            if let (Some(gaps), [(_, bias, cap), (base_tallies, base_bias, base_cap)]) = (gaps, &made[..]) {
                let memory: [&dyn Argument; _] =
                    [&own(gaps)?, base_tallies, &logits[0], bias, cap, &logits[1], base_bias, base_cap];
                // SAFETY: see the header of `run`.
                unsafe { self.last().launch(self.looping(self.last(), 32 * rows), &[&memory[..], &piece].concat()) }?;
            }
        }
        Ok(())
    }
}
