//! Everything that leaves the program: result lines, logs, progress and files.
//!
//! Results go to stdout and all else to stderr. Text that came from a user's file stays text wherever it is printed.

pub mod comparison;
mod console;
pub mod diff;
pub mod divergence;
mod findings;
mod json;
mod markdown;
mod output;
mod page;
pub mod perplexity;
mod table;
pub mod tasks;
mod text;

pub use crate::placement::bytes;
pub use console::{Console, Verbosity};
pub use json::Json;
pub use markdown::markdown;
pub use output::{LOGITS_MAGIC, OutputFile};
pub use page::html;
pub use table::Table;
pub use text::{csv_text, printable, shell_word};
