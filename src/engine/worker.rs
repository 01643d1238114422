//! Runs the legs of waves on one device.
//!
//! The host waits for the device only at the end of a layer or a leg, and where a step hands it a value.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};

use super::batches::{self, MicroBatch};
use super::halt::{Halted, lock};
use super::schedule::{Flight, Slot};
use super::supply::Supply;
use super::{End, Exchange, Passed, Run, watch};
use crate::backend::{Buffer, Call, Device, Sizes, Watch};
use crate::placement::StageLayout;
use crate::program::{ConstantId, Op, Value};

pub(super) struct Worker<'a> {
    run: &'a Run<'a>,
    station: usize,
    /// The device's index among the capacities.
    index: usize,
    device: Arc<Device>,
    sizes: Arc<dyn Sizes>,
    supply: Supply<'a>,
    constants: HashMap<ConstantId, Buffer>,
    peaks: Buffer,
    work: Buffer,
    /// The time in legs, without their copies.
    working: Duration,
}

/// What a worker has at the end of a run.
pub(super) struct Report {
    pub device: Arc<Device>,
    pub busy: Duration,
}

impl<'a> Worker<'a> {
    /// Opens the device and makes all its allocations.
    pub fn new(run: &'a Run<'a>, station: usize, index: usize) -> Result<Self> {
        let (plan, device) = (run.plan, run.machine.device(index)?);
        let memory = &plan.layout.stations[station];
        let supply = Supply::new(run, station, device.clone())?;
        let all = device.allocate(memory.constant_bytes())?;
        let mut constants = HashMap::new();
        for (id, range) in &memory.constants {
            let values = plan.program.constants[id.0].values(plan.samples.positions());
            device.write(&all.slice(range.clone()), bytemuck::cast_slice(&values))?;
            constants.insert(*id, all.slice(range.clone()));
        }
        let (peaks, work) = (device.allocate(memory.peaks)?, device.allocate(memory.work)?);
        device.write(&peaks, &vec![0; peaks.size()])?;
        for _ in 0..memory.slots {
            run.schedule.add_slot(index, device.allocate(memory.slot_bytes())?);
        }
        device.warm_up(&plan.program)?;
        let (sizes, working) = (device.sizes(), Duration::ZERO);
        Ok(Self { run, station, index, device, sizes, supply, constants, peaks, work, working })
    }

    /// Works until the device has nothing left to do, or the run is halted.
    pub fn serve(mut self) -> Result<Report> {
        match self.legs() {
            Err(error) if !error.is::<Halted>() => return Err(error),
            _ => {}
        }
        self.share_peaks()?;
        Ok(Report { device: self.device, busy: self.working.saturating_sub(self.supply.starved) })
    }

    fn legs(&mut self) -> Result<()> {
        let Run { plan, schedule, halt, observer, .. } = self.run;
        while let Some(mut flight) = schedule.take(self.index, self.station, halt)? {
            self.leg(&mut flight)?;
            flight.leg += 1;
            if flight.leg < plan.route.legs.len() {
                schedule.pass_on(flight);
            } else {
                let bad: Vec<_> = flight.bad.into_values().collect();
                halt.observed(observer.finished(plan.layout.waves[flight.wave].samples.clone(), &bad))?;
            }
        }
        Ok(())
    }

    fn leg(&mut self, flight: &mut Flight) -> Result<()> {
        let (run, plan, at, here) = (self.run, self.run.plan, flight.leg, self.station);
        let (leg, wave) = (&plan.route.legs[at], &plan.layout.waves[flight.wave]);
        self.supply.begin(leg, wave)?;
        let slot = flight.slots.get_mut(&here).expect("the schedule gives a slot");
        if slot.cuts.is_empty() {
            batches::prepare(plan, here, wave, &self.device, slot)?;
        }
        self.pull(flight)?;
        let done = |station: usize| *plan.route.stations[station].legs.end() == at;
        run.schedule.release(flight, |station| station != here && done(station));

        let start = Instant::now();
        let layer = |stage: usize| plan.route.stages[stage].steps(&plan.program)[0].layer;
        let stages: Vec<_> = leg.stages.clone().collect();
        let result = stages.chunk_by(|&a, &b| layer(a) == layer(b)).try_for_each(|stages| {
            stages.iter().try_for_each(|&stage| self.stage(stage, &flight.slots[&here]))?;
            self.look(flight, plan.route.stages[stages[stages.len() - 1]].steps.end)?;
            run.advance(wave, stages, layer(stages[0]));
            anyhow::Ok(())
        });
        self.working += start.elapsed();
        result.map(|()| run.schedule.release(flight, done))
    }

    /// Copies in the values that the leg needs from other devices.
    fn pull(&self, flight: &Flight) -> Result<()> {
        let plan = self.run.plan;
        let wave = &plan.layout.waves[flight.wave];
        for &(value, station) in &plan.route.legs[flight.leg].pulls {
            let source = self.run.machine.device(plan.route.stations[station].devices[wave.lane])?;
            let shape = plan.program.shape(value);
            let rows = plan.samples.extent(wave.samples.clone()).rows(shape.rows);
            let held = |station: usize, device: &Device| {
                let start = plan.layout.stations[station].slot.values[&value].start;
                flight.slots[&station].buffer.slice(start..start + rows * device.sizes().row_bytes(shape))
            };
            let (from, to) = (held(station, &source), held(self.station, &self.device));
            let copied = self.device.copy_from(&source, &from, &to, shape.format);
            copied.with_context(|| format!("copying from {}", source.name))?;
        }
        Ok(())
    }

