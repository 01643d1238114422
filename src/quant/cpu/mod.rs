//! Decodes rows on the CPU, with one vector kernel for all block types.
//!
//! A row is cut into tiles of 256 weights. A type's [`Plan`] gathers the stored numbers of a tile, and a few fixed passes
//! then make weights of them. So a new type adds no machine code, and all types run at about the same speed.

mod plan;

use fearless_simd::prelude::*;
use fearless_simd::{f32x8, f32x16, i32x16, u8x16, u8x32, u8x64, u16x16, u16x32, u32x8};

pub(super) use self::plan::Plan;
use self::plan::{D, DMIN, Expand, LANES, MIN, Move, Reading, SCALE, SHIFT, SIGNS, SLOTS, TILE, slot};
use super::formula::{TRELLIS_MEAN, TRELLIS_POWERS, TRELLIS_START};
use super::{Coding, Rows};
use crate::simd::vectorized;

/// A power of two above the bytes of any tile, so that a mask proves an offset to be in bounds.
const REACH: usize = 512;
type Stored = [u8; REACH + 16];

#[repr(align(64))]
struct Slots([u16; SLOTS]);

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

impl Reading {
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
