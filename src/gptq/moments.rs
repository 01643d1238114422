//! Sums a product's Hessian, and its inputs' correlation with a drift, over a text. A back end does the multiplying.
//!
//! Both are products whose summed axis is the tokens. So the inputs are transposed, and take the place of the weights
//! of an ordinary [`Product`]. Both operands are rounded alike, which keeps the Hessian from being indefinite.

use std::collections::HashMap;
use std::ops::Range;

use anyhow::Result;
use rayon::prelude::*;

use super::Dense;
use crate::backend::{Buffer, Call, Device, Place, Watch};
use crate::gguf::Tensor;
use crate::program::*;
use crate::quant::WeightType;

/// Tokens in one product, at the least and at the most.
const DEPTHS: (usize, usize) = (64, 1024);
/// The Hessian is symmetric, so it is taken in panels of about this many columns, each only from its diagonal down.
const PANEL: usize = 512;
/// Tokens and columns that are transposed at a time.
const TILE: (usize, usize) = (16, 96);

/// One row of a product, as the quantized model has it.
#[derive(Clone, Copy)]
pub struct Token<'a> {
    pub input: &'a [f32],
    /// Some value in the base model, and the same in the quantized one. Both are empty if there is no drift.
    pub drift: [&'a [f32]; 2],
    /// Multiplies the input.
    pub weight: f32,
    /// Multiplies the drift.
    pub drift_weight: f32,
}

pub struct Moments {
    pub hessian: Dense,
    /// `[input][drift]`, for each half of the tokens.
    pub drift: [Dense; 2],
}

/// The device's memory and programs for inputs and drifts of given widths.
pub struct Gram<'a> {
    device: &'a Device,
    inputs: usize,
    depth: usize,
    /// `[inputs, then drifts][token]`.
    transposed: Vec<f32>,
    left: Buffer,
    panels: Vec<Panel>,
}

struct Panel {
    columns: Range<usize>,
    /// Step 0 starts the sums, and step 1 adds to them.
    program: Program,
    part: Part,
    batch: Batch,
    values: HashMap<Value, Buffer>,
    /// Stored and decoded weights, tables, scratch, peaks and bad rows.
    buffers: [Buffer; 6],
}

const LEFT: Value = Value(0);
const SUMS: Value = Value(1);

impl<'a> Gram<'a> {
    /// A call of [`Self::moments`] will have about `tokens`.
    pub fn new(device: &'a Device, inputs: usize, drifts: usize, tokens: usize) -> Result<Self> {
        let sizes = device.sizes();
        let (all, depth) = (inputs + drifts, (tokens / 2).next_power_of_two().clamp(DEPTHS.0, DEPTHS.1));
        let shape = Shape { rows: RowSet::All, width: depth, format: Format::Narrow };
        let left = device.allocate(all * sizes.row_bytes(shape))?;
        let width = inputs.div_ceil((inputs / PANEL).clamp(1, 8)).next_multiple_of(32);
        let panel = |start: usize| {
            let (columns, rows) = (start..inputs.min(start + width), all - start);
            // Only the shape of this tensor is used: its values are written to the device.
            let (dims, zeros) = (vec![depth, columns.len()], vec![0; size_of::<f32>() * depth * columns.len()]);
            let matrix = Matrix::of(Tensor::in_memory("activations", dims, WeightType::stored_as(0)?, &zeros)?);
            let step = |accumulate| {
                let (matrix, bias, gate, routing) = (matrix.clone(), None, None, None);
                let op = Op::Product(Product { input: LEFT, matrix, bias, gate, routing, output: SUMS, accumulate });
                Step { name: "hessian", layer: None, block: 0, op }
            };
            let sums = Shape { width: columns.len(), format: Format::Wide, ..shape };
            let program =
                Program { steps: vec![step(false), step(true)], shapes: vec![shape, sums], ..Program::default() };
            let (op, batch) = (&program.steps[0].op, Batch::chunk(&vec![0; rows + 1], rows));
            let (part, tables) = (op.part(&matrix, &(0..0)), sizes.batch_tables(&batch));
            let buffers = [
                device.allocate(part.stored_bytes().len())?,
                device.allocate(sizes.decoded_bytes(&part))?,
                device.allocate(tables.len())?,
                device.allocate(sizes.scratch_bytes(&program, op, rows, 0))?,
                device.allocate(Place::count(&program) * size_of::<u64>())?,
                device.allocate(rows * size_of::<u32>())?,
            ];
            device.write(&buffers[2], &tables)?;
            let own = left.slice(start * sizes.row_bytes(shape)..left.size());
            let values = [(LEFT, own), (SUMS, device.allocate(rows * sizes.row_bytes(sums))?)].into();
            anyhow::Ok(Panel { columns, program, part, batch, values, buffers })
        };
        let panels = (0..inputs).step_by(width).map(panel).collect::<Result<_>>()?;
        Ok(Self { device, inputs, depth, transposed: vec![0.0; all * depth], left, panels })
    }

