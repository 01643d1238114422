//! What tests share: finding outside data, and comparisons that NaN fails.

use std::io::Write;
use std::path::PathBuf;

/// The path in the environment variable `name`, which `.ci/run` sets. Without it the test says that it was skipped, and
/// in CI it fails.
pub fn outside(name: &str) -> Option<PathBuf> {
    let path = std::env::var_os(name).map(PathBuf::from);
    if path.is_none() {
        assert!(std::env::var_os("CI").is_none(), "{name} must be set in CI");
        skip(&format!("{name} is not set"));
    }
    path
}

/// Writes past the test harness's capture, so that a skipped test is never taken for a passed one.
pub fn skip(reason: &str) {
    let thread = std::thread::current();
    let line = format!("skipped {}: {reason}\n", thread.name().unwrap_or("a test"));
    std::io::stderr().write_all(line.as_bytes()).unwrap();
}

/// A file in `models/`.
pub fn model(name: &str) -> PathBuf {
    [env!("CARGO_MANIFEST_DIR"), "models", name].iter().collect()
}

/// The root of the summed squared difference over the root of the summed squares of `expected`.
pub fn relative_error(found: &[f32], expected: &[f32]) -> f64 {
    assert_eq!(found.len(), expected.len());
    let error: f64 = found.iter().zip(expected).map(|(&a, &b)| (f64::from(a) - f64::from(b)).powi(2)).sum();
    (error / expected.iter().map(|&b| f64::from(b).powi(2)).sum::<f64>()).sqrt()
}
