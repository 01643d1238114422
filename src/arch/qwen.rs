//! Qwen2, Qwen3 and Qwen3-MoE. Qwen2 has biases, which any matrix may; Qwen3 normalises queries and keys.

use anyhow::Result;

use crate::blocks::{Attention, Builder, Ffn, Moe, embed, head};
use crate::program::Pairing;

pub(super) fn describe(b: &mut Builder) -> Result<()> {
    embed(b, 1.0, b.stream)?;
    b.layers(|b, _| {
        let mut attention = Attention::read(b, Pairing::Halves)?;
        attention.head_norms = b.architecture != "qwen2";
        attention.add(b)?;
        if b.architecture == "qwen3moe" { Moe::default().add(b, "ffn_norm") } else { Ffn::add(b, "ffn_norm") }
    })?;
    head(b, "output_norm", None)
}
