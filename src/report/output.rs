//! Files that the user asked for: checked before the long work, and written whole or not at all.

use std::fs::{self, File, Permissions};
use std::io::{self, BufWriter, Read, Write};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use tempfile::{NamedTempFile, TempPath};
use xxhash_rust::xxh3::xxh3_64;

use super::bytes;

/// How llama.cpp's base files start.
pub const LOGITS_MAGIC: &[u8] = b"_logits_";

#[derive(Clone, Debug)]
pub struct OutputFile {
    /// As the user wrote it.
    path: PathBuf,
    target: Target,
}

#[derive(Clone, Debug, PartialEq)]
enum Target {
    Stdout,
    /// A pipe or a device, which a rename would destroy.
    Stream(PathBuf),
    /// With links resolved, so that a rename replaces the file and not the link to it.
    File(PathBuf),
}

impl OutputFile {
    /// Checks that `path` can be written and is none of `inputs`, under any name. `-` is stdout. The file is not changed.
    pub fn new(path: &Path, inputs: &[impl AsRef<Path>]) -> Result<Self> {
        let target = Target::find(path, inputs).with_context(|| format!("cannot write {}", path.display()))?;
        Ok(Self { path: path.to_owned(), target })
    }

    /// The same for a report, which also never replaces a GGUF file, as that may be a shard that nobody named, or a base
    /// file, which may be hours of work.
    pub fn for_report(path: &Path, inputs: &[impl AsRef<Path>]) -> Result<Self> {
        let output = Self::new(path, inputs)?;
        let start = output.existing_start();
        ensure!(!start.starts_with(b"GGUF"), "cannot write {}: it is a GGUF file", path.display());
        ensure!(start != LOGITS_MAGIC, "cannot write {}: it is a base file", path.display());
        Ok(output)
    }

    /// Up to eight first bytes of the file that writing would replace.
    pub fn existing_start(&self) -> Vec<u8> {
        let mut start = vec![];
        if let Target::File(existing) = &self.target {
            let _ = File::open(existing).and_then(|file| file.take(8).read_to_end(&mut start));
        }
        start
    }

    /// What its disk has room for; none for a stream. A file that it replaces stays until it is whole.
    pub fn free_bytes(&self) -> Result<Option<usize>> {
        let Target::File(path) = &self.target else { return Ok(None) };
        let disk = rustix::fs::statvfs(path.parent().unwrap_or(path));
        let disk = disk.with_context(|| format!("cannot find the free space for {}", self.path.display()))?;
        Ok(Some(disk.f_bavail.saturating_mul(disk.f_frsize) as usize))
    }

    pub fn ensure_room(&self, needed: usize) -> Result<()> {
        let Some(free) = self.free_bytes()?.filter(|&free| free < needed) else { return Ok(()) };
        bail!("cannot write {}: it needs {}, and its disk has {} free", self.path.display(), bytes(needed), bytes(free))
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    pub fn is_stdout(&self) -> bool {
        self.target == Target::Stdout
    }

    /// Whether writing both would lose or garble one.
    pub fn collides_with(&self, other: &Self) -> bool {
        self.target == other.target && !matches!(self.target, Target::Stream(_))
    }

    /// Replaces the file by what `fill` writes, once all of that is on the disk.
    pub fn write<T>(&self, fill: impl FnOnce(&mut (dyn Write + Send)) -> Result<T>) -> Result<T> {
        let (value, draft) = self.draft(fill)?;
        draft.commit().map(|()| value)
    }

    /// Puts what `fill` writes on the disk, but not yet in the file's place.
    pub fn draft<T>(&self, fill: impl FnOnce(&mut (dyn Write + Send)) -> Result<T>) -> Result<(T, Draft<'_>)> {
        let buffered = |out: &mut (dyn Write + Send)| {
            let mut out = BufWriter::new(out);
            let value = fill(&mut out)?;
            out.flush()?;
            anyhow::Ok(value)
        };
        let write = || match &self.target {
            Target::Stdout => Ok((buffered(&mut io::stdout())?, None)),
            Target::Stream(path) => Ok((buffered(&mut File::options().write(true).open(path)?)?, None)),
            Target::File(path) => {
                let mut draft = draft_beside(path)?;
                let value = buffered(draft.as_file_mut())?;
                draft.as_file().sync_all()?;
                anyhow::Ok((value, Some((draft.into_temp_path(), path.as_path()))))
            }
        };
        let (value, rename) = write().with_context(|| format!("cannot write {}", self.path.display()))?;
        Ok((value, Draft(rename)))
    }
}

/// A whole file under a temporary name, and the name that it is to get. Dropping it removes it.
pub struct Draft<'a>(Option<(TempPath, &'a Path)>);

impl Draft<'_> {
    pub fn commit(self) -> Result<()> {
        let Some((draft, path)) = self.0 else { return Ok(()) };
        draft.persist(path).with_context(|| format!("cannot write {}", path.display()))
    }
}

impl Target {
    fn find(path: &Path, inputs: &[impl AsRef<Path>]) -> Result<Self> {
        if path == "-" || path == "/dev/stdout" {
            return Ok(Self::Stdout);
        }
        let resolved = match fs::metadata(path) {
            Ok(found) if found.is_dir() => bail!("it is a folder"),
            Ok(found) if !found.is_file() => return Ok(Self::Stream(path.to_owned())),
            Ok(found) => {
                let same = |input: fs::Metadata| (input.dev(), input.ino()) == (found.dev(), found.ino());
                ensure!(!inputs.iter().flat_map(fs::metadata).any(same), "it is an input of this command");
                ensure!(!found.permissions().readonly(), "it is read-only");
                path.canonicalize()?
            }
            Err(error) if error.kind() == io::ErrorKind::NotFound => {
                let absolute = std::path::absolute(path)?;
                let name = absolute.file_name().filter(|_| !path.to_string_lossy().ends_with('/'));
                let (folder, name) = absolute.parent().zip(name).context("it names a folder")?;
                folder.canonicalize().context("its folder does not exist")?.join(name)
            }
            Err(error) => return Err(error.into()),
        };
        draft_beside(&resolved)?;
        remove_abandoned_drafts(&resolved);
        Ok(Self::File(resolved))
    }
}

/// A temporary file in the same folder, with the permissions that `path` has or that a new file would get.
fn draft_beside(path: &Path) -> io::Result<NamedTempFile> {
    let permissions = fs::metadata(path).map_or(Permissions::from_mode(0o666), |found| found.permissions());
    let (prefix, folder) = (draft_prefix(path), path.parent().unwrap_or(path));
    let draft = tempfile::Builder::new().prefix(&prefix).permissions(permissions).tempfile_in(folder)?;
    // Where files cannot be locked, no draft is ever taken for abandoned.
    _ = draft.as_file().try_lock();
    Ok(draft)
}

fn draft_prefix(path: &Path) -> String {
    format!(".gperplexity-{:016x}-", xxh3_64(path.file_name().unwrap_or_default().as_encoded_bytes()))
}

/// A killed command leaves its draft, which is hidden and may be huge.
fn remove_abandoned_drafts(path: &Path) {
    let (prefix, entries) = (draft_prefix(path), fs::read_dir(path.parent().unwrap_or(path)).into_iter().flatten());
    for entry in entries.flatten().filter(|entry| entry.file_name().to_string_lossy().starts_with(&prefix)) {
        if File::options().write(true).open(entry.path()).is_ok_and(|draft| draft.try_lock().is_ok()) {
            _ = fs::remove_file(entry.path());
        }
    }
}
