//! The verdict on a run that cannot be trusted: where it went wrong, the evidence, and what to do next.

use std::fmt;
use std::path::PathBuf;

use serde::Serialize;

use super::list;

const LISTED_CHUNKS: usize = 50;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Cause {
    /// The file is damaged.
    Weights,
    /// The chosen precision overflowed, and F32 is finite.
    Overflow,
    /// The same operation on the same input is right elsewhere, or differs when repeated.
    Device,
    /// The weights are finite, and the result is not, in F32 either.
    Model,
    /// The replay did not come to its end. In JSON this is null.
    #[default]
    #[serde(untagged)]
    Unknown,
}

/// The error of a job that met damaged weights, a non-finite value or a wrong device. It serialises as the JSON's
/// `fault`, with null for what does not apply.
#[derive(Clone, Debug, Default, Serialize)]
pub struct Fault {
    pub cause: Cause,
    /// From 1, as printed. All else counts from 0.
    pub chunk: Option<usize>,
    /// Its position in the chunk.
    pub token: Option<usize>,
    pub layer: Option<usize>,
    pub op: Option<&'static str>,
    pub tensor: Option<String>,
    pub expert: Option<usize>,
    pub device: Option<String>,
    #[serde(skip)]
    pub model: PathBuf,
    /// Other devices did the same work for other chunks, so a replay of this chunk must name its device.
    #[serde(skip)]
    pub one_of_many: bool,
    /// After a run that kept going, all chunks that were not finite.
    #[serde(skip)]
    pub bad_chunks: Option<Vec<usize>>,
    #[serde(skip)]
    pub(super) headline: String,
    /// Labelled lines.
    #[serde(skip)]
    pub(super) evidence: Vec<(&'static str, String)>,
    #[serde(skip)]
    pub(super) advice: String,
}

impl Fault {
    /// Sets the cause, with the lines that show it.
    pub(super) fn blaming(mut self, cause: Cause, evidence: impl IntoIterator<Item = String>, advice: String) -> Self {
        let labels = std::iter::once("cause").chain(std::iter::repeat(""));
        self.evidence.extend(labels.zip(evidence));
        Self { cause, advice, ..self }
    }
}

impl std::error::Error for Fault {}

impl fmt::Display for Fault {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        writeln!(out, "{}\n", self.headline)?;
        if let Some(op) = self.op {
            // A damaged file's line names its own experts, which need not be those of the token.
            let expert = self.expert.filter(|_| self.cause != Cause::Weights);
            let expert = expert.map_or(String::new(), |expert| format!(", expert {expert}"));
            let device = self.device.as_ref().map_or(String::new(), |device| format!(", on {device}"));
            writeln!(out, "  op      {}{expert}{device}", super::place(op, self.layer))?;
        }
        for (label, line) in &self.evidence {
            writeln!(out, "  {label:7} {line}")?;
        }
        match self.bad_chunks.as_deref() {
            Some([]) => writeln!(out, "  chunks  all are finite")?,
            Some(chunks) => {
                let numbers = list(chunks.iter().map(usize::to_string), chunks.len(), LISTED_CHUNKS, ", ");
                writeln!(out, "  chunks  {} not finite: {numbers}", chunks.len())?;
            }
            None => {}
        }
        write!(out, "\n{}", self.advice)
    }
}
