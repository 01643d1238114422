//! `gperplexity quantize`: llama-quantize's command line, with ik_llama.cpp's rules, and llama-quantize's log lines.

use std::ffi::OsStr;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Instant;

use anyhow::{Context, Result, ensure};

use super::flag::{Group, input, refused, switch, value};
use super::{Given, Session, Subcommand, Usage, settings, table};
use crate::commands::quantize::{Importance, Plan, Recipe, Rule, Settings, writable_type};
use crate::gguf::ModelFile;
use crate::imatrix::Imatrix;

mod log;
mod measured;

pub static COMMAND: Subcommand = Subcommand {
    name: "quantize",
    about: "Makes a quant, with the options and recipes of llama-quantize",
    groups: &[&FILES, &TYPES, &IMPORTANCE, &measured::FLAGS, &table::DEVICES],
    run,
};

const FILES: Group = Group {
    heading: "Files",
    flags: &[
        input("INPUT", "The model, or any of its shards"),
        value("OUTPUT", "", "The new file; it may be left out [default: ggml-model-RECIPE.gguf beside the input]"),
        value("RECIPE", "", RECIPE_HELP),
        value("THREADS", "", "As -t"),
        switch("--dry-run", "Print each tensor's type and the total size, and write nothing").prominent(),
        switch("--allow-requantize", "Convert tensors that are quantized already"),
        switch("--keep-split", "Write the same shards as the input"),
        value("--override-kv", "KEY=TYPE:VALUE", "Set a key; TYPE is int, float, bool or str"),
        value("--prune-layers", "N,...", "Leave these layers out, and renumber the rest"),
        value("--max-buffer-size", "MiB", "The most memory for rows on their way to the file"),
        refused("--repack --repack-pattern", "row-interleaved types are read but not written"),
        refused("--extra-output-tensor", "no second output tensor is written"),
        refused("--partial-requant", "all shards are written, or none"),
        refused("--symmetric-q40 --slow-iq2ks", "each type has one encoder"),
    ],
};

const RECIPE_HELP: &str = "Q2_K, Q2_K_S, Q3_K_S, Q3_K_M, Q3_K_L, Q4_K_S, Q4_K_M, Q5_K_S, Q5_K_M, Q6_K, Q4_0, Q4_1, \
    Q5_0, Q5_1, Q8_0, IQ4_NL, IQ4_XS, F16, BF16, F32 or COPY; for ik_llama.cpp also Q6_0, IQ3_K, IQ4_K, IQ5_K, \
    IQ4_KSS, IQ2_KT, IQ3_KT or IQ4_KT";

const TYPES: Group = Group {
    heading: "Types",
    flags: &[
        value("--tensor-type", "PATTERN=TYPE", "A rule; the first that matches a tensor gives its type").prominent(),
        input("--tensor-type-file", "Rules, with white space between"),
        value("--custom-q", "PATTERN=TYPE,...", "Rules, with commas between"),
        switch("--pure", "Use the recipe's base type wherever no rule matches"),
        value("--token-embedding-type", "TYPE", "The type of token_embd.weight, whatever the rules"),
        value("--output-tensor-type", "TYPE", "The type of output.weight, whatever the rules"),
        switch("--leave-output-tensor", "Copy output.weight as it is"),
        value("--per-layer-token-embedding-type", "TYPE", "The type of the per-layer embeddings, whatever the rules"),
        value("--ffn-gate-inp-type", "TYPE", "The type of the routers, which are otherwise copied"),
        value("--attn-qkv-type", "TYPE", "The type of attn_qkv, where no rule matches"),
        value("--attn-q-type", "TYPE", "Likewise for attn_q*"),
        value("--attn-k-type", "TYPE", "Likewise for attn_k*"),
        value("--attn-v-type", "TYPE", "Likewise for attn_v"),
        value("--attn-output-type", "TYPE", "Likewise for attn_output"),
        value("--ffn-gate-type", "TYPE", "Likewise for ffn_gate*"),
        value("--ffn-up-type", "TYPE", "Likewise for ffn_up*"),
        value("--ffn-down-type", "TYPE", "Likewise for ffn_down*"),
    ],
};

/// Each is a rule after the user's own.
const ROLES: [(&str, &str); 8] = [
    ("--attn-qkv-type", r"attn_qkv\.weight"),
    ("--attn-q-type", "attn_q"),
    ("--attn-k-type", "attn_k"),
    ("--attn-v-type", r"attn_v\.weight"),
    ("--attn-output-type", r"attn_output\.weight"),
    ("--ffn-gate-type", "ffn_gate"),
    ("--ffn-up-type", "ffn_up"),
    ("--ffn-down-type", "ffn_down"),
];

