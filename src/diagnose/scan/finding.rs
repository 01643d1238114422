//! What a scan reports, in words and as JSON.

use std::fmt;

use serde::Serialize;

use crate::diagnose::magnitude;
use crate::gguf::Tensor;

/// How many places, experts or tensors a line of text lists.
const LISTED: usize = 8;

/// From the gravest down. A hole comes before the zero matrices that it explains.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Problem {
    NonFinite,
    Hole,
    AllZero,
    Absurd,
    BeyondF16,
    DeadExperts,
    ZeroRows,
}

/// One kind of problem in one tensor, or one hole.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Finding {
    pub problem: Problem,
    /// The file is damaged. Otherwise this is a note about something that sound models have.
    pub fault: bool,
    pub tensor: String,
    #[serde(rename = "type")]
    pub kind: &'static str,
    /// The shard that holds the tensor.
    pub file: String,
    /// How many scales or values, bytes of a hole, rows, or experts.
    pub count: usize,
    /// The first few.
    pub places: Vec<Place>,
    /// Every expert that is affected, with its number of scales, values or rows.
    pub experts: Vec<ExpertCount>,
    /// For a hole, the later tensors that it reaches.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub other_tensors: Vec<String>,
    /// For absurd scales, a bound on nearly all others.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub ordinary: Option<f32>,
    /// For weights beyond F16, the largest.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub largest: Option<f32>,
    #[serde(skip)]
    pub(super) noun: &'static str,
}

/// Rows and blocks count from the start of the expert's matrix, or else of the tensor.
#[derive(Clone, Debug, Default, PartialEq, Serialize)]
pub struct Place {
    pub expert: Option<usize>,
    pub row: Option<usize>,
    pub column: Option<usize>,
    pub block: Option<usize>,
    /// In the file.
    pub offset: usize,
    /// As text, because JSON has no NaN.
    pub value: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub struct ExpertCount {
    pub expert: usize,
    pub count: usize,
}

impl Finding {
    pub(super) fn new(tensor: &Tensor, problem: Problem) -> Self {
        Self {
            problem,
            fault: problem < Problem::BeyondF16,
            tensor: tensor.name.clone(),
            kind: tensor.kind.name,
            file: tensor.shard.path().display().to_string(),
            count: 0,
            places: Vec::new(),
            experts: Vec::new(),
            other_tensors: Vec::new(),
            ordinary: None,
            largest: None,
            noun: if tensor.kind.is_quantized() { "scale" } else { "value" },
        }
    }

    /// What a run says of the notes on a sound file's zeros. It tells of weights beyond F16 with its other overflows.
    pub fn warning(all: &[Self]) -> Option<String> {
        let notes: Vec<_> = all.iter().filter(|finding| finding.problem > Problem::BeyondF16).collect();
        let listed = crate::diagnose::list(notes.iter().map(|note| note.to_string()), notes.len(), 3, "\n  ");
        (!notes.is_empty() && all.iter().all(|finding| !finding.fault))
            .then(|| format!("some weights are zero, as they may be in a sound model:\n  {listed}"))
    }

    /// The expert of the first place.
    pub fn expert(&self) -> Option<usize> {
        self.places.first()?.expert
    }
}

impl fmt::Display for Finding {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let Self { count, noun, .. } = self;
        let plural = if *count == 1 { "" } else { "s" };
        let places = list(self.places.iter().map(|place| format!("{} at {place}", place.value)), *count, "; ");
        let by_expert = self.experts.iter().map(|ExpertCount { expert, count }| format!("{count} in expert {expert}"));
        write!(out, "{} ({}): ", self.tensor.escape_debug(), self.kind)?;
        match self.problem {
            Problem::NonFinite => write!(out, "{count} non-finite {noun}{plural}: {places}")?,
            Problem::Absurd => {
                let ordinary = self.ordinary.unwrap_or(0.0);
                write!(out, "{count} absurd {noun}{plural}, where nearly all are below {ordinary:.1e}: {places}")?;
            }
            Problem::Hole => {
                write!(out, "{count} bytes of zeros run from {}", self.places[0])?;
                if !self.other_tensors.is_empty() {
                    let names = self.other_tensors.iter().map(|name| name.escape_debug().to_string());
                    write!(out, " on through {}", list(names, self.other_tensors.len(), ", "))?;
                }
                write!(out, ": the download may be incomplete")?;
            }
            Problem::BeyondF16 => {
                let largest = magnitude(self.largest.unwrap_or(0.0));
                write!(out, "weights reach {largest}, which an engine that converts them to F16 cannot hold")?;
            }
            Problem::AllZero => write!(out, "is all zero")?,
            Problem::ZeroRows => write!(out, "{count} zero row{plural}")?,
            Problem::DeadExperts => {
                let experts = list(self.experts.iter().map(|dead| dead.expert.to_string()), *count, ", ");
                return write!(out, "{count} dead expert{plural}, all zero: {experts}");
            }
        }
        if !self.experts.is_empty() {
            write!(out, " ({})", list(by_expert, self.experts.len(), ", "))?;
        }
        Ok(())
    }
}

impl fmt::Display for Place {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let column = self.column.filter(|_| self.block.is_none());
        for (name, number) in [("expert", self.expert), ("row", self.row), ("block", self.block), ("column", column)] {
            number.map_or(Ok(()), |number| write!(out, "{name} {number}, "))?;
        }
        write!(out, "byte {} of the file", self.offset)
    }
}

fn list(items: impl Iterator<Item = String>, total: usize, separator: &str) -> String {
    crate::diagnose::list(items, total, LISTED, separator)
}
