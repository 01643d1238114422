//! Scanning a file's weights without running them.

use anyhow::{Result, ensure};

use super::Monitor;
use crate::diagnose::scan::{Finding, Scanner};
use crate::gguf::ModelFile;

/// All findings, the gravest first, on the current `rayon` pool.
/// [`Fault::of_damage`](crate::diagnose::Fault::of_damage) gives the verdict on them.
pub fn check(file: &ModelFile, monitor: &dyn Monitor) -> Result<Vec<Finding>> {
    ensure!(!file.tensors().is_empty(), "{}: it holds no tensors, so there is nothing to check", file.path.display());
    Scanner::new(file).finish_some(|_| true, |done| monitor.step(done, "checking weights"))
}
