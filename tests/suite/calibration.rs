//! GPTQ against the outputs of what it stores, and `quantize --calibration` and `--target-size` on the tiny models.

use gperplexity::backend::Precision;
use gperplexity::engine::Machine;
use gperplexity::gptq::{Dense, Factor, Gram, Rounding, Token};
use gperplexity::quant::encode::{Encoder, encode_row, writable};
use gperplexity::quant::{Rows, WeightType};

use crate::binary::Folder;
use crate::gaussian::gaussian;
use crate::support::{outside, relative_error};

const COLUMNS: usize = 256;
const ROWS: usize = 20;
const NO_DAMPING: f32 = 1e-7;

fn noise(rows: usize, columns: usize, seed: u64) -> Dense {
    Dense::from_vec(rows, columns, gaussian(rows * columns, seed))
}

/// `[column][token]`, with columns that are correlated and of uneven size.
fn inputs(tokens: usize, seed: u64) -> Dense {
    let mixed = noise(COLUMNS, 48, 1) * noise(48, tokens, seed) + noise(COLUMNS, tokens, seed + 1);
    mixed.map_with_location(|column, _, x| x * (1 + column % 7) as f32)
}

fn decode(kind: &'static WeightType, bytes: &[u8]) -> Dense {
    let (rows, mut decoded) = (Rows { kind, columns: COLUMNS, bytes, scale: 1.0 }, Dense::zeros(COLUMNS, ROWS));
    rows.decode(0, decoded.as_mut_slice());
    decoded
}

/// `|Xᵀ errors + drift|²`.
fn loss(x: &Dense, errors: Dense, drift: &Dense) -> f64 {
    let mut outputs = x.transpose() * errors;
    outputs += drift;
    outputs.iter().map(|&output| f64::from(output).powi(2)).sum()
}

#[test]
fn every_type_stores_the_loss_that_is_reported_and_beats_rounding_by_importance() {
    let (x, mut weights, none) = (inputs(1024, 2), noise(COLUMNS, ROWS, 4), Dense::zeros(1024, ROWS));
    weights.column_mut(3).fill(0.0);
    let hessian = &x * x.transpose();
    for encoder in writable().filter_map(|name| Encoder::of(WeightType::by_name(name)?).ok()) {
        let (kind, factor) = (encoder.kind, Factor::new(&hessian, NO_DAMPING, encoder).unwrap());
        let mut bytes = vec![0; kind.tensor_bytes(ROWS, COLUMNS)];
        let reported = Rounding::run(encoder, &factor, &weights, None, &mut bytes).added;
        let found = loss(&x, &weights - decode(kind, &bytes), &none);
        assert!((reported / found - 1.0).abs() < 0.01, "{kind:?}: reported {reported}, stored {found}");
        for (row, out) in weights.as_slice().chunks(COLUMNS).zip(bytes.chunks_mut(kind.row_bytes(COLUMNS))) {
            encode_row(kind, row, hessian.diagonal().as_slice(), out).unwrap();
        }
        let plain = loss(&x, &weights - decode(kind, &bytes), &none);
        assert!(found < 0.8 * plain, "{kind:?}: {found} against {plain}");
    }
}

#[test]
fn a_drift_is_corrected_as_far_as_the_inputs_predict_it_on_other_text() {
    let encoder = Encoder::of(WeightType::by_name("Q8_0").unwrap()).unwrap();
    let (x, other, weights) = (inputs(1024, 2), inputs(1024, 6), noise(COLUMNS, ROWS, 4));
    let factor = Factor::new(&(&x * x.transpose()), NO_DAMPING, encoder).unwrap();
    let share_left = |drift: &Dense, on_other: &Dense| {
        let halves = [0, 512].map(|first| x.columns(first, 512) * drift.rows(first, 512));
        let mut bytes = vec![0; encoder.kind.tensor_bytes(ROWS, COLUMNS)];
        Rounding::run(encoder, &factor, &weights, Some(halves), &mut bytes);
        loss(&other, &weights - decode(encoder.kind, &bytes), on_other) / f64::from(on_other.norm_squared())
    };
    let fault = noise(COLUMNS, ROWS, 8) * 0.1;
    let predictable = share_left(&(x.transpose() * &fault), &(other.transpose() * &fault));
    assert!(predictable < 0.1, "{predictable}");
    // A plain least-squares fit would add a third to this one.
    let random = share_left(&(noise(1024, ROWS, 9) * 30.0), &(noise(1024, ROWS, 10) * 30.0));
    assert!(random < 1.02, "{random}");
}

