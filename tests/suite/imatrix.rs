//! `gperplexity imatrix` and imatrix files, against llama.cpp's programs.

use std::path::Path;

use gperplexity::imatrix::{Entry, Form, Imatrix};

use crate::binary::Folder;
use crate::support::{outside, relative_error};

const SHORT: &str = "-m model.gguf -f text.txt -c 64";

fn open(folder: &Folder, name: &str) -> Imatrix {
    Imatrix::open(&folder.path(name)).unwrap()
}

#[track_caller]
fn assert_agree(found: &Imatrix, expected: &Imatrix, tolerance: f64) {
    assert_eq!(Vec::from_iter(found.entries.keys()), Vec::from_iter(expected.entries.keys()));
    for (name, entry) in &expected.entries {
        let error = relative_error(&found.entries[name].means(), &entry.means());
        assert!(error <= tolerance, "{name}: {error}");
    }
}

/// llama.cpp rounds activations for quantized weights, and flips near-tied experts, so both get the model in F32.
fn compare_with_llama_cpp(llama: &Path, folder: &Folder, flags: &str) {
    let llama = llama.display();
    folder.script(&format!("{llama}/llama-quantize --allow-requantize model.gguf f32.gguf F32 1 &>log")).ends(0);
    let flags = format!("-m f32.gguf -f text.txt {flags}");
    folder.script(&format!("{llama}/llama-imatrix {flags} -t 1 --no-ppl -o theirs.gguf &>log")).ends(0);
    folder.run(&format!("imatrix {flags} -o ours.gguf")).ends(0);
    let (ours, theirs) = (open(folder, "ours.gguf"), open(folder, "theirs.gguf"));
    assert_agree(&ours, &theirs, 0.01);
    assert_eq!((ours.chunks, ours.chunk_size), (theirs.chunks, theirs.chunk_size));
    for (name, entry) in &theirs.entries {
        assert!(relative_error(&ours.entries[name].counts, &entry.counts) <= 0.01, "{name}");
    }
}

#[test]
fn values_agree_with_llama_imatrix_on_experts_and_llama_quantize_takes_both_forms() {
    let Some(llama) = outside("GPERPLEXITY_LLAMA_CPP") else { return };
    for (name, flags) in [("qwen35moe-BF16", "--process-output"), ("deepseek2-Q8_0", ""), ("lfm2moe-Q8_0", "--chunk 2")]
    {
        let folder = Folder::with(&format!("tiny-{name}.gguf"));
        compare_with_llama_cpp(&llama, &folder, &format!("-c 256 -b 256 --chunks 3 {flags}"));
        folder.run("imatrix --in-file ours.gguf --output-format dat -o ours.dat").ends(0);
        let loaded = format!("loaded {} importance matrix entries", open(&folder, "ours.gguf").entries.len());
        for file in ["ours.gguf", "ours.dat"] {
            let quantize = format!(
                "{}/llama-quantize --imatrix {file} f32.gguf out.gguf Q4_0 1 |& grep -a loaded.*entries",
                llama.display()
            );
            folder.script(&quantize).ends(0).prints(&loaded);
        }
    }
}

#[test]
fn values_agree_with_llama_imatrix_on_smollm2() {
    let (Some(llama), Some(models)) = (outside("GPERPLEXITY_LLAMA_CPP"), outside("GPERPLEXITY_SMOLLM2")) else {
        return;
    };
    let folder = Folder::with("tiny-qwen3-Q8_0.gguf");
    std::fs::remove_file(folder.path("model.gguf")).unwrap();
    std::os::unix::fs::symlink(models.join("smollm2-BF16.gguf"), folder.path("model.gguf")).unwrap();
    compare_with_llama_cpp(&llama, &folder, "-c 64 -b 64 --chunks 2");
}

#[test]
fn llama_imatrix_s_legacy_form_reads_as_its_gguf_form() {
    let Some(llama) = outside("GPERPLEXITY_LLAMA_CPP") else { return };
    let folder = Folder::with("tiny-qwen3moe-Q8_0.gguf");
    for flags in ["-o theirs.gguf", "-o theirs.dat --output-format dat"] {
        folder
            .script(&format!("{}/llama-imatrix {SHORT} -b 64 --chunks 2 -t 1 {flags} &>log", llama.display()))
            .ends(0);
    }
    assert_agree(&open(&folder, "theirs.dat"), &open(&folder, "theirs.gguf"), 1e-6);
}

