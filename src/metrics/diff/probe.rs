//! Builds the one program that measures what each of a quant's tensors does to a text.
//!
//! It runs the base block by block. After each block come its variants: the same steps on the base's own inputs, with
//! one tensor, or all, taken from the quant. A variant repeats only the steps that its tensors reach. The whole quant
//! runs alongside, on its own inputs.
//!
//! No step here overwrites a value: one that works in place gets a copy. So a variant finds every input as it was.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::sync::Arc;

use anyhow::{Result, ensure};

use super::Diff;
use crate::arch::Model;
use crate::gguf::{ModelFile, Tensor};
use crate::program::*;

/// The emitted values, all of scored rows, by what they show.
#[derive(Debug, Default)]
pub struct Probes {
    pub(super) modules: Vec<Module>,
    pub(super) layers: Vec<Layer>,
    /// The base's head with each of the quant's tensors in turn.
    pub(super) heads: Vec<(String, Heads)>,
    /// The whole quant.
    pub(super) whole: Option<Heads>,
}

/// The outputs of a [`Contrast`] with the base.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Heads {
    pub tested: Value,
    pub base: Value,
    pub gap: Value,
}

/// The embedding, a mixer or a feed-forward block. Errors are differences from the base.
#[derive(Debug)]
pub(super) struct Module {
    pub layer: Option<usize>,
    pub name: &'static str,
    /// What the base's module adds to the stream, and the stream after that.
    pub output: Value,
    pub stream: Value,
    pub error: Option<Value>,
    pub tensor_errors: Vec<(String, Value)>,
}

#[derive(Debug)]
pub(super) struct Layer {
    pub stream: Value,
    pub error: Value,
    /// The base's and the quant's.
    pub routes: Option<[Value; 2]>,
}

/// From a model's own values to their latest versions in the new program.
type Names = HashMap<Value, Value>;

impl Probes {
    /// Both models must be described with `all_rows`.
    pub fn build(base: &Model, quant: &Model, quant_file: &ModelFile, diff: &Diff) -> Result<(Program, Self)> {
        let outline = |model: &Model| {
            let width = model.program.shape(model.layer_ends[0].1).width;
            let (architecture, layers, tokens) = (&model.architecture, model.program.layers, model.vocabulary);
            format!("{architecture} with {layers} layers of width {width} and {tokens} tokens")
        };
        let (first, second) = (outline(base), outline(quant));
        ensure!(first == second, "the base is {first}, but the quant is {second}");
        let constants = [&base.program.constants[..], &quant.program.constants].concat();
        let differing = diff.tensors.iter().filter(|tensor| !tensor.error.is_identical());
        let mut writer = Writer {
            program: Program { constants, layers: base.program.layers, ..Program::default() },
            place: (None, 0),
            base: &base.program,
            quant_file,
            differing: differing.map(|tensor| tensor.name.as_str()).collect(),
            base_head: None,
            probes: Self::default(),
        };
        let (mut base_names, mut quant_names) = (Names::new(), Names::new());
        let ends = |model: &Model| [0].into_iter().chain(model.layer_ends.iter().map(|(step, _)| step + 1)).collect();
        let (base_ends, quant_ends): (Vec<_>, Vec<_>) = (ends(base), ends(quant));
        for layer in 0..=base.program.layers {
            let part = |model: &Model, ends: &[usize]| {
                let steps = &model.program.steps;
                // The last step emits the tally.
                steps[ends[layer]..ends.get(layer + 1).map_or(steps.len() - 1, |&end| end)].to_vec()
            };
            let (base_steps, quant_steps) = (part(base, &base_ends), part(quant, &quant_ends));
            for block in base_steps.chunk_by(|a, b| a.block == b.block) {
                writer.base_block(block, &mut base_names);
            }
            for block in quant_steps.chunk_by(|a, b| a.block == b.block) {
                writer.next_block(block[0].layer);
                for mut step in block.iter().cloned() {
                    step.op.constants_mut().into_iter().for_each(|id| id.0 += base.program.constants.len());
                    writer.repeat(&quant.program, step, &Names::new(), &mut quant_names);
                }
            }
            if layer == base.program.layers {
                writer.probes.whole = Some(writer.contrast());
            } else {
                let routes = |steps: &[Step], names: &Names| {
                    steps
                        .iter()
                        .find_map(|step| if let Op::Route(op) = &step.op { Some(names[&op.output]) } else { None })
                };
                let routes = routes(&base_steps, &base_names).zip(routes(&quant_steps, &quant_names));
                let routes = routes.map(<[Value; 2]>::from);
                let routes = routes.map(|pair| pair.map(|routes| writer.emit(routes)));
                let stream = base_names[&base.layer_ends[layer].1];
                let error = writer.emit_difference(quant_names[&quant.layer_ends[layer].1], stream);
                let stream = writer.emit(stream);
                writer.probes.layers.push(Layer { stream, error, routes });
            }
        }
        Ok((writer.program, writer.probes))
    }
}

