//! Decides which device runs each step, and how large waves, micro-batches and slabs are.
//!
//! Planning is a pure function of tensor sizes, sample sizes, device capacities and the user's flags. It opens no device
//! and reads no weight, so a 16-GPU plan can be printed and tested on a laptop. A plan changes how long a run takes,
//! never the order in which anything is summed.

mod fit;
mod homes;
mod layout;
mod route;
mod rules;
mod samples;
mod settings;
mod summary;

use std::ops::Range;
use std::sync::Arc;

use anyhow::{Result, ensure};

pub use fit::{Shortfall, row_operations};
pub use homes::NoSuchDevice;
pub use layout::{Layout, SlotLayout, StageLayout, StationLayout};
pub use route::{Leg, Load, Route, Stage, Station};
pub use rules::{Rule, layer_of};
pub use samples::{Extent, Samples};
pub use settings::{Settings, SplitMode, parse_tensor_split};
pub use summary::{DeviceSummary, RuleSummary, Summary, bytes};

use crate::backend::Sizes;
use crate::gguf::{ModelFile, Tensor};
use crate::program::{Op, Program, Sample, Value};
use homes::Homes;
use layout::Problem;

/// Devices are known by their index among the capacities, and the CPU is the first.
pub const CPU: usize = 0;

/// What the planner knows of a device.
#[derive(Clone)]
pub struct Capacity {
    /// `CPU`, `CUDA0`, …
    pub name: String,
    /// The most that a run may allocate.
    pub bytes: usize,
    /// A GPU does its arithmetic; false for a virtual device that the CPU carries.
    pub gpu: bool,
    pub sizes: Arc<dyn Sizes>,
}

/// Consecutive samples that go through the program together, layer by layer.
#[derive(Clone, Debug)]
pub struct Wave {
    pub samples: Range<usize>,
    /// Which of each station's devices runs it.
    pub lane: usize,
    /// The waves of one round run side by side, and share one reading of the streamed weights.
    pub round: usize,
    /// The number of waves in its round.
    pub peers: usize,
}

pub struct Plan {
    /// The program as it will run. It may have more steps than the given one; values keep their names.
    pub program: Program,
    pub samples: Samples,
    /// All tensors of the model file.
    pub tensors: Vec<Arc<Tensor>>,
    pub route: Route,
    pub layout: Layout,
    pub summary: Summary,
}

/// Plans a run of `program` over `samples`. A plan that cannot fit is a [`Shortfall`].
pub fn plan(
    settings: &Settings,
    devices: &[Capacity],
    file: &ModelFile,
    mut program: Program,
    samples: Vec<Sample>,
) -> Result<Plan> {
    ensure!(!samples.is_empty() && samples.iter().all(|sample| !sample.tokens.is_empty()), "there is nothing to run");
    let homes = Homes::new(settings, devices, file, &program)?;
    let rules = rules::explain(&settings.rules, &homes.taken, file)?;
    let runners = homes.runners(&mut program);
    let mut route = Route::new(&program, &runners);
    let shared = !homes.explicit && !homes.gpus.is_empty();
    if shared {
        route.stations[0].devices = homes.gpus.iter().copied().take(samples.len()).collect();
    }
    let used: Vec<_> = route.stations.iter().map(|station| &devices[station.devices[0]]).collect();
    let samples = Samples::new(samples, &used);
    let rows = samples.rows(0..samples.len());
    ensure!(u32::try_from(rows).is_ok(), "the text has {rows} tokens; the limit is {}", u32::MAX);

    for step in program.steps.iter_mut().filter(|step| matches!(step.op, Op::Product(_))) {
        step.op.tables_mut().into_iter().for_each(|matrix| matrix.rows_served = rows);
    }

    let layers = homes::step_layers(&program);
    let at_home = |tensor: &Tensor, step: usize| homes.home(tensor, Some(layers[step])) != CPU;
    let mut problem = Problem { program: &program, route: &route, samples: &samples, devices, stays: &at_home };
    let mut fit = problem.fit(settings.wave_rows);
    if shared && !fit.as_ref().is_ok_and(|fit| !fit.cramped) {
        let streaming = Problem { stays: &|_, _| false, ..problem };
        let streamed = streaming.fit(settings.wave_rows);
        if streamed.is_ok() || fit.is_err() {
            (problem, fit) = (streaming, streamed);
        }
    }
    let layout = fit?.layout;
    let summary = Summary::new(&problem, &layout, &homes, file, rules);
    Ok(Plan { program, samples, tensors: file.tensors().to_vec(), route, layout, summary })
}

impl Plan {
    pub fn wave_of(&self, sample: usize) -> &Wave {
        &self.layout.waves[self.layout.waves.partition_point(|wave| wave.samples.end <= sample)]
    }

    /// How many numbers a value has for a sample.
    pub fn length(&self, value: Value, sample: usize) -> usize {
        let shape = self.program.shape(value);
        self.samples[sample].rows(shape.rows) * shape.width
    }

    /// The device that runs a step of [`Self::program`] for a sample.
    pub fn device_of(&self, sample: usize, step: usize) -> usize {
        let stage = &self.route.stages[self.route.stages.partition_point(|stage| stage.steps.end <= step)];
        self.route.stations[stage.station].devices[self.wave_of(sample).lane]
    }

    /// The devices that get work.
    pub fn devices(&self) -> impl Iterator<Item = usize> {
        self.route.stations.iter().flat_map(|station| station.devices.iter().copied())
    }

    /// Each stage's share of the arithmetic.
    pub fn stage_shares(&self) -> Vec<f64> {
        let operations = |stage: &Stage| {
            let steps = stage.steps(&self.program).iter();
            steps.map(|step| 1.0 + fit::token_operations(&self.program, step, &self.samples)).sum()
        };
        let stages: Vec<f64> = self.route.stages.iter().map(operations).collect();
        let total: f64 = stages.iter().sum();
        stages.iter().map(|own| own / total).collect()
    }
}
