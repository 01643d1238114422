//! Decodes rows on the CPU, with one vector kernel for all block types.
//!
//! A row is cut into tiles of 256 weights. A type's formula is turned once into a list of byte shuffles that gather
//! every stored number of a tile into 16-bit lanes; a few fixed passes then make weights of them. So a new type adds no
//! machine code, and all types run at about the same speed.

use fearless_simd::prelude::*;
use fearless_simd::{f32x8, f32x16, i32x16, u8x16, u8x32, u8x64, u16x16, u16x32, u32x8};

use super::bits::Bits;
use super::formula::{Float, Formula, Numbers, TRELLIS_MEAN, TRELLIS_POWERS, TRELLIS_START, Values};
use super::{Coding, Rows, WeightType};
use crate::simd::vectorized;

const TILE: usize = 256;
const LANES: usize = 16;
/// A power of two above the bytes of any tile, so that a mask proves an offset to be in bounds.
const REACH: usize = 512;
type Stored = [u8; REACH + 16];

// Where the gathered numbers of a tile go. The codes come first, and then these fields, each with one lane for a group
// or an octet. Neighbours are fetched together, so fields with the same kind of bits stand side by side.
const D: usize = 0;
const DMIN: usize = 1;
const SCALE: usize = 2;
const MIN: usize = 3;
const SHIFT: usize = 4;
const SIGNS: usize = 5;
const SLOTS: usize = 512;

fn slot(field: usize, groups: usize) -> usize {
    TILE + field * groups.max(LANES)
}

#[repr(align(64))]
struct Slots([u16; SLOTS]);

/// Fetches a piece for each of 32 lanes, each half from 16 stored bytes.
#[repr(C, align(64))]
struct Fetch {
    shuffle: [u8; 4 * LANES],
    /// Moves each lane's piece to its top bits; 0 for a lane that another fetch serves.
    raise: [u16; 2 * LANES],
    mask: [u16; 2 * LANES],
    /// What the lanes start from, if this is their first fetch.
    flips: [u16; 2 * LANES],
    is_first: bool,
    is_taken: [bool; 2],
    from: [u16; 2],
    lower: u32,
    to: usize,
}

/// How a field's codes become numbers.
enum Reading {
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

    #[inline(always)]
    fn read<S: Simd>(&self, simd: S, codes: &[u16; LANES], row_scale: f32) -> f32x16<S> {
        let wide = widen(simd, codes);
        match self {
            &Self::Line { first, step } => f32x16::float_from(wide) * step + first,
            Self::Table(table) => {
                let mut numbers = [0.0; LANES];
                for (number, &code) in numbers.iter_mut().zip(codes) {
                    *number = table[usize::from(code as u8)];
                }
                numbers.simd_into(simd)
            }
            Self::Half => {
                let magnitude = wide & 0x7fff;
                let bias =
                    magnitude.simd_lt(0x7c00).select(i32x16::splat(simd, 112 << 23), i32x16::splat(simd, 224 << 23));
                let subnormal = f32x16::float_from(magnitude) * (1.0 / (1 << 24) as f32);
                let unsigned = magnitude.simd_lt(0x400).select(subnormal.bitcast(), (magnitude << 13) + bias);
                (unsigned | ((wide & 0x8000) << 16)).bitcast()
            }
            Self::Row => f32x16::splat(simd, row_scale),
        }
    }
}

/// Takes a row's bytes out of an interleaved tile.
struct Move {
    from: usize,
    row_step: usize,
    to: usize,
}

/// How gathered codes become values, which stay unsigned: their offset is part of the shift.
enum Expand {
    Nothing,
    Levels(Vec<[u8; 16]>),
    Grid(usize, Vec<u16>),
    Trellis { width: usize, absolute: bool },
    Trits(Box<[u16; TILE]>),
}

