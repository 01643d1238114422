//! A stored tensor: its shape, its type, and the way to its bytes.

use std::collections::HashSet;
use std::fmt;
use std::fs::{File, Metadata};
use std::ops::Range;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use memmap2::Mmap;

use super::header::TensorEntry;
use crate::quant::{Rows, WeightType};

const MAX_DIMENSION: u64 = 1 << 31;
const MAX_ELEMENTS: u64 = 1 << 44;

/// One mapped file. No descriptor is kept, because a model may have more shards than a process may hold open.
#[derive(Debug)]
pub struct Shard {
    path: PathBuf,
    map: Mmap,
    stamp: Stamp,
}

/// What changes when a file is written to or replaced.
type Stamp = (u64, u64, i64, i64);

fn stamp(file: &Metadata) -> Stamp {
    (file.ino(), file.size(), file.mtime(), file.mtime_nsec())
}

/// Fails if a tensor's file is no longer as it was opened, since what was read may then be a mix of two models.
pub fn check_unchanged<'a>(tensors: impl IntoIterator<Item = &'a Arc<Tensor>>) -> Result<()> {
    let mut seen = HashSet::new();
    for shard in tensors.into_iter().map(|tensor| &tensor.shard).filter(|&shard| seen.insert(Arc::as_ptr(shard))) {
        // A file that has only been removed lives on in its mapping.
        let is_same = shard.path.metadata().ok().is_none_or(|now| stamp(&now) == shard.stamp);
        ensure!(is_same, "{} was changed or cut short while it was in use", shard.path.display());
    }
    Ok(())
}

impl Shard {
    pub(super) fn open(path: &Path) -> Result<Self> {
        // Opening a named pipe would wait for a writer.
        ensure!(path.metadata()?.is_file(), "not a regular file");
        let file = File::open(path)?;
        // SAFETY: the mapping is only read. Another process that rewrites the model meanwhile changes the bytes, which
        // are plain data at every use, and every extent is checked against the length at open.
        let map = unsafe { Mmap::map(&file) }?;
        Ok(Self { path: path.to_owned(), map, stamp: stamp(&file.metadata()?) })
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    pub fn map(&self) -> &Mmap {
        &self.map
    }
}

pub struct Tensor {
    pub name: String,
    /// As stored, fastest axis first: columns, rows, experts.
    pub dims: Vec<usize>,
    pub kind: &'static WeightType,
    pub shard: Arc<Shard>,
    /// Where the tensor lies in its shard's file.
    pub extent: Range<usize>,
}

/// Leaves out where it is stored, so that a printed program describes a model wherever that lies.
impl fmt::Debug for Tensor {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        write!(out, "{:?} {} {:?}", self.name, self.kind.name, self.dims)
    }
}

impl Tensor {
    pub(super) fn new(entry: TensorEntry, shard: &Arc<Shard>, data_start: u64) -> Result<Self> {
        let TensorEntry { name, dims, type_id, offset } = entry;
        let kind = WeightType::stored_as(type_id).with_context(|| format!("tensor {name}"))?;
        let elements = dims.iter().try_fold(1u64, |product, &dim| product.checked_mul(dim.max(1)));
        ensure!(
            dims.iter().all(|&dim| dim <= MAX_DIMENSION) && elements.is_some_and(|count| count <= MAX_ELEMENTS),
            "tensor {name} has the shape {dims:?}; the limits are 2^31 a dimension and 2^44 values"
        );
        ensure!(offset < 1 << 60, "tensor {name} has the impossible offset {offset}");
        let start = (data_start + offset) as usize;
        let dims = dims.into_iter().map(|dim| dim as usize).collect();
        let mut tensor = Self { name, dims, kind, shard: shard.clone(), extent: start..start };
        ensure!(
            tensor.columns().is_multiple_of(kind.block) && tensor.dim(1).is_multiple_of(kind.interleave),
            "tensor {} has the shape {:?}, but {} comes in blocks of {} columns and {} rows",
            tensor.name,
            tensor.dims,
            kind.name,
            kind.block,
            kind.interleave
        );
        tensor.extent.end += kind.tensor_bytes(tensor.rows(), tensor.columns());
        Ok(tensor)
    }

    /// A tensor of no file, for checks. It has mapped bytes only: [`Self::read_at`] fails.
    pub fn in_memory(name: &str, dims: Vec<usize>, kind: &'static WeightType, bytes: &[u8]) -> Result<Arc<Self>> {
        let mut map = memmap2::MmapMut::map_anon(bytes.len())?;
        map.copy_from_slice(bytes);
        let shard = Arc::new(Shard { path: PathBuf::new(), map: map.make_read_only()?, stamp: Stamp::default() });
        let tensor = Self { name: name.into(), dims, kind, shard, extent: 0..bytes.len() };
        ensure!(bytes.len() == kind.tensor_bytes(tensor.rows(), tensor.columns()), "{name} has the wrong size");
        Ok(Arc::new(tensor))
    }

    /// The size along `axis`; 1 beyond the stored dimensions.
    pub fn dim(&self, axis: usize) -> usize {
        self.dims.get(axis).copied().unwrap_or(1)
    }

    pub fn columns(&self) -> usize {
        self.dim(0)
    }

    /// Rows over all outer dimensions.
    pub fn rows(&self) -> usize {
        self.dims.iter().skip(1).product()
    }

    pub fn elements(&self) -> usize {
        self.dims.iter().product()
    }

    pub fn size(&self) -> usize {
        self.extent.len()
    }

    pub fn row_bytes(&self) -> usize {
        self.kind.row_bytes(self.columns())
    }

    /// The mapped bytes.
    pub fn bytes(&self) -> &[u8] {
        &self.shard.map[self.extent.clone()]
    }

    /// The mapped rows, ready to decode.
    pub fn stored_rows(&self) -> Rows<'_> {
        let bytes = self.bytes();
        Rows { kind: self.kind, columns: self.columns(), bytes, scale: self.kind.tensor_scale(bytes) }
    }

    /// Fills `out` from byte `offset` of the tensor by a positional read, which is the fast way into pinned memory.
    pub fn read_at(&self, offset: usize, out: &mut [u8]) -> Result<()> {
        let path = &self.shard.path;
        File::open(path)
            .and_then(|file| file.read_exact_at(out, (self.extent.start + offset) as u64))
            .with_context(|| format!("cannot read tensor {} from {}", self.name, path.display()))
    }

    /// All values, decoded. For small tensors.
    pub fn to_f32(&self) -> Vec<f32> {
        let mut values = vec![0.0; self.elements()];
        self.stored_rows().decode(0, &mut values);
        values
    }
}
