//! Packs groups and codes into a row's bytes, by reading a type's formula backwards.

use half::f16;

use super::{Group, WeightType};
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
                let run = (0..RUN).map(|at| Put { item: first.item + at, byte: first.byte + at, ..first });
                if step == 1 && first.raise + piece.width <= 8 && run.eq(puts.iter().copied()) {
                    field.runs.push(first);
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

    fn write(&self, block: &mut [u8], numbers: &[u16]) {
        const ONES: u64 = u64::MAX / 255;
        for put in &self.runs {
            let numbers: &[u16; RUN] = numbers[put.item..].first_chunk().expect("a run lies within the block");
            let bytes = block[put.byte..].first_chunk_mut().expect("a run lies within the block");
            let pieces = u64::from_le_bytes(numbers.map(|number| ((number ^ self.flip) >> put.lower) as u8));
            *bytes = (u64::from_le_bytes(*bytes) | (pieces & (ONES * u64::from(put.mask))) << put.raise).to_le_bytes();
        }
        self.write_each(block, |item| numbers[item]);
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
        let (kind, half) = (self.kind, |value| f16::from_f32(super::storable(value)).to_bits());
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
