//! Finds NVRTC and cuBLASLt, which do not come with the driver.
//!
//! cudarc asks the loader for bare names only, and panics if there is none. A library that was opened by its full path
//! is found under its bare name from then on, so the search here opens it first.

use std::env::var_os;
use std::path::{Path, PathBuf};

use anyhow::{Result, bail};

/// The major versions of CUDA that are supported, the preferred one first.
const VERSIONS: [u32; 2] = [13, 12];

pub struct Library {
    name: &'static str,
    stem: &'static str,
    /// What the library itself opens by a bare name.
    companion: Option<&'static str>,
    wheel: &'static str,
    present: unsafe fn() -> bool,
}

pub const NVRTC: Library = Library {
    name: "NVRTC",
    stem: "libnvrtc.so.",
    companion: Some("libnvrtc-builtins.so."),
    wheel: "nvidia-cuda-nvrtc",
    present: cudarc::nvrtc::sys::is_culib_present,
};

pub const CUBLAS: Library = Library {
    name: "cuBLAS",
    stem: "libcublasLt.so.",
    companion: None,
    wheel: "nvidia-cublas",
    present: cudarc::cublaslt::sys::is_culib_present,
};

impl Library {
    /// Makes the library callable, in a major version of at most `newest`, which is the driver's.
    pub fn require(&self, newest: u32) -> Result<()> {
        // SAFETY: this only loads NVIDIA's library.
        let present = || unsafe { (self.present)() };
        if present() {
            return Ok(());
        }
        let folders = folders();
        for version in VERSIONS.into_iter().filter(|&version| version <= newest) {
            for folder in &folders {
                if keep_open(&folder.join(format!("{}{version}", self.stem))) && present() {
                    let companions =
                        self.companion.into_iter().flat_map(|stem| entries(folder, format!("{stem}{version}")));
                    companions.for_each(|companion| _ = keep_open(&companion));
                    return Ok(());
                }
            }
        }
        let (Self { name, stem, wheel, .. }, version) = (self, newest.min(VERSIONS[0]));
        let suffix = if version == 12 { "-cu12" } else { "" };
        bail!(
            "the GPU needs {name} ({stem}{version}), which was not found. Install the CUDA toolkit {version} and set \
             CUDA_HOME to it, or run `pip install {wheel}{suffix}`; -dev none uses the CPU instead"
        )
    }
}

fn keep_open(path: &Path) -> bool {
    // SAFETY: the file is NVIDIA's library, in a place that the user or the system chose. It is never unloaded.
    unsafe { libloading::Library::new(path) }.map(std::mem::forget).is_ok()
}

/// What `folder` holds under names that start with `prefix`, in order.
fn entries(folder: &Path, prefix: impl AsRef<str>) -> Vec<PathBuf> {
    let all = folder.read_dir().into_iter().flatten().flatten();
    let wanted = all.filter(|entry| entry.file_name().to_string_lossy().starts_with(prefix.as_ref()));
    let mut paths: Vec<_> = wanted.map(|entry| entry.path()).collect();
    paths.sort();
    paths
}

/// The library folders of toolkits, of conda and Python environments, and of the wheels in those.
fn folders() -> Vec<PathBuf> {
    let named = ["CUDA_HOME", "CUDA_PATH", "VIRTUAL_ENV", "CONDA_PREFIX"].into_iter().filter_map(var_os);
    let mut roots: Vec<_> = named.filter(|root| !root.is_empty()).map(PathBuf::from).collect();
    roots.extend(entries(Path::new("/usr/local"), "cuda"));
    roots.extend(dirs::home_dir().map(|home| home.join(".local")));
    roots.extend(["/opt/cuda", "/usr/local", "/usr"].map(PathBuf::from));
    let mut folders = Vec::new();
    for root in roots {
        folders.extend([root.join("lib64"), root.join("lib")]);
        for python in entries(&root.join("lib"), "python3") {
            let wheels = ["site-packages/nvidia", "dist-packages/nvidia"].map(|path| entries(&python.join(path), "cu"));
            folders.extend(wheels.into_iter().flatten().map(|wheel| wheel.join("lib")));
        }
    }
    folders
}
