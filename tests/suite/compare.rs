//! `gperplexity compare`: its numbers, saved bases, refusals and gates.

use std::path::Path;

use gperplexity::backend::{Precision, Stepper};
use gperplexity::commands::{Comparison, Head, Model, RunSettings, TextSettings, TextSource};
use gperplexity::engine::Machine;
use gperplexity::gguf::{TensorLayout, Value};
use gperplexity::metrics::perplexity::Chunking;
use gperplexity::program::{Batch, Op};
use gperplexity::quant::WeightType;
use serde_json::Value as Json;

use crate::binary::{Folder, Run};
use crate::draft::Draft;
use crate::support::model;

const MODEL: &str = "tiny-qwen3-Q8_0.gguf";
pub const TEXT: &str = "-f text.txt -c 64 --chunks 4";

/// Moves each value of a tensor by up to this share of itself.
fn disturb(draft: &mut Draft, name: &str, share: f32) {
    draft.change_values(name, |values| {
        (0..).zip(values).for_each(|(at, value)| *value *= 1.0 + share * (at as f32).sin())
    });
}

/// With `model.gguf` disturbed as `good.gguf`, `poor.gguf` and `bad.gguf`, and with a NaN as `damaged.gguf`.
pub fn with_quants() -> Folder {
    let folder = Folder::with(MODEL);
    for (name, share) in [("good", 0.05), ("poor", 0.5), ("bad", 3.0), ("damaged", f32::NAN)] {
        let mut draft = Draft::of(MODEL);
        disturb(&mut draft, "blk.1.ffn_down.weight", share);
        draft.save(&folder.path(&format!("{name}.gguf")));
    }
    folder
}

pub fn number(json: &Json, pointer: &str) -> f64 {
    json.pointer(pointer).and_then(Json::as_f64).unwrap_or_else(|| panic!("no {pointer} in {json:#}"))
}

#[track_caller]
pub fn assert_near(found: f64, expected: f64, share: f64) {
    assert!((found - expected).abs() <= share * expected.abs(), "{found}, not {expected}");
}

fn compare(folder: &Folder, arguments: &str) -> Run {
    folder.run(&format!("compare --base model.gguf {TEXT} {arguments}"))
}

/// What must not depend on how a result was computed.
fn result(run: Run) -> [Json; 4] {
    let model = &run.ends(0).json["models"][0];
    ["ppl", "kld", "chunks", "worst_tokens"].map(|key| Some(model[key].clone()).filter(|own| !own.is_null()).unwrap())
}

/// A model with the tokenizer of the small Gemma, `tokens` tokens, and a head of its own that has a bias.
pub fn widened(name: &str, tokens: usize) -> Draft {
    let (mut draft, gemma) = (Draft::of(name), Draft::of("tiny-gemma4-Q8_0.gguf"));
    let is_tokenizer = |key: &str| key.starts_with("tokenizer.");
    let keys = draft.metadata.iter().filter(|(key, _)| !is_tokenizer(key));
    let keys = keys.chain(gemma.metadata.iter().filter(|(key, _)| is_tokenizer(key)));
    let lengthen = |(key, value): (&'_ str, &Value)| match value {
        Value::Array(kind, items) if is_tokenizer(key) && !key.ends_with("merges") => {
            let filler =
                |id| if key.ends_with("tokens") { Value::string(&format!("<more{id}>")) } else { items[500].clone() };
            Value::Array(*kind, items.iter().cloned().chain((items.len()..tokens).map(filler)).collect())
        }
        _ => value.clone(),
    };
    draft.metadata = keys.map(|entry| (entry.0, lengthen(entry))).collect();
    let file = gperplexity::gguf::ModelFile::open(&model(name)).unwrap();
    let tables = file.tensors().iter().filter(|tensor| tensor.name.contains("token_embd"));
    let head = file.tensor("output.weight").or(file.tensor("token_embd.weight")).unwrap();
    let mut put = |name: &str, dims: Vec<usize>, values: Vec<f32>| {
        draft.tensors.retain(|(layout, _)| layout.name != name);
        let layout = TensorLayout { name: name.into(), dims, kind: WeightType::by_id(0).unwrap() };
        draft.tensors.push((layout, bytemuck::cast_slice(&values).to_vec()));
    };
    for (name, tensor) in tables.map(|tensor| (&*tensor.name, tensor)).chain([("output.weight", head)]) {
        // Later copies are a little larger, so the largest logit keeps moving.
        let (values, count) = (tensor.to_f32(), tokens * tensor.columns());
        let repeated = (0..count).map(|at| values[at % values.len()] * (1.0 + 0.2 * at as f32 / count as f32));
        put(name, vec![tensor.columns(), tokens], repeated.collect());
    }
    put("output.bias", vec![tokens], (0..tokens).map(|id| (id as f32).sin()).collect());
    draft
}

