//! Prepares a slot for a wave: cuts the wave into micro-batches, and puts their tables on the device.

use std::ops::Range;

use anyhow::Result;

use super::schedule::Slot;
use crate::backend::{ALIGNMENT, Buffer, Device};
use crate::placement::{Extent, Plan, Wave};
use crate::program::{Batch, RowSet};

pub(super) struct MicroBatch {
    pub samples: Range<usize>,
    pub batch: Batch,
    pub tables: Buffer,
    pub bad_rows: Buffer,
    /// The wave's samples before these.
    pub before: Extent,
}

/// The wave's part of a slot's `bad_rows`.
pub(super) fn bad_rows(plan: &Plan, station: usize, wave: &Wave, slot: &Buffer) -> Buffer {
    let start = plan.layout.stations[station].slot.bad_rows.start;
    slot.slice(start..start + plan.samples.rows(wave.samples.clone()) * size_of::<u32>())
}

/// Everything is written here, because a write in the middle of a layer might make the host wait for the device.
pub(super) fn prepare(plan: &Plan, station: usize, wave: &Wave, device: &Device, slot: &mut Slot) -> Result<()> {
    let bad_rows = bad_rows(plan, station, wave, &slot.buffer);
    device.write(&bad_rows, &vec![0; bad_rows.size()])?;
    let room = slot.buffer.slice(plan.layout.stations[station].slot.tables.clone());
    let (sizes, mut all_tables) = (device.sizes(), Vec::new());
    for (stage, layout) in plan.route.stages.iter().zip(&plan.layout.stages) {
        if stage.station != station || slot.cuts.contains_key(&layout.batch_rows) {
            continue;
        }
        let pack = |samples: Range<usize>| {
            let batch = Batch::pack(&plan.samples[samples.clone()]);
            let start = all_tables.len().next_multiple_of(ALIGNMENT);
            all_tables.resize(start, 0);
            all_tables.extend(sizes.batch_tables(&batch));
            let before = plan.samples.extent(wave.samples.start..samples.start);
            let first = before.rows(RowSet::All);
            let bad_rows = bad_rows.slice(first * size_of::<u32>()..(first + batch.tokens.len()) * size_of::<u32>());
            MicroBatch { samples, batch, tables: room.slice(start..all_tables.len()), bad_rows, before }
        };
        let cut = plan.samples.cut(wave.samples.clone(), layout.batch_rows);
        slot.cuts.insert(layout.batch_rows, cut.into_iter().map(pack).collect());
    }
    device.write(&room.slice(0..all_tables.len()), &all_tables)
}
