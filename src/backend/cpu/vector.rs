//! Arithmetic on slices, each function written once for every instruction set.
//!
//! Sums run in an order that depends only on the slice, never on how work is shared among threads.

use fearless_simd::prelude::*;
use fearless_simd::{f32x16, i32x16};

use crate::backend::{Element, F16_MAX};
use crate::program::Activation;
use crate::simd::*;

vectorized! {
    /// The bits of the largest absolute value, which are at least those of infinity if any value is not finite.
    pub fn magnitude(simd; x: &[f32]) -> u32 {
        let mut largest = i32x16::splat(simd, 0);
        for at in vectors(x.len()) {
            largest = largest.max(magnitude_bits(load(simd, x, at)));
        }
        largest.reduce_max() as u32
    }

    /// The largest value. It may pass over a NaN.
    pub fn maximum(simd; x: &[f32]) -> f32 {
        let mut largest = f32x16::splat(simd, f32::NEG_INFINITY);
        for at in vectors(x.len()) {
            largest = largest.max(load_or(simd, x, at, f32::NEG_INFINITY));
        }
        largest.reduce_max()
    }

    /// Rounds each value to what `element` can hold.
    pub fn round(simd; x: &mut [f32], element: Element) {
        for at in vectors(if element == Element::F32 { 0 } else { x.len() }) {
            store(rounded(simd, load(simd, x, at), element), x, at);
        }
    }

    /// `1 / sqrt(Σx² / count + epsilon)`. It is NaN if the sum overflows, where 0 would hide that.
    pub fn inverse_root(simd; x: &[f32], count: f32, epsilon: f32) -> f32 {
        let mut sum = f32x16::splat(simd, 0.0);
        for at in vectors(x.len()) {
            let x = load(simd, x, at);
            sum = x.mul_add(x, sum);
        }
        let sum = sum.reduce_sum();
        if sum.is_finite() { (sum / count + epsilon).sqrt().recip() } else { f32::NAN }
    }

    /// `x *= factor * weights`.
    pub fn scale(simd; x: &mut [f32], factor: f32, weights: Option<&[f32]>) {
        for at in vectors(x.len()) {
            let mut scaled = load(simd, x, at) * factor;
            if let Some(weights) = weights {
                scaled *= load(simd, weights, at);
            }
            store(scaled, x, at);
        }
    }

    /// `sum += x * factor`.
    pub fn add_scaled(simd; sum: &mut [f32], x: &[f32], factor: f32) {
        for at in vectors(sum.len()) {
            store(load(simd, x, at).mul_add(factor, load(simd, sum, at)), sum, at);
        }
    }

    /// `x *= activation(gate)`.
    pub fn gate(simd; x: &mut [f32], gate: &[f32], activation: Activation) {
        for at in vectors(x.len()) {
            store(activated(simd, load(simd, gate, at), activation) * load(simd, x, at), x, at);
        }
    }

    /// `x *= sigmoid(gate)`.
    pub fn sigmoid_gate(simd; x: &mut [f32], gate: &[f32]) {
        for at in vectors(x.len()) {
            store(times_sigmoid(simd, load(simd, x, at), load(simd, gate, at)), x, at);
        }
    }

    /// `x = cap * tanh(x / cap)`.
    pub fn soft_cap(simd; x: &mut [f32], cap: f32) {
        for at in vectors(x.len()) {
            let doubled = f32x16::splat(simd, 2.0 * cap);
            store(times_sigmoid(simd, doubled, load(simd, x, at) * (2.0 / cap)) - cap, x, at);
        }
    }

    /// `x = exp((x - top) * factor)`, and returns their sum. `factor` is positive.
    pub fn exponentiate(simd; x: &mut [f32], top: f32, factor: f32) -> f32 {
        let mut sum = f32x16::splat(simd, 0.0);
        for at in vectors(x.len()) {
            let power = exp(simd, (load_or(simd, x, at, f32::NEG_INFINITY) - top) * factor);
            sum += power;
            store(power, x, at);
        }
        sum.reduce_sum()
    }

    /// Rotates the pairs `(first[i], second[i])`.
    pub fn rotate_halves(simd; first: &mut [f32], second: &mut [f32], cos: &[f32], sin: &[f32]) {
        for at in vectors(first.len()) {
            let (u, v) = rotated((load(simd, first, at), load(simd, second, at)), load(simd, cos, at), load(simd, sin, at));
            store(u, first, at);
            store(v, second, at);
        }
    }

    /// Rotates the pairs `(x[2i], x[2i + 1])`.
    pub fn rotate_adjacent(simd; x: &mut [f32], cos: &[f32], sin: &[f32]) {
        for at in vectors(cos.len()) {
            let pairs = load(simd, x, 2 * at).deinterleave(load(simd, x, 2 * at + LANES));
            let (u, v) = rotated(pairs, load(simd, cos, at), load(simd, sin, at));
            let (low, high) = u.interleave(v);
            store(low, x, 2 * at);
            store(high, x, x.len().min(2 * at + LANES));
        }
    }
}

