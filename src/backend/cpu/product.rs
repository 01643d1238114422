//! Products, dense and routed, and the head: what happens to each row of sums.

use std::ops::Range;

use anyhow::Result;

use super::context::Context;
use super::memory::{self, Scattered};
use super::tiling::{Order, Run, Slot, Tiling};
use super::vector;
use super::weights::Weights;
use crate::backend::Site;
use crate::program::{Product, Score, Tally};

fn slots_of(rows: Range<usize>) -> Vec<Slot> {
    rows.map(|row| Slot { row, choice: 0 }).collect()
}

pub fn product(context: &Context, op: &Product) -> Result<()> {
    let (call, input, weights) = (context.call, context.read(op.input)?, context.weights()?);
    let routes = context.read_optional(op.routing.map(|routing| routing.routes))?;
    let (rows, depth, outputs) = (call.rows(op.output), op.matrix.inputs(), op.matrix.outputs());
    let (mut first_expert, mut by_expert) = (0, vec![slots_of(0..if routes.is_none() { rows } else { 0 })]);
    if let Some(routes) = &routes {
        (first_expert, by_expert) = (call.slab.start, vec![Vec::new(); call.slab.len()]);
        for row in 0..rows {
            for (choice, &expert) in routes.row(row)[..routes.width / 2].iter().enumerate() {
                if let Some(slots) = by_expert.get_mut((expert as usize).wrapping_sub(first_expert)) {
                    slots.push(Slot { row, choice });
                }
            }
        }
    }
    let combines = routes.as_ref().filter(|_| op.accumulate);
    let gate_bias = op.gate.as_ref().and_then(|gate| gate.bias);
    let biases = [context.optional_constant(op.bias)?, context.optional_constant(gate_bias)?];
    let (mut output, width) = (context.write(op.output)?, call.shape(op.output).width);
    let output = Scattered::new(&mut output);

    let finish = |slot: Slot, columns: Range<usize>, mut sums: [&mut [f32]; 2]| {
        for (sums, bias) in sums.iter_mut().zip(&biases).take(weights.len()) {
            context.watch(Site::Sums, slot.row, sums);
            if let Some(bias) = bias {
                vector::add_scaled(sums, &bias[columns.clone()], 1.0);
            }
            if op.gate.is_some() {
                vector::round(sums, context.arithmetic.narrow);
            }
        }
        let [sums, gate_sums] = sums;
        if let Some(gate) = &op.gate {
            vector::gate(sums, gate_sums, gate.activation);
        }
        let start = slot.row * width + if op.accumulate { 0 } else { slot.choice * outputs };
        // SAFETY: each column of each slot comes once. Slots share an output row only when they are combined, and then
        // one thread has the column.
        let out = unsafe { output.piece(start + columns.start, columns.len()) };
        if op.accumulate {
            let weight = combines.map_or(1.0, |routes| routes.row(slot.row)[routes.width / 2 + slot.choice]);
            vector::add_scaled(out, sums, weight);
        } else {
            out.copy_from_slice(sums);
        }
        context.settle(op.output, slot.row, out);
    };
    let input = |slot: Slot| &input.row(slot.row)[if op.accumulate { slot.choice * depth } else { 0 }..][..depth];
    let order = if combines.is_some() { Order::Runs } else { Order::Any };
    let runs = by_expert.iter().zip(first_expert..).map(|(slots, expert)| Run { expert, slots });
    Tiling { weights: &weights, order, input, finish }.run(runs, &mut memory::write(call.scratch)?);
    Ok(())
}

pub fn score(context: &Context, op: &Score) -> Result<()> {
    let (rows, mut scratch) = (0..context.call.rows(op.input), memory::write(context.call.scratch)?);
    score_rows(context, op, &context.weights()?, rows, &mut scratch, |_, _, _| {})
}

/// Scores some rows. `see` gets each row's logits, in the order of the slab's columns and on one thread.
pub fn score_rows(
    context: &Context,
    op: &Score,
    weights: &[Weights],
    rows: Range<usize>,
    scratch: &mut [f32],
    see: impl Fn(usize, Range<usize>, &[f32]) + Sync,
) -> Result<()> {
    let (call, input) = (context.call, context.read(op.input)?);
    let (bias, mut output) = (context.optional_constant(op.bias)?, context.write(op.output)?);
    if call.slab.start == 0 {
        let empty = Tally { max: f32::MIN, sum: 0.0, target: 0.0, top: 0.0 };
        bytemuck::cast_slice_mut(&mut output)[rows.clone()].fill(empty);
    }
    let output = Scattered::new(&mut output);
    let finish = |Slot { row, .. }: Slot, columns: Range<usize>, [logits, _]: [&mut [f32]; 2]| {
        let first_token = call.slab.start + columns.start;
        if let Some(bias) = &bias {
            vector::add_scaled(logits, &bias[first_token..][..logits.len()], 1.0);
        }
        context.watch(Site::Sums, row, logits);
        if let Some(cap) = op.cap {
            vector::soft_cap(logits, cap);
        }
        see(row, columns, logits);
        // SAFETY: one thread has all the columns of a row.
        let tally: &mut Tally =
            &mut bytemuck::cast_slice_mut(unsafe { output.piece(row * Tally::WIDTH, Tally::WIDTH) })[0];
        if let Some(&logit) = logits.get((call.batch.scored[row].target as usize).wrapping_sub(first_token)) {
            tally.target = logit;
        }
        let largest = vector::maximum(logits);
        if largest > tally.max {
            tally.top = (first_token + logits.iter().position(|&logit| logit == largest).unwrap_or(0)) as f32;
            (tally.sum, tally.max) = (tally.sum * (tally.max - largest).exp(), largest);
        }
        tally.sum += vector::exponentiate(logits, tally.max, 1.0);
    };
    let (slots, input) = (slots_of(rows), |slot: Slot| input.row(slot.row));
    let runs = [Run { expert: 0, slots: &slots }].into_iter();
    Tiling { weights, order: Order::Columns, input, finish }.run(runs, scratch);
    Ok(())
}
