//! Products, dense and routed, and the head: what happens to each row of sums.

use std::ops::Range;

use anyhow::Result;
use fearless_simd::prelude::*;
use fearless_simd::{f32x16, i32x16};

use super::context::Context;
use super::memory::{self, Scattered};
use super::tiling::{Order, Run, Slot, Tiling};
use super::vector::{self, rounded};
use super::weights::Weights;
use crate::backend::{Element, Site};
use crate::program::{Activation, Product, Score, Tally};
use crate::simd::*;

fn slots_of(rows: Range<usize>) -> Vec<Slot> {
    rows.map(|row| Slot { row, choice: 0, weight: 1.0 }).collect()
}

pub fn product(context: &Context, op: &Product) -> Result<()> {
    let (call, input, weights) = (context.call, context.read(op.input)?, context.weights()?);
    let routes = context.read_optional(op.routing.map(|routing| routing.routes))?;
    let (rows, depth, outputs) = (call.rows(op.output), op.matrix.inputs(), op.matrix.outputs());
    let (mut first_expert, mut by_expert) = (0, vec![slots_of(0..if routes.is_none() { rows } else { 0 })]);
    if let Some(routes) = &routes {
        (first_expert, by_expert) = (call.slab.start, vec![Vec::new(); call.slab.len()]);
        for row in 0..rows {
            let (experts, weights) = routes.row(row).split_at(routes.width / 2);
            for (choice, &expert) in experts.iter().enumerate() {
                if let Some(slots) = by_expert.get_mut((expert as usize).wrapping_sub(first_expert)) {
                    slots.push(Slot { row, choice, weight: weights[choice] });
                }
            }
        }
    }
    let gate_bias = op.gate.as_ref().and_then(|gate| gate.bias);
    let biases = [context.optional_constant(op.bias)?, context.optional_constant(gate_bias)?];
    let (mut output, width) = (context.write(op.output)?, call.shape(op.output).width);
    let output = Scattered::new(&mut output);

    let start =
        |slot: Slot, column: usize| slot.row * width + column + if op.accumulate { 0 } else { slot.choice * outputs };
    let (gate, element) = (op.gate.as_ref().map(|gate| gate.activation), context.element(op.output));
    let finish = |slot: Slot, columns: Range<usize>, sums: [&mut [f32]; 2]| {
        let ending = Ending {
            biases: biases.each_ref().map(|bias| bias.as_ref().map(|bias| &bias[columns.clone()])),
            gate: gate.map(|activation| (activation, context.arithmetic.narrow)),
            weight: op.accumulate.then_some(slot.weight),
            element,
        };
        // SAFETY: each column of each slot comes once. Slots share an output row only when they are combined, and then
        // one thread has the column.
        let out = unsafe { output.piece(start(slot, columns.start), columns.len()) };
        let [of_sums, of_output] = end(&ending, [sums[0], sums[1]], out);
        context.note(Site::Sums, slot.row, of_sums);
        context.note(Site::Output, slot.row, of_output);
    };
    let destination = |slot: Slot, column: usize| output.address(start(slot, column));
    let input = |slot: Slot| &input.row(slot.row)[if op.accumulate { slot.choice * depth } else { 0 }..][..depth];
    let order = if routes.is_some() && op.accumulate { Order::Runs } else { Order::Any };
    let runs = by_expert.iter().zip(first_expert..).map(|(slots, expert)| Run { expert, slots });
    let (team, weights) = (context.team, &weights[..]);
    let tiling = Tiling { team, weights, order, input: &input, destination: Some(&destination), finish: &finish };
    tiling.run(runs, &mut memory::write(call.scratch)?);
    Ok(())
}

/// What turns sums into output.
#[derive(Clone, Copy)]
struct Ending<'a> {
    biases: [Option<&'a [f32]>; 2],
    /// The second sums' activation, and what both are rounded to first.
    gate: Option<(Activation, Element)>,
    /// With a weight, the result is added to the output.
    weight: Option<f32>,
    element: Element,
}

vectorized! {
    /// Gives the [`vector::magnitude`] of the sums and of the output.
    fn end(simd; ending: &Ending, sums: [&[f32]; 2], out: &mut [f32]) -> [u32; 2] {
        // The arms differ only in what the compiler knows. Most products take the first three.
        let plain = Ending { biases: [None; 2], gate: None, weight: None, element: Element::F32 };
        let silu = Some((Activation::Silu, Element::F32));
        match *ending {
            Ending { biases: [None, None], element: Element::F32, gate: None, weight: None } => ended(simd, plain, sums, out),
            Ending { biases: [None, None], element: Element::F32, gate: None, weight: weight @ Some(_) } => {
                ended(simd, Ending { weight, ..plain }, sums, out)
            }
            Ending { biases: [None, None], element: Element::F32, gate, weight: None } if gate == silu => {
                ended(simd, Ending { gate: silu, ..plain }, sums, out)
            }
            any => ended(simd, any, sums, out),
        }
    }
}

#[inline(always)]
fn ended<S: Simd>(
    simd: S,
    Ending { biases, gate, weight, element }: Ending,
    sums: [&[f32]; 2],
    out: &mut [f32],
) -> [u32; 2] {
    let (mut of_sums, mut of_output) = (i32x16::splat(simd, 0), i32x16::splat(simd, 0));
    let sums = [&sums[0][..out.len()], &sums[1][..if gate.is_some() { out.len() } else { 0 }]];
    for at in vectors(out.len()) {
        let mut x = biased(simd, sums[0], biases[0], at, &mut of_sums);
        if let Some((activation, narrow)) = gate {
            let gate = rounded(simd, biased(simd, sums[1], biases[1], at, &mut of_sums), narrow);
            x = vector::activated(simd, gate, activation) * rounded(simd, x, narrow);
        }
        if let Some(weight) = weight {
            x = x.mul_add(weight, load(simd, out, at));
        }
        x = rounded(simd, x, element);
        of_output = of_output.max(magnitude_bits(x));
        store(x, out, at);
    }
    [of_sums.reduce_max() as u32, of_output.reduce_max() as u32]
}

#[inline(always)]
fn biased<S: Simd>(simd: S, sums: &[f32], bias: Option<&[f32]>, at: usize, largest: &mut i32x16<S>) -> f32x16<S> {
    let sums = load(simd, sums, at);
    *largest = largest.max(magnitude_bits(sums));
    match bias {
        Some(bias) => sums + load(simd, bias, at),
        None => sums,
    }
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
    let (team, order) = (context.team, Order::Columns);
    Tiling { team, weights, order, input: &input, destination: None, finish: &finish }.run(runs, scratch);
    Ok(())
}
