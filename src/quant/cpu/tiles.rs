//! Decodes 16 tiles of 256 weights at once, one in each lane.
//!
//! The tiles' stored words are transposed first. All lanes then find a weight at the same word and shift, whatever the
//! type's layout, so one kernel serves all block types and needs no shuffles.

use std::ops::Range;

use fearless_simd::prelude::*;
use fearless_simd::{f32x16, i32x16, u8x16, u8x64, u32x16};

use super::plan::*;
use crate::quant::formula::{TRELLIS_MEAN, TRELLIS_START};
use crate::simd::{LANES, Lanes, transposed, unrolled, vectorized};

/// Where a lane's tile is.
#[derive(Clone, Copy)]
pub struct Tile<'a> {
    /// From its first byte to the end of the stored rows.
    pub bytes: &'a [u8],
    /// Which row of an interleaved group it is.
    pub member: usize,
    pub row_scale: f32,
}

/// No fewer weights share a scale or a byte of signs.
const OCTET: usize = 8;
const OCTETS: usize = TILE / OCTET;

#[repr(C, align(64))]
pub struct Workspace {
    words: [Lanes; WORDS],
    numbers: [[Lanes; OCTETS]; 6],
    /// For each group of weights, its shift, scale and minimum.
    groups: [[Lanes; 3]; OCTETS],
    copies: [[u8; TILE_BYTES]; LANES],
}

impl Workspace {
    pub const EMPTY: Self =
        Self { words: [[0.0; _]; _], numbers: [[[0.0; _]; _]; _], groups: [[[0.0; _]; _]; _], copies: [[0; _]; _] };
}

/// Fills `out` with weights from `first` on, of the tiles that lie some bytes after the given ones. Its length and
/// `first` are multiples of 32.
pub fn decode(plan: &Plan, tiles: (&[Tile; LANES], usize), first: usize, space: &mut Workspace, out: &mut [Lanes]) {
    prepare(plan, tiles, first..first + out.len(), space);
    weights(plan, first, space, out);
    if plan.has_signs {
        negate(&space.numbers[5][first / OCTET..], out);
    }
}

vectorized! {
    /// Finds all that the weights share.
    fn prepare(simd; plan: &Plan, tiles: (&[Tile; LANES], usize), weights: Range<usize>, space: &mut Workspace) {
        load_words(simd, plan, tiles, space);
        let Workspace { words, numbers, groups, .. } = space;
        let row_scales = f32x16::from_fn(simd, |lane| tiles.0[lane].row_scale);
        let items = |spread: u32| weights.start >> spread..((weights.end - 1) >> spread) + 1;
        for (index, field) in plan.numbers.iter().chain(&plan.seeds).enumerate() {
            let items = items(field.spread);
            for quad in items.start / QUAD..items.end.div_ceil(QUAD) {
                let read = field.reading.apply(field.codes.fetch(simd, words, quad), row_scales);
                match numbers.get_mut(index) {
                    Some(numbers) => unrolled!(item < QUAD {
                        read[item].mul_add(field.step, field.offset).store_array(&mut numbers[(QUAD * quad + item) % OCTETS]);
                    }),
                    None => unrolled!(item < QUAD { read[item].store_array(&mut words[SEEDS + QUAD * quad + item]) }),
                }
            }
        }
        let spreads = plan.numbers.each_ref().map(|field| field.spread);
        for group in items(plan.spread) {
            let mut found = [row_scales; 5];
            unrolled!(index in [0, 1, 2, 3, 4] {
                found[index] = f32x16::load_array_ref(simd, &numbers[index][(group << plan.spread >> spreads[index]) % OCTETS]);
            });
            let ([d, scale, shift, dmin, min], out) = (found, &mut groups[group % OCTETS]);
            (shift + plan.values.offset).store_array(&mut out[0]);
            (d * plan.factor * scale).store_array(&mut out[1]);
            (dmin * min).store_array(&mut out[2]);
        }
    }

    fn weights(simd; plan: &Plan, first: usize, space: &Workspace, out: &mut [Lanes]) {
        match &plan.values.expansion {
            Expansion::Bytes => scaled(simd, plan, first, space, out, #[inline(always)] |code, weight| byte(code, weight)),
            Expansion::Trits(powers) => scaled(simd, plan, first, space, out, #[inline(always)] |code, weight| {
                (((byte(code, weight) * powers[weight % TILE]) & 255) * 3) >> 8
            }),
            &Expansion::Trellis { ref powers, absolute } => scaled(simd, plan, first, space, out, #[inline(always)] |seed, weight| {
                let sum = ((((seed + TRELLIS_START) * powers[weight % TILE]) & 0x3f3f_3f3f) * 0x0101_0101) >> 24;
                if absolute { sum.max(u32x16::splat(simd, 2 * TRELLIS_MEAN as u32) - sum) } else { sum }
            }),
        }
    }

    fn negate(simd; signs: &[Lanes], out: &mut [Lanes]) {
        for (signs, out) in signs.iter().zip(out.as_chunks_mut::<OCTET>().0) {
            let signs: u32x16<S> = f32x16::load_array_ref(simd, signs).to_int::<i32x16<S>>().bitcast();
            unrolled!(bit in [0, 1, 2, 3, 4, 5, 6, 7] {
                let negated = bits(simd, &out[bit]) ^ ((signs << (31 - bit) as u32) & (1 << 31));
                negated.bitcast::<f32x16<S>>().store_array(&mut out[bit]);
            });
        }
    }
}

