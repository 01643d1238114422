//! Damaged headers and arbitrary command lines end with a status and a message, and never with a panic or a hang.
//!
//! `PROPTEST_CASES` and `PROPTEST_RNG_SEED` turn these into a long fuzzing run.

use gperplexity::cli::COMMANDS;
use gperplexity::cli::flag::{Effect, Takes};
use gperplexity::gguf::{ModelFile, Value};
use gperplexity::report::shell_word;
use proptest::prelude::*;
use proptest::sample::{Index, select};
use proptest::test_runner::RngSeed;

use crate::binary::{Folder, Run};
use crate::draft::Draft;
use crate::support::model;

const MODELS: &[&str] = &[
    "tiny-deepseek2-lite-Q8_0.gguf",
    "tiny-gemma4-Q8_0.gguf",
    "tiny-lfm2-Q8_0.gguf",
    "tiny-qwen2-Q8_0.gguf",
    "tiny-qwen35-Q8_0.gguf",
    "tiny-qwen3moe-Q8_0.gguf",
];

fn config() -> ProptestConfig {
    let default = ProptestConfig { failure_persistence: None, max_shrink_iters: 30, ..Default::default() };
    match std::env::var_os("PROPTEST_CASES") {
        Some(_) => default,
        None => ProptestConfig { cases: 120, rng_seed: RngSeed::Fixed(1), ..default },
    }
}

/// Under a cap on time, and with a device too small for any absurd size.
fn score(folder: &Folder, flags: &str) -> Run {
    let line = "-m model.gguf -f text.txt -c 16 --chunks 1 -t 1 --virtual-devices 2:256";
    let run = folder.script(&format!("timeout -s KILL 60 gperplexity {line} {flags}"));
    assert!(run.status <= 4 && (run.status == 0) != run.stderr.contains("error: "), "{flags}: {run:?}");
    assert!(!run.stdout.contains("NaN,") && !run.stdout.contains("= NaN"), "{flags}: {run:?}");
    run
}

fn edge_count() -> impl Strategy<Value = u32> {
    prop_oneof![0..10u32, select(&[16, 24, 31, 32, 33, 48, 64, 96, 128, 256, 65_536, 1 << 24, 1 << 31, u32::MAX][..])]
}

fn edge_value() -> impl Strategy<Value = Value> {
    prop_oneof![
        6 => edge_count().prop_map(Value::U32),
        1 => Just(Value::I32(-1)),
        2 => select(&[0.0, -1.0, 0.5, 1e-40, 1e38, f32::INFINITY, f32::NAN][..]).prop_map(Value::F32),
        1 => any::<bool>().prop_map(Value::Bool),
        1 => select(&["", "yarn", "llama", "lfm2moe", "gemma4"][..]).prop_map(Value::string),
        2 => prop::collection::vec(edge_count().prop_map(Value::U32), 0..7).prop_map(|items| Value::Array(4, items.into())),
    ]
}

proptest! {
    #![proptest_config(config())]

    #[test]
    fn damaged_header_bytes(name in select(MODELS), changes in prop::collection::vec(any::<(Index, u8, u8)>(), 1..4)) {
        let folder = Folder::with(name);
        let end = ModelFile::open(&model(name)).unwrap().tensors().iter().map(|tensor| tensor.extent.start).min().unwrap();
        let mut bytes = folder.read("model.gguf");
        for (place, region, byte) in changes {
            // The vocabulary fills the middle; the sizes lie before it, and the tensors' entries after.
            let regions = [0..1500, 0..end, end - 1500..end];
            let region = &regions[usize::from(region) % 3];
            bytes[region.start + place.index(region.len())] = byte;
        }
        folder.write("model.gguf", bytes);
        score(&folder, "");
    }

    #[test]
    fn odd_metadata(name in select(MODELS), changes in prop::collection::vec((any::<Index>(), edge_value()), 1..3)) {
        let (folder, mut draft) = (Folder::with(name), Draft::of(name));
        let keys: Vec<String> = draft.metadata.iter().map(|(key, _)| key.into()).collect();
        for (key, value) in changes {
            draft.metadata.set(key.get::<String>(&keys), value);
        }
        draft.save(&folder.path("model.gguf"));
        score(&folder, "");
    }

    #[test]
    fn odd_shapes(name in select(MODELS), tensor: Index, dims in prop::collection::vec(0..5usize, 0..4)) {
        let (folder, mut draft) = (Folder::with(name), Draft::of(name));
        let (layout, bytes) = tensor.get_mut(&mut draft.tensors);
        layout.dims = dims.iter().zip([32, 16, 1]).map(|(dim, unit)| dim * unit).collect();
        *bytes = bytes.iter().copied().cycle().take(layout.size()).collect();
        draft.save(&folder.path("model.gguf"));
        score(&folder, "");
    }

    #[test]
    fn arbitrary_flags(name in select(MODELS), words in prop::collection::vec((any::<Index>(), select(WORDS)), 1..3)) {
        // Downloads would leave this machine, and reports the scratch folder.
        let flags = COMMANDS[0].flags().filter(|flag| flag.effect == Effect::Works && flag.takes != Takes::Report);
        let flags: Vec<_> = flags.filter(|flag| !flag.name().starts_with("--hf-")).collect();
        let line = words.iter().map(|(flag, word)| match flag.get(&flags) {
            flag if flag.takes == Takes::Nothing => format!("{} ", flag.name()),
            flag => format!("{} {} ", flag.name(), shell_word(word.as_ref())),
        });
        score(&Folder::with(name), &line.collect::<String>());
    }
}

#[rustfmt::skip]
const WORDS: &[&str] = &[
    "0", "1", "2", "3", "7", "-1", "300", "2147483647", "18446744073709551615", "0.5", "1e-45", "1e38", "nan", "", "-",
    "--", "é\n", "1,1", "0,0", "9,0.5", "2:1", "none", "yarn", "f16", "q4_0", "iq4_nl", "CUDA1", ".*=CUDA1", "(=CPU",
    "exps=CPU", "a=int:1", "\"", "text.txt", "model.gguf",
];
