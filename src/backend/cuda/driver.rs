//! Owning handles for the driver's objects: contexts, memory, streams and events.
//!
//! The driver keeps a current context for each thread, and any thread may call a back end. So every function here binds
//! its context before anything else.

use std::ffi::{CStr, c_void};
use std::ptr::null_mut;
use std::sync::Arc;

use anyhow::{Context as _, Result, bail, ensure};
use cudarc::driver::sys as cu;
use cudarc::driver::sys::CUdevice_attribute as Attribute;

use super::libraries::call;
use crate::backend::Buffer;

/// A pointer that one of NVIDIA's libraries gave out.
#[derive(Clone, Copy)]
pub struct Handle<T>(pub T);

// SAFETY: the libraries' handles are opaque, belong to no thread, and may be used by several at once.
unsafe impl<T> Send for Handle<*mut T> {}
unsafe impl<T> Sync for Handle<*mut T> {}

/// Starts the driver and counts its GPUs; 0 if there is no driver. Nothing else here may be called before it.
pub fn count_gpus() -> Result<usize> {
    let mut count = 0;
    // SAFETY: the library is present before it is called, and `count` outlives the call.
    unsafe {
        if !cu::is_culib_present() {
            return Ok(0);
        }
        match cu::cuInit(0) {
            cu::CUresult::CUDA_SUCCESS => call!(cu::cuDeviceGetCount(&mut count))?,
            // A toolkit without a driver brings a stub.
            cu::CUresult::CUDA_ERROR_NO_DEVICE | cu::CUresult::CUDA_ERROR_STUB_LIBRARY => {}
            status => bail!(
                "the NVIDIA driver does not start ({status:?}); see what nvidia-smi says, or use the CPU with -dev none"
            ),
        }
    }
    Ok(count as usize)
}

/// The newest CUDA that the driver runs: 12040 for 12.4. There must be a driver.
pub fn version() -> Result<u32> {
    let mut version = 0;
    // SAFETY: the pointer is to a local.
    unsafe { call!(cu::cuDriverGetVersion(&mut version)) }.map(|()| version as u32)
}

/// What is known of a GPU without opening it.
#[derive(Clone, Debug)]
pub struct Properties {
    device: cu::CUdevice,
    pub name: String,
    /// 86 for sm_86.
    pub architecture: u32,
    /// See [`version`].
    pub driver: u32,
    pub multiprocessors: usize,

    pub total_bytes: usize,
}

