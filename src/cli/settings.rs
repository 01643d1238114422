//! Turns the raw values of the table's flags into validated settings.

use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

use anyhow::{Context, Result, bail, ensure};

use super::{Given, Session, Usage};
use crate::arch::{Options, RopeOverrides};
use crate::backend::Precision;
use crate::commands::{Checks, ModelSettings, Monitor, RunSettings, TextSettings, TextSource};
use crate::engine::{Hardware, Share};
use crate::gguf::Value;
use crate::hub;
use crate::metrics::perplexity::Chunking;
use crate::placement::{self, Rule, parse_tensor_split};
use crate::program::CacheType;

const MAX_THREADS: usize = 1024;

const CACHE_TYPES: &[(&str, Option<CacheType>)] = &[
    ("f32", None),
    ("f16", Some(CacheType::F16)),
    ("bf16", Some(CacheType::Bf16)),
    ("q8_0", Some(CacheType::Q8_0)),
    ("q6_0", Some(CacheType::Symmetric(6))),
    ("q5_1", Some(CacheType::Offset(5))),
    ("q5_0", Some(CacheType::Symmetric(5))),
    ("q4_1", Some(CacheType::Offset(4))),
    ("q4_0", Some(CacheType::Symmetric(4))),
    ("iq4_nl", Some(CacheType::Iq4Nl)),
];

/// The file that the flags of [`SOURCE`](super::table::SOURCE) name, downloaded if need be.
pub fn model_path(given: &Given, session: &Session) -> Result<PathBuf> {
    let both = given.is_typed("--model") && given.is_typed("--hf-repo");
    ensure!(!both, Usage("-m and -hf both name a model; -hff picks a file in a repository".into()));
    if let Some(repository) = given.get("--hf-repo")?.filter(|_| !given.is_typed("--model")) {
        let (file, token, offline) = (given.get("--hf-file")?, given.get("--hf-token")?, given.has("--offline"));
        let path =
            hub::fetch(&hub::Request { repository, file, token, offline }, &|done, file| session.step(done, file));
        session.console.end_progress();
        return path;
    }
    ensure!(!given.is_typed("--hf-file"), Usage("-hff needs -hf to name the repository".into()));
    given.path("--model").context(Usage("no model: name a GGUF file with -m; --help lists the flags".into()))
}

/// The flags of [`MODEL`](super::table::MODEL).
pub fn model(given: &Given) -> Result<ModelSettings> {
    let mut overrides = vec![];
    for list in given.all("--override-kv") {
        overrides.extend(given.parse_value("--override-kv", list, key_overrides)?);
    }
    let options = Options {
        rope: rope(given)?,
        cache_k: given.choice("--cache-type-k", CACHE_TYPES)?.flatten(),
        cache_v: given.choice("--cache-type-v", CACHE_TYPES)?.flatten(),
        no_cache_rotation: given.has("--no-cache-rotation"),
        expert_reduction: given.parse("--smart-expert-reduction", expert_reduction)?.flatten(),
        ..Options::default()
    };
    Ok(ModelSettings { overrides, options })
}

fn finite(text: &str) -> Result<f64> {
    text.trim().parse().ok().filter(|&number: &f64| (number as f32).is_finite()).context("expected a finite number")
}

/// As in llama.cpp, a value that makes no sense for a setting, such as a base of 0, asks for the model's own.
fn rope(given: &Given) -> Result<RopeOverrides> {
    let positive = |name| anyhow::Ok(given.parse(name, finite)?.filter(|&number| number > 0.0));
    let mut freq_scale = None;
    for (name, value) in given.in_order(&["--rope-scale", "--rope-freq-scale"]) {
        let number = Some(given.parse_value(name, value, finite)?).filter(|&number| number > 0.0);
        freq_scale = if name == "--rope-scale" { number.map(f64::recip) } else { number };
    }
    Ok(RopeOverrides {
        scaling: given.variant("--rope-scaling")?,
        freq_base: positive("--rope-freq-base")?,
        freq_scale,
        yarn_orig_ctx: given.count("--yarn-orig-ctx")?.filter(|&context| context > 0),
        yarn_ext_factor: given.parse("--yarn-ext-factor", finite)?.filter(|&factor| factor >= 0.0),
        yarn_attn_factor: positive("--yarn-attn-factor")?,
        yarn_beta_fast: positive("--yarn-beta-fast")?,
        yarn_beta_slow: positive("--yarn-beta-slow")?,
    })
}

fn expert_reduction(text: &str) -> Result<Option<(usize, f32)>> {
    let (kept, threshold) = text.split_once(',').context("expected N,T such as 6,1")?;
    let (kept, threshold) = (kept.trim().parse::<i32>()?, finite(threshold)? as f32);
    ensure!(kept != 0 && threshold >= 0.0, "at least one expert must be kept, and T cannot be negative");
    Ok(usize::try_from(kept).ok().map(|kept| (kept, threshold)))
}

/// A list between commas. An item that holds a comma stands in double quotes, in which `""` is one.
fn key_overrides(list: &str) -> Result<Vec<(String, Value)>> {
    let mut quoted = false;
    let items = list.split(|character| {
        quoted ^= character == '"';
        character == ',' && !quoted
    });
    let unquote = |item: &str| Some(item.strip_prefix('"')?.strip_suffix('"')?.replace("\"\"", "\""));
    items.map(str::trim_start).map(|item| key_override(unquote(item).as_deref().unwrap_or(item))).collect()
}

