//! The CPU back end. Every value is stored in F32, and every operation is finished when its call returns.
//!
//! Products and attention share one inner kernel, on 16-bit integers by default and on F32 for the other precisions.

mod attention;
mod cache;
mod context;
mod contrast;
mod delta_net;
mod kernel;
mod memory;
mod pack;
mod product;
mod route;
mod rowwise;
mod team;
mod tile;
mod tiling;
pub(crate) mod vector;
mod weights;

use std::sync::{Arc, LazyLock};

use anyhow::{Result, bail};

use self::context::Context;
use self::kernel::Kernel;
use self::memory::HostMemory;
use self::team::Team;
use super::{Backend, Buffer, Call, Element, Fence, Memory, Precision, Sizes};
use crate::gguf::Tensor;
use crate::program::{Batch, Format, Matrix, Op, Part, Program};
pub use crate::simd::instruction_set;

/// Clones share the threads.
#[derive(Clone)]
pub struct Cpu {
    arithmetic: Arithmetic,
    team: Arc<Team>,
}

#[derive(Clone, Copy)]
struct Arithmetic {
    kernel: Kernel,
    /// What narrow values and weights are rounded to.
    narrow: Element,
}

impl Arithmetic {
    fn new(precision: Precision) -> Self {
        let narrow = match precision {
            Precision::Bf16 => Element::Bf16,
            Precision::F16 => Element::F16,
            Precision::Auto | Precision::Fine | Precision::F32 => Element::F32,
        };
        Self { kernel: Kernel::new(matches!(precision, Precision::Auto | Precision::Fine)), narrow }
    }

    fn kernel_for(&self, matrix: &Matrix) -> Kernel {
        if matrix.exact { Kernel::new(false) } else { self.kernel }
    }
}

fn cores() -> usize {
    static CORES: LazyLock<usize> = LazyLock::new(|| std::thread::available_parallelism().map_or(1, usize::from));
    *CORES
}

pub fn sizes(precision: Precision) -> Arc<dyn Sizes> {
    Arc::new(Arithmetic::new(precision))
}

impl Sizes for Arithmetic {
    fn arithmetic(&self) -> &'static str {
        match self.narrow {
            Element::Bf16 => "BF16 operands, F32 sums",
            Element::F16 => "F16 operands, F32 sums",
            Element::F32 if self.kernel.integer => "16-bit integer operands, exact sums",
            Element::F32 => "F32",
        }
    }

    fn element(&self, _: Format) -> Element {
        Element::F32
    }

    fn decoded_bytes(&self, part: &Part) -> usize {
        weights::decoded_bytes(*self, part)
    }

    fn scratch_bytes(&self, _: &Program, op: &Op, rows: usize, slab: usize) -> usize {
        if let Op::Contrast(op) = op {
            return 4 * contrast::scratch_words(*self, op, rows, slab);
        }
        let Some(matrix) = op.matrices().into_iter().next() else { return 0 };
        let chosen = if let Op::Product(op) = op { op.routing.map_or(1, |routing| routing.chosen) } else { 1 };
        4 * tiling::scratch_words(
            self.kernel_for(matrix),
            matrix.inputs(),
            rows * chosen,
            matrix.experts.min(slab.max(1)),
        )
    }

    fn batch_tables(&self, _: &Batch) -> Vec<u8> {
        Vec::new()
    }

    fn best_rows(&self, op: &Op) -> usize {
        // Dense steps want their values in cache. Slabs want every row that they can get.
        if op.slabs().is_some() { usize::MAX / 1024 } else { 1024.max(128 * cores()) }
    }

    fn best_slab_bytes(&self) -> usize {
        cores().max(8) << 21
    }
}

impl Cpu {
    /// With 0 threads, it takes one for each core.
    pub fn new(precision: Precision, threads: usize) -> Result<Self> {
        let team = Team::new(if threads == 0 { cores() } else { threads })?;
        Ok(Self { arithmetic: Arithmetic::new(precision), team: Arc::new(team) })
    }
}

impl Backend for Cpu {
    fn sizes(&self) -> Arc<dyn Sizes> {
        Arc::new(self.arithmetic)
    }

    fn allocate(&self, bytes: usize) -> Result<Memory> {
        Ok(Box::new(HostMemory::allocate(bytes)?))
    }

    fn map(&self, tensor: &Arc<Tensor>) -> Option<Memory> {
        Some(Box::new(HostMemory::Mapped(tensor.clone())))
    }

    fn write(&self, to: &Buffer, bytes: &[u8]) -> Result<()> {
        memory::write(to)?.copy_from_slice(bytes);
        Ok(())
    }

    fn read(&self, from: &Buffer, bytes: &mut [u8]) -> Result<()> {
        bytes.copy_from_slice(&memory::read(from)?);
        Ok(())
    }

    fn upload(&self, to: &Buffer, bytes: &[u8]) -> Result<()> {
        self.write(to, bytes)
    }

    fn copy(&self, from: &Buffer, to: &Buffer) -> Result<bool> {
        if from.memory::<HostMemory>().is_none() {
            return Ok(false);
        }
        self.write(to, &memory::read(from)?).map(|()| true)
    }

    fn decode(&self, part: &Part, stored: &Buffer, to: &Buffer) -> Result<()> {
        weights::decode(&self.team, self.arithmetic, part, stored, to)
    }

    fn run(&self, call: &Call) -> Result<()> {
        let context = Context::new(call, &self.team, self.arithmetic);
        match call.op() {
            Op::Embed(op) => rowwise::embed(&context, op),
            Op::Select { input, output } => rowwise::select(&context, *input, *output),
            Op::Norm(op) => rowwise::norm(&context, op),
            Op::Product(op) => product::product(&context, op),
            Op::Pointwise(op) => rowwise::pointwise(&context, op),
            Op::Rope(op) => rowwise::rope(&context, op),
            Op::Round(op) => cache::round(&context, op),
            Op::Attention(op) => attention::attention(&context, op),
            Op::Conv(op) => rowwise::conv(&context, op),
            Op::DeltaNet(op) => delta_net::delta_net(&context, op),
            Op::Route(op) => route::route(&context, op),
            Op::Score(op) => product::score(&context, op),
            Op::Contrast(op) => contrast::contrast(&context, op),
            Op::Emit(_) | Op::Feed(_) => bail!("the engine moves values to and from the host"),
        }?;
        context.report()
    }

    fn fence(&self) -> Result<Fence> {
        Ok(Box::new(|| Ok(())))
    }
}