const IMPORTANCE: Group = Group {
    heading: "Importance",
    flags: &[
        input("--imatrix", "Weigh errors by this importance matrix, in either form").prominent(),
        value("--include-weights", "TEXT", "Use only the imatrix entries whose name holds this"),
        value("--exclude-weights", "TEXT", "Leave out the imatrix entries whose name holds this"),
        switch("--ignore-imatrix-rules", "Allow IQ2_KT and Q2_K_S without an imatrix"),
        switch("--hide-imatrix", "Keep the names of the imatrix and its text out of the file"),
    ],
};

struct Arguments {
    input: PathBuf,
    output: Option<PathBuf>,
    recipe: Recipe,
    threads: usize,
}

/// Of two arguments after the input, the first is the recipe if it reads as one, or as a bare word before a number.
/// Otherwise a misspelt recipe would name the output, and the number of threads would choose the recipe.
fn arguments(given: &Given) -> Result<Arguments> {
    let input = given.path("INPUT").context(Usage("no model: write INPUT [OUTPUT] RECIPE".into()))?;
    let mut rest = ["OUTPUT", "RECIPE", "THREADS"].map(|name| given.all(name)).concat();
    let is_recipe = |word: &OsStr, next: &OsStr| {
        let (word, next) = (word.to_string_lossy(), next.to_string_lossy());
        Recipe::parse(&word).is_ok() || !word.contains(['.', '/']) && next.parse::<u32>().is_ok()
    };
    let output = (rest.len() == 3 || rest.len() == 2 && !is_recipe(rest[0], rest[1])).then(|| rest.remove(0).into());
    let recipe = rest.first().context(Usage("no recipe: write INPUT [OUTPUT] RECIPE".into()))?;
    let recipe = given.parse_value("RECIPE", recipe, Recipe::parse)?;
    let count = rest.get(1).map(|count| given.parse_value("THREADS", count, |text| Ok(text.parse()?)));
    Ok(Arguments { input, output, recipe, threads: settings::threads_or(given, count.transpose()?)? })
}

fn rules(given: &Given) -> Result<Vec<Rule>> {
    let mut rules = vec![];
    for (flag, value) in given.in_order(&["--tensor-type", "--tensor-type-file", "--custom-q"]) {
        if flag == "--tensor-type-file" {
            let read = || {
                let bytes = std::fs::read(value)?;
                let (text, _, is_bad) = encoding_rs::UTF_8.decode(&bytes);
                ensure!(!is_bad, "it is not text");
                let lines = text.lines().filter(|line| !line.trim_start().starts_with('#'));
                let own = lines.flat_map(str::split_whitespace).map(Rule::parse).collect::<Result<Vec<_>>>()?;
                ensure!(!own.is_empty(), "it holds no rule");
                Ok(own)
            };
            rules.extend(read().with_context(|| format!("cannot read the rules in {}", value.display()))?);
        } else {
            let separators: &[char] = if flag == "--custom-q" { &[',', '\n'] } else { &[] };
            rules.extend(given.parse_value(flag, value, |text| {
                let pieces = text.split(separators).map(str::trim).filter(|piece| !piece.is_empty());
                let own = pieces.map(Rule::parse).collect::<Result<Vec<_>>>()?;
                ensure!(!own.is_empty(), "no rule is given; write PATTERN=TYPE");
                Ok(own)
            })?);
        }
    }
    for (flag, pattern) in ROLES {
        rules.extend(given.parse(flag, |text| Rule::new(format!("{flag} {text}"), pattern, writable_type(text)?))?);
    }
    Ok(rules)
}

fn importance(given: &Given) -> Result<Option<Importance>> {
    let [included, excluded] = ["--include-weights", "--exclude-weights"].map(|flag| given.all(flag));
    let (path, both) = (given.path("--imatrix"), "--include-weights and --exclude-weights");
    ensure!(included.is_empty() || excluded.is_empty(), Usage(format!("{both} cannot be combined")));
    ensure!(path.is_some() || included.len() + excluded.len() == 0, Usage(format!("{both} need --imatrix")));
    let Some(path) = path else { return Ok(None) };
    let mut imatrix = Imatrix::open(&path)?;
    let holds = |name: &str, part: &OsStr| name.contains(&*part.to_string_lossy());
    for part in included.iter().chain(&excluded).filter(|part| !imatrix.entries.keys().any(|name| holds(name, part))) {
        tracing::warn!("no imatrix entry has {part:?} in its name");
    }
    let any = |name: &str, parts: &[&OsStr]| parts.iter().any(|part| holds(name, part));
    imatrix.entries.retain(|name, _| (included.is_empty() || any(name, &included)) && !any(name, &excluded));
    let name = path.file_name().filter(|_| !given.has("--hide-imatrix")).map(|name| name.to_string_lossy().into());
    Ok(Some(Importance { imatrix: Arc::new(imatrix), name }))
}

