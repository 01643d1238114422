//! The user's placement flags, which have llama.cpp's meaning.

use anyhow::{Context, Result, ensure};

use super::Rule;

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum SplitMode {
    /// One GPU, chosen by --main-gpu
    None,
    /// Whole layers on each GPU
    Layer,
    Row,
    Tensor,
    Graph,
    Attn,
}

/// The default is no flags: every GPU takes a share of the samples through all layers.
#[derive(Clone, Debug, Default)]
pub struct Settings {
    /// `-ngl`; None for `auto`, and `usize::MAX` for `all`.
    pub gpu_layers: Option<usize>,
    /// `-ts`; empty if not given.
    pub tensor_split: Vec<f32>,
    /// `-sm`.
    pub split_mode: Option<SplitMode>,
    /// `-mg`, which indexes `devices`. A negative one is the CPU.
    pub main_gpu: i32,
    /// `-dev`; empty for `none`.
    pub devices: Option<Vec<String>>,
    /// `-ot`, `-cmoe` and `-ncmoe`, in command-line order.
    pub rules: Vec<Rule>,
    /// Weights in host memory are multiplied on the CPU, and not streamed to a GPU.
    pub no_op_offload: bool,
    /// Makes waves smaller than the planner would.
    pub wave_rows: Option<usize>,
}

impl Settings {
    /// No GPU can get work, so none needs to be looked for.
    pub fn cpu_only(&self) -> bool {
        let none = match &self.devices {
            Some(names) => names.is_empty(),
            None => self.gpu_layers == Some(0),
        };
        none && self.rules.iter().all(|rule| rule.device == "CPU")
    }

    /// The user says where tensors live.
    pub(super) fn explicit(&self) -> bool {
        self.gpu_layers.is_some()
            || !self.tensor_split.is_empty()
            || !self.rules.is_empty()
            || self.split_mode == Some(SplitMode::Layer)
    }
}

/// Reads the value of `-ts`.
pub fn parse_tensor_split(text: &str) -> Result<Vec<f32>> {
    let parse = |entry: &str| {
        let share = entry.parse().ok().filter(|share| (0.0..1e30).contains(share));
        share.with_context(|| format!("{entry:?} is not a proportion; write them as in 3,1 or 24/24"))
    };
    let entries = text.split([',', '/']).map(str::trim).filter(|entry| !entry.is_empty());
    let shares = entries.map(parse).collect::<Result<Vec<f32>>>()?;
    ensure!(!shares.is_empty(), "no proportions are given; write them as in 3,1 or 24/24");
    Ok(shares)
}
