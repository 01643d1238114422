//! Reads what the devices noticed while they ran: non-finite values and the largest magnitudes.

use std::collections::BTreeMap;
use std::ops::Range;

use anyhow::Result;

use crate::backend::{Buffer, Device, Place};
use crate::placement::Plan;

/// The first place at which a sample was not finite, and the first such row there.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct NonFinite {
    pub sample: usize,
    pub place: Place,
    /// Among the sample's tokens.
    pub row: usize,
    /// Indexes [`Machine::capacities`](super::Machine::capacities).
    pub device: usize,
}

/// The largest finite magnitude at a place, and the first row that has it.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Peak {
    pub place: Place,
    pub magnitude: f32,
    pub sample: usize,
    pub row: usize,
}

/// By sample.
pub(super) type BadSamples = BTreeMap<usize, NonFinite>;

pub(super) fn read_words<T: bytemuck::Pod>(device: &Device, buffer: &Buffer) -> Result<Vec<T>> {
    let mut words = vec![T::zeroed(); buffer.size() / size_of::<T>()];
    device.read(buffer, bytemuck::cast_slice_mut(&mut words))?;
    Ok(words)
}

/// Adds what the `bad_rows` of a wave's samples say.
pub(super) fn note_bad_rows(bad: &mut BadSamples, plan: &Plan, samples: &Range<usize>, bad_rows: &[u32]) {
    let first_row = plan.samples.rows(0..samples.start);
    for (row, &word) in bad_rows.iter().enumerate().filter(|(_, word)| **word != 0) {
        let (place, (sample, row)) = (Place(!word), plan.samples.locate(first_row + row));
        let found = NonFinite { sample, place, row, device: plan.device_of(sample, place.step()) };
        bad.entry(sample).and_modify(|known| *known = found.min(*known)).or_insert(found);
    }
}

/// What the words of a `peaks` buffer say. A place that saw only zeros, or nothing, is left out.
pub(super) fn peaks(plan: &Plan, words: &[u64]) -> Vec<Peak> {
    let peak = |place: usize| {
        let word = Some(words[place]).filter(|word| word >> 32 != 0)?;
        let (sample, row) = plan.samples.locate(!(word as u32) as usize);
        Some(Peak { place: Place(place as u32), magnitude: f32::from_bits((word >> 32) as u32), sample, row })
    };
    (0..Place::count(&plan.program)).filter_map(peak).collect()
}
