//! Where each tensor lives and which device runs each step.
//!
//! The first rule that matches a tensor wins; `-ngl` and `-ts` place the rest, exactly as llama.cpp does. Devices are
//! indexes into the capacities.

use std::collections::{HashMap, HashSet};

use anyhow::{Context, Result, ensure};
use clap::ValueEnum;

use super::rules::{first_matches, layer_of};
use super::{CPU, Capacity, Settings, SplitMode, bytes};
use crate::gguf::{ModelFile, Tensor};
use crate::program::{Op, Program};

/// A flag names a device that this machine does not have, or that cannot stand there.
#[derive(Debug, thiserror::Error)]
#[error(transparent)]
pub struct NoSuchDevice(#[from] anyhow::Error);

pub(super) struct Homes {
    /// The GPUs that `-dev`, `-sm` and `-mg` leave.
    pub gpus: Vec<usize>,
    /// For each name that a rule takes, that rule's index.
    pub taken: HashMap<String, usize>,
    pub notes: Vec<String>,
    /// The user says where tensors live.
    pub explicit: bool,
    /// Each rule's device.
    targets: Vec<usize>,
    /// Each layer's device, then the head's.
    layers: Vec<usize>,
    /// The GPU to which layers in host memory are streamed, unless the CPU runs them.
    offload: Option<usize>,
}

impl Homes {
    pub fn new(settings: &Settings, devices: &[Capacity], file: &ModelFile, program: &Program) -> Result<Self> {
        let target = |rule: &super::Rule| find(devices, &rule.device).with_context(|| format!("'{}'", rule.text()));
        let targets = settings.rules.iter().map(target).collect::<Result<_>>().map_err(NoSuchDevice::from)?;
        let mut gpus = chosen_gpus(settings, devices).map_err(NoSuchDevice::from)?;
        let mut notes = notes(settings, devices, &gpus);
        if !settings.explicit() && settings.devices.is_none() {
            // All get the same plan, so one that others have filled would hold back the rest.
            let most = gpus.iter().map(|&gpu| devices[gpu].bytes).max().unwrap_or(0);
            let full = gpus.extract_if(.., |gpu| devices[*gpu].bytes < most / 8).map(|gpu| &devices[gpu]);
            notes.extend(full.map(|gpu| format!("{} is left out, as it has only {} free", gpu.name, bytes(gpu.bytes))));
        }
        let matrices = program.steps.iter().flat_map(|step| step.op.matrices()).map(|matrix| &matrix.tensor);
        let names = file.tensors().iter().chain(matrices).map(|tensor| tensor.name.as_str());
        let taken = first_matches(&settings.rules, names)?;
        let layers = match gpus.first() {
            Some(&first) if !settings.explicit() => vec![first; program.layers + 1],
            _ => split_layers(settings, devices, &gpus, program.layers + 1),
        };
        let offload = gpus.first().copied().filter(|_| !settings.no_op_offload && settings.gpu_layers != Some(0));
        Ok(Self { explicit: settings.explicit(), notes, gpus, taken, targets, layers, offload })
    }

    /// The device whose memory holds a tensor. One outside the repeating layers follows `layer`, or else stays on the host.
    pub fn home(&self, tensor: &Tensor, layer: Option<usize>) -> usize {
        let by_rule = self.taken.get(&tensor.name).map(|&rule| self.targets[rule]);
        let by_layer = || match layer_of(&tensor.name) {
            Some(own) => self.layers[..self.layers.len() - 1].get(own).copied(),
            None => layer.map(|layer| self.layers[layer]),
        };
        by_rule.or_else(by_layer).unwrap_or(CPU)
    }

    fn layer_runner(&self, layer: usize) -> usize {
        if self.layers[layer] == CPU { self.offload.unwrap_or(CPU) } else { self.layers[layer] }
    }

    fn runner(&self, tensor: &Tensor, layer: usize) -> usize {
        match self.home(tensor, Some(layer)) {
            CPU if self.offload.is_some() => self.layer_runner(layer),
            home => home,
        }
    }

    /// Splits the gated products whose matrices lie apart, and gives each step's device.
    pub fn runners(&self, program: &mut Program) -> Vec<usize> {
        let head = program.layers;
        let runner = |tensor: &Tensor| self.runner(tensor, layer_of(&tensor.name).unwrap_or(0).min(head));
        program.split_gated(|gate, up| runner(&gate.tensor) != runner(&up.tensor));
        let mut runners: Vec<usize> = Vec::new();
        for (step, layer) in program.steps.iter().zip(step_layers(program)) {
            let own = self.layer_runner(layer);
            runners.push(match &step.op {
                Op::Product(_) | Op::Score(_) | Op::Contrast(_) => self.runner(&step.op.matrices()[0].tensor, layer),
                Op::Norm(norm) => {
                    let weight = norm.rms.weight.and_then(|id| program.constants[id.0].tensor());
                    weight.map_or(own, |tensor| self.runner(tensor, layer))
                }
                Op::Embed(_) | Op::Feed(_) | Op::Attention(_) | Op::Conv(_) | Op::DeltaNet(_) => own,
                // These cost less than moving their input would.
                _ => runners.last().copied().unwrap_or(own),
            });
        }
        runners
    }
}

/// The layer that each step goes with: the embedding with layer 0, and the head as one past the last.
pub(super) fn step_layers(program: &Program) -> Vec<usize> {
    let embeds = program.steps.iter().filter(|step| matches!(step.op, Op::Embed(_)));
    let embedding: HashSet<_> = embeds.map(|step| step.block).collect();
    let outside = |block| if embedding.contains(&block) { 0 } else { program.layers };
    program.steps.iter().map(|step| step.layer.unwrap_or(outside(step.block))).collect()
}

fn find(devices: &[Capacity], name: &str) -> Result<usize> {
    devices.iter().position(|device| device.name == name).with_context(|| {
        let names: Vec<_> = devices.iter().map(|device| device.name.as_str()).collect();
        let hint = if devices.len() == 1 { " (--virtual-devices N tries a plan without GPUs)" } else { "" };
        format!("there is no device {name:?}; the devices are {}{hint}", names.join(", "))
    })
}

fn chosen_gpus(settings: &Settings, devices: &[Capacity]) -> Result<Vec<usize>> {
    let mut gpus = Vec::new();
    for name in settings.devices.iter().flatten() {
        let device = find(devices, name).context("--device")?;
        ensure!(device != CPU, "--device takes GPUs; for the CPU alone, write --device none");
        ensure!(!gpus.contains(&device), "--device names {name} twice");
        gpus.push(device);
    }
    if settings.devices.is_none() {
        gpus.extend(CPU + 1..devices.len());
    }
    if settings.split_mode != Some(SplitMode::None) || gpus.is_empty() {
        return Ok(gpus);
    }
    let Ok(main) = usize::try_from(settings.main_gpu) else { return Ok(vec![]) };
    ensure!(main < gpus.len(), "--main-gpu is {main}, but the GPUs are numbered 0 to {}", gpus.len() - 1);
    Ok(vec![gpus[main]])
}

/// The arithmetic is llama.cpp's, in F32, because it decides which side of a boundary a layer falls on.
fn split_layers(settings: &Settings, devices: &[Capacity], gpus: &[usize], layers: usize) -> Vec<usize> {
    let mut cuts: Vec<f32> = (0..gpus.len()).map(|at| settings.tensor_split.get(at).copied().unwrap_or(0.0)).collect();
    if cuts.iter().all(|&share| share == 0.0) {
        cuts = gpus.iter().map(|&gpu| (devices[gpu].bytes >> 20).max(1) as f32).collect();
    }
    let mut total = 0.0;
    for cut in &mut cuts {
        total += *cut;
        *cut = total;
    }
    let count = if gpus.is_empty() { 0 } else { settings.gpu_layers.unwrap_or(layers).min(layers) };
    let device = |at: usize| gpus[cuts.iter().take_while(|&&cut| cut / total <= at as f32 / count as f32).count()];
    std::iter::repeat_n(CPU, layers - count).chain((0..count).map(device)).collect()
}

fn notes(settings: &Settings, devices: &[Capacity], gpus: &[usize]) -> Vec<String> {
    let mut notes = Vec::new();
    if devices.len() == 1 && settings.explicit() && !settings.cpu_only() {
        notes.push("there is no GPU, so everything runs on the CPU".to_owned());
    }
    if settings.main_gpu != 0 && settings.split_mode != Some(SplitMode::None) {
        notes.push("--main-gpu has no effect without -sm none".to_owned());
    }
    if settings.no_op_offload && !settings.explicit() && !gpus.is_empty() {
        notes.push("--no-op-offload has no effect unless -ngl, -ot or -cmoe keeps weights in host memory".to_owned());
    }
    if !gpus.is_empty() && settings.tensor_split.iter().skip(gpus.len()).any(|&share| share > 0.0) {
        notes.push(format!(
            "-ts has {} entries, of which only the first {} have a GPU",
            settings.tensor_split.len(),
            gpus.len()
        ));
    }
    let replaced = settings.split_mode.filter(|mode| !matches!(mode, SplitMode::None | SplitMode::Layer));
    if let Some(mode) = replaced.and_then(|mode| mode.to_possible_value()) {
        let instead = match gpus.len() {
            0 => "the CPU runs whole layers",
            _ if settings.explicit() => "layers are split as with -sm layer, and waves are pipelined through them",
            _ => "every GPU takes a share of the text through all layers",
        };
        notes.push(format!("-sm {}: no matrix is cut across devices; in its place, {instead}", mode.get_name()));
    }
    notes
}
