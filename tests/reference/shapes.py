"""Writes random models of odd shapes, with every optional key and tensor, and their float64 losses.

    shapes.py FOLDER TEXT

For each NAME it writes NAME.gguf and NAME.json, which has the context and each scored token's loss. A token is a byte.
"""
import json
import struct
import sys
import zlib
from pathlib import Path

import numpy as np

from forward import Model, evaluate

VOCABULARY = 2100  # More than one slab of the head, and no multiple of any tile.


def encode(value):
    """A GGUF value's type id and bytes."""
    if isinstance(value, str):
        return 8, struct.pack("<Q", len(value.encode())) + value.encode()
    if isinstance(value, list):
        items = [encode(item) for item in value]
        return 9, struct.pack("<IQ", items[0][0], len(items)) + b"".join(item for _, item in items)
    kind, layout = {bool: (7, "?"), int: (4, "I"), float: (6, "f")}[type(value)]
    return kind, struct.pack("<" + layout, value)


class Draft:
    def __init__(self, arch, width, layers, keys, final_norm="output_norm"):
        self.width, self.layers, self.tensors, self.prefix = width, layers, {}, ""
        keys = {"embedding_length": width, "block_count": layers, "context_length": 256,
                "attention.layer_norm_rms_epsilon": 2.0 ** -12} | keys
        plain = [*range(33, 127), *range(161, 173), *range(174, 256)]
        others = [byte for byte in range(256) if byte not in plain]
        tokens = [chr(byte if byte in plain else 256 + others.index(byte)) for byte in range(256)]
        tokens += ["ĀĀ"] + [f"[PAD{n}]" for n in range(257, VOCABULARY)]
        self.meta = {f"{arch}.{key}": value for key, value in keys.items()} | {
            "general.architecture": arch, "tokenizer.ggml.model": "gpt2", "tokenizer.ggml.pre": "gpt-2",
            "tokenizer.ggml.tokens": tokens, "tokenizer.ggml.merges": ["Ā Ā"]}
        self.matrix("token_embd", width, VOCABULARY)
        self.norms(width, final_norm)

    def each_layer(self):
        for layer in range(self.layers):
            self.prefix = f"blk.{layer}."
            yield layer
        self.prefix = ""

    def random(self, name, *shape, mean=0.0, spread=0.3):
        name = self.prefix + name
        values = np.random.default_rng(zlib.crc32(name.encode())).standard_normal(shape[::-1])
        self.tensors[name] = (mean + spread * values).astype("<f4")

    def matrix(self, name, *shape, bias=False, scale=0):
        self.random(name + ".weight", *shape, spread=shape[0] ** -0.5)
        if bias:
            self.random(name + ".bias", shape[1])
        if scale:
            self.random(name + ".scale", scale, mean=1.0)

    def norms(self, size, *names):
        for name in names:
            self.random(name + ".weight", size, mean=1.0)

    def attention(self, heads, kv_heads, size, parts="qkv", gate=1, head_norms=True, **extra):
        for part in parts:
            self.matrix("attn_" + part, self.width, size * (gate * heads if part == "q" else kv_heads), **extra)
        self.matrix("attn_output", heads * size, self.width, **extra)
        self.norms(size, *(f"attn_{part}_norm" for part in "qk" if head_norms and part in parts))

    def ffn(self, inner, suffix="", *experts, fused=False, **extra):
        for name, rows in [("gate_up", 2 * inner)] if fused else [("gate", inner), ("up", inner)]:
            self.matrix(f"ffn_{name}{suffix}", self.width, rows, *experts, **extra)
        self.matrix("ffn_down" + suffix, inner, self.width, *experts, **extra)

    def moe(self, inner, experts, selection_bias=False, **extra):
        self.matrix("ffn_gate_inp", self.width, experts)
        self.ffn(inner, "_exps", experts, **extra)
        if selection_bias:
            self.random("exp_probs_b.bias", experts, spread=0.1)

    def write(self, path):
        out = bytearray(b"GGUF" + struct.pack("<IQQ", 3, len(self.tensors), len(self.meta)))
        for key, value in self.meta.items():
            kind, stored = encode(value)
            out += encode(key)[1] + struct.pack("<I", kind) + stored
        data = bytearray()
        for name, values in self.tensors.items():
            out += encode(name)[1] + struct.pack(f"<I{values.ndim}QIQ", values.ndim, *values.shape[::-1], 0, len(data))
            data += values.tobytes() + bytes(-values.nbytes % 32)
        path.write_bytes(out + bytes(-len(out) % 32) + data)


