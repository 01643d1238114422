//! Puts code between the engine and each device's back end, to time, check or disturb what it does.

use std::sync::Arc;

use anyhow::Result;

use crate::backend::{Backend, Buffer, Call, Fence, Memory, Sizes, Staging};
use crate::gguf::Tensor;
use crate::program::{Part, Program};

/// The back end that a call was meant for.
#[derive(Clone, Copy)]
pub struct Tapped<'a> {
    /// The device's name.
    pub name: &'a str,
    pub backend: &'a dyn Backend,
}

/// Each method stands in for the [`Backend`] method of its name, on all devices, and by default passes the call on.
pub trait Tap: Send + Sync {
    fn upload(&self, on: Tapped, to: &Buffer, bytes: &[u8]) -> Result<()> {
        on.backend.upload(to, bytes)
    }

    fn copy(&self, on: Tapped, from: &Buffer, to: &Buffer) -> Result<bool> {
        on.backend.copy(from, to)
    }

    fn decode(&self, on: Tapped, part: &Part, stored: &Buffer, to: &Buffer) -> Result<()> {
        on.backend.decode(part, stored, to)
    }

    fn run(&self, on: Tapped, call: &Call) -> Result<()> {
        on.backend.run(call)
    }
}

pub(super) struct Wrapped {
    pub name: String,
    pub tap: Arc<dyn Tap>,
    pub backend: Box<dyn Backend>,
}

impl Wrapped {
    fn inner(&self) -> Tapped<'_> {
        Tapped { name: &self.name, backend: &*self.backend }
    }
}

impl Backend for Wrapped {
    fn sizes(&self) -> Arc<dyn Sizes> {
        self.backend.sizes()
    }

    fn warm_up(&self, program: &Program) -> Result<()> {
        self.backend.warm_up(program)
    }

    fn allocate(&self, bytes: usize) -> Result<Memory> {
        self.backend.allocate(bytes)
    }

    fn map(&self, tensor: &Arc<Tensor>) -> Option<Memory> {
        self.backend.map(tensor)
    }

    fn staging(&self, bytes: usize) -> Result<Staging> {
        self.backend.staging(bytes)
    }

    fn write(&self, to: &Buffer, bytes: &[u8]) -> Result<()> {
        self.backend.write(to, bytes)
    }

    fn read(&self, from: &Buffer, bytes: &mut [u8]) -> Result<()> {
        self.backend.read(from, bytes)
    }

    fn upload(&self, to: &Buffer, bytes: &[u8]) -> Result<()> {
        self.tap.upload(self.inner(), to, bytes)
    }

    fn copy(&self, from: &Buffer, to: &Buffer) -> Result<bool> {
        self.tap.copy(self.inner(), from, to)
    }

    fn decode(&self, part: &Part, stored: &Buffer, to: &Buffer) -> Result<()> {
        self.tap.decode(self.inner(), part, stored, to)
    }

    fn run(&self, call: &Call) -> Result<()> {
        self.tap.run(self.inner(), call)
    }

    fn fence(&self) -> Result<Fence> {
        self.backend.fence()
    }
}
