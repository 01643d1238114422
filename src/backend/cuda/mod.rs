//! The back end for NVIDIA GPUs of compute capability 8.0 and later.
//!
//! NVIDIA's libraries are loaded at run time, so one binary serves machines with and without a GPU.

#[allow(dead_code)]
mod driver;
mod layout;
mod libraries;
#[allow(dead_code)]
mod tables;
mod upload;

use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};

use self::driver::{DeviceMemory, Properties, Region, Stream};
use self::layout::Layout;
use self::upload::Uploader;
use super::{Backend, Buffer, Call, Fence, Memory, Precision, Sizes};
use crate::program::Part;

/// What the back end takes beside its caller's buffers: cuBLASLt's code and workspace, kernels, and their checks.
const OVERHEAD_BYTES: usize = 384 << 20;

#[derive(Clone, Debug)]
pub struct Gpu {
    pub index: usize,
    pub name: String,
    /// What buffers can take; the back end's own needs are already deducted.
    pub free_bytes: usize,
    pub total_bytes: usize,
}

/// The GPUs that the driver shows; none if there is no driver. Whether one is usable is found out by [`Cuda::open`].
pub fn gpus() -> Result<Vec<Gpu>> {
    let describe = |index| {
        let properties = Properties::of(index)?;
        // A GPU that others have filled or reserved must not keep the rest from being used.
        let free = properties.context().and_then(|context| context.free_bytes()).unwrap_or_else(|error| {
            tracing::warn!("CUDA{index} cannot be used: {error:#}");
            0
        });
        let Properties { name, total_bytes, .. } = properties;
        Ok(Gpu { index, name, free_bytes: free.saturating_sub(OVERHEAD_BYTES), total_bytes })
    };
    let count = driver::count_gpus()?;
    std::thread::scope(|scope| {
        let threads: Vec<_> = (0..count).map(|index| scope.spawn(move || describe(index))).collect();
        threads.into_iter().map(|thread| thread.join().expect("listing a GPU does not panic")).collect()
    })
}

pub fn sizes(precision: Precision) -> Arc<dyn Sizes> {
    Arc::new(Layout { precision })
}

/// One queue on one GPU.
pub struct Cuda {
    layout: Layout,
    queue: Arc<Stream>,
    uploader: Uploader,
}

impl Cuda {
    pub fn open(index: usize, precision: Precision) -> Result<Self> {
        let properties = Properties::of(index)?;
        let Properties { name, architecture, driver, .. } = &properties;
        ensure!(
            *architecture >= 80,
            "CUDA{index} ({name}) has compute capability {}.{}, and 8.0 (RTX 30, A100) or later is needed; choose \
             other GPUs with -dev, or the CPU with -dev none",
            architecture / 10,
            architecture % 10
        );
        ensure!(*driver >= 12000, "the NVIDIA driver is too old for CUDA 12; install version 525 or later");
        libraries::NVRTC.require(driver / 1000)?;
        libraries::CUBLAS.require(driver / 1000)?;
        let queue = Arc::new(Stream::new(properties.context()?)?);
        Ok(Self { layout: Layout { precision }, queue, uploader: Uploader::default() })
    }
}

fn region(buffer: &Buffer) -> Result<Region> {
    Region::of(buffer).context("a buffer is not on a GPU")
}

impl Backend for Cuda {
    fn sizes(&self) -> Arc<dyn Sizes> {
        Arc::new(self.layout)
    }

    fn allocate(&self, bytes: usize) -> Result<Memory> {
        Ok(Box::new(DeviceMemory::new(&self.queue, bytes)?))
    }

    fn write(&self, to: &Buffer, bytes: &[u8]) -> Result<()> {
        self.queue.write(region(to)?, bytes)
    }

    fn read(&self, from: &Buffer, bytes: &mut [u8]) -> Result<()> {
        self.queue.read(region(from)?, bytes)
    }

    fn upload(&self, to: &Buffer, bytes: &[u8]) -> Result<()> {
        ensure!(to.size() == bytes.len(), "{} bytes do not fill a buffer of {}", bytes.len(), to.size());
        self.uploader.upload(self.queue.context, region(to)?, |offset, slot| {
            slot.copy_from_slice(&bytes[offset..][..slot.len()]);
            Ok(())
        })
    }

    fn copy(&self, from: &Buffer, to: &Buffer) -> Result<bool> {
        let Some(from) = Region::of(from) else { return Ok(false) };
        self.queue.copy(from, region(to)?)?;
        self.queue.wait().map(|()| true)
    }

    fn decode(&self, _part: &Part, _stored: &Buffer, _to: &Buffer) -> Result<()> {
        bail!("this build has no CUDA kernels; use -dev none")
    }

    fn run(&self, _call: &Call) -> Result<()> {
        bail!("this build has no CUDA kernels; use -dev none")
    }

    fn fence(&self) -> Result<Fence> {
        let event = self.queue.mark()?;
        Ok(Box::new(move || event.wait()))
    }
}
