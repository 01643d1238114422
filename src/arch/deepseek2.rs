//! DeepSeek V2, V3 and R1, Kimi K2 and their kin: latent attention, and routed and shared experts after a dense start.

use anyhow::Result;

use crate::blocks::{Builder, Ffn, Moe, embed, head, mla};
use crate::program::Gating;

pub(super) fn describe(b: &mut Builder) -> Result<()> {
    let dense_layers = b.optional("leading_dense_block_count")?.unwrap_or(0);
    // Files of GLM-4.7-Flash lack the gating key, and llama.cpp knows them by their size.
    let glm_flash = matches!(b.program.layers, 47 | 48) && b.vocabulary == 154_880;
    let moe = Moe {
        gating: Moe::stated_gating(b)?.unwrap_or(if glm_flash { Gating::Sigmoid } else { Gating::Softmax }),
        normalise: b.optional("expert_weights_norm")?.unwrap_or(false),
        scale: b.positive("expert_weights_scale")?.unwrap_or(1.0) as f32,
        ..Moe::default()
    };
    embed(b, 1.0, b.stream)?;
    b.layers(|b, layer| {
        mla::add(b)?;
        if layer < dense_layers { Ffn::add(b, "ffn_norm") } else { moe.add(b, "ffn_norm") }
    })?;
    head(b, "output_norm", None)
}
