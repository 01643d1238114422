//! Finds the files of a split model, given any one of them.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};

/// Each is mapped, and Linux gives a process 65,530 mappings, which two models may have to share. A model that is split
/// into single tensors has about 1,100.
const MAX_SHARDS: usize = 1 << 14;

/// The file name of shard `index` (from 0) of `count`.
pub fn shard_name(prefix: &str, index: usize, count: usize) -> String {
    format!("{prefix}-{:05}-of-{count:05}.gguf", index + 1)
}

/// The paths of all `count` shards, in order, where `given` says that it is shard `index`.
pub(super) fn siblings(given: &Path, index: usize, count: usize) -> Result<Vec<PathBuf>> {
    ensure!(index < count, "it claims to be shard {} of {count}", index + 1);
    ensure!(count <= MAX_SHARDS, "it claims to be one of {count} shards; the limit is {MAX_SHARDS}");
    let suffix = shard_name("", index, count);
    let prefix = given.file_name().and_then(|name| name.to_str()?.strip_suffix(&suffix)).with_context(|| {
        format!("it is shard {} of {count}, so its name must end in {suffix} for the others to be found", index + 1)
    })?;
    let paths: Vec<_> = (0..count).map(|index| given.with_file_name(shard_name(prefix, index, count))).collect();
    let missing: Vec<_> = (0..count).filter(|&index| !paths[index].exists()).collect();
    let name = |index: usize| paths[index].display().to_string();
    let runs = missing.chunk_by(|a, b| a + 1 == *b).map(|run| match *run {
        [first, _, _, _, .., last] => format!("{} to {}", name(first), name(last)),
        _ => Vec::from_iter(run.iter().copied().map(name)).join(", "),
    });
    ensure!(missing.is_empty(), "missing {} of its {count} shards: {}", missing.len(), Vec::from_iter(runs).join(", "));
    Ok(paths)
}
