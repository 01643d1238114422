//! Rounds vectors to a type's levels: evenly spaced ones, uneven ones, and uneven ones under IQ4_KSS's parity.

use fearless_simd::prelude::*;
use fearless_simd::{f32x16, i32x16, u8x16, u8x64};

use crate::simd::ROUNDER;

const DEGREE: usize = 5;

#[derive(Clone, Copy)]
pub(super) struct Rounded<S: Simd> {
    pub code: i32x16<S>,
    pub level: f32x16<S>,
}

pub(super) trait Levels {
    fn new(ascending: &[f32]) -> Self;

    /// Unless `EXACT`, a value that is very near the middle of two levels may go to either. NaN gives some level.
    fn nearest<S: Simd, const EXACT: bool>(&self, simd: S, value: f32x16<S>) -> Rounded<S>;

    /// Changes the roundings of four values, if they cannot be stored together.
    #[inline(always)]
    fn reconcile<S: Simd>(
        &self,
        _: S,
        _values: &[f32x16<S>; 4],
        _importance: &[f32x16<S>; 4],
        _: &mut [Rounded<S>; 4],
    ) {
    }
}

/// NaN becomes `low`.
#[inline(always)]
pub(super) fn within<S: Simd>(value: f32x16<S>, low: f32, high: f32) -> f32x16<S> {
    value.max_precise(low).min(high)
}

pub(super) struct Even {
    first: f32,
    low: f32,
    high: f32,
}

impl Levels for Even {
    fn new(ascending: &[f32]) -> Self {
        let first = ascending[0];
        // Integer dot products that move a weight's sign to the activation cannot take -128.
        Self { first, low: first.max(-127.0), high: ascending[ascending.len() - 1] }
    }

    #[inline(always)]
    fn nearest<S: Simd, const EXACT: bool>(&self, _: S, value: f32x16<S>) -> Rounded<S> {
        let level = if EXACT { within(value, self.low, self.high) } else { value.max(self.low).min(self.high) };
        let level = level.round_ties_even();
        Rounded { code: (level - self.first).to_int(), level }
    }
}

/// Up to 32 integers from -128 to 127, which byte shuffles look up.
struct Table([[u8; 16]; 2], bool);

impl Table {
    fn new(count: usize, entry: impl Fn(usize) -> f32) -> Self {
        let half = |half: usize| std::array::from_fn(|at| (entry((16 * half + at).min(count - 1)) + 128.0) as u8);
        Self([half(0), half(1)], count > 16)
    }

    #[inline(always)]
    fn bytes<S: Simd>(&self, simd: S, index: i32x16<S>) -> i32x16<S> {
        let low: u8x64<S> = (index & 15).bitcast();
        let mut found: i32x16<S> =
            u8x64::block_splat(u8x16::simd_from(simd, self.0[0])).swizzle_dyn_within_blocks(low).bitcast();
        if self.1 {
            let later = u8x64::block_splat(u8x16::simd_from(simd, self.0[1])).swizzle_dyn_within_blocks(low);
            found = index.simd_gt(15).select(later.bitcast(), found);
        }
        found & 255
    }

    #[inline(always)]
    fn get<S: Simd>(&self, simd: S, index: i32x16<S>) -> f32x16<S> {
        (self.bytes(simd, index) | ROUNDER.to_bits() as i32).bitcast::<f32x16<S>>() - (ROUNDER + 128.0)
    }
}

/// The levels lie on a smooth curve, so a polynomial gives a value's code without a search.
pub(super) struct Uneven {
    levels: Table,
    low: f32,
    high: f32,
    last: i32,
    /// From the highest power down.
    curve: [f32; DEGREE + 1],
}

impl Levels for Uneven {
    fn new(ascending: &[f32]) -> Self {
        let last = ascending.len() - 1;
        let places: Vec<_> =
            (0..=2 * last).map(|at| f64::from(ascending[at / 2] + ascending[at.div_ceil(2)]) / 2.0).collect();
        let (levels, curve) = (Table::new(last + 1, |code| ascending[code]), polynomial(&places, |at| at as f64 / 2.0));
        Self { levels, low: ascending[0], high: ascending[last], last: last as i32, curve }
    }

