//! HellaSwag, Winogrande and multiple choice: which of a task's candidate texts does the model find most likely?
//!
//! Files are read, tasks drawn and candidates scored as llama-perplexity does it, so that published scores can be
//! compared. Within a task's sample, the candidates share the work on their common beginning.

mod accuracy;
mod draw;
mod parse;
mod question;

use anyhow::Result;
use serde::Serialize;

pub use accuracy::Accuracy;
pub use question::{Answer, Question};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Mode {
    Hellaswag,
    Winogrande,
    MultipleChoice,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Task {
    /// Among the file's tasks, from 0.
    pub index: usize,
    pub candidates: Vec<Candidate>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Candidate {
    pub text: Vec<u8>,
    /// Winogrande: how many bytes lead up to the end of the option.
    pub stem: Option<usize>,
    pub right: bool,
}

/// A part of the file that gives no score.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Skipped {
    pub place: String,
    pub reason: &'static str,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct TaskFile {
    /// One without candidates keeps its place, so that the same tasks are drawn as by llama-perplexity.
    pub tasks: Vec<Task>,
    pub skipped: Vec<Skipped>,
}

impl Mode {
    pub fn parse(self, file: &[u8]) -> Result<TaskFile> {
        match self {
            Self::Hellaswag => parse::hellaswag(file),
            Self::Winogrande => parse::winogrande(file),
            Self::MultipleChoice => parse::multiple_choice(file),
        }
    }

    /// Which of `total` tasks are scored, in order. A `wanted` of 0 means all.
    pub fn draw(self, total: usize, wanted: usize) -> Vec<usize> {
        let count = if wanted == 0 { total } else { wanted.min(total) };
        match self {
            Self::Hellaswag => draw::keeping_order(total, count),
            _ if count == total => (0..total).collect(),
            _ => draw::swapping(total, count),
        }
    }
}
