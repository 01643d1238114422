//! Flags, keys and tensors that change what is measured do so as in llama.cpp, each program in its exact arithmetic.
//!
//! The forms of an architecture that no small model has are made here, from those that exist and from seeded noise.

use std::path::PathBuf;

use gperplexity::gguf::{Metadata, Value};
use xxhash_rust::xxh3::xxh3_64_with_seed;

use crate::binary::Folder;
use crate::draft::Draft;
use crate::support::outside;

const RUN: &str = "-m model.gguf -f text.txt -c 128 -b 128 --chunks 3";

struct Both {
    folder: Folder,
    peer: PathBuf,
}

impl Both {
    fn on(draft: &Draft) -> Option<Self> {
        let (peer, folder) = (outside("GPERPLEXITY_LLAMA_CPP")?, Folder::with("tiny-qwen3-Q8_0.gguf"));
        draft.save(&folder.path("model.gguf"));
        Some(Self { folder, peer })
    }

    fn ours(&self, flags: &str) -> Vec<f64> {
        running(&self.folder.run(&format!("{RUN} -dev none --precision f32 {flags}")).ends(0).stdout)
    }

    /// Asserts that the programs agree within `tolerance`, and gives our values.
    #[track_caller]
    fn agree(&self, flags: &str, tolerance: f64) -> Vec<f64> {
        let theirs = running(&self.folder.llama_perplexity(&self.peer, &format!("{RUN} {flags}")));
        let ours = self.ours(flags);
        assert!(distance(&ours, &theirs) <= tolerance, "{flags}: {ours:?} {theirs:?}");
        ours
    }

    /// The same for each line of flags, whose effect must also be well above the tolerance.
    #[track_caller]
    fn agree_on_effects(&self, lines: &[&str], tolerance: f64) {
        let plain = self.ours("");
        for flags in lines {
            let effect = distance(&self.agree(flags, tolerance), &plain);
            assert!(effect > 3.0 * tolerance, "{flags} changes only {effect}");
        }
    }
}

fn running(stdout: &str) -> Vec<f64> {
    let values = regex::Regex::new(r"\[\d+\]([\d.]+),").unwrap();
    let values: Vec<f64> = values.captures_iter(stdout).map(|found| found[1].parse().unwrap()).collect();
    assert_eq!(values.len(), 3, "{stdout}");
    values
}

fn distance(found: &[f64], expected: &[f64]) -> f64 {
    found.iter().zip(expected).map(|(a, b)| (a / b - 1.0).powi(2)).sum::<f64>().sqrt()
}

/// Adds a tensor whose values lie within `spread` of `centre`.
fn add_noise(draft: &mut Draft, name: &str, dims: &[usize], centre: f32, spread: f32) {
    let unit = |at: usize| xxh3_64_with_seed(name.as_bytes(), at as u64) as i64 as f32 / i64::MAX as f32;
    draft.add(name, dims, |at| centre + spread * unit(at));
}

const ROPE: &[&str] = &[
    "--rope-freq-base 3000",
    "--rope-scaling linear --rope-freq-scale 0.5",
    "--rope-scaling yarn --rope-scale 4 --yarn-orig-ctx 64",
    "--rope-scaling yarn --rope-scale 4 --yarn-orig-ctx 512 --yarn-beta-fast 8 --yarn-beta-slow 3",
    "--rope-scaling yarn --rope-scale 4 --yarn-orig-ctx 512 --yarn-ext-factor 0.5",
    "--yarn-attn-factor 1.3",
];

#[test]
fn rope_flags_and_strides() {
    for (name, tolerance) in [("tiny-qwen3-Q8_0.gguf", 1e-5), ("tiny-qwen35-Q8_0.gguf", 1e-5), (GEMMA, GELU_TABLE)] {
        let Some(both) = Both::on(&Draft::expanded(name)) else { return };
        both.agree_on_effects(ROPE, tolerance);
        both.agree_on_effects(&["--ppl-stride 32", "--ppl-stride 100 -c 256 -b 256"], tolerance);
    }
}