    #[inline(always)]
    fn nearest<S: Simd, const EXACT: bool>(&self, simd: S, value: f32x16<S>) -> Rounded<S> {
        let value = if EXACT { within(value, self.low, self.high) } else { value.max(self.low).min(self.high) };
        let mut place = f32x16::splat(simd, self.curve[0]);
        for coefficient in &self.curve[1..] {
            place = place.mul_add(value, *coefficient);
        }
        if !EXACT {
            let code = (place + ROUNDER).bitcast::<i32x16<S>>() & 31;
            return Rounded { code, level: self.levels.get(simd, code) };
        }
        let below = place.to_int::<i32x16<S>>().min(self.last - 1);
        let (lower, upper) = (self.levels.get(simd, below), self.levels.get(simd, below + 1));
        let up = (value + value).simd_gt(lower + upper);
        Rounded { code: up.select(below + 1, below), level: up.select(upper, lower) }
    }
}

/// The least-squares polynomial through `wanted(index)` at `places`, built from polynomials orthogonal on them.
fn polynomial(places: &[f64], wanted: impl Fn(usize) -> f64) -> [f32; DEGREE + 1] {
    type Terms = [f64; DEGREE + 1];
    let at = |terms: &Terms, index: usize| terms.iter().fold(0.0, |sum, term| sum * places[index] + term);
    let share = |basis: &Terms, of: &dyn Fn(usize) -> f64| {
        let sum = |term: &dyn Fn(usize) -> f64| (0..places.len()).map(|i| at(basis, i) * term(i)).sum::<f64>();
        let factor = sum(of) / sum(&|index| at(basis, index));
        basis.map(|term| factor * term)
    };
    let mut bases: Vec<Terms> = Vec::new();
    for power in 0..=DEGREE {
        let plain: Terms = std::array::from_fn(|term| f64::from(term == DEGREE - power));
        let shares: Vec<_> = bases.iter().map(|basis| share(basis, &|index| at(&plain, index))).collect();
        bases.push(std::array::from_fn(|term| plain[term] - shares.iter().map(|share| share[term]).sum::<f64>()));
    }
    std::array::from_fn(|term| bases.iter().map(|basis| share(basis, &wanted)[term]).sum::<f64>() as f32)
}

/// Four codes must have an even number of set bits in all. Otherwise the one that costs least moves.
pub(super) struct Paired {
    alone: Uneven,
    odd: Table,
    /// For each code, the nearest below and above it of the other parity, or the one that there is.
    others: [Table; 2],
}

impl Levels for Paired {
    fn new(ascending: &[f32]) -> Self {
        let (count, odd) = (ascending.len(), |code: usize| code.count_ones() % 2);
        let other = |code: usize, above: bool| {
            let differing = (0..count).filter(|&other| odd(other) != odd(code));
            differing.min_by_key(|&other| ((other > code) != above, other.abs_diff(code))).unwrap_or(code)
        };
        let others = [false, true].map(|above| Table::new(count, |code| other(code, above) as f32 - 128.0));
        Self { alone: Uneven::new(ascending), odd: Table::new(count, |code| odd(code) as f32 - 128.0), others }
    }

    #[inline(always)]
    fn nearest<S: Simd, const EXACT: bool>(&self, simd: S, value: f32x16<S>) -> Rounded<S> {
        self.alone.nearest::<S, EXACT>(simd, value)
    }

    #[inline(always)]
    fn reconcile<S: Simd>(
        &self,
        simd: S,
        values: &[f32x16<S>; 4],
        importance: &[f32x16<S>; 4],
        rounded: &mut [Rounded<S>; 4],
    ) {
        let (mut moved, mut bits) = (*rounded, i32x16::splat(simd, 0));
        let (mut least, mut cheapest) = (f32x16::splat(simd, f32::INFINITY), bits);
        for at in 0..4 {
            let (Rounded { code, level }, twice) = (rounded[at], values[at] + values[at]);
            let (below, above) = (self.others[0].bytes(simd, code), self.others[1].bytes(simd, code));
            let (lower, upper) = (self.alone.levels.get(simd, below), self.alone.levels.get(simd, above));
            let up = twice.simd_gt(lower + upper);
            moved[at] = Rounded { code: up.select(above, below), level: up.select(upper, lower) };
            let cost = importance[at] * (moved[at].level - level) * (moved[at].level + level - twice);
            cheapest = cost.simd_lt(least).select(i32x16::splat(simd, at as i32), cheapest);
            (least, bits) = (cost.min(least), bits ^ code);
        }
        let moving = self.odd.bytes(simd, bits).simd_eq(1).select(cheapest, i32x16::splat(simd, -1));
        for at in 0..4 {
            let moves = moving.simd_eq(at as i32);
            rounded[at].code = moves.select(moved[at].code, rounded[at].code);
            rounded[at].level = moves.select(moved[at].level, rounded[at].level);
        }
    }
}
