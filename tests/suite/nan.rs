//! The ways in which a file or a precision gives NaN, each named with its place and cause by the real program.

use std::os::unix::fs::FileExt;
use std::sync::Arc;

use gperplexity::commands::{Model, TextSettings, TextSource};
use gperplexity::gguf::{ModelFile, Tensor, Value as Key};
use proptest::prelude::Rng;
use serde_json::{Value, json};

use crate::binary::{Folder, Run};
use crate::draft::Draft;
use crate::support::{model, outside};
use crate::weight_types::seeded;

const DENSE: &str = "tiny-qwen3-Q8_0.gguf";
const MOE: &str = "tiny-lfm2moe-Q8_0.gguf";
const UNTIED: &str = "tiny-qwen35moe-BF16.gguf";
const HALF_NAN: [u8; 2] = [0x00, 0x7e];

impl Folder {
    fn tensor(&self, name: &str) -> Arc<Tensor> {
        ModelFile::open(&self.path("model.gguf")).unwrap().tensor(name).unwrap().clone()
    }

    /// Overwrites bytes of a tensor, and returns what stood there.
    fn plant(&self, tensor: &Tensor, offset: usize, bytes: &[u8]) -> Vec<u8> {
        let file = std::fs::File::options().read(true).write(true).open(self.path("model.gguf")).unwrap();
        let (mut before, at) = (bytes.to_vec(), (tensor.extent.start + offset) as u64);
        file.read_exact_at(&mut before, at).unwrap();
        file.write_all_at(bytes, at).unwrap();
        before
    }

    /// A model whose tensors are multiplied by these factors, and stored as F32.
    fn rescaled(name: &str, factors: &[(&str, f32)]) -> Self {
        let (folder, mut draft) = (Self::with(name), Draft::of(name));
        for &(tensor, factor) in factors {
            draft.change_values(tensor, |values| values.iter_mut().for_each(|value| *value *= factor));
        }
        draft.save(&folder.path("model.gguf"));
        folder
    }

    /// A run and `check` both blame the file, with these fields. The run prints no perplexity.
    #[track_caller]
    fn is_damaged(&self, fields: Value) -> Run {
        self.run("check model.gguf").blames("weights", fields.clone()).prints("fault: ");
        let run = self.score("").blames("weights", fields);
        assert!(!run.stdout.contains('['), "{}", run.stdout);
        run
    }
}

impl Run {
    #[track_caller]
    fn blames(self, cause: &str, fields: Value) -> Self {
        let run = self.ends(3);
        let fault = run.json["fault"].as_object().unwrap();
        assert!(fault.keys().eq(["cause", "chunk", "token", "layer", "op", "tensor", "expert", "device"]));
        assert!(fault["cause"] == cause && run.json["status"] == "fault", "{}", run.stderr);
        for (key, value) in fields.as_object().unwrap() {
            assert_eq!(&fault[key], value, "{key} in {fault:?}\n{}", run.stderr);
        }
        run
    }
}

#[test]
fn a_nan_scale_is_named_by_row_block_and_byte() {
    // In the queries, other engines' maximum over the scores swallows it.
    for (name, op) in [("blk.1.ffn_down.weight", "ffn.down"), ("blk.1.attn_q.weight", "attn.q")] {
        let folder = Folder::with(DENSE);
        let tensor = folder.tensor(name);
        folder.plant(&tensor, 3400, &HALF_NAN);
        let place = format!("row {}, block 100, byte {}", 3200 / tensor.columns(), tensor.extent.start + 3400);
        let run = folder.is_damaged(json!({ "tensor": name, "layer": 1, "expert": null })).says(&place);
        run.blames("weights", json!({ "op": op, "chunk": 1 })).says("The file is damaged");
    }
}

#[test]
fn a_nan_in_an_expert_that_the_text_never_uses_is_found() {
    let (folder, mut draft) = (Folder::with(MOE), Draft::of(MOE));
    draft.change_values("blk.1.exp_probs_b.bias", |biases| biases[2] = -3.0);
    draft.save(&folder.path("model.gguf"));
    folder.score("--trace trace.json").ends(0);
    assert_eq!(serde_json::from_slice::<Value>(&folder.read("trace.json")).unwrap()["layers"][2]["experts"][2], 0);

    let tensor = folder.tensor("blk.1.ffn_down_exps.weight");
    folder.plant(&tensor, 2 * tensor.size() / tensor.dim(2), &HALF_NAN);
    let run = folder.is_damaged(json!({ "tensor": tensor.name, "layer": 1, "expert": 2, "chunk": null }));
    run.blames("weights", json!({ "op": "moe.down" })).says("imatrix covers expert 2");
}

