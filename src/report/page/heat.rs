//! The page's heat maps of error by layer and role, from each model's `tensors`.

use std::collections::{BTreeMap, BTreeSet};

use maud::{Markup, html};
use serde_json::Value;

use super::plot::number;
use crate::report::comparison::{Entry, items, text};
use crate::report::printable;

const WIDTH: f64 = 1120.0;
const LABELS: f64 = 130.0;
/// Maps of up to this many layers stand side by side.
const FEW_LAYERS: u64 = 48;
const ROW: f64 = 15.0;
/// An unknown architecture may give each tensor a role of its own. The worst are shown.
const MOST_ROLES: usize = 48;
/// From the least error to the most.
const RAMP: [[f64; 3]; 4] = [[253.0, 243.0, 208.0], [250.0, 185.0, 102.0], [226.0, 88.0, 66.0], [122.0, 24.0, 72.0]];

struct Measure {
    title: &'static str,
    /// Where a tensor has it.
    pointer: &'static str,
    unit: &'static str,
    /// Grows with the error, in even steps of colour.
    shade: fn(f64) -> f64,
}

const MEASURES: [Measure; 2] = [
    Measure {
        title: "Weight error by layer and role",
        pointer: "/sqnr_db",
        unit: " dB of SQNR",
        shade: |ratio| -ratio,
    },
    Measure {
        title: "Estimated KL divergence by layer and role",
        pointer: "/effect/estimated_kld",
        unit: "",
        shade: |kld| kld.max(1e-9).ln(),
    },
];

impl Measure {
    /// The tensors that have it; one that is the same in both files has not.
    fn cells<'a>(&self, entry: &Entry<'a>) -> Vec<(&'a Value, f64)> {
        items(&entry.fields["tensors"])
            .iter()
            .filter_map(|own| Some((own, own.pointer(self.pointer)?.as_f64()?)))
            .collect()
    }

    fn show(&self, value: f64) -> String {
        format!("{}{}", number(format!("{value:.2e}").parse().unwrap_or(value)), self.unit)
    }
}

fn colour(share: f64) -> String {
    let place = share.clamp(0.0, 1.0) * (RAMP.len() - 1) as f64;
    let (below, above) = (RAMP[place as usize], RAMP[place.ceil() as usize]);
    let [red, green, blue] = [0, 1, 2].map(|at| (below[at] + place.fract() * (above[at] - below[at])) as u8);
    format!("#{red:02x}{green:02x}{blue:02x}")
}

/// All models share a measure's colours.
pub fn all(entries: &[Entry]) -> Markup {
    let section = |measure: &Measure| {
        let maps: Vec<_> =
            entries.iter().map(|entry| (entry, measure.cells(entry))).filter(|(_, cells)| !cells.is_empty()).collect();
        let values = || maps.iter().flat_map(|(_, cells)| cells).map(|cell| cell.1);
        let order = |a: &f64, b: &f64| (measure.shade)(*a).total_cmp(&(measure.shade)(*b));
        let (best, worst) = (values().min_by(order)?, values().max_by(order)?);
        let [low, high] = [best, worst].map(measure.shade);
        let fill = |value| colour(((measure.shade)(value) - low) / (high - low).max(1e-9));
        let ramp = Vec::from_iter((0..RAMP.len()).map(|at| colour(at as f64 / (RAMP.len() - 1) as f64))).join(",");
        let is_short = |(tensor, _): &(&Value, f64)| tensor["layer"].as_u64().is_none_or(|layer| layer < FEW_LAYERS);
        let in_pairs = maps.len() > 1 && maps.iter().all(|(_, cells)| cells.iter().all(is_short));
        let width = if in_pairs { WIDTH / 2.0 } else { WIDTH };
        Some(html! {
            section {
                h2 { (measure.title) }
                p.note {
                    (measure.show(best)) span.ramp style={ "background:linear-gradient(90deg," (ramp) ")" } {}
                    (measure.show(worst)) ". Tensors that are the same in both files are left blank."
                }
                div.plots[in_pairs] {
                    @for (entry, cells) in &maps {
                        div { h3 { (printable(&entry.name)) } (map(measure, cells, width, &fill)) }
                    }
                }
            }
        })
    };
    html! { @for section in MEASURES.iter().filter_map(section) { (section) } }
}

fn map(measure: &Measure, cells: &[(&Value, f64)], whole_width: f64, fill: &dyn Fn(f64) -> String) -> Markup {
    let mut roles = BTreeSet::new();
    // The tensors come the worst first.
    for (tensor, _) in cells {
        if roles.len() < MOST_ROLES {
            roles.insert(text(&tensor["role"]));
        }
    }
    let rows: BTreeMap<_, _> = roles.into_iter().zip(0u32..).map(|(role, at)| (role, f64::from(at) * ROW)).collect();
    let layers: BTreeSet<_> = cells.iter().map(|(tensor, _)| tensor["layer"].as_u64()).collect();
    let width = ((whole_width - LABELS) / layers.len() as f64).floor().clamp(2.0, 40.0);
    let columns: BTreeMap<_, _> =
        layers.into_iter().zip(0u32..).map(|(layer, at)| (layer, LABELS + f64::from(at) * width)).collect();
    let (bottom, every) = (rows.len() as f64 * ROW, (24.0 / width).ceil() as u64);
    let right = whole_width.max(LABELS + columns.len() as f64 * width);
    html! {
        svg.heat viewBox={ "0 0 " (right) " " (bottom + 16.0) } role="img" aria-label=(measure.title) {
            @for (role, top) in &rows { text x=(LABELS - 8.0) y=(top + 12.0) text-anchor="end" { (printable(role)) } }
            text x=(LABELS - 8.0) y=(bottom + 12.0) text-anchor="end" { "layer" }
            @for (layer, left) in &columns {
                @if let Some(layer) = layer.filter(|layer| layer.is_multiple_of(every)) {
                    text x=((left + width / 2.0).round()) y=(bottom + 12.0) text-anchor="middle" { (layer) }
                }
            }
            @for &(tensor, value) in cells {
                @if let Some(top) = rows.get(text(&tensor["role"])) {
                    @let (left, name) = (columns[&tensor["layer"].as_u64()], printable(text(&tensor["name"])));
                    rect x=(left) y=(top) width=(width - 1.0) height=(ROW - 1.0) fill=(fill(value)) {
                        title { (name) " (" (text(&tensor["quant_type"])) "): " (measure.show(value)) }
                    }
                }
            }
        }
    }
}
