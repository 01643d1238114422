//! What every command that runs the engine shares: opening devices, planning, and running with all checks on.
//!
//! A run that returns without an error has been through all its samples, and nothing was found wrong with it.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use anyhow::{Result, ensure};

use super::Model;
use super::checked::Checked;
use super::work::WorkDir;
use crate::diagnose::scan::Finding;
use crate::diagnose::{Disagreement, Overflow, Replay, Scene, Trace, Tracer, Verifier, overflows};
use crate::engine::{self, End, Hardware, Machine, NonFinite, Observer, Profiler, Usage};
use crate::placement::{self, CPU, Plan, SplitMode};
use crate::program::{Program, Sample};

/// Where and how to compute. The default is every GPU, or else all cores.
#[derive(Clone, Debug, Default)]
pub struct RunSettings {
    pub hardware: Hardware,
    pub placement: placement::Settings,
    pub checks: Checks,
}

/// What can be asked for beyond the checks that every run has.
#[derive(Clone, Copy, Debug, Default)]
pub struct Checks {
    /// A fault ends the run only after all sound samples have been scored.
    pub keep_going: bool,
    /// The CPU does some of each device's work again.
    pub verify: bool,
    /// Fills [`RunReport::trace`].
    #[doc(hidden)]
    pub trace: bool,
}

/// Follows a job, and may stop it. Its methods are called from any thread. `()` does nothing.
pub trait Monitor: Sync {
    /// Setting this flag ends the job after the operation in progress, with the error [`Cancelled`].
    fn cancel_flag(&self) -> Option<&AtomicBool> {
        None
    }

    /// Fails with [`Cancelled`] once that flag is set.
    fn goes_on(&self) -> Result<()> {
        ensure!(!self.cancel_flag().is_some_and(|flag| flag.load(Relaxed)), Cancelled);
        Ok(())
    }

    /// What times every operation of the job, if anything is to.
    #[doc(hidden)]
    fn profiler(&self) -> Option<&Arc<Profiler>> {
        None
    }

    /// Where the job keeps its work, and goes on from, if anywhere.
    fn work_dir(&self) -> Option<&WorkDir> {
        None
    }

    #[doc(hidden)]
    fn planned(&self, _plan: &Plan) {}

    /// The share `done` of a run of the engine is finished.
    fn progress(&self, _done: f64, _activity: &str) {}

    /// The same for work outside the engine, which ends with this error if it has been cancelled.
    #[doc(hidden)]
    fn step(&self, done: f64, activity: &str) -> Result<()> {
        self.progress(done, activity);
        self.goes_on()
    }

    /// A run of the engine has ended, well or badly.
    #[doc(hidden)]
    fn ran(&self, _report: &RunReport) -> Result<()> {
        Ok(())
    }
}

impl Monitor for () {}

/// What a run showed beside its result.
#[derive(Clone, Debug)]
pub struct RunReport {
    pub usage: Usage,
    /// Of the weight scan: notes, and any faults.
    pub findings: Vec<Finding>,
    pub overflows: Vec<Overflow>,
    pub trace: Option<Trace>,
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
    verifier: Option<Arc<Verifier>>,
    tracer: Option<Arc<Tracer>>,
}

impl<'a> Runner<'a> {
    /// Finds the devices. Each is opened when it is first used.
    pub fn new(settings: &'a RunSettings, monitor: &'a dyn Monitor) -> Result<Self> {
        Self::on(Machine::discover(&settings.hardware)?, settings, monitor)
    }

    /// The same on given devices. The checks see what the machine's taps make of a call.
    pub fn on(mut machine: Machine, settings: &'a RunSettings, monitor: &'a dyn Monitor) -> Result<Self> {
        if let Some(profiler) = monitor.profiler() {
            machine.tap(profiler.clone());
        }
        let verifier = settings.checks.verify.then(|| Verifier::new(&settings.hardware, machine.capacities()));
        let (verifier, tracer) =
            (verifier.transpose()?.map(Arc::new), settings.checks.trace.then(Arc::<Tracer>::default));
        verifier.iter().for_each(|verifier| machine.tap(verifier.clone()));
        tracer.iter().for_each(|tracer| machine.tap(tracer.clone()));
        Ok(Self { machine, settings, monitor, skipped: 0, verifier, tracer })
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

    /// Runs a plan for `model`. Progress goes to the monitor, and what the program emits to `observer`. Damaged weights,
    /// a non-finite value and a wrong device give the error [`Fault`](crate::diagnose::Fault).
    pub fn run(&self, model: &Model, plan: &Plan, observer: &dyn Observer) -> Result<()> {
        let (monitor, keep_going) = (self.monitor, self.settings.checks.keep_going);
        let chunk = &|sample| self.skipped + sample + 1;
        let scene = Scene { file: &model.file, machine: &self.machine, plan, chunk };
        let checked = Checked::new(observer, monitor, model, plan, keep_going);
        self.tracer.iter().for_each(|tracer| tracer.clear());
        let options = engine::Options { cancel: monitor.cancel_flag(), keep_going, ..Default::default() };
        let outcome = self.run_or_resume(model, plan, &checked, &options);
        let verified = self.verifier.as_ref().map(|verifier| verifier.take_count());
        let outcome = outcome.map_err(|error| match error.downcast_ref::<Disagreement>() {
            Some(disagreement) => disagreement.fault(&scene).into(),
            None => error,
        })?;

        let bad = checked.with_unreported(0..plan.samples.len(), &outcome.bad);
        let findings =
            if outcome.end == End::Cancelled { Vec::new() } else { checked.findings(&scene, bad.first())? };
        let damage = scene.damage(&findings, bad.first());
        // What damaged weights do to magnitudes says nothing about the model.
        let overflows = if damage.is_some() { Vec::new() } else { overflows(&scene, &outcome.peaks, &findings) };
        let trace = self.tracer.as_ref().map(|tracer| tracer.trace(&scene, &outcome.peaks));
        let report = RunReport { usage: outcome.usage, findings, overflows, trace };
        monitor.ran(&report)?;
        monitor.profiler().map_or(Ok(()), |profiler| profiler.measure_peak(&self.machine, plan))?;
        ensure!(outcome.end != End::Cancelled, Cancelled);
        Overflow::warning(&report.overflows).inspect(|warning| tracing::warn!("{warning}"));

        let replay = |&bad: &NonFinite| {
            tracing::info!("chunk {} is not finite; replaying it one operation at a time", chunk(bad.sample));
            let progress = &|done| monitor.step(done, "replaying");
            Replay { scene, hardware: &self.settings.hardware, observer, bad, progress }.verdict()
        };
        let Some(mut fault) = damage.or_else(|| bad.first().map(replay)) else {
            ensure!(outcome.end == End::Finished, "the run was stopped, but the weights read again are sound");
            verified.inspect(|count| tracing::info!("verify: the CPU agrees with {count} sampled operations"));
            return Ok(());
        };
        fault.bad_chunks = keep_going.then(|| bad.iter().map(|bad| chunk(bad.sample)).collect());
        Err(fault.into())
    }
}