pub fn key_override(item: &str) -> Result<(String, Value)> {
    let parts = item.split_once('=').and_then(|(key, rest)| Some((key, rest.split_once(':')?)));
    let (key, (kind, text)) = parts.context("expected KEY=TYPE:VALUE, such as tokenizer.ggml.pre=str:llama3")?;
    let value = match kind {
        "int" => Value::I64(text.parse()?),
        "float" => Value::F32(finite(text)? as f32),
        "bool" => Value::Bool(text.parse()?),
        "str" => Value::string(text),
        _ => bail!("the type must be int, float, bool or str"),
    };
    Ok((key.to_owned(), value))
}

/// The text that the flags of [`TEXT`](super::table::TEXT) name, if any. As in llama.cpp, the last one counts.
pub fn optional_text(given: &Given) -> Option<TextSettings> {
    let source = match given.in_order(&["--file", "--binary-file", "--prompt"]).pop()? {
        ("--file", path) => TextSource::File(path.into()),
        ("--binary-file", path) => TextSource::Binary(path.into()),
        (_, text) => TextSource::Bytes(text.as_bytes().into()),
    };
    let (escape, parse_special) = (given.prefers("--escape", "--no-escape"), given.has("--parse-special"));
    Some(TextSettings { source, escape, parse_special })
}

pub fn text(given: &Given) -> Result<TextSettings> {
    optional_text(given).context(Usage("nothing to score: name a text file with -f".into()))
}

pub fn chunking(given: &Given) -> Result<Chunking> {
    let first: usize = given.count("--first-chunk")?.unwrap_or(1);
    let chunking = Chunking {
        context: given.get("--ctx-size")?.unwrap_or(Chunking::default().context),
        stride: given.count("--ppl-stride")?.filter(|&stride| stride > 0),
        skipped: first.checked_sub(1).context(Usage("--first-chunk counts from 1".into()))?,
        limit: given.count("--chunks")?,
    };
    chunking.check().map_err(|error| Usage(error.to_string()))?;
    Ok(chunking)
}

/// The same for a file that has recorded chunks, whose context and first chunk are the defaults.
pub fn chunking_within(given: &Given, recorded: Chunking) -> Result<Chunking> {
    let (asked, is_given) = (chunking(given)?, |name| !given.all(name).is_empty());
    let context = if is_given("--ctx-size") { asked.context } else { recorded.context };
    Ok(Chunking { context, skipped: if is_given("--first-chunk") { asked.skipped } else { recorded.skipped }, ..asked })
}

fn share(given: &Given) -> Result<Share> {
    Ok(super::work::rank(given)?.map(|rank| rank.node).unwrap_or_default())
}

/// `-tb` or `-t`. As in llama.cpp, 0 or less is all cores.
pub fn threads(given: &Given) -> Result<usize> {
    threads_or(given, None)
}

/// A `stated` number above 0 wins over the flags.
pub fn threads_or(given: &Given, stated: Option<usize>) -> Result<usize> {
    let positive = |name| anyhow::Ok(given.count(name)?.filter(|&count| count > 0));
    let flagged = positive("--threads-batch")?.or(positive("--threads")?);
    let threads = stated.filter(|&count| count > 0).or(flagged).unwrap_or(share(given)?.threads());
    ensure!(threads <= MAX_THREADS, Usage(format!("{threads} threads; the limit is {MAX_THREADS}")));
    Ok(threads)
}

/// The flags of [`DEVICES`](super::table::DEVICES).
pub fn run(given: &Given) -> Result<RunSettings> {
    let placement = placement(given)?;
    let hardware = Hardware {
        precision: given.variant("--precision")?.unwrap_or_default(),
        threads: threads(given)?,
        virtual_devices: given.get("--virtual-devices")?,
        cpu_only: placement.cpu_only(),
        share: share(given)?,
    };
    let checks = Checks {
        keep_going: given.has("--keep-going"),
        verify: given.has("--verify"),
        trace: given.path("--trace").is_some(),
    };
    Ok(RunSettings { hardware, placement, checks })
}

/// The same for measuring KL divergence, where the default arithmetic is the fine one.
pub fn fine_run(given: &Given) -> Result<RunSettings> {
    let mut run = run(given)?;
    run.hardware.precision = given.variant("--precision")?.unwrap_or(Precision::Fine);
    Ok(run)
}

fn placement(given: &Given) -> Result<placement::Settings> {
    let mut rules = vec![];
    for (name, value) in given.in_order(&["--override-tensor", "--cpu-moe", "--n-cpu-moe", "--n-cpu-ffn"]) {
        rules.extend(given.parse_value(name, value, |text| {
            Ok(match name {
                "--override-tensor" => Rule::parse_list(text)?,
                "--cpu-moe" => vec![Rule::cpu_moe(None)],
                _ if text == "0" => vec![],
                "--n-cpu-moe" => vec![Rule::cpu_moe(Some(text.parse()?))],
                _ => vec![Rule::cpu_ffn(text.parse()?)],
            })
        })?);
    }
    let layers = |text: &str| match text {
        "auto" | "-1" => Ok(None),
        "all" | "-2" => Ok(Some(usize::MAX)),
        _ => text.parse().map(Some).context("expected a number of layers, auto or all"),
    };
    let names = |text: &str| {
        let names = text.split(',').map(|name| name.trim().to_owned());
        Ok(if text == "none" { vec![] } else { names.collect() })
    };
    Ok(placement::Settings {
        gpu_layers: given.parse("--gpu-layers", layers)?.flatten(),
        tensor_split: given.parse("--tensor-split", parse_tensor_split)?.unwrap_or_default(),
        split_mode: given.variant("--split-mode")?,
        main_gpu: given.get("--main-gpu")?.unwrap_or(0),
        devices: given.parse("--device", names)?,
        rules,
        no_op_offload: given.prefers("--no-op-offload", "--op-offload"),
        ..Default::default()
    })
}
