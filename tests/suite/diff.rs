//! `diff`: errors of weights against plain sums, errors of outputs against whole runs, and advice that helps.

use gperplexity::gguf::{ModelFile, Value};
use serde_json::Value as Json;

use crate::binary::{Folder, Run};
use crate::draft::Draft;
use crate::support::{model, outside, relative_error};

const BASE: &str = "tiny-qwen35moe-BF16.gguf";
const QUANT: &str = "tiny-qwen35moe-Q4_K_M.gguf";
const TEXT: &str = "-f text.txt -c 64 --chunks 2";

/// `model.gguf` against a draft.
fn against(folder: &Folder, draft: &Draft, flags: &str) -> Run {
    draft.save(&folder.path("quant.gguf"));
    folder.run(&format!("diff model.gguf quant.gguf {flags}"))
}

fn number(value: &Json) -> f64 {
    value.as_f64().unwrap_or_else(|| panic!("{value} is no number"))
}

/// Rounds to steps of the values' root mean square, which leaves an SQNR of about 11 dB.
fn coarsen(values: &mut [f32]) {
    let step = (values.iter().map(|value| value * value).sum::<f32>() / values.len() as f32).sqrt();
    values.iter_mut().for_each(|value| *value = (*value / step).round() * step);
}

#[test]
fn errors_of_weights_are_those_of_the_decoded_values() {
    let folder = Folder::with(BASE);
    let run = against(&folder, &Draft::of(QUANT), "").ends(0).prints("By role").prints("--tensor-type");
    let files = [BASE, QUANT].map(|name| ModelFile::open(&model(name)).unwrap());
    let tensors = run.json["tensors"].as_array().unwrap();
    assert_eq!(tensors.len(), files[0].tensors().len());
    for tensor in tensors {
        let [base, quant] = files.each_ref().map(|file| file.tensor(tensor["name"].as_str().unwrap()).unwrap());
        assert!(tensor["base_type"] == base.kind.name && tensor["quant_type"] == quant.kind.name);
        let (base, quant) = (base.to_f32(), quant.to_f32());
        let most = base.iter().zip(&quant).map(|(a, b)| (a - b).abs()).fold(0.0, f32::max);
        approx::assert_relative_eq!(number(&tensor["max_abs_error"]), most.into(), max_relative = 1e-6);
        if most > 0.0 {
            let expected = -20.0 * relative_error(&quant, &base).log10();
            approx::assert_abs_diff_eq!(number(&tensor["sqnr_db"]), expected, epsilon = 1e-4);
        } else {
            assert!(tensor["identical"] == true && tensor["sqnr_db"].is_null());
        }
    }
    assert_eq!(folder.run("diff model.gguf quant.gguf -t 5").json["tensors"], run.json["tensors"]);
}

#[test]
fn any_architecture_has_its_worst_expert_and_its_odd_tensors_named() {
    let (folder, mut draft) = (Folder::with(BASE), Draft::of(BASE));
    draft.metadata.set("general.architecture", Value::string("novel"));
    draft.change_values("blk.1.ffn_up_exps.weight", |values| {
        coarsen(values.chunks_mut(values.len() / 4).nth(2).unwrap())
    });
    draft.change_values("output.weight", |values| values.iter_mut().for_each(|value| *value *= 4.0));
    draft.add("output.scale", &[1], |_| 0.25);
    draft.tensor("output_norm.weight").0.name = "final\x1b[2J".into();
    draft.tensor("token_embd.weight").0.dims.reverse();
    let run = against(&folder, &draft, "").ends(0).prints(r"final\u{1b}[2J").prints("differs in shape");
    let (worst, next) = (&run.json["tensors"][0], &run.json["tensors"][1]);
    assert!(worst["name"] == "blk.1.ffn_up_exps.weight" && worst["worst_experts"][0]["expert"] == 2, "{worst}");
    assert_eq!(next["identical"], true, "a scale counts with its weights");
    assert_eq!(run.json["only_in_base"][0], "output_norm.weight");
    against(&folder, &draft, TEXT).ends(1).says("\"novel\"");
    against(&folder, &Draft::of("tiny-qwen3-Q8_0.gguf"), "").ends(1).says("no tensor of the same name and shape");
    against(&folder, &Draft::of("tiny-deepseek2-Q8_0.gguf"), TEXT).ends(1).says("but the quant is deepseek2 with");
}

#[test]
fn a_model_does_not_differ_from_itself() {
    let run = Folder::with(QUANT).run(&format!("diff model.gguf model.gguf {TEXT}")).ends(0).prints("No tensor would");
    let outputs = &run.json["outputs"];
    assert!(outputs["kld"] == 0.0 && outputs["base_ppl"] == outputs["quant_ppl"], "{outputs}");
    let layers = outputs["layers"].as_array().unwrap();
    assert!(layers.iter().all(|layer| layer["stream_error"] == 0.0 && layer["routing_changed"] == 0.0));
}

