//! Which tensors may be quantized at all, and which type stands in where rows do not fit a block.

use std::sync::LazyLock;

use regex::RegexSet;

use crate::gguf::Tensor;
use crate::quant::WeightType;

/// What engines read as floats, or what is too small and too sensitive: patterns of `ARCHITECTURE NAME`.
const EXEMPT: &[&str] = &[
    r"_norm\.weight|ffn_gate_(inp|tid2eid)\.weight|engram_gate\.weight|attn_rel_b\.weight",
    r" (position_embd|token_types)\.weight$",
    r"ssm_conv1d|shortconv\.conv\.weight|altup|laurel|per_layer_model_proj|indexer\.[kq]_proj\.weight",
    r"time_mix_(first|[wva][012]|g[12]|decay_w[12]|lerp_fused)\.weight",
    r"\.(position_embd|rel_pos|patch_embd|patch_merger)|sam\.(pos_embd|neck\.|net_)|conv2d_spatial\.weight",
    r" a\.(conv1d|gen\.wav\.quant)\.|conv_dw|a\.rvq\.codebook|mm\.a\.code_embd",
    r"^(metis16|glm5-next|xing4_0) .*hc_",
    r"^(kimi-k31|glm5-next) .*indexer\.(attn_q_b|attn_k|proj)",
    r"^glm5-next .*(indexer_compressor_(gate|ape)|(ssm_([fg]_[ab]|beta)|attn_(kv_a_mqa|[kv]_b))\.weight)",
    r"^metis16 (depth_mem_|cont_|.*(stream_embd|attn_pass_lora|ffn_exp_embd))",
    r"^limite .*(attn_(ve_)?gate\.weight|mudd_)",
    r"^inkling2(_loop)? .*((_conv|_clip|_res_query|attn_rel_bias)\.weight|\.loop_)",
    r"^zaya1 .*(ffn_router_|cca_conv_grp)",
    r"^vllm-decision2 decision\.",
];

pub(super) fn named(name: &str) -> &'static WeightType {
    WeightType::by_name(name).expect("the name is from the table of types")
}

/// Whether a recipe or a rule may change a tensor's type.
pub fn is_quantizable(tensor: &Tensor, architecture: &str) -> bool {
    static PATTERNS: LazyLock<RegexSet> = LazyLock::new(|| RegexSet::new(EXEMPT).expect("the patterns are valid"));
    let is_table = !tensor.kind.is_quantized() && !tensor.kind.has_scales();
    let is_matrix = tensor.rows() > 1 && tensor.columns() > 0;
    is_matrix
        && !is_table
        && tensor.name.ends_with("weight")
        && !PATTERNS.is_match(&format!("{architecture} {}", tensor.name))
}

/// `wanted`, or if rows of `columns` do not fit its blocks, what llama.cpp takes instead, or for its own types
/// ik_llama.cpp.
pub fn fitting_type(wanted: &'static WeightType, columns: usize) -> &'static WeightType {
    if columns.is_multiple_of(wanted.block) {
        return wanted;
    }
    named(match wanted.name {
        _ if !columns.is_multiple_of(32) => "F16",
        "Q2_K" | "Q3_K" => "Q4_0",
        "Q4_K" | "IQ4_K" => "Q5_0",
        "Q5_K" => "Q5_1",
        "IQ5_K" => "Q6_0",
        "Q6_K" => "Q8_0",
        _ => "IQ4_NL",
    })
}
