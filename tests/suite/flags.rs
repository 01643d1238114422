//! Command lines written for llama.cpp and ik_llama.cpp, in any year.

use std::collections::HashSet;

use gperplexity::cli::COMMANDS;
use gperplexity::cli::flag::{Effect, Takes};

use crate::binary::Folder;
use crate::draft::Draft;

const MODEL: &str = "tiny-qwen3moe-Q8_0.gguf";

#[test]
fn no_spelling_has_two_meanings() {
    for command in COMMANDS {
        let mut seen = HashSet::new();
        for spelling in command.flags().flat_map(|flag| flag.spellings()) {
            assert!(seen.insert(spelling), "{spelling} in {}", command.name);
        }
        let help = Folder::with(MODEL).script(&format!("gperplexity {} --help", command.name));
        help.ends(0).prints("Usage:");
    }
}

#[test]
fn flags_without_effect_are_listed_once_and_change_nothing() {
    let folder = Folder::with(MODEL);
    let mut line = String::from("-fa -fmoe -fa on -fa -1 --fit --fit OFF --seed -1 --no_mmap ");
    for flag in COMMANDS[0].flags().filter(|flag| flag.effect == Effect::None) {
        line.extend(
            flag.spellings().map(|name| format!("{name} {} ", if flag.takes == Takes::Value { "1" } else { "" })),
        );
    }
    let run = folder.score(&line).says("without effect here: -fa -fmoe --fit --seed --no-mmap ");
    assert_eq!(run.stderr.matches(" -fmoe").count(), 1);
    assert_eq!(run.ppl(), folder.score("").ppl());
}

#[test]
fn what_would_change_the_result_and_is_missing_is_refused_by_name() {
    let folder = Folder::with(MODEL);
    for flags in
        ["--lora a.gguf", "--control-vector-scaled a.gguf 0.5", "--rpc a:1", "-khad", "-dsa", "-ctk-last q8_0,2"]
    {
        let run = folder.score(flags).ends(2).says(&format!("{} is not supported", flags.split(' ').next().unwrap()));
        assert_eq!(run.json["status"], "usage");
    }
    let run = folder.script("LLAMA_ARG_K_CACHE_HADAMARD=1 gperplexity -m model.gguf -f text.txt");
    run.ends(2).says("LLAMA_ARG_K_CACHE_HADAMARD is not supported");
}

#[test]
fn mistakes_are_named_and_typos_get_a_suggestion() {
    let folder = Folder::with(MODEL);
    for (flags, message) in [
        ("--chunk 3", "did you mean --chunks?"),
        ("--ngl 99", "did you mean -ngl?"),
        ("-c many", "--ctx-size many"),
        ("-ctk q3_k", "expected one of f32, f16"),
        ("-ot 'blk.(=CPU'", "pattern"),
        ("-ts 1,x", "\"x\" is not a proportion"),
        ("--override-kv a=int:abc", "--override-kv"),
        ("--rope-freq-base nan", "finite"),
        ("--ppl-stride 512", "less than the window"),
        ("-dr some/repository", "unexpected argument some/repository"),
    ] {
        folder.score(flags).ends(2).says(message);
    }
    folder.script("gperplexity -m").ends(2).says("-m needs a value");
    folder.script("gperplexity").ends(2).says("--help");
    folder.script("LLAMA_ARG_CTX_SIZE=x gperplexity -m model.gguf -f text.txt").ends(2).says("LLAMA_ARG_CTX_SIZE x");
}

#[test]
fn variables_give_defaults_and_the_last_flag_wins() {
    let folder = Folder::with(MODEL);
    let expected = folder.score("-c 32 -ctk q4_0").ppl();
    let variables = "LLAMA_ARG_MODEL=model.gguf LLAMA_ARG_CACHE_TYPE_K=q4_0 LLAMA_ARG_THREADS= LLAMA_ARG_CPU_MOE=0";
    let command = "gperplexity -f text.txt --chunks 4 --json out.json";
    assert_eq!(folder.script(&format!("{variables} LLAMA_ARG_CTX_SIZE=32 {command}")).ppl(), expected);
    let flags = "-c 99 --ctx_size 32 --chunks=4";
    assert_eq!(folder.script(&format!("{variables} LLAMA_ARG_CTX_SIZE=7 {command} {flags}")).ppl(), expected);
}