fn a_nan_planted_in_any_tensor_is_named(name: &str) {
    let (folder, mut random) = (Folder::with(name), seeded());
    for tensor in ModelFile::open(&folder.path("model.gguf")).unwrap().tensors() {
        let (row, mut scales) = (random.next_u32() as usize % tensor.rows(), Vec::new());
        let bytes = &tensor.bytes()[row * tensor.row_bytes()..][..tensor.row_bytes()];
        tensor.kind.for_each_scale(bytes, 1, |scale| scales.push(scale.offset));
        let offset = row * tensor.row_bytes() + scales[random.next_u32() as usize % scales.len()];
        let before = folder.plant(tensor, offset, &[0xff; 4][..if tensor.kind.name == "F32" { 4 } else { 2 }]);
        let expert = tensor.name.contains("_exps").then(|| row / tensor.dim(1));
        let layer = tensor.name.split('.').nth(1).and_then(|layer| layer.parse::<usize>().ok());
        let fields = json!({ "tensor": tensor.name, "expert": expert, "layer": layer });
        let byte = format!("byte {} of", tensor.extent.start + offset);
        folder.run("check model.gguf").blames("weights", fields.clone()).prints(&byte);
        folder.score("-c 16 --chunks 2").blames("weights", fields).says(&byte);
        folder.plant(tensor, offset, &before);
    }
}

#[test]
fn a_nan_planted_in_any_tensor_of_deepseek2_is_named() {
    a_nan_planted_in_any_tensor_is_named("tiny-deepseek2-IQK.gguf");
}

#[test]
fn a_nan_planted_in_any_tensor_of_qwen35moe_is_named() {
    a_nan_planted_in_any_tensor_is_named("tiny-qwen35moe-Q4_K_M.gguf");
}

#[test]
fn a_nan_planted_in_any_tensor_of_lfm2moe_is_named() {
    a_nan_planted_in_any_tensor_is_named("tiny-lfm2moe-Q4_K_M.gguf");
}

#[test]
fn finite_damage_gets_no_perplexity() {
    let folder = Folder::with(MOE);
    let (down, norm) = (folder.tensor("blk.0.ffn_down.weight"), folder.tensor("token_embd_norm.weight"));
    for (tensor, offset, bytes, evidence) in [
        (&down, 0, vec![0; down.size()], "is all zero"),
        (&down, 5000, vec![0; 1 << 19], "the download may be incomplete"),
        (&down, 3400, vec![0xff, 0x7b], "absurd scale"),
        (&norm, 0, vec![0; norm.size()], "is all zero"),
    ] {
        let before = folder.plant(tensor, offset, &bytes);
        folder.is_damaged(json!({ "tensor": tensor.name })).says(evidence);
        folder.plant(tensor, offset, &before);
    }
    let experts = folder.tensor("blk.2.ffn_up_exps.weight");
    folder.plant(&experts, 0, &vec![0; experts.size() / experts.dim(2)]);
    folder.run("check model.gguf").ends(0).prints("note: blk.2.ffn_up_exps.weight (Q8_0): 1 dead expert");
    assert_eq!(folder.score("").ends(0).says("1 dead expert").json["findings"][0]["fault"], false);
}

#[test]
fn overlapping_cut_and_incomplete_files_are_errors() {
    let folder = Folder::with(DENSE);
    let (mut bytes, name) = (folder.read("model.gguf"), b"blk.1.ffn_up.weight");
    folder.write("cut.gguf", &bytes[..200_000]);
    let at = bytes.windows(name.len()).position(|window| window == name).unwrap() + name.len() + 4 + 2 * 8 + 4;
    let offset = u64::from_le_bytes(bytes[at..at + 8].try_into().unwrap());
    bytes[at..at + 8].copy_from_slice(&(offset - 64).to_le_bytes());
    folder.write("overlap.gguf", bytes);
    Draft::of(DENSE).save_shards(&folder.path("part"), 3);
    folder.run("check part-00003-of-00003.gguf").ends(0).prints("No damage found");
    std::fs::remove_file(folder.path("part-00002-of-00003.gguf")).unwrap();
    for (file, cause) in [
        ("overlap.gguf", "but blk.1.ffn_up.weight starts after"),
        ("cut.gguf", "it has 200000 of"),
        ("part-00003-of-00003.gguf", "missing 1 of its 3 shards: part-00002"),
    ] {
        folder.run(&format!("check {file}")).ends(1).says(cause);
        folder.score(&format!("-m {file}")).ends(1).says(cause);
    }
}

