//! Chooses each row's experts.

use anyhow::Result;

use super::context::{Context, TASK_VALUES};
use super::vector;
use crate::backend::Site;
use crate::program::{Gating, Route};

pub fn route(context: &Context, op: &Route) -> Result<()> {
    let (logits, bias) = (context.read(op.logits)?, context.optional_constant(op.selection_bias)?);
    let rows = (TASK_VALUES / 4).div_ceil(logits.width);
    context.team.each(context.write(op.output)?.chunks_mut(rows * 2 * op.chosen).enumerate(), |(task, routes)| {
        for (row, out) in (task * rows..).zip(routes.chunks_mut(2 * op.chosen)) {
            let (experts, weights) = out.split_at_mut(op.chosen);
            for (slot, (expert, weight)) in choose(op, logits.row(row), bias.as_deref()).into_iter().enumerate() {
                (experts[slot], weights[slot]) = (expert as f32, weight);
            }
            context.watch(Site::Output, row, weights);
        }
    });
    Ok(())
}

/// The experts in increasing order, with their weights.
fn choose(op: &Route, logits: &[f32], bias: Option<&[f32]>) -> Vec<(usize, f32)> {
    let mut shares = logits.to_vec();
    match op.gating {
        Gating::Softmax => {
            let sum = vector::exponentiate(&mut shares, vector::maximum(logits), 1.0);
            vector::scale(&mut shares, sum.recip(), None);
        }
        Gating::Sigmoid => {
            shares.fill(1.0);
            vector::sigmoid_gate(&mut shares, logits);
        }
    }
    let mut scores = shares.clone();
    if let Some(bias) = bias {
        vector::add_scaled(&mut scores, bias, 1.0);
    }
    // Ranking would swallow a NaN, so it is passed on in the weights.
    let sound = f32::from_bits(vector::magnitude(&scores)).is_finite();

    let mut eligible: Vec<usize> = (0..scores.len()).collect();
    if let Some((groups, used)) = op.groups {
        let size = scores.len() / groups;
        let rate = |group: &[f32]| best(group, 0..size, 2).iter().map(|&expert| group[expert]).sum();
        let kept = best(&scores.chunks(size).map(rate).collect::<Vec<f32>>(), 0..groups, used);
        eligible.retain(|expert| kept.contains(&(expert / size)));
    }
    let ranked = best(&scores, eligible, op.chosen);
    let (kept, floor) =
        op.reduction.map_or((op.chosen, 0.0), |(kept, threshold)| (kept, threshold * scores[ranked[0]]));
    let share = |(rank, &expert): (usize, &usize)| {
        (expert, if rank < kept || scores[expert] >= floor { shares[expert] } else { 0.0 })
    };
    let mut chosen: Vec<_> = ranked.iter().enumerate().map(share).collect();
    let total = if op.normalise { chosen.iter().map(|(_, share)| share).sum::<f32>().max(1.0 / 16_384.0) } else { 1.0 };
    chosen.iter_mut().for_each(|(_, share)| *share = if sound { *share / total * op.scale } else { f32::NAN });
    chosen.sort_unstable_by_key(|&(expert, _)| expert);
    chosen
}

/// The `count` candidates with the highest scores, best first. An earlier one wins a tie.
fn best(scores: &[f32], candidates: impl IntoIterator<Item = usize>, count: usize) -> Vec<usize> {
    let mut ranked: Vec<usize> = Vec::with_capacity(count + 1);
    for candidate in candidates {
        let beats = |other: &usize| scores[candidate] > scores[*other];
        if ranked.len() < count || ranked.last().is_some_and(beats) {
            ranked.insert(ranked.iter().position(beats).unwrap_or(ranked.len()), candidate);
            ranked.truncate(count);
        }
    }
    ranked
}