#[test]
fn the_help_starts_with_the_flags_that_matter() {
    let help = Folder::with(MODEL).script("gperplexity --help").ends(0).stdout;
    let main = help.split("Main options:").nth(1).unwrap().split("\n\n").next().unwrap();
    assert!(["--model", "--file", "-ngl", "-ot", "--json"].iter().all(|flag| main.contains(flag)), "{main}");
    assert!(COMMANDS[0].flags().filter(|flag| flag.prominent).count() <= 12);
    assert!(help.find("Main options:") < help.find("--yarn-beta-fast") && help.contains("-fmoe"));
}

#[test]
fn overrides_act_as_if_they_were_in_the_file() {
    let folder = Folder::with(MODEL);
    let mut draft = Draft::of(MODEL);
    draft.metadata.set("qwen3moe.expert_used_count", gperplexity::gguf::Value::U32(1));
    draft.metadata.set("qwen3moe.rope.freq_base", gperplexity::gguf::Value::F32(500.0));
    draft.save(&folder.path("changed.gguf"));
    let changed = folder.score("-m changed.gguf").ppl();
    assert_ne!(changed, folder.score("").ppl());
    let both = "--override-kv qwen3moe.expert_used_count=int:1,qwen3moe.rope.freq_base=float:500";
    assert_eq!(folder.score(both).ppl(), changed);
    assert_eq!(folder.score("-okv qwen3moe.expert_used_count=int:1 --rope-freq-base 500").ppl(), changed);
    approx::assert_relative_eq!(folder.score("-ser 1,1 --rope-freq-base 500").ppl(), changed, max_relative = 1e-6);
    assert_eq!(folder.score("-ser -1,0 --rope-freq-base 0").ppl(), folder.score("").ppl());
    folder.score("--override-kv qwen3moe.nosuch=int:3").ends(0).says("qwen3moe.nosuch has no effect");
}

#[test]
fn threads_and_batch_sizes_do_not_change_a_bit() {
    for name in ["tiny-deepseek2-Q4_K_M.gguf", "tiny-qwen35moe-Q4_K_M.gguf", "tiny-lfm2moe-Q4_K_M.gguf"] {
        let folder = Folder::with(name);
        let losses = |flags: &str| {
            folder.score(&format!("--chunks 6 --per-token tokens.csv {flags}")).ends(0);
            folder.read("tokens.csv")
        };
        let expected = losses("");
        for flags in ["-t 1", "-t 7 -b 64 -ub 32", "-tb 3 -b 4096 -ub 200"] {
            assert!(losses(flags) == expected, "{name} {flags}");
        }
    }
}

