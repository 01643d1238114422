//! Builds the stand-ins for NVIDIA's libraries in `tests/emulator`, and runs programs on the GPUs that they emulate.
//!
//! A process loads one driver for good, so whatever needs the emulator runs in a process of its own.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;

use crate::support::skip;

pub const LIBRARIES: [&str; 3] = ["libcuda.so", "libnvrtc.so.13", "libcublasLt.so.13"];

/// Laid out as a toolkit. Kernels that g++ has compiled stay between runs; the verdicts of their checks do not.
static TOOLKIT: LazyLock<PathBuf> = LazyLock::new(|| {
    let sources = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/emulator");
    let mut files: Vec<_> = fs::read_dir(&sources).unwrap().map(|entry| entry.unwrap().path()).collect();
    files.sort();
    // The libraries have their own place built in, so a checkout that has moved needs new ones.
    let contents = files.iter().flat_map(|file| fs::read(file).unwrap());
    let hash = xxhash_rust::xxh3::xxh3_64(&contents.chain(env!("CARGO_TARGET_TMPDIR").bytes()).collect::<Vec<_>>());
    let toolkit = Path::new(env!("CARGO_TARGET_TMPDIR")).join(format!("emulator-{hash:x}"));
    let build = toolkit.join("lib");
    fs::create_dir_all(build.join("kernels")).unwrap();
    // Some runners give each test a process of its own.
    let lock = fs::File::create(toolkit.join("lock")).unwrap();
    lock.lock().unwrap();
    _ = fs::remove_dir_all(toolkit.join("cache"));
    if !build.join(LIBRARIES[2]).exists() {
        // One unit reads the standard headers once.
        let units = files.iter().filter(|file| file.extension().unwrap() == "cpp");
        let mut compiler = Command::new("g++");
        compiler
            .args("-std=c++20 -O2 -march=native -fPIC -shared -Wl,-Bsymbolic-functions -x c++ /dev/null".split(' '));
        compiler.args(units.flat_map(|unit| [Path::new("-include"), unit]));
        compiler.args([format!("-DSOURCES={sources:?}"), format!("-DBUILD={build:?}")]);
        assert!(compiler.arg("-o").arg(build.join("libemulator.so")).status().expect("g++ is installed").success());
        LIBRARIES.iter().for_each(|name| _ = std::os::unix::fs::symlink("libemulator.so", build.join(name)));
    }
    toolkit
});

/// None where the emulator's fibers do not work.
pub fn toolkit() -> Option<&'static Path> {
    if !cfg!(target_arch = "x86_64") {
        skip("the emulator needs x86-64");
    }
    cfg!(target_arch = "x86_64").then(|| TOOLKIT.as_path())
}

/// What a process needs to see these GPUs, such as `86,90`.
pub fn variables(toolkit: &Path, gpus: &str) -> [(&'static str, PathBuf); 4] {
    [
        ("EMULATED_GPUS", gpus.into()),
        ("CUDA_HOME", toolkit.into()),
        ("LD_LIBRARY_PATH", toolkit.join("lib")),
        ("XDG_CACHE_HOME", toolkit.join("cache")),
    ]
}

/// How much work a test should do: an emulated GPU is slow.
pub fn affordable(usual: usize, emulated: usize) -> usize {
    if std::env::var_os("EMULATED_GPUS").is_some() { emulated } else { usual }
}

/// Runs one test of this suite in a process with more variables.
pub fn rerun(test: &str, variables: impl IntoIterator<Item = (&'static str, PathBuf)>) -> bool {
    let suite = std::env::current_exe().unwrap();
    let output = Command::new(suite).args(["--exact", test]).envs(variables).output().unwrap();
    let [stdout, stderr] = [&output.stdout, &output.stderr].map(|bytes| String::from_utf8_lossy(bytes));
    assert!(output.status.success() && stdout.contains(" 1 passed"), "{}\n{stdout}{stderr}", output.status);
    stderr.lines().filter(|line| line.starts_with("skipped")).inspect(|line| skip(line)).count() == 0
}

/// Runs one test of this suite on emulated GPUs, and makes sure that it used them.
pub fn emulate(test: &str, gpus: &str) {
    let Some(toolkit) = toolkit() else { return };
    let calls = tempfile::NamedTempFile::new().unwrap();
    if rerun(test, variables(toolkit, gpus).into_iter().chain([("EMULATED_CALLS", calls.path().into())])) {
        assert!(fs::read_to_string(&calls).unwrap().contains("run_decode"), "{test} launched no kernel");
    }
}
