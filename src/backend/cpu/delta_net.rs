//! The gated delta rule, position by position.
//!
//! A head's state is cut into strips of value columns, which do not interact. Each stays in the first-level cache while
//! a run of positions passes over it, and one pass a position updates it and reads it for both the query and the next
//! key.

use anyhow::Result;
use fearless_simd::f32x16;
use fearless_simd::prelude::*;

use super::context::Context;
use super::memory::{Local, Scattered};
use super::vector;
use crate::program::DeltaNet;
use crate::simd::{LANES, load, store, unrolled, vectorized};

/// Positions that are prepared at a time.
const RUN: usize = 16;

/// One position of one head. `values` becomes the output.
struct Position<'a> {
    query: &'a [f32],
    key: &'a [f32],
    values: &'a mut [f32],
    decay: f32,
    beta: f32,
}

pub fn delta_net(context: &Context, op: &DeltaNet) -> Result<()> {
    let (mixed, beta, alpha) = (context.read(op.mixed)?, context.read(op.beta)?, context.read(op.alpha)?);
    let (rate, bias, mut output) = (context.constant(op.rate)?, context.constant(op.bias)?, context.write(op.output)?);
    let (output, size, sequences) = (Scattered::new(&mut output), op.head_size, &context.call.batch.sequences);
    context.team.each(0..sequences.len() * op.value_heads, |task| {
        let (sequence, head) = (&sequences[task / op.value_heads], task % op.value_heads);
        let sources = [head % op.key_heads, op.key_heads + head % op.key_heads, 2 * op.key_heads + head];
        let (mut state, mut inputs) = (Local::new(size * size.next_multiple_of(4 * LANES)), Local::new(RUN * 3 * size));
        state.fill(0.0);
        let rows: Vec<usize> = sequence.prefix.clone().chain(sequence.rows.clone()).collect();
        for rows in rows.chunks(RUN) {
            let mut positions = Vec::with_capacity(RUN);
            for (&row, inputs) in rows.iter().zip(inputs.chunks_mut(3 * size)) {
                for (source, input) in sources.iter().zip(inputs.chunks_mut(size)) {
                    mixed.prefetch(row + RUN, source * size, size);
                    input.copy_from_slice(&mixed.row(row)[source * size..][..size]);
                }
                let [query, key, values] =
                    inputs.get_disjoint_mut([0..size, size..2 * size, 2 * size..3 * size]).expect("apart");
                vector::scale(query, vector::inverse_root(query, 1.0, op.epsilon) / (size as f32).sqrt(), None);
                vector::scale(key, vector::inverse_root(key, 1.0, op.epsilon), None);
                let step = alpha.row(row)[head] + bias[head];
                let softplus = if step > 20.0 { step } else { step.exp().ln_1p() };
                let (decay, beta) = ((rate[head] * softplus).exp(), (1.0 + (-beta.row(row)[head]).exp()).recip());
                positions.push(Position { query, key, values, decay, beta });
            }
            advance(&mut state, &mut positions);
            for (&row, position) in rows.iter().zip(positions).filter(|(row, _)| sequence.rows.contains(row)) {
                context.settle(op.output, row, position.values);
                // SAFETY: each head of each row belongs to one task.
                unsafe { output.piece((row * op.value_heads + head) * size, size) }.copy_from_slice(position.values);
            }
        }
    });
    Ok(())
}

vectorized! {
    /// `state` is `[strip][key index][column]`.
    fn advance(simd; state: &mut [f32], positions: &mut [Position]) {
        // Each sum is one chain of dependent steps, so a strip is as wide as the registers allow.
        match S::f32s::LEN {
            LANES => advance_strips::<S, 4>(simd, state, positions),
            _ => advance_strips::<S, 1>(simd, state, positions),
        }
    }
}

#[inline(always)]
fn advance_strips<S: Simd, const WIDTH: usize>(simd: S, state: &mut [f32], positions: &mut [Position]) {
    let (size, zeros) = (positions[0].key.len(), [f32x16::splat(simd, 0.0); WIDTH]);
    let strips = state.as_chunks_mut::<LANES>().0.as_chunks_mut::<WIDTH>().0.chunks_exact_mut(size);
    for (column, strip) in (0..size).step_by(WIDTH * LANES).zip(strips) {
        let mut recalled = zeros;
        for (cells, &key) in strip.iter().zip(positions[0].key) {
            unrolled!(at < WIDTH {
                recalled[at] = f32x16::load_array_ref(simd, &cells[at]).mul_add(key, recalled[at]);
            });
        }
        for index in 0..positions.len() {
            let next_key = positions[(index + 1).min(positions.len() - 1)].key;
            let Position { query, key, ref mut values, decay, beta } = positions[index];
            let (mut delta, mut output) = (zeros, zeros);
            unrolled!(at < WIDTH {
                delta[at] = (load(simd, values, column + at * LANES) - recalled[at] * decay) * beta;
            });
            recalled = zeros;
            for (((cells, &key), &query), &next_key) in strip.iter_mut().zip(key).zip(query).zip(next_key) {
                unrolled!(at < WIDTH {
                    let updated = f32x16::load_array_ref(simd, &cells[at]).mul_add(decay, delta[at] * key);
                    updated.store_array(&mut cells[at]);
                    output[at] = updated.mul_add(query, output[at]);
                    recalled[at] = updated.mul_add(next_key, recalled[at]);
                });
            }
            unrolled!(at < WIDTH { store(output[at], values, size.min(column + at * LANES)) });
        }
    }
}
