//! One position in llama.cpp's base file: two F32 values, `scale` and `floor`, then a 16-bit code for each token, whose
//! log-probability is `scale * code + floor`.

use anyhow::{Result, ensure};
use fearless_simd::f32x16;
use fearless_simd::prelude::*;

use crate::metrics::divergence::{Pair, Prediction};
use crate::program::Tally;
use crate::simd::{ROUNDER, exp, load, load_or, vectorized, vectors};

/// Logits further than this below the largest are stored as if they were not. llama.cpp also leaves tokens with a
/// log-probability this far below 0 out of the divergence.
const RANGE: f32 = 16.0;
const LAST_CODE: f32 = u16::MAX as f32;
/// The 16-bit words before the codes.
const HEADER_WORDS: usize = 4;

/// The 16-bit words of a record.
pub fn words(vocabulary: usize) -> usize {
    HEADER_WORDS + vocabulary.next_multiple_of(2)
}

/// `tally` is that of `logits`.
pub fn encode(logits: &[f32], tally: &Tally, record: &mut [u16]) {
    let lowest = minimum(logits).max(tally.max - RANGE).min(tally.max);
    let (scale, floor) = ((tally.max - lowest) / LAST_CODE, lowest - tally.max - tally.sum.ln());
    let (header, codes) = record.split_at_mut(HEADER_WORDS);
    header.copy_from_slice(bytemuck::cast_slice(&[scale, floor]));
    to_codes(logits, lowest, if scale.is_normal() { scale.recip() } else { 0.0 }, codes);
    codes[logits.len()..].fill(0);
}

pub struct Record<'a> {
    scale: f32,
    floor: f32,
    codes: &'a [u16],
}

impl<'a> Record<'a> {
    pub fn new(words: &'a [u16], vocabulary: usize) -> Self {
        let [scale, floor] = bytemuck::pod_read_unaligned(bytemuck::cast_slice(&words[..HEADER_WORDS]));
        Self { scale, floor, codes: &words[HEADER_WORDS..][..vocabulary] }
    }

    fn log_probability(&self, token: usize) -> f32 {
        self.scale * f32::from(self.codes[token]) + self.floor
    }

    /// Whether the token was less likely than the record can say.
    pub fn clamps(&self, token: u32) -> bool {
        self.codes[token as usize] == 0 && self.scale * LAST_CODE > 0.999 * RANGE
    }

    /// Checks that this is a distribution, and leaves its log-probabilities in `decoded`.
    pub fn decode(&self, decoded: &mut [f32]) -> Result<()> {
        let Self { scale, floor, codes } = *self;
        ensure!(
            scale.is_finite() && scale >= 0.0 && floor.is_finite(),
            "its scale is {scale:?} and its floor {floor:?}"
        );
        from_codes(codes, scale, floor, decoded);
        // Rounding to codes moves the sum by less than 2e-4, and clamping raises it.
        let (sum, most) = (mass(decoded), 1.002 + codes.len() as f32 * (-RANGE).exp());
        ensure!((0.998..most).contains(&sum), "its probabilities add up to {sum:?}");
        Ok(())
    }

    /// Compares the `logits` of a tested model, and their `tally`, with what [`Self::decode`] left in `decoded`.
    pub fn pair(&self, decoded: &[f32], logits: &[f32], tally: &Tally, target: u32) -> Pair {
        let top = first_largest(self.codes);
        let loss = -f64::from(self.log_probability(target as usize));
        let base = Prediction { loss, top: top as u32, top_probability: self.log_probability(top).exp().min(1.0) };
        Pair { base, tested: tally.into(), kld: divergence(decoded, logits, tally.max, tally.sum.ln()).into() }
    }
}

vectorized! {
    fn minimum(simd; x: &[f32]) -> f32 {
        let mut least = f32x16::splat(simd, f32::INFINITY);
        for at in vectors(x.len()) {
            least = least.min(load_or(simd, x, at, f32::INFINITY));
        }
        least.reduce_min()
    }

    fn to_codes(_simd; logits: &[f32], lowest: f32, factor: f32, codes: &mut [u16]) {
        for (code, logit) in codes.iter_mut().zip(logits) {
            *code = (((logit - lowest) * factor).clamp(0.0, LAST_CODE) + ROUNDER).to_bits() as u16;
        }
    }

    fn from_codes(_simd; codes: &[u16], scale: f32, floor: f32, decoded: &mut [f32]) {
        for (out, &code) in decoded.iter_mut().zip(codes) {
            *out = scale * f32::from(code) + floor;
        }
    }

    fn first_largest(_simd; codes: &[u16]) -> usize {
        let largest = codes.iter().fold(0, |largest, &code| code.max(largest));
        let block = 64 * codes.chunks(64).take_while(|block| !block.contains(&largest)).count();
        block + codes[block..].iter().take_while(|&&code| code != largest).count()
    }

    fn mass(simd; log_probabilities: &[f32]) -> f32 {
        let mut sum = f32x16::splat(simd, 0.0);
        for at in vectors(log_probabilities.len()) {
            sum += exp(simd, load_or(simd, log_probabilities, at, f32::MIN));
        }
        sum.reduce_sum()
    }

    fn divergence(simd; base: &[f32], logits: &[f32], max: f32, log_sum: f32) -> f32 {
        let mut sum = f32x16::splat(simd, 0.0);
        for at in vectors(base.len()) {
            let (base, tested) = (load_or(simd, base, at, -RANGE), load(simd, logits, at) - max - log_sum);
            sum = base.simd_gt(-RANGE).select(exp(simd, base).mul_add(base - tested, sum), sum);
        }
        sum.reduce_sum()
    }
}
