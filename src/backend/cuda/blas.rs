//! Dense products by cuBLASLt.
//!
//! cuBLASLt chooses kernels by the number of rows, and its kernels sum in different orders. So one algorithm, which does
//! not split the sum, is chosen for each shape of weights and serves every batch: a row's bits do not depend on it.
//!
//! cuBLASLt's matrices are column-major, so `sums[row][output]` is computed as `weightsᵀ · input`.

use std::collections::HashMap;
use std::ptr::null_mut;
use std::sync::{Arc, Mutex};

use anyhow::{Context, Result};
use cudarc::cublaslt::sys as lt;
use cudarc::cublaslt::sys::cublasLtMatmulPreferenceAttributes_t as Preference;

use super::driver::{DeviceMemory, Handle, Stream};
use super::libraries::{CUBLAS, call};
use crate::backend::{ALIGNMENT, Element};

/// What NVIDIA recommends for Hopper, whose fastest kernels need some.
const WORKSPACE_BYTES: usize = 32 << 20;

/// The batch for which algorithms are chosen.
const USUAL_ROWS: usize = 8192;

/// A product, but for its number of rows. Weights start at multiples of [`ALIGNMENT`], the others at whole rows.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Shape {
    pub inputs: usize,
    pub outputs: usize,
    pub operands: Element,
    pub sums: Element,
    pub tf32: bool,
}

/// A descriptor, and the function that destroys it.
struct Owned<T>(*mut T, unsafe fn(*mut T) -> Result<()>);

macro_rules! owned {
    ($descriptor:expr, $destroy:ident) => {
        // SAFETY: only `drop` calls this.
        Owned($descriptor, |descriptor| unsafe { call!(lt::$destroy(descriptor) in CUBLAS) })
    };
}

impl<T> Drop for Owned<T> {
    fn drop(&mut self) {
        // SAFETY: nothing else holds the descriptor, and cuBLASLt does not keep one after a call.
        _ = unsafe { self.1(self.0) };
    }
}

struct Descriptors {
    product: Owned<lt::cublasLtMatmulDescOpaque_t>,
    /// Of the weights, the input and the sums.
    matrices: [Owned<lt::cublasLtMatrixLayoutOpaque_t>; 3],
}

impl Descriptors {
    fn new(shape: Shape, rows: usize) -> Result<Self> {
        use lt::cublasComputeType_t::{CUBLAS_COMPUTE_32F, CUBLAS_COMPUTE_32F_FAST_TF32};
        use lt::cublasLtMatmulDescAttributes_t::CUBLASLT_MATMUL_DESC_TRANSA as TRANSPOSE_WEIGHTS;
        use lt::cudaDataType::{CUDA_R_16BF, CUDA_R_16F, CUDA_R_32F};
        let matrix = |element, width: usize, count: usize| -> Result<_> {
            let (kind, mut layout) = match element {
                Element::F32 => (CUDA_R_32F, null_mut()),
                Element::Bf16 => (CUDA_R_16BF, null_mut()),
                Element::F16 => (CUDA_R_16F, null_mut()),
            };
            // SAFETY: the pointer is to a local.
            unsafe {
                call!(lt::cublasLtMatrixLayoutCreate(&mut layout, kind, width as u64, count as u64, width as i64) in CUBLAS)
            }?;
            Ok(owned!(layout, cublasLtMatrixLayoutDestroy))
        };
        let compute = if shape.tf32 { CUBLAS_COMPUTE_32F_FAST_TF32 } else { CUBLAS_COMPUTE_32F };
        let (mut product, transposed) = (null_mut(), cudarc::cublas::sys::cublasOperation_t::CUBLAS_OP_T as i32);
        // SAFETY: the pointers are to locals, and the attribute is a 32-bit integer.
        unsafe { call!(lt::cublasLtMatmulDescCreate(&mut product, compute, CUDA_R_32F) in CUBLAS) }?;
        let product = owned!(product, cublasLtMatmulDescDestroy);
        // SAFETY: as above.
        unsafe {
            call!(lt::cublasLtMatmulDescSetAttribute(product.0, TRANSPOSE_WEIGHTS, (&raw const transposed).cast(), 4) in CUBLAS)
        }?;
        let Shape { inputs, outputs, operands, sums, .. } = shape;
        let matrices =
            [matrix(operands, inputs, outputs)?, matrix(operands, inputs, rows)?, matrix(sums, outputs, rows)?];
        Ok(Self { product, matrices })
    }

    fn raw(&self) -> (lt::cublasLtMatmulDesc_t, [lt::cublasLtMatrixLayout_t; 3]) {
        (self.product.0, self.matrices.each_ref().map(|matrix| matrix.0))
    }
}

/// 130101 for 13.1.1. The library must be present.
pub fn version() -> Result<usize> {
    // SAFETY: the name is that of the function.
    unsafe { Ok(CUBLAS.function(lt::cublasLtGetVersion as unsafe fn() -> usize, "cublasLtGetVersion")?()) }
}

pub struct Blas {
    handle: Handle<lt::cublasLtHandle_t>,
    queue: Arc<Stream>,
    workspace: DeviceMemory,
    /// Held for a whole call, which may queue several kernels that share the workspace.
    algorithms: Mutex<HashMap<Shape, Option<lt::cublasLtMatmulAlgo_t>>>,
    pub version: usize,
}

impl Blas {
    /// The library must be present.
    pub fn new(queue: &Arc<Stream>) -> Result<Self> {
        let (workspace, mut handle) = (DeviceMemory::new(queue, WORKSPACE_BYTES)?, null_mut());
        queue.context.bind()?;
        // SAFETY: the pointer is to a local.
        unsafe { call!(lt::cublasLtCreate(&mut handle) in CUBLAS) }?;
        Ok(Self {
            handle: Handle(handle),
            queue: queue.clone(),
            workspace,
            algorithms: Mutex::default(),
            version: version()?,
        })
    }

