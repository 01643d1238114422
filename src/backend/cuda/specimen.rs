//! A small stand-in for one step of a program, on which two back ends can be compared.
//!
//! It has the step's kernels, but fewer heads, experts, inputs and outputs where those are many, and seeded random
//! weights: it reads no model, so a damaged file cannot be taken for a faulty GPU.

use std::sync::Arc;

use anyhow::{Context, Result};
use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::layout::LONG_SIDE;
use crate::backend::{Sizes, Values};
use crate::gguf::Tensor;
use crate::program::*;
use crate::quant::WeightType;

/// Seeded bits.
fn bits(seed: usize) -> impl Iterator<Item = u64> {
    (0u64..).map(move |index| xxh3_64_with_seed(&index.to_le_bytes(), seed as u64))
}

/// Seeded values between -1 and 1.
fn uniform(seed: usize) -> impl Iterator<Item = f32> {
    bits(seed).map(|bits| bits as i32 as f32 / 2f32.powi(31))
}

fn f32_tensor(dims: Vec<usize>, values: impl Iterator<Item = f32>) -> Result<Arc<Tensor>> {
    let values: Vec<_> = values.take(dims.iter().product()).collect();
    let kind = WeightType::by_name("F32").context("there is no type F32")?;
    Tensor::in_memory("a specimen", dims, kind, bytemuck::cast_slice(&values))
}

/// A tensor of seeded bytes, which hold every kind of scale and code, NaN among them.
pub fn random_tensor(kind: &'static WeightType, columns: usize, rows: usize) -> Result<Arc<Tensor>> {
    let bytes: Vec<_> = bits(0).flat_map(u64::to_le_bytes).take(kind.tensor_bytes(rows, columns)).collect();
    Tensor::in_memory("a specimen", vec![columns, rows], kind, &bytes)
}

/// `size`, or if that is large, a little more than `enough` with the same remainders by all that kernels care about.
fn reduce(size: usize, enough: usize) -> usize {
    size.min(enough + size % 64)
}

pub struct Specimen {
    /// It has one step.
    pub program: Program,
    /// Samples of awkward lengths: one longer than any tile, a context with two candidates, and a single token.
    pub samples: Vec<Sample>,
    pub batch: Batch,
    /// Values that the device stores exactly.
    pub inputs: Values,
}

impl Specimen {
    pub fn of(program: &Program, step: usize, sizes: &dyn Sizes) -> Result<Self> {
        let (mut step, shapes, constants) =
            (program.steps[step].clone(), program.shapes.clone(), program.constants.clone());
        let mut program = Program { steps: vec![], shapes, constants, layers: program.layers };
        let vocabulary = shrink(&mut program, &mut step.op)?;
        for id in step.op.constants() {
            // A rate of decay is negative, and a small one lets the state live long enough to matter.
            let is_rate = matches!(&step.op, Op::DeltaNet(op) if op.rate == id);
            let values = uniform(100 + id.0).map(|x| if is_rate { 0.04 * x - 0.06 } else { x });
            match &mut program.constants[id.0] {
                Constant::Tensor(tensor, runs) => {
                    (*tensor, *runs) = (f32_tensor(vec![runs.total()], values)?, RowRuns::of(0..runs.total()));
                }
                Constant::Rope(table) => table.divisors = None,
                Constant::Temperature { length, .. } => *length = 16,
            }
        }
        let (samples, mut inputs) = (samples(vocabulary), Values::new());
        let batch = Batch::pack(&samples);
        for (seed, value) in step.op.reads().into_iter().enumerate() {
            let Shape { rows, width, format } = program.shape(value);
            let values = match &step.op {
                Op::Product(Product { routing: Some(routing), matrix, .. }) if routing.routes == value => {
                    (0..batch.rows(rows)).flat_map(|row| route(row, matrix.experts, routing.chosen)).collect()
                }
                _ => uniform(seed).map(|x| 2.0 * x).take(batch.rows(rows) * width).collect::<Vec<_>>(),
            };
            inputs.insert(value, sizes.element(format).rounded(&values));
        }
        program.steps.push(step);
        Ok(Self { program, samples, batch, inputs })
    }
}

fn samples(vocabulary: usize) -> Vec<Sample> {
    let tokens: Vec<_> = bits(1).map(|bits| (bits % vocabulary as u64) as u32).take(140).collect();
    let sequences = [(0..0, 0..37), (0..37, 37..39), (0..37, 39..70)].map(|(prefix, rows)| Sequence { prefix, rows });
    let scored = [(36, 0), (36, vocabulary as u32 - 1), (38, tokens[0]), (69, tokens[1])]
        .map(|(row, target)| Scored { row, target });
    let task = Batch { tokens: tokens[70..].to_vec(), sequences: sequences.into(), scored: scored.into() };
    vec![Batch::chunk(&tokens[..136], 3), task, Batch::chunk(&tokens[..2], 0)]
}

