"""The float64 reference: each architecture's forward pass in NumPy, sharing no code with the engine.

Nothing is rounded, so this is the answer that every engine approximates. It is slow, and meant for small models.
"""
import numpy as np

ADJACENT_ROPE = ("llama", "deepseek2")
BOS_BY_DEFAULT = ("llama3", "llama-v3", "llama-bpe", "falcon3", "falcon-h1", "midm-2.0", "lfm2", "tekken", "pixtral")


def sigmoid(x):
    return np.exp(-np.logaddexp(0, -x))


def silu(x):
    return x * sigmoid(x)


def gelu(x):
    return 0.5 * x * (1 + np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x * x * x)))


def softmax(x):
    e = np.exp(x - x.max(-1, keepdims=True))
    return e / e.sum(-1, keepdims=True)


def top(x, n):
    """Indices of the n largest values along the last axis; the lower index wins a tie."""
    return np.argsort(-x, axis=-1, kind="stable")[..., :n]


def causal_conv(x, taps):
    """x [position, channel], taps [channel, K]; the last tap meets the current position."""
    width = taps.shape[1]
    padded = np.pad(x, ((width - 1, 0), (0, 0)))
    return sum(padded[j:j + len(x)] * taps[:, j] for j in range(width))


def attend(q, k, v, scale, window=0):
    """Causal attention on [position, head, dim] arrays; the heads come back concatenated."""
    back = np.subtract.outer(np.arange(len(q)), np.arange(len(q)))
    mask = np.where((back >= 0) & (back < (window or len(q))), 0, -np.inf)
    group = q.shape[1] // k.shape[1]
    return np.hstack([softmax(q[:, h] @ k[:, h // group].T * scale + mask) @ v[:, h // group]
                      for h in range(q.shape[1])])


def delta_rule(q, k, v, g, beta):
    """q, k, v [position, head, dim]; g, beta [position, head]."""
    state = np.zeros((v.shape[1], k.shape[2], v.shape[2]))
    out = np.empty(v.shape)
    for t in range(len(v)):
        state *= np.exp(g[t])[:, None, None]
        u = beta[t, :, None] * (v[t] - (k[t, :, None] @ state)[:, 0])
        state += k[t, :, :, None] * u[:, None]
        out[t] = (q[t, :, None] @ state)[:, 0]
    return out


class Model:
    def __init__(self, meta, tensors):
        """`tensors` maps names to arrays in NumPy order, which is GGUF's dimension list reversed."""
        self.meta, self.tensors = meta, tensors
        self.arch = self.meta["general.architecture"]
        self.n_layer = self.key("block_count") - self.key("nextn_predict_layers", 0)
        self.width = self.key("embedding_length")
        self.eps = self.key("attention.layer_norm_rms_epsilon")
        self.act = gelu if self.arch == "gemma4" else silu
        self.enter(None)

    # ---- the file

    def enter(self, layer):
        """Make tensor names and per-layer keys refer to this layer; drop decoded weights."""
        self.layer, self.decoded = layer, {}

    def key(self, name, default=None):
        return self.meta.get(f"{self.arch}.{name}", default)

    def layer_key(self, name, default=None):
        value = self.key(name, default)
        return value[self.layer] if np.ndim(value) else value

    def resolve(self, name):
        return next((n for n in (f"blk.{self.layer}.{name}", name) if n in self.tensors), None)

    def has(self, name):
        return self.resolve(name + ".weight") is not None

    def tensor(self, name, default=None):
        found = self.resolve(name)
        if found is None:
            if default is None:
                raise SystemExit(f"layer {self.layer}: no tensor {name}")
            return default
        if found not in self.decoded:
            self.decoded[found] = self.tensors[found].astype(np.float64)
        return self.decoded[found]

    def bos(self):
        """The id that replaces the first token of every chunk, or None."""
        model, pre = self.meta["tokenizer.ggml.model"], self.meta.get("tokenizer.ggml.pre")
        wanted = self.meta.get("tokenizer.ggml.add_bos_token", model == "llama" or pre in BOS_BY_DEFAULT)
        if wanted or "gemma4" in (model, pre):
            return self.meta.get("tokenizer.ggml.bos_token_id", 1 if model == "llama" else 11)
        return None

    # ---- shared blocks

    def linear(self, name, x):
        y = x @ self.tensor(name + ".weight").T
        return y * self.tensor(name + ".scale", 1.0) + self.tensor(name + ".bias", 0.0)

    def norm(self, x, name=None):
        y = x / np.sqrt((x * x).mean(-1, keepdims=True) + self.eps)
        return y * self.tensor(name + ".weight") if name else y

    def stretch(self):
        """The rope scaling factor s, and whether it is applied as YaRN."""
        kind = self.key("rope.scaling.type", "linear")
        s = self.key("rope.scaling.factor", self.key("rope.scale_linear")) or 1.0
        return (1.0 if kind == "none" else s), kind == "yarn"

    def rope(self, x, n_rot, local=False, amplitude=None):
        """Rotate the first n_rot values of every head. `local`: a gemma4 sliding-window layer."""
        i = np.arange(n_rot // 2)
        base = self.key("rope.freq_base_swa" if local else "rope.freq_base", 10000.0)
        s, yarn = (1.0, False) if local else self.stretch()
        freq = base ** (-2 * i / n_rot) / (1.0 if local else self.tensor("rope_freqs.weight", 1.0))
        ramp = 1.0
        if yarn:
            trained = self.key("rope.scaling.original_context_length") or self.key("context_length")
            fast, slow = (n_rot * np.log(trained / (2 * np.pi * turns)) / (2 * np.log(base)) for turns in (32, 1))
            lo, hi = max(0, np.floor(fast)), min(n_rot - 1, np.ceil(slow))
            ramp = np.clip((i - lo) / max(0.001, hi - lo), 0, 1)
        freq = freq * (1 - ramp + ramp / s)
        if self.arch.startswith("qwen35"):
            sections = np.array(self.key("rope.dimension_sections"))
            sector = i % sections.sum()
            freq = freq * (sector < 3 * sections[sector % 3])
        if amplitude is None:
            amplitude = 1 + 0.1 * np.log(s) if yarn and s > 1 else 1.0
        amplitude = amplitude * self.key("rope.scaling.attn_factor", 1.0)
        angle = np.arange(len(x))[:, None, None] * freq
        cos, sin = amplitude * np.cos(angle), amplitude * np.sin(angle)
        a, b = (2 * i, 2 * i + 1) if self.arch in ADJACENT_ROPE else (i, i + n_rot // 2)
        y = x.copy()
        y[..., a] = x[..., a] * cos - x[..., b] * sin
        y[..., b] = x[..., a] * sin + x[..., b] * cos
        return y

    def qkv(self, x, dim, q_dim):
        heads = self.layer_key("attention.head_count")
        kv_heads = self.layer_key("attention.head_count_kv", heads)
        if self.has("attn_qkv"):
            parts = np.split(self.linear("attn_qkv", x), [heads * q_dim, heads * q_dim + kv_heads * dim], -1)
            q, k, v = (p + self.tensor(f"attn_{n}.bias", 0.0) for p, n in zip(parts, "qkv"))
        else:
            q, k = self.linear("attn_q", x), self.linear("attn_k", x)
            v = k if self.arch == "gemma4" and not self.has("attn_v") else self.linear("attn_v", x)
        return q.reshape(-1, heads, q_dim), k.reshape(-1, kv_heads, dim), v.reshape(-1, kv_heads, dim)

    def attention(self, x):
        dim = self.key("attention.key_length", self.width // self.layer_key("attention.head_count"))
        gated = self.arch.startswith("qwen35")
        q, k, v = self.qkv(x, dim, 2 * dim if gated else dim)
        gate = sigmoid(q[..., dim:]).reshape(len(x), -1) if gated else 1.0
        q = q[..., :dim]
        if self.has("attn_q_norm"):
            q, k = self.norm(q, "attn_q_norm"), self.norm(k, "attn_k_norm")
        n_rot = self.key("rope.dimension_count", dim)
        window = self.key("attention.sliding_window", 0) if self.arch == "lfm2" else 0
        out = attend(self.rope(q, n_rot), self.rope(k, n_rot), v, dim ** -0.5, window)
        return self.linear("attn_output", out * gate)

    def ffn(self, x, suffix=""):
        hidden = self.act(self.linear("ffn_gate" + suffix, x)) * self.linear("ffn_up" + suffix, x)
        return self.linear("ffn_down" + suffix, hidden)

    def experts(self, x, logits, gating=1, normalise=True, scale=1.0):
        p = {1: softmax, 2: sigmoid}[gating](logits)
        score = p + self.tensor("exp_probs_b.bias", 0.0)
        if self.key("expert_group_count", 1) > 1:
            grouped = score.reshape(len(x), self.key("expert_group_count"), -1)
            kept = top(np.sort(grouped)[..., -2:].sum(-1), self.key("expert_group_used_count"))
            mask = np.full(grouped.shape[:2], -np.inf)
            np.put_along_axis(mask, kept, 0, -1)
            score = (grouped + mask[..., None]).reshape(p.shape)
        chosen = top(score, self.layer_key("expert_used_count"))
        weight = np.take_along_axis(p, chosen, -1)
        if normalise:
            weight = weight / np.maximum(weight.sum(-1, keepdims=True), 2.0 ** -14)
        weight = weight * (scale or 1.0)

        def project(name, e, rows):
            return rows @ self.tensor(name + ".weight")[e].T * self.tensor(name + ".scale", np.ones(p.shape[1]))[e]

        out = np.zeros(x.shape)
        for e in np.unique(chosen):
            at, slot = np.nonzero(chosen == e)
            if self.has("ffn_gate_up_exps"):
                gate, up = np.split(project("ffn_gate_up_exps", e, x[at]), 2, -1)
            else:
                gate, up = project("ffn_gate_exps", e, x[at]), project("ffn_up_exps", e, x[at])
            out[at] += weight[at, slot, None] * project("ffn_down_exps", e, self.act(gate) * up)
        return out

    def feed_forward(self, x):
        if not self.has("ffn_gate_inp"):
            return self.ffn(x)
        logits = self.linear("ffn_gate_inp", x)
        if self.arch == "deepseek2":
            glm_flash = self.n_layer in (47, 48) and len(self.meta["tokenizer.ggml.tokens"]) == 154880
            out = self.experts(x, logits, self.key("expert_gating_func") or (2 if glm_flash else 1),
                               self.key("expert_weights_norm", False), self.key("expert_weights_scale"))
        else:
            out = self.experts(x, logits, self.key("expert_gating_func") if self.arch == "lfm2moe" else 1)
        if self.has("ffn_gate_inp_shexp"):
            out += self.ffn(x, "_shexp") * sigmoid(x @ self.tensor("ffn_gate_inp_shexp.weight").reshape(-1, 1))
        elif self.has("ffn_up_shexp"):
            out += self.ffn(x, "_shexp")
        return out

    # ---- deepseek2

    def latent_attention(self, x):
        heads, rank = self.key("attention.head_count"), self.key("attention.kv_lora_rank")
        n_rot = self.key("rope.dimension_count")
        dim = self.key("attention.key_length_mla") or self.key("attention.key_length")
        plain = dim - n_rot
        if self.has("attn_q"):
            q = self.linear("attn_q", x)
        else:
            q = self.linear("attn_q_b", self.norm(self.linear("attn_q_a", x), "attn_q_a_norm"))
        q = q.reshape(-1, heads, dim)
        s, yarn = self.stretch()
        mu = self.key("rope.scaling.yarn_log_multiplier", 0.0)
        amplitude = 1.0 if mu or not yarn else 1 + 0.1 * np.log(s)
        m = self.key("rope.scaling.attn_factor", 1.0) * (1 + (mu or 0.1) * np.log(s))
        latent, k_rot = np.split(self.linear("attn_kv_a_mqa", x), [rank], -1)
        latent, k_rot = self.norm(latent, "attn_kv_a_norm"), self.rope(k_rot[:, None], n_rot, amplitude=amplitude)
        if self.has("attn_kv_b"):
            k, v = np.split(self.linear("attn_kv_b", latent).reshape(len(x), heads, -1), [plain], -1)
        else:
            k = (latent @ self.tensor("attn_k_b.weight").reshape(heads, rank, plain)).swapaxes(0, 1)
            v = (latent @ self.tensor("attn_v_b.weight").reshape(-1, rank).T).reshape(len(x), heads, -1)
        q = np.concatenate([q[..., :plain], self.rope(q[..., plain:], n_rot, amplitude=amplitude)], -1)
        k = np.concatenate([k, k_rot.repeat(heads, 1)], -1)
        if self.key("attention.temperature_scale"):
            step = np.arange(len(x))[:, None, None] // self.key("attention.temperature_length")
            q = q * (1 + self.key("attention.temperature_scale") * np.log1p(step))
        return self.linear("attn_output", attend(q, k, v, m * m / np.sqrt(dim)))

    # ---- qwen35, qwen35moe

    def delta_net(self, x):
        k_heads, v_heads = self.key("ssm.group_count"), self.key("ssm.time_step_rank")
        dim = self.key("ssm.state_size")
        if self.has("attn_qkv_gate"):
            mixed, z = np.split(self.linear("attn_qkv_gate", x), [(2 * k_heads + v_heads) * dim], -1)
        else:
            mixed, z = self.linear("attn_qkv", x), self.linear("attn_gate", x)
        if self.has("ssm_beta_alpha"):
            b, a = np.split(self.linear("ssm_beta_alpha", x), 2, -1)
        else:
            b, a = self.linear("ssm_beta", x), self.linear("ssm_alpha", x)
        mixed = silu(causal_conv(mixed, self.tensor("ssm_conv1d.weight"))).reshape(len(x), -1, dim)
        q, k, v = np.split(mixed, [k_heads, 2 * k_heads], 1)
        q, k = (y / np.sqrt((y * y).sum(-1, keepdims=True) + self.eps) for y in (q, k))
        source = np.arange(v_heads) % k_heads
        g = self.tensor("ssm_a") * np.logaddexp(0, a + self.tensor("ssm_dt.bias"))
        out = delta_rule(q[:, source] / np.sqrt(dim), k[:, source], v, g, sigmoid(b))
        return self.linear("ssm_out", self.norm(out, "ssm_norm").reshape(z.shape) * silu(z))

    # ---- lfm2, lfm2moe

    def short_conv(self, x):
        b, c, u = np.split(self.linear("shortconv.in_proj", x), 3, -1)
        return self.linear("shortconv.out_proj", c * causal_conv(b * u, self.tensor("shortconv.conv.weight")))

    # ---- gemma4

    def gemma_attention(self, x, carry):
        local = bool(self.layer_key("attention.sliding_window_pattern"))
        dim = self.key("attention.key_length_swa" if local else "attention.key_length")
        n_rot = self.key("rope.dimension_count_swa" if local else "rope.dimension_count", dim)
        if self.layer < self.n_layer - self.key("attention.shared_kv_layers", 0):
            q, k, v = self.qkv(x, dim, dim)
            carry["kv", local] = self.rope(self.norm(k, "attn_k_norm"), n_rot, local), self.norm(v)
        else:
            q = self.linear("attn_qkv" if self.has("attn_qkv") else "attn_q", x)
            q = q.reshape(len(x), -1, dim)[:, :self.layer_key("attention.head_count")]
        q = self.rope(self.norm(q, "attn_q_norm"), n_rot, local)
        window = self.key("attention.sliding_window") if local else 0
        return self.linear("attn_output", attend(q, *carry["kv", local], 1.0, window))

    def gemma_layer(self, x, carry):
        x = x + self.norm(self.gemma_attention(self.norm(x, "attn_norm"), carry), "post_attention_norm")
        y = self.ffn(self.norm(x, "ffn_norm"))
        if self.has("ffn_gate_inp"):
            probe = self.norm(x) * self.tensor("ffn_gate_inp.scale") / np.sqrt(self.width)
            routed = self.experts(self.norm(x, "pre_ffw_norm_2"), probe @ self.tensor("ffn_gate_inp.weight").T)
            y = self.norm(y, "post_ffw_norm_1") + self.norm(routed, "post_ffw_norm_2")
        x = x + self.norm(y, "post_ffw_norm")
        if "per_layer" in carry:
            y = gelu(self.linear("inp_gate", x)) * carry["per_layer"][:, self.layer]
            x = x + self.norm(self.linear("proj", y), "post_norm")
        return x * self.tensor("layer_output_scale.weight", 1.0)

    # ---- the whole pass; `carry` holds what later layers of the same chunk need

    def embed(self, ids, carry):
        x = self.tensor("token_embd.weight")[ids]
        if self.arch == "gemma4":
            x = x * np.sqrt(self.width)
            if size := self.key("embedding_length_per_layer_input"):
                looked_up = self.tensor("per_layer_token_embd.weight")[ids].reshape(len(x), -1, size) * np.sqrt(size)
                projected = self.linear("per_layer_model_proj", x).reshape(len(x), -1, size) / np.sqrt(self.width)
                carry["per_layer"] = (looked_up + self.norm(projected, "per_layer_proj_norm")) / np.sqrt(2)
        return x

    def run_layer(self, x, carry):
        if self.arch == "gemma4":
            return self.gemma_layer(x, carry)
        mix = (self.latent_attention if self.arch == "deepseek2" else
               self.delta_net if self.has("ssm_conv1d") else
               self.short_conv if self.has("shortconv.conv") else self.attention)
        x = x + mix(self.norm(x, "attn_norm"))
        second = "post_attention_norm" if self.arch.startswith("qwen35") else "ffn_norm"
        return x + self.feed_forward(self.norm(x, second))

    def logits(self, x):
        x = self.norm(x, "token_embd_norm" if self.arch.startswith("lfm2") else "output_norm")
        y = self.linear("output" if self.has("output") else "token_embd", x)
        cap = self.key("final_logit_softcapping", 30.0) if self.arch == "gemma4" else 0
        return cap * np.tanh(y / cap) if cap else y


def evaluate(model, ids, ctx, chunks=None):
    """Negative log-likelihoods, [chunk, ctx - 1 - ctx // 2]."""
    count = min(len(ids) // ctx, chunks or len(ids))
    ids = np.array(ids[:count * ctx]).reshape(count, ctx)
    if model.bos() is not None:
        ids[:, 0] = model.bos()
    carry = [{} for _ in ids]
    states = [model.embed(row, c) for row, c in zip(ids, carry)]
    for layer in range(model.n_layer):
        model.enter(layer)
        states = [model.run_layer(x, c) for x, c in zip(states, carry)]
    model.enter(None)
    nll = []
    for x, row in zip(states, ids):
        y = model.logits(x[ctx // 2:-1])
        y = y - y.max(-1, keepdims=True)
        nll.append(np.log(np.exp(y).sum(-1)) - y[np.arange(len(y)), row[ctx // 2 + 1:]])
    return np.array(nll)