    /// None leaves the choice to cuBLASLt at each call.
    fn choose(&self, shape: Shape) -> Result<Option<lt::cublasLtMatmulAlgo_t>> {
        let alignment = |row_bytes: usize| 1u64 << (row_bytes | ALIGNMENT).trailing_zeros();
        let (input, sums) = (shape.inputs * shape.operands.bytes(), shape.outputs * shape.sums.bytes());
        let wishes = [
            (Preference::CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, WORKSPACE_BYTES as u64, 8),
            (Preference::CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK, 0, 4),
            (Preference::CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES, alignment(input), 4),
            (Preference::CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, alignment(sums), 4),
            (Preference::CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES, alignment(sums), 4),
        ];
        let descriptors = Descriptors::new(shape, USUAL_ROWS)?;
        let ((product, [a, b, d]), mut preference, mut count) = (descriptors.raw(), null_mut(), 0);
        // SAFETY: the pointer is to a local.
        unsafe { call!(lt::cublasLtMatmulPreferenceCreate(&mut preference) in CUBLAS) }?;
        let _preference = owned!(preference, cublasLtMatmulPreferenceDestroy);
        for (attribute, value, size) in wishes {
            let value = (&raw const value).cast();
            // SAFETY: the attribute has that size, and its bytes are the low ones of `value`.
            unsafe { call!(lt::cublasLtMatmulPreferenceSetAttribute(preference, attribute, value, size) in CUBLAS) }?;
        }
        // SAFETY: zeros are a valid result, and there is room for as many results as are asked for.
        let found = unsafe {
            let mut found: [lt::cublasLtMatmulHeuristicResult_t; 16] = std::mem::zeroed();
            let (handle, most, results) = (self.handle.0, found.len() as i32, found.as_mut_ptr());
            // A failure only means that there are no candidates.
            _ = call!(lt::cublasLtMatmulAlgoGetHeuristic(
                handle, product, a, b, d, d, preference, most, results, &mut count
            ) in CUBLAS);
            found
        };
        for candidate in found.iter().take(count as usize).filter(|candidate| candidate.state as u32 == 0) {
            if self.serves_every_batch(shape, &candidate.algo)? {
                return Ok(Some(candidate.algo));
            }
        }
        tracing::warn!(
            "cuBLAS has no one way to multiply every batch by {} x {} weights, so the last bits of the result may depend \
             on the batch size and the placement",
            shape.outputs,
            shape.inputs
        );
        Ok(None)
    }

    fn serves_every_batch(&self, shape: Shape, algorithm: &lt::cublasLtMatmulAlgo_t) -> Result<bool> {
        use lt::cublasLtMatmulAlgoConfigAttributes_t::CUBLASLT_ALGO_CONFIG_SPLITK_NUM as SPLITS;
        let (mut splits, mut size) = (0i32, 0);
        // SAFETY: the attribute is a 32-bit integer.
        unsafe {
            call!(lt::cublasLtMatmulAlgoConfigGetAttribute(algorithm, SPLITS, (&raw mut splits).cast(), 4, &mut size) in CUBLAS)
        }?;
        let mut serves = matches!(splits, 0 | 1);
        for rows in [1, 511, 4 * USUAL_ROWS] {
            let descriptors = Descriptors::new(shape, rows)?;
            let (product, [a, b, d]) = descriptors.raw();
            // SAFETY: the descriptors are alive, and zeros are a valid result.
            serves &= unsafe {
                let mut result: lt::cublasLtMatmulHeuristicResult_t = std::mem::zeroed();
                call!(lt::cublasLtMatmulAlgoCheck(self.handle.0, product, a, b, d, d, algorithm, &mut result) in CUBLAS)
                    .is_ok()
                    && result.workspaceSize <= WORKSPACE_BYTES
            };
        }
        Ok(serves)
    }

    /// Queues `sums = input · weightsᵀ`.
    ///
    /// # Safety
    /// The addresses must be of device memory that holds matrices of this shape.
    pub unsafe fn multiply(&self, shape: Shape, rows: usize, [sums, input, weights]: [u64; 3]) -> Result<()> {
        let (stream, mut algorithms) = (self.queue.bound()?, self.algorithms.lock().unwrap());
        let mut multiply = || {
            let algorithm = match algorithms.get(&shape) {
                Some(&algorithm) => algorithm,
                None => *algorithms.entry(shape).or_insert(self.choose(shape)?),
            };
            let descriptors = Descriptors::new(shape, rows)?;
            let ((product, [a, b, d]), one, zero) = (descriptors.raw(), 1f32, 0f32);
            // SAFETY: the caller's promise. The two factors are read before the call returns.
            unsafe {
                call!(lt::cublasLtMatmul(
                    self.handle.0,
                    product,
                    (&raw const one).cast(),
                    weights as _,
                    a,
                    input as _,
                    b,
                    (&raw const zero).cast(),
                    sums as _,
                    d,
                    sums as _,
                    d,
                    algorithm.as_ref().map_or(std::ptr::null(), std::ptr::from_ref),
                    self.workspace.region.address as _,
                    WORKSPACE_BYTES,
                    stream.cast(),
                ) in CUBLAS)
            }
        };
        multiply().with_context(|| format!("multiplying {rows} rows by {} x {} weights", shape.outputs, shape.inputs))
    }
}

impl Drop for Blas {
    fn drop(&mut self) {
        if self.queue.wait().is_ok() {
            // SAFETY: nothing else holds the handle, and its context is bound.
            _ = unsafe { call!(lt::cublasLtDestroy(self.handle.0) in CUBLAS) };
        }
    }
}
