//! Runs a plan: the one engine of every command.
//!
//! The order is layer-major. A wave of samples goes through one stage at a time, so each weight is fetched and decoded
//! once a wave, and only the weights of about one layer need to be on a device. Each device has a worker, and each
//! station a loader that reads ahead of it.
//!
//! The engine only moves bytes and orders calls, so a sample's result has the same bits under any plan on one kind of device.

mod batches;
mod halt;
mod loader;
mod machine;
mod observer;
mod profile;
mod schedule;
mod share;
mod supply;
mod tap;
mod watch;
mod worker;
mod yardstick;

use std::collections::HashSet;
use std::fmt;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::time::Instant;

use anyhow::Result;
use serde::Serialize;

pub use machine::{Hardware, Machine, Opener, VirtualDevices};
pub use observer::{Exchange, Observer, Passed, Progress, Stop};
pub use profile::{Phase, Profile, Profiler, Work};
pub use share::Share;
pub use tap::{Tap, Tapped};
pub use watch::{NonFinite, Peak};

use crate::backend::Place;
use crate::gguf::{Tensor, check_unchanged};
use crate::placement::{Plan, Wave, bytes};
use halt::Halt;
pub(crate) use halt::lock;
use loader::{Loader, Shown, identity};
use schedule::Schedule;
use worker::{Report, Worker};

/// More threads read no faster than a GPU's link takes the bytes.
const READING_THREADS: usize = 12;

/// Fills a buffer from a byte of a tensor on.
pub type Reader = dyn Fn(&Tensor, usize, &mut [u8]) -> Result<()> + Sync;

#[derive(Clone, Copy)]
pub struct Options<'a> {
    /// Goes on after a non-finite value.
    pub keep_going: bool,
    /// Read between operations.
    pub cancel: Option<&'a AtomicBool>,
    /// Where the weights that are uploaded come from.
    pub read: &'a Reader,
}

impl Default for Options<'_> {
    fn default() -> Self {
        Self { keep_going: false, cancel: None, read: &Tensor::read_at }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum End {
    /// Every sample has been through the program.
    Finished,
    Cancelled,
    /// By an observer's [`Stop`].
    Stopped,
    /// Stopped at the end of the layer in which a value was not finite.
    NonFinite,
}

#[derive(Debug)]
#[must_use = "a run may have ended early"]
pub struct Outcome {
    pub end: End,
    /// The samples that were seen to be not finite, in order.
    pub bad: Vec<NonFinite>,
    /// In the order of their places.
    pub peaks: Vec<Peak>,
    pub usage: Usage,
}

#[derive(Clone, Debug, Default, Serialize)]
pub struct Usage {
    pub seconds: f64,
    /// Of the model's files.
    pub bytes_read: usize,
    pub devices: Vec<DeviceUsage>,
}

#[derive(Clone, Debug, Serialize)]
pub struct DeviceUsage {
    pub name: String,
    /// The part of the run in which it decoded or computed.
    pub busy_share: f64,
    pub peak_bytes: usize,
}

/// What the threads of a run share.
struct Run<'a> {
    machine: &'a Machine,
    plan: &'a Plan,
    observer: &'a dyn Observer,
    options: Options<'a>,
    halt: Halt<'a>,
    schedule: Schedule<'a>,
    /// By station.
    loaders: Vec<Loader>,
    shown: Shown,
    bytes_read: AtomicUsize,
    bad: Mutex<watch::BadSamples>,
    /// The largest of all devices' words, for each place.
    peaks: Mutex<Vec<u64>>,
    stage_shares: Vec<f64>,
    fraction: Mutex<f64>,
}

/// Runs a plan that was made from this machine's capacities. An error of a device begins with its name.
pub fn run(machine: &Machine, plan: &Plan, observer: &dyn Observer, options: &Options) -> Result<Outcome> {
    machine.check_carrier(plan)?;
    let (start, stations) = (Instant::now(), &plan.route.stations);
    let threads = machine.threads.min(READING_THREADS).div_ceil(stations.len()).max(2);
    let run = Run {
        machine,
        plan,
        observer,
        options: *options,
        halt: Halt::new(options.cancel),
        schedule: Schedule::new(plan),
        loaders: stations.iter().map(|station| Loader::new(station.devices.len(), threads)).collect(),
        shown: if observer.wants_weights() { Shown::nothing_of(&plan.tensors) } else { Shown::default() },
        bytes_read: AtomicUsize::new(0),
        bad: Mutex::default(),
        peaks: Mutex::new(vec![0; Place::count(&plan.program)]),
        stage_shares: plan.stage_shares(),
        fraction: Mutex::new(0.0),
    };
    let reports = run.work();
    let (seconds, end) = (start.elapsed().as_secs_f64(), run.halt.end()?);
    if end == End::Finished {
        check_unchanged(plan.program.tensors())?;
    }
    let usage = |Report { device, busy }: &Report| DeviceUsage {
        name: device.name.clone(),
        busy_share: busy.as_secs_f64() / seconds,
        peak_bytes: device.peak_bytes(),
    };
    let usage =
        Usage { seconds, bytes_read: run.bytes_read.into_inner(), devices: reports.iter().map(usage).collect() };
    let peaks = watch::peaks(plan, &lock(&run.peaks));
    let bad = lock(&run.bad).values().copied().collect();
    Ok(Outcome { end, bad, peaks, usage })
}