    /// `goes_on` is called between products, and its error ends the work.
    pub fn moments(&mut self, tokens: &[Token], goes_on: &dyn Fn() -> Result<()>) -> Result<Moments> {
        let (inputs, drifts) = (self.inputs, self.transposed.len() / self.depth - self.inputs);
        let (mut hessian, mut drift) = (Dense::zeros(inputs, inputs), [0, 1].map(|_| Dense::zeros(inputs, drifts)));
        let halves: [&[Token]; 2] = tokens.split_at(tokens.len() / 2).into();
        for (half, drift) in halves.into_iter().zip(&mut drift).filter(|(half, _)| !half.is_empty()) {
            for (round, tokens) in half.chunks(self.depth).enumerate() {
                goes_on()?;
                self.multiply(tokens, usize::from(round > 0))?;
            }
            for Panel { columns, values, .. } in &self.panels {
                let (sums, below) = (self.device.read_values(&values[&SUMS], Format::Wide)?, inputs - columns.start);
                let sums = Dense::from_vec(columns.len(), below + drifts, sums);
                let mut own = hessian.view_range_mut(columns.clone(), columns.start..);
                own += sums.columns(0, below);
                drift.rows_range_mut(columns.clone()).copy_from(&sums.columns(below, drifts));
            }
        }
        hessian.fill_lower_triangle_with_upper_triangle();
        Ok(Moments { hessian, drift })
    }

    fn multiply(&mut self, tokens: &[Token], step: usize) -> Result<()> {
        let (device, depth) = (self.device, self.depth);
        let (inputs, drifts) = self.transposed.split_at_mut(self.inputs * depth);
        transpose(inputs, depth, tokens, |token, first, out| {
            out.iter_mut().zip(&token.input[first..]).for_each(|(out, x)| *out = token.weight * x);
        });
        transpose(drifts, depth, tokens, |token, first, out| {
            let pairs = token.drift[0][first..].iter().zip(&token.drift[1][first..]);
            out.iter_mut().zip(pairs).for_each(|(out, (base, own))| *out = token.drift_weight * (base - own));
        });
        device.write_values(&self.left, Format::Narrow, &self.transposed)?;
        for Panel { columns, program, part, batch, values, buffers } in &self.panels {
            let [stored, decoded, tables, scratch, peaks, bad_rows] = buffers;
            device.write(stored, bytemuck::cast_slice(&self.transposed[columns.start * depth..columns.end * depth]))?;
            device.decode(part, stored, decoded)?;
            // Nothing reads the watch: sums that are not finite make the factorisation fail.
            let (watch, constants) = (Watch { peaks, bad_rows, first_row: 0 }, &HashMap::new());
            let weights = std::slice::from_ref(decoded);
            device.run(&Call {
                program,
                step,
                batch,
                tables,
                values,
                constants,
                weights,
                slab: 0..0,
                scratch,
                watch,
            })?;
        }
        Ok(())
    }
}

/// Fills `[column][depth]` with the tokens' values, and zeros past the last. `read` gives a token's from a column on.
fn transpose(out: &mut [f32], depth: usize, tokens: &[Token], read: impl Fn(&Token, usize, &mut [f32]) + Sync) {
    out.par_chunks_mut(TILE.1 * depth).enumerate().for_each(|(index, out)| {
        let mut tile = [[0.0; TILE.1]; TILE.0];
        for start in (0..depth).step_by(TILE.0) {
            for (at, values) in tile.iter_mut().enumerate() {
                match tokens.get(start + at) {
                    Some(token) => read(token, index * TILE.1, values),
                    None => values.fill(0.0),
                }
            }
            for (out, column) in out.chunks_exact_mut(depth).zip(0..TILE.1) {
                out[start..start + TILE.0].iter_mut().zip(&tile).for_each(|(out, values)| *out = values[column]);
            }
        }
    });
}
