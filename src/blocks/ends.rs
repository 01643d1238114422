//! The two ends of a model: the embedding and the head.

use anyhow::Result;

use super::Builder;
use crate::program::{Embed, Format, Op, Score, Tally, Value};

/// Writes `scale` times each token's embedding to `output`.
pub fn embed(b: &mut Builder, scale: f32, output: Value) -> Result<()> {
    let table = b.matrix("token_embd", &[b.width, b.vocabulary])?;
    b.push("embed", Op::Embed(Embed { table, columns: 0..b.width, scale, output }));
    Ok(())
}

/// The final norm and the scores, which go to the host.
pub fn head(b: &mut Builder, norm: &str, cap: Option<f32>) -> Result<()> {
    b.stream = b.select(b.stream);
    let input = b.begin("head.norm", norm)?;
    let linear = b.linear(if b.has("output") { "output" } else { "token_embd" }, b.width, b.vocabulary)?;
    let (bias, output) = (b.bias_of(&linear), b.value(input, Tally::WIDTH, Format::Wide));
    b.push("head.score", Op::Score(Score { input, matrix: linear.matrix, bias, cap, output }));
    b.push("head.emit", Op::Emit(output));
    Ok(())
}
