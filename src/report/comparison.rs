//! The tables of a comparison, made from its JSON document, so that they cannot disagree with it.

use std::path::Path;

use serde_json::Value;

use super::{Table, bytes};

/// The worst tokens of each model that a table shows, and the characters before each.
const WORST_TOKENS: usize = 3;
const CONTEXT_CHARACTERS: usize = 40;

const PERCENTILES: [(&str, &str); 13] = [
    ("min", "min"),
    ("0.1%", "p0_1"),
    ("1%", "p1"),
    ("5%", "p5"),
    ("10%", "p10"),
    ("25%", "p25"),
    ("median", "median"),
    ("75%", "p75"),
    ("90%", "p90"),
    ("95%", "p95"),
    ("99%", "p99"),
    ("99.9%", "p99_9"),
    ("max", "max"),
];

/// A model of a document, and what tables and plots call it.
pub(super) struct Entry<'a> {
    pub name: String,
    pub fields: &'a Value,
    /// Its size, among other things.
    pub file: &'a Value,
    pub rank: &'a Value,
}

pub(super) fn items(value: &Value) -> &[Value] {
    value.as_array().map_or(&[], Vec::as_slice)
}

pub(super) fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

pub(super) fn file_name(path: &Value) -> &str {
    Path::new(text(path)).file_name().and_then(|name| name.to_str()).unwrap_or_default()
}

/// The models of `compare` from best to worst, then those without a result; or the one model of another run.
pub(super) fn entries(document: &Value) -> Vec<Entry<'_>> {
    let (models, ranking) = (items(&document["models"]), items(&document["ranking"]));
    if let Some(file) = document.get("model").or(document.get("quant")) {
        return vec![Entry { name: file_name(&file["path"]).into(), fields: document, file, rank: &Value::Null }];
    }
    let entry = |(index, fields): (usize, &'_ Value)| {
        let (path, place) = (&fields["path"], ranking.iter().position(|rank| rank["model"] == index));
        let is_ambiguous = models.iter().any(|own| own["path"] != *path && file_name(&own["path"]) == file_name(path));
        (place, index, if is_ambiguous { text(path) } else { file_name(path) }.to_owned())
    };
    let mut order: Vec<_> = models.iter().enumerate().map(entry).collect();
    order.sort_by_key(|(place, ..)| place.unwrap_or(usize::MAX));
    let rank = |place: Option<usize>| place.map_or(&Value::Null, |place| &ranking[place]);
    order
        .into_iter()
        .map(|(place, at, name)| Entry { name, fields: &models[at], file: &models[at], rank: rank(place) })
        .collect()
}

/// A number, or nothing if the document has none.
fn fixed(value: &Value, decimals: usize) -> String {
    value.as_f64().map_or(String::new(), |value| format!("{value:.decimals$}"))
}

fn percent(value: &Value) -> String {
    value.as_f64().map_or(String::new(), |value| format!("{:.2}%", 100.0 * value))
}

fn size(file: &Value) -> String {
    file["bytes"].as_u64().map_or(String::new(), |count| bytes(count as usize))
}

/// With half the width of its interval, if it has one.
fn plus_minus(shown: String, interval: &Value, factor: f64, decimals: usize) -> String {
    match (interval["low"].as_f64(), interval["high"].as_f64()) {
        (Some(low), Some(high)) => format!("{shown} ± {:.decimals$}", factor * (high - low) / 2.0),
        _ => shown,
    }
}

/// The details, then the ranking.
pub fn tables(document: &Value) -> Vec<Table> {
    let entries = entries(document);
    let scored: Vec<_> = entries.iter().filter(|entry| entry.fields["kld"].is_object()).collect();
    let each = |title: &str, columns: Vec<&str>, cells: &dyn Fn(&Value) -> Vec<String>| {
        let rows = scored.iter().map(|entry| [vec![entry.name.clone()], cells(entry.fields)].concat());
        Table::new(title, &[vec!["model"], columns].concat(), 1, rows.collect())
    };
    let spread = |title, key: &str, show: &dyn Fn(&Value) -> String| {
        let columns = || [("mean", "mean")].into_iter().chain(PERCENTILES);
        let cells = |fields: &Value| columns().map(|(_, name)| show(&fields[key][name])).collect();
        each(title, columns().map(|(label, _)| label).collect(), &cells)
    };
    let bands = scored.first().map_or(&[][..], |entry| items(&entry.fields["kld_by_position"]));
    let bands: Vec<_> = bands.iter().map(|band| format!("{}-{}", band["first"], band["last"])).collect();
    let by_position =
        |fields: &Value| items(&fields["kld_by_position"]).iter().map(|own| fixed(&own["kld"], 6)).collect();
    vec![
        spread("KL divergence of a token, in nats", "kld", &|value| fixed(value, 6)),
        spread("Δp: how much likelier the token that follows becomes", "delta_p", &percent),
        each("Mean KLD by position in the chunk", bands.iter().map(String::as_str).collect(), &by_position),
        worst_tokens(&scored),
        ranking(document, &entries),
    ]
}

