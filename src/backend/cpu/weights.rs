//! Weights on their way from the file's types to the product's strips.
//!
//! A dense matrix is packed once and serves many batches. An expert serves few rows, so writing its strips to memory
//! and reading them back would cost more than using them: it stays in its stored form, and each task decodes the
//! outputs that it is about to use into its own cache. Experts in the mapped file are not even copied.

use std::ops::Range;

use anyhow::Result;

use super::kernel::{Kernel, Operand};
use super::memory::{self, HostMemory, Local, Reading};
use super::pack::Layout;
use super::team::Team;
use super::{Arithmetic, vector};
use crate::backend::{Buffer, Element};
use crate::program::Part;
use crate::quant::Rows;
use crate::simd::prefetch;

/// What a task copies.
const COPY_BYTES: usize = 1 << 18;
/// A stored part is followed by a word that says whether it was copied.
const FLAG_BYTES: usize = 4;
/// How many rows ahead stored bytes are fetched.
const ROWS_AHEAD: usize = 4;

fn stays_stored(part: &Part) -> bool {
    part.matrix.experts > 1
}

pub fn decoded_bytes(arithmetic: Arithmetic, part: &Part) -> usize {
    if stays_stored(part) {
        return part.stored_bytes().len().next_multiple_of(FLAG_BYTES) + FLAG_BYTES;
    }
    4 * arithmetic.kernel_for(&part.matrix).layout(part.matrix.inputs()).strips(part.outputs.len())
}

pub fn decode(team: &Team, arithmetic: Arithmetic, part: &Part, stored: &Buffer, to: &Buffer) -> Result<()> {
    let is_mapped = matches!(stored.memory(), Some((HostMemory::Mapped(_), _)));
    let (stored, to) = (memory::read::<u8>(stored)?, to.slice(0..decoded_bytes(arithmetic, part)));
    if stays_stored(part) {
        let (from, mut to) =
            (if is_mapped { &[] } else { &stored[..part.stored_bytes().len()] }, memory::write::<u8>(&to)?);
        *to.last_mut().expect("it has the flag") = u8::from(!is_mapped);
        team.each(to.chunks_mut(COPY_BYTES).zip(from.chunks(COPY_BYTES)), |(to, from)| {
            to[..from.len()].copy_from_slice(from)
        });
        return Ok(());
    }
    let decoder = Decoder::new(arithmetic, part.clone());
    let lanes = decoder.layout.lanes;
    team.each(memory::write::<f32>(&to)?.chunks_mut(decoder.layout.strips(lanes)).enumerate(), |(index, strip)| {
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
        let layout = arithmetic.kernel_for(&part.matrix).layout(part.matrix.inputs());
        let element = if part.matrix.exact { Element::F32 } else { arithmetic.narrow };
        Self { layout, factors: part.matrix.factors(), element, part }
    }

    /// Packs `outputs`, counted from the part's first, of one expert.
    fn pack(&self, stored: &[u8], expert: usize, outputs: Range<usize>, strips: &mut [f32]) {
        let (matrix, layout, depth) = (&self.part.matrix, self.layout, self.layout.depth);
        let columns = matrix.tensor.columns();
        let rows = Rows { kind: matrix.tensor.kind, columns, bytes: stored, scale: self.factors[expert] };
        let (first_stored, row_bytes) = (self.part.stored_rows().start, rows.kind.row_bytes(columns));
        let decode = |row: usize, out: &mut [f32]| {
            let row = expert * matrix.expert_rows() + matrix.runs.row(row) - first_stored;
            let later = stored.as_ptr().wrapping_add((row + ROWS_AHEAD) * row_bytes);
            (0..row_bytes).step_by(64).for_each(|at| prefetch(later.wrapping_add(at).cast()));
            rows.decode(row, out);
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
            return layout
                .pack_strips(outputs.len(), strips, |output, row| layout.pack_row(&values[output * depth..], row));
        }
        let mut values = Local::new(depth);
        layout.pack_strips(outputs.len(), strips, |output, row| {
            decode(self.part.outputs.start + outputs.start + output, &mut values);
            layout.pack_row(&values, row);
        });
    }
}

/// What [`decode`] left in a buffer.
pub struct Weights<'a> {
    decoder: Decoder,
    bytes: Reading<'a, u8>,
    in_file: bool,
    pub kernel: Kernel,
}

impl<'a> Weights<'a> {
    pub fn new(arithmetic: Arithmetic, part: Part, buffer: &'a Buffer) -> Result<Self> {
        let (kernel, bytes) = (arithmetic.kernel_for(&part.matrix), memory::read(buffer)?);
        let in_file = stays_stored(&part) && bytes[decoded_bytes(arithmetic, &part) - 1] == 0;
        Ok(Self { decoder: Decoder::new(arithmetic, part), bytes, in_file, kernel })
    }

    pub fn layout(&self) -> Layout {
        self.decoder.layout
    }

    pub fn outputs(&self) -> usize {
        self.decoder.part.outputs.len()
    }

    /// Whether [`Self::with_strips`] decodes each time.
    pub fn is_stored(&self) -> bool {
        stays_stored(&self.decoder.part)
    }

    /// Calls `multiply` with the strips of `outputs`, which starts at a whole strip.
    pub fn with_strips(&self, expert: usize, outputs: Range<usize>, multiply: impl FnOnce(Operand)) {
        let (layout, count) = (self.decoder.layout, outputs.len());
        if !self.is_stored() {
            let bytes = 4 * layout.strips(outputs.start)..4 * layout.strips(outputs.end);
            return multiply(Operand { words: bytemuck::cast_slice(&self.bytes[bytes]), layout, count });
        }
        let (part, mut strips) = (&self.decoder.part, Local::new(layout.strips(count)));
        let stored = if self.in_file { &part.matrix.tensor.bytes()[part.stored_bytes()] } else { &self.bytes };
        self.decoder.pack(stored, expert, outputs, &mut strips);
        multiply(Operand { words: &strips, layout, count });
    }
}
