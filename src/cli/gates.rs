//! Limits on a result, by which a pipeline turns a bad quant away.

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use super::flag::{Group, value};
use super::{Given, Usage};

pub const GATES: Group = Group {
    heading: "Gates, which exit with 4",
    flags: &[
        value("--max-ppl", "N", "The highest perplexity that passes"),
        value("--max-kld", "N", "The highest mean KL divergence that passes"),
        value("--max-ppl-ratio", "N", "The highest perplexity over the base's that passes, such as 1.02"),
    ],
};

/// For each of [`GATES`], what it limits, and where the JSON has that.
const MEASURES: [(&str, &str); 3] =
    [("the perplexity", "/ppl"), ("the mean KLD", "/kld/mean"), ("the perplexity ratio", "/ppl_ratio")];

/// A sound result is beyond a limit.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct Exceeded(pub String);

pub(super) struct Gates([Option<f64>; 3]);

impl Gates {
    /// A run has a result for the first `applicable` gates. Any other would always pass, so it is refused.
    pub fn read(given: &Given, applicable: usize) -> Result<Self> {
        let mut limits = [None; 3];
        for (at, flag) in GATES.flags.iter().enumerate() {
            let number = |text: &str| text.trim().parse().ok().filter(|limit| (0.0..f64::INFINITY).contains(limit));
            limits[at] =
                given.parse(flag.name(), |text| number(text).context("expected a number that is not negative"))?;
            let needs = if applicable == 0 {
                "a run that measures perplexity"
            } else {
                "a base: use compare or --kl-divergence"
            };
            ensure!(at < applicable || limits[at].is_none(), Usage(format!("{} needs {needs}", flag.name())));
        }
        Ok(Self(limits))
    }

    /// Judges a model by its fields in the JSON.
    pub fn check(&self, fields: &Value) -> Result<(), Exceeded> {
        let gates = GATES.flags.iter().zip(MEASURES).zip(self.0);
        let failed = gates.filter_map(|((flag, (measure, pointer)), limit)| {
            let (found, limit) = (fields.pointer(pointer).and_then(Value::as_f64).unwrap_or(f64::NAN), limit?);
            (found.is_nan() || found > limit).then(|| format!("{measure} is {found:.6}, above {} {limit}", flag.name()))
        });
        let failed: Vec<_> = failed.collect();
        if failed.is_empty() { Ok(()) } else { Err(Exceeded(failed.join("; "))) }
    }
}
