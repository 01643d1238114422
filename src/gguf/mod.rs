//! GGUF files: opening a model, whole or in shards, and writing one.
//!
//! Opening reads headers only. Afterwards every tensor is known to lie inside its file and apart from the others.

mod header;
mod metadata;
mod shards;
mod tensor;
mod write;

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, ensure};

pub use metadata::{FromValue, Metadata, Value};
pub use shards::shard_name;
pub use tensor::{Shard, Tensor, check_unchanged};
pub use write::{TensorLayout, Writer};

#[derive(Clone, Debug)]
pub struct ModelFile {
    /// The first shard's path.
    pub path: PathBuf,
    pub metadata: Metadata,
    shard_paths: Vec<PathBuf>,
    tensors: Vec<Arc<Tensor>>,
    index: HashMap<String, usize>,
}

impl ModelFile {
    /// Opens a model by its file, or by any of its shards.
    pub fn open(path: &Path) -> Result<Self> {
        let given = Part::open(path)?;
        let mut parts = match given.place {
            (_, 0 | 1) => vec![given],
            (index, count) => open_shards(path, index, count)?,
        };
        let (path, metadata) = (parts[0].shard.path().to_owned(), std::mem::take(&mut parts[0].metadata));
        let split = parts.len() > 1;
        let shard_paths = parts.iter().map(|part| part.shard.path().to_owned()).collect();
        let tensors: Vec<_> = parts.into_iter().flat_map(|part| part.tensors).map(Arc::new).collect();
        let mut index = HashMap::new();
        for (at, tensor) in tensors.iter().enumerate() {
            let unique = index.insert(tensor.name.clone(), at).is_none();
            ensure!(unique, "{}: tensor {} occurs twice", tensor.shard.path().display(), tensor.name);
        }
        if let Some(total) = metadata.optional::<usize>("split.tensors.count")?.filter(|_| split) {
            let found = tensors.len();
            ensure!(total == found, "{}: the shards should hold {total} tensors, but hold {found}", path.display());
        }
        Ok(Self { path, metadata, shard_paths, tensors, index })
    }

    /// All its files, in order, also those without a tensor.
    pub fn shard_paths(&self) -> &[PathBuf] {
        &self.shard_paths
    }

    /// All tensors, in file order.
    pub fn tensors(&self) -> &[Arc<Tensor>] {
        &self.tensors
    }

    pub fn tensor(&self, name: &str) -> Option<&Arc<Tensor>> {
        self.index.get(name).map(|&at| &self.tensors[at])
    }
}

fn open_shards(given: &Path, index: usize, count: usize) -> Result<Vec<Part>> {
    let paths = shards::siblings(given, index, count).with_context(|| given.display().to_string())?;
    let (mut tensors, limit) = (0, header::MAX_TENSORS);
    let open = |(index, path): (usize, &PathBuf)| {
        let mut part = Part::open(path)?;
        let (found, of) = part.place;
        ensure!((found, of) == (index, count), "{}: its header says shard {} of {of}", path.display(), found + 1);
        tensors += part.tensors.len() as u64;
        ensure!(
            tensors <= limit,
            "{}: the shards up to here hold {tensors} tensors; the limit is {limit}",
            path.display()
        );
        if index > 0 {
            // Some writers repeat the vocabulary in every shard.
            part.metadata = Metadata::default();
        }
        Ok(part)
    };
    paths.iter().enumerate().map(open).collect()
}

/// One file of a model.
struct Part {
    shard: Arc<Shard>,
    metadata: Metadata,
    tensors: Vec<Tensor>,
    /// Its index among the shards, and their number.
    place: (usize, usize),
}

impl Part {
    fn open(path: &Path) -> Result<Self> {
        let read = || {
            let shard = Arc::new(Shard::open(path)?);
            let header::Header { metadata, tensors, alignment, data_start } = header::parse(shard.map())?;
            let tensors = tensors.into_iter().map(|entry| Tensor::new(entry, &shard, data_start));
            let tensors = tensors.collect::<Result<Vec<_>>>()?;
            check_extents(&tensors, shard.map().len(), alignment as usize)?;
            let place = (metadata.optional("split.no")?.unwrap_or(0), metadata.optional("split.count")?.unwrap_or(1));
            anyhow::Ok(Self { shard, metadata, tensors, place })
        };
        read().with_context(|| path.display().to_string())
    }
}

/// Sizes are not stored, so the distance to the next tensor is the only evidence that a type has the layout we assume.
fn check_extents(tensors: &[Tensor], file_bytes: usize, alignment: usize) -> Result<()> {
    let mut ordered: Vec<_> = tensors.iter().collect();
    ordered.sort_by_key(|tensor| (tensor.extent.start, tensor.extent.end));
    for pair in ordered.windows(2) {
        let (tensor, next) = (pair[0], pair[1]);
        let (name, kind, size, room) =
            (&tensor.name, tensor.kind.name, tensor.size(), next.extent.start - tensor.extent.start);
        ensure!(
            size <= room,
            "tensors overlap: {name} ({kind}) needs {size} bytes, but {} starts after {room}{}",
            next.name,
            older_layout(tensor)
        );
    }
    let Some(last) = ordered.last() else { return Ok(()) };
    if let Some(cut) = ordered.iter().find(|tensor| tensor.extent.end > file_bytes) {
        let (needed, name) = (last.extent.end, &cut.name);
        anyhow::bail!(
            "the file is cut short: it has {file_bytes} of {needed} bytes, and ends before the end of {name}"
        );
    }
    let ends = ordered.iter().skip(1).map(|next| next.extent.start).chain([file_bytes]);
    for (tensor, end) in ordered.iter().zip(ends) {
        let (name, kind, size, room) = (&tensor.name, tensor.kind.name, tensor.size(), end - tensor.extent.start);
        ensure!(
            room <= size.next_multiple_of(alignment),
            "{name} ({kind}) needs {size} bytes, but the file gives it {room}: it is damaged, or was written with \
             another layout under the same type id{}",
            older_layout(tensor)
        );
    }
    Ok(())
}

fn older_layout(tensor: &Tensor) -> String {
    tensor.kind.older_layout().map(|history| format!(" ({history})")).unwrap_or_default()
}
