//! Runs single steps of a program on one device, with every value on the host.
//!
//! It is slow and plain: nothing stays on the device between steps. That lets one step be repeated, or given to another
//! device with the very same input, which is what self-checks and replays need.

use std::collections::HashMap;
use std::ops::Range;

use anyhow::{Context, Result};

use super::{Buffer, Call, Device, Place, Site, Watch};
use crate::program::{Batch, Op, Part, Program, Value};

/// Values as F32, row after row.
pub type Values = HashMap<Value, Vec<f32>>;

pub struct Stepper<'a> {
    pub device: &'a Device,
    pub program: &'a Program,
    pub batch: &'a Batch,
    /// The most decoded bytes of experts or of the head at one time.
    pub slab_bytes: usize,
}

/// What one step wrote and reported.
#[derive(Clone, Debug, Default)]
pub struct Stepped {
    pub outputs: Values,
    /// For each [`Site`], the largest finite magnitude and its row, if the step reported any.
    pub peaks: [Option<(f32, usize)>; 2],
    /// The rows that were not finite, in order, each with the first site where it was not.
    pub bad_rows: Vec<(usize, Site)>,
}

impl<'a> Stepper<'a> {
    pub fn new(device: &'a Device, program: &'a Program, batch: &'a Batch) -> Self {
        Self { device, program, batch, slab_bytes: (device.limit / 8).min(64 << 20) }
    }

    /// Runs every step, and returns every value as it last was.
    pub fn run_all(&self) -> Result<Values> {
        let mut values = Values::new();
        for step in 0..self.program.steps.len() {
            values.extend(self.step(step, &values)?.outputs);
        }
        Ok(values)
    }

    /// Runs one step on `inputs`, which has at least what the step reads. An emit or a feed does nothing.
    pub fn step(&self, step: usize, inputs: &Values) -> Result<Stepped> {
        self.slabs(step, inputs, self.all_slabs(&self.program.steps[step].op))
    }

    /// The same for some slabs only. An output starts as it is in `inputs`, if it is there.
    pub fn slabs(
        &self,
        step: usize,
        inputs: &Values,
        slabs: impl IntoIterator<Item = Range<usize>>,
    ) -> Result<Stepped> {
        let &Self { device, program, batch, .. } = self;
        let (op, sizes) = (&program.steps[step].op, device.sizes());
        if let Op::Emit(_) | Op::Feed(_) = op {
            return Ok(Stepped::default());
        }
        let mut values = HashMap::new();
        for value in op.writes().into_iter().chain(op.reads()) {
            let shape = program.shape(value);
            values.insert(value, device.allocate(batch.rows(shape.rows) * sizes.row_bytes(shape))?);
        }
        for value in op.reads().into_iter().chain(op.writes().into_iter().filter(|value| inputs.contains_key(value))) {
            let input =
                inputs.get(&value).with_context(|| format!("step {step} reads {value:?}, which does not exist"))?;
            device.write_values(&values[&value], program.shape(value).format, input)?;
        }
        let constant =
            |id: crate::program::ConstantId| Ok((id, self.put(&program.constants[id.0].values(batch.longest()))?));
        let constants = op.constants().into_iter().map(constant).collect::<Result<_>>()?;
        let (mut peaks, mut bad_rows) = (vec![0u64; Place::count(program)], vec![0u32; batch.tokens.len()]);
        let watch = Watch { peaks: &self.put(&peaks)?, bad_rows: &self.put(&bad_rows)?, first_row: 0 };
        let tables = &self.put(&sizes.batch_tables(batch))?;

        for slab in slabs {
            let weights = &match op {
                Op::Embed(op) => vec![self.put(&op.table.look_up(&batch.distinct_tokens().0, op.columns.clone()))?],
                _ => op
                    .matrices()
                    .into_iter()
                    .map(|matrix| self.decode(&op.part(matrix, &slab)))
                    .collect::<Result<_>>()?,
            };
            let rows = batch.tokens.len().max(batch.scored.len());
            let scratch = &device.allocate(sizes.scratch_bytes(program, op, rows, slab.len()))?;
            let (values, constants) = (&values, &constants);
            device.run(&Call { program, step, batch, tables, values, constants, weights, slab, scratch, watch })?;
        }

        device.read(watch.peaks, bytemuck::cast_slice_mut(&mut peaks))?;
        device.read(watch.bad_rows, bytemuck::cast_slice_mut(&mut bad_rows))?;
        let read = |value: Value| Ok((value, device.read_values(&values[&value], program.shape(value).format)?));
        let bad = bad_rows.into_iter().enumerate().filter(|&(_, word)| word != 0);
        Ok(Stepped {
            outputs: op.writes().into_iter().map(read).collect::<Result<_>>()?,
            peaks: [Site::Sums, Site::Output].map(|site| Watch::peak(peaks[Place::new(step, site).0 as usize])),
            bad_rows: bad.map(|(row, word)| (row, Place(!word).site())).collect(),
        })
    }

    fn put<T: bytemuck::Pod>(&self, items: &[T]) -> Result<Buffer> {
        let buffer = self.device.allocate(size_of_val(items))?;
        self.device.write(&buffer, bytemuck::cast_slice(items))?;
        Ok(buffer)
    }

    fn all_slabs(&self, op: &Op) -> Vec<Range<usize>> {
        let Some((count, step)) = op.slabs() else { return std::iter::once(0..0).collect() };
        let least = op.matrices().into_iter().map(|matrix| op.part(matrix, &(0..step.min(count))));
        let size =
            step * (self.slab_bytes / least.map(|part| self.device.sizes().decoded_bytes(&part)).sum::<usize>()).max(1);
        (0..count).step_by(size).map(|start| start..count.min(start + size)).collect()
    }

    fn decode(&self, part: &Part) -> Result<Buffer> {
        let stored = self.put(&part.matrix.tensor.bytes()[part.stored_bytes()])?;
        let decoded = self.device.allocate(self.device.sizes().decoded_bytes(part))?;
        self.device.decode(part, &stored, &decoded)?;
        Ok(decoded)
    }
}