#[test]
fn the_back_end_s_moments_are_the_weighted_sums() {
    // Wide enough for two panels, and long enough for two products a half.
    let (columns, drifts, count) = (1056, 40, 301);
    let (x, base, tested) = (noise(columns, count, 1), noise(drifts, count, 2), noise(drifts, count, 3));
    fn column(matrix: &Dense, at: usize) -> &[f32] {
        &matrix.as_slice()[at * matrix.nrows()..][..matrix.nrows()]
    }
    let token = |at: usize| {
        let drift = [column(&base, at), column(&tested, at)];
        Token { input: column(&x, at), drift, weight: (1 + at % 3) as f32, drift_weight: 0.5 }
    };
    let device = Machine::cpu(Precision::Auto, 2).unwrap().device(0).unwrap();
    let mut gram = Gram::new(&device, columns, drifts, 200).unwrap();
    let found = gram.moments(&Vec::from_iter((0..count).map(token)), &|| Ok(())).unwrap();
    let (x, drift) = (x.map_with_location(|_, at, x| x * (1 + at % 3) as f32), (&base - &tested) * 0.5);
    assert!(relative_error(found.hessian.as_slice(), (&x * x.transpose()).as_slice()) < 1e-3);
    for (found, tokens) in found.drift.iter().zip([0..150, 150..count]) {
        let expected = x.columns_range(tokens.clone()) * drift.columns_range(tokens).transpose();
        assert!(relative_error(found.as_slice(), expected.as_slice()) < 1e-3);
    }
}

/// The start of the text calibrates, and [`divergences`] scores its end.
const START: &str = "-c 128 --chunks 16";

fn divergences<const COUNT: usize>(folder: &Folder, quants: [&str; COUNT]) -> [f64; COUNT] {
    let flags = "-f text.txt -c 128 --first-chunk 17 --chunks 10";
    let json = folder.run(&format!("compare --base model.gguf {} {flags}", quants.join(" "))).ends(0).json;
    let of = |path: &str| json["models"].as_array().unwrap().iter().find(|model| model["path"] == path).unwrap();
    quants.map(|path| of(path)["kld"]["mean"].as_f64().unwrap())
}

fn size(folder: &Folder, name: &str) -> u64 {
    folder.path(name).metadata().unwrap().len()
}

#[test]
fn every_architecture_loses_less_than_with_an_imatrix() {
    for name in ["qwen2", "qwen3moe", "qwen35-merged", "lfm2", "gemma4", "deepseek2-lite"] {
        let folder = Folder::with(&format!("tiny-{name}-Q8_0.gguf"));
        folder.run(&format!("imatrix -m model.gguf -f text.txt {START}")).ends(0);
        // An embedding gets the plain encoder either way, and in Q4_0 its error would hide all others.
        let quantize = "quantize --allow-requantize --token-embedding-type q8_0";
        folder.run(&format!("{quantize} --imatrix imatrix.gguf model.gguf plain.gguf Q4_0")).ends(0);
        folder.run(&format!("{quantize} --calibration text.txt {START} model.gguf gptq.gguf Q4_0")).ends(0);
        let [plain, calibrated] = divergences(&folder, ["plain.gguf", "gptq.gguf"]);
        assert!(calibrated < 0.75 * plain, "{name}: {calibrated} against {plain}");
        assert!(size(&folder, "gptq.gguf") <= size(&folder, "plain.gguf"));
    }
}

#[test]
fn a_calibrated_mixture_beats_llama_quantize_and_llama_cpp_scores_it_as_we_do() {
    let Some(llama) = outside("GPERPLEXITY_LLAMA_CPP") else { return };
    let folder = Folder::with("tiny-qwen35moe-BF16.gguf");
    folder.run(&format!("imatrix -m model.gguf -f text.txt {START}")).ends(0);
    let theirs =
        format!("{}/llama-quantize --imatrix imatrix.gguf model.gguf plain.gguf Q4_K_M 1 &>log", llama.display());
    folder.script(&theirs).ends(0);
    let run = folder.run(&format!("quantize --calibration text.txt {START} model.gguf gptq.gguf Q4_K_M")).ends(0);
    let modules = run.says("gptq: blk.0.ffn_down_exps.weight").json["calibration"]["modules"].clone();
    let down =
        modules.as_array().unwrap().iter().find(|module| module["name"] == "blk.0.ffn_down_exps.weight").unwrap();
    assert_eq!(down["samples"], 2 * 16 * 128, "each token has two experts");
    assert!(["loss", "damping", "seconds"].iter().all(|key| down[key].as_f64().unwrap() > 0.0), "{down}");
    let [plain, calibrated] = divergences(&folder, ["plain.gguf", "gptq.gguf"]);
    assert!(calibrated < 0.75 * plain, "{calibrated} against {plain}");

    let flags = "-m gptq.gguf -f text.txt -c 256 --chunks 2";
    let printed = folder.llama_perplexity(&llama, flags);
    let theirs: f64 = printed.split("[2]").nth(1).unwrap().split(',').next().unwrap().parse().unwrap();
    let ours = folder.run(flags).ppl();
    assert!((ours / theirs - 1.0).abs() < 0.005, "{ours} against {theirs}");
}

