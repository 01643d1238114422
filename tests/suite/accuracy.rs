//! Perplexities and single losses against references that share no code with the engine.

use std::path::Path;

use serde_json::Value;

use crate::binary::{Folder, Run};
use crate::support::{model, outside};

fn numbers(list: &Value) -> Vec<f64> {
    list.as_array().unwrap().iter().map(|number| number.as_f64().unwrap()).collect()
}

#[track_caller]
fn assert_near(found: f64, expected: f64, tolerance: f64, what: &str) {
    assert!((found / expected - 1.0).abs() <= tolerance, "{what}: {found} is not within {tolerance} of {expected}");
}

/// Scores with `--per-token`, and gives each token's loss too.
fn score(folder: &Folder, model: &Path, text: &Path, flags: &str) -> (Run, Vec<f64>) {
    let run = folder.run(&format!("-m {model:?} -f {text:?} {flags} --per-token losses.csv")).ends(0);
    let table = String::from_utf8(folder.read("losses.csv")).unwrap();
    (run, table.lines().filter_map(|line| line.rsplit(',').next()?.parse().ok()).collect())
}

/// Rounding may flip a near-tied expert, so one token in a hundred is let off.
#[track_caller]
fn assert_losses(found: &[f64], expected: &[f64], what: &str) {
    let near = found.iter().zip(expected).filter(|(found, expected)| (*found - *expected).abs() <= 1e-3).count();
    assert!(100 * near >= 99 * expected.len(), "{what}: {near} of {} losses are within 1e-3", expected.len());
}

#[test]
fn trained_models_match_float64() {
    let Some(wiki) = outside("GPERPLEXITY_WIKI") else { return };
    let exact: Value = serde_json::from_str(include_str!("../data/exact.json")).unwrap();
    let (folder, count) = (Folder::with("tiny-qwen2-Q8_0.gguf"), crate::emulator::affordable(16, 1));
    for (name, exact) in exact.as_object().unwrap() {
        let (run, losses) = score(&folder, &model(name), &wiki, &format!("--chunks {count} --precision f32"));
        let (chunks, running) = (run.json["chunks"].as_array().unwrap(), numbers(&exact["running"]));
        assert_eq!(chunks.len(), count);
        for (chunk, &expected) in chunks.iter().zip(&running) {
            assert_near(chunk["ppl"].as_f64().unwrap(), expected, 1e-4, name);
        }
        assert_losses(&losses, &numbers(&exact["nll_chunk1"]), name);
        let default = score(&folder, &model(name), &wiki, &format!("--chunks {count}")).0;
        assert_near(default.ppl(), running[count - 1], 3e-3, name);
    }
}

#[test]
fn odd_shapes_and_optional_tensors_match_float64() {
    let Some(python) = outside("GPERPLEXITY_PYTHON") else { return };
    let (folder, text) = (Folder::with("tiny-qwen2-Q8_0.gguf"), model("sample.txt"));
    let script = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/reference/shapes.py");
    let written = folder.script(&format!("mkdir shapes && {python:?} -B {script:?} shapes {text:?}; ls shapes/*.gguf"));
    assert_eq!(written.stdout.lines().count(), 8, "{}", written.stderr);
    for name in written.stdout.lines() {
        let exact: Value = serde_json::from_slice(&folder.read(&name.replace(".gguf", ".json"))).unwrap();
        let (flags, expected) = (format!("-c {} --chunks 2", exact["context"]), numbers(&exact["losses"]));
        let losses = score(&folder, name.as_ref(), &text, &format!("{flags} --precision f32")).1;
        assert_eq!(losses.len(), expected.len());
        assert_losses(&losses, &expected, name);
        let perplexity = (expected.iter().sum::<f64>() / expected.len() as f64).exp();
        let (run, losses) = score(&folder, name.as_ref(), &text, &flags);
        if run.json["settings"]["arithmetic"] == "bf16" {
            // In BF16, one flipped expert among so few tokens can move the mean by more than the tolerance.
            let near = losses.iter().zip(&expected).filter(|(found, expected)| (*found - *expected).abs() <= 0.05);
            assert!(4 * near.count() >= 3 * expected.len(), "{name}: {losses:?}");
        } else {
            assert_near(run.ppl(), perplexity, 3e-3, name);
        }
    }
}

#[test]
fn smollm2_matches_llama_cpp() {
    let [Some(wiki), Some(models), Some(peer)] =
        ["GPERPLEXITY_WIKI", "GPERPLEXITY_SMOLLM2", "GPERPLEXITY_LLAMA_CPP"].map(outside)
    else {
        return;
    };
    let folder = Folder::with("tiny-qwen2-Q8_0.gguf");
    for kind in ["BF16", "Q8_0", "Q4_K_M"] {
        let path = models.join(format!("smollm2-{kind}.gguf"));
        let output = folder.llama_perplexity(&peer, &format!("-m {path:?} -f {wiki:?} --chunks 2"));
        let expected = output.split_once("[2]").expect(&output).1.split(',').next().unwrap();
        for (precision, tolerance) in [("f32", 2e-4), ("auto", 2e-3)] {
            let run = score(&folder, &path, &wiki, &format!("--chunks 2 --precision {precision}")).0;
            assert_near(run.ppl(), expected.parse().unwrap(), tolerance, &format!("{kind} at {precision}"));
        }
    }
}
