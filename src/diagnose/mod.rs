//! Says why a model gives NaN, and whose fault that is.
//!
//! The [`scan`] judges the file. If that is sound, a replay of the failing chunk tells the arithmetic, a device and the
//! model apart. Either ends in a [`Fault`].

mod damage;
mod extremes;
mod fault;
mod overflow;
mod replay;
pub mod scan;
mod trace;
mod verify;
mod witness;

pub(crate) use damage::first_step_with;
pub use fault::{Cause, Fault};
pub use overflow::{Overflow, overflows};
pub(crate) use replay::Replay;
pub use trace::Trace;
pub(crate) use trace::Tracer;
pub(crate) use verify::Verifier;
pub(crate) use witness::Disagreement;

use crate::engine::{Machine, NonFinite};
use crate::gguf::ModelFile;
use crate::placement::Plan;

/// The run that is being explained.
#[derive(Clone, Copy)]
pub struct Scene<'a> {
    pub file: &'a ModelFile,
    pub machine: &'a Machine,
    pub plan: &'a Plan,
    /// What reports call a sample of the plan: its chunk of the text, from 1.
    pub chunk: &'a (dyn Fn(usize) -> usize + Sync),
}

impl Scene<'_> {
    /// A fault at a row of a sample in a step, which does not know its cause yet.
    fn fault_at(&self, sample: usize, step: usize, row: usize) -> Fault {
        let (own, device) = (&self.plan.program.steps[step], self.plan.device_of(sample, step));
        let chunk = (self.chunk)(sample);
        Fault {
            chunk: Some(chunk),
            token: Some(row),
            layer: own.layer,
            op: Some(own.name),
            device: Some(self.machine.capacities()[device].name.clone()),
            model: self.file.path.clone(),
            one_of_many: self.plan.route.stations.iter().any(|station| station.devices.len() > 1),
            headline: format!("first non-finite value in chunk {chunk}, token {row}"),
            ..Fault::default()
        }
    }

    fn fault_of(&self, bad: &NonFinite) -> Fault {
        self.fault_at(bad.sample, bad.place.step(), bad.row)
    }
}

/// `moe.down, layer 41`.
fn place(op: &str, layer: Option<usize>) -> String {
    layer.map_or(op.into(), |layer| format!("{op}, layer {layer}"))
}

/// The first `shown` of `total` items, and how many more there are.
fn list(items: impl Iterator<Item = String>, total: usize, shown: usize, separator: &str) -> String {
    let rest = (total > shown).then(|| format!("and {} more", total - shown));
    items.take(shown).chain(rest).collect::<Vec<_>>().join(separator)
}

/// A magnitude as people read it: whole up to a billion.
fn magnitude(value: f32) -> String {
    if (1e3..1e9).contains(&value) { format!("{value:.0}") } else { format!("{value:.2e}") }
}

/// The largest magnitude that is not NaN.
fn largest(values: &[f32]) -> f32 {
    values.iter().fold(0.0, |top, value| value.abs().max(top))
}
