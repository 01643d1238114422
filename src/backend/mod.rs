//! What a device must do to run a program: hold memory, decode weights, and run one operation on one batch.
//!
//! The caller owns all device memory, and sizes it beforehand with [`Sizes`]. On one kind of device and at one
//! precision, a row's result has the same bits for any batch, slab and thread count.

mod buffer;
mod call;
pub mod cpu;
pub mod cuda;
mod device;
mod precision;
mod stepper;

use std::sync::Arc;

use anyhow::Result;

pub use buffer::{ALIGNMENT, Buffer, DeviceId, Memory};
pub use call::{Call, Place, Site, Watch};
pub use device::Device;
pub use precision::{Element, F16_MAX, Precision};
pub use stepper::{Stepped, Stepper, Values};

use crate::gguf::Tensor;
use crate::program::{Batch, Format, Op, Part, Program, Shape};

/// What things take on one kind of device at one precision. Pure arithmetic: planning opens no device.
pub trait Sizes: Send + Sync {
    /// The arithmetic's name, for reports.
    fn arithmetic(&self) -> &'static str;

    fn element(&self, format: Format) -> Element;

    fn row_bytes(&self, shape: Shape) -> usize {
        shape.width * self.element(shape.format).bytes()
    }

    fn decoded_bytes(&self, part: &Part) -> usize;

    /// For a batch of at most `rows` rows, scored or not, and a slab of at most `slab`.
    fn scratch_bytes(&self, program: &Program, op: &Op, rows: usize, slab: usize) -> usize;

    /// The batch as this back end's operations want to find it on the device.
    fn batch_tables(&self, batch: &Batch) -> Vec<u8>;

    /// The rows of a batch at which `op` runs best. More are of no use, and may be slower.
    fn best_rows(&self, op: &Op) -> usize;

    /// The decoded bytes of a slab at which operations run best, likewise.
    fn best_slab_bytes(&self) -> usize;
}

/// Waits, on any thread, for the work that was queued before it was made.
pub type Fence = Box<dyn FnOnce() -> Result<()> + Send>;

/// Host memory for bytes on their way to a device.
pub type Staging = Box<dyn std::ops::DerefMut<Target = [u8]>>;

/// One queue of work. Calls take effect in the order made, and may return before they have, unless they say otherwise.
pub trait Backend: Send + Sync {
    fn sizes(&self) -> Arc<dyn Sizes>;

    /// Does the slow first-use work for these operations, such as compiling kernels. Any thread may call it.
    fn warm_up(&self, _program: &Program) -> Result<()> {
        Ok(())
    }

    /// Memory with any content, aligned to [`ALIGNMENT`]. It may be dropped while queued work still uses it.
    fn allocate(&self, bytes: usize) -> Result<Memory>;

    /// Read-only memory that is the mapped tensor, if the device can read that.
    fn map(&self, _tensor: &Arc<Tensor>) -> Option<Memory> {
        None
    }

    /// Memory from which [`Self::upload`] is fastest, on any device of this kind.
    fn staging(&self, bytes: usize) -> Result<Staging> {
        Ok(Box::new(vec![0; bytes]))
    }

    /// Fills `to`. `bytes` may be reused at once.
    fn write(&self, to: &Buffer, bytes: &[u8]) -> Result<()>;

    /// Waits for the queue, then reads all of `from`.
    fn read(&self, from: &Buffer, bytes: &mut [u8]) -> Result<()>;

    /// Fills `to` beside the queue, from any thread, and returns when it is done. No queued work may be using `to`.
    fn upload(&self, to: &Buffer, bytes: &[u8]) -> Result<()>;

    /// Copies from another device's buffer, if this back end can reach it, and returns when it is done.
    fn copy(&self, from: &Buffer, to: &Buffer) -> Result<bool>;

    /// Decodes `stored`, which holds [`Part::stored_bytes`], into the layout that products use.
    fn decode(&self, part: &Part, stored: &Buffer, to: &Buffer) -> Result<()>;

    fn run(&self, call: &Call) -> Result<()>;

    fn fence(&self) -> Result<Fence>;
}

impl dyn Backend + '_ {
    /// Reads values as F32, whatever the device stores.
    pub fn read_values(&self, from: &Buffer, format: Format) -> Result<Vec<f32>> {
        let element = self.sizes().element(format);
        let mut words = vec![0.0f32; from.size().div_ceil(4)];
        self.read(from, &mut bytemuck::cast_slice_mut(&mut words)[..from.size()])?;
        Ok(element.widen(words, from.size() / element.bytes()))
    }
}