fn read_settings(given: &Given, recipe: Recipe) -> Result<Settings> {
    let (mut pruned_layers, mut overrides) = (std::collections::BTreeSet::new(), vec![]);
    for list in given.all("--prune-layers") {
        let layer = |text: &str| text.trim().parse::<usize>().context("expected layers such as 3,7");
        pruned_layers.extend(
            given.parse_value("--prune-layers", list, |list| list.split(',').map(layer).collect::<Result<Vec<_>>>())?,
        );
    }
    for item in given.all("--override-kv") {
        overrides.push(given.parse_value("--override-kv", item, settings::key_override)?);
    }
    Ok(Settings {
        recipe,
        rules: rules(given)?,
        embedding_type: given.parse("--token-embedding-type", writable_type)?,
        per_layer_embedding_type: given.parse("--per-layer-token-embedding-type", writable_type)?,
        output_type: given.parse("--output-tensor-type", writable_type)?,
        router_type: given.parse("--ffn-gate-inp-type", writable_type)?,
        leave_output: given.has("--leave-output-tensor"),
        pure: given.has("--pure"),
        allow_requantize: given.has("--allow-requantize"),
        ignore_imatrix_rules: given.has("--ignore-imatrix-rules"),
        pruned_layers,
        overrides,
        keep_split: given.has("--keep-split"),
        buffer_bytes: given.get::<u32>("--max-buffer-size")?.map_or(usize::MAX, |size| (size as usize) << 20),
        importance: importance(given)?,
        calibrated: given.path("--calibration").is_some(),
    })
}

fn run(given: &Given, session: &Session) -> Result<()> {
    let Arguments { input, output, recipe, threads } = arguments(given)?;
    let settings = read_settings(given, recipe)?;
    let mut plan = Plan::new(&ModelFile::open(&input)?, &settings)?;
    let output = output.unwrap_or_else(|| input.with_file_name(format!("ggml-model-{}.gguf", recipe.name)));
    let pool = rayon::ThreadPoolBuilder::new().num_threads(threads).build().context("cannot start the threads")?;
    let measured = measured::Measured::read(given, session, &plan, threads)?;
    if let Some(measured) = &measured {
        plan = pool.install(|| measured.choose_types(plan, &output))?;
    }
    log::plan(session, &plan)?;
    if given.has("--dry-run") {
        if let Err(error) = plan.check() {
            tracing::warn!("without --dry-run this would fail: {error:#}");
        }
        (0..plan.tensors.len()).try_for_each(|index| log::tensor(session, &plan, index, None))?;
        return log::sizes(session, &plan);
    }
    plan.check()?;
    let outputs = plan.outputs(&output, &given.inputs())?;
    for file in &outputs {
        ensure!(!file.is_stdout(), Usage("the new model needs a file, not stdout".into()));
        for flag in ["--json", "--log-file"] {
            let collides = session.report(flag).is_some_and(|report| report.collides_with(file));
            ensure!(!collides, Usage(format!("{flag} and the new model both write {}", file.path().display())));
        }
    }
    session.json.set("output", outputs.iter().map(|file| file.path().to_string_lossy()).collect::<Vec<_>>());
    tracing::info!("quantizing {} to {} as {}", input.display(), output.display(), recipe.name);
    let store = measured.map_or(Ok(None), |measured| pool.install(|| measured.calibrate(&plan, &outputs[0])))?;
    let started = Instant::now();
    pool.install(|| {
        let encoded = |tensor: &_| Ok(measured::encoded(store.as_ref(), tensor));
        plan.write(&outputs, &encoded, session, |index, error| log::tensor(session, &plan, index, Some(error)))
    })?;
    session.console.end_progress();
    session.add_timing("quantize", started.elapsed());
    log::sizes(session, &plan)?;
    tracing::info!("quantize time = {:8.2} ms", 1e3 * started.elapsed().as_secs_f64());
    Ok(())
}
