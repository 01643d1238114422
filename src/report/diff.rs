//! The tables of `diff`, which end with the advice.

use serde_json::{Value, json};

use super::{Table, bytes, shell_word};
use crate::metrics::diff::{Advice, Diff, Outputs, TensorDiff, Total};
use crate::metrics::error::Error;

const WORST: usize = 15;

fn percent(share: Option<f64>) -> String {
    share.map_or(String::new(), |share| format!("{:.2}%", 100.0 * share))
}

fn divergence(value: Option<f64>) -> String {
    value.map_or(String::new(), |value| format!("{value:.2e}"))
}

fn decibels(error: &Error) -> String {
    match error {
        _ if error.is_damaged() => "not finite".into(),
        _ if error.is_identical() => "same".into(),
        _ => format!("{:.2}", error.sqnr_db()),
    }
}

fn total_row(label: impl ToString, total: &Total) -> Vec<String> {
    let (bits, most) = (8.0 * total.bytes as f64 / total.weights.max(1) as f64, total.error.max_abs);
    let (size, kld) = (bytes(total.bytes), divergence(total.estimated_kld));
    vec![label.to_string(), size, format!("{bits:.2}"), decibels(&total.error), format!("{most:.2e}"), kld]
}

fn tensor_row(tensor: &TensorDiff) -> Vec<String> {
    let experts = tensor.worst_experts.iter().take(3).map(|own| format!("{} ({})", own.expert, decibels(&own.error)));
    vec![
        tensor.name.clone(),
        tensor.base_type.into(),
        tensor.quant_type.into(),
        decibels(&tensor.error),
        format!("{:.2e}", tensor.error.max_abs),
        percent(tensor.effect.and_then(|effect| effect.output_error)),
        divergence(tensor.effect.map(|effect| effect.estimated_kld)),
        experts.collect::<Vec<_>>().join(", "),
    ]
}

fn outputs_table(outputs: &Outputs) -> Table {
    let modules = |layer: Option<usize>| {
        let own = outputs.modules.iter().filter(|module| module.layer == layer);
        own.map(|module| format!("{} {:>6}", module.name, percent(Some(module.output_error))))
            .collect::<Vec<_>>()
            .join("   ")
    };
    let mut rows = vec![vec![String::new(), modules(None), String::new(), String::new()]];
    rows.extend(outputs.layers.iter().map(|own| {
        vec![
            own.layer.to_string(),
            modules(Some(own.layer)),
            percent(Some(own.stream_error)),
            percent(own.routing_changed),
        ]
    }));
    let Outputs { tokens, base_ppl, quant_ppl, kld, .. } = outputs;
    let title = format!("On {tokens} tokens: PPL {base_ppl:.4} becomes {quant_ppl:.4}, mean KLD {kld:.6}");
    Table::new(&title, &["layer", "output error of each module alone", "built-up error", "routing changed"], 2, rows)
}

pub fn tables(diff: &Diff) -> [Table; 5] {
    let header = |label| [label, "size", "bits", "SQNR dB", "max error", "est. KLD"];
    let mut roles: Vec<_> = diff.by_role().iter().map(|(role, total)| total_row(role, total)).collect();
    roles.push(total_row("all", &diff.total()));
    let layers = diff.by_layer().iter().map(|(layer, total)| total_row(layer, total)).collect();
    let worst = diff.tensors.iter().filter(|tensor| !tensor.error.is_identical()).take(WORST).map(tensor_row).collect();
    let columns = ["tensor", "base", "quant", "SQNR dB", "max error", "output error", "est. KLD", "worst experts (dB)"];
    let lists = [
        (&diff.only_in_base, "only in the base"),
        (&diff.only_in_quant, "only in the quant"),
        (&diff.different_shape, "differs in shape"),
    ];
    let apart = lists.iter().flat_map(|(names, why)| names.iter().map(|name| vec![name.clone(), why.to_string()]));
    [
        Table::new("By role", &header("role"), 1, roles).main(),
        Table::new("By layer", &header("layer"), 1, layers),
        diff.outputs.as_ref().map(outputs_table).unwrap_or_default(),
        Table::new("Worst tensors", &columns, 3, worst),
        Table::new("Not compared", &["tensor", "reason"], 2, apart.collect()),
    ]
}

pub fn advice(advice: &Advice) -> Table {
    let rows = advice.upgrades.iter().take(WORST).map(|own| {
        vec![own.name.clone(), own.from.into(), own.to.into(), bytes(own.extra_bytes), percent(Some(own.gain))]
    });
    let (count, size) = (advice.upgrades.len(), bytes(advice.upgrades.iter().map(|own| own.extra_bytes).sum()));
    let gain = 100.0 * advice.upgrades.iter().map(|own| own.gain).sum::<f64>();
    let summary = format!(
        "Raising the best {count} adds {size}, and should remove about {gain:.0}% of the error. Put these first in the \
         command that made the quant:"
    );
    let rules = advice.rules.iter().enumerate().map(|(at, rule)| {
        let goes_on = if at + 1 < advice.rules.len() { " \\" } else { "" };
        format!("  --tensor-type {}{goes_on}", shell_word(rule.as_ref()))
    });
    let header = ["tensor", "from", "to", "more bytes", "less error"];
    Table::new("Where more bits buy the most", &header, 3, rows.collect())
        .with_notes([summary].into_iter().chain(rules))
}

/// The JSON's fields, but for the advice.
pub fn fields(diff: &Diff) -> [(&'static str, Value); 8] {
    [
        ("total", json!(diff.total())),
        ("by_role", json!(diff.by_role())),
        ("by_layer", json!(diff.by_layer())),
        ("outputs", json!(diff.outputs)),
        ("tensors", json!(diff.tensors)),
        ("only_in_base", json!(diff.only_in_base)),
        ("only_in_quant", json!(diff.only_in_quant)),
        ("different_shape", json!(diff.different_shape)),
    ]
}