#[test]
fn parts_merge_to_the_whole_under_any_placement() {
    let folder = Folder::with("tiny-deepseek2-lite-Q8_0.gguf");
    folder.run(&format!("imatrix {SHORT} --chunks 6")).ends(0).prints("wrote imatrix.gguf");
    folder.run(&format!("imatrix {SHORT} --chunks 2 -o a.gguf --virtual-devices 2")).ends(0);
    folder.run(&format!("imatrix {SHORT} --chunk 2 --chunks 2 -o b.gguf --virtual-devices 2 -ot exps=CUDA1")).ends(0);
    let run = folder.run(&format!("imatrix {SHORT} --chunk 4 --chunks 2 --in-file a.gguf,b.gguf -o c.gguf")).ends(0);
    assert_eq!(run.json["chunks"], 6);
    assert_agree(&open(&folder, "c.gguf"), &open(&folder, "imatrix.gguf"), 1e-6);
}

#[test]
fn unreached_experts_are_reported_and_weigh_all_columns_alike() {
    let folder = Folder::with("tiny-qwen3moe-Q8_0.gguf");
    let run = folder.run("imatrix -m model.gguf -f text.txt -c 3 --chunks 1").ends(0).says("no token reached");
    let entries = run.json["entries"].as_array().unwrap();
    let entry = entries.iter().find(|entry| entry["name"] == "blk.0.ffn_down_exps.weight").unwrap();
    let (unreached, columns) = (entry["unreached"].as_array().unwrap(), entry["columns"].as_u64().unwrap() as usize);
    assert!((2..=6).contains(&unreached.len()), "3 tokens choose 2 of 8 experts each");
    let means = open(&folder, "imatrix.gguf").importance("blk.0.ffn_down_exps.weight").unwrap();
    for (expert, means) in means.chunks(columns).enumerate() {
        assert_eq!(means.iter().all(|&mean| mean == 1.0), unreached.contains(&expert.into()));
    }
}

#[test]
fn a_legacy_file_s_placeholder_for_an_unreached_expert_is_not_merged() {
    let folder = Folder::with("tiny-qwen3-Q8_0.gguf");
    let write = |name: &str, form, sums: [f32; 4], counts: [f32; 2]| {
        let entries = [("w".to_owned(), Entry { sums: sums.into(), counts: counts.into() })].into();
        let mut bytes = Vec::new();
        Imatrix { entries, ..Imatrix::default() }.write(form, &mut bytes).unwrap();
        folder.write(name, bytes);
    };
    write("a.dat", Form::Dat, [1024.0, 2048.0, 0.0, 0.0], [512.0, 0.0]);
    write("b.gguf", Form::Gguf, [2048.0, 4096.0, 50.0, 70.0], [512.0, 10.0]);
    folder.run("imatrix --in-file a.dat --in-file b.gguf").ends(0);
    assert_eq!(open(&folder, "imatrix.gguf").importance("w").unwrap(), [3.0, 6.0, 5.0, 7.0]);
}

#[test]
fn bad_input_is_named_and_nothing_is_lost() {
    let folder = Folder::with("tiny-qwen3-Q8_0.gguf");
    folder.run(&format!("imatrix {SHORT} --chunks 1 --output-format dat -o good.dat")).ends(0);
    let (good, model) = (folder.read("good.dat"), folder.read("model.gguf"));
    folder.write("cut.dat", &good[..good.len() / 2]);
    let mut nan = good.clone();
    let values = 16 + usize::from(good[4]);
    nan[values..values + 4].copy_from_slice(&f32::NAN.to_le_bytes());
    folder.write("nan.dat", nan);
    for (file, cause) in [
        ("cut.dat", "ends too early"),
        ("nan.dat", "holds NaN"),
        ("model.gguf", "another kind"),
        ("text.txt", "legacy"),
    ] {
        folder.run(&format!("imatrix --in-file {file}")).ends(1).says(file).says(cause);
    }
    folder.run(&format!("imatrix {SHORT} -o model.gguf")).ends(1).says("it is an input");
    folder.run("imatrix -m model.gguf").ends(2);
    let other = crate::support::model("tiny-lfm2moe-Q8_0.gguf");
    folder.run(&format!("imatrix -m {} -f text.txt --in-file good.dat", other.display())).ends(1).says("another model");
    assert!(folder.read("model.gguf") == model && !folder.path("imatrix.gguf").exists());
}
