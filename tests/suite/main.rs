//! All integration tests, in one target so that they are linked once.

mod accuracy;
mod bad_input;
pub mod binary;
mod deepseek_r1;
mod devices;
mod diff;
pub mod draft;
mod engine;
mod flags;
mod fuzz;
mod hub;
mod imatrix;
mod limits;
mod measurement;
mod mutations;
mod nan;
mod output;
mod placement;
mod ranks;
mod resume;
mod scan;
pub mod support;
mod tasks;
mod tokenizer;
mod weight_types;
mod wrong_device;