/// `value` gets a weight's place in the tile, and the code that it has with three others.
#[inline(always)]
fn scaled<S: Simd>(
    simd: S,
    plan: &Plan,
    first: usize,
    space: &Workspace,
    out: &mut [Lanes],
    value: impl Fn(u32x16<S>, usize) -> u32x16<S>,
) {
    for (index, out) in out.as_chunks_mut::<{ 4 * QUAD }>().0.iter_mut().enumerate() {
        let quad = first / (4 * QUAD) + index;
        let codes = plan.values.codes.fetch(simd, &space.words, quad);
        unrolled!(octet in [0, 1] {
            let [shift, scale, minimum] = &space.groups[((4 * QUAD * quad + OCTET * octet) >> plan.spread) % OCTETS];
            let (shift, scale) = (f32x16::load_array_ref(simd, shift), f32x16::load_array_ref(simd, scale));
            let minimum = f32x16::load_array_ref(simd, minimum);
            unrolled!(within in [0, 1, 2, 3, 4, 5, 6, 7] {
                let at = OCTET * octet + within;
                // In the types that have a minimum the product is exact, so it does not matter whether this is fused.
                (float(value(codes[at / 4], 4 * QUAD * quad + at)) + shift).mul_sub(scale, minimum).store_array(&mut out[at]);
            });
        });
    }
}

#[inline(always)]
fn byte<S: Simd>(code: u32x16<S>, weight: usize) -> u32x16<S> {
    (code >> (weight % 4 * 8) as u32) & 255
}

#[inline(always)]
fn load_words<S: Simd>(simd: S, plan: &Plan, (tiles, skip): (&[Tile; LANES], usize), space: &mut Workspace) {
    let mut stored = [&[0; TILE_BYTES]; LANES];
    for (lane, copy) in space.copies.iter_mut().enumerate() {
        let bytes = &tiles[lane].bytes[skip..];
        stored[lane] = match bytes.first_chunk() {
            Some(whole) if !plan.is_interleaved => whole,
            _ => {
                plan.copy(&Tile { bytes, ..tiles[lane] }, copy);
                copy
            }
        };
    }
    let steps = plan.tile_bytes.div_ceil(4 * LANES).min(TILE_BYTES / (4 * LANES));
    for (step, words) in space.words.as_chunks_mut::<LANES>().0[..steps].iter_mut().enumerate() {
        let mut block = [f32x16::splat(simd, 0.0); LANES];
        unrolled!(lane < 16 { block[lane] = u8x64::load_array_ref(simd, &stored[lane].as_chunks().0[step]).bitcast() });
        let block = transposed(block);
        unrolled!(word < 16 { block[word].store_array(&mut words[word]) });
    }
    for (index, &byte) in plan.straddles.iter().enumerate() {
        let (low, high, shift) =
            (bits(simd, &space.words[byte / 4]), bits(simd, &space.words[byte / 4 + 1]), byte as u32 % 4 * 8);
        ((low >> shift) | (high << (32 - shift)))
            .bitcast::<f32x16<S>>()
            .store_array(&mut space.words[STRADDLES + index]);
    }
}

#[inline(always)]
fn bits<S: Simd>(simd: S, word: &Lanes) -> u32x16<S> {
    f32x16::load_array_ref(simd, word).bitcast()
}

