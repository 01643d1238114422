//! `gperplexity quantize`, as a user runs it.

use std::io::Read;
use std::sync::atomic::{AtomicBool, Ordering};

use gperplexity::commands::quantize::{Plan, Planned, Recipe, Settings};
use gperplexity::commands::{Cancelled, Monitor};
use gperplexity::gguf::{ModelFile, TensorLayout, Value, Writer};
use gperplexity::imatrix::{Entry, Form, Imatrix};
use gperplexity::quant::WeightType;

use crate::binary::{Folder, Run};
use crate::draft::Draft;
use crate::support::{model, relative_error};

const MOE: &str = "tiny-qwen35moe-BF16.gguf";
const EXPERTS: &str = "blk.0.ffn_up_exps.weight";

fn open(folder: &Folder, name: &str) -> ModelFile {
    ModelFile::open(&folder.path(name)).unwrap()
}

fn type_of<'a>(run: &'a Run, name: &str) -> &'a str {
    let mut tensors = run.json["tensors"].as_array().unwrap().iter();
    tensors.find(|tensor| tensor["name"] == name).unwrap()["type"].as_str().unwrap()
}

fn write_imatrix(folder: &Folder, sums: Vec<f32>, counts: Vec<f32>) {
    let (entries, datasets) = ([(EXPERTS.into(), Entry { sums, counts })].into(), vec!["private.txt".into()]);
    let mut bytes = vec![];
    Imatrix { entries, datasets, chunks: 1, chunk_size: 64 }.write(Form::Gguf, &mut bytes).unwrap();
    folder.write("seen.gguf", bytes);
}

/// The folder's files, which shows any draft that was left.
fn listing(folder: &Folder) -> String {
    folder.script("ls -A | xargs").stdout
}

#[test]
fn each_tensors_sqnr_is_that_of_the_file() {
    let folder = Folder::with(MOE);
    let run = folder.run("quantize model.gguf q4_k").ends(0).prints("converting to q6_K .. size =     1.00 MiB ->");
    let (base, quant) = (open(&folder, "model.gguf"), open(&folder, "ggml-model-Q4_K_M.gguf"));
    assert_eq!(quant.metadata.value("general.file_type"), Some(&Value::U32(15)));
    assert_eq!(run.json["tensors"].as_array().unwrap().len(), base.tensors().len());
    for tensor in run.json["tensors"].as_array().unwrap() {
        let [before, after] = [&base, &quant].map(|file| file.tensor(tensor["name"].as_str().unwrap()).unwrap());
        match tensor["sqnr_db"].as_f64() {
            None => assert!(before.bytes() == after.bytes()),
            Some(sqnr) => {
                let measured = -20.0 * relative_error(&after.to_f32(), &before.to_f32()).log10();
                assert!((sqnr - measured).abs() < 1e-3 && sqnr > 21.0, "{tensor}");
            }
        }
    }
}

#[test]
fn the_file_does_not_depend_on_threads_buffers_or_shards() {
    let folder = Folder::with(MOE);
    Draft::of(MOE).save_shards(&folder.path("parts"), 3);
    let rules = "--custom-q attn_output=iq4_kss";
    folder.run(&format!("quantize {rules} model.gguf one.gguf Q3_K_M 1")).ends(0);
    folder.run(&format!("quantize {rules} --max-buffer-size 0 parts-00002-of-00003.gguf two.gguf Q3_K_M 3")).ends(0);
    assert!(folder.read("one.gguf") == folder.read("two.gguf"));
    folder.run(&format!("quantize {rules} --keep-split parts-00001-of-00003.gguf new.gguf Q3_K_M")).ends(0);
    folder.run("quantize new-00001-of-00003.gguf merged.gguf COPY").ends(0);
    assert!(folder.read("one.gguf") == folder.read("merged.gguf"));
    let (old, new) = (open(&folder, "parts-00001-of-00003.gguf"), open(&folder, "new-00001-of-00003.gguf"));
    let number = |file: &ModelFile, name| {
        file.shard_paths().iter().position(|path| path == file.tensor(name).unwrap().shard.path())
    };
    assert!(old.tensors().iter().all(|tensor| number(&old, &tensor.name) == number(&new, &tensor.name)));
}

