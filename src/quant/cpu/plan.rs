//! Turns a type's formula, once, into byte shuffles that gather every stored number of a tile into 16-bit lanes.

use crate::quant::WeightType;
use crate::quant::bits::Bits;
use crate::quant::formula::{Float, Formula, Numbers, TRELLIS_MEAN, Values};

pub const TILE: usize = 256;
pub const LANES: usize = 16;

// Where the gathered numbers of a tile go. The codes come first, and then these fields, each with one lane for a group
// or an octet. Neighbours are fetched together, so fields with the same kind of bits stand side by side.
pub const D: usize = 0;
pub const DMIN: usize = 1;
pub const SCALE: usize = 2;
pub const MIN: usize = 3;
pub const SHIFT: usize = 4;
pub const SIGNS: usize = 5;
pub const SLOTS: usize = 512;

pub fn slot(field: usize, groups: usize) -> usize {
    TILE + field * groups.max(LANES)
}

/// Fetches a piece for each of 32 lanes, each half from 16 stored bytes.
#[repr(C, align(64))]
pub struct Fetch {
    pub shuffle: [u8; 4 * LANES],
    /// Moves each lane's piece to its top bits; 0 for a lane that another fetch serves.
    pub raise: [u16; 2 * LANES],
    pub mask: [u16; 2 * LANES],
    /// What the lanes start from, if this is their first fetch.
    pub flips: [u16; 2 * LANES],
    pub is_first: bool,
    is_taken: [bool; 2],
    pub from: [u16; 2],
    pub lower: u32,
    pub to: usize,
}

/// How a field's codes become numbers.
pub enum Reading {
    /// `code * step + first`.
    Line {
        first: f32,
        step: f32,
    },
    Table(Box<[f32; 256]>),
    Half,
    Row,
}

impl Reading {
    fn of(numbers: &Numbers, offset: f32) -> Self {
        let table: Vec<_> = numbers.table.iter().map(|number| number + offset).collect();
        let (first, step) = (table[0], table.get(1).map_or(0.0, |second| second - table[0]));
        if table.iter().enumerate().all(|(code, number)| number.to_bits() == (code as f32 * step + first).to_bits()) {
            return Self::Line { first, step };
        }
        Self::Table(Box::new(std::array::from_fn(|code| table[code % table.len()])))
    }

    fn of_float(float: &Float) -> Self {
        match float {
            Float::Half(_) => Self::Half,
            Float::Table(numbers) => Self::of(numbers, -0.0),
            Float::Row => Self::Row,
        }
    }
}

/// Takes a row's bytes out of an interleaved tile.
pub struct Move {
    pub from: usize,
    pub row_step: usize,
    pub to: usize,
}

/// How gathered codes become values, which stay unsigned: their offset is part of the shift.
pub enum Expand {
    Nothing,
    Levels(Vec<[u8; 16]>),
    Grid(usize, Vec<u16>),
    Trellis { width: usize, absolute: bool },
    Trits(Box<[u16; TILE]>),
}

pub(in crate::quant) struct Plan {
    pub formula: Formula,
    pub group: usize,
    /// In the order of their slots.
    pub fetches: Vec<Fetch>,
    /// Moves of 1, 2 and 4 bytes.
    pub moves: [Vec<Move>; 3],
    pub expand: Expand,
    /// By field.
    pub readings: [Reading; 5],
}

