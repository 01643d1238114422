//! LFM2 and LFM2-MoE: gated short convolutions, attention in a few layers, and experts after a dense start.

use anyhow::{Context, Result};

use crate::blocks::{Attention, Builder, Ffn, Moe, embed, head, short_conv};
use crate::program::Pairing;

pub(super) fn describe(b: &mut Builder) -> Result<()> {
    let (dense_layers, window) = match b.architecture {
        "lfm2" => (usize::MAX, b.optional_size("attention.sliding_window")?),
        _ => (b.optional("leading_dense_block_count")?.unwrap_or(0), None),
    };
    embed(b, 1.0, b.stream)?;
    b.layers(|b, layer| {
        // The format has no key for a layer's kind: one without key heads is a convolution.
        if b.required::<usize>("attention.head_count_kv")? == 0 {
            short_conv::add(b)?;
        } else {
            let mut attention = Attention::read(b, Pairing::Halves)?.with_head_norms();
            attention.window = window;
            attention.add(b)?;
        }
        if layer < dense_layers {
            return Ffn::add(b, "ffn_norm");
        }
        let gating = Moe::stated_gating(b)?.context("the model has no key lfm2moe.expert_gating_func")?;
        b.tensor("exp_probs_b.bias", &[b.size("expert_count")?])?;
        Moe { gating, ..Moe::default() }.add(b, "ffn_norm")
    })?;
    // Despite its name, this norm is applied after the last layer.
    head(b, "token_embd_norm", None)
}
