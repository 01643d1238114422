//! A second opinion: the CPU does a device's operation again, on the same input and from the file's own weights.

use std::sync::Arc;

use anyhow::Result;

use super::{Cause, Fault, Scene};
use crate::backend::{Device, Precision, Stepped, Stepper, Values};
use crate::engine::{Hardware, Machine};
use crate::placement::{CPU, Capacity};
use crate::program::{Batch, Op, Program, RowSet, Tally, Value};

/// The CPU, also behind virtual devices, promises the same bits.
const SAME_ARITHMETIC: f64 = 1e-4;
const GPU_IN_F32: f64 = 1e-3;
/// A row of BF16 results is off by about 0.004.
const GPU_IN_16_BITS: f64 = 0.05;
/// Logits are judged against at least this size, because their error does not shrink with them.
const LOGIT_SCALE: f32 = 10.0;

pub(super) struct Witness {
    /// It has no taps.
    device: Arc<Device>,
    precision: Precision,
}

/// A row of an operation in which a device and the witness differ by more than rounding explains.
#[derive(Clone, Debug, thiserror::Error)]
#[error("a device and the CPU disagree")]
pub struct Disagreement {
    pub(super) step: usize,
    /// The token's row: in its batch, or through all samples of a run.
    pub(super) row: usize,
    /// Relative; infinite if the device's row is not finite.
    error: f64,
    tolerance: f64,
}

/// The token that a row of `value` belongs to.
pub(super) fn token_row(program: &Program, batch: &Batch, value: Value, row: usize) -> usize {
    if program.shape(value).rows == RowSet::Scored { batch.scored[row].row } else { row }
}

impl Witness {
    pub fn new(precision: Precision, hardware: &Hardware) -> Result<Self> {
        Ok(Self { device: Machine::cpu(precision, hardware.threads)?.device(CPU)?, precision })
    }

    pub fn stepper<'a>(&'a self, program: &'a Program, batch: &'a Batch) -> Stepper<'a> {
        Stepper::new(&self.device, program, batch)
    }

    /// Holds what the device `of` wrote against the witness's result. Where that is not finite itself, nothing is judged.
    pub fn judge(
        &self,
        of: &Capacity,
        (program, batch, step): (&Program, &Batch, usize),
        found: &Values,
        expected: &Stepped,
    ) -> Option<Disagreement> {
        let op = &program.steps[step].op;
        let value = *op.writes().first().filter(|_| expected.bad_rows.is_empty())?;
        let tolerance = match self.precision {
            _ if !of.gpu => SAME_ARITHMETIC,
            Precision::F32 => GPU_IN_F32,
            _ => GPU_IN_16_BITS,
        };
        let width = program.shape(value).width;
        let rows = found[&value].chunks(width).zip(expected.outputs[&value].chunks(width));
        let errors = rows.map(|(found, expected)| match op {
            Op::Route(route) if found[..route.chosen] != expected[..route.chosen] => 1.0,
            Op::Route(route) => relative_error(&found[route.chosen..], &expected[route.chosen..]),
            _ if op.is_head() => relative_error(&logits(found), &logits(expected)),
            _ => relative_error(found, expected),
        });
        // Another exponential may break a near tie between two experts the other way.
        let excused = usize::from(of.gpu && matches!(op, Op::Route(_)));
        let (row, error) = errors.enumerate().filter(|&(_, error)| error > tolerance).nth(excused)?;
        Some(Disagreement { step, row: token_row(program, batch, value, row), error, tolerance })
    }
}

/// What a loss is made of. The top token is left out, since rounding decides between near ties.
fn logits(tally: &[f32]) -> [f32; 3] {
    let Tally { max, sum, target, .. } = bytemuck::cast_slice(tally)[0];
    [max + sum.ln(), target, LOGIT_SCALE]
}

/// Over the places where `expected` is finite: a slab leaves the others unwritten. It is never NaN.
fn relative_error(found: &[f32], expected: &[f32]) -> f64 {
    let (mut error, mut size) = (0.0, f64::MIN_POSITIVE);
    for (&found, &expected) in found.iter().zip(expected).filter(|(_, expected)| expected.is_finite()) {
        error += (f64::from(found) - f64::from(expected)).powi(2);
        size += f64::from(expected).powi(2);
    }
    if error.is_finite() { (error / size).sqrt().min(f64::MAX) } else { f64::INFINITY }
}

impl Disagreement {
    pub(super) fn evidence(&self) -> String {
        let Self { error, tolerance, .. } = self;
        if error.is_finite() {
            format!(
                "its result differs from the CPU's on the same input by {error:.1e} of its size; rounding explains \
                 {tolerance:.0e} at most"
            )
        } else {
            "its result is not finite, and the CPU's on the same input is".into()
        }
    }

    /// For a row that is counted through all samples.
    pub fn fault(&self, scene: &Scene) -> Fault {
        let (sample, row) = scene.plan.samples.locate(self.row);
        let mut fault = scene.fault_at(sample, self.step, row);
        fault.headline = format!("a device gave a wrong result in chunk {}, token {row}", (scene.chunk)(sample));
        fault.blaming_device([self.evidence()])
    }
}

impl Fault {
    pub(super) fn blaming_device(self, evidence: impl IntoIterator<Item = String>) -> Self {
        let name = self.device.clone().unwrap_or_default();
        let advice = if name == "CPU" {
            "The CPU or its memory is at fault, not the file. Check clocks, cooling and memory. If another machine does \
             the same, it is a bug in gperplexity: please report it."
                .into()
        } else {
            format!(
                "{name} is at fault, not the file. Leave it out with --device, and check its clocks, power, cooling and \
                 riser. If every GPU does the same, it is a bug in gperplexity: please report it, and use -ngl 0 \
                 meanwhile."
            )
        };
        self.blaming(Cause::Device, evidence, advice)
    }
}
