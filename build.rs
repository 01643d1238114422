//! Embeds the kernels' sources, which are compiled at run time, so that building needs no CUDA toolkit.

use std::error::Error;
use std::fs;
use std::path::{Path, PathBuf};

fn files_in(folder: &str) -> std::io::Result<Vec<PathBuf>> {
    println!("cargo::rerun-if-changed={folder}");
    let mut paths = fs::read_dir(folder)?.map(|entry| Ok(entry?.path())).collect::<std::io::Result<Vec<_>>>()?;
    paths.retain(|path| path.extension().is_some_and(|extension| ["cu", "cuh", "rs"].iter().any(|e| extension == *e)));
    paths.sort();
    Ok(paths)
}

fn main() -> Result<(), Box<dyn Error>> {
    let (kernels, mut hash) = (files_in("cuda")?, xxhash_rust::xxh3::Xxh3::new());
    // A cached verdict is about a kernel and the code that launches it.
    for path in kernels.iter().chain(&files_in("src/backend/cuda")?) {
        hash.update(&fs::read(path)?);
    }
    let mut code =
        format!("pub const SOURCE_HASH: u128 = {};\nconst SOURCES: &[(&str, &str)] = &[\n", hash.digest128());
    for path in &kernels {
        code += &format!("    ({:?}, {:?}),\n", path.strip_prefix("cuda")?, fs::read_to_string(path)?);
    }
    Ok(fs::write(Path::new(&std::env::var("OUT_DIR")?).join("sources.rs"), code + "];\n")?)
}
