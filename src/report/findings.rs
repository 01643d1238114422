//! What the checks and the gates said of each model, gathered from a JSON document for the pages.

use std::collections::HashSet;

use serde_json::Value;

use super::comparison::{entries, file_name, items, text};
use super::printable;
use super::text::printable_lines;

const ZEROS: &str = "some weights are zero, as they may be in a sound model";

pub(super) struct Remark {
    /// The model failed. Otherwise its publisher should only know.
    pub is_grave: bool,
    pub headline: String,
    /// Lines.
    pub details: String,
}

/// The grave ones first.
pub(super) fn remarks(document: &Value) -> Vec<Remark> {
    let entries = entries(document);
    let base = &document["base"];
    // A run that ended in its base has left no fields of a model.
    let has_base_failed = document["command"] == "compare" && document["fault"].is_object() && base["ppl"].is_null();
    let base = (file_name(&base["path"]), if has_base_failed { document } else { base });
    // A diff's run mixes both files; the details of its fault name the one.
    let either = if document["command"] == "diff" { format!("{} or ", base.0) } else { String::new() };
    let others = entries.iter().map(|entry| (format!("{either}{}", entry.name), entry.fields));
    let models = [(base.0.to_owned(), base.1)].into_iter().chain(others);
    let mut remarks: Vec<_> = models.flat_map(|(name, fields)| of_model(&name, fields)).collect();
    // Quants inherit their base's zero rows, which one remark can tell of.
    let mut told = HashSet::new();
    remarks.retain(|remark| !remark.headline.ends_with(ZEROS) || told.insert(remark.details.clone()));
    remarks.sort_by_key(|remark| !remark.is_grave);
    remarks
}

fn of_model(name: &str, fields: &Value) -> Vec<Remark> {
    let remark = |is_grave, what: &str, details: String| {
        let headline = printable(&format!("{name}: {what}"));
        Remark { is_grave, headline, details: printable_lines(&details) }
    };
    let failure = match (text(&fields["status"]), text(&fields["fault"]["cause"])) {
        ("fault", "weights") => Some("the file is damaged"),
        ("fault", "overflow") => Some("the chosen precision overflowed"),
        ("fault", "device") => Some("a device gave wrong results"),
        ("fault", _) => Some("a value is not finite"),
        ("threshold", _) => Some("a gate was not passed"),
        _ => None,
    };
    let overflow = |own: &Value| {
        let layer = own["layer"].as_u64().map_or(String::new(), |layer| format!(", layer {layer}"));
        let place = match own["chunk"].as_u64() {
            Some(chunk) => format!("first in chunk {chunk}, token {}", own["token"]),
            None => "in its weights".into(),
        };
        format!("{}{layer}: {:.3e}, {place}\n", text(&own["op"]), own["max"].as_f64().unwrap_or(f64::INFINITY))
    };
    let zeros = |own: &Value| {
        let what = text(&own["problem"]);
        (matches!(what, "dead_experts" | "zero_rows") && fields["status"] != "fault")
            .then(|| format!("{}, {}: {}\n", text(&own["tensor"]), what.replace('_', " "), own["count"]))
    };
    let clamped = fields["clamped_targets"].as_u64().filter(|&count| count > 0);
    let clamped = clamped.map(|count| format!("{count} tokens are less likely than the base file can record"));
    let warnings = [
        (
            "values pass 65504, so an engine that holds them in F16 will give NaN",
            items(&fields["f16_overflows"]).iter().map(overflow).collect(),
        ),
        (ZEROS, items(&fields["findings"]).iter().filter_map(zeros).collect()),
        ("the base's perplexity is too low", clamped.unwrap_or_default()),
    ];
    let warnings = warnings.into_iter().filter(|(_, details): &(_, String)| !details.is_empty());
    let failure = failure.map(|what| remark(true, what, text(&fields["message"]).into()));
    failure.into_iter().chain(warnings.map(|(what, details)| remark(false, what, details))).collect()
}
