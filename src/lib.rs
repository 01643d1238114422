#![doc = include_str!("../docs/library.md")]

// Public only for the binary, the tests and the benchmarks. What users need is named below.
#[doc(hidden)]
pub mod arch;
#[doc(hidden)]
pub mod backend;
mod blocks;
#[doc(hidden)]
pub mod cli;
#[doc(hidden)]
pub mod commands;
#[doc(hidden)]
pub mod diagnose;
#[doc(hidden)]
pub mod engine;
#[doc(hidden)]
pub mod gguf;
#[doc(hidden)]
pub mod gptq;
#[doc(hidden)]
pub mod hub;
#[doc(hidden)]
pub mod imatrix;
#[doc(hidden)]
pub mod metrics;
#[doc(hidden)]
pub mod placement;
#[doc(hidden)]
pub mod program;
#[doc(hidden)]
pub mod quant;
#[doc(hidden)]
pub mod report;
mod simd;
#[doc(hidden)]
pub mod text;
#[doc(hidden)]
pub mod tokenizer;

#[doc(inline)]
pub use self::{
    backend::Precision,
    commands::work::WorkDir,
    commands::{
        Base, Cancelled, Checks, Comparison, Model, ModelSettings, Monitor, Prepared, RunSettings, Scoring,
        TextSettings, TextSource,
    },
    diagnose::{Cause, Fault},
    engine::Hardware,
    metrics::divergence::{Distribution, Divergence, Statistics},
    metrics::perplexity::{Chunk, Chunking, Estimate, Perplexity},
    placement::{Rule, Settings as Placement},
};