/// Each scored row's log-probabilities, in F64 from the last hidden state on.
pub fn log_probabilities(model: &Model, batch: &Batch) -> Vec<Vec<f64>> {
    let (program, device) = (&model.description.program, Machine::cpu(Precision::F32, 1).unwrap().device(0).unwrap());
    let values = Stepper::new(&device, program, batch).run_all().unwrap();
    let Op::Score(score) = &program.steps[program.steps.len() - 2].op else { panic!("no score") };
    let [weights, bias] = ["output.weight", "output.bias"].map(|name| model.file.tensor(name).unwrap().to_f32());
    let row = |state: &[f32]| {
        let logit = |(weights, &bias): (&[f32], &f32)| {
            let sum =
                weights.iter().zip(state).map(|(&a, &b)| f64::from(a) * f64::from(b)).sum::<f64>() + f64::from(bias);
            score.cap.map_or(sum, |cap| f64::from(cap) * (sum / f64::from(cap)).tanh())
        };
        let logits: Vec<_> = weights.chunks(state.len()).zip(&bias).map(logit).collect();
        let total = logits.iter().map(|logit| logit.exp()).sum::<f64>().ln();
        logits.iter().map(|logit| logit - total).collect()
    };
    values[&score.input].chunks(score.matrix.inputs()).map(row).collect()
}

fn open(path: &Path) -> Model {
    Model::open(path, &Default::default()).unwrap()
}

/// A base with a cap and a bias, a near model, and one of another architecture and width.
fn three_wide_models(folder: &Folder) -> [Model; 3] {
    let mut near = widened("tiny-gemma4-Q8_0.gguf", 5003);
    let base = near.clone();
    disturb(&mut near, "blk.0.ffn_down.weight", 0.2);
    near.tensor("output.bias").1.rotate_left(4 * 44);
    [("base", base), ("near", near), ("other", widened("tiny-qwen35-Q8_0.gguf", 5003))].map(|(name, draft)| {
        draft.save(&folder.path(name));
        open(&folder.path(name))
    })
}

#[test]
fn each_token_has_the_divergence_that_float64_gives() {
    let folder = Folder::with(MODEL);
    let [base, near, other] = three_wide_models(&folder);
    let (text, mut settings) = (TextSettings::new(TextSource::File(folder.path("text.txt"))), RunSettings::default());
    settings.hardware.precision = Precision::F32;
    let chunking = Chunking { context: 32, limit: Some(2), ..Default::default() };
    let prepared = Comparison::prepare(&base, &[&near, &other], &text, chunking, &settings, &()).unwrap();
    let batch = Batch::pack(&prepared.scoring.plan.samples[..]);
    let (comparison, expected) = (prepared.run().unwrap(), log_probabilities(&base, &batch));
    for quant in [near, other] {
        let found = comparison.measure(&quant).unwrap();
        let pairs: Vec<_> = found.chunks.iter().flat_map(|chunk| &chunk.pairs).collect();
        assert_eq!(pairs.len(), 30);
        for (row, tested) in log_probabilities(&quant, &batch).iter().enumerate() {
            let (base, pair, target) = (&expected[row], pairs[row], batch.scored[row].target as usize);
            let kld: f64 = base.iter().zip(tested).map(|(base, tested)| base.exp() * (base - tested)).sum();
            assert!((pair.kld - kld).abs() < 3e-6 + 1e-4 * kld, "row {row}: {}, not {kld}", pair.kld);
            for (found, expected) in [(pair.base, base), (pair.tested, tested)] {
                assert!((found.loss + expected[target]).abs() < 1e-3);
                assert_eq!(expected[found.top as usize], expected.iter().copied().fold(f64::MIN, f64::max));
                assert_near(found.top_probability.into(), expected[found.top as usize].exp(), 1e-3);
            }
        }
    }
}

