//! Handles to device memory.

use std::any::Any;
use std::ops::Range;
use std::sync::Arc;

/// Slices that hold values, weights or scratch start at multiples of this.
pub const ALIGNMENT: usize = 256;

/// One allocation, of a type that only its back end knows. Dropping it frees it.
pub type Memory = Box<dyn Any + Send + Sync>;

/// Tells devices apart, also those that share a carrier.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct DeviceId(pub(super) usize);

pub(super) struct Allocation {
    pub memory: Memory,
    pub device: DeviceId,
    /// Gives the bytes back to the device's budget when dropped.
    pub _lease: Option<super::device::Lease>,
}

/// A range of bytes on one device. Clones and slices share the memory, which lives as long as any of them.
#[derive(Clone)]
pub struct Buffer {
    allocation: Arc<Allocation>,
    range: Range<usize>,
}

impl Buffer {
    pub(super) fn new(allocation: Allocation, bytes: usize) -> Self {
        Self { allocation: Arc::new(allocation), range: 0..bytes }
    }

    pub fn device(&self) -> DeviceId {
        self.allocation.device
    }

    pub fn size(&self) -> usize {
        self.range.len()
    }

    /// # Panics
    /// If `range` passes the end.
    pub fn slice(&self, range: Range<usize>) -> Self {
        assert!(range.start <= range.end && range.end <= self.size(), "{range:?} of a buffer of {}", self.size());
        let range = self.range.start + range.start..self.range.start + range.end;
        Self { allocation: self.allocation.clone(), range }
    }

    /// For back ends: the allocation, if it is an `M`, and this buffer's bytes in it.
    pub fn memory<M: Any>(&self) -> Option<(&M, Range<usize>)> {
        Some((self.allocation.memory.downcast_ref()?, self.range.clone()))
    }
}
