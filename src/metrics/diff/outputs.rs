//! Turns what the probes emit into errors by module, by layer and by tensor.
//!
//! Each token's error is taken relative to that token's own values before the mean, so that the few tokens with huge
//! activations do not decide it.

use std::collections::{HashMap, HashSet};
use std::sync::{Mutex, PoisonError};

use serde::Serialize;

use super::probe::Heads;
use super::{Diff, Effect, Probes};
use crate::program::{Gap, Program, Tally, Value};

#[derive(Clone, Debug, Serialize)]
pub struct Outputs {
    pub tokens: usize,
    pub base_ppl: f64,
    pub quant_ppl: f64,
    /// The mean of KL(base ‖ quant).
    pub kld: f64,
    pub modules: Vec<ModuleError>,
    pub layers: Vec<LayerError>,
}

#[derive(Clone, Debug, Serialize)]
pub struct ModuleError {
    /// None for the embedding.
    pub layer: Option<usize>,
    pub name: &'static str,
    /// With all its tensors from the quant, on the base's own inputs.
    pub output_error: f64,
}

/// The whole quant against the whole base, after a layer.
#[derive(Clone, Debug, Serialize)]
pub struct LayerError {
    pub layer: usize,
    pub stream_error: f64,
    /// The share of tokens whose set of experts differs.
    pub routing_changed: Option<f64>,
}

/// A mean over scored tokens.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Mean {
    /// Of the first's sum of squares over the second's.
    Ratio(Value, Value),
    Differs([Value; 2]),
    Loss(Value),
    Divergence(Heads),
}

/// What one sample has emitted so far.
#[derive(Default)]
struct Rows {
    /// Routes, tallies and gaps, as they came.
    kept: HashMap<Value, Vec<f32>>,
    /// Of all else only each row's sum of squares is kept, as the rows would take gigabytes a chunk.
    squares: HashMap<Value, Vec<f64>>,
}

/// Collects a run's emissions, from any thread and in any order of samples.
pub struct Measures {
    probes: Probes,
    whole: Heads,
    widths: Vec<usize>,
    kept: HashSet<Value>,
    /// For each sample that has not finished.
    rows: Mutex<HashMap<usize, Rows>>,
    /// For each finished sample, its tokens and the sum for each of `means`.
    sums: Mutex<Vec<(usize, Vec<f64>)>>,
    means: Vec<Mean>,
}

impl Measures {
    pub fn new(program: &Program, probes: Probes, samples: usize) -> Self {
        let whole = probes.whole.expect("a model ends with a score");
        let heads = probes.heads.iter().map(|&(_, heads)| heads).chain([whole]);
        let routes = probes.layers.iter().flat_map(|layer| layer.routes).flatten();
        let kept = heads.clone().flat_map(|heads| [heads.tested, heads.base, heads.gap]).chain(routes).collect();
        let mut means = Vec::from_iter(heads.map(Mean::Divergence).chain([whole.base, whole.tested].map(Mean::Loss)));
        for module in &probes.modules {
            let errors = module.tensor_errors.iter().map(|&(_, error)| error).chain(module.error);
            means.extend(
                errors.flat_map(|error| [Mean::Ratio(error, module.output), Mean::Ratio(error, module.stream)]),
            );
        }
        for layer in &probes.layers {
            means.extend([Mean::Ratio(layer.error, layer.stream)].into_iter().chain(layer.routes.map(Mean::Differs)));
        }
        let widths = program.shapes.iter().map(|shape| shape.width).collect();
        Self {
            probes,
            whole,
            widths,
            kept,
            rows: Mutex::default(),
            sums: Mutex::new(vec![(0, vec![]); samples]),
            means,
        }
    }

    pub fn width(&self, value: Value) -> usize {
        self.widths[value.0]
    }

    /// Takes one sample's rows of an emitted value.
    pub fn record(&self, sample: usize, value: Value, rows: &[f32]) {
        let squares = |row: &[f32]| row.iter().map(|&x| f64::from(x).powi(2)).sum();
        let reduced = (!self.kept.contains(&value)).then(|| rows.chunks(self.width(value)).map(squares).collect());
        let mut samples = self.rows.lock().unwrap_or_else(PoisonError::into_inner);
        let own = samples.entry(sample).or_default();
        match reduced {
            Some(reduced) => drop(own.squares.insert(value, reduced)),
            None => drop(own.kept.insert(value, rows.to_vec())),
        }
    }

