//! Turns a type's formula, once, into the word and the shift at which each stored number of a tile is found.

use std::ops::Range;

use crate::quant::WeightType;
use crate::quant::bits::{Bits, Piece};
use crate::quant::formula::{Float, Formula, Numbers, TRELLIS_MEAN, TRELLIS_POWERS, Values};

pub const TILE: usize = 256;
/// No type has more bytes in a tile.
pub const TILE_BYTES: usize = 320;
/// Items are read this many at a time.
pub const QUAD: usize = 4;

// A tile's 32-bit words are followed by those that are derived from them. A byte can index them all.
const ZERO: u8 = (TILE_BYTES / 4) as u8;
pub const STRADDLES: usize = ZERO as usize + 1;
pub const SEEDS: usize = 128;
pub const WORDS: usize = 256;

/// A power of two that no table exceeds, so that a mask proves an index to be in bounds.
pub const TABLE: usize = 2048;

#[derive(Clone, Copy)]
pub struct Source {
    pub word: u8,
    pub shift: u32,
}

/// `(word >> shift << at) & mask`, for each item of a quad.
pub struct Fetch {
    pub sources: [Source; QUAD],
    pub at: u32,
    pub mask: u32,
}

/// Where a tile has the codes of one kind of item.
pub struct Codes {
    /// The fetches of each quad, whose exclusive or with `flip` is the code.
    pub fetches: Vec<Fetch>,
    pub pieces: usize,
    pub flip: u32,
    /// Unless it is empty, each byte of a code is replaced by its entry here, in parts of 16.
    pub levels: Vec<[u8; 16]>,
}

/// How codes become numbers.
pub enum Reading {
    Code,
    LowByte,
    /// The code's bits as they are, to be fetched again.
    Bits,
    Table(Box<[f32; TABLE]>),
    Half,
    Row,
}

/// A number that some weights share: `reading * step + offset`.
pub struct Field {
    /// `1 << spread` consecutive weights share an item.
    pub spread: u32,
    pub codes: Codes,
    pub reading: Reading,
    pub step: f32,
    pub offset: f32,
}

/// How a code gives four values. The tables have each weight's multiplier.
pub enum Expansion {
    Bytes,
    Trits(Box<[u32; TILE]>),
    Trellis { powers: Box<[u32; TILE]>, absolute: bool },
}

/// The values of a tile, less `offset`. Four have one code, so most steps are done for all of them at once.
pub struct Quads {
    pub codes: Codes,
    pub expansion: Expansion,
    pub offset: f32,
}

/// Takes a row's bytes out of an interleaved tile.
pub struct Move {
    pub from: usize,
    pub row_step: usize,
    pub to: usize,
}

pub(in crate::quant) struct Plan {
    /// Of one row.
    pub tile_bytes: usize,
    pub is_interleaved: bool,
    /// Moves of 1, 2 and 4 bytes.
    pub moves: [Vec<Move>; 3],
    /// The bytes at which further words start, because a piece lies across two of the stored ones.
    pub straddles: Vec<usize>,
    /// What a few values have in common: a grid's entry or a trellis's seed. `values` reads them as words.
    pub seeds: Option<Field>,
    pub values: Quads,
    /// `d`, the scale, the shift, `dmin`, the minimum and the signs.
    pub numbers: [Field; 6],
    /// `1 << spread` consecutive weights share all numbers but the signs.
    pub spread: u32,
    pub factor: f32,
    pub has_signs: bool,
}

impl Plan {
    pub fn new(kind: &WeightType, formula: Formula) -> Self {
        let mut planner = Planner { kind, straddles: Vec::new() };
        let (seeds, values) = planner.values(&formula.values);
        let zero = Numbers::constant(0.0);
        let (dmin, min) = formula.minimum.unwrap_or((Float::Table(zero.clone()), zero.clone()));
        let numbers = [
            planner.float(&formula.d),
            planner.numbers(&formula.scale),
            planner.numbers(&formula.shift),
            planner.float(&dmin),
            planner.numbers(&min),
            planner.numbers(formula.signs.as_ref().unwrap_or(&zero)),
        ];
        let (tile_bytes, straddles) = (TILE / kind.block * kind.block_bytes, planner.straddles);
        assert!(tile_bytes <= TILE_BYTES && STRADDLES + straddles.len() <= if seeds.is_some() { SEEDS } else { WORDS });
        let (moves, factor, has_signs) = (plan_moves(kind), formula.factor, formula.signs.is_some());
        let (is_interleaved, spread) =
            (kind.interleave > 1, numbers[..5].iter().fold(u32::MAX, |least, field| least.min(field.spread)));
        Self { tile_bytes, is_interleaved, moves, straddles, seeds, values, numbers, spread, factor, has_signs }
    }
}