#[test]
fn the_size_of_slabs_and_of_batches_does_not_change_the_bits() {
    let folder = Folder::with(MODEL);
    let [base, _, other] = three_wide_models(&folder);
    let program = &Head::of(&base).beside(&other);
    let step = program.steps.iter().position(|step| matches!(step.op, Op::Contrast(_))).unwrap();
    let device = &Machine::cpu(Precision::Fine, 2).unwrap().device(0).unwrap();
    // Four of these have more rows than one block of the CPU's.
    let sample = Batch::chunk(&Vec::from_iter((0..301).map(|at| at * 16)), 0);
    let last_rows = |copies, slab_bytes| {
        let batch = &Batch::pack(vec![&sample; copies]);
        let states = |width: usize| (0..copies * 300 * width).map(move |at| ((at % (300 * width)) as f32).sin());
        let inputs = program.steps[step]
            .op
            .reads()
            .into_iter()
            .map(|value| (value, states(program.shape(value).width).collect()));
        let outputs = Stepper { device, program, batch, slab_bytes }.step(step, &inputs.collect()).unwrap().outputs;
        let last = |value| outputs[&value][(copies - 1) * 300 * program.shape(value).width..].to_vec();
        program.steps[step].op.writes().into_iter().map(last).collect::<Vec<_>>()
    };
    assert_eq!(last_rows(1, usize::MAX / 2), last_rows(4, 1));
}

#[test]
fn a_model_against_itself_gives_exactly_zero() {
    for name in ["tiny-gemma4-Q8_0.gguf", "tiny-deepseek2-lite-Q8_0.gguf", "tiny-lfm2moe-Q4_K_M.gguf"] {
        let folder = Folder::with(name);
        let json = compare(&folder, "model.gguf").ends(0).json;
        for (pointer, expected) in
            [("kld/max", 0.0), ("kld/mean", 0.0), ("rms_delta_p", 0.0), ("ppl_ratio", 1.0), ("same_top", 1.0)]
        {
            assert_eq!(number(&json, &format!("/models/0/{pointer}")), expected, "{name}: {pointer}");
        }
        let alone = folder.score("--precision fine").ppl();
        assert_eq!(["/base/ppl", "/models/0/ppl"].map(|pointer| number(&json, pointer)), [alone; 2]);
    }
}

#[test]
fn models_keep_their_order_and_the_table_ranks_them() {
    let run = compare(&with_quants(), "poor.gguf good.gguf ./good.gguf").ends(0).prints("tied with the next");
    let field =
        |list: &str, key: &str| Json::from_iter(run.json[list].as_array().unwrap().iter().map(|own| own[key].clone()));
    assert_eq!(field("models", "path"), serde_json::json!(["poor.gguf", "good.gguf", "./good.gguf"]));
    assert_eq!(field("ranking", "model"), serde_json::json!([1, 2, 0]));
    assert_eq!(field("ranking", "distinct_from_next"), serde_json::json!([false, true, null]));
    let ranking = run.stdout.split_once("best first").unwrap().1;
    assert!(ranking.find("good.gguf").unwrap() < ranking.find("poor.gguf").unwrap());

    let worst = &run.json["models"][0]["worst_tokens"][0];
    assert_eq!(number(worst, "/kld"), number(&run.json, "/models/0/kld/max"));
    let quoted = format!("{}{}", worst["context"].as_str().unwrap(), worst["text"].as_str().unwrap());
    assert!(std::fs::read_to_string(model("sample.txt")).unwrap().contains(&quoted), "{quoted:?}");
}

#[test]
fn placement_and_threads_do_not_change_the_bits() {
    let folder = with_quants();
    let expected = result(compare(&folder, "poor.gguf"));
    for flags in ["-t 3 --virtual-devices 3", "--virtual-devices 3 -ngl 99 -ot 'output|token_embd=CUDA0'"] {
        assert_eq!(result(compare(&folder, &format!("poor.gguf {flags}"))), expected, "{flags}");
    }
}

