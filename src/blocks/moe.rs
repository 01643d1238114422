//! A mixture of experts: a router in F32, the chosen experts, and an optional shared expert.

use anyhow::{Result, bail, ensure};

use super::{Builder, Ffn, Linear, Sink};
use crate::program::{Activation, Format, Function, Gating, Norm, Op, Product, Route, Routing, Value};

pub struct Moe {
    pub gating: Gating,
    pub normalise: bool,
    pub scale: f32,
    pub activation: Activation,
}

impl Default for Moe {
    fn default() -> Self {
        Self { gating: Gating::Softmax, normalise: true, scale: 1.0, activation: Activation::Silu }
    }
}

impl Moe {
    /// The key `expert_gating_func`, if it is set.
    pub fn stated_gating(b: &Builder) -> Result<Option<Gating>> {
        Ok(match b.optional_size("expert_gating_func")? {
            None => None,
            Some(1) => Some(Gating::Softmax),
            Some(2) => Some(Gating::Sigmoid),
            Some(other) => bail!("key {} is {other}; only 1 and 2 are supported", b.key_name("expert_gating_func")),
        })
    }

    /// The whole block, with the shared expert if the layer has one, added to the stream.
    pub fn add(&self, b: &mut Builder, norm: &str) -> Result<()> {
        b.next_block();
        let (rms, wide) = (b.rms(norm, b.width)?, b.value(b.stream, b.width, Format::Wide));
        let norm = Norm { wide_copy: Some(wide), ..b.plain_norm(b.stream, rms, Sink::Apart(Format::Narrow)) };
        let x = norm.output;
        b.push("moe.norm", Op::Norm(norm));
        let routing = self.route(b, wide, b.linear("ffn_gate_inp", b.width, b.size("expert_count")?)?)?;

        // The shared expert comes first, so that all the dense work of a layer can share a stage.
        let names = ["moe.shared_up", "moe.shared_down"];
        if b.has("ffn_gate_inp_shexp") {
            let to_gate = b.linear("ffn_gate_inp_shexp", b.width, 1)?.exact();
            let gate = b.product("moe.shared_gate", wide, &to_gate, Sink::Apart(Format::Wide));
            let shared = Ffn::read(b, "_shexp", self.activation)?.apply(b, names, x, Sink::Apart(Format::Narrow));
            b.pointwise("moe.shared_gating", Function::SigmoidGate, [shared, gate], Sink::Stream);
        } else if b.has("ffn_up_shexp") || b.optional_size("expert_shared_count")?.is_some() {
            Ffn::read(b, "_shexp", self.activation)?.apply(b, names, x, Sink::Stream);
        }
        self.experts(b, x, routing, b.stream)
    }

    /// Chooses experts from a wide input.
    pub fn route(&self, b: &mut Builder, input: Value, router: Linear) -> Result<Routing> {
        let (experts, chosen) = (router.matrix.outputs(), b.size("expert_used_count")?);
        let groups = match b.optional_size("expert_group_count")? {
            Some(groups @ 2..) => Some((groups, b.size("expert_group_used_count")?)),
            _ => None,
        };
        let mut eligible = experts;
        if let Some((groups, used)) = groups {
            let possible = experts.is_multiple_of(groups) && experts >= 2 * groups && used <= groups;
            ensure!(possible, "{experts} experts cannot form {groups} groups of two or more, of which {used} are used");
            eligible = experts / groups * used;
        }
        ensure!(chosen <= eligible, "key {} is {chosen}, of {eligible} experts", b.key_name("expert_used_count"));

        let logits = b.product("moe.router", input, &router.exact(), Sink::Apart(Format::Wide));
        let selection_bias = b.optional_tensor("exp_probs_b.bias", &[experts])?.map(|bias| b.whole(bias));
        let (output, reduction) = (b.value(input, 2 * chosen, Format::Wide), b.options.expert_reduction);
        let &Self { gating, normalise, scale, .. } = self;
        let route = Route { logits, gating, selection_bias, groups, chosen, reduction, normalise, scale, output };
        b.push("moe.route", Op::Route(route));
        Ok(Routing { routes: output, chosen })
    }

    /// Adds the chosen experts' weighted results to `output`.
    pub fn experts(&self, b: &mut Builder, x: Value, routing: Routing, output: Value) -> Result<()> {
        let (width, experts) = (b.width, b.size("expert_count")?);
        let stated = b.optional_size("expert_feed_forward_length")?;
        let inner = stated.map_or_else(|| b.dim("ffn_down_exps", 0), Ok)?;
        let [gate, up] = if b.has("ffn_gate_up_exps") {
            b.experts("ffn_gate_up_exps", width, 2 * inner, experts)?.split([inner; 2])
        } else {
            [b.experts("ffn_gate_exps", width, inner, experts)?, b.experts("ffn_up_exps", width, inner, experts)?]
        };
        let ffn =
            Ffn { gate, up, down: b.experts("ffn_down_exps", inner, width, experts)?, activation: self.activation };
        let hidden = ffn.hidden(b, "moe.up", x, Some(routing));
        let down = b.plain_product(hidden, &ffn.down, Sink::Stream, width);
        b.push("moe.down", Op::Product(Product { routing: Some(routing), output, ..down }));
        Ok(())
    }
}
