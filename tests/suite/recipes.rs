//! `quantize` beside llama.cpp: the same types, lines and keys, and files that it scores as we do.

use std::path::Path;

use gperplexity::commands::quantize::Recipe;
use gperplexity::gguf::{ModelFile, Value};
use gperplexity::quant::WeightType;

use crate::binary::Folder;
use crate::draft::Draft;
use crate::support::{model, outside};

const MOE: &str = "tiny-qwen35moe-BF16.gguf";

fn shared_recipes() -> impl Iterator<Item = &'static str> {
    Recipe::names().filter(|name| Recipe::parse(name).unwrap().number.is_some_and(|number| number < 100))
}

/// Asserts that both programs' dry runs print the same tensors, types and sizes.
#[track_caller]
fn assert_same_plan(folder: &Folder, peer: &Path, arguments: &str) {
    let lines = |text: &str| {
        let wanted = |line: &&str| {
            line.starts_with('[') || line.contains(" size  = ") || line.contains("WARNING: ") && line.contains(" of ")
        };
        // llama.cpp's counts and sums include the tensors that it has pruned.
        let comparable = |line: &str| match arguments.contains("--prune-layers") {
            true => Some(line.split_once("] ")?.1.to_owned()),
            false => Some(line.to_owned()),
        };
        Vec::from_iter(text.lines().filter(wanted).filter_map(comparable))
    };
    let theirs = folder
        .script(&format!(
            "'{}/llama-quantize' --dry-run {arguments} 2>&1 | grep -av llama_model_loader",
            peer.display()
        ))
        .ends(0)
        .stdout;
    let (ours, theirs) =
        (lines(&folder.run(&format!("quantize --dry-run {arguments}")).ends(0).stdout), lines(&theirs));
    assert!(ours.len() > 5 && ours.len() == theirs.len(), "{arguments}: {ours:#?} {theirs:#?}");
    ours.iter().zip(&theirs).for_each(|(ours, theirs)| assert_eq!(ours, theirs, "{arguments}"));
}

/// A header of the architecture `llama` or `falcon` with every tensor that recipes tell apart.
fn write_shape(folder: &Folder, architecture: &str, layers: u32, key_heads: u32, experts: u32) {
    let mut draft = Draft::of(MOE);
    let numbers = [
        ("block_count", layers),
        ("context_length", 512),
        ("embedding_length", 256),
        ("feed_forward_length", 256),
        ("attention.head_count", 8),
        ("attention.head_count_kv", key_heads),
        ("expert_count", experts),
        ("expert_used_count", experts.min(2)),
    ];
    draft.metadata = [("general.architecture", Value::string(architecture))].into_iter().collect();
    for (key, number) in numbers {
        draft.metadata.set(&format!("{architecture}.{key}"), Value::U32(number));
    }
    for key in ["layer_norm_rms_epsilon", "layer_norm_epsilon"] {
        draft.metadata.set(&format!("{architecture}.attention.{key}"), Value::F32(1e-5));
    }
    let roles = ["attn_q", "attn_k", "attn_v", "attn_output", "ffn_up", "ffn_down"];
    let names = (0..layers).flat_map(|layer| roles.map(|role| format!("blk.{layer}.{role}.weight")));
    let (mut layout, _) = draft.tensor("output.weight").clone();
    layout.dims = vec![256, 2];
    let tensor = |name| (gperplexity::gguf::TensorLayout { name, ..layout.clone() }, vec![0; layout.size()]);
    draft.tensors = names.chain(["token_embd.weight".into(), "output.weight".into()]).map(tensor).collect();
    draft.save(&folder.path("model.gguf"));
}

#[test]
fn every_recipe_gives_llama_quantizes_types() {
    let Some(peer) = outside("GPERPLEXITY_LLAMA_CPP") else { return };
    let tiny = [MOE, "tiny-deepseek2-Q8_0.gguf", "tiny-lfm2moe-Q8_0.gguf"].map(model);
    let folder = Folder::with(MOE);
    for path in tiny.into_iter().chain(outside("GPERPLEXITY_SMOLLM2").map(|models| models.join("smollm2-BF16.gguf"))) {
        shared_recipes().for_each(|recipe| assert_same_plan(&folder, &peer, &format!("'{}' {recipe}", path.display())));
    }
}

#[test]
fn recipes_know_large_models_shared_keys_and_eight_experts() {
    let Some(peer) = outside("GPERPLEXITY_LLAMA_CPP") else { return };
    let folder = Folder::with(MOE);
    for (architecture, layers, key_heads, experts) in [("llama", 80, 2, 0), ("llama", 33, 8, 8), ("falcon", 32, 1, 0)] {
        write_shape(&folder, architecture, layers, key_heads, experts);
        shared_recipes().for_each(|recipe| assert_same_plan(&folder, &peer, &format!("model.gguf {recipe}")));
    }
}

