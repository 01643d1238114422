//! Gives every weight and value of a run its place in a device's memory.
//!
//! A device makes one allocation for each field of [`StationLayout`] and nothing else, so their sum is the true bound.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::ops::{Range, RangeInclusive};
use std::sync::Arc;

use super::route::{Route, Stage, touched};
use super::{CPU, Capacity, Extent, Samples, Wave};
use crate::backend::{ALIGNMENT, Place, Sizes};
use crate::gguf::Tensor;
use crate::program::{ConstantId, Op, Program, RowSet, Value};

/// A stage's ranges of the work buffer.
#[derive(Default)]
pub struct StageLayout {
    /// What [`Samples::cut`] makes micro-batches with.
    pub batch_rows: usize,
    /// Experts or tokens in a slab.
    pub slab: usize,
    /// For each of [`Stage::parts`].
    pub decoded: Vec<Range<usize>>,
    /// The values that live for one micro-batch.
    pub values: HashMap<Value, Range<usize>>,
    /// The rows of an embedding.
    pub looked_up: Range<usize>,
    pub scratch: Range<usize>,
}

/// What one wave keeps on a device.
pub struct SlotLayout {
    pub values: HashMap<Value, Range<usize>>,
    pub bad_rows: Range<usize>,
    pub tables: Range<usize>,
}

/// Bytes on each of a station's devices.
pub struct StationLayout {
    /// The tensors that stay, in the order of first use.
    pub resident: Vec<(Arc<Tensor>, Range<usize>)>,
    pub constants: Vec<(ConstantId, Range<usize>)>,
    pub peaks: usize,
    /// Holds streamed weights from their upload until they are decoded.
    pub ring: usize,
    /// Serves one stage at a time.
    pub work: usize,
    pub slot: SlotLayout,
    pub slots: usize,
}

impl StationLayout {
    pub fn resident_bytes(&self) -> usize {
        self.resident.last().map_or(0, |(_, range)| range.end)
    }

    pub fn constant_bytes(&self) -> usize {
        self.constants.last().map_or(0, |(_, range)| range.end)
    }

    pub fn slot_bytes(&self) -> usize {
        self.slot.tables.end
    }

    /// All but the resident tensors.
    pub fn working_bytes(&self) -> usize {
        self.constant_bytes() + self.peaks + self.ring + self.work + self.slots * self.slot_bytes()
    }

    pub fn bytes(&self) -> usize {
        self.resident_bytes() + self.working_bytes()
    }
}

pub struct Layout {
    pub waves: Vec<Wave>,
    pub stages: Vec<StageLayout>,
    pub stations: Vec<StationLayout>,
}

/// Hands out aligned ranges, one after another.
#[derive(Default)]
struct Cursor(usize);

impl Cursor {
    fn take(&mut self, bytes: usize) -> Range<usize> {
        let start = self.0.next_multiple_of(ALIGNMENT);
        self.0 = start + bytes;
        start..self.0
    }

    /// Places values so that two share bytes only if their lives do not meet.
    fn pack(
        &mut self,
        lives: &BTreeMap<Value, RangeInclusive<usize>>,
        bytes: impl Fn(Value) -> usize,
    ) -> HashMap<Value, Range<usize>> {
        let base = self.take(0).start;
        let mut ordered: Vec<_> = lives.iter().collect();
        ordered.sort_by_key(|(_, life)| (*life.start(), std::cmp::Reverse(*life.end())));
        let (mut placed, mut alive) = (HashMap::new(), Vec::<(Range<usize>, usize)>::new());
        for (&value, life) in ordered {
            alive.retain(|(_, last)| last >= life.start());
            let (size, mut start, mut index) = (bytes(value), base, 0);
            while let Some((taken, _)) = alive.get(index).filter(|(taken, _)| taken.start < start + size) {
                (start, index) = (taken.end.next_multiple_of(ALIGNMENT), index + 1);
            }
            alive.insert(index, (start..start + size, *life.end()));
            placed.insert(value, start..start + size);
            self.0 = self.0.max(start + size);
        }
        placed
    }
}

