//! Hands waves from worker to worker.
//!
//! A wave takes a slot on each station when it first comes there, and gives it back when it needs nothing more from
//! there. All waves do so in the same order, so one of them can always go on. A worker takes its oldest wave first.

use std::collections::{BTreeMap, HashMap};

use anyhow::Result;

use super::batches::MicroBatch;
use super::halt::{Halt, Monitor};
use super::watch::BadSamples;
use crate::backend::Buffer;
use crate::placement::Plan;

/// A wave's memory on one device.
pub(super) struct Slot {
    pub buffer: Buffer,
    /// The wave as it is cut for each of the station's batch sizes; empty in a slot that has just been taken.
    pub cuts: HashMap<usize, Vec<MicroBatch>>,
}

/// A wave on its way.
pub(super) struct Flight {
    pub wave: usize,
    /// The next one to run.
    pub leg: usize,
    /// By station.
    pub slots: HashMap<usize, Slot>,
    pub bad: BadSamples,
}

#[derive(Default)]
struct Desk {
    waiting: BTreeMap<usize, Flight>,
    free: Vec<Buffer>,
    /// The legs that this device has still to start.
    left: usize,
}

pub(super) struct Schedule<'a> {
    plan: &'a Plan,
    desks: HashMap<usize, Monitor<Desk>>,
}

impl<'a> Schedule<'a> {
    pub fn new(plan: &'a Plan) -> Self {
        let schedule = Self { plan, desks: plan.devices().map(|device| (device, Monitor::default())).collect() };
        for wave in 0..plan.layout.waves.len() {
            plan.route.legs.iter().for_each(|leg| schedule.desk(leg.station, wave).lock().left += 1);
            schedule.pass_on(Flight { wave, leg: 0, slots: HashMap::new(), bad: BadSamples::new() });
        }
        schedule
    }

    fn desk(&self, station: usize, wave: usize) -> &Monitor<Desk> {
        &self.desks[&self.plan.route.stations[station].devices[self.plan.layout.waves[wave].lane]]
    }

    pub fn add_slot(&self, device: usize, buffer: Buffer) {
        self.desks[&device].lock().free.push(buffer);
    }

    /// The next wave for a device, with a slot on it; None when the device has done all its work.
    pub fn take(&self, device: usize, station: usize, halt: &Halt) -> Result<Option<Flight>> {
        self.desks[&device].wait(halt, |desk| {
            if desk.left == 0 {
                return Some(None);
            }
            let can_run = |flight: &&Flight| !desk.free.is_empty() || flight.slots.contains_key(&station);
            let wave = desk.waiting.values().find(can_run)?.wave;
            let mut flight = desk.waiting.remove(&wave)?;
            let new = || Slot { buffer: desk.free.pop().expect("a slot is free"), cuts: HashMap::new() };
            flight.slots.entry(station).or_insert_with(new);
            desk.left -= 1;
            Some(Some(flight))
        })
    }

    /// Gives back the slots for which `done(station)` holds. Their devices must have finished with them.
    pub fn release(&self, flight: &mut Flight, done: impl Fn(usize) -> bool) {
        for (station, slot) in flight.slots.extract_if(|&station, _| done(station)) {
            self.desk(station, flight.wave).update(|desk| desk.free.push(slot.buffer));
        }
    }

    pub fn pass_on(&self, flight: Flight) {
        let desk = self.desk(self.plan.route.legs[flight.leg].station, flight.wave);
        desk.update(|desk| desk.waiting.insert(flight.wave, flight));
    }
}
