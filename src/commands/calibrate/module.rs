//! A module: the matrices that multiply one input. This finds them, weighs the text's tokens for them, and rounds them.

use std::collections::HashSet;
use std::time::Instant;

use anyhow::{Result, ensure};
use nalgebra::DMatrixView;
use rayon::prelude::*;
use serde::Serialize;

use super::Store;
use super::stream::Held;
use crate::backend::Device;
use crate::gguf::Tensor;
use crate::gptq::{Dense, Factor, Gram, Loss, Moments, ROWS_AT_ONCE, Rounding, Token};
use crate::program::{Matrix, Op, Program, Routing, Step, Value};
use crate::quant::encode::{Encoder, largest, peak};

/// The least damping, and how much more there is with one token for each column.
const DAMPING: (f32, f32) = (0.005, 0.6);
/// A head that is also the embedding must stay near its weights in every direction.
const TIED_DAMPING: f32 = 0.05;
/// An expert's Hessian gets the layer's own as if from this many tokens for each column.
const LAYER_TOKENS: f32 = 0.5;
/// All tokens attend to a chunk's first, so an error there counts as this many times larger.
const FIRST_TOKEN_WEIGHT: f32 = 4.0;

pub(super) struct Module {
    /// The first that uses one of the matrices.
    pub step: usize,
    pub layer: Option<usize>,
    pub matrices: Vec<Matrix>,
    pub input: Value,
    pub routing: Option<Routing>,
    pub aim: Aim,
}

/// What the rounded matrices are to give, on the quantized model's input.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Aim {
    /// The base model's outputs.
    Outputs,
    /// What takes this value, to which they add, back to the base model's.
    Sum(Value),
    /// The unrounded matrix's outputs: it is also the embedding, and so cannot make up for a drift.
    Weights,
}

/// How one tensor was rounded.
#[derive(Clone, Debug, Serialize)]
pub struct Calibrated {
    pub name: String,
    pub layer: Option<usize>,
    #[serde(rename = "type")]
    pub kind: &'static str,
    /// The squared error that rounding adds to the outputs, as a share of their size.
    pub loss: f64,
    /// Likewise, what it takes out of the error that earlier tensors left.
    pub corrected: f64,
    /// Rows of input, over all experts.
    pub samples: usize,
    /// Of the expert that saw least.
    pub fewest_samples: usize,
    /// The mean over experts.
    pub damping: f32,
    /// Its share of the time for its module.
    pub seconds: f64,
}

/// The modules of a program, in order, of the matrices that are `wanted`.
pub(super) fn find(program: &Program, wanted: impl Fn(&Tensor) -> bool) -> Vec<Module> {
    let (mut modules, mut seen) = (Vec::<Module>::new(), HashSet::new());
    for (step, &Step { layer, ref op, .. }) in program.steps.iter().enumerate() {
        let (input, routing, aim) = match op {
            Op::Product(op) => (op.input, op.routing, if op.accumulate { Aim::Sum(op.output) } else { Aim::Outputs }),
            Op::Score(op) if op.matrix.tensor.name == "output.weight" => (op.input, None, Aim::Outputs),
            Op::Score(op) => (op.input, None, Aim::Weights),
            _ => continue,
        };
        // A transposed matrix has its blocks along the outputs, where there is no Hessian.
        let matrices = op.matrices().into_iter().filter(|matrix| !matrix.transposed && wanted(&matrix.tensor));
        for matrix in matrices.filter(|matrix| seen.insert(matrix.tensor.name.clone())).cloned() {
            let key = |own: &Module| (own.input, own.routing.is_some(), own.aim);
            let new = Module { step, layer, matrices: vec![matrix], input, routing, aim };
            match modules.iter_mut().find(|own| key(own) == key(&new)) {
                Some(own) => own.matrices.extend(new.matrices),
                None => modules.push(new),
            }
        }
    }
    modules
}

/// What a module is rounded from.
pub(super) struct Evidence<'a> {
    /// The quantized model's values before the module.
    pub own: &'a Held,
    /// The value that has drifted, in the base model and in the quantized one.
    pub drift: Option<[&'a [Vec<f32>]; 2]>,
    /// Of each sample.
    pub rows: usize,
}

