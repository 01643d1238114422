//! Rotary frequencies: the model's keys and the user's overrides, turned into a table.

use std::f64::consts::TAU;

use anyhow::{Result, bail, ensure};

use super::{Builder, RopeScaling};
use crate::program::{Constant, ConstantId, RopeTable};

#[derive(Clone)]
pub struct Rotation {
    pub table: RopeTable,
    /// The factor by which the context is stretched.
    pub stretch: f64,
    /// How far YaRN keeps the high frequencies unstretched: 1 with YaRN and 0 without.
    pub extrapolation: f64,
    /// The amplitude before YaRN's part.
    pub factor: f64,
}

impl Rotation {
    /// The model's rotation of `dimensions` values.
    pub fn read(b: &Builder, dimensions: usize) -> Result<Self> {
        let given = &b.options.rope;
        let stored = match b.optional("rope.scaling.type")?.unwrap_or("linear") {
            "none" => RopeScaling::None,
            "linear" => RopeScaling::Linear,
            "yarn" => RopeScaling::Yarn,
            other => bail!("key {} is {other:?}, which is not supported", b.key_name("rope.scaling.type")),
        };
        let scaling = given.scaling.unwrap_or(stored);
        let stored_stretch = b.positive("rope.scaling.factor")?.or(b.positive("rope.scale_linear")?);
        let stretch = given.freq_scale.map(f64::recip).or(stored_stretch);
        let stretch = stretch.filter(|_| scaling != RopeScaling::None).unwrap_or(1.0);
        let extrapolation = given.yarn_ext_factor.unwrap_or(if scaling == RopeScaling::Yarn { 1.0 } else { 0.0 });
        let base = given.freq_base.or(b.positive("rope.freq_base")?).unwrap_or(1e4);

        let trained = b.optional_size("rope.scaling.original_context_length")?.or(b.optional_size("context_length")?);
        let mut rotation = Self { stretch, extrapolation, ..Self::plain(b, dimensions, base)? };
        let mut ramp = (0.0, 0.0);
        if extrapolation != 0.0 {
            let Some(trained) = given.yarn_orig_ctx.or(trained) else {
                bail!("YaRN needs the key {}", b.key_name("context_length"));
            };
            let pair_with = |turns: f64| dimensions as f64 * (trained as f64 / (TAU * turns)).ln() / (2.0 * base.ln());
            ramp.0 = pair_with(given.yarn_beta_fast.unwrap_or(32.0)).floor().max(0.0);
            ramp.1 = pair_with(given.yarn_beta_slow.unwrap_or(1.0)).ceil().min(dimensions as f64 - 1.0);
            rotation.table.amplitude *= 1.0 + 0.1 * stretch.ln().max(0.0);
        }
        for (pair, frequency) in rotation.table.frequencies.iter_mut().enumerate() {
            let kept = extrapolation * (1.0 - ((pair as f64 - ramp.0) / (ramp.1 - ramp.0).max(0.001)).clamp(0.0, 1.0));
            *frequency *= kept + (1.0 - kept) / stretch;
        }
        rotation.table.divisors = b.optional_tensor("rope_freqs.weight", &[dimensions / 2])?;
        Ok(rotation)
    }

    /// A rotation that no scaling applies to.
    pub fn plain(b: &Builder, dimensions: usize, base: f64) -> Result<Self> {
        ensure!(
            dimensions.is_multiple_of(2) && (2..=MAX_DIMENSIONS).contains(&dimensions),
            "rope on {dimensions} values of a head is not possible: it takes an even number, up to {MAX_DIMENSIONS}"
        );
        let factor =
            b.positive("rope.scaling.attn_factor")?.unwrap_or(1.0) * b.options.rope.yarn_attn_factor.unwrap_or(1.0);
        let frequencies = (0..dimensions / 2).map(|pair| base.powf(-2.0 * pair as f64 / dimensions as f64)).collect();
        let table = RopeTable { frequencies, divisors: None, amplitude: factor };
        Ok(Self { table, stretch: 1.0, extrapolation: 0.0, factor })
    }

    pub fn dimensions(&self) -> usize {
        2 * self.table.frequencies.len()
    }

    /// Layers share one table, which is large at long contexts.
    pub fn constant(&self, b: &mut Builder) -> ConstantId {
        let identity =
            |t: &RopeTable| (t.frequencies.clone(), t.amplitude, t.divisors.as_ref().map(|d| d.name.clone()));
        let same = |constant: &Constant| matches!(constant, Constant::Rope(t) if identity(t) == identity(&self.table));
        let known = b.program.constants.iter().position(same).map(ConstantId);
        known.unwrap_or_else(|| b.constant(Constant::Rope(self.table.clone())))
    }
}

const MAX_DIMENSIONS: usize = 4096;