#[test]
fn the_file_is_sound_with_unreached_experts_and_the_same_under_any_placement() {
    let folder = Folder::with("tiny-qwen3moe-Q8_0.gguf");
    let quantize = |flags: &str| {
        folder
            .run(&format!("quantize --allow-requantize --calibration text.txt {flags} model.gguf out.gguf Q4_1"))
            .ends(0)
    };
    quantize("-c 3 --chunks 1").says("(one expert 0)");
    folder.run("check out.gguf").ends(0);
    folder.run("quantize --allow-requantize model.gguf plain.gguf Q4_1").ends(0);
    let [plain, starved] = divergences(&folder, ["plain.gguf", "out.gguf"]);
    assert!(starved < 1.5 * plain, "{starved} against {plain}");

    quantize("-c 64 --chunks 5 -t 1");
    let first = folder.read("out.gguf");
    for flags in ["-t 3 --virtual-devices 2", "--virtual-devices 2 -ot up_exps=CUDA1"] {
        quantize(&format!("-c 64 --chunks 5 {flags}"));
        assert!(folder.read("out.gguf") == first, "{flags}");
    }
    assert!(!folder.script("ls -A").stdout.contains(".gperplexity"), "a scratch file is left");
}

#[test]
fn a_target_size_is_kept_loses_less_than_the_recipe_and_its_rules_give_the_same_file() {
    let folder = Folder::with("tiny-qwen35moe-BF16.gguf");
    folder.run("quantize model.gguf recipe.gguf Q4_K_M").ends(0);
    let target = size(&folder, "recipe.gguf");
    let run = folder.run(&format!("quantize --target-size {target} model.gguf sized.gguf Q4_K_M")).ends(0);
    assert_eq!(run.json["target_size"]["file_bytes"], size(&folder, "sized.gguf"));
    assert!((target * 99 / 100..=target).contains(&size(&folder, "sized.gguf")));
    let [recipe, sized] = divergences(&folder, ["recipe.gguf", "sized.gguf"]);
    assert!(sized < recipe, "{sized} against {recipe}");

    let rules: String = run.stdout.lines().filter(|line| line.starts_with("  --tensor-type")).collect();
    folder.run(&format!("quantize {rules} model.gguf again.gguf Q4_K_M")).ends(0);
    assert!(folder.read("again.gguf") == folder.read("sized.gguf"));
}

#[test]
fn the_user_s_rules_stand_in_a_target_size_and_sizes_have_units() {
    let folder = Folder::with("tiny-qwen3-Q8_0.gguf");
    for (size, bytes) in [("0.22MB", 220_000), ("200KiB", 204_800)] {
        let flags = format!("--dry-run --allow-requantize --tensor-type attn_q=q4_1 --target-size {size}");
        let json = folder.run(&format!("quantize {flags} model.gguf Q4_0")).ends(0).json;
        assert_eq!(json["target_size"]["target"], bytes);
        let tensors = json["tensors"].as_array().unwrap();
        assert_eq!(tensors.iter().find(|own| own["name"] == "blk.0.attn_q.weight").unwrap()["type"], "Q4_1");
    }
}

#[test]
fn what_cannot_be_done_is_refused_and_writes_nothing() {
    let folder = Folder::with("tiny-qwen35moe-BF16.gguf");
    folder.write("short.txt", "too short");
    for (flags, status, cause) in [
        ("--calibration short.txt model.gguf out.gguf Q4_K_M", 1, "use a longer text"),
        ("--calibration none.txt model.gguf out.gguf Q4_K_M", 1, "none.txt"),
        ("--calibration text.txt model.gguf text.txt Q4_K_M", 1, "it is an input"),
        ("--calibration text.txt model.gguf out.gguf F16", 2, "need a quantized recipe"),
        ("--calibration text.txt --prune-layers 0 model.gguf out.gguf Q4_K_M", 2, "prune it first"),
        ("--chunks 4 model.gguf out.gguf Q4_K_M", 2, "--chunks needs --calibration"),
        ("--target-size 100k model.gguf out.gguf Q4_K_M", 1, "the smallest file has"),
        ("--target-size 4.5 model.gguf out.gguf Q4_K_M", 1, "the smallest file has"),
        ("--target-size big model.gguf out.gguf Q4_K_M", 2, "expected a size"),
    ] {
        folder.run(&format!("quantize {flags}")).ends(status).says(cause);
        assert!(!folder.path("out.gguf").exists());
    }
}
