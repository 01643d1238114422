//! Tells whether a GGUF quant is sound, how good it is, and why it gives NaN.

pub mod arch;
pub mod backend;
mod blocks;
pub mod cli;
pub mod commands;
pub mod diagnose;
pub mod engine;
pub mod gguf;
pub mod gptq;
pub mod hub;
pub mod imatrix;
pub mod metrics;
pub mod placement;
pub mod program;
pub mod quant;
pub mod report;
mod simd;
pub mod text;
pub mod tokenizer;
