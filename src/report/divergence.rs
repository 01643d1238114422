//! One model's divergence from a base: in llama-perplexity's tables, and as JSON.

use serde_json::{Value, json};

use crate::metrics::divergence::{Compared, Distribution, Divergence, Pair, Prediction, Statistics};
use crate::metrics::perplexity::Chunking;

const BANDS: usize = 8;
const WORST_TOKENS: usize = 10;
const CONTEXT_TOKENS: usize = 16;

pub const HEADER: &str = "chunk             PPL               ln(PPL(Q)/PPL(base))          \
                          KL Divergence              Δp RMS            Same top p";

/// The running values after a chunk.
pub fn row(Compared { index, running, .. }: &Compared) -> String {
    let (rms, same) = (running.rms_delta_p(), (running.same_top.mean(), running.same_top.mean_error()));
    let [ratio, kld] =
        [running.log_ratio, running.kld].map(|own| format!("{:10.5} ± {:10.5}", own.mean(), own.mean_error()));
    let [rms, same] = [rms, same].map(|(value, error)| format!("{:6.3} ± {:6.3} %", 100.0 * value, 100.0 * error));
    let (ppl, error) = (running.tested.perplexity(), running.tested.error());
    format!("{:4}    {ppl:9.4} ± {error:9.4}    {ratio}    {kld}    {rms}    {same}", index + 1)
}

/// The three blocks that follow the rows.
pub fn blocks(all: &Statistics) -> String {
    let pair = |label: &str, value: f64, error: f64| format!("{label:30}: {value:10.6} ± {error:10.6}\n");
    let percent =
        |label: &str, value: f64, error: f64| format!("{label:10}: {:6.3} ± {:5.3} %\n", 100.0 * value, 100.0 * error);
    let klds = percentiles(&all.kld).into_iter().filter(|(label, _)| !["75.0%", "25.0%"].contains(label));
    [
        "\n====== Perplexity statistics ======\n".into(),
        pair("Mean PPL(Q)", all.ppl, all.error),
        pair("Mean PPL(base)", all.base_ppl, all.base_error),
        format!("Cor(ln(PPL(Q)), ln(PPL(base))): {:6.2}%\n", 100.0 * all.correlation),
        pair("Mean ln(PPL(Q)/PPL(base))", all.log_ppl_ratio, all.log_ppl_ratio_error),
        pair("Mean PPL(Q)/PPL(base)", all.ppl_ratio, all.ppl_ratio_error),
        pair("Mean PPL(Q)-PPL(base)", all.ppl_difference, all.ppl_difference_error),
        "\n====== KL divergence statistics ======\n".into(),
        format!("Mean    KLD: {:10.6} ± {:10.6}\n", all.kld.mean, all.kld.error),
        klds.map(|(label, value)| format!("{label:7} KLD: {value:10.6}\n")).collect(),
        "\n====== Token probability statistics ======\n".into(),
        percent("Mean    Δp", all.delta_p.mean, all.delta_p.error),
        percentiles(&all.delta_p).map(|(label, value)| format!("{label:7} Δp: {:6.3}%\n", 100.0 * value)).concat(),
        percent("RMS Δp", all.rms_delta_p, all.rms_delta_p_error),
        percent("Same top p", all.same_top, all.same_top_error),
    ]
    .concat()
}

fn percentiles(of: &Distribution) -> [(&'static str, f64); 13] {
    [
        ("Maximum", of.max),
        ("99.9%", of.p99_9),
        ("99.0%", of.p99),
        ("95.0%", of.p95),
        ("90.0%", of.p90),
        ("75.0%", of.p75),
        ("Median", of.median),
        ("25.0%", of.p25),
        ("10.0%", of.p10),
        (" 5.0%", of.p5),
        (" 1.0%", of.p1),
        (" 0.1%", of.p0_1),
        ("Minimum", of.min),
    ]
}

/// Each chunk's mean loss and KLD, and the running perplexity after it.
pub fn chunks_json(result: &Divergence) -> Vec<Value> {
    let entry = |chunk: &Compared| {
        let (nll, kld) = (chunk.mean(|pair| pair.tested.loss), chunk.mean(|pair| pair.kld));
        json!({ "chunk": chunk.index + 1, "nll": nll, "ppl": chunk.running.tested.perplexity(), "kld": kld })
    };
    result.chunks.iter().map(entry).collect()
}

/// All fields of a finished comparison. `piece` gives a token's bytes.
pub fn fields(
    result: &Divergence,
    chunking: &Chunking,
    tokens: &[u32],
    piece: impl Fn(u32) -> Vec<u8>,
) -> serde_json::Map<String, Value> {
    let text =
        |ids: &[u32]| String::from_utf8_lossy(&Vec::from_iter(ids.iter().flat_map(|&id| piece(id)))).into_owned();
    let side = |Prediction { loss, top, top_probability }| json!({ "probability": (-loss).exp(), "top": text(&[top]), "top_probability": top_probability });
    let first = chunking.first_scored() + 1;
    let worst = |(chunk, at, pair): (usize, usize, &Pair)| {
        let (tokens, position) = (&tokens[chunking.offset(chunk)..], first + at);
        let before = &tokens[position.saturating_sub(CONTEXT_TOKENS)..position];
        json!({
            "chunk": chunk + 1, "position": position, "kld": pair.kld, "token": tokens[position],
            "text": text(&[tokens[position]]), "context": text(before),
            "base": side(pair.base), "quant": side(pair.tested),
        })
    };
    let Value::Object(mut fields) = json!(result.statistics()) else { unreachable!("a struct is an object") };
    let more = [
        ("kld_by_position", json!(result.by_position(first, BANDS))),
        ("kld_histogram", json!(result.histogram())),
        ("worst_tokens", result.worst(WORST_TOKENS).into_iter().map(worst).collect()),
        ("chunks", chunks_json(result).into()),
    ];
    fields.extend(more.map(|(key, value)| (key.to_owned(), value)));
    fields
}