fn worst_tokens(entries: &[&Entry]) -> Table {
    let mut rows = vec![];
    for (entry, token) in entries.iter().flat_map(|entry| {
        items(&entry.fields["worst_tokens"])
            .iter()
            .filter(|token| token["kld"] != 0.0)
            .take(WORST_TOKENS)
            .map(move |token| (entry, token))
    }) {
        let context = text(&token["context"]);
        let start = context.char_indices().rev().nth(CONTEXT_CHARACTERS - 1).map_or(0, |(at, _)| at);
        let top = |side: &str| format!("[{}] {}", text(&token[side]["top"]), percent(&token[side]["top_probability"]));
        rows.push(vec![
            entry.name.clone(),
            format!("…{}[{}]", &context[start..], text(&token["text"])),
            top("base"),
            top("quant"),
            token["chunk"].to_string(),
            token["position"].to_string(),
            fixed(&token["kld"], 4),
        ]);
    }
    let header = ["model", "context and [token]", "the base expects", "the quant expects", "chunk", "position", "KLD"];
    Table::new("Worst tokens", &header, 4, rows)
}

fn ranking(document: &Value, entries: &[Entry]) -> Table {
    let header =
        ["model", "size", "bits", "PPL", "PPL change, %", "mean KLD", "99% KLD", "RMS Δp", "same top", "verdict"];
    let start = |name, file: &Value, fields: &Value| {
        vec![name, size(file), fixed(&file["bits_per_weight"], 2), fixed(&fields["ppl"], 4)]
    };
    let row = |Entry { name, fields, file, rank }: &Entry| {
        let change =
            fields["ppl_ratio"].as_f64().map_or(String::new(), |ratio| format!("{:+.2}", 100.0 * (ratio - 1.0)));
        let fault = fields["fault"]
            .is_object()
            .then(|| format!("fault: {}", fields["fault"]["cause"].as_str().unwrap_or("unknown")));
        let verdicts = [
            fault.as_deref(),
            fields["status"].is_null().then_some("not run"),
            (fields["status"] == "threshold").then_some("over the limit"),
            (!items(&fields["f16_overflows"]).is_empty()).then_some("overflows F16"),
            (rank["distinct_from_next"] == false).then_some("tied with the next"),
        ];
        let rest = vec![
            plus_minus(change, &fields["ppl_ratio_interval"], 100.0, 2),
            plus_minus(fixed(&fields["kld"]["mean"], 6), &fields["kld"]["interval"], 1.0, 6),
            fixed(&fields["kld"]["p99"], 4),
            percent(&fields["rms_delta_p"]),
            percent(&fields["same_top"]),
            Vec::from_iter(verdicts.into_iter().flatten()).join(", "),
        ];
        [start(name.clone(), file, fields), rest].concat()
    };
    let base = &document["base"];
    let mut first = start(format!("{} (base)", file_name(base.get("file").unwrap_or(&base["path"]))), base, base);
    first.resize(header.len(), String::new());
    let rows = [first].into_iter().chain(entries.iter().map(row)).collect();
    let ranking = items(&document["ranking"]);
    let order = match ranking.iter().any(|rank| rank["distinct_from_next"] == false) {
        _ if document["settings"]["chunks"] == 1 => "One chunk gives no intervals.",
        true => "± is a 95% interval over chunks. Tied neighbours cannot be told apart on this text.",
        false if ranking.len() > 1 => "± is a 95% interval over chunks. All neighbours can be told apart.",
        false => "± is a 95% interval over chunks.",
    };
    let (settings, saved_with) = (&document["settings"], base["arithmetic"].as_str());
    let is_mixed = |saved_with: &&str| settings["arithmetic"] != *saved_with;
    let notes = [
        Some(format!("{} {order}", method(document))),
        settings["arithmetic"].is_string().then(|| arithmetic(settings)),
        saved_with.filter(is_mixed).map(|name| format!("The base was computed with {name}, whose noise counts too.")),
        (base["same_settings"] == false).then(|| "The base was saved with other model settings.".into()),
    ];
    Table::new("Against the base, best first", &header, 1, rows).main().with_notes(notes.into_iter().flatten())
}

/// The table of a run without a base.
pub fn alone(document: &Value) -> Table {
    let (file, settings) = (&document["model"], &document["settings"]);
    let ppl = format!("{} ± {}", fixed(&document["ppl"], 4), fixed(&document["error"], 5));
    let row = vec![file_name(&file["path"]).into(), size(file), fixed(&file["bits_per_weight"], 2), ppl];
    let note = format!("{} ± is one standard error. Arithmetic: {}.", method(document), text(&settings["arithmetic"]));
    Table::new("Perplexity", &["model", "size", "bits", "PPL"], 1, vec![row]).main().with_notes([note])
}

/// What was scored.
fn method(document: &Value) -> String {
    let (settings, hash) = (&document["settings"], document["text_hash"].as_str());
    let text = hash.map_or(String::new(), |hash| format!(" of the text {hash:.16}"));
    let plural = if settings["chunks"] == 1 { "" } else { "s" };
    let stride = settings["stride"].as_u64().map_or(String::new(), |stride| format!(", with a stride of {stride}"));
    format!("{} chunk{plural} of {} tokens{text}{stride}.", settings["chunks"], settings["ctx"])
}

/// The arithmetic, and what it adds to a KLD.
pub fn arithmetic(settings: &Value) -> String {
    let floor = match settings["noise_floor"].as_f64() {
        Some(0.0) => "It is the reference.".into(),
        Some(floor) => format!("Its noise floor, measured on SmolLM2-135M, is a mean KLD of {floor:.1e}."),
        None => "Its noise floor has not been measured on a GPU.".into(),
    };
    format!("Arithmetic: {} (--precision {}). {floor}", text(&settings["arithmetic"]), text(&settings["precision"]))
}
