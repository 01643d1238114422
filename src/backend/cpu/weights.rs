//! Weights on their way from the file's types to the product's strips.
//!
//! A dense matrix is packed once and serves many batches. An expert, or any matrix in a short run, serves few rows, so
//! writing its strips to memory and reading them back would cost more than using them: it stays in its stored form, and
//! each task decodes the segment that it is about to use into its own cache. From the mapped file it is not even copied.

use std::array::from_fn;
use std::ops::Range;

use anyhow::Result;

use super::kernel::{Kernel, Multiplication, Operand};
use super::memory::{self, HostMemory, Local, Reading};
use super::pack::Layout;
use super::team::Team;
use super::{Arithmetic, vector};
use crate::backend::{Buffer, Element};
use crate::program::Part;
use crate::quant::{Panel, Rows};
use crate::simd::{LANES, vectors};

/// For no more rows, and no fewer weights for each, decoding again costs less than filling memory with strips.
const FEW_ROWS: usize = 4096;
const WEIGHTS_A_ROW: usize = 1024;
/// What a task copies.
const COPY_BYTES: usize = 1 << 18;
/// A stored part is followed by a word that says whether it was copied.
const FLAG_BYTES: usize = 4;

fn stays_stored(Part { matrix, .. }: &Part) -> bool {
    let is_brief = matrix.rows_served <= FEW_ROWS.min(matrix.inputs() * matrix.outputs() / WEIGHTS_A_ROW);
    matrix.experts > 1 || is_brief && !matrix.transposed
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
    let (layout, lanes) = (decoder.layout, decoder.layout.lanes);
    team.each(memory::write::<f32>(&to)?.chunks_mut(layout.strips(lanes)).enumerate(), |(index, out)| {
        let outputs = index * lanes..part.outputs.len().min((index + 1) * lanes);
        if part.matrix.transposed {
            return decoder.pack_transposed(&stored, outputs, out);
        }
        let strip = decoder.strip(&stored, 0, outputs);
        (0..layout.segments()).for_each(|segment| strip.pack(segment, None, (layout, segment), out));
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

    /// An expert's stored rows, and where each of its chosen rows is among them.
    fn rows<'a>(&'a self, bytes: &'a [u8], expert: usize) -> (Rows<'a>, impl Fn(usize) -> usize) {
        let (matrix, first_stored) = (&self.part.matrix, self.part.stored_rows().start);
        let rows =
            Rows { kind: matrix.tensor.kind, columns: matrix.tensor.columns(), bytes, scale: self.factors[expert] };
        (rows, move |row| expert * matrix.expert_rows() + matrix.runs.row(row) - first_stored)
    }

    /// `outputs` count from the part's first.
    fn strip<'a>(&'a self, stored: &'a [u8], expert: usize, outputs: Range<usize>) -> Strip<'a> {
        let (rows, place) = self.rows(stored, expert);
        let row = |output: usize| place(self.part.outputs.start + (outputs.start + output).min(outputs.end - 1));
        let panels = vectors(outputs.len()).map(|first| rows.panel(|lane| row(first + lane))).collect();
        Strip { decoder: self, panels, count: outputs.len() }
    }

    /// Here a stored row has one input's weights for a run of outputs.
    fn pack_transposed(&self, stored: &[u8], outputs: Range<usize>, out: &mut [f32]) {
        let ((rows, place), layout) = (self.rows(stored, 0), self.layout);
        let (columns, run_size) = (rows.columns, layout.depth * rows.columns);
        let runs = outputs.start / columns..outputs.end.div_ceil(columns);
        let mut values = Local::new(runs.len() * run_size);
        rows.decode_chosen(|row| place(runs.start * layout.depth + row), &mut values);
        vector::round(&mut values, self.element);
        for segment in 0..layout.segments() {
            layout.pack_strips(segment, outputs.len(), out, |first, out| {
                let output = |lane: usize| (outputs.start + first + lane).min(outputs.end - 1);
                let starts: [_; LANES] =
                    from_fn(|lane| (output(lane) / columns - runs.start) * run_size + output(lane) % columns);
                for (input, out) in layout.values(segment).zip(out) {
                    *out = starts.map(|start| values[start + input * columns]);
                }
            });
        }
    }
}

/// The stored rows of one strip.
struct Strip<'a> {
    decoder: &'a Decoder,
    panels: Vec<Panel<'a>>,
    count: usize,
}

impl Strip<'_> {
    /// Packs a segment as the given one of `layout`. Meanwhile it fetches the next, which after the last is in `later`.
    fn pack(&self, segment: usize, later: Option<&Self>, (layout, place): (Layout, usize), out: &mut [f32]) {
        let whole = self.decoder.layout;
        let (later, next) = if segment + 1 < whole.segments() { (Some(self), segment + 1) } else { (later, 0) };
        layout.pack_strips(place, self.count, out, |first, values| {
            if let Some(panel) = later.and_then(|later| later.panels.get(first / LANES)) {
                panel.prefetch(whole.values(next));
            }
            self.panels[first / LANES].decode(whole.values(segment).start, values);
            vector::round(values.as_flattened_mut(), self.decoder.element);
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

    /// Whether [`Self::multiply`] decodes each time.
    pub fn is_stored(&self) -> bool {
        stays_stored(&self.decoder.part)
    }

    /// Multiplies `left` by `outputs`, which start at a whole strip. The rest is as in a [`Multiplication`].
    pub fn multiply(
        &self,
        left: Operand,
        (expert, outputs): (usize, Range<usize>),
        (sums, stride): (&mut [f32], usize),
        destinations: &[*const f32],
    ) {
        let (layout, part) = (self.decoder.layout, &self.decoder.part);
        if !self.is_stored() {
            let words =
                bytemuck::cast_slice(&self.bytes[4 * layout.strips(outputs.start)..4 * layout.strips(outputs.end)]);
            let job = Multiplication::new(left, Operand { words, layout, count: outputs.len() }, sums, stride);
            return self.kernel.multiply(Multiplication { destinations, ..job });
        }
        let stored = if self.in_file { &part.matrix.tensor.bytes()[part.stored_bytes()] } else { &self.bytes };
        let strip = |first: usize| self.decoder.strip(stored, expert, first..outputs.end.min(first + layout.lanes));
        let mut strips = outputs.clone().step_by(layout.lanes).map(strip).peekable();
        let (mut words, mut column) = (Local::new(layout.alone(0).strips(layout.lanes)), 0);
        while let Some(strip) = strips.next() {
            let destinations: Vec<_> = destinations.iter().map(|start| start.wrapping_add(column)).collect();
            for segment in 0..layout.segments() {
                strip.pack(segment, strips.peek(), (layout.alone(segment), 0), &mut words);
                let right = Operand { words: &words, layout: layout.alone(segment), count: strip.count };
                let job = Multiplication::new(left, right, &mut sums[column..], stride);
                self.kernel.multiply(Multiplication {
                    segments: segment..segment + 1,
                    destinations: &destinations,
                    ..job
                });
            }
            column += layout.lanes;
        }
    }
}
