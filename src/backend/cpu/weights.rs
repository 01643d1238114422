//! Weights on their way from the file's types to the product's strips.
//!
//! A dense matrix is packed once and serves many batches. An expert serves few rows, so writing its strips to memory
//! and reading them back would cost more than using them: it stays in its stored form, and each task decodes the
//! outputs that it is about to use into its own cache.

use std::ops::Range;

use anyhow::Result;
use rayon::prelude::*;

use super::kernel::Kernel;
use super::memory::{self, Local, Reading};
use super::pack::Layout;
use super::{Arithmetic, vector};
use crate::backend::{Buffer, Element};
use crate::program::Part;
use crate::quant::Rows;

fn stays_stored(part: &Part) -> bool {
    part.matrix.experts > 1
}

pub fn decoded_bytes(arithmetic: Arithmetic, part: &Part) -> usize {
    if stays_stored(part) {
        return part.stored_bytes().len();
    }
    4 * arithmetic.kernel_for(&part.matrix).layouts(part.matrix.inputs()).1.size_of(part.outputs.len())
}

pub fn decode(arithmetic: Arithmetic, part: &Part, stored: &Buffer, to: &Buffer) -> Result<()> {
    let (stored, to) = (memory::read::<u8>(stored)?, to.slice(0..decoded_bytes(arithmetic, part)));
    if stays_stored(part) {
        memory::copy(&stored[..to.size()], &mut memory::write(&to)?);
        return Ok(());
    }
    let decoder = Decoder::new(arithmetic, part.clone());
    let lanes = decoder.layout.lanes;
    memory::write::<f32>(&to)?.par_chunks_mut(decoder.layout.size()).enumerate().for_each(|(index, strip)| {
        decoder.pack(&stored, 0, index * lanes..part.outputs.len().min((index + 1) * lanes), strip);
    });
    Ok(())
}

struct Decoder {
    part: Part,
    layout: Layout,
    factors: Vec<f32>,
    element: Element,
}

impl Decoder {
    fn new(arithmetic: Arithmetic, part: Part) -> Self {
        let layout = arithmetic.kernel_for(&part.matrix).layouts(part.matrix.inputs()).1;
        let element = if part.matrix.exact { Element::F32 } else { arithmetic.narrow };
        Self { layout, factors: part.matrix.factors(), element, part }
    }

    /// Packs `outputs`, counted from the part's first, of one expert.
    fn pack(&self, stored: &[u8], expert: usize, outputs: Range<usize>, strips: &mut [f32]) {
        let (matrix, depth) = (&self.part.matrix, self.layout.depth);
        let columns = matrix.tensor.columns();
        let rows = Rows { kind: matrix.tensor.kind, columns, bytes: stored, scale: self.factors[expert] };
        let first_stored = self.part.stored_rows().start;
        let decode = |row: usize, out: &mut [f32]| {
            rows.decode(expert * matrix.expert_rows() + matrix.runs.row(row) - first_stored, out);
            vector::round(out, self.element);
        };
        if matrix.transposed {
            let (mut row, mut values) = (Local::new(columns), Local::new(outputs.len() * depth));
            for run in outputs.start / columns..outputs.end.div_ceil(columns) {
                for input in 0..depth {
                    decode(run * depth + input, &mut row);
                    for output in outputs.start.max(run * columns)..outputs.end.min((run + 1) * columns) {
                        values[(output - outputs.start) * depth + input] = row[output - run * columns];
                    }
                }
            }
            return self.layout.pack_all(outputs.len(), |output| &values[output * depth..][..depth], strips);
        }
        let mut values = Local::new(4 * depth);
        for index in (0..outputs.len().next_multiple_of(self.layout.lanes)).step_by(4) {
            for (lane, out) in values.chunks_exact_mut(depth).enumerate() {
                decode(self.part.outputs.start + (outputs.start + index + lane).min(outputs.end - 1), out);
            }
            self.layout.pack([0, 1, 2, 3].map(|lane| &values[lane * depth..][..depth]), strips, index);
        }
    }
}

/// What [`decode`] left in a buffer.
pub struct Weights<'a> {
    decoder: Decoder,
    bytes: Reading<'a, u8>,
    pub kernel: Kernel,
}

pub enum Strips<'a> {
    Packed(&'a [f32]),
    Fresh(Local),
}

impl std::ops::Deref for Strips<'_> {
    type Target = [f32];

    fn deref(&self) -> &[f32] {
        match self {
            Self::Packed(strips) => strips,
            Self::Fresh(strips) => strips,
        }
    }
}

impl<'a> Weights<'a> {
    pub fn new(arithmetic: Arithmetic, part: Part, buffer: &'a Buffer) -> Result<Self> {
        let kernel = arithmetic.kernel_for(&part.matrix);
        Ok(Self { decoder: Decoder::new(arithmetic, part), bytes: memory::read(buffer)?, kernel })
    }

    pub fn depth(&self) -> usize {
        self.decoder.layout.depth
    }

    pub fn outputs(&self) -> usize {
        self.decoder.part.outputs.len()
    }

    /// Whether [`Self::strips`] decodes each time.
    pub fn is_stored(&self) -> bool {
        stays_stored(&self.decoder.part)
    }

    /// The strips of `outputs`, which starts at a whole strip.
    pub fn strips(&self, expert: usize, outputs: Range<usize>) -> Strips<'_> {
        let layout = self.decoder.layout;
        if !self.is_stored() {
            let bytes = 4 * layout.size_of(outputs.start)..4 * layout.size_of(outputs.end);
            return Strips::Packed(bytemuck::cast_slice(&self.bytes[bytes]));
        }
        let mut strips = Local::new(layout.size_of(outputs.len()));
        self.decoder.pack(&self.bytes, expert, outputs, &mut strips);
        Strips::Fresh(strips)
    }
}
