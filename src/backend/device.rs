//! A named device: a back end with a memory budget, which refuses buffers that are not its own.
//!
//! Virtual devices are several of these over back ends of one carrier, so they fail as real ones would.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use anyhow::{Context, Result, ensure};

use super::buffer::Allocation;
use super::{Backend, Buffer, Call, DeviceId, Element, Sizes};
use crate::gguf::Tensor;
use crate::program::{Format, Part, Program};

#[derive(Default)]
struct Usage {
    now: AtomicUsize,
    peak: AtomicUsize,
}

pub(super) struct Lease(Arc<Usage>, usize);

impl Drop for Lease {
    fn drop(&mut self) {
        self.0.now.fetch_sub(self.1, Relaxed);
    }
}

/// The methods are those of [`Backend`], checked.
pub struct Device {
    pub name: String,
    /// The most bytes that may be allocated at one time.
    pub limit: usize,
    id: DeviceId,
    backend: Box<dyn Backend>,
    usage: Arc<Usage>,
}

impl Device {
    pub fn new(name: impl Into<String>, limit: usize, backend: Box<dyn Backend>) -> Self {
        static DEVICES: AtomicUsize = AtomicUsize::new(0);
        Self { name: name.into(), limit, id: DeviceId(DEVICES.fetch_add(1, Relaxed)), backend, usage: Arc::default() }
    }

    pub fn sizes(&self) -> Arc<dyn Sizes> {
        self.backend.sizes()
    }

    pub fn peak_bytes(&self) -> usize {
        self.usage.peak.load(Relaxed)
    }

    pub fn warm_up(&self, program: &Program) -> Result<()> {
        self.backend.warm_up(program)
    }

    pub fn allocate(&self, bytes: usize) -> Result<Buffer> {
        let total = self.usage.now.fetch_add(bytes, Relaxed) + bytes;
        let lease = Lease(self.usage.clone(), bytes);
        ensure!(total <= self.limit, "out of memory: {bytes} more bytes would make {total} of {}", self.limit);
        self.usage.peak.fetch_max(total, Relaxed);
        let memory = self.backend.allocate(bytes)?;
        Ok(Buffer::new(Allocation { memory, device: self.id, _lease: Some(lease) }, bytes))
    }

    /// The mapped tensor itself, which takes nothing from the budget, if this device can read host memory.
    pub fn map(&self, tensor: &Arc<Tensor>) -> Option<Buffer> {
        let memory = self.backend.map(tensor)?;
        Some(Buffer::new(Allocation { memory, device: self.id, _lease: None }, tensor.size()))
    }

    fn check<'a>(&self, buffer: &'a Buffer) -> Result<&'a Buffer> {
        ensure!(buffer.device() == self.id, "{} was given a buffer of another device", self.name);
        Ok(buffer)
    }

    pub fn write(&self, to: &Buffer, bytes: &[u8]) -> Result<()> {
        self.backend.write(self.check(to)?, bytes)
    }

    pub fn read(&self, from: &Buffer, bytes: &mut [u8]) -> Result<()> {
        self.backend.read(self.check(from)?, bytes)
    }

    pub fn staging(&self, bytes: usize) -> Result<super::Staging> {
        self.backend.staging(bytes)
    }

    pub fn upload(&self, to: &Buffer, bytes: &[u8]) -> Result<()> {
        self.backend.upload(self.check(to)?, bytes)
    }

    pub fn decode(&self, part: &Part, stored: &Buffer, to: &Buffer) -> Result<()> {
        let decoded = self.backend.decode(part, self.check(stored)?, self.check(to)?);
        decoded.with_context(|| format!("decoding {}", part.matrix.tensor.name))
    }

    pub fn run(&self, call: &Call) -> Result<()> {
        call.buffers().try_for_each(|buffer| self.check(buffer).map(drop))?;
        self.backend.run(call).with_context(|| call.program.steps[call.step].name)
    }

    pub fn fence(&self) -> Result<super::Fence> {
        self.backend.fence()
    }

    fn element(&self, format: Format) -> Element {
        self.sizes().element(format)
    }

    pub fn read_values(&self, from: &Buffer, format: Format) -> Result<Vec<f32>> {
        self.backend.read_values(self.check(from)?, format)
    }

    pub fn write_values(&self, to: &Buffer, format: Format, values: &[f32]) -> Result<()> {
        self.write(to, &self.element(format).narrow(values))
    }

    /// Copies values from `source`, whose work on them must have finished. Devices that cannot reach each other, or that
    /// store the format differently, go through the host.
    pub fn copy_from(&self, source: &Device, from: &Buffer, to: &Buffer, format: Format) -> Result<()> {
        if self.element(format) == source.element(format) && self.backend.copy(source.check(from)?, self.check(to)?)? {
            return Ok(());
        }
        self.write_values(to, format, &source.read_values(from, format)?)
    }
}
