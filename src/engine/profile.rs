//! `--profile`: the time of each operation, with its rate beside the machine's.
//!
//! It waits for the device after every call, so a profiled run on a GPU is slower than a plain one, and has the same bits.

use std::collections::HashMap;
use std::fmt;
use std::sync::{Mutex, OnceLock};
use std::time::Instant;

use anyhow::Result;
use serde::Serialize;

use super::halt::lock;
use super::yardstick::Yardstick;
use super::{Machine, Tap, Tapped};
use crate::backend::{Buffer, Call};
use crate::placement::{Plan, row_operations};
use crate::program::{Op, Part};

/// What some calls did.
#[derive(Clone, Copy, Debug, Default, Serialize)]
pub struct Work {
    /// Multiplications and additions; 0 for what is bound by memory.
    pub operations: f64,
    /// Read plus written, each byte once.
    pub bytes: f64,
}

impl Work {
    /// A slab of experts counts as its even share, as the routes are on the device.
    pub fn of(call: &Call) -> Self {
        let (op, step) = (call.op(), &call.program.steps[call.step]);
        let (rows, width) = (call.rows(op.writes()[0]) as f64, |value| call.shape(value).width);
        let share = op.slabs().map_or(1.0, |(total, _)| call.slab.len() as f64 / total as f64);
        let operations = match op {
            Op::Attention(op) => {
                let positions = call.batch.sequences.iter().flat_map(|own| own.prefix.len()..own.length());
                let pairs: usize = positions.map(|position| op.window.unwrap_or(usize::MAX).min(position + 1)).sum();
                2.0 * pairs as f64 * (width(op.queries) + width(op.output)) as f64
            }
            // The decay of the state, its two products, and its update.
            Op::DeltaNet(op) => 7.0 * rows * (op.value_heads * op.head_size * op.head_size) as f64,
            _ => row_operations(step) * rows * share,
        };
        let values: usize = op.reads().into_iter().chain(op.writes()).map(|value| call.buffer(value).size()).sum();
        Self { operations, bytes: values as f64 * share + call.weights.iter().map(Buffer::size).sum::<usize>() as f64 }
    }
}

#[derive(Clone, Debug, Default, Serialize)]
pub struct Line {
    pub name: String,
    pub calls: usize,
    /// Summed over all devices.
    pub seconds: f64,
    #[serde(flatten)]
    pub work: Work,
}

/// Give it to [`Machine::tap`] before a run.
#[derive(Default)]
pub struct Profiler {
    lines: Mutex<HashMap<String, Line>>,
    /// With the seconds that measuring it took.
    peak: OnceLock<(Yardstick, f64)>,
}

const UPLOAD: &str = "upload";

impl Profiler {
    fn time<T>(&self, name: &str, work: Work, call: impl FnOnce() -> Result<T>) -> Result<T> {
        let start = Instant::now();
        let result = call()?;
        let (seconds, mut lines) = (start.elapsed().as_secs_f64(), lock(&self.lines));
        let line = lines.entry(name.to_owned()).or_insert_with(|| Line { name: name.to_owned(), ..Line::default() });
        line.calls += 1;
        line.seconds += seconds;
        line.work.operations += work.operations;
        line.work.bytes += work.bytes;
        Ok(result)
    }

    fn time_queued(&self, on: Tapped, name: &str, work: Work, call: impl FnOnce() -> Result<()>) -> Result<()> {
        on.backend.fence()?()?;
        self.time(name, work, || call().and_then(|()| on.backend.fence()?()))
    }

    /// Call it after a run. The first call takes a moment to measure the machine.
    pub fn measure_peak(&self, machine: &Machine, plan: &Plan) -> Result<()> {
        if self.peak.get().is_some() {
            return Ok(());
        }
        let (start, is_gpu) = (Instant::now(), |device: &usize| machine.capacities()[*device].gpu);
        let peak = match plan.devices().find(is_gpu) {
            Some(gpu) => {
                let rate = |line: &Line| line.work.operations / line.seconds;
                let fastest = lock(&self.lines).values().map(rate).fold(0.0, f64::max);
                Yardstick::of_gpu(&*machine.device(gpu)?, fastest)?
            }
            None => Yardstick::of_cpu(machine.threads),
        };
        self.peak.get_or_init(|| (peak, start.elapsed().as_secs_f64()));
        Ok(())
    }

