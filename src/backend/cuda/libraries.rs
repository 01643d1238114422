//! Finds and calls NVRTC and cuBLASLt, which do not come with the driver.
//!
//! Machines often hold several versions of CUDA. cudarc would take whichever answers to a bare name, be it too old or too
//! new for the driver, so the choice is made here, and cudarc supplies only the types of the functions.

use std::env::var_os;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use anyhow::{Context, Result};

/// The major versions of CUDA that are supported, the preferred one first.
const VERSIONS: [u32; 2] = [13, 12];

pub struct Library {
    pub name: &'static str,
    stem: &'static str,
    /// What the library itself opens by a bare name.
    companion: Option<&'static str>,
    wheel: &'static str,
    /// With its path, which is a bare name if the system's loader found it. It is never unloaded.
    opened: OnceLock<Option<(PathBuf, libloading::Library)>>,
}

pub static NVRTC: Library = Library {
    name: "NVRTC",
    stem: "libnvrtc.so.",
    companion: Some("libnvrtc-builtins.so."),
    wheel: "nvidia-cuda-nvrtc",
    opened: OnceLock::new(),
};

pub static CUBLAS: Library = Library {
    name: "cuBLAS",
    stem: "libcublasLt.so.",
    companion: None,
    wheel: "nvidia-cublas",
    opened: OnceLock::new(),
};

impl Library {
    /// Makes the library callable, in a major version of at most `newest`, which is the driver's.
    pub fn require(&self, newest: u32) -> Result<&Path> {
        let search = || {
            let (folders, mut versions) = (folders(), VERSIONS.into_iter().filter(|&version| version <= newest));
            versions.find_map(|version| folders.iter().find_map(|folder| self.open(folder, version)))
        };
        self.opened.get_or_init(search).as_ref().map(|(path, _)| path.as_path()).with_context(|| {
            let (Self { name, stem, wheel, .. }, version) = (self, newest.clamp(VERSIONS[1], VERSIONS[0]));
            let suffix = if version == 12 { "-cu12" } else { "" };
            format!(
                "the GPU needs {name} ({stem}{version}), which was not found. Run `pip install {wheel}{suffix}`, or \
                 install the CUDA toolkit {version} and set CUDA_HOME to it; -dev none uses the CPU instead"
            )
        })
    }

    fn open(&self, folder: &Path, version: u32) -> Option<(PathBuf, libloading::Library)> {
        // SAFETY: the file is NVIDIA's library, in a place that the user or the system chose.
        let open = |path: &Path| unsafe { libloading::Library::new(path) }.ok();
        let path = folder.join(format!("{}{version}", self.stem));
        let library = open(&path)?;
        // Once it is open, the companion is found under its bare name.
        let companions = self.companion.into_iter().flat_map(|stem| entries(folder, format!("{stem}{version}")));
        companions.for_each(|companion| std::mem::forget(open(&companion)));
        Some((path, library))
    }

    /// # Safety
    /// `_like` must have the parameters and the result of the function that `name` names.
    pub unsafe fn function<S: Signature>(&self, _like: S, name: &str) -> Result<S::Foreign> {
        let (path, library) = self.opened.get().and_then(Option::as_ref).context("a library is not open")?;
        // SAFETY: the caller's promise, and the library stays loaded.
        unsafe { library.get(name) }.map(|symbol| *symbol).with_context(|| format!("{} has no {name}", path.display()))
    }
}

/// Turns the type of one of cudarc's wrappers into that of the C function behind it.
pub trait Signature {
    type Foreign: Copy;
}

macro_rules! signatures {
    ($($first:ident $($rest:ident)*)?) => {
        impl<R $(, $first $(, $rest)*)?> Signature for unsafe fn($($first $(, $rest)*)?) -> R {
            type Foreign = unsafe extern "C" fn($($first $(, $rest)*)?) -> R;
        }
        $(signatures!($($rest)*);)?
    };
}
signatures!(A B C D E F G H I J K L M N O P);

/// Calls a function of the driver, or `in` one of the libraries, whose status 0 is success. It needs an `unsafe` block.
macro_rules! call {
    (@any $argument:expr) => { _ };
    (@status $function:ident $status:expr) => {
        match $status {
            status if status as u32 == 0 => Ok(()),
            status => Err(anyhow::anyhow!("{} failed with {status:?}", stringify!($function))),
        }
    };
    ($module:ident::$function:ident($($argument:expr),* $(,)?)) => {
        call!(@status $function $module::$function($($argument),*))
    };
    ($module:ident::$function:ident($($argument:expr),* $(,)?) in $library:ident) => {{
        let like: unsafe fn($(call!(@any $argument)),*) -> _ = $module::$function;
        match $library.function(like, stringify!($function)) {
            Ok(function) => call!(@status $function function($($argument),*)),
            Err(error) => Err(error),
        }
    }};
}
pub(super) use call;

/// What `folder` holds under names that start with `prefix`, the last in the alphabet, and so the newest, first.
fn entries(folder: &Path, prefix: impl AsRef<str>) -> Vec<PathBuf> {
    let all = folder.read_dir().into_iter().flatten().flatten();
    let wanted = all.filter(|entry| entry.file_name().to_string_lossy().starts_with(prefix.as_ref()));
    let mut paths: Vec<_> = wanted.map(|entry| entry.path()).collect();
    paths.sort_by(|a, b| b.cmp(a));
    paths
}

/// The library folders of a toolkit or of a conda or Python environment, and those of NVIDIA's wheels in it.
fn folders_in(root: PathBuf) -> Vec<PathBuf> {
    let mut folders = vec![root.join("lib64"), root.join("lib")];
    for python in entries(&root.join("lib"), "python3") {
        let wheels = ["site-packages/nvidia", "dist-packages/nvidia"].map(|path| entries(&python.join(path), "cu"));
        folders.extend(wheels.into_iter().flatten().map(|wheel| wheel.join("lib")));
    }
    folders
}

/// Where to look, in order: what the user has named, the system's loader (the empty path), and the usual places.
fn folders() -> Vec<PathBuf> {
    let named = |names: [&str; 2]| names.map(var_os).into_iter().flatten().map(PathBuf::from);
    let folders = |roots: Vec<PathBuf>| roots.into_iter().filter(|root| root.is_absolute()).flat_map(folders_in);
    let toolkits = named(["CUDA_HOME", "CUDA_PATH"]).filter_map(|root| std::path::absolute(root).ok()).collect();
    let mut roots: Vec<_> = named(["VIRTUAL_ENV", "CONDA_PREFIX"]).collect();
    roots.push("/usr/local/cuda".into());
    roots.extend(entries(Path::new("/usr/local"), "cuda-"));
    // pip installs beside the Python that it belongs to, or in the user's home.
    let programs = var_os("PATH").unwrap_or_default();
    let pythons = std::env::split_paths(&programs).filter(|folder| folder.join("python3").exists());
    roots.extend(pythons.filter_map(|folder| Some(folder.parent()?.to_owned())));
    roots.extend(dirs::home_dir().map(|home| home.join(".local")));
    roots.extend(["/opt/cuda", "/usr/local"].map(PathBuf::from));
    folders(toolkits).chain([PathBuf::new()]).chain(folders(roots)).collect()
}