/// Levels are stored with this added, so that they are unsigned.
const LEVEL_BIAS: f32 = 128.0;
/// Repeats a byte through a word.
const EACH_BYTE: u32 = 0x0101_0101;

struct Planner<'a> {
    kind: &'a WeightType,
    straddles: Vec<usize>,
}

impl Planner<'_> {
    fn values(&mut self, values: &Values) -> (Option<Field>, Quads) {
        let for_each_weight = |of: &dyn Fn(usize) -> u32| Box::new(std::array::from_fn(of));
        let leveled = |codes, table: &[f32]| Quads {
            codes: with_levels(codes, table),
            expansion: Expansion::Bytes,
            offset: -LEVEL_BIAS,
        };
        match values {
            Values::Levels(levels) => match (self.quads(&levels.bits), levels.offset()) {
                (codes, Some(offset)) => (None, Quads { codes, expansion: Expansion::Bytes, offset }),
                (codes, None) => (None, leveled(codes, &levels.table)),
            },
            Values::Grid(index, grid) => {
                // An entry becomes one word: its first four values in the bytes' low nibbles, and any more in the high
                // ones.
                let mut levels = grid.clone();
                levels.sort();
                levels.dedup();
                let nibble = |(at, value): (usize, &i8)| {
                    (levels.binary_search(value).expect("the levels are the grid's") as u32)
                        << (at % 4 * 8 + at / 4 * 4)
                };
                let word = |entry: &[i8]| f32::from_bits(entry.iter().enumerate().map(nibble).sum());
                let entries: Vec<_> = grid.chunks(index.each()).map(word).collect();
                let levels: Vec<_> = levels.iter().map(|&level| level.into()).collect();
                (
                    Some(self.field(index, as_table(&entries))),
                    leveled(from_seeds(index.each(), 4, 15 * EACH_BYTE), &levels),
                )
            }
            &Values::Trellis { ref seeds, absolute } => {
                let powers = for_each_weight(&|weight| TRELLIS_POWERS[weight % seeds.each()]);
                let (codes, expansion) =
                    (from_seeds(seeds.each(), 0, u32::MAX), Expansion::Trellis { powers, absolute });
                (Some(self.field(seeds, Reading::Bits)), Quads { codes, expansion, offset: -TRELLIS_MEAN as f32 })
            }
            Values::Trits(bytes, powers) => {
                let expansion = Expansion::Trits(for_each_weight(&|weight| powers[weight % powers.len()].into()));
                (None, Quads { codes: self.quads(bytes), expansion, offset: -1.0 })
            }
        }
    }

    fn float(&mut self, float: &Float) -> Field {
        match float {
            Float::Half(bits) => self.field(bits, Reading::Half),
            Float::Table(numbers) => self.numbers(numbers),
            Float::Row => self.field(&Bits::default(), Reading::Row),
        }
    }

    fn numbers(&mut self, Numbers { bits, table }: &Numbers) -> Field {
        let (offset, step) = (table[0], table.get(1).map_or(0.0, |second| second - table[0]));
        let all_are =
            |value: &dyn Fn(usize) -> f32| (0..table.len()).all(|code| table[code].to_bits() == value(code).to_bits());
        if all_are(&|code| code as f32 * step + offset) {
            Field { step, offset, ..self.field(bits, Reading::Code) }
        } else if table.len() <= 64 && all_are(&|code| (table[code] as i8).into()) {
            let field = self.field(bits, Reading::LowByte);
            Field { codes: with_levels(field.codes, table), offset: -LEVEL_BIAS, ..field }
        } else {
            self.field(bits, as_table(table))
        }
    }

    fn field(&mut self, bits: &Bits, reading: Reading) -> Field {
        let each = bits.each().min(TILE);
        let takes: Vec<_> = bits.pieces.iter().map(|piece| (piece, 0..1)).collect();
        let codes = self.codes(&takes, each, bits.flip.into());
        Field { spread: each.ilog2(), codes, reading, step: 1.0, offset: -0.0 }
    }

    /// Codes with a byte for each of four weights. Where their pieces are a byte apart, one fetch takes all four.
    fn quads(&mut self, bits: &Bits) -> Codes {
        let mut takes = Vec::new();
        for piece in &bits.pieces {
            let is_in_step = |weight: usize| match (piece.position(weight / 4 * 4), piece.position(weight)) {
                (Some(first), Some(own)) => own == first + weight % 4 * 8 && first % 8 + piece.width <= 8,
                _ => false,
            };
            let together = if (0..self.kind.block).all(is_in_step) { 4 } else { 1 };
            takes.extend((0..4).step_by(together).map(|byte| (piece, byte..byte + together)));
        }
        self.codes(&takes, 4, u32::from(bits.flip) * EACH_BYTE)
    }

    /// A code for every `each` weights. A take is a piece, and the weights whose pieces go to those bytes of the code.
    fn codes(&mut self, takes: &[(&Piece, Range<usize>)], each: usize, flip: u32) -> Codes {
        let (kind, mut fetches) = (self.kind, Vec::new());
        for first in (0..TILE / each).step_by(QUAD) {
            for (piece, bytes) in takes {
                let sources = std::array::from_fn(|item| {
                    let weight = (first + item) * each % TILE + bytes.start;
                    let block = 8 * (weight / kind.block) * kind.block_bytes;
                    self.source(
                        piece.position(weight % kind.block).map(|bit| block + bit),
                        8 * (bytes.len() - 1) + piece.width,
                    )
                });
                let mask = bytes.clone().map(|byte| ((1 << piece.width) - 1) << (8 * byte + piece.at)).sum();
                fetches.push(Fetch { sources, at: (8 * bytes.start + piece.at) as u32, mask });
            }
        }
        if takes.is_empty() {
            fetches.push(Fetch { sources: [self.source(None, 0); QUAD], at: 0, mask: 0 });
        }
        Codes { fetches, pieces: takes.len().max(1), flip, levels: Vec::new() }
    }

    fn source(&mut self, bit: Option<usize>, width: usize) -> Source {
        let Some(bit) = bit else { return Source { word: ZERO, shift: 0 } };
        if bit % 32 + width <= 32 {
            return Source { word: (bit / 32) as u8, shift: bit as u32 % 32 };
        }
        let index = self.straddles.iter().position(|&byte| byte == bit / 8).unwrap_or_else(|| {
            self.straddles.push(bit / 8);
            self.straddles.len() - 1
        });
        Source { word: (STRADDLES + index) as u8, shift: bit as u32 % 8 }
    }
}

/// Codes for values of which every `each` have one seed. Its second four are `stride` bits above the first.
fn from_seeds(each: usize, stride: usize, mask: u32) -> Codes {
    let source =
        |weight: usize| Source { word: (SEEDS + weight / each) as u8, shift: (weight % each / 4 * stride) as u32 };
    let fetch = |first: usize, byte: usize| {
        let sources = std::array::from_fn(|item| source(first + 4 * item + byte));
        Fetch { sources, at: 8 * byte as u32, mask: mask << (8 * byte) }
    };
    let fetches =
        (0..TILE).step_by(4 * QUAD).flat_map(|first| (0..4).step_by(each).map(move |byte| fetch(first, byte)));
    Codes { fetches: fetches.collect(), pieces: 4usize.div_ceil(each), flip: 0, levels: Vec::new() }
}

fn with_levels(codes: Codes, table: &[f32]) -> Codes {
    let part = |part: &[f32]| std::array::from_fn(|code| (part[code % part.len()] + LEVEL_BIAS) as u8);
    Codes { levels: table.chunks(16).map(part).collect(), ..codes }
}

fn as_table(table: &[f32]) -> Reading {
    Reading::Table(Box::new(std::array::from_fn(|code| table[code % table.len()])))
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
