//! Says which bits of a block make up a number.
//!
//! Positions count bits from the start of one row's share of a block, as if rows were not interleaved. They are listed
//! item by item, so any arrangement can be described, and its users look for the regularities that they need.

use super::formula::{Float, Numbers};

/// The fields of one block.
pub(super) struct Block {
    pub weights: usize,
    fields: Vec<Field>,
}

struct Field {
    name: &'static str,
    start: usize,
    bytes: usize,
    /// Interleaved rows take turns of this many bytes.
    turn: usize,
}

impl Block {
    /// `layout` lists `name:bytes` in file order, with `/turn` where interleaved rows take turns within the field.
    pub fn parse(weights: usize, layout: &'static str) -> Self {
        let mut block = Self { weights, fields: Vec::new() };
        for field in layout.split(' ') {
            let (name, sizes) = field.split_once(':').expect("a field is name:bytes");
            let (bytes, turn) = sizes.split_once('/').unwrap_or((sizes, sizes));
            let [bytes, turn] = [bytes, turn].map(|size| size.parse().expect("a size is a number"));
            block.fields.push(Field { name, start: block.bytes(), bytes, turn });
        }
        block
    }

    pub fn bytes(&self) -> usize {
        self.fields.last().map_or(0, |field| field.start + field.bytes)
    }

    /// Where `byte` of the first row's share lies in a block of `rows` interleaved rows, and how much further on it
    /// lies for each later row.
    pub fn place(&self, byte: usize, rows: usize) -> (usize, usize) {
        let field = self.fields.iter().rfind(|field| field.start <= byte).expect("the first field starts at 0");
        let within = byte - field.start;
        ((byte - within % field.turn) * rows + within % field.turn, field.turn)
    }

    fn field(&self, name: &str) -> &Field {
        self.fields.iter().find(|field| field.name == name).expect("the layout has the field")
    }

    /// `count` items of `width` bits, spread evenly over the block's weights. `position` gives an item's first bit,
    /// counted from the start of `field`, or nothing for an item that is always 0.
    pub fn items<P>(&self, field: &str, count: usize, width: usize, position: impl Fn(usize) -> P) -> Bits
    where
        P: Into<Option<usize>>,
    {
        let start = 8 * self.field(field).start;
        let positions = (0..count).map(|item| position(item).into().map(|bit| start + bit)).collect();
        Bits { pieces: vec![Piece { width, at: 0, each: self.weights / count, positions }], flip: 0 }
    }

    /// A field of items packed from the low bit up.
    pub fn packed(&self, field: &str, width: usize) -> Bits {
        self.items(field, 8 * self.field(field).bytes / width, width, |item| item * width)
    }

    /// A field of runs of `run` bytes. A run gives the lowest item of each of its bytes, then the next of each.
    pub fn runs(&self, field: &str, width: usize, run: usize) -> Bits {
        self.items(field, 8 * self.field(field).bytes / width, width, |item| in_runs(item, width, run))
    }

    /// Runs of 4 bytes, with the eight quads of every 32 items taken in `order`.
    pub fn quads(&self, field: &str, width: usize, order: [usize; 8]) -> Bits {
        let position = |item: usize| in_runs(item / 32 * 32 + 4 * order[item / 4 % 8] + item % 4, width, 4);
        self.items(field, 8 * self.field(field).bytes / width, width, position)
    }

    /// Items of `width` bits whose every bit has its own `position(item, bit)`.
    pub fn scattered(&self, field: &str, count: usize, width: usize, position: impl Fn(usize, usize) -> usize) -> Bits {
        let bits = (0..width).map(|bit| self.items(field, count, 1, |item| position(item, bit)));
        bits.reduce(Bits::then).expect("an item has a bit")
    }

    pub fn half(&self, field: &str) -> Float {
        Float::Half(self.packed(field, 16))
    }
}

/// The first bit of an item in a field of [`Block::runs`].
pub(super) fn in_runs(item: usize, width: usize, run: usize) -> usize {
    let per_byte = 8 / width;
    8 * (item / (run * per_byte) * run + item % run) + width * (item / run % per_byte)
}

/// Adjacent bits of each item, which lie within two bytes.
#[derive(Clone)]
pub(super) struct Piece {
    pub width: usize,
    /// Which bit of the item the lowest one becomes.
    pub at: usize,
    /// How many consecutive weights share an item.
    pub each: usize,
    positions: Vec<Option<usize>>,
}

impl Piece {
    pub fn position(&self, weight: usize) -> Option<usize> {
        self.positions[weight / self.each]
    }
}

/// An unsigned number of up to 16 bits for each weight of a block: the exclusive or of its pieces and `flip`.
#[derive(Clone, Default)]
pub(super) struct Bits {
    pub pieces: Vec<Piece>,
    pub flip: u16,
}

impl Bits {
    pub fn width(&self) -> usize {
        self.pieces.iter().map(|piece| piece.at + piece.width).max().unwrap_or(0)
    }

    /// How many consecutive weights share the number.
    pub fn each(&self) -> usize {
        self.pieces.iter().map(|piece| piece.each).min().unwrap_or(usize::MAX)
    }

    /// The number for `weight`, from a block that is not interleaved.
    pub fn read(&self, block: &[u8], weight: usize) -> u16 {
        self.pieces.iter().fold(self.flip, |number, piece| {
            let Some(bit) = piece.position(weight) else { return number };
            let pair = u16::from_le_bytes([block[bit / 8], *block.get(bit / 8 + 1).unwrap_or(&0)]);
            number ^ (pair >> (bit % 8) & u16::MAX >> (16 - piece.width)) << piece.at
        })
    }

    /// Puts `higher` above these bits.
    pub fn then(mut self, higher: Self) -> Self {
        let width = self.width();
        self.pieces.extend(higher.pieces.into_iter().map(|piece| Piece { at: piece.at + width, ..piece }));
        self
    }

    pub fn xor(mut self, other: Self) -> Self {
        self.pieces.extend(other.pieces);
        self
    }

    pub fn flipped(self, flip: u16) -> Self {
        Self { flip, ..self }
    }

    /// Gives each stored number its meaning.
    pub fn map(self, meaning: impl Fn(usize) -> f32) -> Numbers {
        Numbers { table: (0..1 << self.width()).map(meaning).collect(), bits: self }
    }

    pub fn minus(self, zero: u8) -> Numbers {
        self.map(|code| code as f32 - f32::from(zero))
    }

    pub fn plain(self) -> Numbers {
        self.minus(0)
    }

    /// Bytes in two's complement.
    pub fn signed(self) -> Numbers {
        self.flipped(128).minus(128)
    }

    /// `2 * code + 1`.
    pub fn odd(self) -> Numbers {
        self.map(|code| (2 * code + 1) as f32)
    }

    pub fn look_up(self, table: &[i8]) -> Numbers {
        self.map(|code| table[code].into())
    }
}
