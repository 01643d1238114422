//! Finds the files of a split model, given any one of them.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};

/// The file name of shard `index` (from 0) of `count`.
pub fn shard_name(prefix: &str, index: usize, count: usize) -> String {
    format!("{prefix}-{:05}-of-{count:05}.gguf", index + 1)
}

/// The paths of all `count` shards, in order, where `given` says that it is shard `index`.
pub(super) fn siblings(given: &Path, index: usize, count: usize) -> Result<Vec<PathBuf>> {
    ensure!(index < count && count <= 99_999, "it claims to be shard {} of {count}", index + 1);
    let suffix = shard_name("", index, count);
    let prefix = given.file_name().and_then(|name| name.to_str()?.strip_suffix(&suffix)).with_context(|| {
        format!("it is shard {} of {count}, so its name must end in {suffix} for the others to be found", index + 1)
    })?;
    let paths: Vec<_> = (0..count).map(|index| given.with_file_name(shard_name(prefix, index, count))).collect();
    let missing: Vec<_> = paths.iter().filter(|path| !path.exists()).map(|path| path.display().to_string()).collect();
    ensure!(missing.is_empty(), "missing {} of its {count} shards: {}", missing.len(), missing.join(", "));
    Ok(paths)
}
