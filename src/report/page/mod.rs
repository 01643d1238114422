//! `--html`: one page, with no script and nothing to fetch, made from a command's JSON document and its tables.
//!
//! The templates escape all text. Only the style sheet, which is ours, goes in as it is.

mod charts;
mod heat;
mod plot;

use maud::{DOCTYPE, Markup, PreEscaped, html};
use serde_json::Value;

use super::comparison::{Entry, entries, file_name, text};
use super::findings::{Remark, remarks};
use super::{Table, printable};

const POLICY: &str = "default-src 'none'; style-src 'unsafe-inline'; img-src data:";

pub fn html(document: &Value, tables: &[Table]) -> String {
    let (entries, remarks) = (entries(document), remarks(document));
    let (title, subtitle) = titles(document, &entries);
    let tables = |main: bool| tables.iter().filter(move |table| table.is_main == main && !table.rows.is_empty());
    let page = html! {
        (DOCTYPE)
        html lang="en" {
            head {
                meta charset="utf-8";
                meta name="viewport" content="width=device-width, initial-scale=1";
                meta http-equiv="Content-Security-Policy" content=(POLICY);
                link rel="icon" href="data:,";
                title { (title) }
                style { (PreEscaped(include_str!("style.css"))) }
            }
            body {
                header { h1 { (title) } p { (subtitle) } }
                @for own in tables(true) { (table(own)) }
                (findings(document, &remarks))
                (charts::all(document, &entries))
                (heat::all(&entries))
                @for own in tables(false) { (table(own)) }
                footer { "gperplexity " (text(&document["version"])) }
            }
        }
    };
    page.into_string()
}

fn titles(document: &Value, entries: &[Entry]) -> (String, String) {
    let (base, first) = (&document["base"], entries.first());
    let base_name = file_name(base.get("file").unwrap_or(&base["path"]));
    let named = [base].into_iter().chain(first.map(|entry| entry.file)).find_map(|file| file["name"].as_str());
    let subject = match entries {
        [only] => &only.name,
        _ => &format!("{} quants", entries.len()),
    };
    let subtitle = match text(&document["command"]) {
        "diff" => format!("Where {subject} differs from {base_name}"),
        _ if base.is_object() => format!("KL divergence of {subject} from {base_name}"),
        _ => format!("Perplexity of {subject}"),
    };
    (printable(named.unwrap_or(subject)), printable(&subtitle))
}

fn table(table: &Table) -> Markup {
    let is_number = |column: usize| column >= table.labels;
    html! {
        section {
            h2 { (table.title) }
            div.scroll { table.dense[table.header.len() > 12] {
                thead {
                    tr { @for (at, cell) in table.header.iter().enumerate() { th.number[is_number(at)] { (cell) } } }
                }
                tbody {
                    @for row in &table.rows {
                        tr { @for (at, cell) in row.iter().enumerate() { td.number[is_number(at)] { (cell) } } }
                    }
                }
            } }
            @for note in &table.notes { p.note { (note) } }
        }
    }
}

fn findings(document: &Value, remarks: &[Remark]) -> Markup {
    // Weights alone are only looked at for values that are not finite.
    let has_run = document["command"] != "diff" || document["outputs"].is_object();
    html! {
        @for Remark { is_grave, headline, details } in remarks {
            section.remark.grave[*is_grave] { h2 { (headline) } @if !details.is_empty() { pre { (details) } } }
        }
        @if remarks.is_empty() && has_run {
            section.remark.sound { "No damaged weights, no value that is not finite, and none that overflows F16." }
        }
    }
}