#[test]
fn memory_does_not_grow_with_context_times_vocabulary() {
    let folder = Folder::with(MODEL);
    widened("tiny-qwen2-Q8_0.gguf", 1 << 16).save(&folder.path("model.gguf"));
    folder.write("text.txt", folder.read("text.txt").repeat(12));
    let peak = |context: usize| {
        let run = compare(&folder, &format!("model.gguf -c {context} --chunks 1")).ends(0);
        number(&run.json, "/models/0/usage/devices/0/peak_bytes")
    };
    let logits = (4 * (6144 - 2048) / 2) as f64 * 65536.0;
    assert!(peak(6144) - peak(2048) < logits / 20.0);
}

/// Other engines round activations to 8 bits for a Q8_0 file alone, and report that as its error.
#[test]
fn rounding_is_not_blamed_on_a_quant() {
    let folder = Folder::with("tiny-qwen35moe-BF16.gguf");
    let mut expanded = Draft::of("tiny-qwen35moe-Q4_K_M.gguf");
    expanded.save(&folder.path("quant.gguf"));
    for name in Vec::from_iter(expanded.tensors.iter().map(|(layout, _)| layout.name.clone())) {
        expanded.change_values(&name, |_| {});
    }
    expanded.save(&folder.path("expanded.gguf"));
    let run = compare(&folder, "quant.gguf expanded.gguf -dev none")
        .ends(0)
        .prints("(--precision fine). Its noise floor, measured");
    assert!(number(&run.json, "/settings/noise_floor") <= 1e-5);
    let exact = number(&compare(&folder, "quant.gguf --precision f32").ends(0).json, "/models/0/kld/mean");
    for model in 0..2 {
        assert_near(number(&run.json, &format!("/models/{model}/kld/mean")), exact, 0.01);
    }
}

#[test]
fn a_damaged_quant_gets_its_verdict_and_the_others_their_scores() {
    let folder = with_quants();
    let run = compare(&folder, "damaged.gguf poor.gguf --max-kld 0")
        .ends(3)
        .says("blk.1.ffn_down.weight")
        .prints("fault: weights");
    assert!(
        run.json["replay"].as_str().unwrap().contains("damaged.gguf --file text.txt --ctx-size 64 --precision fine")
    );
    let (damaged, poor) = (&run.json["models"][0], &run.json["models"][1]);
    assert_eq!((&damaged["status"], &damaged["kld"], &damaged["ppl"]), (&"fault".into(), &Json::Null, &Json::Null));
    assert_eq!(
        (&damaged["fault"]["layer"], &poor["fault"], &poor["status"]),
        (&1.into(), &Json::Null, &"threshold".into())
    );
    assert_eq!(poor["kld"], result(compare(&folder, "poor.gguf"))[1]);
    let base =
        folder.run(&format!("compare --base damaged.gguf good.gguf {TEXT} --save-base b")).ends(3).says("the base");
    assert!(base.json["models"][0]["kld"].is_null() && !folder.path("b").exists());
}

#[test]
fn models_whose_tokens_differ_are_refused_before_any_run() {
    let folder = with_quants();
    let with = |key: &str, change: &dyn Fn(Option<&Value>) -> Value| {
        let (mut draft, key) = (Draft::of(MODEL), format!("tokenizer.ggml.{key}"));
        draft.metadata.set(&key, change(draft.metadata.value(&key)));
        draft.save(&folder.path("other.gguf"));
        compare(&folder, "good.gguf other.gguf")
    };
    let items = |value: Option<&Value>, change: fn(&mut Vec<Value>)| {
        let Some(Value::Array(kind, items)) = value else { panic!("no array") };
        let mut items = items.to_vec();
        change(&mut items);
        Value::Array(*kind, items.into())
    };
    let swapped =
        with("tokens", &|old| items(old, |items| items.swap(700, 900))).ends(1).says("other.gguf").says("token 700 is");
    assert!(!swapped.stderr.contains("running"));
    with("add_bos_token", &|_| Value::Bool(true)).ends(1).says("at position 0");
    with("merges", &|old| items(old, |items| items.truncate(100))).ends(1).says("differ from the base's at position");
    with("padding_token_id", &|_| Value::U32(5)).ends(0);
}

