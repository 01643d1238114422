//! A plan as users see it, in the log, in `--dry-run` and in the JSON.

use std::collections::{BTreeSet, HashMap};
use std::fmt;
use std::sync::Arc;

use serde::Serialize;

use super::CPU;
use super::homes::{Homes, step_layers};
use super::layout::{Layout, Problem};
use super::rules::layer_of;
use crate::gguf::{ModelFile, Tensor};

#[derive(Clone, Debug, Serialize)]
pub struct RuleSummary {
    pub rule: String,
    pub device: String,
    /// How many it took.
    pub tensors: usize,
    pub bytes: usize,
    pub layers: BTreeSet<usize>,
    /// The likely reason, if it took nothing.
    pub why_none: Option<String>,
}

#[derive(Clone, Debug, Serialize)]
pub struct DeviceSummary {
    pub name: String,
    pub capacity_bytes: usize,
    /// The tensors that live here. The CPU's stay in the mapped file.
    pub tensors: usize,
    pub tensor_bytes: usize,
    pub layers: BTreeSet<usize>,
    /// Uploaded anew for each wave.
    pub streamed_bytes: usize,
    pub working_bytes: usize,
    /// All that the run allocates here.
    pub allocated_bytes: usize,
}

#[derive(Clone, Debug, Serialize)]
pub struct Summary {
    /// Each tensor's name and its device's. A tensor that several GPUs hold has their names, with commas between.
    pub placement: serde_json::Map<String, serde_json::Value>,
    pub devices: Vec<DeviceSummary>,
    pub rules: Vec<RuleSummary>,
    /// One sentence on how the work is shared.
    pub strategy: String,
    pub waves: usize,
    /// The tokens of the largest wave.
    pub wave_tokens: usize,
    /// What runs in the place of something that was asked for.
    pub notes: Vec<String>,
    pub warnings: Vec<String>,
}

/// A size such as `1.50 GiB`.
pub fn bytes(count: usize) -> String {
    indicatif::BinaryBytes(count as u64).to_string()
}

