//! A work file: some samples' values at one step of a program. `docs/clusters.md` gives the format.
//!
//! It gets its name only when it is whole and on the disk, and its values are used only if its checksum holds.

use std::fs::{File, Permissions};
use std::io::{BufReader, Read, Seek, SeekFrom};
use std::os::unix::fs::{FileExt, PermissionsExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};
use tempfile::NamedTempFile;
use xxhash_rust::xxh3::Xxh3;

const MAGIC: [u8; 8] = *b"GPPLWORK";
const VERSION: u64 = 1;
/// Far above the peaks of a thousand layers and a list of a million samples.
const MAX_LABEL_BYTES: u64 = 64 << 20;

pub(super) const EXTENSION: &str = "work";

#[derive(Clone, Copy, Default, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
struct Header {
    magic: [u8; 8],
    version: u64,
    value_bytes: u64,
    /// Of all that follows the header.
    checksum: u64,
}

const HEADER_BYTES: u64 = size_of::<Header>() as u64;

#[derive(Serialize, Deserialize)]
pub(super) struct Label {
    pub key: String,
    /// The first step that the samples have not been through.
    pub step: usize,
    /// In increasing order.
    pub samples: Vec<usize>,
    /// Each one's place, magnitude, sample and row.
    pub peaks: Vec<(u32, f32, usize, usize)>,
}

/// Where each sample's rows of each value lie, one sample after another.
pub(super) struct Offsets {
    starts: Vec<u64>,
    values: usize,
}

impl Offsets {
    /// `lengths` has, for each sample, the number of floats of each of `values` values.
    pub fn new(values: usize, lengths: impl Iterator<Item = usize>) -> Self {
        let mut starts = vec![HEADER_BYTES];
        lengths.for_each(|length| starts.push(starts[starts.len() - 1] + (length * size_of::<f32>()) as u64));
        Self { starts, values }
    }

    fn start(&self, position: usize, value: usize) -> u64 {
        self.starts[position * self.values + value]
    }

    fn end(&self) -> u64 {
        self.starts[self.starts.len() - 1]
    }
}

fn checksum(file: &File) -> Result<u64> {
    let (mut hash, mut buffer, mut offset) = (Xxh3::new(), vec![0; 256 << 10], HEADER_BYTES);
    while let count @ 1.. = file.read_at(&mut buffer, offset)? {
        hash.update(&buffer[..count]);
        offset += count as u64;
    }
    Ok(hash.digest())
}

/// A work file that is being written. Dropping it removes it.
pub(super) struct Draft {
    file: NamedTempFile,
    offsets: Offsets,
}

impl Draft {
    pub fn new(folder: &Path, prefix: &str, offsets: Offsets) -> Result<Self> {
        let mut builder = tempfile::Builder::new();
        let file = builder.prefix(prefix).permissions(Permissions::from_mode(0o666)).tempfile_in(folder)?;
        Ok(Self { file, offsets })
    }

    /// `position` counts within the file's samples, and `value` within its values.
    pub fn write(&self, position: usize, value: usize, rows: &[f32]) -> Result<()> {
        Ok(self.file.as_file().write_all_at(bytemuck::cast_slice(rows), self.offsets.start(position, value))?)
    }

    pub fn finish(self, label: &Label) -> Result<PathBuf> {
        let (file, end) = (self.file.as_file(), self.offsets.end());
        file.write_all_at(&serde_json::to_vec(label)?, end)?;
        let checksum = checksum(file)?;
        let header = Header { magic: MAGIC, version: VERSION, value_bytes: end - HEADER_BYTES, checksum };
        file.write_all_at(bytemuck::bytes_of(&header), 0)?;
        file.sync_all()?;
        let name = format!("{:08}-{}-{checksum:016x}.{EXTENSION}", label.samples[0], label.step);
        let path = self.file.path().with_file_name(name);
        self.file.persist(&path)?;
        Ok(path)
    }
}

pub(super) struct Piece {
    pub path: PathBuf,
    pub label: Label,
    file: File,
    offsets: Offsets,
    checksum: u64,
}

impl Piece {
    /// Reads no values. `offsets` judges the label, and says what a file with that label holds.
    pub fn open(path: &Path, offsets: impl FnOnce(&Label) -> Result<Offsets>) -> Result<Self> {
        let (mut file, mut header) = (File::open(path)?, Header::default());
        file.read_exact(bytemuck::bytes_of_mut(&mut header)).context("it is cut short")?;
        ensure!(header.magic == MAGIC, "it is not a work file");
        ensure!(header.version == VERSION, "its format is version {}, not {VERSION}", header.version);
        ensure!(header.value_bytes < file.metadata()?.len(), "it is cut short");
        let end = file.seek(SeekFrom::Start(HEADER_BYTES + header.value_bytes))?;
        let label = serde_json::from_reader(BufReader::new((&file).take(MAX_LABEL_BYTES)))?;
        let offsets = offsets(&label)?;
        ensure!(offsets.end() == end, "it has the wrong size");
        Ok(Self { path: path.to_owned(), label, file, offsets, checksum: header.checksum })
    }

    /// Reads the whole file.
    pub fn verify(&self) -> Result<()> {
        ensure!(checksum(&self.file)? == self.checksum, "its checksum is wrong");
        Ok(())
    }

    /// The counterpart of [`Draft::write`].
    pub fn read(&self, position: usize, value: usize, rows: &mut [f32]) -> Result<()> {
        let read = self.file.read_exact_at(bytemuck::cast_slice_mut(rows), self.offsets.start(position, value));
        read.with_context(|| format!("cannot read {}", self.path.display()))
    }
}
