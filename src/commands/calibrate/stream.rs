//! A text on its way through a model, halted between two steps, with the values that later steps need on the host.
//!
//! It goes on by a run of the engine over a piece of the program, so any back end and placement serve.

use std::collections::{HashMap, HashSet};
use std::ops::Range;
use std::sync::OnceLock;

use anyhow::Result;

use crate::commands::{Model, Runner};
use crate::engine::{Exchange, Observer};
use crate::placement::{self, Plan};
use crate::program::{Op, Program, Sample, Step, Value};

/// For each value, each sample's rows.
pub(super) type Held = HashMap<Value, Vec<Vec<f32>>>;

/// What the runs of a calibration share. All samples have the same number of rows, and all rows are scored.
pub(super) struct Text<'a> {
    pub model: &'a Model,
    pub runner: &'a Runner<'a>,
    pub samples: &'a [Sample],
}

pub(super) struct Stream {
    pub program: Program,
    pub held: Held,
}

/// The values that steps from `start` on read, and that earlier ones have written.
pub(super) fn live(program: &Program, start: usize) -> HashSet<Value> {
    let written: HashSet<_> = program.steps[..start].iter().flat_map(|step| step.op.writes()).collect();
    program.steps[start..].iter().flat_map(|step| step.op.reads()).filter(|value| written.contains(value)).collect()
}

impl Stream {
    pub fn new(program: &Program) -> Self {
        Self { program: program.clone(), held: Held::new() }
    }

    /// Runs `steps`, and gives those of their results that later steps need. The stream stays where it is.
    pub fn peek(&self, text: &Text, steps: Range<usize>) -> Result<Held> {
        let (Text { model, runner, samples }, piece) = (text, self.piece(steps));
        let emitted =
            piece.steps.iter().filter_map(|step| if let Op::Emit(value) = step.op { Some(value) } else { None });
        let results = emitted.map(|value| (value, samples.iter().map(|_| OnceLock::new()).collect())).collect();
        let (settings, devices) = (&runner.settings.placement, runner.machine.capacities());
        let plan = &placement::plan(settings, devices, &model.file, piece, samples.to_vec())?;
        let carrier = Carrier { plan, held: &self.held, results };
        runner.run(model, plan, &carrier)?;
        let rows = |samples: Vec<OnceLock<_>>| samples.into_iter().filter_map(OnceLock::into_inner).collect();
        Ok(carrier.results.into_iter().map(|(value, samples)| (value, rows(samples))).collect())
    }

    pub fn advance(&mut self, text: &Text, steps: Range<usize>) -> Result<()> {
        self.held.extend(self.peek(text, steps.clone())?);
        let live = live(&self.program, steps.end);
        self.held.retain(|value, _| live.contains(value));
        Ok(())
    }

    /// The steps, with each held value fed just before its first use, and each result emitted just after its last
    /// change, so that neither takes a device's memory for longer than it must.
    fn piece(&self, steps: Range<usize>) -> Program {
        let (live, own) = (live(&self.program, steps.end), &self.program.steps[steps]);
        let (mut present, mut steps) = (HashSet::new(), Vec::new());
        for (at, step) in own.iter().enumerate() {
            let beside = |op| Step { name: "calibration.copy", op, ..*step };
            let is_last = |value: &Value| !own[at + 1..].iter().any(|later| later.op.writes().contains(value));
            steps.extend(step.op.reads().into_iter().filter(|&value| present.insert(value)).map(Op::Feed).map(beside));
            steps.push(step.clone());
            present.extend(step.op.writes());
            let results = step.op.writes().into_iter().filter(|value| live.contains(value) && is_last(value));
            steps.extend(results.map(Op::Emit).map(beside));
        }
        let Program { shapes, constants, layers, .. } = &self.program;
        Program { steps, shapes: shapes.clone(), constants: constants.clone(), layers: *layers }
    }
}

struct Carrier<'a> {
    plan: &'a Plan,
    held: &'a Held,
    results: HashMap<Value, Vec<OnceLock<Vec<f32>>>>,
}

impl Carrier<'_> {
    fn sample_length(&self, value: Value) -> usize {
        self.plan.samples[0].tokens.len() * self.plan.program.shape(value).width
    }
}

impl Observer for Carrier<'_> {
    fn emit(&self, from: &Exchange, values: &[f32]) -> Result<()> {
        let samples = &self.results[&from.value][from.samples.clone()];
        for (sample, values) in samples.iter().zip(values.chunks(self.sample_length(from.value))) {
            sample.get_or_init(|| values.to_vec());
        }
        Ok(())
    }

    fn feed(&self, to: &Exchange, values: &mut [f32]) -> Result<()> {
        let samples = &self.held[&to.value][to.samples.clone()];
        values.chunks_mut(self.sample_length(to.value)).zip(samples).for_each(|(out, held)| out.copy_from_slice(held));
        Ok(())
    }
}
