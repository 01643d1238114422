//! Holds encoded tensors on disk until they are needed, in a GGUF file that goes away with it.
//!
//! The file has its full length from the start, so a program can refer to a tensor as soon as that has been written.

use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::Arc;
use std::time::SystemTime;

use anyhow::{Context, Result};
use tempfile::NamedTempFile;

use crate::gguf::{Metadata, ModelFile, Tensor, TensorLayout, Value, Writer};
use crate::program::{Op, Program};

const ALIGNMENT: usize = 32;

pub struct Store {
    scratch: NamedTempFile,
    file: ModelFile,
    created: SystemTime,
}

impl Store {
    pub(super) fn new(folder: &Path, layouts: &[TensorLayout]) -> Result<Self> {
        let create = || {
            let scratch = tempfile::Builder::new().prefix(".gperplexity-").tempfile_in(folder)?;
            let keys = Metadata::from_iter([("general.alignment", Value::U32(ALIGNMENT as u32))]);
            Writer::new(scratch.as_file(), &keys, layouts)?;
            let data: usize = layouts.iter().map(|layout| layout.size().next_multiple_of(ALIGNMENT)).sum();
            scratch.as_file().set_len(scratch.as_file().metadata()?.len() + data as u64)?;
            let created = scratch.as_file().metadata()?.modified()?;
            anyhow::Ok(Self { file: ModelFile::open(scratch.path())?, scratch, created })
        };
        create().with_context(|| format!("cannot write a scratch file in {}", folder.display()))
    }

    pub fn tensor(&self, name: &str) -> Option<&Arc<Tensor>> {
        self.file.tensor(name)
    }

    /// Writes rows of one of its tensors, from `row` on. Any thread may.
    pub(super) fn write(&self, tensor: &Tensor, row: usize, bytes: &[u8]) -> Result<()> {
        let written =
            self.scratch.as_file().write_all_at(bytes, (tensor.extent.start + row * tensor.row_bytes()) as u64);
        written.with_context(|| format!("cannot write {}", self.scratch.path().display()))
    }

    /// Makes a program's products use the stored tensor of this name.
    pub(super) fn replace(&self, program: &mut Program, name: &str) -> Result<()> {
        let products = program.steps.iter_mut().filter(|step| !matches!(step.op, Op::Embed(_)));
        for matrix in products.flat_map(|step| step.op.tables_mut()).filter(|matrix| matrix.tensor.name == name) {
            matrix.tensor = self.tensor(name).expect("it was made with this tensor").clone();
        }
        // The engine refuses a file that has changed since it was opened. This one changes only where nothing reads yet.
        Ok(self.scratch.as_file().set_modified(self.created)?)
    }
}
