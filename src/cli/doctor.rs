//! `doctor`: what this machine offers, what it lacks, and whether each GPU computes correctly.

use std::sync::atomic::Ordering::Relaxed;

use anyhow::{Result, ensure};
use serde_json::json;

use super::{Given, Session, Subcommand};
use crate::backend::cuda::{self, Cuda, Gpu, Installation};
use crate::backend::{Precision, cpu};
use crate::commands::Cancelled;
use crate::engine::Hardware;
use crate::quant::WeightType;
use crate::report::{bytes, printable};

pub static COMMAND: Subcommand = Subcommand {
    name: "doctor",
    about: "Shows the CPU, the driver, the libraries and the GPUs, checks each GPU's kernels, and says what to install",
    groups: &[],
    run,
};

const NO_GPU: &str = "no NVIDIA GPU was found, so runs use the CPU. If there is one, install its driver (525 or later), \
                      give a container --gpus all, and check CUDA_VISIBLE_DEVICES";

fn run(_given: &Given, session: &Session) -> Result<()> {
    let mut problems = Vec::new();
    let mut report = |part: &str, needed: bool, finding: Result<String>| {
        let (status, text) = match finding {
            Ok(text) => ("ok", text),
            Err(error) => (if needed { "problem" } else { "note" }, format!("{error:#}")),
        };
        problems.extend((status == "problem").then(|| part.to_owned()));
        session.json.update("parts", |parts| parts[part] = json!({"status": status, "text": text}));
        session.console.line(&format!("{part:7} {status:8} {}", printable(&text)))
    };
    report("CPU", true, Ok(format!("{} threads, {}", Hardware::default().threads, cpu::instruction_set())))?;
    let Installation { driver, nvrtc, cublas, cache } = Installation::find();
    let (has_gpu, is_broken) = (matches!(driver, Ok(Some(_))), driver.is_err());
    report("driver", is_broken, driver.and_then(|version| version.ok_or_else(|| anyhow::anyhow!(NO_GPU))))?;
    report("NVRTC", has_gpu, nvrtc)?;
    report("cuBLAS", has_gpu, cublas)?;
    report("cache", false, cache)?;
    for gpu in if has_gpu { cuda::gpus()? } else { vec![] } {
        ensure!(!session.interrupted.load(Relaxed), Cancelled);
        report(&format!("CUDA{}", gpu.index), true, check(&gpu))?;
    }
    ensure!(problems.is_empty(), "see the lines for {}", problems.join(", "));
    Ok(())
}

fn check(gpu: &Gpu) -> Result<String> {
    let Gpu { index, name, architecture, free_bytes, total_bytes } = gpu;
    let card = format!("{name}, sm_{architecture}, {} of {} free", bytes(*free_bytes), bytes(*total_bytes));
    let checks = || Cuda::open(*index, Precision::Auto)?.check_all(&cuda::catalogue(192, 128, WeightType::all())?);
    let passed = checks().map_err(|error| error.context(card.clone()))?.len();
    Ok(format!("{card}: all {passed} checks of its kernels agree with the CPU"))
}