/// All that a layout depends on, apart from the sizes that are being tried.
#[derive(Clone, Copy)]
pub(super) struct Problem<'a> {
    pub program: &'a Program,
    pub route: &'a Route,
    pub samples: &'a Samples,
    pub devices: &'a [Capacity],
    /// Whether a tensor that this step multiplies stays on the step's device.
    pub stays: &'a dyn Fn(&Tensor, usize) -> bool,
}

impl<'a> Problem<'a> {
    /// The smallest of a station's devices.
    pub fn capacity(&self, station: usize) -> &'a Capacity {
        let devices = self.route.stations[station].devices.iter().map(|&device| &self.devices[device]);
        devices.min_by_key(|device| device.bytes).expect("a station has a device")
    }

    /// Whether this step's device fetches the tensor anew for each wave.
    pub fn streams(&self, station: usize, tensor: &Tensor, step: usize) -> bool {
        self.route.stations[station].devices != [CPU] && !(self.stays)(tensor, step)
    }

    /// A slab, a micro-batch and the ring each get at most one `divisor`th of the memory that the weights leave, or else
    /// their least size.
    pub fn lay_out(&self, waves: Vec<Wave>, divisor: usize) -> Layout {
        let mut stages: Vec<StageLayout> = self.route.stages.iter().map(|_| StageLayout::default()).collect();
        let mut batches = Batches { samples: self.samples, waves: &waves, largest: HashMap::new() };
        let count = self.route.stations.len();
        let stations = (0..count).map(|station| self.station(station, divisor, &mut batches, &mut stages)).collect();
        Layout { waves, stages, stations }
    }

    fn station(
        &self,
        index: usize,
        divisor: usize,
        batches: &mut Batches,
        layouts: &mut [StageLayout],
    ) -> StationLayout {
        let (program, station, capacity) = (self.program, &self.route.stations[index], self.capacity(index));
        let stages = || self.route.stages.iter().enumerate().filter(|(_, stage)| stage.station == index);

        let (mut cursor, mut resident) = (Cursor::default(), Vec::<(Arc<Tensor>, _)>::new());
        let mut seen = BTreeSet::new();
        for step in stages().flat_map(|(_, stage)| stage.steps.clone()).filter(|_| station.devices != [CPU]) {
            for tensor in program.steps[step].op.matrices().into_iter().map(|matrix| &matrix.tensor) {
                if (self.stays)(tensor, step) && seen.insert(Arc::as_ptr(tensor)) {
                    resident.push((tensor.clone(), cursor.take(tensor.size())));
                }
            }
        }
        let share = capacity.bytes.saturating_sub(cursor.0) / divisor;

        let (mut work, mut largest_load, mut cuts) = (0, 0, BTreeSet::new());
        let mut streamed_by_layer = HashMap::<_, usize>::new();
        for (at, stage) in stages() {
            let layout = self.fit_stage(stage, &*capacity.sizes, share, batches);
            let slabs = stage.slabs(program, layout.slab).count();
            for load in stage.loads(program, &(0..layout.slab)) {
                if station.devices != [CPU] && !seen.contains(&Arc::as_ptr(&load.tensor)) {
                    let bytes = load.bytes.len().next_multiple_of(ALIGNMENT);
                    largest_load = largest_load.max(bytes);
                    *streamed_by_layer.entry(stage.steps(program)[0].layer).or_default() += slabs * bytes;
                }
            }
            work = work.max(layout.scratch.end);
            cuts.insert(layout.batch_rows);
            layouts[at] = layout;
        }
        // Two layers in the ring even out the stages that have much to load and those that have much to compute.
        let ring = (2 * streamed_by_layer.into_values().max().unwrap_or(0)).min(share).max(largest_load);

        let (wave, mut cursor) = (batches.largest(usize::MAX), Cursor::default());
        let slot = SlotLayout {
            values: cursor.pack(&station.held, |value| value_bytes(program, &*capacity.sizes, value, wave)),
            bad_rows: cursor.take(wave.rows(RowSet::All) * size_of::<u32>()),
            tables: cursor.take(cuts.len() * wave.tables),
        };
        let slots = if share == 0 { 1 } else { self.route.useful_slots(index).min(batches.waves.len()) };

        let (positions, mut cursor) = (self.samples.positions(), Cursor::default());
        let place = |&id: &ConstantId| (id, cursor.take(program.constants[id.0].count(positions) * size_of::<f32>()));
        let constants = station.constants.iter().map(place).collect();
        StationLayout { resident, constants, peaks: Place::count(program) * size_of::<u64>(), ring, work, slot, slots }
    }

    /// Starts from the sizes at which the device runs best, and halves them until they take no more than `share`.
    fn fit_stage(&self, stage: &Stage, sizes: &dyn Sizes, share: usize, batches: &mut Batches) -> StageLayout {
        let (total, step) = stage.slab_units(self.program);
        let unit = stage.parts(self.program, &(0..step.min(total)));
        let unit_bytes: usize = unit.iter().map(|part| sizes.decoded_bytes(part)).sum();
        let mut units = (sizes.best_slab_bytes().min(share) / unit_bytes.max(1)).clamp(1, total.div_ceil(step));
        let wave_rows = batches.largest(usize::MAX).rows(RowSet::All);
        let mut rows = computed(stage, self.program).map(|op| sizes.best_rows(op)).fold(wave_rows, usize::min).max(1);
        let least_rows = batches.largest(1).rows(RowSet::All);
        loop {
            let even_slab = total.div_ceil(total.div_ceil(units * step)).next_multiple_of(step).min(total);
            let layout = self.stage(stage, sizes, even_slab, rows, batches.largest(rows));
            let batch_bytes = layout.scratch.end - layout.decoded.last().map_or(0, |range| range.end);
            if batch_bytes > share && rows > 1 {
                rows = if rows / 2 < least_rows { 1 } else { rows / 2 };
            } else if layout.scratch.len() > share && units > 1 {
                units /= 2;
            } else {
                return layout;
            }
        }
    }

    fn stage(&self, stage: &Stage, sizes: &dyn Sizes, slab: usize, batch_rows: usize, batch: Extent) -> StageLayout {
        let (program, mut cursor) = (self.program, Cursor::default());
        let decoded =
            stage.parts(program, &(0..slab)).iter().map(|part| cursor.take(sizes.decoded_bytes(part))).collect();
        let held = &self.route.stations[stage.station].held;
        let mut lives = BTreeMap::<_, RangeInclusive<usize>>::new();
        for (index, step) in stage.steps(program).iter().enumerate() {
            for value in touched(step).filter(|value| !held.contains_key(value)) {
                lives.entry(value).and_modify(|life| *life = *life.start()..=index).or_insert(index..=index);
            }
        }
        let values = cursor.pack(&lives, |value| value_bytes(program, sizes, value, batch));
        let rows = batch.rows(RowSet::All).max(batch.rows(RowSet::Scored));
        let embedded = |op: &Op| if let Op::Embed(embed) = op { embed.columns.len() * size_of::<f32>() } else { 0 };
        let looked_up = cursor.take(rows * computed(stage, program).map(embedded).max().unwrap_or(0));
        let scratch = computed(stage, program).map(|op| sizes.scratch_bytes(program, op, rows, slab)).max();
        StageLayout { batch_rows, slab, decoded, values, looked_up, scratch: cursor.take(scratch.unwrap_or(0)) }
    }
}

/// The operations of a stage that its back end sees.
fn computed<'a>(stage: &Stage, program: &'a Program) -> impl Iterator<Item = &'a Op> + use<'a> {
    stage.steps(program).iter().map(|step| &step.op).filter(|op| !matches!(op, Op::Emit(_) | Op::Feed(_)))
}

fn value_bytes(program: &Program, sizes: &dyn Sizes, value: Value, extent: Extent) -> usize {
    let shape = program.shape(value);
    extent.rows(shape.rows) * sizes.row_bytes(shape)
}

/// Remembers the largest micro-batch that each size gives, over all waves.
struct Batches<'a> {
    samples: &'a Samples,
    waves: &'a [Wave],
    largest: HashMap<usize, Extent>,
}

impl Batches<'_> {
    fn largest(&mut self, rows: usize) -> Extent {
        let batches = self.waves.iter().flat_map(|wave| self.samples.cut(wave.samples.clone(), rows));
        *self.largest.entry(rows).or_insert_with(|| self.samples.largest(batches))
    }
}
