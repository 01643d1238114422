//! Loads a compiled kernel onto a GPU, and launches it.

use std::ffi::{CString, c_void};
use std::ptr::null_mut;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use cudarc::driver::sys as cu;

use super::compile::Kernel;
use super::driver::{Handle, Stream};
use super::libraries::call;

/// One parameter of a kernel, as 64-bit words. The driver reads as many bytes as the parameter has.
pub trait Argument {
    fn push(&self, words: &mut Vec<u64>) -> Result<()>;
}

/// An address, or a number for a `u64` parameter.
impl Argument for u64 {
    fn push(&self, words: &mut Vec<u64>) -> Result<()> {
        words.push(*self);
        Ok(())
    }
}

/// A number for a `u32` parameter. Kernels add two of them without overflow.
impl Argument for usize {
    fn push(&self, words: &mut Vec<u64>) -> Result<()> {
        ensure!(*self < 1 << 31, "{self} rows or columns are too many for one launch; use a shorter context");
        (*self as u64).push(words)
    }
}

impl Argument for f32 {
    fn push(&self, words: &mut Vec<u64>) -> Result<()> {
        u64::from(self.to_bits()).push(words)
    }
}

/// Describes a matrix of BF16 to Hopper's copy engine, which takes boxes of 128 x 64 from it and lays them out as a tile.
pub struct TensorMap(cu::CUtensorMap);

impl TensorMap {
    pub fn new(queue: &Stream, address: u64, rows: usize, columns: usize) -> Result<Self> {
        let (mut map, sizes) = (cu::CUtensorMap { opaque: [0; 16] }, [columns as u64, rows as u64]);
        queue.context.bind()?;
        // SAFETY: the arrays have the lengths that two dimensions ask for, and the matrix is not read.
        unsafe {
            call!(cu::cuTensorMapEncodeTiled(
                &mut map,
                cu::CUtensorMapDataType::CU_TENSOR_MAP_DATA_TYPE_BFLOAT16,
                2,
                address as *mut c_void,
                sizes.as_ptr(),
                [2 * sizes[0]].as_ptr(),
                [64, 128].as_ptr(),
                [1, 1].as_ptr(),
                cu::CUtensorMapInterleave::CU_TENSOR_MAP_INTERLEAVE_NONE,
                cu::CUtensorMapSwizzle::CU_TENSOR_MAP_SWIZZLE_128B,
                cu::CUtensorMapL2promotion::CU_TENSOR_MAP_L2_PROMOTION_L2_256B,
                cu::CUtensorMapFloatOOBfill::CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
            ))
        }?;
        Ok(Self(map))
    }
}

impl Argument for TensorMap {
    fn push(&self, words: &mut Vec<u64>) -> Result<()> {
        words.extend(self.0.opaque);
        Ok(())
    }
}

pub struct Function {
    pub kernel: Kernel,
    queue: Arc<Stream>,
    module: Handle<cu::CUmodule>,
    entry: Handle<cu::CUfunction>,
    /// How many blocks the whole GPU runs at one time.
    resident_blocks: usize,
}

impl Function {
    pub fn load(kernel: Kernel, cubin: &[u8], queue: &Arc<Stream>, multiprocessors: usize) -> Result<Self> {
        const SHARED: cu::CUfunction_attribute =
            cu::CUfunction_attribute::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES;
        let (name, threads, shared) =
            (CString::new(format!("run_{}", kernel.name))?, kernel.threads, kernel.shared_bytes);
        let (mut module, mut blocks) = (null_mut(), 1);
        queue.context.bind()?;
        // SAFETY: the image is what NVRTC made, and the driver copies it.
        unsafe { call!(cu::cuModuleLoadData(&mut module, cubin.as_ptr().cast())) }?;
        let (queue, entry) = (queue.clone(), Handle(null_mut()));
        let mut own = Self { kernel, queue, module: Handle(module), entry, resident_blocks: 0 };
        // SAFETY: the module is loaded, and the pointers are to locals.
        unsafe {
            call!(cu::cuModuleGetFunction(&mut own.entry.0, module, name.as_ptr()))?;
            if shared > 48 << 10 {
                call!(cu::cuFuncSetAttribute(own.entry.0, SHARED, shared as i32))?;
            }
            // The blocks of our clusters each fill a multiprocessor.
            if own.kernel.cluster == 1 {
                call!(cu::cuOccupancyMaxActiveBlocksPerMultiprocessor(
                    &mut blocks,
                    own.entry.0,
                    threads as i32,
                    shared
                ))?;
            }
        }
        ensure!(blocks > 0, "a block of {threads} threads and {shared} bytes of shared memory does not fit this GPU");
        own.resident_blocks = blocks as usize * multiprocessors;
        Ok(own)
    }

    /// The grid for a kernel whose blocks loop over work for this many threads. It has whole clusters.
    pub fn looping(&self, threads: usize, most_blocks: usize) -> [usize; 2] {
        let (cluster, blocks) = (self.kernel.cluster, self.resident_blocks.min(most_blocks));
        [threads.div_ceil(cluster * self.kernel.threads).min(blocks / cluster) * cluster, 1]
    }

    /// # Safety
    /// The arguments must be the kernel's parameters, and name memory of the sizes that it will touch.
    pub unsafe fn launch(&self, grid: [usize; 2], arguments: &[&dyn Argument]) -> Result<()> {
        let Kernel { name, threads, shared_bytes, .. } = self.kernel;
        if grid.contains(&0) {
            return Ok(());
        }
        ensure!(grid[0] < 1 << 31 && grid[1] < 1 << 16, "the kernel {name} cannot have a grid of {grid:?}");
        let (mut words, mut starts) = (Vec::new(), Vec::new());
        for argument in arguments {
            starts.push(words.len());
            argument.push(&mut words)?;
        }
        let pointers = starts.into_iter().map(|start| words[start..].as_ptr() as *mut c_void);
        // The driver knows the count; the null lets a debugger or an emulator see it too.
        let mut pointers: Vec<_> = pointers.chain([null_mut()]).collect();
        let ([x, y], threads, shared) = (grid.map(|size| size as u32), threads as u32, shared_bytes as u32);
        let (stream, pointers) = (self.queue.bound()?, pointers.as_mut_ptr());
        // SAFETY: the caller's promise. The driver copies the arguments before it returns.
        unsafe { call!(cu::cuLaunchKernel(self.entry.0, x, y, 1, threads, 1, 1, shared, stream, pointers, null_mut())) }
            .with_context(|| format!("the kernel {name}"))
    }
}

impl Drop for Function {
    fn drop(&mut self) {
        if self.queue.wait().is_ok() {
            // SAFETY: no launch is queued, and nothing else holds the module.
            self.queue.context.release(|| unsafe { cu::cuModuleUnload(self.module.0) });
        }
    }
}
