//! What `quantize` says: llama-quantize's lines, which users' scripts read, and the same in the JSON.

use anyhow::Result;
use serde_json::json;

use crate::cli::Session;
use crate::commands::quantize::{ChosenBy, Plan, Planned};
use crate::metrics::error::Error;
use crate::quant::WeightType;
use crate::report::{bytes, printable};

const PREFIX: &str = "llama_model_quantize_impl";

/// As ggml spells it: `q4_K`, but `iq4_k`.
fn spelled(kind: &WeightType) -> String {
    let lower = kind.name.to_lowercase();
    if lower.starts_with('q') { lower.replace("_k", "_K").replace("_K_r", "_k_r") } else { lower }
}

fn mebibytes(size: usize) -> f64 {
    size as f64 / f64::from(1 << 20)
}

/// Weights, and bytes before and after.
fn totals(plan: &Plan) -> [usize; 3] {
    let sum = |of: fn(&Planned) -> usize| plan.tensors.iter().map(of).sum();
    [sum(|tensor| tensor.source.elements()), sum(|tensor| tensor.source.size()), sum(Planned::size)]
}

/// What is known before any weight is read.
pub(super) fn plan(session: &Session, plan: &Plan) -> Result<()> {
    let (settings, [weights, before, after]) = (&plan.settings, totals(plan));
    session
        .json
        .set("model", json!({ "path": plan.model.path.to_string_lossy(), "weights": weights, "bytes": before }));
    session.json.set("recipe", settings.recipe.name);
    session.json.set("bytes", after);
    session.json.set("bits_per_weight", 8.0 * after as f64 / weights as f64);
    let rules = plan.explain_rules()?;
    for rule in &rules {
        let roles: Vec<_> = rule.roles.iter().map(|(role, count)| format!("{role} ({count})")).collect();
        let (text, size) = (&rule.rule, bytes(rule.bytes));
        match &rule.why_none {
            Some(why) => tracing::warn!("the rule '{text}' took no tensor: {why}"),
            None => tracing::info!("the rule '{text}' took {} tensor(s), {size}: {}", rule.tensors, roles.join(", ")),
        }
    }
    session.json.set("rules", rules);
    for (option, is_given) in [
        ("--token-embedding-type", settings.embedding_type.is_some()),
        ("--per-layer-token-embedding-type", settings.per_layer_embedding_type.is_some()),
        ("--output-tensor-type", settings.output_type.is_some()),
        ("--ffn-gate-inp-type", settings.router_type.is_some()),
        ("--leave-output-tensor", settings.leave_output),
    ] {
        if is_given && !plan.tensors.iter().any(|tensor| tensor.chosen_by == ChosenBy::Option(option)) {
            tracing::warn!("{option} took no tensor");
        }
    }
    for (tensor, wanted) in plan.tensors.iter().filter_map(|tensor| Some((tensor, tensor.instead_of?))) {
        tracing::warn!(
            "{:36} - ncols {:6} not divisible by {:3} (required for type {:>7}) -> falling back to {:>7}",
            printable(&tensor.name),
            tensor.source.columns(),
            wanted.block,
            spelled(wanted),
            spelled(tensor.kind)
        );
    }
    let searched = plan.tensors.iter().filter(|own| own.is_converted() && own.kind.is_quantized() && !own.is_outer());
    let mut unweighted =
        searched.filter(|tensor| settings.importance.is_some() && !settings.calibrated && !plan.is_weighted(tensor));
    if let Some(first) = unweighted.next() {
        tracing::warn!("the imatrix has no entry for {} and {} other tensor(s)", first.name, unweighted.count());
    }
    session.json.set("tensors", json!([]));
    Ok(())
}

/// A dry run has no error to tell.
pub(super) fn tensor(session: &Session, plan: &Plan, index: usize, error: Option<Error>) -> Result<()> {
    let tensor = &plan.tensors[index];
    let (source, kind, count) = (&tensor.source, spelled(tensor.kind), plan.tensors.len());
    let (before, after) = (mebibytes(source.size()), mebibytes(tensor.size()));
    let sqnr = error.filter(|_| tensor.is_converted()).map(|error| error.sqnr_db());
    let outcome = match sqnr {
        Some(sqnr) => {
            format!("converting to {kind} .. size = {before:8.2} MiB -> {after:8.2} MiB, SQNR = {sqnr:5.2} dB")
        }
        None if tensor.is_converted() => format!("size = {before:8.2} MiB -> {after:8.2} MiB ({kind})"),
        None => format!("size = {before:8.3} MiB"),
    };
    let chosen_by = match tensor.chosen_by {
        ChosenBy::Exemption => None,
        ChosenBy::Option(option) => Some(option),
        ChosenBy::Rule(rule) => Some(&*plan.settings.rules[rule].text),
        ChosenBy::Recipe => Some("recipe"),
    };
    let entry = json!({
        "name": tensor.name, "shape": source.dims, "source_type": source.kind.name, "type": tensor.kind.name,
        "instead_of": tensor.instead_of.map(|kind| kind.name), "chosen_by": chosen_by, "bytes": tensor.size(),
        "weighted": tensor.is_converted() && plan.is_weighted(tensor), "sqnr_db": sqnr,
    });
    session
        .json
        .update("tensors", |all| all.as_array_mut().into_iter().zip([entry]).for_each(|(all, entry)| all.push(entry)));
    let (shape, name) =
        ([0, 1, 2, 3].map(|axis| format!("{:6}", source.dim(axis))).join(", "), printable(&tensor.name));
    let from = spelled(source.kind);
    session.console.line(&format!("[{:4}/{count:4}] {name:36} - [{shape}], type = {from:>6}, {outcome}", index + 1))
}

pub(super) fn sizes(session: &Session, plan: &Plan) -> Result<()> {
    let [weights, before, after] = totals(plan);
    for (name, size) in [("model", before), ("quant", after)] {
        let bits = 8.0 * size as f64 / weights.max(1) as f64;
        session.console.line(&format!("{PREFIX}: {name} size  = {:8.2} MiB ({bits:.2} BPW)", mebibytes(size)))?;
    }
    match (plan.tensors.iter().filter(|tensor| tensor.instead_of.is_some()).count(), plan.tensors.len()) {
        (0, _) => Ok(()),
        (some, all) => session
            .console
            .line(&format!("{PREFIX}: WARNING: {some} of {all} tensor(s) required fallback quantization")),
    }
}