pub(super) struct Plan {
    formula: Formula,
    group: usize,
    /// In the order of their slots.
    fetches: Vec<Fetch>,
    /// Moves of 1, 2 and 4 bytes.
    moves: [Vec<Move>; 3],
    expand: Expand,
    /// By field.
    readings: [Reading; 5],
}

impl Plan {
    fn new(kind: &WeightType, formula: Formula) -> Self {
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

vectorized! {
    pub(super) fn decode(simd; rows: &Rows, row: usize, out: &mut [f32]) {
        decode_row(simd, rows, row, out);
    }
}

#[inline(always)]
fn decode_row<S: Simd>(simd: S, rows: &Rows, row: usize, out: &mut [f32]) {
    let (kind, row_bytes) = (rows.kind, rows.kind.row_bytes(rows.columns));
    let lane = row & (kind.interleave - 1);
    assert!((row - lane + kind.interleave) * row_bytes <= rows.bytes.len(), "row {row} is not among the stored rows");
    let (headers, blocks) = rows.bytes[(row - lane) * row_bytes..].split_at(kind.interleave * kind.row_header);
    match kind.coding {
        Coding::Scalar(scalar) if kind.interleave == 1 => scalar.decode(blocks, out),
        Coding::Scalar(_) => {
            let pairs = blocks.as_chunks::<4>().0.chunks_exact(kind.interleave);
            for (out, pairs) in out.as_chunks_mut::<2>().0.iter_mut().zip(pairs) {
                super::Scalar::BF16.decode(&pairs[lane], out);
            }
        }
        Coding::Blocks(formula) => {
            let plan = kind.plan.get_or_init(|| Plan::new(kind, formula(&kind.layout)));
            let row_scale = kind.header_scale().map_or(1.0, |scale| scale.read(&headers[lane * kind.row_header..]));
            let tile_bytes = TILE / kind.block * kind.block_bytes * kind.interleave;
            let (mut own, mut spare, mut slots): (Stored, _, _) = ([0; _], None, Slots([0; _]));
            for (tile, out) in out.chunks_mut(TILE).enumerate() {
                let rest = &blocks[tile * tile_bytes..];
                let stored = match rest.first_chunk() {
                    Some(stored) if kind.interleave == 1 => stored,
                    _ => {
                        plan.take_share(&rest[..rest.len().min(tile_bytes)], kind.interleave, lane, &mut own);
                        &own
                    }
                };
                let whole = match out.first_chunk_mut() {
                    Some(whole) => whole,
                    None => spare.insert([0.0; TILE]),
                };
                plan.decode_tile(simd, stored, row_scale, &mut slots.0, whole);
                if let Some(spare) = &spare {
                    out.copy_from_slice(&spare[..out.len()]);
                }
            }
        }
    }
    if rows.scale != 1.0 {
        for value in out {
            *value *= rows.scale;
        }
    }
}

impl Plan {
    /// Copies one row's share of a tile, which may be cut short by the row's end.
    fn take_share(&self, tile: &[u8], rows: usize, lane: usize, own: &mut Stored) {
        fn copy<const N: usize>(moves: &[Move], tile: &[u8], lane: usize, own: &mut Stored) {
            for Move { from, row_step, to } in moves {
                let from = from + lane * row_step;
                let Some(bytes) = tile.get(from..).and_then(<[u8]>::first_chunk::<N>) else { return };
                *own[to % REACH..].first_chunk_mut().expect("the tile is followed by 16 bytes") = *bytes;
            }
        }
        if rows == 1 {
            own[..tile.len()].copy_from_slice(tile);
        }
        copy::<1>(&self.moves[0], tile, lane, own);
        copy::<2>(&self.moves[1], tile, lane, own);
        copy::<4>(&self.moves[2], tile, lane, own);
    }

    #[inline(always)]
    fn decode_tile<S: Simd>(
        &self,
        simd: S,
        stored: &Stored,
        row_scale: f32,
        slots: &mut [u16; SLOTS],
        out: &mut [f32; TILE],
    ) {
        let mut lanes = u16x32::splat(simd, 0);
        for fetch in &self.fetches {
            if fetch.is_first {
                lanes = fetch.flips.simd_into(simd);
            }
            let windows = window(simd, stored, fetch.from[0]).combine(window(simd, stored, fetch.from[1]));
            let pairs: u16x32<S> = windows.swizzle_dyn_within_blocks(u8x64::simd_from(simd, fetch.shuffle)).bitcast();
            lanes ^=
                ((pairs * u16x32::simd_from(simd, fetch.raise)) >> fetch.lower) & u16x32::simd_from(simd, fetch.mask);
            slots.as_chunks_mut().0[fetch.to % (SLOTS / LANES / 2)] = lanes.into();
        }
        self.expand.apply(simd, slots.first_chunk_mut().expect("codes come first"));
        match self.group {
            8 => self.scale::<S, 8, 32>(simd, slots, row_scale, out),
            16 => self.scale::<S, 16, 16>(simd, slots, row_scale, out),
            _ => self.scale::<S, 32, 8>(simd, slots, row_scale, out),
        }
        if let Some(signs) = &self.formula.signs {
            let to_top = u32x8::from_fn(simd, |bit| 1 << (31 - bit));
            for (octet, &code) in out.as_chunks_mut::<8>().0.iter_mut().zip(&slots[slot(SIGNS, TILE / self.group)..]) {
                let negated = (to_top * u32::from(signs.table[usize::from(code)] as u8)) & (1 << 31);
                let bits: u32x8<S> = f32x8::simd_from(simd, *octet).bitcast();
                *octet = (bits ^ negated).bitcast::<f32x8<S>>().into();
            }
        }
    }

    #[inline(always)]
    fn scale<S: Simd, const GROUP: usize, const GROUPS: usize>(
        &self,
        simd: S,
        slots: &[u16; SLOTS],
        row_scale: f32,
        out: &mut [f32; TILE],
    ) {
        let (codes, out) = (slots.as_chunks::<LANES>().0, out.as_chunks_mut::<LANES>().0);
        let [mut scales, mut shifts, mut mins] = [[0.0; 2 * LANES]; 3];
        for part in 0..GROUPS.div_ceil(LANES) {
            macro_rules! read {
                ($field:ident) => {
                    self.readings[$field].read(simd, &codes[slot($field, GROUPS) / LANES + part], row_scale)
                };
            }
            (read!(D) * self.formula.factor * read!(SCALE)).store_array(&mut scales.as_chunks_mut().0[part]);
            read!(SHIFT).store_array(&mut shifts.as_chunks_mut().0[part]);
            (read!(DMIN) * read!(MIN)).store_array(&mut mins.as_chunks_mut().0[part]);
        }
        // Broadcasting from memory is free, and from a register it is not.
        let (scales, shifts, mins) = std::hint::black_box((&scales, &shifts, &mins));
        for (pair, (codes, out)) in codes.chunks_exact(2).zip(out.chunks_exact_mut(2)).enumerate() {
            for half in 0..2 {
                let (values, at) = (widen(simd, &codes[half]), (2 * pair + half) * LANES);
                let shifted = f32x16::float_from(values) + spread::<S, GROUP>(simd, shifts, at);
                (shifted * spread::<S, GROUP>(simd, scales, at) - spread::<S, GROUP>(simd, mins, at))
                    .store_array(&mut out[half]);
            }
        }
    }
}

/// For the 16 weights from `at`, their groups' numbers.
#[inline(always)]
fn spread<S: Simd, const GROUP: usize>(simd: S, numbers: &[f32; 2 * LANES], at: usize) -> f32x16<S> {
    match GROUP {
        8 => f32x8::splat(simd, numbers[at / 8]).combine(f32x8::splat(simd, numbers[at / 8 + 1])),
        _ => f32x16::splat(simd, numbers[at / GROUP]),
    }
}

#[inline(always)]
fn widen<S: Simd>(simd: S, codes: &[u16; LANES]) -> i32x16<S> {
    let (low, high) = simd.widen_u16x16((*codes).simd_into(simd));
    low.combine(high).bitcast()
}

#[inline(always)]
fn window<S: Simd>(simd: S, stored: &Stored, from: u16) -> u8x32<S> {
    let bytes = *stored[usize::from(from) % REACH..].first_chunk().expect("the tile is followed by 16 bytes");
    u8x32::block_splat(u8x16::simd_from(simd, bytes))
}

impl Expand {
    #[inline(always)]
    fn apply<S: Simd>(&self, simd: S, codes: &mut [u16; TILE]) {
        match self {
            Self::Nothing => {}
            Self::Levels(parts) => {
                for lanes in codes.as_chunks_mut::<{ 2 * LANES }>().0 {
                    let codes = u16x32::simd_from(simd, *lanes);
                    let (low, high): (u8x64<S>, _) = ((codes & 15).bitcast(), codes >> 4);
                    let mut levels = look_up(simd, parts[0], low);
                    for (index, &part) in (1u16..).zip(&parts[1..]) {
                        levels = high.simd_eq(index).select(look_up(simd, part, low), levels);
                    }
                    *lanes = (levels & 255).into();
                }
            }
            Self::Grid(2, grid) => from_grid::<2>(grid, codes),
            Self::Grid(4, grid) => from_grid::<4>(grid, codes),
            Self::Grid(_, grid) => from_grid::<8>(grid, codes),
            &Self::Trellis { width, absolute } => {
                let powers = u32x8::from_fn(simd, |lane| TRELLIS_POWERS[lane % width]);
                let second = u32x8::from_fn(simd, |lane| (lane / width) as u32).simd_eq(1);
                let seeds: [u32; TILE / 4] = std::array::from_fn(|at| u32::from(codes[at]) + TRELLIS_START);
                let per_octet = 8 / width;
                for (index, lanes) in codes.as_chunks_mut::<LANES>().0.iter_mut().enumerate() {
                    let mut sums = [powers; 2];
                    for (half, sums) in sums.iter_mut().enumerate() {
                        let at = (2 * index + half) * per_octet;
                        let [early, late] = [seeds[at % seeds.len()], seeds[(at + 1) % seeds.len()]];
                        let state = second.select(u32x8::splat(simd, late), u32x8::splat(simd, early)) * powers;
                        *sums = ((state & 0x3f3f_3f3f) * 0x0101_0101) >> 24;
                    }
                    let sums: u16x16<S> = simd.saturating_narrow_u32x8(sums[0], sums[1]);
                    let mirrored = u16x16::splat(simd, 2 * TRELLIS_MEAN as u16) - sums;
                    *lanes = if absolute { sums.max(mirrored) } else { sums }.into();
                }
            }
            Self::Trits(powers) => {
                for (code, power) in codes.iter_mut().zip(powers.iter()) {
                    *code = ((code.wrapping_mul(*power) & 255) * 3) >> 8;
                }
            }
        }
    }
}

#[inline(always)]
fn look_up<S: Simd>(simd: S, table: [u8; 16], codes: u8x64<S>) -> u16x32<S> {
    u8x64::block_splat(u8x16::simd_from(simd, table)).swizzle_dyn_within_blocks(codes).bitcast()
}

/// Replaces the indices at the start of `codes` by their entries, from the back, so that none is overwritten unread.
#[inline(always)]
fn from_grid<const WIDTH: usize>(grid: &[u16], codes: &mut [u16; TILE]) {
    let entries = grid.as_chunks::<WIDTH>().0;
    for index in (0..TILE / WIDTH).rev() {
        codes.as_chunks_mut().0[index] = entries[usize::from(codes[index])];
    }
}
