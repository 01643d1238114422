//! The library's jobs, which the command line also uses.
//!
//! Open a [`Model`], prepare a [`Scoring`] of a text, and run it. A [`Monitor`] sees the progress and can cancel; logs go
//! through `tracing`. A [`Comparison`] measures quants against a base. Other jobs are built on the same [`Runner`].

mod calibrate;
mod check;
mod checked;
mod compare;
mod diff;
mod importance;
mod input;
mod logits;
mod model;
pub mod quantize;
mod runner;
mod score;
mod tallies;
mod tasks;
pub mod work;

pub use calibrate::{Calibrated, Calibration, Store};
pub use check::check;
pub use compare::{Base, Comparison, Head, Origin, Passage, Prepared};
pub use diff::{diff_outputs, diff_weights};
pub use importance::collect_imatrix;
pub use input::{TextSettings, TextSource, Tokens};
pub use logits::{AgainstFile, LogitsFile};
pub use model::{Model, ModelSettings};
pub use runner::{Cancelled, Checks, Monitor, RunReport, RunSettings, Runner};
pub use score::Scoring;
pub use tasks::{Exam, TaskScoring, TaskSettings};
