//! Architectures: each file turns a model's metadata into a program made of blocks, and does no arithmetic.
//!
//! Describing a model reads no weights. It checks every tensor's shape, so a program that exists can run.

mod deepseek2;
mod gemma4;
mod leftovers;
mod lfm2;
mod llama;
mod qwen;
mod qwen35;

use std::collections::BTreeSet;

use anyhow::{Context, Result};

use crate::blocks::{Builder, Source};
pub use crate::blocks::{Options, RopeOverrides, RopeScaling};
use crate::gguf::ModelFile;
use crate::program::{Program, Value};

type Describe = fn(&mut Builder) -> Result<()>;

const ARCHITECTURES: &[(&str, Describe)] = &[
    ("deepseek2", deepseek2::describe),
    ("gemma4", gemma4::describe),
    ("lfm2", lfm2::describe),
    ("lfm2moe", lfm2::describe),
    ("llama", llama::describe),
    ("qwen2", qwen::describe),
    ("qwen3", qwen::describe),
    ("qwen35", qwen35::describe),
    ("qwen35moe", qwen35::describe),
    ("qwen3moe", qwen::describe),
];

#[derive(Clone, Debug)]
pub struct Model {
    /// It ends with a score, and the emission of its tally.
    pub program: Program,
    pub architecture: String,
    pub vocabulary: usize,
    pub warnings: Vec<String>,
    /// The architecture's keys that were asked for, whether or not the file has them.
    pub keys_read: BTreeSet<String>,
    /// Those in the file that may or may not change the result. The program takes no account of them.
    pub unknown_keys: Vec<String>,
    /// For each layer, the index of its last step and the residual stream after it.
    pub layer_ends: Vec<(usize, Value)>,
}

pub fn describe(file: &ModelFile, options: &Options) -> Result<Model> {
    let build = || {
        let architecture: &str = file.metadata.required("general.architecture")?;
        let (_, describe) = ARCHITECTURES.iter().find(|(name, _)| *name == architecture).with_context(|| {
            let known: Vec<_> = ARCHITECTURES.iter().map(|(name, _)| *name).collect();
            format!("the architecture {architecture:?} is not supported; these are: {}", known.join(", "))
        })?;
        let mut builder = Builder::new(Source::new(file, architecture), options)?;
        describe(&mut builder)?;
        let unknown_keys = leftovers::check(&builder)?;
        let Builder { program, vocabulary, warnings, layer_ends, source, .. } = builder;
        let keys_read = source.keys_read.into_inner();
        anyhow::Ok(Model {
            program,
            architecture: architecture.into(),
            vocabulary,
            warnings,
            keys_read,
            unknown_keys,
            layer_ends,
        })
    };
    build().with_context(|| file.path.display().to_string())
}