impl Properties {
    pub fn of(index: usize) -> Result<Self> {
        let count = count_gpus()?;
        ensure!(index < count, "there is no CUDA{index}: the NVIDIA driver shows {count} GPUs");
        let (mut device, mut name, mut total_bytes) = (0, [0u8; 256], 0);
        // SAFETY: the driver has started, and every pointer is to a local of the size that the call expects.
        unsafe {
            call!(cu::cuDeviceGet(&mut device, index as i32))?;
            call!(cu::cuDeviceGetName(name.as_mut_ptr().cast(), name.len() as i32 - 1, device))?;

            call!(cu::cuDeviceTotalMem_v2(&mut total_bytes, device))?;
        }
        let attribute = |attribute| {
            let mut value = 0;
            // SAFETY: as above.
            unsafe { call!(cu::cuDeviceGetAttribute(&mut value, attribute, device)) }.map(|()| value as u32)
        };
        Ok(Self {
            device,
            name: CStr::from_bytes_until_nul(&name)?.to_string_lossy().into_owned(),
            architecture: 10 * attribute(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?
                + attribute(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?,
            driver: version()?,
            multiprocessors: attribute(Attribute::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)? as usize,

            total_bytes,
        })
    }

    /// The GPU's primary context, which cuBLASLt uses too. It is never released: starting it takes 0.1 s, and listing
    /// the GPUs is followed by opening them.
    pub fn context(&self) -> Result<Context> {
        let mut context = null_mut();
        // SAFETY: `device` came from the driver.
        unsafe { call!(cu::cuDevicePrimaryCtxRetain(&mut context, self.device)) }?;
        Ok(Context(Handle(context)))
    }
}

#[derive(Clone, Copy)]
pub struct Context(Handle<cu::CUcontext>);

impl Context {
    pub fn bind(self) -> Result<()> {
        // SAFETY: the context lives as long as the process.
        unsafe { call!(cu::cuCtxSetCurrent(self.0.0)) }
    }

    pub fn free_bytes(self) -> Result<usize> {
        self.bind()?;
        let (mut free, mut total) = (0, 0);
        // SAFETY: both pointers are to locals.
        unsafe { call!(cu::cuMemGetInfo_v2(&mut free, &mut total)) }?;
        Ok(free)
    }

    /// For destructors, which cannot report: after a kernel's fault every call fails, and the fault has been reported.
    pub fn release(self, free: impl FnOnce() -> cu::CUresult) {
        if self.bind().is_ok() {
            free();
        }
    }
}

/// A queue of work that does not wait for any other.
pub struct Stream {
    pub context: Context,
    handle: Handle<cu::CUstream>,
}

impl Stream {
    pub fn new(context: Context) -> Result<Self> {
        context.bind()?;
        let mut stream = null_mut();
        // SAFETY: the pointer is to a local.
        unsafe { call!(cu::cuStreamCreate(&mut stream, cu::CUstream_flags::CU_STREAM_NON_BLOCKING as u32)) }?;
        Ok(Self { context, handle: Handle(stream) })
    }

    /// The raw stream, with its context bound to this thread.
    pub fn bound(&self) -> Result<cu::CUstream> {
        self.context.bind().map(|()| self.handle.0)
    }

    pub fn wait(&self) -> Result<()> {
        // SAFETY: the stream is alive.
        unsafe { call!(cu::cuStreamSynchronize(self.bound()?)) }
    }

    pub fn write(&self, to: Region, bytes: &[u8]) -> Result<()> {
        ensure!(to.size == bytes.len(), "{} bytes do not fill a buffer of {}", bytes.len(), to.size);
        if bytes.is_empty() {
            return Ok(());
        }
        // SAFETY: the sizes agree. From pageable memory the driver takes a copy before it returns. Pinned memory is
        // staging, which only `upload` is given, and that waits.
        unsafe { call!(cu::cuMemcpyHtoDAsync_v2(to.address, bytes.as_ptr().cast(), to.size, self.bound()?)) }
    }

    pub fn read(&self, from: Region, bytes: &mut [u8]) -> Result<()> {
        ensure!(from.size == bytes.len(), "a buffer of {} bytes does not fill {}", from.size, bytes.len());
        if !bytes.is_empty() {
            let (to, stream) = (bytes.as_mut_ptr().cast(), self.bound()?);
            // SAFETY: the sizes agree, and `bytes` stays borrowed until the wait.
            unsafe { call!(cu::cuMemcpyDtoHAsync_v2(to, from.address, from.size, stream)) }?;
        }
        self.wait()
    }

    /// `from` may be on any GPU. Peer access is never switched on, so the driver goes through the host: direct copies
    /// silently deliver wrong bytes on some boards, and activations are small beside the work that they feed.
    pub fn copy(&self, from: Region, to: Region) -> Result<()> {
        ensure!(from.size == to.size, "a buffer of {} bytes does not fill one of {}", from.size, to.size);
        let (stream, source, target) = (self.bound()?, from.context.0.0, to.context.0.0);
        // SAFETY: both regions are device memory of that size, in the contexts given.
        unsafe {
            match to.size {
                0 => Ok(()),
                size if source == target => call!(cu::cuMemcpyDtoDAsync_v2(to.address, from.address, size, stream)),
                size => call!(cu::cuMemcpyPeerAsync(to.address, target, from.address, source, size, stream)),
            }
        }
    }

    pub fn clear(&self, region: Region) -> Result<()> {
        // SAFETY: the region is device memory of that size.
        unsafe { call!(cu::cuMemsetD8Async(region.address, 0, region.size, self.bound()?)) }
    }

    /// Marks the work queued so far.
    pub fn mark(&self) -> Result<Event> {
        use cu::CUevent_flags::{CU_EVENT_BLOCKING_SYNC, CU_EVENT_DISABLE_TIMING};
        let (stream, mut handle) = (self.bound()?, null_mut());
        // SAFETY: the event is created before it is recorded, on a live stream of its context.
        unsafe {
            call!(cu::cuEventCreate(&mut handle, CU_EVENT_BLOCKING_SYNC as u32 | CU_EVENT_DISABLE_TIMING as u32))?;
            let event = Event { context: self.context, handle: Handle(handle) };
            call!(cu::cuEventRecord(handle, stream)).map(|()| event)
        }
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        // SAFETY: nothing else holds the handle, and the driver lets queued work finish.
        self.context.release(|| unsafe { cu::cuStreamDestroy_v2(self.handle.0) });
    }
}

pub struct Event {
    context: Context,
    handle: Handle<cu::CUevent>,
}

impl Event {
    pub fn wait(self) -> Result<()> {
        self.context.bind()?;
        // SAFETY: the event is alive.
        unsafe { call!(cu::cuEventSynchronize(self.handle.0)) }
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        // SAFETY: nothing else holds the handle; an event may be destroyed before it has happened.
        self.context.release(|| unsafe { cu::cuEventDestroy_v2(self.handle.0) });
    }
}

/// A range of device memory, which its user keeps alive.
#[derive(Clone, Copy)]
pub struct Region {
    context: Context,
    pub address: u64,
    pub size: usize,
}

impl Region {
    /// None if the buffer is not on a GPU.
    pub fn of(buffer: &Buffer) -> Option<Self> {
        let (memory, range) = buffer.memory::<DeviceMemory>()?;
        Some(Self { address: memory.region.address + range.start as u64, size: range.len(), ..memory.region })
    }

    pub fn part(self, start: usize, size: usize) -> Result<Self> {
        ensure!(start + size <= self.size, "bytes {start} to {} of a buffer of {} are needed", start + size, self.size);
        Ok(Self { address: self.address + start as u64, size, ..self })
    }
}

pub struct DeviceMemory {
    /// The queue that may still be using it when it is dropped.
    queue: Arc<Stream>,
    pub region: Region,
}

impl DeviceMemory {
    pub fn new(queue: &Arc<Stream>, size: usize) -> Result<Self> {
        queue.context.bind()?;
        let mut address = 0;
        // SAFETY: the pointer is to a local. The driver refuses a size of 0.
        unsafe { call!(cu::cuMemAlloc_v2(&mut address, size.max(1))) }
            .with_context(|| format!("cannot allocate {} MiB on the GPU", size.div_ceil(1 << 20)))?;
        Ok(Self { queue: queue.clone(), region: Region { context: queue.context, address, size } })
    }
}

impl Drop for DeviceMemory {
    fn drop(&mut self) {
        if self.queue.wait().is_ok() {
            // SAFETY: the queue is empty, and uploads and copies end before they return.
            self.queue.context.release(|| unsafe { cu::cuMemFree_v2(self.region.address) });
        }
    }
}

/// Host memory that every GPU can read by itself.
pub struct PinnedMemory {
    context: Context,
    start: Handle<*mut c_void>,
    size: usize,
}

impl PinnedMemory {
    pub fn new(context: Context, size: usize) -> Result<Self> {
        context.bind()?;
        let mut start = null_mut();
        // SAFETY: the driver gives `size` writable bytes, which are initialised here.
        unsafe {
            call!(cu::cuMemHostAlloc(&mut start, size.max(1), cu::CU_MEMHOSTALLOC_PORTABLE))?;
            start.cast::<u8>().write_bytes(0, size);
        }
        Ok(Self { context, start: Handle(start), size })
    }
}

impl std::ops::Deref for PinnedMemory {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        // SAFETY: the memory is this value's own, and initialised.
        unsafe { std::slice::from_raw_parts(self.start.0.cast(), self.size) }
    }
}

impl std::ops::DerefMut for PinnedMemory {
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: the memory is this value's own, and initialised.
        unsafe { std::slice::from_raw_parts_mut(self.start.0.cast(), self.size) }
    }
}

impl Drop for PinnedMemory {
    fn drop(&mut self) {
        // SAFETY: nothing else holds the memory, and uploads from it end before they return.
        self.context.release(|| unsafe { cu::cuMemFreeHost(self.start.0) });
    }
}