#[test]
fn ik_types_are_used_throughout_with_their_own_fallbacks() {
    let folder = Folder::with(MOE);
    let base = folder.score("").ppl();
    let run = folder.run("quantize model.gguf new.gguf IQ4_KT").ends(0);
    assert_eq!(
        ["output.weight", "token_embd.weight", EXPERTS].map(|name| type_of(&run, name)),
        ["Q6_K", "IQ4_KT", "IQ4_KT"]
    );
    assert!((folder.score("-m new.gguf").ppl() / base - 1.0).abs() < 0.05);
    let narrow = Folder::with("tiny-qwen2-Q8_0.gguf");
    for (recipe, fallback) in [("IQ3_KT", "IQ4_NL"), ("IQ4_K", "Q5_0"), ("IQ5_K", "Q6_0"), ("IQ3_K", "IQ4_NL")] {
        let run = narrow.run(&format!("quantize --dry-run model.gguf {recipe}")).ends(0).says("falling back to");
        assert_eq!(type_of(&run, "blk.0.attn_q.weight"), fallback);
    }
}

#[test]
fn rules_say_what_they_took() {
    let folder = Folder::with(MOE);
    folder.write("rules.txt", "\u{feff}# experts\r\nup_exps=iq3_k\r\n");
    let run = folder
        .run(
            "quantize --dry-run --ffn-up-type q8_0 --attn-qkv-type q5_1 --attn-q-type q4_1 --ffn-gate-inp-type bf16 \
             --custom-q 'output\\.weight=q5_0,attn_output=q8_0' --tensor-type-file rules.txt --tensor-type nothing=f16 \
             --tensor-type attn_norm=f16 --per-layer-token-embedding-type q4_0 model.gguf Q4_K_M",
        )
        .ends(0)
        .says("took 2 tensor(s), 440.00 KiB: attn_output (1), output (1)")
        .says("'attn_output=q8_0' took no tensor: the earlier rule")
        .says("'nothing=f16' took no tensor: no tensor's name matches")
        .says("'attn_norm=f16' took no tensor: what it matches is never quantized")
        .says("--per-layer-token-embedding-type took no tensor");
    let names = ["0.ffn_up_exps", "0.ffn_up_shexp", "0.attn_qkv", "1.attn_q", "1.ffn_gate_inp"];
    let types = names.map(|name| type_of(&run, &format!("blk.{name}.weight")));
    assert_eq!(types, ["IQ3_K", "Q8_0", "Q5_1", "Q4_1", "BF16"]);
    assert_eq!(listing(&folder), "model.gguf rules.txt text.txt\n");
    let pure = folder.run("quantize --dry-run --pure --custom-q up_exps=q8_0 model.gguf Q4_K_M").ends(0);
    assert_eq!([EXPERTS, "output.weight"].map(|name| type_of(&pure, name)), ["Q8_0", "Q4_K"]);
    folder.run("quantize --dry-run --tensor-type attn=q8_0 model.gguf F16").ends(0).says("leaves no choice to rules");
}

#[test]
fn each_expert_is_weighed_by_its_own_columns() {
    let folder = Folder::with(MOE);
    // Expert 0 cares for every eighth column and expert 1 for the next; 2 saw only zeros, and 3 nothing.
    let sums = (0..1024).map(|at| {
        if at >= 512 {
            0.0
        } else if at % 8 == at / 256 {
            1e3
        } else {
            1.0
        }
    });
    write_imatrix(&folder, sums.collect(), vec![9.0, 9.0, 9.0, 0.0]);
    folder
        .run("quantize --imatrix seen.gguf --hide-imatrix model.gguf new.gguf Q4_K_S")
        .ends(0)
        .says("has no entry for");
    let [before, after] = ["model.gguf", "new.gguf"].map(|name| open(&folder, name).tensor(EXPERTS).unwrap().to_f32());
    let error = |expert: usize, column: usize| {
        let own = |all: &[f32]| Vec::from_iter(all[expert << 16..][column..1 << 16].iter().step_by(8).copied());
        relative_error(&own(&after), &own(&before))
    };
    assert!(error(0, 0) < 0.5 * error(0, 1) && error(1, 1) < 0.5 * error(1, 0));
    assert!(error(2, 0) < 0.08 && error(3, 0) < 0.08);
    assert!(!String::from_utf8_lossy(&folder.read("new.gguf")).contains("private.txt"));
}

