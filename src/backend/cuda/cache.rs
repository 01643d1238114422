//! Keeps compiled kernels and the verdicts of their checks on disk.
//!
//! An entry is named by the hash of all that it depends on, appears by an atomic rename, and ends with the hash of its
//! content. The cache only saves time: without a folder, or with a damaged entry, the work is done again.

use std::io::{self, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use tempfile::NamedTempFile;
use xxhash_rust::xxh3::xxh3_128;

/// Its number is the version of the entries' format.
const FOLDER: &str = "gperplexity/kernels-1";

fn folder() -> Option<PathBuf> {
    dirs::cache_dir().map(|cache| cache.join(FOLDER))
}

/// A file that is not yet an entry.
fn draft(folder: &Path) -> io::Result<NamedTempFile> {
    std::fs::create_dir_all(folder)?;
    NamedTempFile::new_in(folder)
}

/// Where the cache is and what it holds, if it can be written.
pub fn describe() -> Result<String> {
    const ADVICE: &str = "so each run on a GPU compiles and checks its kernels again; set XDG_CACHE_HOME to a folder";
    let folder = folder().with_context(|| format!("there is no home folder, {ADVICE}"))?;
    draft(&folder).with_context(|| format!("{} cannot be written, {ADVICE}", folder.display()))?;
    Ok(format!("{}, {} entries", folder.display(), folder.read_dir()?.count()))
}

pub struct Entry(Option<PathBuf>);

impl Entry {
    pub fn new(name: &str, depends_on: &str) -> Self {
        let file = format!("{name}-{:032x}", xxh3_128(depends_on.as_bytes()));
        Self(folder().map(|folder| folder.join(file)))
    }

    pub fn read(&self) -> Option<Vec<u8>> {
        let bytes = std::fs::read(self.0.as_ref()?).ok()?;
        let (content, hash) = bytes.split_last_chunk()?;
        (xxh3_128(content).to_le_bytes() == *hash).then(|| content.to_vec())
    }

    pub fn write(&self, content: &[u8]) {
        let Some((path, Some(folder))) = self.0.as_ref().map(|path| (path, path.parent())) else { return };
        let write = || -> io::Result<()> {
            let mut file = draft(folder)?;
            file.write_all(&[content, &xxh3_128(content).to_le_bytes()].concat())?;
            Ok(file.persist(path).map(drop)?)
        };
        if let Err(error) = write() {
            tracing::debug!("cannot write {}: {error}", path.display());
        }
    }
}