    fn share_peaks(&self) -> Result<()> {
        let words: Vec<u64> = watch::read_words(&self.device, &self.peaks)?;
        lock(&self.run.peaks).iter_mut().zip(words).for_each(|(largest, word)| *largest = word.max(*largest));
        Ok(())
    }

    /// Waits for the device to finish the steps before `step`, and sees whether it has met a non-finite value.
    fn look(&self, flight: &mut Flight, step: usize) -> Result<()> {
        let (run, wave) = (self.run, &self.run.plan.layout.waves[flight.wave]);
        let bad_rows = batches::bad_rows(run.plan, self.station, wave, &flight.slots[&self.station].buffer);
        watch::note_bad_rows(&mut flight.bad, run.plan, &wave.samples, &watch::read_words(&self.device, &bad_rows)?);
        lock(&run.bad).extend(&flight.bad);
        self.share_peaks()?;
        if flight.bad.is_empty() {
            let peaks = &|| watch::peaks(run.plan, &lock(&run.peaks));
            return run.halt.observed(run.observer.passed(&Passed { samples: wave.samples.clone(), step, peaks }));
        }
        if run.options.keep_going { Ok(()) } else { Err(run.halt.halt(Ok(End::NonFinite))) }
    }

    fn stage(&mut self, index: usize, slot: &Slot) -> Result<()> {
        let (plan, program) = (self.run.plan, &self.run.plan.program);
        let (stage, layout) = (&plan.route.stages[index], &plan.layout.stages[index]);
        for slab in stage.slabs(program, layout.slab) {
            let places = stage.parts(program, &slab).into_iter().zip(&layout.decoded);
            let decoded: Vec<_> = places
                .map(|(part, room)| self.work.slice(room.start..room.start + self.sizes.decoded_bytes(&part)))
                .collect();
            for load in stage.loads(program, &slab) {
                self.run.halt.check()?;
                self.supply.decode(&load, &decoded)?;
            }
            for batch in slot.cuts[&layout.batch_rows].iter() {
                let mut weights = &decoded[..];
                for step in stage.steps.clone() {
                    self.run.halt.check()?;
                    let own = weights.split_off(..program.steps[step].op.matrices().len()).expect("one for each");
                    self.step(step, layout, slot, batch, own, &slab)?;
                }
            }
            self.supply.end_slab();
        }
        Ok(())
    }

    /// A micro-batch's rows of a value, in the work buffer or in the wave's slot.
    fn buffer(&self, value: Value, layout: &StageLayout, slot: &Slot, batch: &MicroBatch) -> Buffer {
        let plan = self.run.plan;
        let shape = plan.program.shape(value);
        let (buffer, room, first) = match layout.values.get(&value) {
            Some(room) => (&self.work, room, 0),
            None => {
                (&slot.buffer, &plan.layout.stations[self.station].slot.values[&value], batch.before.rows(shape.rows))
            }
        };
        let row_bytes = self.sizes.row_bytes(shape);
        buffer.slice(room.clone()).slice(first * row_bytes..(first + batch.batch.rows(shape.rows)) * row_bytes)
    }

    fn step(
        &self,
        step: usize,
        layout: &StageLayout,
        slot: &Slot,
        micro: &MicroBatch,
        weights: &[Buffer],
        slab: &Range<usize>,
    ) -> Result<()> {
        let Run { plan, observer, halt, .. } = self.run;
        let (program, batch, device) = (&plan.program, &micro.batch, &self.device);
        let op = &program.steps[step].op;
        let touched = op.reads().into_iter().chain(op.writes());
        let values: HashMap<_, _> = touched.map(|value| (value, self.buffer(value, layout, slot, micro))).collect();
        let exchange = |value| Exchange { step, value, samples: micro.samples.clone() };
        let (mut weights, looked_up) = (weights, &mut Vec::new());
        match *op {
            Op::Emit(value) if !observer.wants(&exchange(value)) => return Ok(()),
            Op::Emit(value) => {
                let rows = device.read_values(&values[&value], program.shape(value).format)?;
                return halt.observed(observer.emit(&exchange(value), &rows));
            }
            Op::Feed(value) => {
                let shape = program.shape(value);
                let mut rows = vec![0.0; batch.rows(shape.rows) * shape.width];
                halt.observed(observer.feed(&exchange(value), &mut rows))?;
                return device.write_values(&values[&value], shape.format, &rows);
            }
            Op::Embed(ref embed) => {
                let rows = embed.table.look_up(&batch.distinct_tokens().0, embed.columns.clone());
                looked_up.push(self.work.slice(layout.looked_up.clone()).slice(0..size_of_val(&rows[..])));
                device.write(&looked_up[0], bytemuck::cast_slice(&rows))?;
                weights = looked_up;
            }
            _ if values[&op.writes()[0]].size() == 0 => return Ok(()),
            _ => {}
        }
        let first_row = plan.samples.rows(0..micro.samples.start) as u32;
        device.run(&Call {
            program,
            step,
            batch,
            tables: &micro.tables,
            values: &values,
            constants: &self.constants,
            weights,
            slab: slab.clone(),
            scratch: &self.work.slice(layout.scratch.clone()),
            watch: Watch { peaks: &self.peaks, bad_rows: &micro.bad_rows, first_row },
        })
    }
}
