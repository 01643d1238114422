//! Cuts a program into the stages that a wave passes through, and finds which values outlive a stage or change device.
//!
//! A stage runs as `for slab { decode; for micro-batch { steps } }`. Nothing here depends on sizes.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::ops::{Range, RangeInclusive};
use std::sync::Arc;

use crate::gguf::Tensor;
use crate::program::{ConstantId, Op, Part, Program, Step, Value};

/// Consecutive steps of one block on one station, whose matrices are decoded together.
pub struct Stage {
    pub station: usize,
    pub steps: Range<usize>,
}

/// Consecutive stages on one station, which a wave runs without a break.
pub struct Leg {
    pub station: usize,
    pub stages: Range<usize>,
    /// The values to copy in first, each with the station that has it.
    pub pulls: Vec<(Value, usize)>,
}

/// A part of the program and the devices that run it. Each of them runs all of that part, for its own waves.
pub struct Station {
    pub devices: Vec<usize>,
    pub constants: BTreeSet<ConstantId>,
    /// From the first leg here to the last that runs here or pulls from here. A wave holds a slot for all that time.
    pub legs: RangeInclusive<usize>,
    /// The values that a slot holds, each from one stage to another.
    pub(super) held: BTreeMap<Value, RangeInclusive<usize>>,
}

pub struct Route {
    pub stages: Vec<Stage>,
    pub legs: Vec<Leg>,
    /// In the order of their first legs. All waves take slots in this order, so they cannot block each other for ever.
    pub stations: Vec<Station>,
}

/// Stored bytes that are fetched together, and what is decoded from them.
pub struct Load {
    pub tensor: Arc<Tensor>,
    pub bytes: Range<usize>,
    /// Each with its index among the stage's matrices.
    pub parts: Vec<(usize, Part)>,
}

pub(super) fn touched(step: &Step) -> impl Iterator<Item = Value> {
    step.op.reads().into_iter().chain(step.op.writes())
}

impl Stage {
    pub fn steps<'a>(&self, program: &'a Program) -> &'a [Step] {
        &program.steps[self.steps.clone()]
    }

    /// The number of experts or tokens, and the step at which a slab may start. A dense stage is one slab.
    pub(super) fn slab_units(&self, program: &Program) -> (usize, usize) {
        self.steps(program)[0].op.slabs().unwrap_or((1, 1))
    }

    pub fn slabs(&self, program: &Program, size: usize) -> impl Iterator<Item = Range<usize>> + use<> {
        let total = self.slab_units(program).0;
        (0..total).step_by(size).map(move |start| start..total.min(start + size))
    }

    /// What a slab takes of each matrix, in the order of the steps.
    pub fn parts(&self, program: &Program, slab: &Range<usize>) -> Vec<Part> {
        let ops = self.steps(program).iter().map(|step| &step.op);
        ops.flat_map(|op| op.matrices().into_iter().map(|matrix| op.part(matrix, slab))).collect()
    }

    /// The same by tensor, so that matrices which share one fetch it once.
    pub fn loads(&self, program: &Program, slab: &Range<usize>) -> Vec<Load> {
        let mut loads: Vec<Load> = Vec::new();
        for (index, part) in self.parts(program, slab).into_iter().enumerate() {
            let bytes = part.stored_bytes();
            match loads.iter_mut().find(|load| Arc::ptr_eq(&load.tensor, &part.matrix.tensor)) {
                Some(load) => {
                    load.bytes = load.bytes.start.min(bytes.start)..load.bytes.end.max(bytes.end);
                    load.parts.push((index, part));
                }
                None => loads.push(Load { tensor: part.matrix.tensor.clone(), bytes, parts: vec![(index, part)] }),
            }
        }
        loads
    }
}

