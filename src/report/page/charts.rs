//! The page's plots of perplexity and KL divergence. Each model has one colour in all of them.

use maud::{Markup, html};
use serde_json::Value;

use super::plot::{Axis, Series, plot};
use crate::report::comparison::{Entry, items};
use crate::report::printable;

/// As many as the style sheet has.
const COLOURS: usize = 10;
const MIB: f64 = 1024.0 * 1024.0;

/// What is missing is left out of a plot.
fn value(value: &Value) -> f64 {
    value.as_f64().unwrap_or(f64::NAN)
}

fn series(name: &str, colour: String, points: Vec<[f64; 2]>) -> Series {
    Series { name: printable(name), colour, points, label: None, interval: None }
}

pub fn all(document: &Value, entries: &[Entry]) -> Markup {
    let entries: Vec<_> = entries.iter().filter(|entry| !items(&entry.fields["chunks"]).is_empty()).collect();
    let each = |points: &dyn Fn(&Entry) -> Vec<[f64; 2]>| -> Vec<Series> {
        let own = |(at, entry): (usize, &&Entry)| series(&entry.name, format!("c{}", at % COLOURS), points(entry));
        entries.iter().enumerate().map(own).collect()
    };
    let by_chunk = |fields: &Value, key| {
        items(&fields["chunks"]).iter().map(|own| [value(&own["chunk"]), value(&own[key])]).collect()
    };
    let base = series("base", "base".into(), by_chunk(&document["base"], "ppl"));
    let running: Vec<_> = each(&|entry| by_chunk(entry.fields, "ppl")).into_iter().chain([base]).collect();
    let drawn = running.iter().filter(|own| !own.points.is_empty());
    let legend = html! { p.legend { @for own in drawn { span class=(own.colour) { (own.name) } } } };

    let is_large = entries.iter().any(|entry| value(&entry.file["bytes"]) > 2048.0 * MIB);
    let (unit, size) = if is_large { (1024.0 * MIB, "size, GiB") } else { (MIB, "size, MiB") };
    let mut sizes = each(&|entry| vec![[value(&entry.file["bytes"]) / unit, value(&entry.fields["kld"]["mean"])]]);
    for ((own, entry), label) in sizes.iter_mut().zip(&entries).zip(short_names(&entries)) {
        let interval = &entry.fields["kld"]["interval"];
        (own.label, own.interval) =
            (Some(label), interval["low"].as_f64().zip(interval["high"].as_f64()).map(Into::into));
    }
    let band = |own: &Value| [(value(&own["first"]) + value(&own["last"])) / 2.0, value(&own["kld"])];
    let positions = each(&|entry| items(&entry.fields["kld_by_position"]).iter().map(band).collect());
    let losses = if document["base"].is_null() { each(&|entry| by_chunk(entry.fields, "nll")) } else { vec![] };
    let mean = Axis::Log("mean KLD");
    html! {
        @if entries.len() > 1 || document["base"]["chunks"].is_array() { (legend) }
        div.plots {
            (plot("KL divergence against size", [Axis::Linear(size), mean], sizes))
            (plot("KL divergence of a token", [Axis::Log("KLD"), Axis::FromZero("% of tokens")], each(&distribution)))
            (plot("Running perplexity", [Axis::Count("chunk"), Axis::Linear("perplexity")], running))
            (plot("KL divergence by position", [Axis::Count("position in the chunk"), mean], positions))
            (plot("Loss of each chunk", [Axis::Count("chunk"), Axis::Linear("nats a token")], losses))
        }
    }
}

/// The middle of each bin, up to one past the last that has a token. The first bin has no lower end, and so no place.
fn distribution(entry: &Entry) -> Vec<[f64; 2]> {
    let bins = items(&entry.fields["kld_histogram"]);
    let end = bins.iter().rposition(|bin| bin["tokens"] != 0).filter(|&last| last > 0).map_or(0, |last| last + 1);
    let point = |pair: &[Value]| {
        let middle = (value(&pair[0]["from"]) * value(&pair[1]["from"])).sqrt();
        [middle, 100.0 * value(&pair[0]["tokens"]) / value(&entry.fields["scored_tokens"])]
    };
    bins.windows(2).skip(1).take(end).map(point).collect()
}

/// The names without `.gguf`, and without the words that all of them start with.
fn short_names(entries: &[&Entry]) -> Vec<String> {
    let names: Vec<_> = entries.iter().map(|entry| entry.name.trim_end_matches(".gguf")).collect();
    let first = names.first().copied().unwrap_or_default();
    let ends = first.rmatch_indices(['-', '.', '/']).map(|(at, _)| at + 1);
    let shared = ends.filter(|&end| names.iter().all(|name| name.starts_with(&first[..end]))).max().unwrap_or(0);
    names.iter().map(|name| printable(&name[shared..])).collect()
}
