//! Decodes on the CPU: whole rows, or 16 rows side by side, which is the form that products want.

mod plan;
mod tiles;

use std::cell::RefCell;
use std::ops::Range;

pub(super) use self::plan::Plan;
use self::plan::TILE;
use self::tiles::{Tile, Workspace};
use super::{Coding, Rows, Scalar};
use crate::simd::{LANES, Lanes, prefetch, to_lanes, to_rows, vectorized};

/// Room for 16 tiles' weights on their way between rows and lanes.
#[repr(align(64))]
struct Passage([f32; LANES * TILE]);

thread_local! {
    static SPACE: RefCell<(Workspace, Passage)> = const { RefCell::new((Workspace::EMPTY, Passage([0.0; _]))) };
}

impl<'a> Rows<'a> {
    /// Fills `out` with whole rows, from `first` on. See [`Self::best_count`].
    pub fn decode(&self, first: usize, out: &mut [f32]) {
        self.decode_chosen(|index| first + index, out);
    }

    /// Fills `out` with whole rows, of which `row` gives the number.
    pub fn decode_chosen(&self, row: impl Fn(usize) -> usize, out: &mut [f32]) {
        assert!(out.len().is_multiple_of(self.columns), "{} values are no whole rows", out.len());
        let rows = out.chunks_mut(self.columns.max(1)).enumerate().map(|(index, out)| (self.start(row(index)), out));
        match self.kind.coding {
            Coding::Scalar(scalar) => rows.for_each(|(start, out)| decode_scalars(self, scalar, start, 0, out)),
            Coding::Blocks(_) => self.decode_tiles(&mut rows.flat_map(|(start, out)| {
                out.chunks_mut(TILE).enumerate().map(move |(tile, out)| (self.advanced(start, tile * TILE), out))
            })),
        }
        self.apply_scale(out);
    }

    /// How many rows to decode at a time: fewer leave lanes idle, and more leave the cache.
    pub fn best_count(&self) -> usize {
        (LANES / self.columns.div_ceil(TILE).max(1)).max(1)
    }

    /// The lanes take tiles in turn, from whichever rows.
    fn decode_tiles(&self, tiles: &mut dyn Iterator<Item = (Tile<'a>, &mut [f32])>) {
        while let Some((first, out)) = tiles.next() {
            let (mut places, mut outs) = ([first; LANES], <[&mut [f32]; LANES]>::default());
            outs[0] = out;
            (1..LANES).zip(&mut *tiles).for_each(|(lane, tile)| (places[lane], outs[lane]) = tile);
            SPACE.with_borrow_mut(|(space, Passage(weights))| {
                tiles::decode(self.plan(), (&places, 0), 0, space, weights.as_chunks_mut().0);
                to_rows(weights.as_chunks().0, outs);
            });
        }
    }

    /// Some rows to decode side by side.
    pub(crate) fn panel(&self, row: impl Fn(usize) -> usize) -> Panel<'a> {
        Panel { rows: *self, starts: std::array::from_fn(|lane| self.start(row(lane))) }
    }

    fn plan(&self) -> &'static Plan {
        let Coding::Blocks(formula) = self.kind.coding else { unreachable!("only blocks are planned") };
        self.kind.plan.get_or_init(|| Plan::new(self.kind, formula(&self.kind.layout)))
    }

    /// A row's first tile.
    fn start(&self, row: usize) -> Tile<'a> {
        let (kind, row_bytes) = (self.kind, self.kind.row_bytes(self.columns));
        let member = row & (kind.interleave - 1);
        assert!(
            (row - member + kind.interleave) * row_bytes <= self.bytes.len(),
            "row {row} is not among the stored rows"
        );
        let (headers, bytes) = self.bytes[(row - member) * row_bytes..].split_at(kind.interleave * kind.row_header);
        let row_scale = kind.header_scale().map_or(1.0, |scale| scale.read(&headers[member * kind.row_header..]));
        Tile { bytes, member, row_scale }
    }

    /// The bytes of an interleaved group's blocks before that of `column`.
    fn offset(&self, column: usize) -> usize {
        (column >> self.kind.block.ilog2()) * self.kind.block_bytes * self.kind.interleave
    }

    fn advanced(&self, start: Tile<'a>, column: usize) -> Tile<'a> {
        Tile { bytes: &start.bytes[self.offset(column)..], ..start }
    }

    #[inline(always)]
    fn apply_scale(&self, values: &mut [f32]) {
        if self.scale != 1.0 {
            values.iter_mut().for_each(|value| *value *= self.scale);
        }
    }
}

