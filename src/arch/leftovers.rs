//! Looks at what an architecture did not read, so that nothing that changes the result is ignored.

use anyhow::{Result, ensure};

use crate::blocks::Builder;

/// Keys that change the forward pass where an architecture does not implement them, each with the value that is
/// harmless, besides 0.
const EFFECTIVE_KEYS: &[(&str, f64)] = &[
    ("attention.clamp_kqv", 0.0),
    ("attention.max_alibi_bias", 0.0),
    ("attention.scale", 0.0),
    ("attention.temperature_scale", 0.0),
    ("attention.indexer.top_k", 0.0),
    ("attn_logit_softcapping", 0.0),
    ("embedding_scale", 1.0),
    ("expert_weights_scale", 1.0),
    ("final_logit_softcapping", 0.0),
    ("logit_scale", 1.0),
    ("residual_scale", 1.0),
    ("router_logit_softcapping", 0.0),
];

/// Keys that repeat a tensor's shape, serve other tools, or that llama.cpp also leaves unused where we do. A `*` at
/// either end stands for any text.
const IDLE_KEYS: &str = "\
    attention.head_count_kv attention.key_length* attention.value_length* attention.layer_norm_epsilon \
    attention.q_lora_rank attention.sliding_window* attention.temperature_length context_length \
    expert_count expert_used_count expert_gating_func expert_group_count expert_group_used_count expert_weights_norm \
    expert_shared_count *feed_forward_length full_attention_interval leading_dense_block_count \
    rope.dimension_count* rope.dimension_sections rope.freq_base* rope.scale_linear rope.scaling.attn_factor \
    rope.scaling.factor rope.scaling.finetuned rope.scaling.original_context_length rope.scaling.type \
    rope.scaling.yarn_* shortconv.l_cache ssm.conv_kernel ssm.group_count ssm.inner_size ssm.state_size \
    ssm.time_step_rank vocab_size pooling_type tensor_data_layout classifier.* vision.* audio.* *_token_id";

fn is_idle(key: &str) -> bool {
    IDLE_KEYS.split(' ').any(|idle| match (idle.strip_prefix('*'), idle.strip_suffix('*')) {
        (Some(end), _) => key.ends_with(end),
        (_, Some(start)) => key.starts_with(start),
        _ => key == idle,
    })
}

/// Ends of tensors that calibrate another engine's rounding, or serve its speculative decoding.
const IDLE_TENSORS: &[&str] = &[".input_scale", ".k_scale", ".v_scale", "output_extra.weight"];

/// Gives the architecture's keys of which nothing is known.
pub(super) fn check(b: &Builder) -> Result<Vec<String>> {
    ensure!(b.optional("attention.causal")?.unwrap_or(true), "key {} is false", b.key_name("attention.causal"));
    let (file, prefix, mut unknown) = (b.file, b.key_name(""), Vec::new());
    for (name, _) in file.metadata.iter() {
        ensure!(!name.starts_with("prism.hadamard."), "key {name} marks rotated weights, which are not supported");
        let Some(key) = name.strip_prefix(&prefix).filter(|_| !b.keys_read.borrow().contains(name)) else { continue };
        if let Some(&(_, harmless)) = EFFECTIVE_KEYS.iter().find(|(effective, _)| *effective == key) {
            let value: f64 = file.metadata.required(name)?;
            ensure!(
                value == 0.0 || value == harmless,
                "key {name} is {value}, which is not supported for this architecture"
            );
        } else if !is_idle(key) {
            unknown.push(name.to_owned());
        }
    }
    let declared: usize = b.required("block_count")?;
    for name in file.tensors().iter().map(|tensor| &tensor.name) {
        let layer = name.strip_prefix("blk.").and_then(|rest| rest.split('.').next()?.parse::<usize>().ok());
        let predicts = layer.is_some_and(|layer| (b.program.layers..declared).contains(&layer));
        ensure!(
            predicts || b.tensors_read.borrow().contains(name) || IDLE_TENSORS.iter().any(|end| name.ends_with(end)),
            "tensor {name} is no part of a {} model with these keys; ignoring it could give a wrong result",
            b.architecture
        );
    }
    Ok(unknown)
}