impl Run<'_> {
    /// Starts all threads and waits for them. Their errors are in `halt`.
    fn work(&self) -> Vec<Report> {
        let (plan, halt) = (self.plan, &self.halt);
        let name = |device: usize| &self.machine.capacities()[device].name;
        let matrices = plan.program.steps.iter().flat_map(|step| step.op.matrices());
        let loaded: HashSet<_> = matrices.map(|matrix| identity(&matrix.tensor)).collect();
        let (loaded, others): (Vec<_>, Vec<_>) = plan.tensors.iter().partition(|own| loaded.contains(&identity(own)));
        others.into_iter().for_each(|tensor| self.loaders[0].show_rest(&self.shown, tensor));
        std::thread::scope(|scope| {
            let mut workers = Vec::new();
            for (index, (station, loader)) in plan.route.stations.iter().zip(&self.loaders).enumerate() {
                for thread in 0..loader.threads {
                    self.spawn(scope, name(station.devices[0]), move || loader.serve(self, thread));
                }
                for &device in &station.devices {
                    let serve = move || Worker::new(self, index, device)?.serve();
                    workers.extend(self.spawn(scope, name(device), serve).map(|worker| (device, worker)));
                }
            }
            workers.sort_by_key(|(device, _)| *device);
            let reports = workers.into_iter().filter_map(|(_, worker)| worker.join().ok().flatten()).collect();
            if halt.check().is_ok() {
                loaded.into_iter().for_each(|tensor| self.loaders[0].show_rest(&self.shown, tensor));
            }
            self.loaders.iter().for_each(Loader::close);
            reports
        })
    }

    fn spawn<'scope, T: Send + 'scope>(
        &'scope self,
        scope: &'scope std::thread::Scope<'scope, '_>,
        device: &'scope str,
        work: impl FnOnce() -> Result<T> + Send + 'scope,
    ) -> Option<std::thread::ScopedJoinHandle<'scope, Option<T>>> {
        let builder = std::thread::Builder::new().name(device.to_owned());
        let spawned = builder.spawn_scoped(scope, move || self.halt.guard(device, work).ok());
        self.halt.guard(device, || Ok(spawned?)).ok()
    }

    /// Reports that a wave has been through these stages.
    fn advance(&self, wave: &Wave, stages: &[usize], layer: Option<usize>) {
        let samples = &self.plan.samples;
        let rows = samples.rows(wave.samples.clone()) as f64 / samples.rows(0..samples.len()) as f64;
        let mut fraction = lock(&self.fraction);
        *fraction += rows * stages.iter().map(|&stage| self.stage_shares[stage]).sum::<f64>();
        self.observer.progress(Progress { fraction: fraction.min(1.0), layer });
    }
}

impl Usage {
    /// Takes in a run that came after this one.
    pub fn add(&mut self, later: &Self) {
        let seconds = self.seconds + later.seconds;
        self.devices.iter_mut().for_each(|device| device.busy_share *= self.seconds / seconds);
        for device in &later.devices {
            let busy_share = device.busy_share * later.seconds / seconds;
            match self.devices.iter_mut().find(|own| own.name == device.name) {
                Some(own) => (own.busy_share, own.peak_bytes) = (own.busy_share + busy_share, device.peak_bytes),
                None => self.devices.push(DeviceUsage { busy_share, ..device.clone() }),
            }
        }
        (self.seconds, self.bytes_read) = (seconds, self.bytes_read + later.bytes_read);
    }
}

/// One line for each device, and one for the file.
impl fmt::Display for Usage {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        for DeviceUsage { name, busy_share, peak_bytes } in &self.devices {
            writeln!(out, "{name}: busy {:.0}% of the time, peak memory {}", 100.0 * busy_share, bytes(*peak_bytes))?;
        }
        write!(out, "read {} of weights in a run of {:.2} s", bytes(self.bytes_read), self.seconds)
    }
}
