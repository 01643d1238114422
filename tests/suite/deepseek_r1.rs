//! A file with the shapes and types of a 302 GiB quant of DeepSeek-R1, and the flags of a published run of it on 16
//! RTX 3090s. The tensors are one hole, so the file takes no room. `benches/cluster.rs` uses this too.

use std::io::Seek;
use std::path::Path;

use gperplexity::gguf::{Metadata, ModelFile, TensorLayout, Value, Writer};
use gperplexity::quant::WeightType;
use tempfile::NamedTempFile;

pub const LAYERS: usize = 61;
pub const DENSE_LAYERS: usize = 3;
pub const SPLIT: &str = "24/24/24/24/24/24/24/24/24/24/24/24/24/24/24/24";

/// The layers whose experts each rule puts on its card.
pub fn expert_layers() -> Vec<std::ops::Range<usize>> {
    [3..6, 6..9].into_iter().chain((9..LAYERS).step_by(4).map(|first| first..first + 4)).collect()
}

/// The values of the fifteen `-ot` flags.
pub fn rules() -> Vec<String> {
    let rule = |(card, layers): (usize, std::ops::Range<usize>)| {
        let patterns: Vec<_> = layers.map(|layer| format!(r"blk\.{layer}\.ffn_(down|gate|up)_exps\.weight")).collect();
        format!("{}=CUDA{card}", patterns.join("|"))
    };
    expert_layers().into_iter().enumerate().map(rule).collect()
}

fn metadata() -> Metadata {
    let tiny = ModelFile::open(&Path::new(env!("CARGO_MANIFEST_DIR")).join("models/tiny-deepseek2-Q8_0.gguf")).unwrap();
    let mut metadata = Metadata::default();
    for (key, value) in tiny.metadata.iter().filter(|(key, _)| key.starts_with("tokenizer.")) {
        let padded = |kind: u32, items: &[Value], filler: fn(usize) -> Value| {
            Value::Array(kind, items.iter().cloned().chain((items.len()..129280).map(filler)).collect())
        };
        let value = match (key, value) {
            ("tokenizer.ggml.tokens", Value::Array(kind, items)) => {
                padded(*kind, items, |id| Value::string(&format!("[PAD{id}]")))
            }
            ("tokenizer.ggml.token_type", Value::Array(kind, items)) => padded(*kind, items, |_| Value::I32(5)),
            _ => value.clone(),
        };
        metadata.set(key, value);
    }
    metadata.set("general.architecture", Value::string("deepseek2"));
    let sizes = [
        ("block_count", LAYERS as u32),
        ("leading_dense_block_count", DENSE_LAYERS as u32),
        ("context_length", 163840),
        ("embedding_length", 7168),
        ("feed_forward_length", 18432),
        ("attention.head_count", 128),
        ("attention.head_count_kv", 128),
        ("attention.key_length", 192),
        ("attention.value_length", 128),
        ("attention.q_lora_rank", 1536),
        ("attention.kv_lora_rank", 512),
        ("rope.dimension_count", 64),
        ("expert_count", 256),
        ("expert_used_count", 8),
        ("expert_shared_count", 1),
        ("expert_feed_forward_length", 2048),
        ("expert_gating_func", 2),
    ];
    for (key, size) in sizes {
        metadata.set(&format!("deepseek2.{key}"), Value::U32(size));
    }
    metadata.set("deepseek2.attention.layer_norm_rms_epsilon", Value::F32(1e-6));
    metadata
}

fn tensors() -> Vec<TensorLayout> {
    let mut tensors = Vec::new();
    let mut add = |name: String, kind: &str, dims: &[usize]| {
        tensors.push(TensorLayout { name, dims: dims.to_vec(), kind: WeightType::by_name(kind).unwrap() });
    };
    add("token_embd.weight".into(), "Q8_0", &[7168, 129280]);
    add("output_norm.weight".into(), "F32", &[7168]);
    add("output.weight".into(), "Q6_K", &[7168, 129280]);
    for layer in 0..LAYERS {
        if layer >= DENSE_LAYERS {
            add(format!("blk.{layer}.exp_probs_b.bias"), "F32", &[256]);
        }
        let mut add = |name: &str, kind, dims: &[usize]| add(format!("blk.{layer}.{name}.weight"), kind, dims);
        for (name, size) in [("attn_norm", 7168), ("ffn_norm", 7168), ("attn_q_a_norm", 1536), ("attn_kv_a_norm", 512)]
        {
            add(name, "F32", &[size]);
        }
        add("attn_q_a", "Q6_K", &[7168, 1536]);
        add("attn_q_b", "Q6_K", &[1536, 128 * 192]);
        add("attn_kv_a_mqa", "Q6_K", &[7168, 576]);
        add("attn_kv_b", "Q6_K", &[512, 128 * 256]);
        add("attn_output", "Q6_K", &[128 * 128, 7168]);
        let (suffix, inner) = if layer < DENSE_LAYERS { ("", 18432) } else { ("_shexp", 2048) };
        add(&format!("ffn_gate{suffix}"), "Q6_K", &[7168, inner]);
        add(&format!("ffn_up{suffix}"), "Q6_K", &[7168, inner]);
        add(&format!("ffn_down{suffix}"), "Q6_K", &[inner, 7168]);
        if layer >= DENSE_LAYERS {
            add("ffn_gate_inp", "F32", &[7168, 256]);
            add("ffn_gate_exps", "IQ3_K", &[7168, 2048, 256]);
            add("ffn_up_exps", "IQ3_K", &[7168, 2048, 256]);
            add("ffn_down_exps", "IQ4_K", &[2048, 7168, 256]);
        }
    }
    tensors
}

pub fn sparse_file() -> NamedTempFile {
    let (mut file, tensors) = (NamedTempFile::new().unwrap(), tensors());
    Writer::new(&mut file, &metadata(), &tensors).unwrap();
    let data: usize = tensors.iter().map(|tensor| tensor.size().next_multiple_of(32)).sum();
    let header = file.stream_position().unwrap();
    file.as_file().set_len(header + data as u64).unwrap();
    file
}