#[test]
fn pruning_renumbers_layers_and_their_keys() {
    let folder = Folder::with("tiny-lfm2moe-Q8_0.gguf");
    folder.run("quantize --prune-layers 0 model.gguf new.gguf COPY").ends(0);
    let (old, new) = (open(&folder, "model.gguf"), open(&folder, "new.gguf"));
    assert!(
        new.tensor("blk.0.ffn_norm.weight").unwrap().bytes() == old.tensor("blk.1.ffn_norm.weight").unwrap().bytes()
    );
    assert!(folder.score("-m new.gguf").ppl() > folder.score("").ppl());
}

#[test]
fn mistakes_are_named_and_change_nothing() {
    let folder = Folder::with(MOE);
    write_imatrix(&folder, vec![1.0; 512], vec![1.0; 4]);
    std::fs::copy(model("tiny-qwen2-Q8_0.gguf"), folder.path("q8.gguf")).unwrap();
    Draft::of(MOE).save_shards(&folder.path("parts"), 2);
    folder.script("ln model.gguf link.gguf; echo kept > new.gguf").ends(0);
    let before = listing(&folder);
    for (arguments, status, message) in [
        ("", 2, "no model"),
        ("model.gguf", 2, "no recipe"),
        ("model.gguf new.gguf", 2, "is no recipe"),
        ("model.gguf new.gguf IQ2_XXS", 2, "IQ2_XXS needs a type that can be read but not written"),
        ("model.gguf Q4_K_X 8", 2, "Q4_K_X is no recipe"),
        ("model.gguf new.gguf Q4_0 many", 2, "THREADS many"),
        ("--tensor-type attn=iq2_s model.gguf new.gguf Q4_0", 2, "IQ2_S can be read but not written"),
        ("--attn-v-type q9 model.gguf new.gguf Q4_0", 2, "\"q9\" is no type"),
        ("--custom-q 'a{1,2}=q8_0' model.gguf new.gguf Q4_0", 2, "is not PATTERN=TYPE"),
        ("--tensor-type '(=q8_0' model.gguf new.gguf Q4_0", 2, "is bad"),
        ("--repack model.gguf new.gguf Q4_0", 2, "--repack is not supported"),
        ("--include-weights a --exclude-weights b model.gguf new.gguf Q4_0", 2, "cannot be combined"),
        ("model.gguf out.json Q4_0", 2, "both write"),
        ("model.gguf link.gguf Q4_0", 1, "it is an input"),
        ("parts-00001-of-00002.gguf parts-00002-of-00002.gguf Q4_0", 1, "it is an input"),
        ("--keep-split parts-00001-of-00002.gguf parts.gguf Q4_0", 1, "it is an input"),
        ("--imatrix seen.gguf model.gguf new.gguf Q4_0", 1, "it is of another model"),
        ("model.gguf new.gguf IQ2_KT", 1, "give --imatrix"),
        ("q8.gguf new.gguf Q4_0", 1, "--allow-requantize"),
        ("--token-embedding-type q4_k q8.gguf new.gguf Q8_0", 1, "do not fit"),
        ("--prune-layers 2 model.gguf new.gguf Q4_0", 1, "layer 2 cannot be pruned"),
        ("--override-kv general.file_type=int:-1 model.gguf new.gguf Q4_0", 1, "does not fit"),
        ("model.gguf /dev/full Q4_0", 1, "No space left"),
    ] {
        folder.run(&format!("quantize {arguments}")).ends(status).says(message);
    }
    assert_eq!((listing(&folder), folder.read("new.gguf")), (before, b"kept\n".into()));
    assert!(folder.read("model.gguf") == std::fs::read(model(MOE)).unwrap());
}

