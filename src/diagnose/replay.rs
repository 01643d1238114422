//! Replays a chunk one operation at a time, to tell a device, the precision and the model apart. The weights that it
//! uses have passed the scan.
//!
//! 1. The chunk runs again on its own devices. If it is now finite, a device differs when repeated.
//! 2. The CPU does the failing operation on the same input. If that is finite, the device is wrong.
//! 3. The CPU runs the chunk in F32. If that is not finite, the model is at fault.
//! 4. Else the precision overflowed, unless nothing is near F16's limit and an earlier result was finite but wrong.

use std::collections::HashMap;

use anyhow::Result;

use super::extremes::culprit;
use super::witness::{Disagreement, Witness, token_row};
use super::{Cause, Fault, Scene, largest, magnitude, place};
use crate::backend::{F16_MAX, Precision, Stepped, Stepper, Values};
use crate::engine::{Exchange, Hardware, NonFinite, Observer};
use crate::program::{Batch, Op, Program, RowSet};

/// From here on, rounding may decide whether a value overflows F16.
const NEAR_F16_MAX: f32 = 0.98 * F16_MAX;
/// No value of a working model comes near this.
const RUNAWAY: f32 = 1e10;

pub struct Replay<'a> {
    pub scene: Scene<'a>,
    pub hardware: &'a Hardware,
    /// Supplies what the program is fed.
    pub observer: &'a dyn Observer,
    pub bad: NonFinite,
    /// Hears of each step. Its error gives the replay up.
    pub progress: &'a dyn Fn(f64) -> Result<()>,
}

/// The first step of a pass that was not finite.
struct Failure {
    step: usize,
    row: usize,
    inputs: Values,
    outputs: Values,
}

fn peak(stepped: &Stepped) -> f32 {
    stepped.peaks.iter().flatten().fold(0.0, |top, &(peak, _)| peak.max(top))
}