#[test]
fn a_saved_base_stands_in_for_its_model() {
    let folder = Folder::with(MODEL);
    three_wide_models(&folder);
    let direct = result(folder.run(&format!("compare --base base near {TEXT} --save-base saved")));
    let part = result(folder.run(&format!("compare --base base near {TEXT} --first-chunk 2 --chunks 2")));
    std::fs::remove_file(folder.path("base")).unwrap();
    assert_eq!(result(folder.run("compare --base saved near")), direct);
    assert_eq!(result(folder.run(&format!("compare --base saved near {TEXT} --chunks 99"))), direct);
    assert_eq!(result(folder.run("compare --base saved near --first-chunk 2 --chunks 2 --save-base part")), part);
    assert_eq!(result(folder.run("compare --base part near")), part);
    let changed = folder.run("compare --base saved near -ctk q4_0").ends(0).prints("other model settings");
    assert!(number(&changed.json, "/models/0/kld/mean") > number(&direct[1], "/mean"));
}

#[test]
fn a_saved_base_for_something_else_or_damaged_is_refused() {
    let folder = with_quants();
    compare(&folder, "--save-base saved").ends(0);
    let (saved, against) =
        (folder.read("saved"), |flags: &str| folder.run(&format!("compare --base saved good.gguf {flags}")));
    folder.write("other.txt", [&folder.read("text.txt")[..200], b" but", &folder.read("text.txt")[200..]].concat());
    against("-f other.txt").ends(1).says("tokens differ from the base's at position");
    against("-c 32").ends(1).says("made with -c 64, not 32");
    against("--first-chunk 5").ends(1).says("only chunks 1 to 4");
    against("--override-kv tokenizer.ggml.pre=str:default").ends(1).says("name the text with -f");

    let version = saved.windows(12).position(|key| key == b"base.version").unwrap() + 16;
    for (at, message) in [(saved.len() / 2, "checksum"), (saved.len() - 1, "checksum"), (version, "version 3")] {
        let mut bytes = saved.clone();
        bytes[at] ^= 2;
        folder.write("saved", bytes);
        against("").ends(1).says(message);
    }
    folder.write("saved", &saved[..saved.len() - 1000]);
    against("").ends(1).says("cut short");
}

#[test]
fn saving_a_base_replaces_nothing_unasked() {
    let folder = with_quants();
    for _ in 0..2 {
        compare(&folder, "--save-base saved").ends(0);
    }
    let saved = folder.read("saved");
    compare(&folder, "--save-base saved --chunks 2").ends(1).says("saved exists");
    compare(&folder, "good.gguf --html saved").ends(1);
    compare(&folder, "--save-base poor.gguf --overwrite").ends(1).says("it is a GGUF file");
    compare(&folder, "--save-base text.txt --overwrite").ends(1).says("an input");
    compare(&folder, "--save-base out.json").ends(2).says("--json also writes");
    assert_eq!(folder.read("saved"), saved);
    compare(&folder, "--save-base saved --chunks 2 --overwrite").ends(0);
    assert!(folder.read("saved").len() < saved.len());
}

#[test]
fn a_result_beyond_a_gate_is_reported_and_exits_with_4() {
    let folder = with_quants();
    let json = compare(&folder, "poor.gguf").ends(0).json;
    for (flag, pointer) in [("--max-ppl", "ppl"), ("--max-kld", "kld/mean"), ("--max-ppl-ratio", "ppl_ratio")] {
        let found = number(&json, &format!("/models/0/{pointer}"));
        compare(&folder, &format!("poor.gguf {flag} {found}")).ends(0);
        let run = compare(&folder, &format!("model.gguf poor.gguf {flag} {}", found.next_down())).ends(4).says(flag);
        assert_eq!([&run.json["status"], &run.json["models"][0]["status"]], ["threshold", "ok"]);
    }
    let over = folder.score("--max-ppl 1.5").says("above --max-ppl 1.5").prints("Final estimate");
    assert_eq!((over.status, number(&over.json, "/ppl")), (4, folder.score("--max-ppl 1e9").ppl()));
    folder.score("--max-kld 1").ends(2).says("needs a base");
    folder.score("--max-ppl nan").ends(2);
    folder.score("--max-ppl 9 --hellaswag").ends(2);
}
