//! Every kernel compiles with NVIDIA's compiler, which needs no GPU.

use std::collections::HashSet;

use gperplexity::backend::Precision;
use gperplexity::backend::cuda::{Compiler, Need, Target, catalogue};
use gperplexity::program::Program;
use gperplexity::quant::WeightType;

use crate::gpu::{AWKWARD, USUAL, operations};
use crate::support::outside;

/// Each architecture gets every operation at the default precision, and its share of the other settings and decoders.
fn compile_for(architecture: u32, share: usize, precision: Precision, sizes: (usize, usize)) {
    let Some(toolkit) = outside("GPERPLEXITY_NVRTC") else { return };
    if std::env::var_os("CUDA_HOME").is_none_or(|home| home != toolkit) {
        let variables = [("CUDA_HOME", toolkit), ("XDG_CACHE_HOME", env!("CARGO_TARGET_TMPDIR").into())];
        return assert!(crate::emulator::rerun(std::thread::current().name().unwrap(), variables));
    }
    let (compiler, mut seen) = (Compiler::new(architecture, 13).unwrap(), HashSet::new());
    let mut compile = |program: Program, precision| {
        let needs = Need::all_of(&program, Target { precision, architecture }).unwrap();
        for kernel in needs.into_iter().flat_map(|need| need.1).filter(|kernel| seen.insert(kernel.clone())) {
            let compiled = compiler.compile(&kernel).unwrap();
            let (log, spilled) = (&compiled.log, compiled.figure("bytes spill stores").unwrap());
            assert!(compiled.cubin.starts_with(b"\x7fELF") && !log.contains("warning"), "{log}");
            // A note C75xx says that `wgmma`s wait for each other, and its warps hang if they get too few registers to share.
            assert!(
                kernel.name != "product_hopper" || !log.contains("C75") && compiled.figure("registers") == Some(168),
                "{log}"
            );
            assert!(spilled <= 128 || precision != Precision::Auto, "{}{log}", kernel.settings());
        }
    };
    compile(catalogue(USUAL.0, USUAL.1, WeightType::all().skip(share).step_by(5)).unwrap(), Precision::Auto);
    compile(operations(sizes), precision);
}

#[test]
fn kernels_compile_for_sm_80() {
    compile_for(80, 0, Precision::F32, AWKWARD);
}

#[test]
fn kernels_compile_for_sm_86() {
    compile_for(86, 1, Precision::Fine, USUAL);
}

#[test]
fn kernels_compile_for_sm_89() {
    compile_for(89, 2, Precision::F16, USUAL);
}

#[test]
fn kernels_compile_for_sm_90() {
    compile_for(90, 3, Precision::F32, USUAL);
}

#[test]
fn kernels_compile_for_sm_120() {
    compile_for(120, 4, Precision::Bf16, AWKWARD);
}