#[test]
fn rope_flags_and_overrides_with_latent_attention() {
    let Some(both) = Both::on(&Draft::expanded("tiny-deepseek2-Q8_0.gguf")) else { return };
    let lines = [
        "--rope-scaling none",
        "--rope-scale 8 --yarn-orig-ctx 256 --rope-freq-base 5000",
        "--override-kv deepseek2.expert_used_count=int:1,deepseek2.expert_weights_scale=float:1.5",
        "--override-kv deepseek2.expert_weights_norm=bool:false,tokenizer.ggml.add_bos_token=bool:false",
    ];
    both.agree_on_effects(&lines, 1e-5);
    both.agree_on_effects(&["-ctk q4_0 -ctv q4_0 -fa on"], 2e-3);
}

#[test]
fn caches_round_keys_and_values() {
    let Some(both) = Both::on(&Draft::expanded("tiny-qwen3-Q8_0.gguf")) else { return };
    for kind in ["q8_0", "q5_1", "q5_0", "q4_1", "q4_0", "iq4_nl"] {
        both.agree_on_effects(&[&format!("-ctv {kind} -fa on")], 1e-4);
    }
    both.agree_on_effects(&["-ctv bf16 -fa on"], 2e-5);
    // llama.cpp also rounds the queries to 8 bits, which hides the effect of the finer types on keys.
    both.agree_on_effects(&["-ctk q4_1", "-ctk q4_0", "-ctk iq4_nl"], 1e-3);
}

/// No engine applies `-ser` any more, so the middle value is a float64 evaluation of its rule.
#[test]
fn expert_reduction_drops_the_weaker_experts() {
    let Some(both) = Both::on(&Draft::expanded("tiny-qwen3moe-Q8_0.gguf")) else { return };
    let best_only = both.agree("--override-kv qwen3moe.expert_used_count=int:1", 1e-5);
    for (flags, expected) in
        [("-ser 1,1", best_only), ("-ser 1,0.5", vec![134.621338, 196.904603, 239.907003]), ("-ser 1,0", both.ours(""))]
    {
        let found = both.ours(flags);
        assert!(distance(&found, &expected) <= 1e-5, "{flags}: {found:?} {expected:?}");
    }
}

#[test]
fn llama_with_rope_factors_biases_and_experts() {
    let mut draft = Draft::expanded("tiny-qwen3moe-Q8_0.gguf");
    let mut renamed = Metadata::default();
    for (key, value) in draft.metadata.iter().filter(|(key, _)| !key.ends_with("expert_feed_forward_length")) {
        renamed.set(&key.replace("qwen3moe.", "llama."), value.clone());
    }
    renamed.set("general.architecture", Value::string("llama"));
    renamed.set("llama.feed_forward_length", Value::U32(32));
    draft.metadata = renamed;
    draft.tensors.retain(|(layout, _)| !layout.name.contains("q_norm") && !layout.name.contains("k_norm"));
    draft.add("rope_freqs.weight", &[32], |pair| 1.0 + pair as f32 / 4.0);
    for (name, size) in [("attn_q", 256), ("attn_k", 64), ("attn_v", 64), ("attn_output", 64)] {
        add_noise(&mut draft, &format!("blk.1.{name}.bias"), &[size], 0.0, 0.3);
    }
    let Some(both) = Both::on(&draft) else { return };
    both.agree("", 1e-5);
}

const GEMMA: &str = "tiny-gemma4-Q8_0.gguf";
/// llama.cpp takes GELU from a table of F16 values.
const GELU_TABLE: f64 = 8e-5;

