//! Decodes rows on the CPU, with one vector kernel for all block types.
//!
//! A row is cut into tiles of 256 weights. A type's formula is turned once into a list of byte shuffles that gather
//! every stored number of a tile into 16-bit lanes; a few fixed passes then make weights of them. So a new type adds no
//! machine code, and all types run at about the same speed.

use fearless_simd::prelude::*;
use fearless_simd::{Level, dispatch, f32x8, u8x16, u8x32, u16x16, u32x8};

use super::bits::Bits;
use super::formula::{Float, Formula, Numbers, TRELLIS_MEAN, TRELLIS_POWERS, TRELLIS_START, Values};
use super::scalar::half_to_f32;
use super::{Coding, Rows, WeightType};

const TILE: usize = 256;
const LANES: usize = 16;
/// A power of two above the bytes of any tile, so that a mask proves an offset to be in bounds.
const REACH: usize = 512;
type Stored = [u8; REACH + 16];

// Where the gathered numbers of a tile go. Codes come first; the others have one lane for each group or octet.
const D: usize = TILE;
const SCALE: usize = D + 32;
const SHIFT: usize = SCALE + 32;
const DMIN: usize = SHIFT + 32;
const MIN: usize = DMIN + 32;
const SIGNS: usize = MIN + 32;
const SLOTS: usize = 512;

#[derive(Clone)]
#[repr(align(32))]
struct Slots([u16; SLOTS]);

/// Fetches a piece for 16 lanes from 16 stored bytes.
#[repr(C, align(32))]
struct Fetch {
    shuffle: [u8; 2 * LANES],
    /// Moves each lane's piece to its top bits; 0 for a lane that another fetch serves.
    raise: [u16; LANES],
    from: usize,
    to: usize,
}

/// The fetches of pieces that have the same place in their numbers.
struct Gather {
    lower: u32,
    mask: u16,
    fetches: Vec<Fetch>,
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
    /// The slots before gathering.
    flips: Slots,
    gathers: Vec<Gather>,
    /// Moves of 1, 2 and 4 bytes.
    moves: [Vec<Move>; 3],
    expand: Expand,
    scales: [f32; 256],
    shifts: [f32; 256],
    mins: [f32; 256],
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
        let mut wanted = vec![(codes, 0, code_step), (&formula.scale.bits, SCALE, group)];
        wanted.push((&formula.shift.bits, SHIFT, group));
        wanted.extend(formula.d.bits().map(|bits| (bits, D, group)));
        wanted.extend(formula.signs.as_ref().map(|signs| (&signs.bits, SIGNS, 8)));
        if let Some((dmin, min)) = &formula.minimum {
            wanted.extend(dmin.bits().map(|bits| (bits, DMIN, group)));
            wanted.push((&min.bits, MIN, group));
        }
        let (mut flips, mut gathers) = (Slots([0; SLOTS]), Vec::new());
        for (bits, slot, step) in wanted {
            flips.0[slot..slot + TILE / step].fill(bits.flip);
            plan_gathers(kind, bits, slot, step, &mut gathers);
        }
        let padded = |numbers: &Numbers| std::array::from_fn(|code| numbers.table[code % numbers.table.len()]);
        let (scales, shifts) = (padded(&formula.scale), padded(&formula.shift).map(|shift| shift + offset));
        let mins = formula.minimum.as_ref().map_or([0.0; 256], |(_, min)| padded(min));
        Self { group, flips, gathers, moves: plan_moves(kind), expand, scales, shifts, mins, formula }
    }
}