/// Whether `step` can join the stage that `stage` begins.
fn continues(stage: &[Step], step: &Step) -> bool {
    let last = &stage[stage.len() - 1];
    match (&last.op, &step.op) {
        _ if (last.block, last.layer) != (step.block, step.layer) => false,
        // A slab's down product needs only the slots that the same slab has just written.
        (Op::Product(up), Op::Product(down)) if up.routing.is_some() && down.routing.is_some() => {
            let routes = |product: &crate::program::Product| product.routing.map(|routing| routing.routes);
            !up.accumulate && down.accumulate && down.input == up.output && routes(up) == routes(down)
        }
        (last, next) => last.slabs().is_none() && next.slabs().is_none(),
    }
}

impl Route {
    /// `runners` has each step's device.
    pub(super) fn new(program: &Program, runners: &[usize]) -> Self {
        let mut route = Self { stages: vec![], legs: vec![], stations: vec![] };
        for (index, (step, &device)) in program.steps.iter().zip(runners).enumerate() {
            let station = route.station_of(device);
            route.stations[station].constants.extend(step.op.constants());
            match route.stages.last_mut() {
                Some(last) if last.station == station && continues(last.steps(program), step) => last.steps.end += 1,
                _ => route.push_stage(Stage { station, steps: index..index + 1 }),
            }
        }
        route.follow_values(program);
        route
    }

    fn station_of(&mut self, device: usize) -> usize {
        self.stations.iter().position(|station| station.devices == [device]).unwrap_or_else(|| {
            let legs = self.legs.len()..=self.legs.len();
            self.stations.push(Station { devices: vec![device], constants: [].into(), legs, held: [].into() });
            self.stations.len() - 1
        })
    }

    fn push_stage(&mut self, stage: Stage) {
        let index = self.stages.len();
        match self.legs.last_mut() {
            Some(leg) if leg.station == stage.station => leg.stages.end += 1,
            _ => self.legs.push(Leg { station: stage.station, stages: index..index + 1, pulls: vec![] }),
        }
        self.stages.push(stage);
    }

    fn follow_values(&mut self, program: &Program) {
        let (mut first_stage, mut crossing) = (HashMap::new(), BTreeSet::new());
        for (index, stage) in self.stages.iter().enumerate() {
            let values = stage.steps(program).iter().flat_map(touched);
            crossing.extend(values.filter(|&value| *first_stage.entry(value).or_insert(index) != index));
        }
        let hold = |station: &mut Station, value: Value, leg: usize, stage: usize| {
            let span = station.held.entry(value).or_insert(stage..=stage);
            *span = stage.min(*span.start())..=stage.max(*span.end());
            station.legs = *station.legs.start()..=leg;
        };
        // The stations that have each value's latest content, its writer first.
        let mut current: HashMap<Value, Vec<usize>> = HashMap::new();
        for (at, leg) in self.legs.iter_mut().enumerate() {
            self.stations[leg.station].legs = *self.stations[leg.station].legs.start()..=at;
            for stage in leg.stages.clone() {
                for step in self.stages[stage].steps(program) {
                    for value in step.op.reads() {
                        let holders = current.get_mut(&value).expect("a value is written before it is read");
                        if !holders.contains(&leg.station) {
                            leg.pulls.push((value, holders[0]));
                            hold(&mut self.stations[holders[0]], value, at, leg.stages.start);
                            hold(&mut self.stations[leg.station], value, at, leg.stages.start);
                            holders.push(leg.station);
                        }
                    }
                    current.extend(step.op.writes().into_iter().map(|value| (value, vec![leg.station])));
                    for value in touched(step).filter(|value| crossing.contains(value)) {
                        hold(&mut self.stations[leg.station], value, at, stage);
                    }
                }
            }
        }
    }

    /// How many waves a station must hold so that all the stations which they visit meanwhile have work.
    pub(super) fn useful_slots(&self, station: usize) -> usize {
        let legs = &self.legs[self.stations[station].legs.clone()];
        let visited: BTreeSet<_> = legs.iter().map(|leg| leg.station).collect();
        if self.stations.len() == 1 { 1 } else { visited.len() + 1 }
    }
}
