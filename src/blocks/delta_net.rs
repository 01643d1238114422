//! The gated delta net: a short convolution, then a recurrent state for each head, then a gated norm.

use anyhow::{Result, ensure};

use super::{Builder, Sink};
use crate::program::{Activation, Conv, DeltaNet, Format, Norm, Op};

pub fn add(b: &mut Builder) -> Result<()> {
    let (key_heads, value_heads) = (b.size("ssm.group_count")?, b.size("ssm.time_step_rank")?);
    let (head_size, tap_count) = (b.size("ssm.state_size")?, b.size("ssm.conv_kernel")?);
    let (inner, channels) = (value_heads * head_size, (2 * key_heads + value_heads).saturating_mul(head_size));
    ensure!(
        b.optional("ssm.inner_size")?.unwrap_or(inner) == inner && value_heads.is_multiple_of(key_heads),
        "the ssm keys do not describe {value_heads} value heads of {head_size} that share {key_heads} key heads"
    );
    let [to_mixed, to_gate] = b.linears("attn_qkv_gate", ["attn_qkv", "attn_gate"], b.width, [channels, inner])?;
    let [to_beta, to_alpha] = b.linears("ssm_beta_alpha", ["ssm_beta", "ssm_alpha"], b.width, [value_heads; 2])?;

    let x = b.begin("delta.norm", "attn_norm")?;
    let input = b.project("delta.qkv", x, &to_mixed);
    let (taps, mixed) = (b.vector("ssm_conv1d.weight", &[tap_count, channels])?, b.value(x, channels, Format::Narrow));
    let activation = Some(Activation::Silu);
    b.push(
        "delta.conv",
        Op::Conv(Conv { input, before: None, taps, tap_count, activation, after: None, output: mixed }),
    );

    let beta = b.product("delta.beta", x, &to_beta, Sink::Apart(Format::Wide));
    let alpha = b.product("delta.alpha", x, &to_alpha, Sink::Apart(Format::Wide));
    let (rate, bias) = (b.vector("ssm_a", &[value_heads])?, b.vector("ssm_dt.bias", &[value_heads])?);
    let (epsilon, output) = (b.epsilon, b.value(x, inner, Format::Narrow));
    let rule = DeltaNet { mixed, beta, alpha, rate, bias, key_heads, value_heads, head_size, epsilon, output };
    b.push("delta.rule", Op::DeltaNet(rule));

    let (gate, rms) = (Some(b.project("delta.gate", x, &to_gate)), b.rms("ssm_norm", head_size)?);
    let norm = Norm { gate, ..b.plain_norm(output, rms, Sink::Apart(Format::Narrow)) };
    let gated = norm.output;
    b.push("delta.out_norm", Op::Norm(norm));
    b.mix_out("delta.out", gated, "ssm_out", Sink::Stream).map(drop)
}
