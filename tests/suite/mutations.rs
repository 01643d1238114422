//! Damaged files and arbitrary command lines give a result or a message, and never a panic, a hang or a NaN.

use std::ffi::OsString;
use std::os::unix::ffi::OsStringExt;
use std::path::Path;

use anyhow::Result;
use gperplexity::cli::flag::{Effect, Takes};
use gperplexity::cli::{COMMANDS, Given, settings};
use gperplexity::commands::work::WorkDir;
use gperplexity::commands::{
    Base, Comparison, LogitsFile, Model, Monitor, RunSettings, Scoring, TextSettings, TextSource,
};
use gperplexity::diagnose::scan::scan_model;
use gperplexity::engine::Hardware;
use gperplexity::gguf::{ModelFile, Value};
use gperplexity::imatrix::{Entry, Form, Imatrix};
use gperplexity::metrics::perplexity::Chunking;
use gperplexity::metrics::tasks::{Mode, Question};
use gperplexity::report::shell_word;
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::{Index, select};
use xxhash_rust::xxh3::{xxh3_64, xxh3_128};

use crate::binary::Folder;
use crate::draft::Draft;
use crate::fuzz::{fuzz, mutate, mutations};
use crate::support::model;
use crate::tasks::{WINOGRANDE, hellaswag, stories};

const MODELS: &[&str] = &[
    "tiny-deepseek2-lite-Q8_0.gguf",
    "tiny-gemma4-Q8_0.gguf",
    "tiny-lfm2-Q8_0.gguf",
    "tiny-qwen2-Q8_0.gguf",
    "tiny-qwen35-Q8_0.gguf",
    "tiny-qwen3moe-Q8_0.gguf",
];

/// The work may fail, but not by a panic, which the engine's threads turn into an error.
fn survives<T>(work: impl FnOnce() -> Result<T>) {
    let message = work().map_or_else(|error| format!("{error:#}"), |_| String::new());
    assert!(!message.contains("internal error"), "{message}");
}

/// Devices that are too small for any absurd size.
fn small_devices() -> RunSettings {
    let hardware = Hardware { threads: 1, virtual_devices: "2:64".parse().ok(), ..Hardware::default() };
    RunSettings { hardware, ..RunSettings::default() }
}

fn losses(model: &Model, monitor: &dyn Monitor) -> Result<Vec<Vec<f64>>> {
    let text = TextSettings::new(TextSource::Bytes(hellaswag().into()));
    let chunking = Chunking { context: 8, limit: Some(2), ..Chunking::default() };
    let result = Scoring::prepare(model, &text, chunking, &small_devices(), monitor)?.run(|_| Ok(()))?;
    assert!(result.estimate().perplexity().is_finite());
    Ok(result.chunks.into_iter().map(|chunk| chunk.losses).collect())
}

fn use_model(path: &Path) {
    survives(|| {
        scan_model(&ModelFile::open(path)?).and_then(|_| losses(&Model::open(path, &Default::default())?, &()))
    });
}