#[inline(always)]
fn rotated<S: Simd>((u, v): (f32x16<S>, f32x16<S>), cos: f32x16<S>, sin: f32x16<S>) -> (f32x16<S>, f32x16<S>) {
    (u * cos - v * sin, u * sin + v * cos)
}

#[inline(always)]
pub fn activated<S: Simd>(simd: S, x: f32x16<S>, activation: Activation) -> f32x16<S> {
    // (1 + tanh y) / 2 is the sigmoid of 2y, so both have one form.
    const GELU: f32 = 1.595_769_2;
    let argument = match activation {
        Activation::Silu => x,
        Activation::Gelu => x * (x * x).mul_add(0.044_715 * GELU, GELU),
    };
    times_sigmoid(simd, x, argument)
}

/// Each value rounded to what `element` can hold, ties to even. F16 overflows to infinity, and NaN stays NaN.
#[inline(always)]
pub fn rounded<S: Simd>(simd: S, x: f32x16<S>, element: Element) -> f32x16<S> {
    let bits: i32x16<S> = x.bitcast();
    match element {
        Element::F32 => x,
        Element::Bf16 => x.simd_eq(x).select(((bits + 0x7fff + ((bits >> 16) & 1)) & !0xffff).bitcast(), x),
        Element::F16 => {
            // Adding a power of two whose last bit is the last that F16 has at this size rounds there.
            let (least, most) = (i32x16::splat(simd, (127 - 14) << 23), i32x16::splat(simd, (127 + 16) << 23));
            let step: f32x16<S> = ((bits & (255 << 23)).max(least).min(most) + (13 << 23)).bitcast();
            let size = (x.abs() + step) - step;
            size.simd_gt(F16_MAX).select(f32x16::splat(simd, f32::INFINITY), size).copysign(x)
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn exp_is_accurate_over_its_range_and_keeps_nan() {
        let inputs: Vec<f32> = (-87_000..87_000).map(|step| step as f32 / 1e3).collect();
        let mut found = inputs.clone();
        exponentiate(&mut found, 0.0, 1.0);
        for (x, y) in inputs.iter().zip(found) {
            assert!((f64::from(y) / f64::from(*x).exp() - 1.0).abs() < 3e-7, "exp({x}) = {y}");
        }
        assert!(exponentiate(&mut [0.0, f32::NAN], 0.0, 1.0).is_nan());
    }

    #[test]
    fn rounding_agrees_with_the_half_crate() {
        let near_ties =
            |high: u32| [0, 0xfff, 0x1000, 0x1001, 0x3000, 0x7fff, 0x8000, 0x8001, 0xf000].map(|low| high << 16 | low);
        let inputs: Vec<_> = (0..=0xffff).flat_map(near_ties).map(f32::from_bits).collect();
        let (mut as_f16, mut as_bf16) = (inputs.clone(), inputs.clone());
        round(&mut as_f16, Element::F16);
        round(&mut as_bf16, Element::Bf16);
        let same = |a: f32, b: f32| a.to_bits() == b.to_bits() || a.is_nan() && b.is_nan();
        for ((x, as_f16), as_bf16) in inputs.into_iter().zip(as_f16).zip(as_bf16) {
            assert!(same(as_f16, half::f16::from_f32(x).to_f32()), "{x:e} became {as_f16:e}");
            assert!(same(as_bf16, half::bf16::from_f32(x).to_f32()), "{x:e} became {as_bf16:e}");
        }
    }

    #[test]
    fn a_nan_has_the_largest_magnitude_at_any_place() {
        for at in 0..37 {
            let mut x = [f32::MIN; 37];
            x[at] = -f32::NAN;
            assert!(f32::from_bits(magnitude(&x)).is_nan());
        }
    }
}