/// Lines that people have published, with our files' names. Layers that the model lacks leave their rules empty.
#[test]
fn published_command_lines_run() {
    const NAME: &str = "tiny-deepseek2-Q4_K_M.gguf";
    let folder = Folder::with(NAME);
    Draft::of(NAME).save_shards(&folder.path("model"), 1148);
    let mut sixteen = format!("-fmoe -mla 2 -fa -ts {} -c 512 -ub 512 --n-gpu-layers 999", ["24"; 16].join("/"));
    let starts = [3, 6].into_iter().chain((9..=61).step_by(4)).collect::<Vec<_>>();
    for (device, layers) in starts.windows(2).enumerate() {
        let patterns = (layers[0]..layers[1]).map(|layer| format!(r"blk\.{layer}\.ffn_(down|gate|up)_exps\.weight"));
        sixteen += &format!(" -ot \"{}=CUDA{device}\"", patterns.collect::<Vec<_>>().join("|"));
    }
    let run =
        |line: &str| folder.run(&format!("-m model.gguf -f text.txt {line} --chunks 2 --virtual-devices 16")).ends(0);
    let (plain, rounded) = (run("").losses(), run("-ctk q8_0").losses());
    assert_ne!(plain, rounded);
    for (line, expected) in [
        (&*format!("{sixteen} --seed 1741529602 --temp 0.5"), &plain),
        (
            "--model model.gguf -ctk q8_0 -mla 2 -fa -amb 512 -fmoe --ctx-size 512 --ubatch-size 512 --seed 1337 \
             --n-gpu-layers 63 --override-tensor exps=CPU --threads 24",
            &rounded,
        ),
        (
            "--seed 1337 -fa -fmoe -mla 3 --ctx-size 512 --numa numactl --threads 128 --threads-batch 192 --no-mmap",
            &plain,
        ),
        (
            r#"-m model-00001-of-01148.gguf -mla 3 -fa on -amb 1024 -ctk f16 -ngl 99 -ot "blk\.(3|4|5)\.ffn_.*=CUDA0" \
               -ot "blk\.(6|7|8)\.ffn_.*=CUDA1" -ot "blk\.(9|10)\.ffn_.*=CUDA2" -ot exps=CPU -b 512 -ub 512 \
               --warmup-batch --no-mmap --threads 36 --main-gpu 0 --seed 1337 -c 512 --chunks 250"#,
            &run("-ctk f16").losses(),
        ),
        (
            r#"--n-gpu-layers 62 --tensor-split 25,23,26,26 -mla 3 -fa -ctk q8_0 -amb 1024 -fmoe \
               -ot "blk\.1\.ffn_up_exps=CUDA0, blk\.1\.ffn_gate_exps=CUDA0" \
               -ot "blk\.2\.ffn_up_exps=CUDA1, blk\.2\.ffn_gate_exps=CUDA1" \
               -ot "ffn_down_exps=CPU, ffn_up_exps=CPU, gate_exps=CPU" --threads 64"#,
            &rounded,
        ),
    ] {
        assert_eq!(&run(line).losses(), expected, "{line}");
    }
    run("--kl-divergence-base base.dat -fa -ngl 32 --seed 1337 --threads 16");
    let compared = run("--kl-divergence-base base.dat --kl-divergence -fa -ngl 99 --seed 1337 --threads 1").stdout;
    // What a widely used suite of recipes searches for.
    for pattern in ["KL divergence statistics", r"Mean PPL\(Q\) *: +\d", r"Mean *KLD *: +-?\d", r"Mean *Δp *: +-?\d"] {
        assert!(regex::Regex::new(pattern).unwrap().is_match(&compared), "{pattern} in {compared}");
    }
    Draft::of(NAME).save_shards(&folder.path("base"), 2);
    run("-m base-00001-of-00002.gguf -c 1000 -t 10 --no-mmap --no-warmup -ctk bf16 -ctv bf16 \
         --kl-divergence-base long.dat --fit off -ngl 13 -dev CUDA0 --verbose");
}

#[test]
fn a_dry_run_gives_the_plan_and_needs_no_text() {
    let folder = Folder::with(MODEL);
    let rules = r"-ot 'blk\.1\.ffn_up_exps=CUDA1' -cmoe -ot 'ffn_down_exps=CUDA0, nosuch=CPU'";
    let run = folder.run(&format!("-m model.gguf --dry-run --virtual-devices 2:64 -ts 1,0 {rules}"));
    let run = run.ends(0).prints("CUDA1").says("nosuch=CPU");
    for (tensor, device) in [("1.ffn_up_exps", "CUDA1"), ("1.ffn_down_exps", "CPU"), ("1.attn_q", "CUDA0")] {
        assert_eq!(run.json["placement"][format!("blk.{tensor}.weight")], device);
    }
    assert!(run.json["ppl"].is_null());
    folder.run("--list-devices --virtual-devices 3:100").ends(0).prints("CUDA2");
}

#[test]
fn bash_completes_commands_and_flags() {
    let folder = Folder::with(MODEL);
    let offers = |words: &str| {
        let typing = format!("COMP_WORDS=({words}); COMP_CWORD=$((${{#COMP_WORDS[@]}} - 1))");
        let call = r#"_gperplexity gperplexity "${COMP_WORDS[-1]}" "${COMP_WORDS[-2]}"; echo "${COMPREPLY[@]}""#;
        folder.script(&format!("source <(gperplexity completions bash); {typing}; {call}")).ends(0).stdout
    };
    assert_eq!(offers("gperplexity --hella"), "--hellaswag --hellaswag-tasks\n");
    assert_eq!(offers("gperplexity complet"), "completions\n");
    assert_eq!(offers("gperplexity completions --ver"), "--verbose --version\n");
    folder.script("gperplexity completions zsh").ends(0).prints("#compdef gperplexity");
    folder.script("gperplexity completions cmd").ends(2).says("bash");
}
