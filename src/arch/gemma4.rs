//! Gemma 4: local and global attention, a norm after every block, and optionally experts beside the dense network,
//! an embedding for each layer, and late layers that reuse earlier keys and values.

use anyhow::{Result, ensure};

use crate::blocks::{Attention, Builder, Ffn, Linear, Moe, Rotation, Sink, embed, head};
use crate::program::*;

const WIDE: Sink = Sink::Apart(Format::Wide);
const NARROW: Sink = Sink::Apart(Format::Narrow);

pub(super) fn describe(b: &mut Builder) -> Result<()> {
    let (scale, own_kv) = ((b.width as f32).sqrt(), b.optional("attention.shared_kv_layers")?.unwrap_or(0));
    let own_kv = b.program.layers.saturating_sub(own_kv);
    embed(b, scale, b.stream)?;
    let mut per_layer = None;
    if let Some(size) = b.optional_size("embedding_length_per_layer_input")? {
        per_layer = Some((size, narrow_stream(b, "embed.keep")));
    }
    let mut latest_kv = [None; 2];
    b.layers(|b, layer| {
        let local: bool = b.required("attention.sliding_window_pattern")?;
        let shared = latest_kv[usize::from(local)].filter(|_| layer >= own_kv);
        ensure!(layer < own_kv || shared.is_some(), "layer {layer} has no earlier layer to share keys with");
        let (mixed, kv) = attention(b, local)?.block(b, shared, WIDE)?;
        latest_kv[usize::from(local)] = Some(kv);
        b.norm("attn.post_norm", mixed, "post_attention_norm", Sink::Stream)?;
        feed_forward(b)?;
        if let Some((size, embedded)) = per_layer {
            layer_embedding(b, layer, size, embedded)?;
        }
        if let Some(factor) = b.optional_tensor("layer_output_scale.weight", &[1])? {
            let (function, output) = (Function::Scale(b.whole(factor)), b.value(b.stream, b.width, Format::Wide));
            let scaling = Pointwise { first: b.stream, second: None, function, output, accumulate: false };
            b.push("layer.scale", Op::Pointwise(scaling));
            b.stream = output;
        }
        Ok(())
    })?;
    let cap = match b.optional::<f32>("final_logit_softcapping")? {
        Some(_) => b.positive("final_logit_softcapping")?,
        None => Some(30.0),
    };
    head(b, "output_norm", cap.map(|cap| cap as f32))
}

/// A copy of the stream that a product can take.
fn narrow_stream(b: &mut Builder, name: &'static str) -> Value {
    b.pointwise(name, Function::Sum(0.5), [b.stream; 2], NARROW)
}

fn attention(b: &Builder, local: bool) -> Result<Attention> {
    let mut attention;
    if local {
        let base = b.positive("rope.freq_base_swa")?.unwrap_or(1e4);
        attention = Attention::read_sized(b, Pairing::Halves, "_swa", |size| Rotation::plain(b, size, base))?;
        attention.window = Some(b.size("attention.sliding_window")?);
    } else {
        attention = Attention::read(b, Pairing::Halves)?;
        b.tensor("rope_freqs.weight", &[attention.rotation.dimensions() / 2])?;
    }
    (attention.scale, attention.value_norm) = (1.0, true);
    Ok(attention.with_head_norms())
}

fn feed_forward(b: &mut Builder) -> Result<()> {
    let x = b.begin("ffn.norm", "ffn_norm")?;
    let mut result = Ffn::read(b, "", Activation::Gelu)?.apply(b, ["ffn.up", "ffn.down"], x, WIDE);
    if b.has("ffn_gate_inp") {
        let dense = b.norm("ffn.dense_norm", result, "post_ffw_norm_1", WIDE)?;
        let routed = experts(b)?;
        let routed = b.norm("moe.post_norm", routed, "post_ffw_norm_2", WIDE)?;
        result = b.pointwise("moe.join", Function::Sum(1.0), [dense, routed], WIDE);
    }
    b.norm("ffn.post_norm", result, "post_ffw_norm", Sink::Stream).map(drop)
}

fn experts(b: &mut Builder) -> Result<Value> {
    let moe = Moe { activation: Activation::Gelu, ..Moe::default() };
    // This `.scale` is the weight of the router's own norm, not a factor on its matrix.
    let rms = Rms { size: b.width, epsilon: b.epsilon, weight: Some(b.vector("ffn_gate_inp.scale", &[b.width])?) };
    let norm = Norm { scale: (b.width as f32).sqrt().recip(), ..b.plain_norm(b.stream, rms, WIDE) };
    let probe = norm.output;
    b.push("moe.router_norm", Op::Norm(norm));
    let router = Linear { matrix: b.bare_matrix("ffn_gate_inp", &[b.width, b.size("expert_count")?])?, bias: None };
    let routing = moe.route(b, probe, router)?;
    let x = b.norm("moe.norm", b.stream, "pre_ffw_norm_2", NARROW)?;
    let sum = b.pointwise("moe.clear", Function::Sum(0.0), [probe; 2], WIDE);
    moe.experts(b, x, routing, sum)?;
    Ok(sum)
}

fn layer_embedding(b: &mut Builder, layer: usize, size: usize, embedded: Value) -> Result<()> {
    let (columns, all) = (layer * size..(layer + 1) * size, b.program.layers * size);
    let (table, looked_up) =
        (b.matrix("per_layer_token_embd", &[all, b.vocabulary])?, b.value(embedded, size, Format::Wide));
    let projection = b.linear("per_layer_model_proj", b.width, all)?.take(RowRuns::of(columns.clone()));
    b.next_block();
    b.push("ple.embed", Op::Embed(Embed { table, columns, scale: (size as f32).sqrt(), output: looked_up }));
    let projected = b.product("ple.project", embedded, &projection, WIDE);
    // The projection is meant to be divided by the root of the width first. Before a norm, that only changes epsilon.
    let rms = Rms { epsilon: b.epsilon * b.width as f32, ..b.rms("per_layer_proj_norm", size)? };
    let norm = b.plain_norm(projected, rms, WIDE);
    let normed = norm.output;
    b.push("ple.norm", Op::Norm(norm));
    let own = b.pointwise("ple.join", Function::Sum(0.5f32.sqrt()), [looked_up, normed], WIDE);
    let own = b.like_stream(own);

    let x = narrow_stream(b, "ple.input");
    let gate = b.project("ple.gate", x, &b.linear("inp_gate", b.width, size)?);
    let gated = b.pointwise("ple.gating", Function::Gated(Activation::Gelu), [gate, own], NARROW);
    let result = b.product("ple.out", gated, &b.linear("proj", size, b.width)?, WIDE);
    b.norm("ple.post_norm", result, "post_norm", Sink::Stream).map(drop)
}
