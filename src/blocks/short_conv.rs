//! The gated short convolution: `out(after * conv(before * input))`, all three made by one matrix.

use anyhow::Result;

use super::{Builder, Sink};
use crate::program::{Conv, Format, Op};

pub fn add(b: &mut Builder) -> Result<()> {
    let (width, tap_count) = (b.width, b.size("shortconv.l_cache")?);
    let x = b.begin("conv.norm", "attn_norm")?;
    let parts = b.linear("shortconv.in_proj", width, 3 * width)?.split([width; 3]);
    let [before, after, input] = parts.map(|part| b.project("conv.in", x, &part));
    let (taps, output) = (b.vector("shortconv.conv.weight", &[tap_count, width])?, b.value(x, width, Format::Narrow));
    let conv = Conv { input, before: Some(before), taps, tap_count, activation: None, after: Some(after), output };
    b.push("conv.conv", Op::Conv(conv));
    b.mix_out("conv.out", output, "shortconv.out_proj", Sink::Stream).map(drop)
}
