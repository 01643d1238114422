//! Tells where an engine that holds values in F16 would overflow, from the magnitudes that a run saw.

use std::collections::{HashMap, HashSet};
use std::fmt;

use serde::Serialize;

use super::scan::Finding;
use super::{Scene, list, magnitude, place};
use crate::backend::{F16_MAX, Site};
use crate::engine::Peak;
use crate::program::{Op, Program, Value};

const LISTED: usize = 8;

/// The largest magnitude of one operation, which is beyond F16.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Overflow {
    pub layer: Option<usize>,
    pub op: &'static str,
    pub max: f32,
    /// Where that magnitude first occurs; none if it is a weight's.
    pub chunk: Option<usize>,
    pub token: Option<usize>,
}

/// Other engines also multiply routers in F32.
fn is_f16_elsewhere(op: &Op) -> bool {
    matches!(op, Op::Attention(_)) || op.matrices().iter().any(|matrix| !matrix.exact)
}

/// What products multiply, and attention's queries, keys and values.
fn operands(program: &Program) -> HashSet<Value> {
    let ops = program.steps.iter().map(|step| &step.op).filter(|op| is_f16_elsewhere(op));
    ops.flat_map(|op| op.reads().into_iter().take(if let Op::Attention(_) = op { 4 } else { 1 })).collect()
}

/// In the order of execution. An operation's values count before its weights.
pub fn overflows(scene: &Scene, peaks: &[Peak], findings: &[Finding]) -> Vec<Overflow> {
    let program = &scene.plan.program;
    let (operands, mut by_step) = (operands(program), HashMap::<usize, &Peak>::new());
    for peak in peaks.iter().filter(|peak| peak.magnitude > F16_MAX) {
        let op = &program.steps[peak.place.step()].op;
        let is_held = match peak.place.site() {
            Site::Sums => is_f16_elsewhere(op),
            Site::Output => !matches!(op, Op::Select { .. }) && operands.contains(&op.writes()[0]),
        };
        if is_held && by_step.get(&peak.place.step()).is_none_or(|other| peak.magnitude > other.magnitude) {
            by_step.insert(peak.place.step(), peak);
        }
    }
    let weights: HashMap<_, _> = findings.iter().filter_map(|own| Some((&own.tensor, own.largest?))).collect();
    let steps = program.steps.iter().enumerate().filter_map(|(index, step)| {
        let (layer, op) = (step.layer, step.name);
        if let Some(peak) = by_step.get(&index) {
            let (chunk, token) = (Some((scene.chunk)(peak.sample)), Some(peak.row));
            return Some(Overflow { layer, op, max: peak.magnitude, chunk, token });
        }
        let matrices = step.op.matrices().into_iter().filter(|matrix| !matrix.exact);
        let max = matrices.filter_map(|matrix| weights.get(&matrix.tensor.name).copied()).reduce(f32::max)?;
        Some(Overflow { layer, op, max, chunk: None, token: None })
    });
    steps.collect()
}

impl Overflow {
    /// What a publisher should be told, if anything.
    pub fn warning(all: &[Self]) -> Option<String> {
        let places = list(all.iter().map(Self::to_string), all.len(), LISTED, "\n  ");
        let advice = "An engine that holds them in F16 will give NaN, as --precision f16 does here.";
        (!all.is_empty()).then(|| format!("values pass {F16_MAX}, the largest of F16:\n  {places}\n{advice}"))
    }
}

impl fmt::Display for Overflow {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        write!(out, "{}: {}", place(self.op, self.layer), magnitude(self.max))?;
        match self.chunk.zip(self.token) {
            Some((chunk, token)) => write!(out, ", in chunk {chunk}, token {token}"),
            None => write!(out, ", in its weights"),
        }
    }
}
