//! The one formula of which every block type is a case:
//!
//! ```text
//! weight = sign * (d * factor * scale) * (value + shift) - dmin * min
//! ```
//!
//! All of it is F32, multiplied from the left, which reproduces the bits of the formats' own decoders.

use super::bits::Bits;

/// Stored bits, and what each pattern of them stands for.
#[derive(Clone)]
pub(super) struct Numbers {
    pub bits: Bits,
    pub table: Vec<f32>,
}

impl Numbers {
    pub fn constant(value: f32) -> Self {
        Self { bits: Bits::default(), table: vec![value] }
    }

    /// The number to add to a code, if the table does no more than that.
    pub fn offset(&self) -> Option<f32> {
        let first = self.table[0];
        self.table.iter().enumerate().all(|(code, &value)| value == first + code as f32).then_some(first)
    }
}

/// Where a block's floating-point scale comes from.
#[derive(Clone)]
pub(super) enum Float {
    Half(Bits),
    Table(Numbers),
    /// The row's header.
    Row,
}

impl Float {
    pub fn bits(&self) -> Option<&Bits> {
        match self {
            Self::Half(bits) | Self::Table(Numbers { bits, .. }) => Some(bits),
            Self::Row => None,
        }
    }
}

pub(super) enum Values {
    /// A code for each weight, and its level, which fits a signed byte.
    Levels(Numbers),
    /// An index for every few weights, into a table that has a value for each of them.
    Grid(Bits, Vec<i8>),
    /// A seed for every few weights, from which their values are generated; see [`TRELLIS_MULTIPLIER`].
    Trellis { seeds: Bits, absolute: bool },
    /// For each weight a byte, which is a base-3 fraction of 256, and the power of 3 that brings its digit to the front.
    Trits(Bits, Vec<u8>),
}

/// The state starts at the seed plus [`TRELLIS_START`], and is multiplied by this before each value. The value is the
/// sum of the low 6 bits of the state's four bytes, less [`TRELLIS_MEAN`].
pub(super) const TRELLIS_MULTIPLIER: u32 = 0xCBAC_1FED;
pub(super) const TRELLIS_START: u32 = 4096;
pub(super) const TRELLIS_MEAN: i32 = 126;

/// What the first state is multiplied by for each of a seed's values.
pub(super) const TRELLIS_POWERS: [u32; 8] = {
    let (mut powers, mut step) = ([TRELLIS_MULTIPLIER; 8], 1);
    while step < 8 {
        powers[step] = powers[step - 1].wrapping_mul(TRELLIS_MULTIPLIER);
        step += 1;
    }
    powers
};

impl From<Numbers> for Values {
    fn from(levels: Numbers) -> Self {
        Self::Levels(levels)
    }
}

pub(super) struct Formula {
    pub d: Float,
    pub factor: f32,
    pub scale: Numbers,
    pub values: Values,
    pub shift: Numbers,
    /// For every 8 weights, a byte whose set bits negate them.
    pub signs: Option<Numbers>,
    pub minimum: Option<(Float, Numbers)>,
}

impl Formula {
    /// `d * value`.
    pub fn new(d: Float, values: impl Into<Values>) -> Self {
        Self::scaled(d, Numbers::constant(1.0), values)
    }

    /// `d * scale * value`.
    pub fn scaled(d: Float, scale: Numbers, values: impl Into<Values>) -> Self {
        let (values, shift) = (values.into(), Numbers::constant(0.0));
        Self { d, factor: 1.0, scale, values, shift, signs: None, minimum: None }
    }

    pub fn factor(self, factor: f32) -> Self {
        Self { factor, ..self }
    }

    pub fn shift(self, shift: Numbers) -> Self {
        Self { shift, ..self }
    }

    pub fn signs(self, signs: Numbers) -> Self {
        Self { signs: Some(signs), ..self }
    }

    pub fn minimum(self, dmin: Float, min: Numbers) -> Self {
        Self { minimum: Some((dmin, min)), ..self }
    }

    /// How many consecutive weights share all their scales, up to 32.
    pub fn group(&self) -> usize {
        let d = if let Float::Table(table) = &self.d { table.bits.each() } else { usize::MAX };
        d.min(self.scale.bits.each()).min(self.shift.bits.each()).min(32)
    }
}