/// Damages the header of a GGUF file, and leaves it where it was.
fn mutate_header(path: &Path, original: &[u8], changes: &[crate::fuzz::Mutation]) {
    std::fs::write(path, original).unwrap();
    let end = ModelFile::open(path).map(|file| file.tensors().iter().map(|tensor| tensor.extent.start).min());
    let (header, data) = original.split_at(end.unwrap().unwrap().min(original.len()));
    std::fs::write(path, [&mutate(header, changes), data].concat()).unwrap();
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

#[test]
fn gguf_header_bytes() {
    let folder = Folder::with(MODELS[0]);
    fuzz(300, (select(MODELS), mutations()), |(name, changes)| {
        mutate_header(&folder.path("model.gguf"), &std::fs::read(model(name)).unwrap(), &changes);
        use_model(&folder.path("model.gguf"));
    });
}

#[test]
fn gguf_shard_bytes() {
    let folder = Folder::with(MODELS[0]);
    Draft::of(MODELS[0]).save_shards(&folder.path("part"), 3);
    let name = |index: usize| format!("part-0000{index}-of-00003.gguf");
    fuzz(100, (2..=3usize, 1..=3usize, mutations()), |(damaged, given, changes)| {
        let original = folder.read(&name(damaged));
        folder.write(&name(damaged), mutate(&original, &changes));
        use_model(&folder.path(&name(given)));
        folder.write(&name(damaged), original);
    });
}

#[test]
fn gguf_metadata() {
    let folder = Folder::with(MODELS[0]);
    fuzz(150, (select(MODELS), vec((any::<Index>(), edge_value()), 1..4)), |(name, changes)| {
        let mut draft = Draft::of(name);
        let keys: Vec<String> = draft.metadata.iter().map(|(key, _)| key.into()).collect();
        changes.into_iter().for_each(|(key, value)| drop(draft.metadata.set(key.get::<String>(&keys), value)));
        draft.save(&folder.path("model.gguf"));
        use_model(&folder.path("model.gguf"));
    });
}

#[test]
fn gguf_shapes_and_types() {
    let (folder, kinds) = (Folder::with(MODELS[0]), Vec::from_iter(gperplexity::quant::WeightType::all()));
    let shape = prop::option::of(vec(0..5usize, 0..5));
    fuzz(
        150,
        (select(MODELS), any::<Index>(), shape, prop::option::of(select(kinds))),
        |(name, tensor, dims, kind)| {
            let mut draft = Draft::of(name);
            let (layout, bytes) = tensor.get_mut(&mut draft.tensors);
            layout.kind = kind.unwrap_or(layout.kind);
            if let Some(dims) = dims {
                layout.dims =
                    dims.iter().zip([layout.kind.block.max(32), 16, 1, 1]).map(|(dim, unit)| dim * unit).collect();
            }
            *bytes = bytes.iter().copied().cycle().take(layout.size()).collect();
            draft.save(&folder.path("model.gguf"));
            use_model(&folder.path("model.gguf"));
        },
    );
}

#[test]
fn imatrix_bytes() {
    let entry = |experts: usize| Entry { sums: vec![2.5; 8 * experts], counts: vec![512.0; experts] };
    let entries = [("blk.0.attn_q.weight".into(), entry(1)), ("blk.0.ffn_up_exps.weight".into(), entry(3))].into();
    let sound = Imatrix { entries, datasets: vec!["text.txt".into()], chunks: 1, chunk_size: 512 };
    let folder = Folder::with(MODELS[0]);
    fuzz(1000, (select(&[Form::Gguf, Form::Dat][..]), mutations()), |(form, changes)| {
        let mut bytes = Vec::new();
        sound.write(form, &mut bytes).unwrap();
        folder.write("imatrix", mutate(&bytes, &changes));
        let Ok(mut read) = Imatrix::open(&folder.path("imatrix")) else { return };
        assert!(read.entries.values().flat_map(Entry::means).all(|mean| mean.is_finite() && mean >= 0.0));
        let _ = read.merge(sound.clone()).and_then(|()| read.write(form, &mut Vec::new()));
    });
}

#[test]
fn task_bytes() {
    let model = Model::open(&model(MODELS[3]), &Default::default()).unwrap();
    let tokenizer = model.tokenizer().unwrap();
    let files = vec![
        (Mode::Hellaswag, hellaswag().into_bytes()),
        (Mode::Winogrande, WINOGRANDE.into()),
        (Mode::MultipleChoice, stories()),
    ];
    fuzz(1000, (select(files), mutations()), |((mode, bytes), changes)| {
        let Ok(file) = mode.parse(&mutate(&bytes, &changes)) else { return };
        let drawn: Vec<_> = mode.draw(file.tasks.len(), 2).into_iter().map(|at| &file.tasks[at]).collect();
        let posed = Question::for_each_of(&drawn, mode, &tokenizer, false).unwrap_or_default();
        for (question, sample) in posed.into_iter().flatten() {
            assert!(sample.scored.iter().all(|scored| scored.row < sample.tokens.len()) && !sample.scored.is_empty());
            question.answer(&vec![1.0; sample.scored.len()]);
        }
    });
}

#[test]
fn base_file_bytes() {
    let folder = Folder::with(MODELS[3]);
    folder.score("-c 6 --chunks 2 --kl-divergence-base base.dat").ends(0);
    let (sound, model) = (folder.read("base.dat"), Model::open(&model(MODELS[3]), &Default::default()).unwrap());
    // The header and the tokens, or else the records.
    fuzz(150, (select(vec![20 + 4 * 6 * 2, sound.len()]), mutations()), |(end, changes)| {
        folder.write("base.dat", [&mutate(&sound[..end], &changes), &sound[end..]].concat());
        survives(|| {
            let (file, settings) = (LogitsFile::open(&folder.path("base.dat"))?, small_devices());
            let scoring = file.scoring(&model, None, file.passage.chunking, &settings, &())?;
            file.compare(&scoring, |_| Ok(()))
        });
    });
}

/// The checksum is made to fit, so that the changes get past it.
#[test]
fn saved_base_bytes() {
    let folder = Folder::with(MODELS[3]);
    folder.run("compare --base model.gguf -f text.txt -c 6 --chunks 2 --save-base saved").ends(0);
    let (sound, model) = (folder.read("saved"), Model::open(&model(MODELS[3]), &Default::default()).unwrap());
    let end = ModelFile::open(&folder.path("saved")).unwrap().tensor("states").unwrap().extent.start;
    fuzz(150, mutations(), |changes| {
        let body = [&mutate(&sound[..end], &changes), &sound[end..sound.len() - 32]].concat();
        folder.write("saved", [&body, format!("{:032x}", xxh3_128(&body)).as_bytes()].concat());
        survives(|| {
            let (base, settings) = (Base::open(&folder.path("saved"))?, small_devices());
            let chunking = base.passage.chunking;
            Comparison::with_saved(base, &[&model], None, chunking, &settings, &())?.measure(&model)
        });
    });
}

struct Working(WorkDir);

impl Monitor for Working {
    fn work_dir(&self) -> Option<&WorkDir> {
        Some(&self.0)
    }
}

/// A damaged file changes no result. One whose checksum has been made to fit may, but causes no panic.
#[test]
fn work_file_bytes() {
    let (folder, model) = (Folder::with(MODELS[3]), Model::open(&model(MODELS[3]), &Default::default()).unwrap());
    let resume = || losses(&model, &Working(WorkDir::open(&folder.path("work"))?));
    let expected = resume().unwrap();
    let name = folder.script("find work -name '*.work'").stdout.lines().next().unwrap().to_owned();
    let sound = folder.read(&name);
    fuzz(60, (any::<bool>(), mutations()), |(resealed, changes)| {
        let mut bytes = mutate(&sound, &changes);
        if let Some((header, rest)) = bytes.split_at_mut_checked(32).filter(|_| resealed) {
            header[24..].copy_from_slice(&xxh3_64(rest).to_le_bytes());
        }
        std::fs::remove_dir_all(folder.path("work")).unwrap();
        std::fs::create_dir_all(folder.path(&name).parent().unwrap()).unwrap();
        folder.write(&name, bytes);
        if resealed { survives(resume) } else { assert_eq!(resume().unwrap(), expected) }
    });
}

/// Any command's flags, with any bytes in them, as far as settings. Nothing is opened.
#[test]
fn flag_bytes() {
    fuzz(
        500,
        (any::<Index>(), vec((any::<Index>(), select(WORDS)), 1..5), mutations()),
        |(command, words, changes)| {
            let command = command.get(COMMANDS);
            let flags: Vec<_> = command.flags().filter(|flag| flag.effect == Effect::Works).collect();
            let line = words.iter().map(|(flag, word)| format!("{}\0{word}", flag.get(&flags).name()));
            let line = mutate(Vec::from_iter(line).join("\0").as_bytes(), &changes);
            let arguments: Vec<_> = line.split(|&byte| byte == 0).map(|word| OsString::from_vec(word.into())).collect();
            let Ok(given) = Given::read(command, &arguments) else { return };
            let _ =
                (settings::model(&given), settings::run(&given), settings::chunking(&given), settings::text(&given));
            given.words(|_| true);
        },
    );
}

#[test]
fn flag_values() {
    // Downloads would leave this machine, and reports the scratch folder.
    let flags = COMMANDS[0].flags().filter(|flag| flag.effect == Effect::Works && flag.takes != Takes::Report);
    let flags: Vec<_> = flags.filter(|flag| !flag.name().starts_with("--hf-")).collect();
    fuzz(120, (select(MODELS), vec((any::<Index>(), select(WORDS)), 1..4)), |(name, words)| {
        let line = words.iter().map(|(flag, word)| match flag.get(&flags) {
            flag if flag.takes == Takes::Nothing => format!("{} ", flag.name()),
            flag => format!("{} {} ", flag.name(), shell_word(word.as_ref())),
        });
        let start = "-m model.gguf -f text.txt -c 16 --chunks 1 -t 1 --virtual-devices 2:256";
        Folder::with(name).survives(&format!("{start} {}", line.collect::<String>()));
    });
}

#[rustfmt::skip]
const WORDS: &[&str] = &[
    "0", "1", "2", "3", "7", "-1", "300", "2147483647", "18446744073709551615", "0.5", "1e-45", "1e38", "nan", "", "-",
    "--", "é\n", "1,1", "0,0", "9,0.5", "2:1", "none", "yarn", "f16", "q4_0", "iq4_nl", "CUDA1", ".*=CUDA1", "(=CPU",
    "exps=CPU", "a=int:1", "\"", "text.txt", "model.gguf",
];
