//! The gated feed-forward network: `down(activation(gate(x)) * up(x))`, dense or for each chosen expert.

use anyhow::Result;

use super::{Builder, Linear, Sink};
use crate::program::{Activation, Format, Gate, Op, Product, Routing, Value};

pub struct Ffn {
    pub gate: Linear,
    pub up: Linear,
    pub down: Linear,
    pub activation: Activation,
}

impl Ffn {
    /// The matrices `ffn_gate`, `ffn_up` and `ffn_down`, each followed by `suffix`.
    pub fn read(b: &Builder, suffix: &str, activation: Activation) -> Result<Self> {
        let [gate, up, down] = ["gate", "up", "down"].map(|role| format!("ffn_{role}{suffix}"));
        let stated = if suffix.is_empty() { b.optional_size("feed_forward_length")? } else { None };
        let inner = stated.map_or_else(|| b.dim(&up, 1), Ok)?;
        let (gate, up) = (b.linear(&gate, b.width, inner)?, b.linear(&up, b.width, inner)?);
        Ok(Self { gate, up, down: b.linear(&down, inner, b.width)?, activation })
    }

    /// A whole dense block with SiLU, added to the stream.
    pub fn add(b: &mut Builder, norm: &str) -> Result<()> {
        let x = b.begin("ffn.norm", norm)?;
        Self::read(b, "", Activation::Silu)?.apply(b, ["ffn.up", "ffn.down"], x, Sink::Stream);
        Ok(())
    }

    pub fn apply(&self, b: &mut Builder, [up, down]: [&'static str; 2], x: Value, sink: Sink) -> Value {
        let hidden = self.hidden(b, up, x, None);
        b.product(down, hidden, &self.down, sink)
    }

    /// Everything before `down`.
    pub fn hidden(&self, b: &mut Builder, name: &'static str, x: Value, routing: Option<Routing>) -> Value {
        let gate = Gate { matrix: self.gate.matrix.clone(), bias: b.bias_of(&self.gate), activation: self.activation };
        let width = self.up.matrix.outputs() * routing.map_or(1, |routing| routing.chosen);
        let plain = b.plain_product(x, &self.up, Sink::Apart(Format::Narrow), width);
        let output = plain.output;
        b.push(name, Op::Product(Product { gate: Some(gate), routing, ..plain }));
        output
    }
}
