//! How a GPU stores values, decoded weights and scratch at each precision.
//!
//! Decoded weights are `[expert][output][input]`, with the outputs padded. Nothing writes the padding, and nothing reads
//! the sums that come of it.

use super::tables::Tables;
use crate::backend::{ALIGNMENT, Element, Precision, Sizes};
use crate::program::{Batch, ConstantId, Format, Matrix, Op, Part, Product, Program, Tally, VOCABULARY_STEP};

/// The slots, or rows, and the rows of weights that one block of our products multiplies at a time.
pub const TILE_ROWS: usize = 128;
pub const TILE_OUTPUTS: usize = 256;

/// Rows whose logits for one step of the vocabulary exist at a time: 32 MiB, which a large L2 cache holds.
pub const LOGIT_ROWS: usize = 4096;

/// With a side of this length, experts on Hopper are faster for first having their rows copied into the order of the tiles.
/// On an H100 that held at 7168, and not at 2048.
pub const LONG_SIDE: usize = 5120;

/// With this padding cuBLASLt always sees a matrix for tensor cores, even where there is one output.
pub fn padded(outputs: usize) -> usize {
    outputs.next_multiple_of(16)
}

/// The most tiles that the slots of a slab of experts can fill.
pub fn most_tiles(rows: usize, chosen: usize, slab: usize) -> usize {
    rows * chosen.min(slab) / TILE_ROWS + slab
}

#[derive(Clone, Copy)]
pub struct Layout {
    pub precision: Precision,
}

impl Layout {
    pub fn narrow(self) -> Element {
        match self.precision {
            Precision::Auto | Precision::Bf16 => Element::Bf16,
            Precision::F16 => Element::F16,
            Precision::Fine | Precision::F32 => Element::F32,
        }
    }

    pub fn operand(self, matrix: &Matrix) -> Element {
        if matrix.exact { Element::F32 } else { self.narrow() }
    }

    /// How the sums of one matrix of a dense product are stored: narrow if rounding is the next thing to happen to them.
    pub fn sums(self, program: &Program, product: &Product, bias: Option<ConstantId>) -> Element {
        let rounded = product.gate.is_some() || program.shape(product.output).format == Format::Narrow;
        if rounded && bias.is_none() { self.operand(&product.matrix) } else { Element::F32 }
    }

    /// Whether the main sums of a dense product go straight to its output.
    pub fn sums_in_place(self, program: &Program, product: &Product) -> bool {
        let output = program.shape(product.output);
        !product.accumulate
            && output.width == padded(output.width)
            && self.sums(program, product, product.bias) == self.element(output.format)
    }

    /// Whether Hopper copies the rows of these experts before it multiplies them.
    pub fn arranges(self, matrix: &Matrix) -> bool {
        self.narrow() == Element::Bf16 && matrix.inputs().max(matrix.outputs()) >= LONG_SIDE
    }

    /// The bytes of each array that an operation keeps in scratch.
    pub fn scratch(self, program: &Program, op: &Op, rows: usize, slab: usize) -> Vec<usize> {
        match op {
            Op::Product(product @ Product { routing: Some(routing), matrix, .. }) => {
                let (tiles, bytes) = (most_tiles(rows, routing.chosen, slab), self.narrow().bytes());
                let products = if product.accumulate { rows * routing.chosen * matrix.outputs() * bytes } else { 0 };
                let arranged = if self.arranges(matrix) { tiles * TILE_ROWS * matrix.inputs() * bytes } else { 0 };
                // First a cache line for each expert's counter, its list of slots, and the tiles of `schedule.cuh`.
                vec![128 * slab, 4 * slab * rows, 16 * (tiles + 2), products, arranged]
            }
            Op::Product(product) => {
                let bytes = |bias| rows * padded(product.matrix.outputs()) * self.sums(program, product, bias).bytes();
                let main = if self.sums_in_place(program, product) { 0 } else { bytes(product.bias) };
                vec![main, product.gate.as_ref().map_or(0, |gate| bytes(gate.bias))]
            }
            Op::Score(_) | Op::Contrast(_) => {
                let logits = 4 * rows.min(LOGIT_ROWS) * padded(slab.min(VOCABULARY_STEP));
                let may_fuse = matches!(op, Op::Score(_)) && self.narrow() == Element::Bf16;
                let tallies = if may_fuse { rows * slab.div_ceil(TILE_OUTPUTS) * size_of::<Tally>() } else { 0 };
                vec![logits.max(tallies); op.matrices().len()]
            }
            _ => vec![],
        }
    }
}

impl Sizes for Layout {
    fn arithmetic(&self) -> &'static str {
        match self.precision {
            Precision::Auto | Precision::Bf16 => "bf16",
            Precision::F16 => "f16",
            Precision::Fine => "tf32",
            Precision::F32 => "f32",
        }
    }

    fn element(&self, format: Format) -> Element {
        if format == Format::Wide { Element::F32 } else { self.narrow() }
    }

    fn decoded_bytes(&self, part: &Part) -> usize {
        part.experts.len() * padded(part.outputs.len()) * part.matrix.inputs() * self.operand(&part.matrix).bytes()
    }

    fn scratch_bytes(&self, program: &Program, op: &Op, rows: usize, slab: usize) -> usize {
        self.scratch(program, op, rows, slab).iter().map(|bytes| bytes.next_multiple_of(ALIGNMENT)).sum()
    }

    fn batch_tables(&self, batch: &Batch) -> Vec<u8> {
        Tables::bytes(batch)
    }

    fn best_rows(&self, op: &Op) -> usize {
        match op {
            // Each expert's last tile is half empty on average, so it should have many.
            Op::Product(Product { routing: Some(_), .. }) => 32768,
            // The host looks up each batch's distinct tokens while the GPU waits, and small batches repeat most of them.
            Op::Embed(_) => 1 << 18,
            _ => 16384,
        }
    }

    /// Few experts fill a GPU only with many rows, and each slab is one more pass over the output.
    fn best_slab_bytes(&self) -> usize {
        12 << 30
    }
}