impl Plan {
    /// Copies one row's share of a tile, which the end of the rows may cut short.
    #[inline(never)]
    fn copy(&self, tile: &Tile, own: &mut [u8; TILE_BYTES]) {
        fn take<const N: usize>(moves: &[Move], tile: &Tile, own: &mut [u8; TILE_BYTES]) {
            for Move { from, row_step, to } in moves {
                let from = from + tile.member * row_step;
                let Some(bytes) = tile.bytes.get(from..from + N) else { return };
                own[*to..to + N].copy_from_slice(bytes);
            }
        }
        if !self.is_interleaved {
            own[..tile.bytes.len()].copy_from_slice(tile.bytes);
        }
        take::<1>(&self.moves[0], tile, own);
        take::<2>(&self.moves[1], tile, own);
        take::<4>(&self.moves[2], tile, own);
    }
}

impl Codes {
    #[inline(always)]
    fn fetch<S: Simd>(&self, simd: S, words: &[Lanes; WORDS], quad: usize) -> [u32x16<S>; QUAD] {
        let (lowest, others) =
            self.fetches[quad * self.pieces..][..self.pieces].split_first().expect("there is a piece");
        let mut codes = [u32x16::splat(simd, self.flip); QUAD];
        unrolled!(item < QUAD { codes[item] ^= lowest.shifted(simd, words, item) & lowest.mask });
        for fetch in others {
            unrolled!(item < QUAD {
                codes[item] ^= (fetch.shifted(simd, words, item) << u32x16::splat(simd, fetch.at)) & fetch.mask;
            });
        }
        let mut levels = codes;
        for (part, &table) in self.levels.iter().enumerate() {
            let table = u8x64::block_splat(u8x16::simd_from(simd, table));
            unrolled!(item < QUAD {
                let bytes: u8x64<S> = codes[item].bitcast();
                let (found, is_own) = (table.swizzle_dyn_within_blocks(bytes & 15), (bytes & 0xf0).simd_eq(16 * part as u8));
                levels[item] = is_own.select(found, levels[item].bitcast()).bitcast();
            });
        }
        levels
    }
}

impl Reading {
    #[inline(always)]
    fn apply<S: Simd>(&self, codes: [u32x16<S>; QUAD], row_scales: f32x16<S>) -> [f32x16<S>; QUAD] {
        let mut numbers = [row_scales; QUAD];
        match self {
            Self::Code => unrolled!(item < QUAD { numbers[item] = float(codes[item]) }),
            Self::LowByte => unrolled!(item < QUAD { numbers[item] = float(byte(codes[item], 0)) }),
            Self::Bits => unrolled!(item < QUAD { numbers[item] = codes[item].bitcast() }),
            Self::Table(table) => {
                let (mut indices, mut found) = ([[0; LANES]; QUAD], [[0.0; LANES]; QUAD]);
                unrolled!(item < QUAD { codes[item].store_array(&mut indices[item]) });
                gather(table, &indices, &mut found);
                unrolled!(item < QUAD { numbers[item] = f32x16::load_array_ref(row_scales.simd, &found[item]) });
            }
            Self::Half => unrolled!(item < QUAD { numbers[item] = half(codes[item].bitcast()) }),
            Self::Row => {}
        }
        numbers
    }
}

impl Fetch {
    #[inline(always)]
    fn shifted<S: Simd>(&self, simd: S, words: &[Lanes; WORDS], item: usize) -> u32x16<S> {
        let Source { word, shift } = self.sources[item];
        bits(simd, &words[usize::from(word)]) >> u32x16::splat(simd, shift)
    }
}

#[inline(always)]
fn float<S: Simd>(small: u32x16<S>) -> f32x16<S> {
    f32x16::float_from(small.bitcast::<i32x16<S>>())
}

/// Kept out of the vector code, where it would become gather instructions, which are slower.
#[inline(never)]
fn gather(table: &[f32; TABLE], indices: &[[u32; LANES]; QUAD], found: &mut [Lanes; QUAD]) {
    for (found, &index) in found.as_flattened_mut().iter_mut().zip(indices.as_flattened()) {
        *found = table[index as usize % TABLE];
    }
}

#[inline(always)]
fn half<S: Simd>(bits: i32x16<S>) -> f32x16<S> {
    let (simd, magnitude) = (bits.simd, bits & 0x7fff);
    let bias = magnitude.simd_lt(0x7c00).select(i32x16::splat(simd, 112 << 23), i32x16::splat(simd, 224 << 23));
    let subnormal = f32x16::float_from(magnitude) * (1.0 / (1 << 24) as f32);
    let unsigned = magnitude.simd_lt(0x400).select(subnormal.bitcast(), (magnitude << 13) + bias);
    (unsigned | ((bits & 0x8000) << 16)).bitcast()
}
