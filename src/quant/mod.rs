//! Weight types: their sizes, and one description each from which everything else is derived.
//!
//! A type is a table row and a function in `types`. The function computes nothing: it returns a `Formula`, which says
//! which bits of a block make up each scale and code. `cpu` turns that into tables of shifts, and `cuda` prints it as
//! source, so the two cannot disagree about a layout.

mod bits;
mod cpu;
mod cuda;
pub mod encode;
mod formula;
mod scalar;
mod scales;
mod types;

use std::fmt;
use std::sync::{LazyLock, OnceLock};

use anyhow::{Result, bail};

use bits::Block;
pub(crate) use cpu::Panel;
use formula::Formula;
use scalar::Scalar;
pub use scales::Scale;
pub(crate) use types::NL4;

pub struct WeightType {
    pub id: u32,
    pub name: &'static str,
    /// Weights in a block.
    pub block: usize,
    pub block_bytes: usize,
    /// Bytes before a row's first block.
    pub row_header: usize,
    /// How many consecutive rows are stored as one interleaved group.
    pub interleave: usize,
    layout: Block,
    coding: Coding,
    plan: OnceLock<cpu::Plan>,
    sites: OnceLock<Vec<scales::Site>>,
}

#[derive(Clone, Copy)]
enum Coding {
    Scalar(Scalar),
    Blocks(fn(&Block) -> Formula),
}

static TYPES: LazyLock<Vec<WeightType>> = LazyLock::new(types::all);

impl WeightType {
    fn new(id: u32, name: &'static str, block: usize, layout: &'static str, coding: Coding) -> Self {
        let layout = Block::parse(block, layout);
        let block_bytes = layout.bytes();
        let (plan, sites) = Default::default();
        Self { id, name, block, block_bytes, row_header: 0, interleave: 1, layout, coding, plan, sites }
    }

    /// Each row starts with this many bytes, of which the first 2 or 4 are its scale.
    fn header(self, row_header: usize) -> Self {
        Self { row_header, ..self }
    }

    fn rows(self, interleave: usize) -> Self {
        Self { interleave, ..self }
    }

    pub fn all() -> impl Iterator<Item = &'static Self> {
        TYPES.iter()
    }

    pub fn by_id(id: u32) -> Option<&'static Self> {
        Self::all().find(|kind| kind.id == id)
    }

    /// The type of a tensor that a file marks with `id`, or what is known of that id.
    pub fn stored_as(id: u32) -> Result<&'static Self> {
        match (Self::by_id(id), id) {
            (Some(kind), _) => Ok(kind),
            (_, 4 | 5 | 37 | 38) => bail!("type {id} is retired; quantize the model again with a current program"),
            (_, 142 | 143) => {
                bail!(
                    "type {id} is retired in ik_llama.cpp, and PrismML's fork has another use for it; neither is read"
                )
            }
            (_, 9 | 15 | 97..=99 | 136 | 147..=150) => {
                bail!("type {id} holds activations, and is never in a sound file")
            }
            _ => bail!("unknown type {id}"),
        }
    }

    /// Another layout that was once written under this type's id, and that only a tensor's size gives away.
    pub fn older_layout(&self) -> Option<&'static str> {
        Some(match self.name {
            "IQ4_KT" => "before 18 June 2025, IQ4_KT had another generator and an 8-byte row header",
            "IQ1_BN" | "IQ2_BN" => "before 25 October 2024, this type had no row scale",
            "I2_S" => "llama.cpp once used this id for IQ4_NL_4_4",
            "Q2_0" => "older PrismML files use this id for 128 weights in 34 bytes",
            _ => return None,
        })
    }

    /// Looks a type up by its name, in any case.
    pub fn by_name(name: &str) -> Option<&'static Self> {
        Self::all().find(|kind| kind.name.eq_ignore_ascii_case(name))
    }

    /// Bytes a row; for an interleaved type, a row's share of its group.
    pub fn row_bytes(&self, columns: usize) -> usize {
        self.row_header + columns / self.block * self.block_bytes
    }

    pub fn tensor_bytes(&self, rows: usize, columns: usize) -> usize {
        rows * self.row_bytes(columns) + if self.name == "I2_S" { 32 } else { 0 }
    }

    /// The factor that I2_S stores after a tensor's last row; 1 for every other type.
    pub fn tensor_scale(&self, tensor: &[u8]) -> f32 {
        match tensor.last_chunk::<32>() {
            Some(tail) if self.name == "I2_S" => bytemuck::pod_read_unaligned(&tail[..4]),
            _ => 1.0,
        }
    }

    /// CUDA source that defines `DEV void decode8(const u8* rows, u64 row, u32 columns, u32 column, float (&out)[8])`:
    /// eight weights from `column`, a multiple of 8, without the tensor's scale. Columns past the row's end give 0 and
    /// are not read. `rows` starts a whole interleaved group, and need not be aligned.
    ///
    /// The source uses `DEV`, `u8`, `u16`, `u32`, `u64`, `f16_to_f32` and `__uint_as_float`.
    pub fn cuda_decoder(&self) -> String {
        cuda::decoder(self)
    }

    /// How a row's header holds its scale.
    fn header_scale(&self) -> Option<Scalar> {
        (self.row_header > 0).then_some(if self.row_header == 2 { Scalar::F16 } else { Scalar::F32 })
    }
}

impl PartialEq for WeightType {
    fn eq(&self, other: &Self) -> bool {
        self.id == other.id
    }
}

impl Eq for WeightType {}

impl fmt::Debug for WeightType {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.write_str(self.name)
    }
}

/// Consecutive stored rows of one tensor, starting with a whole interleaved group.
#[derive(Clone, Copy)]
pub struct Rows<'a> {
    pub kind: &'static WeightType,
    pub columns: usize,
    pub bytes: &'a [u8],
    /// Multiplies every decoded value.
    pub scale: f32,
}
