//! The library's jobs, which the command line also uses.

mod input;
mod model;

pub use input::{TextSettings, TextSource, Tokens};
pub use model::{Model, ModelSettings};
