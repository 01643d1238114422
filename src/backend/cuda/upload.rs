//! Moves weights to a GPU beside its queue, through pinned memory.
//!
//! Each caller borrows a lane: a stream and two slots, one of which is filled while the other is on its way. There are
//! as many lanes as there have been callers at one time.

use std::sync::Mutex;

use anyhow::Result;

use super::driver::{Context, Event, PinnedMemory, Region, Stream};

const SLOT_BYTES: usize = 4 << 20;

struct Lane {
    stream: Stream,
    slots: PinnedMemory,
}

#[derive(Default)]
pub struct Uploader {
    idle: Mutex<Vec<Lane>>,
}

impl Uploader {
    /// `fill(offset, slot)` gives the bytes of `to` from `offset` on.
    pub fn upload(&self, context: Context, to: Region, fill: impl FnMut(usize, &mut [u8]) -> Result<()>) -> Result<()> {
        let idle = self.idle.lock().unwrap().pop();
        let mut lane = match idle {
            Some(lane) => lane,
            None => Lane { stream: Stream::new(context)?, slots: PinnedMemory::new(context, 2 * SLOT_BYTES)? },
        };
        let sent = lane.send(to, fill);
        // Also after a failure, so that no copy outlives its slot or its target.
        let arrived = lane.stream.wait();
        self.idle.lock().unwrap().push(lane);
        sent.and(arrived)
    }
}

impl Lane {
    fn send(&mut self, to: Region, mut fill: impl FnMut(usize, &mut [u8]) -> Result<()>) -> Result<()> {
        let mut in_flight: [Option<Event>; 2] = [None, None];
        for (turn, offset) in (0..to.size).step_by(SLOT_BYTES).enumerate() {
            in_flight[turn % 2].take().map_or(Ok(()), Event::wait)?;
            let slot = &mut self.slots.bytes()[turn % 2 * SLOT_BYTES..][..SLOT_BYTES.min(to.size - offset)];
            fill(offset, slot)?;
            self.stream.write(to.part(offset, slot.len())?, slot)?;
            in_flight[turn % 2] = Some(self.stream.mark()?);
        }
        Ok(())
    }
}