#[test]
fn check_takes_any_architecture_and_lists_every_finding() {
    let (folder, mut draft) = (Folder::with(DENSE), Draft::of(DENSE));
    draft.metadata = [("general.architecture", Key::string("unheard-of"))].into_iter().collect();
    draft.tensor("blk.0.ffn_up.weight").1.fill(0);
    draft.tensor("blk.1.attn_k.weight").1[..2].copy_from_slice(&HALF_NAN);
    draft.save(&folder.path("model.gguf"));
    let run = folder.run("check -m model.gguf").blames("weights", json!({ "tensor": "blk.1.attn_k.weight" }));
    run.prints("fault: blk.0.ffn_up.weight (Q8_0): is all zero").prints("fault: blk.1.attn_k.weight");
    folder.run("check").ends(2);
    folder.run("check model.gguf -m model.gguf").ends(2);
}

#[test]
fn a_model_that_overflows_f16_scores_as_before_and_is_flagged() {
    let plain = Folder::with(UNTIED).score("").ppl();
    // Each factor is large enough for the op's values; the last also takes its weights beyond F16.
    for (larger, smaller, factor, op, evidence) in [
        ("blk.1.attn_v.weight", "blk.1.attn_output.weight", 65536.0, "attn.v", "its values reach"),
        ("blk.1.ffn_up_exps.weight", "blk.1.ffn_down_exps.weight", 65536.0, "moe.up", "its values reach"),
        ("blk.1.attn_v.weight", "blk.1.attn_output.weight", 65536.0 * 256.0, "attn.v", "a weight is"),
    ] {
        let folder = Folder::rescaled(UNTIED, &[(larger, factor), (smaller, 1.0 / factor)]);
        let run = folder.score("").says("An engine that holds them in F16 will give NaN");
        let overflows = run.json["f16_overflows"].as_array().unwrap().clone();
        assert!((run.ppl() / plain - 1.0).abs() < 1e-4);
        assert!(overflows[0]["op"] == op && overflows.iter().all(|own| own["layer"] == 1), "{overflows:?}");
        let Value::Object(first) = &overflows[0] else { panic!() };
        assert!(first.keys().eq(["layer", "op", "max", "chunk", "token"]) && first["max"].as_f64().unwrap() > 65504.0);
        let alone = folder.score(&format!("--first-chunk {} --chunks 1", first["chunk"])).ends(0);
        assert_eq!(alone.json["f16_overflows"][0], overflows[0]);

        folder.run("check model.gguf").ends(0);
        let run = folder.score("--precision f16").blames("overflow", json!({ "layer": 1, "op": op, "tensor": larger }));
        assert_eq!(run.says(evidence).json["fault"]["expert"].is_null(), op == "attn.v");
    }
}

#[test]
fn an_f16_cache_that_overflows_is_not_the_models_fault() {
    let folder = Folder::rescaled(DENSE, &[("blk.0.attn_v.weight", 1e6), ("blk.0.attn_output.weight", 1e-6)]);
    folder.score("-ctv f16").blames("overflow", json!({ "layer": 0, "op": "cache.v" })).says("-ctv bf16");
    folder.score("-ctv bf16").ends(0);
}

#[test]
fn weights_beyond_f16_are_flagged_even_if_no_value_is() {
    let small = 2f32.powi(-24);
    let factors = ["gate", "up"].map(|role| format!("blk.0.ffn_{role}.weight"));
    let folder = Folder::rescaled(
        DENSE,
        &[("blk.0.ffn_norm.weight", small), (&factors[0], 1.0 / small), (&factors[1], 1.0 / small)],
    );
    let run = folder.score("").ends(0).says("ffn.up, layer 0").says("in its weights");
    assert!(run.json["f16_overflows"][0]["chunk"].is_null());
    folder.run("check model.gguf").ends(0).prints("note: blk.0.ffn_gate.weight (F32): weights reach");
    folder.score("--precision f16").blames("overflow", json!({ "layer": 0, "op": "ffn.up" }));
}

#[test]
fn finite_weights_that_diverge_in_f32_are_the_models_fault() {
    let (folder, mut draft) = (Folder::with(MOE), Draft::of(MOE));
    let experts = draft.tensor("blk.1.ffn_up_exps.weight").0.dims[2];
    for name in ["blk.1.ffn_up_exps.weight", "blk.1.ffn_gate_exps.weight"] {
        draft.change_values(name, |values| {
            values.chunks_mut(values.len() / experts).nth(3).unwrap().iter_mut().for_each(|value| *value *= 1e25);
        });
    }
    draft.save(&folder.path("model.gguf"));
    for precision in ["auto", "f16", "f32"] {
        let run = folder.score(&format!("--precision {precision}"));
        run.blames("model", json!({ "layer": 1, "op": "moe.up", "expert": 3, "chunk": 1 })).says("even in F32");
    }
    let run = Folder::rescaled(DENSE, &[("blk.0.ffn_down.weight", 1e25)]).score("");
    run.blames("model", json!({ "layer": 1, "op": "attn.norm", "tensor": null })).says("run away in ffn.down, layer 0");
}

