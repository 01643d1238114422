//! Finds the floating-point numbers among a type's stored bytes, which are all that can make a weight non-finite.
//!
//! Their places come from the type's formula, so no type can have a scale that is decoded but not checked.

use fearless_simd::dispatch;

use super::formula::Float;
use super::scalar::{Scalar, half_to_f32};
use super::{Coding, WeightType};

/// A stored scale, or for a type without blocks, a stored value.
#[derive(Clone, Copy, Debug)]
pub struct Scale {
    pub value: f32,
    /// It scales a block's minimums, not its codes.
    pub of_minimum: bool,
    /// Counted within the interleaved group.
    pub row: usize,
    /// The first weight that it bears on; none for a row's header.
    pub column: Option<usize>,
    /// Its first byte, counted from the group's.
    pub offset: usize,
}

/// One scale of one row in a block.
pub(super) struct Site {
    float: Float,
    /// It is a half float in two adjacent bytes.
    whole: bool,
    of_minimum: bool,
    row: usize,
    weight: usize,
    offset: usize,
}

impl WeightType {
    /// Whether [`Self::for_each_scale`] visits anything. Integers are tables, and I2_S has only its tensor's scale.
    pub fn has_scales(&self) -> bool {
        match self.coding {
            Coding::Scalar(scalar) => scalar.is_float(),
            Coding::Blocks(_) => self.row_header > 0 || !self.sites().is_empty(),
        }
    }

    /// Whether values share scales, and are not stored each by itself.
    pub fn is_quantized(&self) -> bool {
        matches!(self.coding, Coding::Blocks(_))
    }

    /// Visits the scales of one interleaved group of rows. A float type may give, for each `span` values, only the
    /// largest magnitude, which is NaN if any of them is, and the place of the first.
    #[inline]
    pub fn for_each_scale(&self, group: &[u8], span: usize, mut visit: impl FnMut(Scale)) {
        let (headers, blocks) = group.split_at(self.interleave * self.row_header);
        if let Coding::Scalar(scalar) = self.coding {
            let span = if self.interleave == 1 { span } else { 1 };
            for (index, values) in blocks.chunks(span * scalar.bytes()).enumerate().filter(|_| scalar.is_float()) {
                let value = if span == 1 { scalar.read(values) } else { largest(scalar, values) };
                let (first, offset) = (index * span, index * span * scalar.bytes());
                let (row, block) = (first / self.block % self.interleave, first / self.block / self.interleave);
                let column = Some(block * self.block + first % self.block);
                visit(Scale { value, of_minimum: false, row, column, offset });
            }
            return;
        }
        if let Some(scalar) = self.header_scale() {
            for (row, header) in headers.chunks(self.row_header).enumerate() {
                let (value, offset) = (scalar.read(header), row * self.row_header);
                visit(Scale { value, of_minimum: false, row, column: None, offset });
            }
        }
        let (sites, stride) = (self.sites(), self.interleave * self.block_bytes);
        for &Site { ref float, whole, of_minimum, row, weight, offset } in sites {
            let scale = |index: usize, value| {
                let (column, offset) = (Some(index * self.block + weight), headers.len() + index * stride + offset);
                Scale { value, of_minimum, row, column, offset }
            };
            let blocks = blocks.chunks_exact(stride).enumerate();
            match float {
                _ if whole => blocks.for_each(|(index, block)| {
                    visit(scale(index, half_to_f32(u16::from_le_bytes([block[offset], block[offset + 1]]))));
                }),
                Float::Half(bits) => {
                    blocks.for_each(|(index, block)| visit(scale(index, half_to_f32(bits.read(block, weight)))));
                }
                Float::Table(numbers) => {
                    blocks.for_each(|(index, block)| visit(scale(index, numbers.table[usize::from(block[offset])])));
                }
                Float::Row => {}
            }
        }
    }

    fn sites(&self) -> &[Site] {
        self.sites.get_or_init(|| {
            let Coding::Blocks(formula) = self.coding else { return Vec::new() };
            let (formula, mut sites) = (formula(&self.layout), Vec::<Site>::new());
            let dmin = formula.minimum.iter().map(|(dmin, _)| (dmin, true));
            for (float, of_minimum) in [(&formula.d, false)].into_iter().chain(dmin) {
                let Some(piece) = float.bits().and_then(|bits| bits.pieces.last()) else { continue };
                for weight in (0..self.block).step_by(piece.each) {
                    let byte = piece.position(weight).expect("a scale is stored whole") / 8;
                    let (place, row_step) = self.layout.place(byte, self.interleave);
                    for (row, offset) in (0..self.interleave).map(|row| (row, place + row * row_step)) {
                        if sites.iter().all(|site| site.offset != offset) {
                            let (float, whole) = (float.clone(), piece.width == 16);
                            sites.push(Site { float, whole, of_minimum, row, weight, offset });
                        }
                    }
                }
            }
            sites
        })
    }
}

/// Without their signs, floats are ordered as their bits are, with NaN on top.
fn largest(scalar: Scalar, values: &[u8]) -> f32 {
    macro_rules! by_bits {
        ($word:ty) => {{
            let mut top = 0;
            for &value in values.as_chunks().0 {
                top = top.max(<$word>::from_le_bytes(value) & <$word>::MAX);
            }
            scalar.read(&top.to_le_bytes())
        }};
    }
    dispatch!(crate::simd::level(), _ => match scalar.bytes() {
        1 => by_bits!(i8),
        2 => by_bits!(i16),
        4 => by_bits!(i32),
        _ => by_bits!(i64),
    })
}