#[test]
fn options_rank_as_in_llama_quantize() {
    let Some(peer) = outside("GPERPLEXITY_LLAMA_CPP") else { return };
    let folder = Folder::with(MOE);
    write_shape(&folder, "llama", 20, 2, 0);
    std::fs::copy(model("tiny-lfm2moe-Q8_0.gguf"), folder.path("tied.gguf")).unwrap();
    folder.write("rules.txt", "attn_[qk]=q8_0\n  blk\\.1\\.=Q5_K attn=q2_k\n");
    for options in [
        "--pure",
        "--pure --output-tensor-type q5_0",
        "--tensor-type 'blk\\.[03]\\.(attn_v|ffn_down)=q8_0'",
        "--tensor-type ATTN=q5_K --tensor-type attn_q=q8_0 --tensor-type norm=q4_0",
        "--tensor-type 'output\\.weight=bf16' --token-embedding-type q4_1",
        "--tensor-type-file rules.txt --output-tensor-type q5_k",
        "--leave-output-tensor --tensor-type .=q4_0",
        "--prune-layers 1",
    ] {
        for rest in ["model.gguf Q4_K_M", "tied.gguf 12", "model.gguf F16"] {
            assert_same_plan(&folder, &peer, &format!("{options} {rest}"));
        }
    }
    for other in ["gemma4", "qwen2", "qwen3moe", "lfm2", "deepseek2-lite", "qwen35"] {
        let path = model(&format!("tiny-{other}-Q8_0.gguf"));
        assert_same_plan(&folder, &peer, &format!("'{}' q3_k", path.display()));
    }
}

#[test]
fn with_an_imatrix_the_header_is_llama_quantizes() {
    let Some(peer) = outside("GPERPLEXITY_LLAMA_CPP") else { return };
    let folder = Folder::with(MOE);
    folder.run("imatrix -m model.gguf -f text.txt -c 64 --chunks 2 -o seen.gguf").ends(0);
    folder.run("quantize --imatrix seen.gguf --override-kv a.b=int:7 model.gguf ours.gguf Q4_0").ends(0);
    let line = "--imatrix seen.gguf --override-kv a.b=int:7 model.gguf theirs.gguf Q4_0 1";
    folder.script(&format!("'{}/llama-quantize' {line}", peer.display())).ends(0);
    let header = |name| {
        let file = ModelFile::open(&folder.path(name)).unwrap();
        let mut keys: Vec<_> = file.metadata.iter().map(|(key, value)| (key.to_owned(), value.clone())).collect();
        keys.sort_by(|a, b| a.0.cmp(&b.0));
        (keys, Vec::from_iter(file.tensors().iter().map(|own| (own.name.clone(), own.kind, own.extent.clone()))))
    };
    assert!(header("ours.gguf") == header("theirs.gguf"));
    write_shape(&folder, "llama", 20, 2, 0);
    for recipe in ["Q4_0", "Q5_0", "IQ4_XS", "IQ4_NL"] {
        assert_same_plan(
            &folder,
            &peer,
            &format!("--imatrix seen.gguf --include-weights attn_output model.gguf {recipe}"),
        );
    }
}

#[test]
fn llama_cpp_reads_every_type_of_its_own_as_we_do() {
    let Some(peer) = outside("GPERPLEXITY_LLAMA_CPP") else { return };
    let folder = Folder::with(MOE);
    let kinds = gperplexity::quant::encode::writable().filter(|name| WeightType::by_name(name).unwrap().id < 100);
    let source = ModelFile::open(&model(MOE)).unwrap();
    let matrices = source.tensors().iter().filter(|tensor| tensor.kind.name == "BF16");
    let rules: Vec<_> =
        matrices.zip(Vec::from_iter(kinds).iter().cycle()).map(|(own, kind)| format!("^{}={kind}", own.name)).collect();
    assert!(rules.len() >= 16);
    folder.write("rules.txt", rules.join("\n"));
    folder.run("quantize --tensor-type-file rules.txt model.gguf ours.gguf Q4_K_M").ends(0);
    // Expanded by llama.cpp's decoders, the file is scored in its exact arithmetic.
    let expand = "--allow-requantize ours.gguf expanded.gguf F32 1";
    folder.script(&format!("'{}/llama-quantize' {expand}", peer.display())).ends(0);
    let ours = folder.score("-m ours.gguf --precision f32").ppl();
    for (file, tolerance) in [("expanded.gguf", 1e-4), ("ours.gguf", 1e-2)] {
        let printed = folder.llama_perplexity(&peer, &format!("-m {file} -f text.txt -c 64 --chunks 4"));
        let theirs: f64 = printed.split("[4]").nth(1).unwrap().split(',').next().unwrap().parse().unwrap();
        assert!((theirs / ours - 1.0).abs() < tolerance, "{file}: {theirs} against {ours}");
    }
}
