//! Llama and Mixtral: attention on adjacent pairs, then a dense network or experts.

use anyhow::Result;

use crate::blocks::{Attention, Builder, Ffn, Moe, embed, head};
use crate::program::Pairing;

pub(super) fn describe(b: &mut Builder) -> Result<()> {
    embed(b, 1.0, b.stream)?;
    b.layers(|b, _| {
        Attention::read(b, Pairing::Adjacent)?.add(b)?;
        match b.optional_size("expert_count")? {
            Some(_) => Moe::default().add(b, "ffn_norm"),
            None => Ffn::add(b, "ffn_norm"),
        }
    })?;
    head(b, "output_norm", None)
}
