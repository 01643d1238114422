//! What of NVIDIA's software this machine has, for `doctor`.

use std::path::Path;

use anyhow::Result;

use super::libraries::{CUBLAS, NVRTC};
use super::{blas, cache, compile, driver};

/// Each part is described in a few words, or is an error that says what to do.
pub struct Installation {
    /// None if there is no driver, or no GPU for it.
    pub driver: Result<Option<String>>,
    pub nvrtc: Result<String>,
    pub cublas: Result<String>,
    pub cache: Result<String>,
}

impl Installation {
    pub fn find() -> Self {
        let version = driver::count_gpus().and_then(|count| (count > 0).then(driver::version).transpose());
        let newest = if let Ok(Some(version)) = version { version / 1000 } else { u32::MAX };
        let place = |path: &Path| match path.is_absolute() {
            true => path.display().to_string(),
            false => format!("{}, found by the system's loader", path.display()),
        };
        Self {
            driver: version.map(|version| version.map(|v| format!("for CUDA {}.{}", v / 1000, v % 1000 / 10))),
            nvrtc: NVRTC
                .require(newest)
                .and_then(|path| compile::version().map(|(major, minor)| format!("{major}.{minor} ({})", place(path)))),
            cublas: CUBLAS.require(newest).and_then(|path| {
                blas::version().map(|v| format!("{}.{}.{} ({})", v / 10000, v / 100 % 100, v % 100, place(path)))
            }),
            cache: cache::describe(),
        }
    }
}
