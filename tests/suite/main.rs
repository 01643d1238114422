//! All integration tests, in one target so that they are linked once.

mod scan;
pub mod support;
mod tokenizer;
mod weight_types;