struct Writer<'a> {
    program: Program,
    /// The layer and block of the next step.
    place: (Option<usize>, usize),
    base: &'a Program,
    quant_file: &'a ModelFile,
    differing: HashSet<&'a str>,
    /// Set once the base has come that far.
    base_head: Option<Score>,
    probes: Probes,
}

impl Writer<'_> {
    /// Each variant is a block of its own, so that its matrices are decoded apart from the others'.
    fn next_block(&mut self, layer: Option<usize>) {
        self.place = (layer, self.place.1 + 1);
    }

    fn push(&mut self, name: &'static str, op: Op) {
        self.program.steps.push(Step { name, layer: self.place.0, block: self.place.1, op });
    }

    fn sum(&mut self, [first, second]: [Value; 2], factor: f32) -> Value {
        let (output, function) = (self.program.new_value(self.program.shape(first)), Function::Sum(factor));
        self.push(
            "diff.sum",
            Op::Pointwise(Pointwise { first, second: Some(second), function, output, accumulate: false }),
        );
        output
    }

    fn scored(&mut self, input: Value) -> Value {
        let shape = self.program.shape(input);
        if shape.rows == RowSet::Scored {
            return input;
        }
        let output = self.program.new_value(Shape { rows: RowSet::Scored, ..shape });
        self.push("diff.select", Op::Select { input, output });
        output
    }

    fn emit(&mut self, value: Value) -> Value {
        let value = self.scored(value);
        self.push("diff.emit", Op::Emit(value));
        value
    }

    fn emit_difference(&mut self, value: Value, from: Value) -> Value {
        let (value, from) = (self.scored(value), self.scored(from));
        let negated = self.sum([from; 2], -0.5);
        let difference = self.sum([value, negated], 1.0);
        self.emit(difference)
    }

    fn take_score(&mut self) -> Score {
        let Some(Step { op: Op::Score(score), .. }) = self.program.steps.pop() else { unreachable!("a head ends so") };
        score
    }

    /// Turns the score that was just written into its contrast with the base's.
    fn contrast(&mut self) -> Heads {
        let (tested, base) = (self.take_score(), self.base_head.clone().expect("the base comes first"));
        let shape = self.program.shape(tested.output);
        let base = Score { output: self.program.new_value(shape), ..base };
        let output = self.program.new_value(Shape { width: Gap::WIDTH, ..shape });
        let values = [tested.output, base.output, output];
        self.push("head.score", Op::Contrast(Box::new(Contrast { tested, base, output })));
        let [tested, base, gap] = values.map(|value| self.emit(value));
        Heads { tested, base, gap }
    }

    /// Appends a step of `source`. It reads the versions in `own`, or else in `inherited`, and adds its results to `own`.
    fn repeat(&mut self, source: &Program, mut step: Step, inherited: &Names, own: &mut Names) {
        let latest = |value: Value| (value, *own.get(&value).unwrap_or_else(|| &inherited[&value]));
        let mut names: Names = step.op.reads().into_iter().map(latest).collect();
        for value in step.op.writes() {
            let fresh = match names.get(&value) {
                Some(&old) => self.sum([old; 2], 0.5),
                None => self.program.new_value(source.shape(value)),
            };
            names.insert(value, fresh);
            own.insert(value, fresh);
        }
        step.op.values_mut().into_iter().for_each(|value| *value = names[value]);
        self.push(step.name, step.op);
    }

    fn base_block(&mut self, block: &[Step], names: &mut Names) {
        self.next_block(block[0].layer);
        let mut inputs: Vec<Names> = Vec::new();
        // The result is what the block last adds to the stream; failing that, the embedding or the tally.
        let adds = block.iter().rposition(|step| step.op.reads().contains(&step.op.writes()[0]));
        let end = adds.or_else(|| block.iter().position(|step| matches!(step.op, Op::Embed(_) | Op::Score(_))));
        let result = block[end.unwrap_or(0)].op.writes()[0];
        let before = names.get(&result).copied();
        for step in block {
            inputs.push(step.op.reads().into_iter().map(|value| (value, names[&value])).collect());
            self.repeat(self.base, step.clone(), &Names::new(), names);
        }
        let Some(end) = end else { return };
        let (steps, after) = (&block[..=end], names[&result]);
        let tensors = steps.iter().flat_map(|step| self.tensors_of(&step.op));
        let tensors: BTreeSet<_> = tensors.filter(|name| self.differing.contains(name.as_str())).collect();
        if matches!(block[end].op, Op::Score(_)) {
            self.base_head = Some(self.take_score());
            for name in tensors {
                self.variant(steps, &inputs, |other| other == name);
                let heads = self.contrast();
                self.probes.heads.push((name, heads));
            }
            return;
        }
        let stream = self.emit(after);
        let output = before.map_or(stream, |before| self.emit_difference(after, before));
        let mut error_with = |swap: &dyn Fn(&str) -> bool| {
            let changed = *self.variant(steps, &inputs, swap).get(&result)?;
            Some(self.emit_difference(changed, after))
        };
        let alone = |name: &String| Some((name.clone(), error_with(&|other| other == name)?));
        let tensor_errors: Vec<_> = tensors.iter().filter_map(alone).collect();
        let error = match tensor_errors[..] {
            [] => None,
            [(_, only)] => Some(only),
            _ => error_with(&|name| tensors.contains(name)),
        };
        let name = block[end].name.split('.').next().unwrap_or_default();
        self.probes.modules.push(Module { layer: block[0].layer, name, output, stream, error, tensor_errors });
    }

    fn tensors_of(&self, op: &Op) -> Vec<String> {
        let constants = op.constants().into_iter().filter_map(|id| self.base.constants[id.0].tensor());
        let matrices: Vec<_> = op.clone().tables_mut().into_iter().map(|matrix| matrix.tensor.name.clone()).collect();
        constants.map(|tensor| tensor.name.clone()).chain(matrices).collect()
    }

    /// Appends the steps that change when the tensors that `swap` picks are the quant's, and gives their results.
    fn variant(&mut self, steps: &[Step], inputs: &[Names], swap: impl Fn(&str) -> bool) -> Names {
        self.next_block(steps[0].layer);
        let (file, mut own) = (self.quant_file, Names::new());
        let swapped = |tensor: &Arc<Tensor>| file.tensor(&tensor.name).filter(|_| swap(&tensor.name)).cloned();
        for (mut step, inputs) in steps.iter().cloned().zip(inputs) {
            let mut changed = inputs.keys().any(|value| own.contains_key(value));
            for matrix in step.op.tables_mut() {
                let Some(tensor) = swapped(&matrix.tensor) else { continue };
                let scale = super::weights::scale_of(file, &tensor).cloned();
                (matrix.tensor, matrix.scale, changed) = (tensor, scale, true);
            }
            for id in step.op.constants_mut() {
                let mut constant = self.base.constants[id.0].clone();
                let (Constant::Tensor(slot, _) | Constant::Rope(RopeTable { divisors: Some(slot), .. })) =
                    &mut constant
                else {
                    continue;
                };
                let Some(tensor) = swapped(slot) else { continue };
                (*slot, *id, changed) = (tensor, ConstantId(self.program.constants.len()), true);
                self.program.constants.push(constant);
            }
            if changed {
                self.repeat(self.base, step, inputs, &mut own);
            }
        }
        own
    }
}