def heads(count, kv, size):
    return {"attention.head_count": count, "attention.head_count_kv": kv, "attention.key_length": size}


def experts(count, used):
    return {"expert_count": count, "expert_used_count": used}


YARN = {"rope.scaling.type": "yarn", "rope.scaling.factor": 4.0, "rope.scaling.original_context_length": 64}


def llama_with_companions():
    d = Draft("llama", 72, 2, heads(3, 1, 24) | {"rope.dimension_count": 16, "rope.scaling.factor": 2.0})
    d.random("rope_freqs.weight", 8, mean=2.0)
    d.matrix("output", 72, VOCABULARY, bias=True, scale=1)
    for _ in d.each_layer():
        d.norms(72, "attn_norm", "ffn_norm")
        d.attention(3, 1, 24, head_norms=False, bias=True, scale=1)
        d.ffn(1300, bias=True, scale=1)
    return d, 1100  # Several segments of keys, and of the down product.


def llama_with_experts():
    d = Draft("llama", 64, 2, heads(4, 2, 16) | experts(5, 2) | YARN | {"rope.scaling.attn_factor": 1.25})
    for _ in d.each_layer():
        d.norms(64, "attn_norm", "ffn_norm")
        d.matrix("attn_qkv", 64, 128)
        d.random("attn_k.bias", 32)
        d.attention(4, 2, 16, parts="", head_norms=False)
        d.moe(40, 5, fused=True, scale=5)
    return d, 77


def deepseek2(keys, lite):
    keys = keys | experts(12, 3) | {"attention.head_count": 3, "attention.kv_lora_rank": 48, "rope.dimension_count": 8,
                                   "leading_dense_block_count": 1, "expert_shared_count": 1}
    d = Draft("deepseek2", 80, 3, keys)
    for layer in d.each_layer():
        d.norms(80, "attn_norm", "ffn_norm")
        d.norms(48, "attn_kv_a_norm")
        d.matrix("attn_kv_a_mqa", 80, 56)
        d.matrix("attn_output", 72, 80)
        if lite:
            d.matrix("attn_q", 80, 144)
            d.matrix("attn_k_b", 40, 48, 3)
            d.matrix("attn_v_b", 48, 24, 3)
        else:
            d.matrix("attn_q_a", 80, 56)
            d.norms(56, "attn_q_a_norm")
            d.matrix("attn_q_b", 56, 144)
            d.matrix("attn_kv_b", 48, 192)
        d.ffn(96, "_shexp" if layer else "")
        if layer:
            d.moe(24, 12, selection_bias=not lite)
    return d, 90


def deepseek2_original_layout():
    return deepseek2(YARN | {
        "attention.key_length": 48, "attention.value_length": 24, "attention.q_lora_rank": 56, "expert_gating_func": 2,
        "expert_group_count": 4, "expert_group_used_count": 2, "expert_weights_norm": True, "expert_weights_scale": 2.5,
        "attention.temperature_scale": 0.5, "attention.temperature_length": 16}, lite=False)


def deepseek2_lite_with_prediction_layer():
    return deepseek2(YARN | {"attention.key_length_mla": 48, "attention.value_length_mla": 24, "nextn_predict_layers": 1,
                             "rope.scaling.yarn_log_multiplier": 0.125}, lite=True)