/// Adds the fetches that put `bits` of every `step`th weight of a tile into the slots from `slot`.
fn plan_gathers(kind: &WeightType, bits: &Bits, slot: usize, step: usize, gathers: &mut Vec<Gather>) {
    for piece in &bits.pieces {
        let (lower, mask) = ((16 - piece.width - piece.at) as u32, (((1u32 << piece.width) - 1) << piece.at) as u16);
        let gather = gathers.iter().position(|gather| gather.mask == mask).unwrap_or_else(|| {
            gathers.push(Gather { lower, mask, fetches: Vec::new() });
            gathers.len() - 1
        });
        for first in (0..TILE / step).step_by(LANES) {
            let position = |lane| {
                let weight = Some((first + lane) * step).filter(|&weight| weight < TILE)?;
                Some((8 * (weight / kind.block) * kind.block_bytes + piece.position(weight % kind.block)?, lane))
            };
            let mut lanes: Vec<_> = (0..LANES).filter_map(position).collect();
            while let Some(from) = lanes.iter().map(|(bit, _)| bit / 8).min() {
                let mut fetch = Fetch { shuffle: [0; 2 * LANES], raise: [0; LANES], from, to: slot + first };
                for (bit, lane) in lanes.extract_if(.., |(bit, _)| *bit + piece.width <= 8 * (from + 16)) {
                    let byte = (bit / 8 - from) as u8;
                    fetch.shuffle[2 * lane..][..2].copy_from_slice(&[byte, (byte + 1) % 16]);
                    fetch.raise[lane] = 1 << (16 - piece.width - bit % 8);
                }
                gathers[gather].fetches.push(fetch);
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

pub(super) fn decode(rows: &Rows, row: usize, out: &mut [f32]) {
    dispatch!(Level::new(), simd => decode_row(simd, rows, row, out));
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
            let (mut own, mut spare): (Stored, _) = ([0; _], None);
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
                plan.decode_tile(simd, stored, row_scale, whole);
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
    fn decode_tile<S: Simd>(&self, simd: S, stored: &Stored, row_scale: f32, out: &mut [f32; TILE]) {
        let Slots(slots) = &mut self.flips.clone();
        for gather in &self.gathers {
            let (lower, mask) = (gather.lower, u16x16::splat(simd, gather.mask));
            for fetch in &gather.fetches {
                let window = *stored[fetch.from % REACH..].first_chunk().expect("the tile is followed by 16 bytes");
                let pairs = look_up(simd, window, fetch.shuffle.simd_into(simd));
                let piece = ((pairs * u16x16::simd_from(simd, fetch.raise)) >> lower) & mask;
                let lanes = &mut slots.as_chunks_mut().0[fetch.to / LANES % (SLOTS / LANES)];
                *lanes = (piece ^ u16x16::simd_from(simd, *lanes)).into();
            }
        }
        self.expand.apply(simd, slots.first_chunk_mut().expect("codes come first"));
        match self.group {
            8 => self.scale::<S, 8, 32>(simd, slots, row_scale, out),
            16 => self.scale::<S, 16, 16>(simd, slots, row_scale, out),
            _ => self.scale::<S, 32, 8>(simd, slots, row_scale, out),
        }
        if let Some(signs) = &self.formula.signs {
            let to_top = u32x8::from_fn(simd, |bit| 1 << (31 - bit));
            for (octet, &code) in out.as_chunks_mut::<8>().0.iter_mut().zip(&slots[SIGNS..]) {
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
        let code = |slot: usize| usize::from(slots[slot] as u8);
        let d = self.formula.d.gathered::<GROUPS>(&slots[D..], row_scale);
        let dmin = match &self.formula.minimum {
            Some((dmin, _)) => dmin.gathered(&slots[DMIN..], row_scale),
            None => [0.0; GROUPS],
        };
        let factor = self.formula.factor;
        let (codes, out) = (slots.as_chunks::<LANES>().0, out.as_chunks_mut::<8>().0);
        for first in (0..TILE).step_by(32) {
            let [early, late] = [codes[first / LANES], codes[first / LANES + 1]];
            let (early, late) = (simd.widen_u16x16(early.simd_into(simd)), simd.widen_u16x16(late.simd_into(simd)));
            let octets = [early.0, early.1, late.0, late.1];
            for part in 0..32 / GROUP {
                let group = first / GROUP + part;
                let scale = d[group] * factor * self.scales[code(SCALE + group)];
                let (shift, min) = (self.shifts[code(SHIFT + group)], dmin[group] * self.mins[code(MIN + group)]);
                for octet in part * GROUP / 8..(part + 1) * GROUP / 8 {
                    let values = simd.cvt_f32_i32x8(octets[octet].bitcast());
                    out[first / 8 + octet] = ((values + shift) * scale - min).into();
                }
            }
        }
    }
}

impl Float {
    #[inline(always)]
    fn gathered<const N: usize>(&self, codes: &[u16], row_scale: f32) -> [f32; N] {
        let (mut values, codes) = ([row_scale; N], &codes[..N]);
        match self {
            Self::Half(_) => {
                for (value, &code) in values.iter_mut().zip(codes) {
                    *value = half_to_f32(code);
                }
            }
            Self::Table(numbers) => {
                for (value, &code) in values.iter_mut().zip(codes) {
                    *value = numbers.table[usize::from(code)];
                }
            }
            Self::Row => {}
        }
        values
    }
}

impl Expand {
    #[inline(always)]
    fn apply<S: Simd>(&self, simd: S, codes: &mut [u16; TILE]) {
        match self {
            Self::Nothing => {}
            Self::Levels(parts) => {
                for lanes in codes.as_chunks_mut::<LANES>().0 {
                    let codes = u16x16::simd_from(simd, *lanes);
                    let (low, high): (u8x32<S>, _) = ((codes & 15).bitcast(), codes >> 4);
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
fn look_up<S: Simd>(simd: S, table: [u8; 16], codes: u8x32<S>) -> u16x16<S> {
    u8x32::block_splat(u8x16::simd_from(simd, table)).swizzle_dyn_within_blocks(codes).bitcast()
}

/// Replaces the indices at the start of `codes` by their entries, from the back, so that none is overwritten unread.
#[inline(always)]
fn from_grid<const WIDTH: usize>(grid: &[u16], codes: &mut [u16; TILE]) {
    let entries = grid.as_chunks::<WIDTH>().0;
    for index in (0..TILE / WIDTH).rev() {
        codes.as_chunks_mut().0[index] = entries[usize::from(codes[index])];
    }
}