#[test]
fn a_bad_token_is_placed_replayed_and_stepped_over() {
    let (folder, source) = (Folder::with(UNTIED), TextSource::File(model("sample.txt")));
    let opened = Model::open(&model(UNTIED), &Default::default()).unwrap();
    let tokens = TextSettings::new(source).tokenize(&opened.tokenizer().unwrap(), None).unwrap().ids;
    let chunks: Vec<_> = tokens.chunks(64).take(8).map(|chunk| &chunk[..63]).collect();
    let holders = |token: &u32| (1..=8).filter(|chunk| chunks[chunk - 1].contains(token)).collect::<Vec<_>>();
    let position = chunks[2].iter().position(|token| matches!(holders(token)[..], [3, _])).unwrap();
    let (token, sound) = (chunks[2][position], folder.score("--chunks 8").ends(0));
    let table = folder.tensor("token_embd.weight");
    folder.plant(&table, token as usize * table.row_bytes(), &[0xc0, 0x7f]);
    let place = json!({ "chunk": 3, "token": position, "layer": null, "op": "embed", "tensor": table.name });
    folder.score("--chunks 2").blames("weights", json!({ "tensor": table.name, "chunk": null }));

    let awkward = "it's $(touch owned) \"a\"\n.txt";
    std::fs::copy(folder.path("text.txt"), folder.path(awkward)).unwrap();
    for devices in ["", "--virtual-devices 4"] {
        let (run, mut place) = (folder.score(&format!("--chunks 8 -f it*.txt {devices}")), place.clone());
        // Of several devices, the one with the later chunk may get there first.
        let later = holders(&token)[1];
        if !devices.is_empty() && run.json["fault"]["chunk"] == later {
            (place["chunk"], place["token"]) =
                (json!(later), json!(chunks[later - 1].iter().position(|&id| id == token)));
        }
        let run = run.blames("weights", place);
        let (command, fault) = (run.json["replay"].as_str().unwrap().to_owned(), run.json["fault"].clone());
        run.says(&command);
        let again = folder.script(&format!("{command} --json out.json")).blames("weights", fault);
        assert!(again.json["settings"]["chunks"] == 1 && !folder.path("owned").exists());
    }

    let run = folder.score("--chunks 8 --keep-going").blames("weights", place).says("2 not finite: 3, ");
    assert!(run.json["bad_chunks"] == json!(holders(&token)) && run.json["ppl"].is_null());
    let others = sound.losses().into_iter().zip(1..).filter(|(_, chunk)| !holders(&token).contains(chunk));
    assert_eq!(run.losses(), others.map(|(loss, _)| loss).collect::<Vec<_>>());
}

#[test]
fn a_trace_counts_every_routed_token_under_any_placement() {
    let folder = Folder::with(MOE);
    let trace = |flags: &str| {
        let ppl = folder.score(&format!("--trace trace.json {flags}")).ppl();
        (ppl, serde_json::from_slice::<Value>(&folder.read("trace.json")).unwrap())
    };
    let (ppl, alone) = trace("");
    assert!(ppl == folder.score("").ppl() && trace("--virtual-devices 3 -ngl 99") == (ppl, alone.clone()));
    let chosen: u64 = Draft::of(MOE).metadata.required::<u32>("lfm2moe.expert_used_count").unwrap().into();
    let routed = |layer: &Value| layer["experts"].as_array().map(|all| all.iter().flat_map(Value::as_u64).sum());
    let layers = alone["layers"].as_array().unwrap();
    // The last layer's experts see only the scored tokens.
    assert!(layers.iter().map(routed).eq([None, None, Some(4 * 63 * chosen), Some(4 * 31 * chosen), None]));
    for layer in &layers[1..4] {
        let largest = layer["stream"]["max"].as_f64().unwrap().max(-layer["stream"]["min"].as_f64().unwrap());
        assert!(largest > 0.0 && largest <= layer["ops"].as_array().unwrap().last().unwrap()["max"].as_f64().unwrap());
    }
}

#[test]
fn sound_models_get_no_fault_and_no_overflow() {
    let folder = Folder::with(DENSE);
    let small = std::fs::read_dir(model("")).unwrap().map(|entry| entry.unwrap().path());
    let real =
        outside("GPERPLEXITY_SMOLLM2").map(|at| ["BF16", "Q4_K_M"].map(|own| at.join(format!("smollm2-{own}.gguf"))));
    for path in small.filter(|path| path.extension().is_some_and(|own| own == "gguf")).chain(real.into_iter().flatten())
    {
        let run = folder.score(&format!("-m '{}' -c 32 --chunks 2 --verify", path.display())).ends(0);
        let run = run.says("verify: the CPU agrees");
        assert!(run.json.get("fault") == Some(&Value::Null) && run.json["f16_overflows"] == json!([]));
    }
}