impl Replay<'_> {
    pub fn verdict(&self) -> Fault {
        self.examine().unwrap_or_else(|error| {
            let evidence = [format!("not known, because the replay failed: {error:#}")];
            let advice = "The weights up to here are sound. Try this chunk with --precision f32, and with -ngl 0.";
            self.scene.fault_of(&self.bad).blaming(Cause::Unknown, evidence, advice.into())
        })
    }

    fn program(&self) -> &Program {
        &self.scene.plan.program
    }

    fn batch(&self) -> &Batch {
        &self.scene.plan.samples[self.bad.sample]
    }

    fn examine(&self) -> Result<Fault> {
        let (program, batch, precision) = (self.program(), self.batch(), self.hardware.precision);
        let Some(failure) = self.walk(self.bad.place.step() + 1, |step, values| self.as_planned(step, values))? else {
            return Ok(self.unrepeatable());
        };
        let witness = Witness::new(precision, self.hardware)?;
        let second = witness.stepper(program, batch).step(failure.step, &failure.inputs)?;
        let is_close_call = precision == Precision::F16 && peak(&second) > NEAR_F16_MAX;
        if self.first_bad_row(failure.step, &second).is_none() && !is_close_call {
            let evidence = "its result is not finite when repeated either, and the CPU's on the same input is finite";
            return Ok(self.fault_at(failure.step, failure.row).blaming_device([evidence.into()]));
        }

        // What comes after a feed also rests on another model's values.
        let is_later_feed = |step: &usize| matches!(program.steps[*step].op, Op::Feed(_));
        let end = (failure.step..program.steps.len()).find(is_later_feed).unwrap_or(program.steps.len());
        let (exact, mut peaks) = (Witness::new(Precision::F32, self.hardware)?, vec![0.0; end]);
        let in_f32 = self.walk(end, |step, values| {
            let stepped = match &program.steps[step].op {
                // A cache type is a choice of precision too.
                Op::Round(_) => Stepped::default(),
                _ => exact.stepper(program, batch).step(step, values)?,
            };
            peaks[step] = peak(&stepped);
            Ok(stepped)
        })?;
        if let Some(failure) = in_f32 {
            return Ok(self.model(&failure, &peaks));
        }
        self.overflow(&failure, peaks[failure.step], &witness)
    }

    fn fault_at(&self, step: usize, row: usize) -> Fault {
        self.scene.fault_at(self.bad.sample, step, row)
    }

    fn as_planned(&self, step: usize, values: &Values) -> Result<Stepped> {
        let device = self.scene.machine.device(self.scene.plan.device_of(self.bad.sample, step))?;
        Stepper::new(&device, self.program(), self.batch()).step(step, values)
    }

    /// Runs the steps before `end` with `run`, and stops at the first that is not finite.
    fn walk(&self, end: usize, mut run: impl FnMut(usize, &Values) -> Result<Stepped>) -> Result<Option<Failure>> {
        let (steps, mut values) = (&self.program().steps[..end], Values::new());
        let reads = steps.iter().enumerate().flat_map(|(at, step)| step.op.reads().into_iter().map(move |v| (v, at)));
        let last_read: HashMap<_, _> = reads.collect();
        for (step, own) in steps.iter().enumerate() {
            (self.progress)(step as f64 / end as f64)?;
            if let Op::Feed(value) = own.op {
                let (shape, sample) = (self.program().shape(value), self.bad.sample);
                let mut rows = vec![0.0; self.batch().rows(shape.rows) * shape.width];
                self.observer.feed(&Exchange { step, value, samples: sample..sample + 1 }, &mut rows)?;
                values.insert(value, rows);
                continue;
            }
            let stepped = run(step, &values)?;
            if let Some(row) = self.first_bad_row(step, &stepped) {
                return Ok(Some(Failure { step, row, inputs: values, outputs: stepped.outputs }));
            }
            values.extend(stepped.outputs);
            values.retain(|value, _| last_read.get(value).is_some_and(|&last| last > step));
        }
        Ok(None)
    }

    /// A device that is in doubt is not taken at its word: the output is looked at too.
    fn first_bad_row(&self, step: usize, stepped: &Stepped) -> Option<usize> {
        let program = self.program();
        let seen = program.steps[step].op.writes().first().and_then(|&value| {
            let at = stepped.outputs.get(&value)?.iter().position(|x| !x.is_finite())?;
            Some(token_row(program, self.batch(), value, at / program.shape(value).width))
        });
        stepped.bad_rows.first().map(|&(row, _)| row).into_iter().chain(seen).min()
    }

    fn unrepeatable(&self) -> Fault {
        let (Scene { plan, machine, .. }, step) = (self.scene, self.bad.place.step());
        let source = step.checked_sub(1).map(|before| plan.device_of(self.bad.sample, before));
        let handed = source.filter(|&source| source != self.bad.device).map(|source| {
            let name = &machine.capacities()[source].name;
            format!("its input had just come from {name}, so that device and the link are in doubt too")
        });
        let evidence = ["the chunk is finite here when it is repeated on the same devices".into()];
        self.scene.fault_of(&self.bad).blaming_device(evidence.into_iter().chain(handed))
    }

    /// The fault at a failure, with the tensor and expert that bear most on it, and the largest weight and input.
    fn located(&self, failure: &Failure) -> (Fault, Option<f32>, f32) {
        let (program, mut fault) = (self.program(), self.fault_at(failure.step, failure.row));
        let op = &program.steps[failure.step].op;
        let row = match program.shape(op.writes()[0]).rows {
            RowSet::All => failure.row,
            RowSet::Scored => self.batch().scored.iter().position(|own| own.row == failure.row).unwrap_or(0),
        };
        let culprit = culprit(program, op, row, &failure.inputs, &failure.outputs);
        let mut constants = op.constants().into_iter().filter_map(|id| program.constants[id.0].tensor());
        let constant = constants.find(|tensor| largest(&tensor.to_f32()) > NEAR_F16_MAX);
        if let Some(tensor) = culprit.as_ref().map(|own| &own.matrix.tensor).or(constant) {
            fault.evidence.push(("tensor", format!("{} ({})", tensor.name.escape_debug(), tensor.kind.name)));
            (fault.tensor, fault.expert) = (Some(tensor.name.clone()), culprit.as_ref().and_then(|own| own.expert));
        }
        let inputs = op.reads().into_iter().take(if op.matrices().is_empty() { usize::MAX } else { 1 });
        (fault, culprit.map(|own| own.weight), inputs.map(|value| largest(&failure.inputs[&value])).fold(0.0, f32::max))
    }

    /// `peaks` has each step's largest magnitude.
    fn model(&self, failure: &Failure, peaks: &[f32]) -> Fault {
        let (fault, weight, input) = self.located(failure);
        let weight = weight.map_or(String::new(), |weight| format!(", and its weights {}", magnitude(weight)));
        let evidence = [
            "the stored weights are finite, and the result is not, even in F32 on the CPU".into(),
            format!("the op's input is finite, and reaches {}{weight}", magnitude(input)),
        ];
        let origin = self.program().steps[..failure.step].iter().zip(peaks).find(|&(_, &peak)| peak > RUNAWAY);
        let origin = origin.map(|(step, &peak)| {
            format!("values first run away in {}, where they reach {}", place(step.name, step.layer), magnitude(peak))
        });
        let advice = "The model itself diverges, so no precision or device will help. Score the file that it was made \
                      from; if that is finite, `gperplexity diff` shows which tensors differ. Check any --override-kv \
                      and rope flags too.";
        fault.blaming(Cause::Model, evidence.into_iter().chain(origin), advice.into())
    }

    fn overflow(&self, failure: &Failure, true_peak: f32, witness: &Witness) -> Result<Fault> {
        let ((fault, weight, input), precision) = (self.located(failure), self.hardware.precision);
        let beyond = |size: f32| precision == Precision::F16 && size > NEAR_F16_MAX;
        let limit = format!("and F16 ends at {F16_MAX}");
        let for_others = "Tell the model's users: engines that hold this in F16 will fail in the same way.";
        let default = format!("Leave out --precision f16: the default cannot overflow here. {for_others}");
        let (evidence, advice) = match (&self.program().steps[failure.step].op, weight) {
            (Op::Round(_), _) if input > NEAR_F16_MAX => (
                format!("the cached values reach {}, and the cache type cannot hold that", magnitude(input)),
                format!("Use -ctk bf16 -ctv bf16, or leave those flags out. {for_others}"),
            ),
            (_, Some(weight)) if beyond(weight) => (format!("a weight is {}, {limit}", magnitude(weight)), default),
            _ if beyond(true_peak) => (format!("its values reach {}, {limit}", magnitude(true_peak)), default),
            _ => {
                if let Some(wrong) = self.first_disagreement(failure.step, witness)? {
                    let later = &self.program().steps[failure.step];
                    let mut fault = self.fault_at(wrong.step, wrong.row);
                    fault.headline = self.fault_at(failure.step, failure.row).headline;
                    let effect = format!("that made {} non-finite", place(later.name, later.layer));
                    return Ok(fault.blaming_device([wrong.evidence(), effect]));
                }
                (format!("its values reach {} in F32", magnitude(true_peak)), "Use --precision f32.".into())
            }
        };
        let evidence = [evidence, "in F32 the whole chunk is finite".into()];
        Ok(fault.blaming(Cause::Overflow, evidence, format!("The file is sound; the precision overflowed. {advice}")))
    }

    fn first_disagreement(&self, end: usize, witness: &Witness) -> Result<Option<Disagreement>> {
        let (Scene { plan, machine, .. }, mut first) = (self.scene, None);
        self.walk(end, |step, values| {
            let found = self.as_planned(step, values)?;
            if first.is_none() {
                let expected = witness.stepper(self.program(), self.batch()).step(step, values)?;
                let device = &machine.capacities()[plan.device_of(self.bad.sample, step)];
                first = witness.judge(device, (self.program(), self.batch(), step), &found.outputs, &expected);
            }
            Ok(found)
        })?;
        Ok(first)
    }
}
