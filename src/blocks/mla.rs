//! Multi-head latent attention, in the unabsorbed form: keys and values are expanded, which is cheaper for prefill.

use anyhow::{Context, Result, ensure};

use super::{Builder, Linear, Rotation, Sink, cache};
use crate::program::{Attention, Constant, Format, Matrix, Op, Pairing, Rope, RowRuns, Value};

pub fn add(b: &mut Builder) -> Result<()> {
    let (heads, rank) = (b.size("attention.head_count")?, b.size("attention.kv_lora_rank")?);
    let size = |key: &str| b.optional_size(&format!("{key}_mla"))?.map_or_else(|| b.size(key), Ok);
    let (key_size, value_size) = (size("attention.key_length")?, size("attention.value_length")?);
    let rotated = b.size("rope.dimension_count")?;
    let plain = key_size.checked_sub(rotated).filter(|&plain| plain > 0);
    let plain = plain.with_context(|| format!("rope on {rotated} values leaves nothing of keys of {key_size}"))?;
    let (rotation, magnitude) = yarn(b, rotated)?;
    let table = rotation.constant(b);
    let rope = |value, head_size: usize, temperature| {
        let rotated = head_size - rotated..head_size;
        Op::Rope(Rope { value, head_size, norm: None, rotated, pairing: Pairing::Adjacent, table, temperature })
    };

    let x = b.begin("attn.norm", "attn_norm")?;
    let queries = queries(b, x, heads * key_size)?;
    let temperature = match b.positive("attention.temperature_scale")? {
        Some(scale) => {
            Some(b.constant(Constant::Temperature { scale, length: b.size("attention.temperature_length")? }))
        }
        None => None,
    };
    b.push("attn.q_rope", rope(queries, key_size, temperature));

    let [to_latent, to_shared] = b.linear("attn_kv_a_mqa", b.width, rank + rotated)?.split([rank, rotated]);
    let latent = b.product("attn.kv_a", x, &to_latent, Sink::Apart(Format::Wide));
    let latent = b.norm("attn.kv_norm", latent, "attn_kv_a_norm", Sink::Apart(Format::Narrow))?;
    let shared = b.project("attn.k_shared", x, &to_shared);
    b.push("attn.k_rope", rope(shared, rotated, None));
    cache::latent(b, [latent, shared])?;

    let [k, v] = expansions(b, heads, rank, [plain, value_size])?;
    let (keys, values) = (b.project("attn.k", latent, &k), b.project("attn.v", latent, &v));
    let (output, scale) =
        (b.value(x, heads * value_size, Format::Narrow), magnitude.powi(2) / (key_size as f64).sqrt());
    let (shared_keys, scale) = (Some(shared), scale as f32);
    let attend = Attention { queries, keys, shared_keys, values, heads, kv_heads: heads, scale, window: None, output };
    b.push("attn.attend", Op::Attention(attend));
    b.mix_out("attn.out", output, "attn_output", Sink::Stream).map(drop)
}

fn queries(b: &mut Builder, x: Value, outputs: usize) -> Result<Value> {
    let (input, matrix) = if b.has("attn_q") {
        (x, "attn_q")
    } else {
        let down = b.linear("attn_q_a", b.width, b.size("attention.q_lora_rank")?)?;
        let low = b.product("attn.q_a", x, &down, Sink::Apart(Format::Wide));
        (b.norm("attn.q_norm", low, "attn_q_a_norm", Sink::Apart(Format::Narrow))?, "attn_q_b")
    };
    Ok(b.project("attn.q", input, &b.linear(matrix, b.width_of(input), outputs)?))
}

/// The matrices that turn the latent into each head's key and value.
fn expansions(b: &Builder, heads: usize, rank: usize, [plain, value_size]: [usize; 2]) -> Result<[Linear; 2]> {
    if b.has("attn_kv_b") {
        // Files that have all three quantized them separately, and batches use this one.
        b.ignore(&["attn_k_b", "attn_v_b"]);
        return Ok(b.linear("attn_kv_b", rank, heads * (plain + value_size))?.split_heads(heads, [plain, value_size]));
    }
    let runs = RowRuns { first: 0, length: rank, stride: rank, count: heads };
    let k = Matrix { runs, transposed: true, ..b.matrix("attn_k_b", &[plain, rank, heads])? };
    Ok([k, b.matrix("attn_v_b", &[rank, value_size, heads])?].map(|matrix| Linear { matrix, bias: None }))
}

/// The rotation, and the factor on queries and keys alike. Here YaRN's magnitude goes into the attention scale.
fn yarn(b: &mut Builder, rotated: usize) -> Result<(Rotation, f64)> {
    let mut rotation = Rotation::read(b, rotated)?;
    let multiplier = b.positive("rope.scaling.yarn_log_multiplier")?;
    if rotation.stretch != 1.0 {
        ensure!(rotation.extrapolation != 0.0, "linear rope scaling is not defined for latent attention; YaRN is");
        match multiplier {
            Some(_) => rotation.table.amplitude = rotation.factor,
            None => b.warn(format!(
                "the model uses YaRN but has no key {}; engines disagree on such files, and this follows llama.cpp",
                b.key_name("rope.scaling.yarn_log_multiplier")
            )),
        }
    }
    let magnitude = rotation.factor * (1.0 + multiplier.unwrap_or(0.1) * rotation.stretch.ln());
    Ok((rotation, magnitude))
}