#[test]
fn damage_in_the_input_leaves_no_file() {
    let folder = Folder::with(MOE);
    for name in ["blk.1.ffn_up_exps.weight", "blk.1.attn_norm.weight"] {
        let mut draft = Draft::of(MOE);
        draft.change_values(name, |values| values[200] = f32::NAN);
        draft.save_shards(&folder.path("parts"), 2);
        let run = folder.run("quantize --keep-split parts-00001-of-00002.gguf new.gguf Q4_0").ends(3);
        assert_eq!(run.json["fault"]["tensor"], name);
        assert!(!listing(&folder).contains("new") && !listing(&folder).contains("gperplexity"));
    }
    let mut draft = Draft::of(MOE);
    draft.change_values(EXPERTS, |values| values.iter_mut().for_each(|value| *value *= 1e7));
    draft.save(&folder.path("large.gguf"));
    folder.run("quantize large.gguf new.gguf F16").ends(1).says("which F16 cannot");
    draft.change_values(EXPERTS, |values| {
        [0..1 << 16, 1 << 17..(1 << 17) + 768].into_iter().for_each(|zeros| values[zeros].fill(0.0))
    });
    draft.save(&folder.path("zeros.gguf"));
    folder.run("quantize zeros.gguf new.gguf Q2_K").ends(0);
    folder.run("check new.gguf").ends(0);
}

#[test]
fn a_full_disk_is_found_before_any_work() {
    let folder = Folder::with(MOE);
    // 2 TiB of nothing, which would become 4.
    let layout = TensorLayout {
        name: "output.weight".into(),
        dims: vec![1 << 20; 2],
        kind: WeightType::by_name("BF16").unwrap(),
    };
    let file = std::fs::File::create(folder.path("huge.gguf")).unwrap();
    let size = Writer::new(&file, &Draft::of(MOE).metadata, &[layout]).unwrap().total();
    file.set_len(size as u64).unwrap();
    folder.run("quantize huge.gguf new.gguf F32").ends(1).says("it needs 4.00 TiB");
}

struct StopHalfway(AtomicBool);

impl Monitor for StopHalfway {
    fn cancel_flag(&self) -> Option<&AtomicBool> {
        Some(&self.0)
    }

    fn progress(&self, done: f64, _: &str) {
        self.0.store(done > 0.5, Ordering::Relaxed);
    }
}

#[test]
fn the_library_takes_bytes_from_elsewhere_and_can_be_stopped() {
    let folder = Folder::with(MOE);
    let plan = Plan::new(&open(&folder, "model.gguf"), &Settings::new(Recipe::parse("Q4_K_M").unwrap())).unwrap();
    let outputs = plan.outputs(&folder.path("new.gguf"), &[]).unwrap();
    let stopped = plan.write(&outputs, &|_| Ok(None), &StopHalfway(false.into()), |_, _| Ok(()));
    assert!(stopped.unwrap_err().is::<Cancelled>());
    let filled = |byte: u8| {
        move |tensor: &Planned| Ok((tensor.name == EXPERTS).then(|| Box::new(std::io::repeat(byte)) as Box<dyn Read>))
    };
    let refused = plan.write(&outputs, &filled(0xff), &(), |_, _| Ok(()));
    assert!(format!("{:#}", refused.unwrap_err()).contains("would not be finite"));
    assert_eq!(listing(&folder), "model.gguf text.txt\n");
    let check = |index: usize, error: gperplexity::metrics::error::Error| {
        assert_eq!(error.sqnr_db() == 0.0, plan.tensors[index].name == EXPERTS);
        Ok(())
    };
    plan.write(&outputs, &filled(0), &(), check).unwrap();
    assert!(open(&folder, "new.gguf").tensor(EXPERTS).unwrap().bytes().iter().all(|&byte| byte == 0));
}
