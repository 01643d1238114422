//! Qwen3.5, dense or with experts: gated delta nets, with gated attention in every few layers.

use anyhow::{Result, ensure};

use crate::blocks::{Attention, Builder, Ffn, Moe, delta_net, embed, head};
use crate::program::Pairing;

pub(super) fn describe(b: &mut Builder) -> Result<()> {
    let interval = b.optional_size("full_attention_interval")?.unwrap_or(4);
    embed(b, 1.0, b.stream)?;
    b.layers(|b, layer| {
        if b.optional("attention.recurrent_layers")?.unwrap_or((layer + 1) % interval != 0) {
            delta_net::add(b)?;
        } else {
            attention(b)?.add(b)?;
        }
        // Despite its name, this norm is on the feed-forward's input.
        let norm = "post_attention_norm";
        if b.architecture == "qwen35moe" { Moe::default().add(b, norm) } else { Ffn::add(b, norm) }
    })?;
    head(b, "output_norm", None)
}

fn attention(b: &Builder) -> Result<Attention> {
    let mut attention = Attention::read(b, Pairing::Halves)?.with_head_norms();
    attention.gated = true;
    // Pairs are dealt to four position axes. For text, three are the token's position and the fourth is 0.
    let sections: Vec<usize> = b.list("rope.dimension_sections")?;
    let total: usize = sections.iter().sum();
    ensure!(sections.len() >= 3 && total > 0, "key {} is {sections:?}", b.key_name("rope.dimension_sections"));
    for (pair, frequency) in attention.rotation.table.frequencies.iter_mut().enumerate() {
        let sector = pair % total;
        if sector >= 3 * sections[sector % 3] {
            *frequency = 0.0;
        }
    }
    Ok(attention)
}
