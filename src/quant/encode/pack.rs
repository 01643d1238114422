//! Packs groups and codes into a row's bytes, by reading a type's formula backwards.

use super::{Group, WeightType, finite_half};
use crate::quant::bits::Bits;
use crate::quant::formula::{Float, Formula, Numbers, Values};

const RUN: usize = 8;

/// Moves some bits of one number to their place in a block.
#[derive(Clone, Copy, PartialEq)]
struct Put {
    item: usize,
    lower: usize,
    mask: u16,
    byte: usize,
    raise: usize,
}

/// Where the numbers of one kind go.
#[derive(Default)]
struct Field {
    flip: u16,
    single: Vec<Put>,
    /// Each stands for [`RUN`] consecutive numbers that go to consecutive bytes.
    runs: Vec<Put>,
    /// Likewise, for single bits that fill one byte.
    bytes: Vec<Put>,
}

impl Field {
    /// There is a number for every `step` weights.
    fn new(bits: &Bits, weights: usize, step: usize) -> Self {
        let mut field = Self { flip: bits.flip, ..Self::default() };
        for piece in &bits.pieces {
            let put = |weight: usize| {
                let (bit, mask) = (piece.position(weight)?, u16::MAX >> (16 - piece.width));
                Some(Put { item: weight / step, lower: piece.at, mask, byte: bit / 8, raise: bit % 8 })
            };
            let puts: Vec<_> = (0..weights).step_by(piece.each).filter_map(put).collect();
            for puts in puts.chunks(RUN) {
                let first = puts[0];
                let is_run = |bytes: usize, bits: usize| {
                    let nth = |at| Put {
                        item: first.item + at,
                        byte: first.byte + at * bytes,
                        raise: first.raise + at * bits,
                        ..first
                    };
                    step == 1 && (0..RUN).map(nth).eq(puts.iter().copied())
                };
                if is_run(1, 0) && first.raise + piece.width <= 8 {
                    field.runs.push(first);
                } else if is_run(0, 1) {
                    field.bytes.push(first);
                } else {
                    field.single.extend(puts);
                }
            }
        }
        field
    }

    #[inline(always)]
    fn write_each(&self, block: &mut [u8], number: impl Fn(usize) -> u16) {
        for put in &self.single {
            let [low, high] = (((number(put.item) ^ self.flip) >> put.lower & put.mask) << put.raise).to_le_bytes();
            block[put.byte] |= low;
            if put.mask << put.raise > 255 {
                block[put.byte + 1] |= high;
            }
        }
    }

    #[inline(always)]
    fn write(&self, block: &mut [u8], numbers: &[u16]) {
        /// Moves the lowest bit of each byte into the top byte.
        const GATHER: u64 = 0x0102_0408_1020_4080;
        for put in &self.runs {
            let bytes = block[put.byte..].first_chunk_mut().expect("a run lies within the block");
            *bytes = (u64::from_le_bytes(*bytes) | self.pieces(put, numbers) << put.raise).to_le_bytes();
        }
        for put in &self.bytes {
            block[put.byte] = (self.pieces(put, numbers).wrapping_mul(GATHER) >> 56) as u8;
        }
        self.write_each(block, |item| numbers[item]);
    }

    /// Those of [`RUN`] numbers, a byte each.
    #[inline(always)]
    fn pieces(&self, put: &Put, numbers: &[u16]) -> u64 {
        let (numbers, mut pieces) = (&numbers[put.item..][..RUN], [0; RUN]);
        for at in 0..RUN {
            pieces[at] = ((numbers[at] ^ self.flip) >> put.lower & put.mask) as u8;
        }
        u64::from_le_bytes(pieces)
    }
}

/// A field of small integers, and the code of each from -128 up.
struct Coded(Field, [u8; 256]);

impl Coded {
    fn new(numbers: &Numbers, weights: usize, group: usize) -> Self {
        let code = |at: usize| numbers.table.iter().position(|&value| value + 128.0 == at as f32).unwrap_or(0) as u8;
        Self(Field::new(&numbers.bits, weights, group), std::array::from_fn(code))
    }

    #[inline(always)]
    fn write(&self, block: &mut [u8], value: impl Fn(usize) -> f32) {
        self.0.write_each(block, |group| self.1[usize::from((value(group) + 128.0) as u8)].into());
    }
}

pub(super) struct Packer {
    kind: &'static WeightType,
    group: usize,
    factor: f32,
    /// Codes are stored as IQ4_KSS stores them.
    paired: bool,
    codes: Field,
    signs: Field,
    d: Field,
    dmin: Field,
    scale: Coded,
    min: Coded,
    shift: Coded,
}

impl Packer {
    pub fn new(kind: &'static WeightType, formula: &Formula, paired: bool) -> Self {
        let (weights, group) = (kind.block, formula.group());
        let field = |bits: Option<&Bits>, step| bits.map(|bits| Field::new(bits, weights, step)).unwrap_or_default();
        let codes = match &formula.values {
            _ if paired => &kind.layout.runs("qs", 4, 16),
            Values::Levels(Numbers { bits, .. }) | Values::Trellis { seeds: bits, .. } => bits,
            Values::Grid(..) | Values::Trits(..) => unreachable!("no such type has an encoder"),
        };
        let none = (Float::Row, Numbers::constant(0.0));
        let (dmin, min) = formula.minimum.as_ref().unwrap_or(&none);
        Self {
            kind,
            group,
            factor: formula.factor,
            paired,
            codes: field(Some(codes), 1),
            signs: field(formula.signs.as_ref().map(|signs| &signs.bits), 1),
            d: field(formula.d.bits(), group),
            dmin: field(dmin.bits(), group),
            scale: Coded::new(&formula.scale, weights, group),
            min: Coded::new(min, weights, group),
            shift: Coded::new(&formula.shift, weights, group),
        }
    }

    pub fn pack(&self, groups: &[Group], codes: &[u16], out: &mut [u8]) {
        let (kind, half) = (self.kind, |value| finite_half(value).to_bits());
        out.fill(0);
        let (header, blocks) = out.split_at_mut(kind.row_header);
        if let Some((header, first)) = header.first_chunk_mut().zip(groups.first()) {
            *header = Some(first.d / self.factor).filter(|d| d.is_finite()).unwrap_or(0.0).to_le_bytes();
        }
        let parts = groups.chunks_exact(kind.block / self.group).zip(codes.chunks_exact(kind.block));
        for (block, (groups, codes)) in blocks.chunks_exact_mut(kind.block_bytes).zip(parts) {
            self.codes.write(block, codes);
            if self.paired {
                for word in block.as_chunks_mut().0 {
                    // Each stored bit is the exclusive or of those above it. The lowest is then the parity, which is 0.
                    let stored = [1, 2, 4, 8].iter().fold(u16::from_le_bytes(*word), |word, by| word ^ word >> by);
                    *word = (stored & !1).to_le_bytes();
                }
            }
            self.signs.write(block, &codes[1..]);
            self.d.write_each(block, |at| half(groups[at].d));
            self.dmin.write_each(block, |at| half(groups[at].dmin));
            self.scale.write(block, |at| groups[at].scale);
            self.min.write(block, |at| groups[at].min);
            self.shift.write(block, |at| groups[at].shift);
        }
    }
}