impl Summary {
    pub(super) fn new(
        problem: &Problem,
        layout: &Layout,
        homes: &Homes,
        file: &ModelFile,
        rules: Vec<RuleSummary>,
    ) -> Self {
        let (program, stations) = (problem.program, &problem.route.stations);
        let device = |capacity: &super::Capacity| DeviceSummary {
            name: capacity.name.clone(),
            capacity_bytes: capacity.bytes,
            tensors: 0,
            tensor_bytes: 0,
            layers: BTreeSet::new(),
            streamed_bytes: 0,
            working_bytes: 0,
            allocated_bytes: 0,
        };
        let mut devices: Vec<_> = problem.devices.iter().map(device).collect();

        // The first step that uses each tensor on a device, and those that it streams.
        let (mut users, mut streamed) = (HashMap::new(), BTreeSet::new());
        for stage in &problem.route.stages {
            for (index, step) in stage.steps.clone().zip(stage.steps(program)) {
                for matrix in step.op.matrices() {
                    users.extend([&matrix.tensor].into_iter().chain(&matrix.scale).map(|t| (Arc::as_ptr(t), index)));
                    if problem.streams(stage.station, &matrix.tensor, index) {
                        streamed.insert((stage.station, Arc::as_ptr(&matrix.tensor), matrix.tensor.size()));
                    }
                }
                let constants = step.op.constants().into_iter().filter_map(|id| program.constants[id.0].tensor());
                users.extend(constants.map(|tensor| (Arc::as_ptr(tensor), index)));
            }
        }
        for step in &program.steps {
            if let crate::program::Op::Embed(embed) = &step.op {
                users.remove(&Arc::as_ptr(&embed.table.tensor));
            }
        }
        for (index, (station, memory)) in stations.iter().zip(&layout.stations).enumerate() {
            for &device in &station.devices {
                devices[device].streamed_bytes = streamed.iter().filter(|own| own.0 == index).map(|own| own.2).sum();
                devices[device].working_bytes = memory.working_bytes();
                devices[device].allocated_bytes = memory.bytes();
            }
        }

        let layers = step_layers(program);
        let holders = |tensor: &Arc<Tensor>| {
            let user = users.get(&Arc::as_ptr(tensor)).copied();
            let home = homes.home(tensor, user.map(|step| layers[step]));
            match user {
                _ if homes.explicit => vec![home],
                Some(step) if (problem.stays)(tensor, step) => stations[0].devices.clone(),
                _ => vec![CPU],
            }
        };
        let mut placement = serde_json::Map::new();
        for tensor in file.tensors() {
            let holders = holders(tensor);
            for &holder in &holders {
                devices[holder].tensors += 1;
                devices[holder].tensor_bytes += tensor.size();
                devices[holder].layers.extend(layer_of(&tensor.name));
            }
            let names: Vec<_> = holders.iter().map(|&holder| devices[holder].name.as_str()).collect();
            placement.insert(tensor.name.clone(), names.join(",").into());
        }
        devices.retain(|device| device.tensors > 0 || device.allocated_bytes > 0);

        let weights = if streamed.is_empty() { "resident weights" } else { "weights streamed from the file" };
        let strategy = match (stations.len(), &stations[0].devices[..]) {
            (1, [CPU]) => "the CPU runs all layers, from the mapped file".to_owned(),
            (1, &[only]) => format!("{} runs all layers, with {weights}", problem.devices[only].name),
            (1, all) => format!("{} devices each take a share through all layers, with {weights}", all.len()),
            (count, _) => format!("waves are pipelined through {count} devices"),
        };
        let unused =
            |rule: &RuleSummary| Some(format!("the rule '{}' took no tensor: {}", rule.rule, rule.why_none.as_ref()?));
        let warnings = rules.iter().filter_map(unused).collect();
        let wave_tokens = layout.waves.iter().map(|wave| problem.samples.rows(wave.samples.clone())).max().unwrap_or(0);
        let (waves, notes) = (layout.waves.len(), homes.notes.clone());
        Self { placement, devices, rules, strategy, waves, wave_tokens, notes, warnings }
    }
}

/// Such as `0-3, 7`.
fn runs(layers: &BTreeSet<usize>) -> String {
    let layers: Vec<_> = layers.iter().collect();
    let run = |run: &[&usize]| match run {
        [first, .., last] => format!("{first}-{last}"),
        _ => run[0].to_string(),
    };
    layers.chunk_by(|&&a, &&b| a + 1 == b).map(run).collect::<Vec<_>>().join(", ")
}

/// The rules and the devices, without the notes and warnings.
impl fmt::Display for Summary {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        for RuleSummary { rule, tensors, bytes: size, layers, .. } in &self.rules {
            let layers = if layers.is_empty() { String::new() } else { format!(", in layers {}", runs(layers)) };
            writeln!(out, "rule '{rule}' took {tensors} tensors, {}{layers}", bytes(*size))?;
        }
        let plural = if self.waves == 1 { "" } else { "s" };
        write!(out, "plan: {}; {} wave{plural} of up to {} tokens", self.strategy, self.waves, self.wave_tokens)?;
        let mut row = |[name, tensors, weights, streamed, working, free, layers]: [&str; 7]| {
            let line =
                format!("{name:<7} {tensors:>7} {weights:>11} {streamed:>11} {working:>11} {free:>11}  {layers}");
            write!(out, "\n  {}", line.trim_end())
        };
        row(["device", "tensors", "weights", "streamed", "working", "available", "layers"])?;
        for device in &self.devices {
            let sizes = [device.tensor_bytes, device.streamed_bytes, device.working_bytes, device.capacity_bytes];
            let [weights, streamed, working, free] = &sizes.map(bytes);
            row([&device.name, &device.tensors.to_string(), weights, streamed, working, free, &runs(&device.layers)])?;
        }
        Ok(())
    }
}
