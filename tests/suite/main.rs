//! All integration tests, in one target so that they are linked once.

mod deepseek_r1;
mod engine;
mod placement;
mod scan;
pub mod support;
mod tokenizer;
mod weight_types;