impl Module {
    /// Each expert's tokens, or with no `routing` all tokens.
    fn tokens<'a>(&self, evidence: &Evidence<'a>, routing: Option<Routing>) -> Vec<Vec<Token<'a>>> {
        let &Evidence { own, drift, rows } = evidence;
        let (columns, experts) = (self.matrices[0].inputs(), routing.map_or(1, |_| self.matrices[0].experts));
        let mut tokens = vec![Vec::new(); experts];
        for (sample, row) in (0..own[&self.input].len()).flat_map(|sample| (0..rows).map(move |row| (sample, row))) {
            let of = |value: &'a [Vec<f32>]| value[sample].chunks(value[sample].len() / rows).nth(row).unwrap_or(&[]);
            let (input, drift) = (of(&own[&self.input]), drift.map_or([&[][..]; 2], |pair| pair.map(of)));
            let mut weight = if row == 0 && self.layer.is_some() { FIRST_TOKEN_WEIGHT } else { 1.0 };
            if let Aim::Sum(_) = self.aim {
                // Whatever reads the sum normalises it first. A few tokens are thousands of times as large as others.
                let size = DMatrixView::from_slice(drift[0], drift[0].len(), 1).norm();
                weight = if size > 0.0 { weight / size } else { 0.0 };
            }
            let Some(Routing { routes, chosen }) = routing else {
                tokens[0].push(Token { input, drift, weight, drift_weight: weight });
                continue;
            };
            let (experts, shares) = of(&own[&routes]).split_at(chosen);
            let squares = shares.iter().map(|share| share * share).sum::<f32>().max(f32::MIN_POSITIVE);
            for ((&expert, &share), input) in experts.iter().zip(shares).zip(input.chunks(columns).cycle()) {
                // The chosen experts divide a sum's drift among them, so that they change least in all.
                let part = if self.aim == Aim::Outputs { share } else { share * share / squares };
                tokens[expert as usize].push(Token {
                    input,
                    drift,
                    weight: weight * share,
                    drift_weight: weight * part,
                });
            }
        }
        tokens
    }

    /// Rounds the matrices into `store`. The times in the result are those since `started`.
    pub fn round(
        &self,
        evidence: &Evidence,
        device: &Device,
        store: &Store,
        started: Instant,
        goes_on: &(dyn Fn() -> Result<()> + Sync),
    ) -> Result<Vec<Calibrated>> {
        let (first, by_expert) = (&self.matrices[0], self.tokens(evidence, self.routing));
        let (columns, samples) = (first.inputs() as f32, by_expert.iter().map(Vec::len).sum::<usize>());
        let drifts = evidence.drift.map_or(0, |[base, _]| base[0].len() / evidence.rows);
        let mut gram = Gram::new(device, first.inputs(), drifts, samples / by_expert.len())?;
        // Experts share their input, but each has hidden units of its own: for those, only damping stands in.
        let mut layer = None;
        if self.routing.is_some() && self.aim == Aim::Outputs {
            let all = self.tokens(evidence, None).concat();
            let [routed, whole] =
                [&by_expert.concat(), &all].map(|tokens| tokens.iter().map(|own| own.weight.powi(2)).sum::<f32>());
            layer =
                Some(gram.moments(&all, goes_on)?.hessian * (LAYER_TOKENS * columns * routed / samples as f32 / whole));
        }

        let (mut losses, mut dampings) = (vec![vec![]; self.matrices.len()], vec![0.0; self.matrices.len()]);
        for (expert, tokens) in by_expert.iter().enumerate() {
            let (mut moments, mut count) = (gram.moments(tokens, goes_on)?, tokens.len().max(1) as f32);
            if let Some(layer) = &layer {
                moments.hessian += layer;
                count += LAYER_TOKENS * columns;
            }
            let least = if self.aim == Aim::Weights { TIED_DAMPING } else { DAMPING.0 };
            let mut last = None;
            for (at, matrix) in self.matrices.iter().enumerate() {
                let stored = store.tensor(&matrix.tensor.name).expect("the store has every module's tensors");
                let encoder = Encoder::of(stored.kind)?;
                let factor = match last.take().filter(|factor: &Factor| factor.suits(encoder)) {
                    Some(factor) => factor,
                    None => Factor::new(&moments.hessian, least + DAMPING.1 * columns / count, encoder)?,
                };
                let tiles = (0..matrix.expert_rows()).into_par_iter().step_by(ROWS_AT_ONCE).map(|row| {
                    goes_on()?;
                    let (weights, drift) = self.tile(matrix, expert, row, &moments);
                    let (name, to, magnitude) = (&stored.name, stored.kind.name, peak(weights.as_slice()));
                    ensure!(magnitude <= largest(stored.kind)?, "{name} holds {magnitude:e}, which {to} cannot hold");
                    let mut bytes = vec![0; weights.ncols() * stored.row_bytes()];
                    let loss = Rounding::run(encoder, &factor, &weights, drift, &mut bytes);
                    store.write(stored, expert * matrix.expert_rows() + row, &bytes).map(|()| loss)
                });
                losses[at].extend(tiles.collect::<Result<Vec<Loss>>>()?);
                dampings[at] += factor.damping / by_expert.len() as f32;
                last = Some(factor);
            }
        }
        let weights: usize = self.matrices.iter().map(|matrix| matrix.tensor.elements()).sum();
        let report = |((Matrix { tensor, .. }, losses), damping): ((&Matrix, Vec<Loss>), f32)| {
            let Loss { added, removed, signal } = losses.into_iter().sum();
            let [loss, corrected] = [added, removed].map(|part| if signal > 0.0 { part / signal } else { 0.0 });
            Calibrated {
                name: tensor.name.clone(),
                layer: self.layer,
                kind: store.tensor(&tensor.name).unwrap_or(tensor).kind.name,
                loss,
                corrected,
                samples,
                fewest_samples: by_expert.iter().map(Vec::len).min().unwrap_or(0),
                damping,
                seconds: started.elapsed().as_secs_f64() * tensor.elements() as f64 / weights as f64,
            }
        };
        Ok(self.matrices.iter().zip(losses).zip(dampings).map(report).collect())
    }

    /// Some rows of an expert, from `row` on, and their drift.
    fn tile(&self, matrix: &Matrix, expert: usize, row: usize, moments: &Moments) -> (Dense, Option<[Dense; 2]>) {
        let (stored, count) = (matrix.tensor.stored_rows(), ROWS_AT_ONCE.min(matrix.expert_rows() - row));
        let mut weights = Dense::zeros(stored.columns, count);
        stored.decode(expert * matrix.expert_rows() + row, weights.as_mut_slice());
        let halves = moments.drift.each_ref();
        let drift = match self.aim {
            Aim::Outputs => Some(halves.map(|half| half * &weights)),
            // The product is multiplied by the tensor's scale before it is added.
            Aim::Sum(_) => {
                Some(halves.map(|half| half.columns(row, count) * (stored.scale / matrix.factors()[expert])))
            }
            Aim::Weights => None,
        };
        (weights, drift)
    }
}