    /// All runs so far. `phases` are the caller's own.
    pub fn profile(&self, mut phases: Vec<Phase>) -> Profile {
        let mut operations: Vec<_> = lock(&self.lines).values().cloned().collect();
        operations.sort_by(|a, b| b.seconds.total_cmp(&a.seconds));
        phases.extend(self.peak.get().map(|&(_, seconds)| Phase { name: "of it, measuring the peak".into(), seconds }));
        Profile { phases, operations, peak: self.peak.get().map(|&(peak, _)| peak) }
    }
}

fn moving(bytes: usize) -> Work {
    Work { operations: 0.0, bytes: bytes as f64 }
}

impl Tap for Profiler {
    fn upload(&self, on: Tapped, to: &Buffer, bytes: &[u8]) -> Result<()> {
        self.time(UPLOAD, moving(bytes.len()), || on.backend.upload(to, bytes))
    }

    fn copy(&self, on: Tapped, from: &Buffer, to: &Buffer) -> Result<bool> {
        self.time("copy between devices", moving(to.size()), || on.backend.copy(from, to))
    }

    fn decode(&self, on: Tapped, part: &Part, stored: &Buffer, to: &Buffer) -> Result<()> {
        let name = format!("decode {}", part.matrix.tensor.kind.name);
        self.time_queued(on, &name, moving(stored.size() + to.size()), || on.backend.decode(part, stored, to))
    }

    fn run(&self, on: Tapped, call: &Call) -> Result<()> {
        self.time_queued(on, call.program.steps[call.step].name, Work::of(call), || on.backend.run(call))
    }
}

#[derive(Clone, Debug, Serialize)]
pub struct Phase {
    pub name: String,
    pub seconds: f64,
}

#[derive(Clone, Debug, Serialize)]
pub struct Profile {
    pub phases: Vec<Phase>,
    /// The slowest first.
    pub operations: Vec<Line>,
    /// None if the engine has not run.
    pub peak: Option<Yardstick>,
}

impl fmt::Display for Profile {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        write!(out, "{:<29} {:>11}", "phase", "time")?;
        for Phase { name, seconds } in &self.phases {
            write!(out, "\n{name:<29} {seconds:>9.3} s")?;
        }
        let Some(Yardstick { operations_per_second, bytes_per_second, method }) = self.peak else { return Ok(()) };
        let total: f64 = self.operations.iter().filter(|line| line.name != UPLOAD).map(|line| line.seconds).sum();
        writeln!(
            out,
            "\n{:<22} {:>6} {:>11} {:>6} {:>16} {:>8}",
            "operation", "calls", "time", "share", "rate", "of peak"
        )?;
        for Line { name, calls, seconds, work } in &self.operations {
            let (rate, unit, peak) = if work.operations > 0.0 {
                (work.operations / seconds, "GFLOP/s", operations_per_second)
            } else {
                (work.bytes / seconds, "GB/s", bytes_per_second)
            };
            let (share, giga, of_peak) = (100.0 * seconds / total, rate / 1e9, 100.0 * rate / peak);
            write!(out, "{name:<22} {calls:>6} {seconds:>9.3} s ")?;
            if name == UPLOAD {
                writeln!(out, "{:>6} {giga:>8.1} {unit} a thread, beside the rest", "")?;
            } else {
                writeln!(out, "{share:>5.1}% {giga:>8.1} {unit:<7} {of_peak:>7.0}%")?;
            }
        }
        writeln!(out, "{:<29} {total:>9.3} s", "all operations")?;
        write!(
            out,
            "peak: {:.0} GFLOP/s and {:.1} GB/s ({method})",
            operations_per_second / 1e9,
            bytes_per_second / 1e9
        )
    }
}