/// A row's experts and weights. Nearly every row has the first expert, so that it fills more than one tile.
fn route(row: usize, experts: usize, chosen: usize) -> Vec<f32> {
    let mut ranked: Vec<_> =
        bits(row).zip(0..experts).map(|(bits, expert)| (bits >> if expert == 0 { 3 } else { 0 }, expert)).collect();
    ranked.sort_unstable();
    ranked[..chosen].sort_unstable_by_key(|&(_, expert)| expert);
    ranked[..chosen].iter().map(|&(_, expert)| expert as f32).chain(uniform(row).take(chosen)).collect()
}

/// Replaces the matrices of `op`, and reduces its sizes. Returns how many tokens there are to choose from.
fn shrink(program: &mut Program, op: &mut Op) -> Result<usize> {
    let Program { shapes, constants, .. } = program;
    let mut scale = |value: Value, from: usize, to: usize| shapes[value.0].width = shapes[value.0].width / from * to;
    let mut recount = |id: Option<ConstantId>, count| {
        if let Some(Constant::Tensor(_, runs)) = id.map(|id| &mut constants[id.0]) {
            *runs = RowRuns::of(0..count);
        }
    };
    let replace = |matrix: &mut Matrix, seed, [inputs, outputs, experts]: [usize; 3]| {
        let values = uniform(seed).map(|x| x / (inputs as f32).sqrt());
        let fresh = Matrix::of(f32_tensor(vec![inputs, outputs, experts], values)?);
        *matrix = Matrix { experts, runs: RowRuns::of(0..outputs), exact: matrix.exact, ..fresh };
        anyhow::Ok(())
    };
    const TOKENS: usize = 50;
    match op {
        Op::Embed(op) => {
            op.columns = 0..op.columns.len();
            replace(&mut op.table, 10, [op.columns.end, TOKENS, 1])?;
        }
        Op::Product(op) => {
            let (inputs, outputs) = (op.matrix.inputs(), op.matrix.outputs());
            let experts = op.matrix.experts.min(op.routing.map_or(1, |routing| routing.chosen + 3));
            // Hopper's kernel has code of its own for each of the first 8 panels of 64 inputs.
            let mut small = [reduce(inputs, 640), reduce(outputs, 320), experts];
            // A long side bears on the kernels of experts. The other is then short, since a check has little memory.
            let (longer, length) = if inputs >= outputs { (0, inputs) } else { (1, outputs) };
            if op.routing.is_some() && length >= LONG_SIDE {
                (small[longer], small[1 - longer]) = (reduce(length, LONG_SIDE), reduce(inputs.min(outputs), 128));
            }
            scale(op.input, inputs, small[0]);
            scale(op.output, outputs, small[1]);
            recount(op.bias, small[1]);
            replace(&mut op.matrix, 10, small)?;
            if let Some(gate) = &mut op.gate {
                recount(gate.bias, small[1]);
                replace(&mut gate.matrix, 11, small)?;
            }
        }
        Op::Score(_) | Op::Contrast(_) => {
            let heads = match op {
                Op::Contrast(op) => vec![&mut op.tested, &mut op.base],
                Op::Score(op) => vec![op],
                _ => unreachable!("it is one of the two"),
            };
            let tokens = reduce(heads[0].matrix.outputs(), VOCABULARY_STEP + 320);
            for (seed, head) in (10..).zip(heads) {
                let inputs = reduce(head.matrix.inputs(), 320);
                shapes[head.input.0].width = inputs;
                recount(head.bias, tokens);
                replace(&mut head.matrix, seed, [inputs, tokens, 1])?;
            }
            return Ok(tokens);
        }
        Op::Attention(op) => {
            let kv_heads = op.kv_heads.min(2);
            let heads = kv_heads * (op.heads / op.kv_heads).min(2);
            [op.queries, op.output].into_iter().for_each(|value| scale(value, op.heads, heads));
            [op.keys, op.values].into_iter().for_each(|value| scale(value, op.kv_heads, kv_heads));
            let size = shapes[op.queries.0].width / heads;
            (op.heads, op.kv_heads, op.scale) = (heads, kv_heads, (size as f32).sqrt().recip());
            op.window = op.window.map(|window| window.min(70));
        }
        Op::DeltaNet(op) => {
            let key_heads = op.key_heads.min(2);
            let value_heads = key_heads * (op.value_heads / op.key_heads).min(2);
            scale(op.mixed, 2 * op.key_heads + op.value_heads, 2 * key_heads + value_heads);
            [op.alpha, op.beta, op.output].into_iter().for_each(|value| scale(value, op.value_heads, value_heads));
            [op.rate, op.bias].into_iter().for_each(|id| recount(Some(id), value_heads));
            (op.key_heads, op.value_heads) = (key_heads, value_heads);
        }
        _ => {}
    }
    Ok(TOKENS)
}
