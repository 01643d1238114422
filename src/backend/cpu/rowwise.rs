//! The operations that do a little arithmetic on each row.

use anyhow::Result;
use fearless_simd::f32x16;
use fearless_simd::prelude::*;

use super::context::Context;
use super::memory::{self, Scattered};
use super::vector;
use crate::program::{Activation, Conv, Embed, Function, Norm, Pairing, Pointwise, Rms, Rope, Value};
use crate::simd::{load, store, vectorized, vectors};

pub fn embed(context: &Context, op: &Embed) -> Result<()> {
    let (table, (_, index)) = (memory::read::<f32>(&context.call.weights[0])?, context.call.batch.distinct_tokens());
    context.each_row(op.output, |row, out| {
        out.copy_from_slice(&table[index[row] as usize * out.len()..][..out.len()]);
        vector::scale(out, op.scale, None);
    })
}

pub fn select(context: &Context, input: Value, output: Value) -> Result<()> {
    let (input, scored) = (context.read(input)?, &context.call.batch.scored);
    context.each_row(output, |row, out| out.copy_from_slice(input.row(scored[row].row)))
}

fn normalise(values: &mut [f32], rms: &Rms, weight: Option<&[f32]>, scale: f32) {
    for run in values.chunks_mut(rms.size) {
        vector::scale(run, scale * vector::inverse_root(run, rms.size as f32, rms.epsilon), weight);
    }
}

pub fn norm(context: &Context, op: &Norm) -> Result<()> {
    let (input, gate) = (context.read(op.input)?, context.read_optional(op.gate)?);
    let weight = context.optional_constant(op.rms.weight)?;
    let mut copy = op.wide_copy.map(|copy| context.write(copy)).transpose()?;
    let copy = copy.as_deref_mut().map(Scattered::new);
    context.produce(op.output, op.accumulate, |row, out| {
        input.prefetch(row + 1, 0, out.len());
        out.copy_from_slice(input.row(row));
        normalise(out, &op.rms, weight.as_deref(), op.scale);
        if let Some(gate) = &gate {
            vector::gate(out, gate.row(row), Activation::Silu);
        }
        if let Some(copy) = &copy {
            // SAFETY: each row comes once.
            unsafe { copy.piece(row * out.len(), out.len()) }.copy_from_slice(out);
        }
    })
}

pub fn pointwise(context: &Context, op: &Pointwise) -> Result<()> {
    let (first, second) = (context.read(op.first)?, context.read(op.second.unwrap_or(op.first))?);
    let constant = if let Function::Scale(id) = op.function { context.constant(id)?[0] } else { 1.0 };
    context.produce(op.output, op.accumulate, |row, out| {
        let (first, second) = (first.row(row), second.row(row));
        out.copy_from_slice(if let Function::Gated(_) = op.function { second } else { first });
        match op.function {
            Function::Gated(activation) => vector::gate(out, first, activation),
            Function::SigmoidGate if second.len() == 1 => vector::scale(out, (1.0 + (-second[0]).exp()).recip(), None),
            Function::SigmoidGate => vector::sigmoid_gate(out, second),
            Function::Sum(factor) => {
                vector::add_scaled(out, second, 1.0);
                vector::scale(out, factor, None);
            }
            Function::Scale(_) => vector::scale(out, constant, None),
        }
    })
}

pub fn rope(context: &Context, op: &Rope) -> Result<()> {
    let (table, temperature) = (context.constant(op.table)?, context.optional_constant(op.temperature)?);
    let weight = context.optional_constant(op.norm.and_then(|rms| rms.weight))?;
    let (positions, pairs) = (context.call.batch.positions(), op.rotated.len() / 2);
    context.each_row(op.value, |row, values| {
        let position = positions[row] as usize;
        let (cos, sin) = table[position * 2 * pairs..][..2 * pairs].split_at(pairs);
        if let Some(rms) = &op.norm {
            normalise(values, rms, weight.as_deref(), 1.0);
        }
        for rotated in values.chunks_mut(op.head_size).map(|head| &mut head[op.rotated.clone()]) {
            match op.pairing {
                Pairing::Adjacent => vector::rotate_adjacent(rotated, cos, sin),
                Pairing::Halves => {
                    let (first, second) = rotated.split_at_mut(pairs);
                    vector::rotate_halves(first, second, cos, sin);
                }
            }
        }
        if let Some(temperature) = &temperature {
            vector::scale(values, temperature[position], None);
        }
    })
}

pub fn conv(context: &Context, op: &Conv) -> Result<()> {
    let (input, before, after) =
        (context.read(op.input)?, context.read_optional(op.before)?, context.read_optional(op.after)?);
    let by_channel = context.constant(op.taps)?;
    let tap = |tap: usize| (0..input.width).map(|channel| by_channel[channel * op.tap_count + tap]).collect();
    let by_distance: Vec<Vec<f32>> = (0..op.tap_count).rev().map(tap).collect();
    let batch = context.call.batch;
    context.each_row(op.output, |row, out| {
        let sequence = &batch.sequences[batch.sequences.partition_point(|sequence| sequence.rows.end <= row)];
        let position = sequence.prefix.len() + row - sequence.rows.start;
        let sources = (0..=position).rev().map(|position| sequence.row_at(position));
        let taps: Vec<_> = by_distance
            .iter()
            .zip(sources)
            .map(|(weights, row)| Tap {
                weights,
                input: input.row(row),
                before: before.as_ref().map(|before| before.row(row)),
            })
            .collect();
        convolve(&taps, op.activation, after.as_ref().map(|after| after.row(row)), out);
    })
}

/// One earlier row's part in a convolution.
struct Tap<'a> {
    weights: &'a [f32],
    input: &'a [f32],
    before: Option<&'a [f32]>,
}

vectorized! {
    fn convolve(simd; taps: &[Tap], activation: Option<Activation>, after: Option<&[f32]>, out: &mut [f32]) {
        for at in vectors(out.len()) {
            let mut sum = f32x16::splat(simd, 0.0);
            for tap in taps {
                let mut x = load(simd, tap.input, at);
                if let Some(before) = tap.before {
                    x *= load(simd, before, at);
                }
                sum = x.mul_add(load(simd, tap.weights, at), sum);
            }
            if let Some(activation) = activation {
                sum = vector::activated(simd, sum, activation);
            }
            if let Some(after) = after {
                sum *= load(simd, after, at);
            }
            store(sum, out, at);
        }
    }
}
