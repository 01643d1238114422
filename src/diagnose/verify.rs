//! `--verify`: while a run goes, the CPU does some of each device's calls again.
//!
//! These are the run's own calls, with the weights as they were uploaded and decoded, so a card that is only wrong
//! under load has no quiet retrial in which to pass.

use std::collections::HashMap;
use std::sync::Mutex;

use anyhow::Result;

use super::witness::Witness;
use crate::backend::{Call, Values};
use crate::engine::{Hardware, Tap, Tapped};
use crate::placement::Capacity;
use crate::program::{Batch, Op, RowSet, Sequence, Value};

/// Of each step on each device, the calls numbered 1, 8, 64, … are checked.
const SPACING: usize = 8;
/// A dense product's rows are independent, so these few stand for all.
const PRODUCT_ROWS: usize = 64;

pub struct Verifier {
    witness: Witness,
    devices: Vec<Capacity>,
    /// By device and step.
    calls: Mutex<HashMap<(String, usize), usize>>,
}

impl Verifier {
    pub fn new(hardware: &Hardware, devices: &[Capacity]) -> Result<Self> {
        Ok(Self {
            witness: Witness::new(hardware.precision, hardware)?,
            devices: devices.into(),
            calls: Mutex::default(),
        })
    }

    /// How many calls were checked since it was last asked. The next run starts afresh.
    pub fn take_count(&self) -> usize {
        let calls = std::mem::take(&mut *self.calls.lock().expect("nothing panics under this lock"));
        calls.into_values().map(|count| 1 + count.ilog(SPACING) as usize).sum()
    }

    fn is_due(&self, device: &str, step: usize) -> bool {
        let mut calls = self.calls.lock().expect("nothing panics under this lock");
        let count = calls.entry((device.into(), step)).or_default();
        *count += 1;
        SPACING.pow(count.ilog(SPACING)) == *count
    }
}

/// The start of a call's batch, which no later row bears on.
fn probe(call: &Call) -> Batch {
    let is_dense = !call.weights.is_empty() && call.op().matrices().iter().all(|matrix| matrix.experts == 1);
    let most = if is_dense { PRODUCT_ROWS } else { usize::MAX };
    let mut rows = call.batch.sequences[0].rows.end;
    if call.shape(call.op().writes()[0]).rows == RowSet::All {
        rows = rows.min(most);
    } else if let Some(first) = call.batch.scored.first() {
        // A task's context has no scored row, so its first candidate comes along.
        rows = call.batch.sequences.iter().map(|own| own.rows.end).find(|&end| end > first.row).unwrap_or(rows);
    }
    let cut = |own: &Sequence| Sequence { prefix: own.prefix.clone(), rows: own.rows.start..own.rows.end.min(rows) };
    Batch {
        tokens: call.batch.tokens[..rows].to_vec(),
        sequences: call.batch.sequences.iter().take_while(|own| own.rows.start < rows).map(cut).collect(),
        scored: call.batch.scored.iter().take_while(|scored| scored.row < rows).take(most).copied().collect(),
    }
}

impl Tap for Verifier {
    fn run(&self, on: Tapped, call: &Call) -> Result<()> {
        let device = self.devices.iter().find(|device| device.name == on.name);
        let Some(device) = device.filter(|_| self.is_due(on.name, call.step)) else { return on.backend.run(call) };
        let (op, batch) = (call.op(), probe(call));
        let read = |value: Value| {
            let shape = call.shape(value);
            let rows = call.buffer(value).slice(0..batch.rows(shape.rows) * on.backend.sizes().row_bytes(shape));
            Ok((value, on.backend.read_values(&rows, shape.format)?))
        };
        // A later slab of the head continues what earlier ones wrote.
        let continued = if op.is_head() && call.slab.start > 0 { op.writes() } else { vec![] };
        let mut inputs: Values = op.reads().into_iter().chain(continued).map(read).collect::<Result<_>>()?;
        on.backend.run(call)?;
        let found = Values::from([read(op.writes()[0])?]);
        if let Op::Product(product) = op {
            inputs.entry(product.output).or_insert_with(|| vec![f32::NAN; found[&product.output].len()]);
        }
        let expected = self.witness.stepper(call.program, &batch).slabs(call.step, &inputs, [call.slab.clone()])?;
        match self.witness.judge(device, (call.program, &batch, call.step), &found, &expected) {
            Some(mut disagreement) => {
                disagreement.row += call.watch.first_row as usize;
                Err(disagreement.into())
            }
            None => Ok(()),
        }
    }
}
