//! The legacy `.dat` form of an imatrix: means times a number of calls, with no count for each expert.

use std::fs::File;
use std::io::{BufRead, BufReader, Read, Write};
use std::path::Path;

use anyhow::{Context, Result, ensure};

use super::{Entry, Imatrix};

/// The form does not say how many tokens a call had. This is the default of the programs that write it.
const CALL_TOKENS: u32 = 512;
/// Far above any name of a tensor or a text, and far below what other kinds of file have in that place.
const MAX_NAME_BYTES: usize = 1 << 16;

pub(super) fn read(path: &Path) -> Result<Imatrix> {
    let mut file = Fields(BufReader::new(File::open(path)?));
    file.imatrix().context("it is no GGUF file, and no whole file of the legacy form")
}

struct Fields(BufReader<File>);

impl Fields {
    fn imatrix(&mut self) -> Result<Imatrix> {
        let mut imatrix = Imatrix { chunk_size: CALL_TOKENS, ..Imatrix::default() };
        for _ in 0..self.count()? {
            let (name, calls, values) = (self.name()?, self.count()?.max(1), self.count()?);
            let means: Vec<f32> = bytemuck::pod_collect_to_vec(&self.bytes(4 * values)?);
            let sums = means.into_iter().map(|value| value * CALL_TOKENS as f32).collect();
            let entry = Entry { sums, counts: vec![calls as f32 * CALL_TOKENS as f32] };
            ensure!(!imatrix.entries.contains_key(&name), "{name} occurs twice");
            imatrix.entries.insert(name, entry);
        }
        if !self.0.fill_buf()?.is_empty() {
            imatrix.chunks = self.count()? as u32;
            imatrix.datasets.extend(Some(self.name()?).filter(|name| !name.is_empty()));
        }
        Ok(imatrix)
    }

    /// Memory grows with what the file has, and not with what it claims.
    fn bytes(&mut self, count: usize) -> Result<Vec<u8>> {
        let mut bytes = Vec::new();
        ensure!(self.0.by_ref().take(count as u64).read_to_end(&mut bytes)? == count, "it ends too early");
        Ok(bytes)
    }

    fn count(&mut self) -> Result<usize> {
        usize::try_from(bytemuck::pod_read_unaligned::<i32>(&self.bytes(4)?)).ok().context("a count is negative")
    }

    fn name(&mut self) -> Result<String> {
        let length = self.count()?;
        ensure!(length <= MAX_NAME_BYTES, "a name would have {length} bytes");
        Ok(String::from_utf8_lossy(&self.bytes(length)?).into_owned())
    }
}

pub(super) fn write(imatrix: &Imatrix, out: &mut dyn Write) -> Result<()> {
    let count = |count: usize| anyhow::Ok(i32::try_from(count)?.to_le_bytes());
    let name = |name: &str| anyhow::Ok([&count(name.len())?, name.as_bytes()].concat());
    out.write_all(&count(imatrix.entries.len())?)?;
    for (weight, entry) in &imatrix.entries {
        let calls = (entry.counts.iter().copied().fold(1.0, f32::max) / CALL_TOKENS as f32).ceil();
        let values: Vec<f32> = entry.means().into_iter().map(|mean| mean * calls).collect();
        out.write_all(&[&name(weight)?[..], &count(calls as usize)?, &count(values.len())?].concat())?;
        out.write_all(bytemuck::cast_slice(&values))?;
    }
    out.write_all(&count(imatrix.chunks as usize)?)?;
    Ok(out.write_all(&name(imatrix.datasets.last().map_or("", String::as_str))?)?)
}