    /// Called once all of a sample's values are in.
    pub fn finish(&self, sample: usize) {
        let rows = self.rows.lock().unwrap_or_else(PoisonError::into_inner).remove(&sample);
        let Rows { kept, squares } = rows.unwrap_or_default();
        let tallies = |value: Value| bytemuck::cast_slice::<_, Tally>(&kept[&value]);
        let term = |mean: Mean, row: usize| match mean {
            Mean::Ratio(error, whole) => {
                let (error, whole) = (squares[&error][row], squares[&whole][row]);
                // A module that adds nothing in the base is wholly wrong if it adds anything in the quant.
                if whole > 0.0 { error / whole } else { f64::from(error > 0.0) }
            }
            Mean::Differs(routes) => {
                // The experts come in increasing order, and then their weights.
                let experts = |value: Value| &kept[&value][row * self.width(value)..][..self.width(value) / 2];
                f64::from(experts(routes[0]) != experts(routes[1]))
            }
            Mean::Loss(tally) => tallies(tally)[row].loss(),
            Mean::Divergence(Heads { tested, base, gap }) => {
                bytemuck::cast_slice::<_, Gap>(&kept[&gap])[row].divergence(&tallies(tested)[row], &tallies(base)[row])
            }
        };
        let tokens = tallies(self.whole.base).len();
        let sums = self.means.iter().map(|&mean| (0..tokens).map(|row| term(mean, row)).sum()).collect();
        self.sums.lock().unwrap_or_else(PoisonError::into_inner)[sample] = (tokens, sums);
    }

    /// After every sample has finished. A head tensor's divergence is measured. The rest is shared among the other
    /// tensors by how much each disturbs the stream.
    pub fn add_to(self, diff: &mut Diff) {
        let samples = self.sums.into_inner().unwrap_or_else(PoisonError::into_inner);
        let tokens: usize = samples.iter().map(|(tokens, _)| tokens).sum();
        let mean = |at: usize| samples.iter().map(|(_, sums)| sums[at]).sum::<f64>() / tokens as f64;
        let means: HashMap<_, _> = self.means.iter().enumerate().map(|(at, &key)| (key, mean(at))).collect();
        let (probes, ratio) = (&self.probes, |error, whole| means[&Mean::Ratio(error, whole)]);

        let divergence = |heads: Heads| means[&Mean::Divergence(heads)].max(0.0);
        let kld = divergence(self.whole);
        let rest = (kld - probes.heads.iter().map(|&(_, heads)| divergence(heads)).sum::<f64>()).max(0.0);
        let body = probes.modules.iter().flat_map(|module| module.tensor_errors.iter().map(move |own| (module, own)));
        let disturbance: f64 = body.clone().map(|(module, &(_, error))| ratio(error, module.stream)).sum();
        let mut effects = HashMap::<&str, Effect>::new();
        for (module, (name, error)) in body {
            let effect = effects.entry(name).or_default();
            let share = ratio(*error, module.stream) / disturbance.max(f64::MIN_POSITIVE);
            effect.estimated_kld += share * rest;
            effect.output_error = Some(ratio(*error, module.output).sqrt().max(effect.output_error.unwrap_or(0.0)));
        }
        for (name, heads) in &probes.heads {
            effects.entry(name).or_default().estimated_kld += divergence(*heads);
        }
        diff.tensors.iter_mut().for_each(|tensor| tensor.effect = effects.get(tensor.name.as_str()).copied());
        let harm = |tensor: &super::TensorDiff| tensor.effect.map_or(-1.0, |effect| effect.estimated_kld);
        diff.tensors.sort_by(|a, b| harm(b).total_cmp(&harm(a)));

        let modules = probes.modules.iter().map(|module| ModuleError {
            layer: module.layer,
            name: module.name,
            output_error: module.error.map_or(0.0, |error| ratio(error, module.output).sqrt()),
        });
        let layers = probes.layers.iter().enumerate().map(|(layer, own)| LayerError {
            layer,
            stream_error: ratio(own.error, own.stream).sqrt(),
            routing_changed: own.routes.map(|routes| means[&Mean::Differs(routes)]),
        });
        let [base_ppl, quant_ppl] = [self.whole.base, self.whole.tested].map(|tally| means[&Mean::Loss(tally)].exp());
        let (modules, layers) = (modules.collect(), layers.collect());
        diff.outputs = Some(Outputs { tokens, base_ppl, quant_ppl, kld, modules, layers });
    }
}