#[test]
fn gemma_with_experts_layer_embeddings_and_shared_keys() {
    let mut draft = Draft::expanded(GEMMA);
    // Layers 3 and 4 repeat 1 and 2, a local and a global one, and take their keys and values.
    for (mut layout, bytes) in draft.tensors.clone() {
        let Some((layer, rest)) = layout.name.strip_prefix("blk.").and_then(|rest| rest.split_once('.')) else {
            continue;
        };
        if layer != "0" {
            layout.name = format!("blk.{}.{rest}", layer.parse::<usize>().unwrap() + 2);
            draft.tensors.push((layout, bytes));
        }
    }
    let pattern = [true, true, false, true, false];
    let heads = pattern.map(|local| Value::I32(1 + i32::from(local)));
    for (key, value) in [
        ("block_count", Value::U32(5)),
        ("attention.sliding_window_pattern", Value::Array(7, pattern.map(Value::Bool).into())),
        ("attention.head_count_kv", Value::Array(5, heads.into())),
        ("attention.shared_kv_layers", Value::U32(2)),
        ("embedding_length_per_layer_input", Value::U32(32)),
        ("expert_count", Value::U32(4)),
        ("expert_used_count", Value::U32(2)),
        ("expert_feed_forward_length", Value::U32(32)),
    ] {
        draft.metadata.set(&format!("gemma4.{key}"), value);
    }
    let vocabulary = draft.tensor("token_embd.weight").0.dims[1];
    add_noise(&mut draft, "per_layer_token_embd.weight", &[5 * 32, vocabulary], 0.0, 0.2);
    add_noise(&mut draft, "per_layer_model_proj.weight", &[64, 5 * 32], 0.0, 0.2);
    add_noise(&mut draft, "per_layer_proj_norm.weight", &[32], 1.0, 0.5);
    for layer in 0..5 {
        let mut add = |name: &str, dims: &[usize], centre| {
            add_noise(&mut draft, &format!("blk.{layer}.{name}"), dims, centre, 0.2);
        };
        add("inp_gate.weight", &[64, 32], 0.0);
        add("proj.weight", &[32, 64], 0.0);
        add("ffn_gate_inp.weight", &[64, 4], 0.0);
        add("ffn_gate_inp.scale", &[64], 8.0);
        add("ffn_gate_up_exps.weight", &[64, 64, 4], 0.0);
        add("ffn_down_exps.weight", &[32, 64, 4], 0.0);
        add("ffn_down_exps.scale", &[4], 0.4);
        for norm in ["post_norm", "pre_ffw_norm_2", "post_ffw_norm_1", "post_ffw_norm_2"] {
            add(&format!("{norm}.weight"), &[64], 0.5);
        }
    }
    let Some(both) = Both::on(&draft) else { return };
    // With all experts in use, no near tie in the router can tell the programs apart.
    both.agree("--override-kv gemma4.expert_used_count=int:4", GELU_TABLE);
    both.agree("", 4.0 * GELU_TABLE);
}

/// Powers of two move between a matrix and its scale without rounding.
#[test]
fn scale_tensors_multiply_every_matrix_and_each_expert() {
    for name in ["deepseek2-Q4_K_M", "qwen35moe-Q4_K_M", "qwen35-merged-Q8_0", "lfm2moe-Q4_K_M", "qwen2-Q8_0"] {
        let name = format!("tiny-{name}.gguf");
        let (folder, mut draft) = (Folder::with(&name), Draft::of(&name));
        for (layout, _) in draft.tensors.clone() {
            let is_matrix =
                layout.dims.len() > 1 && !layout.name.contains("conv.conv") && !layout.name.contains("conv1d");
            let Some(stem) = layout.name.strip_suffix(".weight").filter(|_| is_matrix) else {
                continue;
            };
            let experts = if stem.ends_with("exps") { layout.dims[2] } else { 1 };
            let factor = |expert: usize| [4.0, 0.5, 16.0][expert % 3];
            draft.change_values(&layout.name, |values| {
                let each = values.len() / experts;
                values.iter_mut().enumerate().for_each(|(at, value)| *value /= factor(at / each));
            });
            draft.add(&format!("{stem}.scale"), &[experts], factor);
            draft.add(&format!("{stem}.input_scale"), &[experts], |_| 3.0);
        }
        draft.save(&folder.path("scaled.gguf"));
        let exact = |flags: &str| folder.score(&format!("--precision f32 {flags}")).ppl();
        approx::assert_relative_eq!(exact("-m scaled.gguf"), exact(""), max_relative = 1e-6);
    }
}