#[test]
fn both_models_run_as_they_do_alone_on_any_devices() {
    let folder = Folder::with(BASE);
    let run = against(&folder, &Draft::of(QUANT), TEXT).ends(0).prints("routing changed");
    for (name, field) in [("model", "base_ppl"), ("quant", "quant_ppl")] {
        let alone = folder.run(&format!("-m {name}.gguf {TEXT} --precision fine")).ppl();
        approx::assert_relative_eq!(number(&run.json["outputs"][field]), alone, max_relative = 1e-9);
    }
    let tensors = run.json["tensors"].as_array().unwrap();
    let shares: f64 = tensors.iter().filter_map(|tensor| tensor["effect"]["estimated_kld"].as_f64()).sum();
    approx::assert_relative_eq!(shares, number(&run.json["outputs"]["kld"]), max_relative = 1e-9);
    for devices in ["--virtual-devices 2:16", "--virtual-devices 3 -ts 1,1,1 -ot exps=CUDA2"] {
        let placed = folder.run(&format!("diff model.gguf quant.gguf {TEXT} {devices}")).ends(0);
        assert_eq!(placed.json["tensors"], run.json["tensors"], "{devices}");
    }
}

/// Every tensor has a little noise, and one at a time has much.
#[test]
fn a_worsened_tensor_ranks_first_on_every_architecture() {
    for (name, tensors) in [
        ("deepseek2-lite-Q8_0", &["blk.0.attn_kv_a_mqa", "blk.1.ffn_down_exps", "blk.1.ffn_up_shexp"][..]),
        ("gemma4-Q8_0", &["blk.0.attn_v", "blk.2.ffn_gate", "token_embd"]),
        ("lfm2-Q8_0", &["blk.0.shortconv.in_proj", "blk.1.attn_output"]),
        ("qwen2-Q8_0", &["blk.1.attn_k", "blk.0.ffn_norm"]),
        ("qwen35-merged-Q8_0", &["blk.1.attn_qkv_gate", "blk.3.attn_q"]),
        ("qwen3moe-Q8_0", &["blk.0.ffn_gate_inp", "blk.1.ffn_gate_exps", "output"]),
    ] {
        let name = format!("tiny-{name}.gguf");
        let (folder, mut noisy) = (Folder::with(&name), Draft::of(&name));
        for (layout, _) in noisy.tensors.clone().iter().filter(|(layout, _)| layout.dims.len() > 1) {
            let ripple = |(at, value): (usize, &mut f32)| *value *= 1.0 + 0.003 * (at as f32).sin();
            noisy.change_values(&layout.name, |values| values.iter_mut().enumerate().for_each(ripple));
        }
        for tensor in tensors.iter().map(|tensor| format!("{tensor}.weight")) {
            let mut draft = noisy.clone();
            draft.change_values(&tensor, coarsen);
            assert_eq!(against(&folder, &draft, TEXT).ends(0).json["tensors"][0]["name"], tensor, "{name}");
        }
    }
}

#[test]
fn a_damaged_quant_gets_its_verdict_and_its_table() {
    let folder = Folder::with(BASE);
    for (value, flags) in [(f32::NAN, ""), (f32::NAN, TEXT), (3e38, TEXT)] {
        let mut draft = Draft::of(BASE);
        draft.change_values("blk.0.ssm_out.weight", |values| values[..64].fill(value));
        let run = against(&folder, &draft, flags).ends(3).says("blk.0.ssm_out.weight");
        assert!(run.json["tensors"][0]["name"] == "blk.0.ssm_out.weight" && run.json["advice"].is_null());
        assert!(!run.json["message"].as_str().unwrap().contains("model.gguf"), "{}", run.stderr);
    }
}

#[test]
fn llama_quantize_makes_the_advised_mix_and_it_is_better() {
    let Some(peer) = outside("GPERPLEXITY_LLAMA_CPP") else { return };
    let folder = Folder::with(BASE);
    let made = |rules: &str| {
        let quantize = format!("'{}/llama-quantize' {rules} model.gguf quant.gguf Q3_K_M 1", peer.display());
        folder.script(&format!("{{ {quantize}; }} >/dev/null 2>&1")).ends(0);
        folder.run("diff model.gguf quant.gguf -f text.txt -c 128 --chunks 4").ends(0)
    };
    let before = made("");
    let after = made(before.stdout.split_once("made the quant:\n").unwrap().1.trim_end());
    let upgrades = before.json["advice"]["upgrades"].as_array().unwrap();
    let extra: f64 = upgrades.iter().map(|upgrade| number(&upgrade["extra_bytes"])).sum();
    assert_eq!(number(&after.json["total"]["bytes"]), number(&before.json["total"]["bytes"]) + extra);
    let [before, after] = [before, after].map(|run| number(&run.json["outputs"]["kld"]));
    // Spread over all tensors, 5% more bytes would remove a fifth.
    assert!(after < 0.7 * before, "{before} {after}");
}
