//! Rounds keys and values as a KV cache of the user's type would.

use anyhow::{Result, ensure};

use super::Builder;
use crate::program::{CacheType, Op, Round, Value};

fn in_blocks(kind: CacheType) -> bool {
    !matches!(kind, CacheType::F16 | CacheType::Bf16)
}

/// Rounds heads of `head_size` values, rotated in runs of `rotation`.
fn round(b: &mut Builder, name: &'static str, round: Round, head_size: usize) -> Result<()> {
    ensure!(
        !in_blocks(round.kind) || head_size.is_multiple_of(32),
        "a cache type with blocks of 32 does not fit this model's heads of {head_size} values; use f16, bf16 or f32"
    );
    let rotates = in_blocks(round.kind) && head_size.is_multiple_of(64) && !b.options.no_cache_rotation;
    b.push(name, Op::Round(Round { rotation: if rotates { round.rotation } else { 1 }, ..round }));
    Ok(())
}

pub fn keys_and_values(b: &mut Builder, [keys, values]: [Value; 2], [key_size, value_size]: [usize; 2]) -> Result<()> {
    if let Some(kind) = b.options.cache_k {
        round(b, "cache.k", Round { value: keys, kind, rotation: 1 << key_size.trailing_zeros() }, key_size)?;
    }
    if let Some(kind) = b.options.cache_v {
        round(b, "cache.v", Round { value: values, kind, rotation: 64 }, value_size)?;
    }
    Ok(())
}

/// Latent attention caches one thing, from which keys and values are both made.
pub fn latent(b: &mut Builder, parts: [Value; 2]) -> Result<()> {
    if b.options.cache_v.is_some() && b.options.cache_v != b.options.cache_k {
        b.warn("-ctv is not used: this model caches one latent for keys and values, and -ctk gives its type".into());
    }
    let Some(kind) = b.options.cache_k else { return Ok(()) };
    parts.into_iter().try_for_each(|value| round(b, "cache.k", Round { value, kind, rotation: 1 }, b.width_of(value)))
}
