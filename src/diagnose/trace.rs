//! `--trace`: the range of each layer's values, and how many tokens each expert got.

use std::collections::BTreeMap;
use std::sync::Mutex;

use anyhow::Result;
use serde::Serialize;

use super::Scene;
use crate::backend::{Call, Site};
use crate::engine::{Peak, Tap, Tapped};
use crate::program::Op;

/// Raised when a field changes its meaning or goes away.
const FORMAT: u32 = 1;

/// The file's content.
#[derive(Clone, Debug, Serialize)]
pub struct Trace {
    format: u32,
    /// In the order of execution. The embedding and the head have no number.
    layers: Vec<Layer>,
}

#[derive(Clone, Debug, Default, Serialize)]
struct Layer {
    layer: Option<usize>,
    /// The residual stream after the layer.
    stream: Option<Stream>,
    /// The tokens that were routed to each expert.
    experts: Option<Vec<usize>>,
    ops: Vec<Largest>,
}

/// Of the finite values.
#[derive(Clone, Copy, Debug, Serialize)]
struct Stream {
    min: f32,
    max: f32,
    non_finite: usize,
}

#[derive(Clone, Debug, Serialize)]
struct Largest {
    op: &'static str,
    of: &'static str,
    max: f32,
    chunk: usize,
    token: usize,
}

/// Reads routes and streams back from the devices. Only counts and extremes are kept, so their order does not matter.
#[derive(Default)]
pub struct Tracer(Mutex<BTreeMap<usize, Layer>>);

impl Tracer {
    fn update(&self, layer: usize, change: impl FnOnce(&mut Layer)) {
        change(self.0.lock().expect("nothing panics under this lock").entry(layer).or_default());
    }

    pub fn clear(&self) {
        self.0.lock().expect("nothing panics under this lock").clear();
    }

    pub fn trace(&self, scene: &Scene, peaks: &[Peak]) -> Trace {
        let (seen, steps) = (self.0.lock().expect("nothing panics under this lock"), &scene.plan.program.steps);
        let largest = |peak: &Peak| Largest {
            op: steps[peak.place.step()].name,
            of: if peak.place.site() == Site::Sums { "sums" } else { "output" },
            max: peak.magnitude,
            chunk: (scene.chunk)(peak.sample),
            token: peak.row,
        };
        let layer_of = |peak: &Peak| steps[peak.place.step()].layer;
        let layers = peaks.chunk_by(|a, b| layer_of(a) == layer_of(b)).map(|peaks| {
            let layer = layer_of(&peaks[0]);
            let own = layer.and_then(|layer| seen.get(&layer)).cloned().unwrap_or_default();
            Layer { layer, ops: peaks.iter().map(largest).collect(), ..own }
        });
        Trace { format: FORMAT, layers: layers.collect() }
    }
}

/// Whether the call completes its layer.
fn ends_layer(call: &Call) -> bool {
    let steps = &call.program.steps;
    let mut later = steps[call.step + 1..].iter().take_while(|step| step.layer == steps[call.step].layer);
    later.all(|step| matches!(step.op, Op::Emit(_))) && call.op().slabs().is_none_or(|(all, _)| call.slab.end == all)
}

impl Tap for Tracer {
    fn run(&self, on: Tapped, call: &Call) -> Result<()> {
        on.backend.run(call)?;
        let Some(layer) = call.program.steps[call.step].layer else { return Ok(()) };
        let output = call.op().writes()[0];
        let read = || on.backend.read_values(call.buffer(output), call.shape(output).format);
        if let Op::Route(route) = call.op() {
            let routes = read()?;
            self.update(layer, |own| {
                let counts = own.experts.get_or_insert_with(|| vec![0; call.shape(route.logits).width]);
                for &expert in routes.chunks(2 * route.chosen).flat_map(|row| &row[..route.chosen]) {
                    counts.get_mut(expert as usize).into_iter().for_each(|count| *count += 1);
                }
            });
        } else if ends_layer(call) {
            let values = read()?;
            self.update(layer, |own| {
                let stream =
                    own.stream.get_or_insert(Stream { min: f32::INFINITY, max: -f32::INFINITY, non_finite: 0 });
                for value in values {
                    match value.is_finite() {
                        true => (stream.min, stream.max) = (stream.min.min(value), stream.max.max(value)),
                        false => stream.non_finite += 1,
                    }
                }
            });
        }
        Ok(())
    }
}
