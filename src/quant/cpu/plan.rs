//! Turns a type's formula, once, into the word and the shift at which each stored number of a tile is found.

use crate::quant::WeightType;
use crate::quant::bits::Bits;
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

/// How codes become numbers.
#[repr(u8)]
pub enum Reading {
    Code,
    /// The code's bits as they are, for a later field to read.
    Bits,
    /// Each number plus 128.
    Bytes([u8; 16]),
    MoreBytes(Vec<[u8; 16]>),
    Table(Box<[f32; TABLE]>),
    Half,
    Row,
    /// With each item's multiplier.
    Trellis {
        powers: Box<[u32; TILE]>,
        absolute: bool,
    },
    Trits(Box<[u32; TILE]>),
}

/// One kind of number in a tile: `reading * step + offset`.
pub struct Field {
    /// `1 << spread` consecutive weights share an item.
    pub spread: u32,
    /// The fetches of each quad, whose exclusive or with `flip` is the code.
    pub fetches: Vec<Fetch>,
    pub pieces: usize,
    pub flip: u32,
    pub reading: Reading,
    pub step: f32,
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
    /// Words whose upper half is joined with the lower half of the next, because a piece lies across both.
    pub straddles: Vec<u8>,
    /// What a few values have in common: a grid's entry or a trellis's seed. `values` reads them as words.
    pub seeds: Option<Field>,
    pub values: Field,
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
        assert!(tile_bytes <= TILE_BYTES && STRADDLES + straddles.len() <= SEEDS && values.step == 1.0);
        let (moves, factor, has_signs) = (plan_moves(kind), formula.factor, formula.signs.is_some());
        let (is_interleaved, spread) =
            (kind.interleave > 1, numbers[..5].iter().fold(u32::MAX, |least, field| least.min(field.spread)));
        Self { tile_bytes, is_interleaved, moves, straddles, seeds, values, numbers, spread, factor, has_signs }
    }
}

struct Planner<'a> {
    kind: &'a WeightType,
    straddles: Vec<u8>,
}

impl Planner<'_> {
    fn values(&mut self, values: &Values) -> (Option<Field>, Field) {
        let for_each_weight = |of: &dyn Fn(usize) -> u32| Box::new(std::array::from_fn(of));
        match values {
            Values::Levels(levels) => {
                let field = self.field(&levels.bits, Reading::Code);
                (
                    None,
                    levels
                        .offset()
                        .map_or_else(|| self.bytes(&levels.bits, &levels.table), |offset| Field { offset, ..field }),
                )
            }
            Values::Grid(index, grid) => {
                // An entry becomes one word, with a nibble for each of its values.
                let mut levels = grid.clone();
                levels.sort();
                levels.dedup();
                let nibble = |value: &i8| levels.binary_search(value).expect("the levels are the grid's") as u32;
                let word =
                    |entry: &[i8]| f32::from_bits(entry.iter().rev().fold(0, |word, value| word << 4 | nibble(value)));
                let entries: Vec<_> = grid.chunks(index.each()).map(word).collect();
                let levels: Vec<_> = levels.iter().map(|&level| level.into()).collect();
                let values = Field { offset: -128.0, ..from_seeds(index.each(), 4, 15, as_bytes(&levels)) };
                (Some(self.field(index, as_table(&entries))), values)
            }
            &Values::Trellis { ref seeds, absolute } => {
                let powers = for_each_weight(&|weight| TRELLIS_POWERS[weight % seeds.each()]);
                let values = from_seeds(seeds.each(), 0, u32::MAX, Reading::Trellis { powers, absolute });
                (Some(self.field(seeds, Reading::Bits)), Field { offset: -TRELLIS_MEAN as f32, ..values })
            }
            Values::Trits(bytes, powers) => {
                let powers = for_each_weight(&|weight| powers[weight % powers.len()].into());
                (None, Field { offset: -1.0, ..self.field(bytes, Reading::Trits(powers)) })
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
            self.bytes(bits, table)
        } else {
            self.field(bits, as_table(table))
        }
    }

    fn bytes(&mut self, bits: &Bits, table: &[f32]) -> Field {
        Field { offset: -128.0, ..self.field(bits, as_bytes(table)) }
    }

    fn field(&mut self, bits: &Bits, reading: Reading) -> Field {
        let (each, kind, mut fetches) = (bits.each().min(TILE), self.kind, Vec::new());
        for first in (0..TILE / each).step_by(QUAD) {
            for piece in &bits.pieces {
                let sources = std::array::from_fn(|item| {
                    let weight = (first + item) * each % TILE;
                    let block = 8 * (weight / kind.block) * kind.block_bytes;
                    self.source(piece.position(weight % kind.block).map(|bit| block + bit), piece.width)
                });
                fetches.push(Fetch { sources, at: piece.at as u32, mask: ((1 << piece.width) - 1) << piece.at });
            }
        }
        if fetches.is_empty() {
            fetches.push(Fetch { sources: [self.source(None, 0); QUAD], at: 0, mask: 0 });
        }
        let (spread, pieces, flip) = (each.ilog2(), bits.pieces.len().max(1), bits.flip.into());
        Field { spread, fetches, pieces, flip, reading, step: 1.0, offset: -0.0 }
    }

    fn source(&mut self, bit: Option<usize>, width: usize) -> Source {
        let Some(bit) = bit else { return Source { word: ZERO, shift: 0 } };
        let (word, shift) = ((bit / 32) as u8, bit as u32 % 32);
        if bit % 32 + width <= 32 {
            return Source { word, shift };
        }
        let index = self.straddles.iter().position(|&other| other == word).unwrap_or_else(|| {
            self.straddles.push(word);
            self.straddles.len() - 1
        });
        Source { word: (STRADDLES + index) as u8, shift: shift - 16 }
    }
}

/// Values of which every `each` have one seed, and lie `stride` bits apart in it.
fn from_seeds(each: usize, stride: usize, mask: u32, reading: Reading) -> Field {
    let source = |weight: usize| Source { word: (SEEDS + weight / each) as u8, shift: (weight % each * stride) as u32 };
    let fetch = |first: usize| Fetch { sources: std::array::from_fn(|item| source(first + item)), at: 0, mask };
    let fetches = (0..TILE).step_by(QUAD).map(fetch).collect();
    Field { spread: 0, fetches, pieces: 1, flip: 0, reading, step: 1.0, offset: -0.0 }
}

fn as_bytes(table: &[f32]) -> Reading {
    let part = |part: &[f32]| std::array::from_fn(|code| (part[code % part.len()] + 128.0) as u8);
    if table.len() <= 16 {
        Reading::Bytes(part(table))
    } else {
        Reading::MoreBytes(table.chunks(16).map(part).collect())
    }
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
