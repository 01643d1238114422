//! `gperplexity imatrix`: llama-imatrix's job, and the merging of its files.

use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use serde_json::json;

use super::flag::{Group, Takes, ignored, input, refused, switch, value};
use super::{Given, Session, Subcommand, Usage, settings, table};
use crate::commands::{Model, Runner, TextSettings, TextSource, collect_imatrix};
use crate::imatrix::{Form, Imatrix};
use crate::report::{OutputFile, printable};

pub static COMMAND: Subcommand = Subcommand {
    name: "imatrix",
    about: "Collects an importance matrix from a text, or merges several",
    groups: &[&FLAGS, &table::SOURCE, &table::TEXT, &table::DEVICES, &table::MODEL, &table::WITHOUT_EFFECT],
    run,
};

const FLAGS: Group = Group {
    heading: "Imatrix",
    flags: &[
        value("-o --output --output-file", "FILE", "Where to write it [default: imatrix.gguf]").prominent(),
        value("--output-format", "FORM", "gguf, or dat for ik_llama.cpp [default: gguf]"),
        input("--in-file", "Add an imatrix of either form; repeatable, and a list between commas").prominent(),
        switch("--process-output", "Give the output matrix an entry too"),
        value("--chunk --from-chunk", "N", "Leave out the first N chunks"),
        ignored("--ppl --no-ppl", Takes::Nothing),
        ignored("-ofreq --output-frequency", Takes::Value),
        refused("--save-frequency", "collect each part with --chunk and --chunks, and merge them with --in-file"),
        refused("--show-statistics", "`gperplexity diff` tells which tensors matter"),
    ],
};

/// The most experts of one tensor that the log names.
const NAMED_EXPERTS: usize = 16;

fn run(given: &Given, session: &Session) -> Result<()> {
    let (form, text) = (given.variant::<Form>("--output-format")?.unwrap_or_default(), settings::optional_text(given));
    let paths = earlier_files(given);
    ensure!(
        text.is_some() || !paths.is_empty(),
        Usage("nothing to collect: name a model with -m and a text with -f, or files to merge with --in-file".into())
    );
    let open = |_| Model::open(&settings::model_path(given, session)?, &settings::model(given)?);
    let model = text.as_ref().map(open).transpose()?;
    let mut inputs = given.inputs();
    inputs.extend(paths.iter().cloned());
    inputs.extend(model.iter().flat_map(|model| model.file.tensors()).map(|tensor| tensor.shard.path().to_owned()));
    let output = OutputFile::new(&given.path("--output").unwrap_or("imatrix.gguf".into()), &inputs)?;
    ensure!(!output.is_stdout(), Usage("-o needs a file".into()));
    let mut reports = session.report("--json").into_iter().chain(session.report("--log-file"));
    ensure!(!reports.any(|file| file.collides_with(&output)), Usage("-o names a report's file".into()));

    let mut imatrix = Imatrix::default();
    for path in &paths {
        imatrix.merge(Imatrix::open(path)?).with_context(|| format!("cannot merge {}", path.display()))?;
    }
    if let Some((model, text)) = model.zip(text) {
        session.json.set("model", session.describe(&model));
        for (name, entry) in &imatrix.entries {
            let fits = model.file.tensor(name).is_some_and(|tensor| entry.sums.len().is_multiple_of(tensor.columns()));
            ensure!(fits, "--in-file is of another model: its entry {} fits no tensor of this one", printable(name));
        }
        imatrix.merge(collect(given, session, &model, &text)?)?;
    }
    report(session, &imatrix);
    output.write(|out| imatrix.write(form, out))?;
    let (path, entries, chunks) = (output.path().to_string_lossy(), imatrix.entries.len(), imatrix.chunks);
    session.json.set("output", json!({ "path": path, "form": form }));
    session.console.line(&format!("wrote {}: {entries} entries from {chunks} chunks", printable(&path)))
}

/// A name that has a comma is a list, unless such a file exists.
fn earlier_files(given: &Given) -> Vec<PathBuf> {
    let paths = |path: PathBuf| match path.to_str() {
        Some(list) if !path.exists() => list.split(',').map(PathBuf::from).collect(),
        _ => vec![path],
    };
    given.all("--in-file").into_iter().map(PathBuf::from).flat_map(paths).collect()
}

fn collect(given: &Given, session: &Session, model: &Model, text: &TextSettings) -> Result<Imatrix> {
    let (run, mut chunking) = (settings::run(given)?, settings::chunking(given)?);
    chunking.skipped += given.count("--chunk")?.unwrap_or(0);
    let tokenize = || text.tokenize(&model.tokenizer()?, chunking.tokens_needed());
    let (mut runner, tokens) = Runner::open_during(&run, session, tokenize)?;
    runner.skipped = chunking.skipped;
    session.json.set("text_hash", &tokens.text_hash);
    let samples = chunking.whole_samples(&tokens.ids, tokens.bos)?;
    tracing::info!("imatrix: computing over {} chunks, n_ctx={}", samples.len(), chunking.context);
    let mut imatrix = collect_imatrix(model, &runner, samples, given.has("--process-output"))?;
    imatrix.datasets.push(match &text.source {
        TextSource::File(path) | TextSource::Binary(path) => path.to_string_lossy().into_owned(),
        TextSource::Bytes(_) => "prompt".to_owned(),
    });
    Ok(imatrix)
}

fn report(session: &Session, imatrix: &Imatrix) {
    let (mut entries, mut unreached_in_all) = (Vec::new(), 0);
    for (name, entry) in &imatrix.entries {
        let (unreached, experts) = (entry.unreached(), entry.counts.len());
        if !unreached.is_empty() {
            let mut named: Vec<_> = unreached.iter().take(NAMED_EXPERTS).map(usize::to_string).collect();
            named.extend((unreached.len() > NAMED_EXPERTS).then(|| "...".to_owned()));
            let (name, count) = (printable(name), unreached.len());
            tracing::warn!("{name}: no token reached {count} of {experts} experts: {}", named.join(", "));
            unreached_in_all += count;
        }
        let fewest = entry.counts.iter().copied().fold(f32::MAX, f32::min) as u64;
        entries.push(json!({
            "name": name, "columns": entry.columns(), "experts": experts, "fewest_tokens": fewest, "unreached": unreached,
        }));
    }
    if unreached_in_all > 0 {
        tracing::warn!("experts that no token reached are quantized unweighted; a longer or more varied text helps");
    }
    session.json.set("chunks", imatrix.chunks);
    session.json.set("datasets", &imatrix.datasets);
    session.json.set("unreached", unreached_in_all);
    session.json.set("entries", entries);
}