vectorized! {
    fn decode_scalars(_simd; rows: &Rows, scalar: Scalar, start: Tile, first: usize, out: &mut [f32]) {
        let bytes = rows.advanced(start, first).bytes;
        if rows.kind.interleave == 1 {
            return scalar.decode(bytes, out);
        }
        let pairs = bytes.as_chunks::<4>().0.chunks_exact(rows.kind.interleave);
        for (out, pairs) in out.as_chunks_mut::<2>().0.iter_mut().zip(pairs) {
            Scalar::BF16.decode(&pairs[start.member], out);
        }
    }
}

/// A row for each lane.
pub(crate) struct Panel<'a> {
    rows: Rows<'a>,
    starts: [Tile<'a>; LANES],
}

impl Panel<'_> {
    /// Fills `out` with the rows' columns from `first` on, which is a multiple of 32.
    pub fn decode(&self, first: usize, out: &mut [Lanes]) {
        let (rows, mut column, mut rest) = (&self.rows, first, &mut *out);
        while let Some(out) = rest.split_off_mut(..rest.len().min(TILE - column % TILE)).filter(|out| !out.is_empty()) {
            SPACE.with_borrow_mut(|(space, Passage(values))| match rows.kind.coding {
                Coding::Scalar(scalar) => {
                    for (&start, values) in self.starts.iter().zip(values.chunks_mut(TILE)) {
                        decode_scalars(rows, scalar, start, column, &mut values[..out.len()]);
                    }
                    to_lanes(std::array::from_fn(|lane| &values[lane * TILE..]), out);
                }
                Coding::Blocks(_) => {
                    let tiles = (&self.starts, rows.offset(column - column % TILE));
                    tiles::decode(rows.plan(), tiles, column % TILE, space, out);
                }
            });
            column += out.len();
        }
        rows.apply_scale(out.as_flattened_mut());
    }

    /// Starts to fetch the bytes of some columns. A processor does not follow so many short runs.
    pub fn prefetch(&self, columns: Range<usize>) {
        // Later columns start in a line that has come with the earlier ones.
        let first = if columns.start == 0 { 0 } else { self.rows.offset(columns.start) + 63 };
        for at in (first..self.rows.offset(columns.end) + 63).step_by(64) {
            for start in &self.starts {
                prefetch(start.bytes.as_ptr().wrapping_add(at).cast());
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;
    use crate::quant::WeightType;

    const ROWS: usize = 32;
    const COLUMNS: usize = 768;

    proptest! {
        #![proptest_config(ProptestConfig { cases: 12, rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        /// The suite holds whole rows against the formats' own decoders.
        #[test]
        fn a_panel_has_the_bits_of_its_rows(
            bytes in prop::collection::vec(any::<u8>(), 8 * ROWS * COLUMNS),
            chosen in prop::array::uniform16(0..ROWS), start in 0..COLUMNS / 32, length in 1..=12usize,
        ) {
            let columns = 32 * start..COLUMNS.min(32 * (start + length));
            for kind in WeightType::all() {
                let rows = Rows { kind, columns: COLUMNS, bytes: &bytes[..ROWS * kind.row_bytes(COLUMNS)], scale: 0.75 };
                let (mut whole, mut lanes) = (vec![0.0; ROWS * COLUMNS], vec![[0.0; LANES]; columns.len()]);
                rows.decode(0, &mut whole);
                rows.panel(|lane| chosen[lane]).decode(columns.start, &mut lanes);
                for (column, lanes) in columns.clone().zip(lanes) {
                    let expected = chosen.map(|row| whole[row * COLUMNS + column].to_bits());
                    prop_assert_eq!(lanes.map(f32::to_bits), expected, "{} at {}", kind.name, column);
                }
            }
        }
    }
}
