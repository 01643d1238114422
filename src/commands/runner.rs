//! What every command that runs the engine shares: opening devices, planning, and running with all checks on.
//!
//! A run that returns without an error has been through all its samples, and nothing was found wrong with it.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use anyhow::{Result, bail};

use super::Model;
use super::checked::Checked;
use crate::engine::{self, End, Hardware, Machine, Observer, Profiler, Usage};
use crate::placement::{self, CPU, Plan, SplitMode};
use crate::program::{Program, Sample};

/// Where and how to compute. The default is every GPU, or else all cores.
#[derive(Clone, Debug, Default)]
pub struct RunSettings {
    pub hardware: Hardware,
    pub placement: placement::Settings,
}

/// Follows a job, and may stop it. Its methods are called from any thread. `()` does nothing.
pub trait Monitor: Sync {
    /// Setting this flag ends the job within a batch, with the error [`Cancelled`].
    fn cancel_flag(&self) -> Option<&AtomicBool> {
        None
    }

    /// What times every operation of the job, if anything is to.
    fn profiler(&self) -> Option<&Arc<Profiler>> {
        None
    }

    fn planned(&self, _plan: &Plan) {}

    /// The share `done` of a run of the engine is finished.
    fn progress(&self, _done: f64, _activity: &str) {}

    /// The same for work outside the engine, which ends with this error if it has been cancelled.
    fn step(&self, done: f64, activity: &str) -> Result<()> {
        self.progress(done, activity);
        let cancelled = self.cancel_flag().is_some_and(|flag| flag.load(std::sync::atomic::Ordering::Relaxed));
        if cancelled { Err(Cancelled.into()) } else { Ok(()) }
    }

    /// A run of the engine has ended, well or badly.
    fn ran(&self, _report: &RunReport) -> Result<()> {
        Ok(())
    }
}

impl Monitor for () {}

/// What a run showed beside its result.
#[derive(Clone, Debug)]
pub struct RunReport {
    pub usage: Usage,
}

#[derive(Debug, thiserror::Error)]
#[error("interrupted")]
pub struct Cancelled;

pub struct Runner<'a> {
    pub machine: Machine,
    pub settings: &'a RunSettings,
    pub monitor: &'a dyn Monitor,
    /// How many chunks of the text come before a run's first sample, so that messages can number them.
    pub skipped: usize,
}

impl<'a> Runner<'a> {
    /// Finds the devices. Each is opened when it is first used.
    pub fn new(settings: &'a RunSettings, monitor: &'a dyn Monitor) -> Result<Self> {
        let mut machine = Machine::discover(&settings.hardware)?;
        if let Some(profiler) = monitor.profiler() {
            machine.tap(profiler.clone());
        }
        Ok(Self { machine, settings, monitor, skipped: 0 })
    }

    /// Finds and opens the devices, which takes a GPU about half a second, while this thread does `work`.
    pub fn open_during<T>(
        settings: &'a RunSettings,
        monitor: &'a dyn Monitor,
        work: impl FnOnce() -> Result<T>,
    ) -> Result<(Self, T)> {
        std::thread::scope(|scope| {
            let opening = scope.spawn(|| Self::new(settings, monitor).inspect(Self::open_gpus));
            let result = work()?;
            Ok((opening.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))?, result))
        })
    }

    /// A GPU that fails here does so again, with its message, if the plan gives it work.
    fn open_gpus(&self) {
        let (flags, capacities) = (&self.settings.placement, self.machine.capacities());
        let is_named = |name| flags.devices.as_ref().is_none_or(|names| names.contains(name));
        let wanted = (CPU + 1..capacities.len()).filter(|&at| capacities[at].gpu && is_named(&capacities[at].name));
        if flags.split_mode != Some(SplitMode::None) {
            std::thread::scope(|scope| wanted.for_each(|at| drop(scope.spawn(move || self.machine.device(at)))));
        }
    }

    /// Plans a run of `program`, which is the model's own or one made from it, and logs what the user should know.
    pub fn plan(&self, model: &Model, program: Program, samples: Vec<Sample>) -> Result<Plan> {
        let plan = placement::plan(&self.settings.placement, self.machine.capacities(), &model.file, program, samples)?;
        plan.summary.notes.iter().for_each(|note| tracing::info!("{note}"));
        plan.summary.warnings.iter().for_each(|warning| tracing::warn!("{warning}"));
        self.monitor.planned(&plan);
        Ok(plan)
    }

    /// The names of the arithmetics that a plan uses.
    pub fn arithmetic(&self, plan: &Plan) -> String {
        let names = plan.devices().map(|device| self.machine.capacities()[device].sizes.arithmetic());
        Vec::from_iter(names.collect::<std::collections::BTreeSet<_>>()).join(" and ")
    }

    /// Runs a plan for `model`. Progress goes to the monitor, and what the program emits to `observer`.
    pub fn run(&self, _model: &Model, plan: &Plan, observer: &dyn Observer) -> Result<()> {
        let checked = Checked { observer, monitor: self.monitor, layers: plan.program.layers };
        let options = engine::Options { cancel: self.monitor.cancel_flag(), ..Default::default() };
        let outcome = engine::run(&self.machine, plan, &checked, &options)?;
        self.monitor.ran(&RunReport { usage: outcome.usage })?;
        self.monitor.profiler().map_or(Ok(()), |profiler| profiler.measure_peak(&self.machine, plan))?;
        match (outcome.end, outcome.bad.first()) {
            (End::Cancelled, _) => Err(Cancelled.into()),
            (_, Some(bad)) => bail!("a value is not finite in chunk {}", self.skipped + bad.sample + 1),
            _ => Ok(()),
        }
    }
}
