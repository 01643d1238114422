//! Grouped-query attention, with the options that architectures add to it.

use anyhow::{Result, ensure};

use super::{Builder, Linear, Rotation, Sink, cache};
use crate::program::{self, Format, Function, Op, Pairing, Rms, Rope, Value};

pub struct Attention {
    heads: usize,
    kv_heads: usize,
    key_size: usize,
    value_size: usize,
    pairing: Pairing,
    pub rotation: Rotation,
    pub scale: f32,
    pub window: Option<usize>,
    /// Queries and keys are normalised head by head, before rope.
    pub head_norms: bool,
    /// Values are normalised without a weight, and made by the keys' matrix where they have none of their own.
    pub value_norm: bool,
    /// Each query head is followed by a gate for that head's output.
    pub gated: bool,
}

impl Attention {
    pub fn read(b: &Builder, pairing: Pairing) -> Result<Self> {
        Self::read_sized(b, pairing, "", |dimensions| Rotation::read(b, dimensions))
    }

    /// `suffix` ends the keys that give the sizes.
    pub fn read_sized(
        b: &Builder,
        pairing: Pairing,
        suffix: &str,
        rotation: impl FnOnce(usize) -> Result<Rotation>,
    ) -> Result<Self> {
        let heads = b.size("attention.head_count")?;
        let kv_heads = b.optional("attention.head_count_kv")?.unwrap_or(heads);
        ensure!(heads.is_multiple_of(kv_heads), "{heads} query heads cannot share {kv_heads} key heads evenly");
        let key_size = b.optional_size(&format!("attention.key_length{suffix}"))?.unwrap_or(b.width / heads);
        let value_size = b.optional_size(&format!("attention.value_length{suffix}"))?.unwrap_or(key_size);
        let rotated = b.optional_size(&format!("rope.dimension_count{suffix}"))?.unwrap_or(key_size);
        ensure!(rotated <= key_size, "rope on {rotated} values does not fit heads of {key_size}");
        Ok(Self {
            heads,
            kv_heads,
            key_size,
            value_size,
            pairing,
            rotation: rotation(rotated)?,
            scale: (key_size as f32).sqrt().recip(),
            window: None,
            head_norms: false,
            value_norm: false,
            gated: false,
        })
    }

    pub fn with_head_norms(self) -> Self {
        Self { head_norms: true, ..self }
    }

    /// The whole block, added to the stream.
    pub fn add(&self, b: &mut Builder) -> Result<()> {
        self.block(b, None, Sink::Stream).map(drop)
    }

    /// The block's result, and the keys and values that it used: `shared` if given, else its own.
    pub fn block(&self, b: &mut Builder, shared: Option<[Value; 2]>, sink: Sink) -> Result<(Value, [Value; 2])> {
        let &Self { heads, kv_heads, key_size, value_size, scale, window, .. } = self;
        let x = b.begin("attn.norm", "attn_norm")?;
        let query_size = if self.gated { key_size + value_size } else { key_size };
        let outputs = [heads * query_size, kv_heads * key_size, kv_heads * value_size];
        let value_matrix = if self.value_norm && !b.has("attn_v") { "attn_k" } else { "attn_v" };
        let own = || b.linears("attn_qkv", ["attn_q", "attn_k", value_matrix], b.width, outputs);
        // A layer that shares keys and values need not have matrices for them.
        let mut q = if b.has("attn_qkv") { own()?[0].clone() } else { b.linear("attn_q", b.width, outputs[0])? };
        let own = shared.is_none().then(own).transpose()?;
        let gate = self.gated.then(|| {
            let [query, gate] = q.split_heads(heads, [key_size, value_size]);
            q = query;
            gate
        });

        let queries = b.project("attn.q", x, &q);
        self.rotate(b, "attn.q_rope", queries, "attn_q_norm")?;
        let made = own.map(|[_, k, v]| self.keys_and_values(b, x, &k, &v)).transpose()?;
        let [keys, values] = made.or(shared).expect("they are made whenever they are not shared");
        ensure!(
            b.width_of(keys) == outputs[1] && b.width_of(values) == outputs[2],
            "shared keys differ in their heads"
        );
        b.ignore(if shared.is_some() { &["attn_k", "attn_v", "attn_k_norm"] } else { &[] });

        let mut output = b.value(x, heads * value_size, Format::Narrow);
        let attend =
            program::Attention { queries, keys, shared_keys: None, values, heads, kv_heads, scale, window, output };
        b.push("attn.attend", Op::Attention(attend));
        if let Some(gate) = gate {
            let gate = b.project("attn.gate", x, &gate);
            output = b.pointwise("attn.gating", Function::SigmoidGate, [output, gate], Sink::Apart(Format::Narrow));
        }
        Ok((b.mix_out("attn.out", output, "attn_output", sink)?, [keys, values]))
    }

    fn keys_and_values(&self, b: &mut Builder, x: Value, k: &Linear, v: &Linear) -> Result<[Value; 2]> {
        let keys = b.project("attn.k", x, k);
        self.rotate(b, "attn.k_rope", keys, "attn_k_norm")?;
        let mut values = b.project("attn.v", x, v);
        if self.value_norm {
            let rms = Rms { size: self.value_size, epsilon: b.epsilon, weight: None };
            let norm = b.plain_norm(values, rms, Sink::Apart(Format::Narrow));
            values = norm.output;
            b.push("attn.v_norm", Op::Norm(norm));
        }
        cache::keys_and_values(b, [keys, values], [self.key_size, self.value_size])?;
        Ok([keys, values])
    }

    fn rotate(&self, b: &mut Builder, name: &'static str, value: Value, norm: &str) -> Result<()> {
        let norm = self.head_norms.then(|| b.rms(norm, self.key_size)).transpose()?;
        let (rotated, table) = (0..self.rotation.dimensions(), self.rotation.constant(b));
        let rope =
            Rope { value, head_size: self.key_size, norm, rotated, pairing: self.pairing, table, temperature: None };
        b.push(name, Op::Rope(rope));
        Ok(())
    }
}