impl Plan {
    pub fn new(kind: &WeightType, formula: Formula) -> Self {
        let unsigned = |value: f32| (value + 128.0) as u8;
        let (codes, expand, offset) = match &formula.values {
            Values::Levels(levels) => match levels.offset() {
                Some(offset) => (&levels.bits, Expand::Nothing, offset),
                None => {
                    let part = |part: &[f32]| std::array::from_fn(|code| unsigned(part[code % part.len()]));
                    (&levels.bits, Expand::Levels(levels.table.chunks(16).map(part).collect()), -128.0)
                }
            },
            Values::Grid(index, grid) => {
                let grid = grid.iter().map(|&value| unsigned(value.into()).into()).collect();
                (index, Expand::Grid(index.each(), grid), -128.0)
            }
            &Values::Trellis { ref seeds, absolute } => {
                (seeds, Expand::Trellis { width: seeds.each(), absolute }, -TRELLIS_MEAN as f32)
            }
            Values::Trits(bytes, powers) => {
                (bytes, Expand::Trits(Box::new(std::array::from_fn(|at| powers[at % kind.block].into()))), -1.0)
            }
        };
        let group = formula.group();
        let code_step = if let Expand::Grid(width, _) | Expand::Trellis { width, .. } = expand { width } else { 1 };
        let field = |bits, field: usize| (bits, slot(field, TILE / group), if field == SIGNS { 8 } else { group });
        let mut wanted =
            vec![(codes, 0, code_step), field(&formula.scale.bits, SCALE), field(&formula.shift.bits, SHIFT)];
        wanted.extend(formula.d.bits().map(|bits| field(bits, D)));
        wanted.extend(formula.signs.as_ref().map(|signs| field(&signs.bits, SIGNS)));
        let (mut dmin, mut min) = (Reading::Line { first: 0.0, step: 0.0 }, Reading::Line { first: 0.0, step: 0.0 });
        if let Some((float, numbers)) = &formula.minimum {
            wanted.extend(float.bits().map(|bits| field(bits, DMIN)));
            wanted.push(field(&numbers.bits, MIN));
            (dmin, min) = (Reading::of_float(float), Reading::of(numbers, -0.0));
        }
        let (mut flips, mut fetches) = ([0; SLOTS], Vec::new());
        for (bits, slot, step) in wanted {
            flips[slot..slot + TILE / step].fill(bits.flip);
            plan_fetches(kind, bits, slot, step, &mut fetches);
        }
        fetches.sort_by_key(|fetch| fetch.to);
        for same in fetches.chunk_by_mut(|a, b| a.to == b.to) {
            (same[0].is_first, same[0].flips) = (true, flips.as_chunks().0[same[0].to]);
        }
        let (d, scale) = (Reading::of_float(&formula.d), Reading::of(&formula.scale, -0.0));
        let readings = [d, dmin, scale, min, Reading::of(&formula.shift, offset)];
        Self { group, fetches, moves: plan_moves(kind), expand, readings, formula }
    }
}

/// Adds the fetches that put `bits` of every `step`th weight of a tile into the slots from `slot`.
fn plan_fetches(kind: &WeightType, bits: &Bits, slot: usize, step: usize, fetches: &mut Vec<Fetch>) {
    for piece in &bits.pieces {
        let (lower, mask) = ((16 - piece.width - piece.at) as u32, (((1u32 << piece.width) - 1) << piece.at) as u16);
        for first in (0..TILE / step).step_by(LANES) {
            let (to, half) = ((slot + first) / (2 * LANES), (slot + first) / LANES % 2);
            let position = |lane| {
                let weight = Some((first + lane) * step).filter(|&weight| weight < TILE)?;
                let bit = 8 * (weight / kind.block) * kind.block_bytes + piece.position(weight % kind.block)?;
                Some((bit, half * LANES + lane))
            };
            let mut lanes: Vec<_> = (0..LANES).filter_map(position).collect();
            while let Some(from) = lanes.iter().map(|(bit, _)| bit / 8).min() {
                let has_room = |fetch: &Fetch| fetch.to == to && fetch.lower == lower && !fetch.is_taken[half];
                let index = fetches.iter().position(has_room).unwrap_or_else(|| {
                    let (shuffle, [raise, mask, flips]) = ([0; _], [[0; _]; 3]);
                    fetches.push(Fetch {
                        shuffle,
                        raise,
                        mask,
                        flips,
                        is_first: false,
                        is_taken: [false; 2],
                        from: [0; 2],
                        lower,
                        to,
                    });
                    fetches.len() - 1
                });
                let fetch = &mut fetches[index];
                (fetch.is_taken[half], fetch.from[half]) = (true, from as u16);
                for (bit, lane) in lanes.extract_if(.., |(bit, _)| *bit + piece.width <= 8 * (from + 16)) {
                    let byte = (bit / 8 - from) as u8;
                    fetch.shuffle[2 * lane..][..2].copy_from_slice(&[byte, (byte + 1) % 16]);
                    (fetch.raise[lane], fetch.mask[lane]) = (1 << (16 - piece.width - bit % 8), mask);
                }
            }
        }
    }
}

fn plan_moves(kind: &WeightType) -> [Vec<Move>; 3] {
    let (mut moves, mut to) = ([Vec::new(), Vec::new(), Vec::new()], 0);
    while kind.interleave > 1 && to < TILE / kind.block * kind.block_bytes {
        let byte = to % kind.block_bytes;
        let (place, row_step) = kind.layout.place(byte, kind.interleave);
        let size = row_step.min(4);
        moves[size / 2].push(Move { from: (to - byte) * kind.interleave + place, row_step, to });
        to += size;
    }
    moves
}
