//! The back end for NVIDIA GPUs of compute capability 8.0 and later.
//!
//! NVIDIA's libraries are loaded at run time, so one binary serves machines with and without a GPU. The kernels in `cuda/`
//! are compiled for the GPU at hand, and none computes a result before it has agreed with the CPU on that kind of GPU.

mod blas;
mod cache;
mod catalogue;
mod check;
mod compile;
mod driver;
mod installation;
mod kernels;
mod launch;
mod layout;
mod libraries;
mod loaded;
mod products;
mod run;
mod specimen;
mod tables;

use std::sync::{Arc, Mutex};

use anyhow::{Context, Result, ensure};

pub use self::catalogue::catalogue;
pub use self::compile::{Compiled, Compiler, Kernel};
pub use self::installation::Installation;
pub use self::kernels::Target;
pub use self::loaded::Need;
pub use self::specimen::{Specimen, random_tensor};

use self::driver::{DeviceMemory, PinnedMemory, Properties, Region, Stream};
use self::layout::Layout;
use self::loaded::Loaded;
use self::run::Runner;
use super::{Backend, Buffer, Call, Fence, Memory, Precision, Sizes, Staging};
use crate::program::{Part, Program};

/// What the back end takes beside its caller's buffers: cuBLASLt's code and workspace, kernels, and their checks.
const OVERHEAD_BYTES: usize = 384 << 20;

#[derive(Clone, Debug)]
pub struct Gpu {
    pub index: usize,
    pub name: String,
    /// 86 for sm_86.
    pub architecture: u32,
    /// What buffers can take; the back end's own needs are already deducted.
    pub free_bytes: usize,
    pub total_bytes: usize,
}

/// The GPUs that the driver shows; none if there is no driver. Whether one is usable is found out by [`Cuda::open`].
pub fn gpus() -> Result<Vec<Gpu>> {
    let describe = |index, properties: Properties| {
        // A GPU that others have filled or reserved must not keep the rest from being used.
        let free = properties.context().and_then(|context| context.free_bytes()).unwrap_or_else(|error| {
            tracing::warn!("CUDA{index} cannot be used: {error:#}");
            0
        });
        let Properties { name, architecture, total_bytes, .. } = properties;
        Ok(Gpu { index, name, architecture, free_bytes: free.saturating_sub(OVERHEAD_BYTES), total_bytes })
    };
    let all = (0..driver::count_gpus()?).map(Properties::of).collect::<Result<Vec<_>>>()?;
    let wanted =
        [(&libraries::NVRTC, !all.is_empty()), (&libraries::CUBLAS, all.iter().any(|gpu| gpu.architecture != 90))];
    std::thread::scope(|scope| {
        // Loading these takes as long as starting a context. An error comes again when they are needed, which on Hopper
        // cuBLASLt seldom is.
        for (library, _) in wanted.into_iter().filter(|&(_, wanted)| wanted) {
            scope.spawn(|| library.require(driver::version()? / 1000).map(drop));
        }
        let threads: Vec<_> = (0..).zip(all).map(|(index, gpu)| scope.spawn(move || describe(index, gpu))).collect();
        threads.into_iter().map(|thread| thread.join().expect("listing a GPU does not panic")).collect()
    })
}

pub fn sizes(precision: Precision) -> Arc<dyn Sizes> {
    Arc::new(Layout { precision })
}

/// One queue on one GPU. Clones share it.
#[derive(Clone)]
pub struct Cuda {
    shared: Arc<Shared>,
    /// False only while kernels are being checked.
    checks_first: bool,
}

struct Shared {
    properties: Properties,
    target: Target,
    queue: Arc<Stream>,
    /// Streams for uploads, as many as there have been callers at one time.
    idle_streams: Mutex<Vec<Stream>>,
    compiler: Compiler,
    loaded: Loaded,
}

impl Cuda {
    pub fn open(index: usize, precision: Precision) -> Result<Self> {
        let properties = Properties::of(index)?;
        let Properties { ref name, architecture, driver, .. } = properties;
        ensure!(
            architecture >= 80,
            "CUDA{index} ({name}) has compute capability {}.{}, and 8.0 (RTX 30, A100) or later is needed; choose \
             other GPUs with -dev, or the CPU with -dev none",
            architecture / 10,
            architecture % 10
        );
        ensure!(driver >= 12000, "the NVIDIA driver is too old for CUDA 12; install version 525 or later");
        let compiler = Compiler::new(architecture, driver / 1000)?;
        let queue = Arc::new(Stream::new(properties.context()?)?);
        let (target, (idle_streams, loaded)) = (Target { precision, architecture }, Default::default());
        let shared = Shared { properties, target, queue, idle_streams, compiler, loaded };
        Ok(Self { shared: Arc::new(shared), checks_first: true })
    }

    fn layout(&self) -> Layout {
        Layout { precision: self.shared.target.precision }
    }
}

fn region(buffer: &Buffer) -> Result<Region> {
    Region::of(buffer).context("a buffer is not on a GPU")
}

impl Backend for Cuda {
    fn sizes(&self) -> Arc<dyn Sizes> {
        Arc::new(self.layout())
    }

    fn warm_up(&self, program: &Program) -> Result<()> {
        self.for_each_need(program, |need| self.functions(need)).map(drop)
    }

    fn allocate(&self, bytes: usize) -> Result<Memory> {
        Ok(Box::new(DeviceMemory::new(&self.shared.queue, bytes)?))
    }

    fn staging(&self, bytes: usize) -> Result<Staging> {
        Ok(Box::new(PinnedMemory::new(self.shared.queue.context, bytes)?))
    }

    fn write(&self, to: &Buffer, bytes: &[u8]) -> Result<()> {
        self.shared.queue.write(region(to)?, bytes)
    }

    fn read(&self, from: &Buffer, bytes: &mut [u8]) -> Result<()> {
        self.shared.queue.read(region(from)?, bytes)
    }

    fn upload(&self, to: &Buffer, bytes: &[u8]) -> Result<()> {
        let idle = self.shared.idle_streams.lock().unwrap().pop();
        let stream = idle.map_or_else(|| Stream::new(self.shared.queue.context), Ok)?;
        stream.write(region(to)?, bytes)?;
        stream.wait()?;
        self.shared.idle_streams.lock().unwrap().push(stream);
        Ok(())
    }

    fn copy(&self, from: &Buffer, to: &Buffer) -> Result<bool> {
        let Some(from) = Region::of(from) else { return Ok(false) };
        self.shared.queue.copy(from, region(to)?)?;
        self.shared.queue.wait().map(|()| true)
    }

    fn decode(&self, part: &Part, stored: &Buffer, to: &Buffer) -> Result<()> {
        run::decode(self.layout(), &self.functions(Need::Decoder(&part.matrix))?[0], part, stored, to)
    }

    fn run(&self, call: &Call) -> Result<()> {
        let (queue, functions) = (&self.shared.queue, &self.functions(Need::Step(call.program, call.step))?);
        // A check's input is small. With few blocks, each still takes several turns of its loop, as in a run.
        let most_blocks = if self.checks_first { usize::MAX } else { 2 };
        Runner { layout: self.layout(), queue, gpu: self, functions, call, most_blocks }.run()
    }

    fn fence(&self) -> Result<Fence> {
        let event = self.shared.queue.mark()?;
        Ok(Box::new(move || event.wait()))
    }
}