def qwen35moe():
    d = Draft("qwen35moe", 56, 3, heads(4, 2, 40) | experts(6, 2) | {
        "rope.dimension_count": 20, "rope.dimension_sections": [3, 2, 2, 3], "full_attention_interval": 2,
        "ssm.group_count": 2, "ssm.time_step_rank": 6, "ssm.state_size": 24, "ssm.conv_kernel": 3})
    for layer in d.each_layer():
        d.norms(56, "attn_norm", "post_attention_norm")
        if layer == 1:
            d.attention(4, 2, 40, gate=2)
        else:
            for name, rows in [("attn_qkv", 240), ("attn_gate", 144), ("ssm_alpha", 6), ("ssm_beta", 6)]:
                d.matrix(name, 56, rows)
            d.matrix("ssm_conv1d", 3, 240)
            d.matrix("ssm_out", 144, 56)
            d.norms(24, "ssm_norm")
            d.random("ssm_a", 6, mean=-0.2, spread=0.05)
            d.random("ssm_dt.bias", 6)
        d.moe(24, 6)
        d.ffn(40, "_shexp")
        d.random("ffn_gate_inp_shexp.weight", 56)
    return d, 150


def lfm2(arch, keys):
    d = Draft(arch, 48, 3, heads(6, [0, 3, 0], 8) | {"shortconv.l_cache": 4} | keys, "token_embd_norm")
    for layer in d.each_layer():
        d.norms(48, "attn_norm", "ffn_norm")
        if layer == 1:
            d.attention(6, 3, 8)
        else:
            d.matrix("shortconv.in_proj", 48, 144)
            d.matrix("shortconv.out_proj", 48, 48)
            d.matrix("shortconv.conv", 4, 48)
        d.moe(20, 7, selection_bias=True) if arch == "lfm2moe" else d.ffn(52)
    return d


def lfm2_with_window():
    return lfm2("lfm2", {"attention.sliding_window": 45}), 700


def lfm2moe():
    return lfm2("lfm2moe", experts(7, 4) | {"expert_gating_func": 2}), 65


def gemma4_with_everything():
    local = [True, False, True, False]
    d = Draft("gemma4", 64, 4, heads(4, [2, 1, 2, 1], 32) | experts(4, 2) | {
        "attention.key_length_swa": 16, "attention.sliding_window": 20, "attention.sliding_window_pattern": local,
        "attention.shared_kv_layers": 2, "embedding_length_per_layer_input": 24, "final_logit_softcapping": 3.0})
    d.random("rope_freqs.weight", 16, mean=2.0)
    d.matrix("per_layer_token_embd", 96, VOCABULARY)
    d.matrix("per_layer_model_proj", 64, 96)
    d.norms(24, "per_layer_proj_norm")
    for layer in d.each_layer():
        d.norms(64, "attn_norm", "post_attention_norm", "ffn_norm", "post_ffw_norm", "post_ffw_norm_1", "pre_ffw_norm_2",
                "post_ffw_norm_2", "post_norm")
        d.attention(4, *((2, 16) if local[layer] else (1, 32)), parts=["qkv", "qk", "q", "qk"][layer])
        d.ffn(48)
        d.moe(16, 4, fused=True)
        d.random("ffn_gate_inp.scale", 64, mean=8.0)
        d.random("ffn_down_exps.scale", 4, mean=1.0)
        d.matrix("inp_gate", 64, 24)
        d.matrix("proj", 24, 64)
        d.norms(1, "layer_output_scale")
    return d, 60


CASES = [llama_with_companions, llama_with_experts, deepseek2_original_layout, deepseek2_lite_with_prediction_layer,
         qwen35moe, lfm2_with_window, lfm2moe, gemma4_with_everything]

if __name__ == "__main__":
    folder, ids = Path(sys.argv[1]), list(Path(sys.argv[2]).read_bytes())
    for case in CASES:
        draft, context = case()
        draft.write(folder / f"{case.__name__}.gguf")
        losses = evaluate(Model(draft.meta, draft.tensors), ids, context, chunks=2)
        (folder / f"{case.__name__}.json").write_text(json.dumps({"context": context, "losses": losses.ravel().tolist()}))
