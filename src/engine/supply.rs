//! Keeps one device supplied with stored weights, ahead of their decoding.
//!
//! Resident tensors are uploaded once. Others pass through a ring, where each takes the place of one that has been
//! decoded. The CPU reads the mapped file, and its ring is only the window of pages that are kept mapped.

use std::collections::{HashMap, VecDeque};
use std::ops::Range;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use memmap2::UncheckedAdvice;

use super::Run;
use super::loader::{Gate, Key, Loader, Target, Ticket, identity};
use crate::backend::{ALIGNMENT, Buffer, Device};
use crate::gguf::Tensor;
use crate::placement::{CPU, Leg, Load, Wave};

const MAPPED_WINDOW_BYTES: usize = 128 << 20;

pub(super) struct Supply<'a> {
    run: &'a Run<'a>,
    loader: &'a Loader,
    device: Arc<Device>,
    resident: HashMap<usize, (Buffer, Ticket)>,
    /// None on the CPU.
    ring: Option<Buffer>,
    /// What the leg needs and has not asked for yet.
    upcoming: VecDeque<(Arc<Tensor>, Range<usize>)>,
    /// Asked for, each with its range of the ring.
    pending: VecDeque<(Range<usize>, Ticket)>,
    /// The loads of the present slab on the CPU, which reads experts where they lie.
    in_use: Vec<(Arc<Tensor>, Range<usize>)>,
    key: Key,
    /// The time for which the device had nothing to do for want of weights.
    pub starved: Duration,
}

impl<'a> Supply<'a> {
    pub fn new(run: &'a Run<'a>, station: usize, device: Arc<Device>) -> Result<Self> {
        let (loader, memory) = (&run.loaders[station], &run.plan.layout.stations[station]);
        let devices = &run.plan.route.stations[station].devices;
        let (all, mut resident) = (device.allocate(memory.resident_bytes())?, HashMap::new());
        let key = Key { round: None, sequence: 0, peers: devices.len() };
        for (sequence, (tensor, range)) in memory.resident.iter().enumerate() {
            let buffer = all.slice(range.clone());
            let target = Target { device: device.clone(), buffer: buffer.clone(), gate: Gate::default() };
            let ticket = loader.upload(Key { sequence, ..key }, tensor, 0..tensor.size(), target);
            resident.insert(identity(tensor), (buffer, ticket));
        }
        let ring = (*devices != [CPU]).then(|| device.allocate(memory.ring)).transpose()?;
        let (upcoming, pending, in_use) = Default::default();
        Ok(Self { run, loader, device, resident, ring, upcoming, pending, in_use, key, starved: Duration::ZERO })
    }

    /// The leg's loads must then be decoded in their order.
    pub fn begin(&mut self, leg: &Leg, wave: &Wave) -> Result<()> {
        let plan = self.run.plan;
        for index in leg.stages.clone() {
            let stage = &plan.route.stages[index];
            let slabs = stage.slabs(&plan.program, plan.layout.stages[index].slab);
            let loads = slabs.flat_map(|slab| stage.loads(&plan.program, &slab));
            let streamed = loads.filter(|load| !self.resident.contains_key(&identity(&load.tensor)));
            self.upcoming.extend(streamed.map(|load| (load.tensor, load.bytes)));
        }
        self.key = Key { round: Some(wave.round), sequence: 0, peers: wave.peers };
        self.ask_ahead()
    }

    /// Decodes each part into its buffer of `decoded`.
    pub fn decode(&mut self, load: &Load, decoded: &[Buffer]) -> Result<()> {
        let resident = self.resident.get(&identity(&load.tensor)).cloned();
        let streamed = resident.is_none();
        let (stored, ticket) = match resident {
            Some((whole, ticket)) => (whole.slice(load.bytes.clone()), ticket),
            None => {
                let (range, ticket) = self.pending.pop_front().context("a load was not asked for")?;
                let stored = match &self.ring {
                    Some(ring) => ring.slice(range),
                    None => self.device.map(&load.tensor).context("cannot map weights")?.slice(load.bytes.clone()),
                };
                (stored, ticket)
            }
        };
        self.wait(&ticket)?;
        for (index, part) in &load.parts {
            let bytes = part.stored_bytes();
            let own = stored.slice(bytes.start - load.bytes.start..bytes.end - load.bytes.start);
            self.device.decode(part, &own, &decoded[*index])?;
        }
        if self.ring.is_none() {
            self.in_use.push((load.tensor.clone(), load.bytes.clone()));
        }
        if streamed { self.ask_ahead() } else { Ok(()) }
    }

    /// The steps that use what has been decoded are done.
    pub fn end_slab(&mut self) {
        self.in_use.drain(..).for_each(|(tensor, bytes)| unmap(&tensor, &bytes));
    }

    fn wait(&mut self, ticket: &Ticket) -> Result<()> {
        if *ticket.lock() > 0 {
            // The device is not idle until its queue has run dry.
            self.device.fence()?()?;
            let start = Instant::now();
            ticket.wait(&self.run.halt, |&mut missing| (missing == 0).then_some(()))?;
            self.starved += start.elapsed();
        }
        Ok(())
    }

    /// Asks for as much as the ring has room for. Queued work may still read that room, so uploads wait for a fence.
    fn ask_ahead(&mut self) -> Result<()> {
        let mut gate = None;
        while let Some(range) = self.upcoming.front().and_then(|(_, bytes)| self.room(bytes.len())) {
            let (tensor, bytes) = self.upcoming.pop_front().expect("it has a front");
            let ticket = match &self.ring {
                None => self.loader.fault_in(&tensor, bytes),
                Some(ring) => {
                    let gate = match &gate {
                        Some(gate) => gate,
                        None => &*gate.insert(Arc::new(Mutex::new(Some(self.device.fence()?)))),
                    };
                    let (device, buffer) = (self.device.clone(), ring.slice(range.clone()));
                    self.key.sequence += 1;
                    self.loader.upload(self.key, &tensor, bytes, Target { device, buffer, gate: gate.clone() })
                }
            };
            self.pending.push_back((range, ticket));
        }
        Ok(())
    }

    fn room(&self, bytes: usize) -> Option<Range<usize>> {
        let (Some((oldest, _)), Some((newest, _))) = (self.pending.front(), self.pending.back()) else {
            return Some(0..bytes);
        };
        let (after, end) =
            (newest.end.next_multiple_of(ALIGNMENT), self.ring.as_ref().map_or(MAPPED_WINDOW_BYTES, Buffer::size));
        let gaps =
            if newest.start < oldest.start { [after..oldest.start, 0..0] } else { [after..end, 0..oldest.start] };
        gaps.into_iter().find(|gap| gap.len() >= bytes).map(|gap| gap.start..gap.start + bytes)
    }
}

/// Takes pages out of this process; the page cache keeps them as long as it has room.
fn unmap(tensor: &Tensor, bytes: &Range<usize>) {
    let (map, start) = (tensor.shard.map(), tensor.extent.start + bytes.start);
    // SAFETY: the mapping is shared and read-only, so a dropped page comes back from the file with the same bytes. If
    // the advice fails, the pages just stay.
    _ = unsafe { map.unchecked_advise_range(UncheckedAdvice::DontNeed, start, bytes.len()) };
}
