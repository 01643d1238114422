//! The real kernels and launch code on emulated GPUs: other modules' tests again, and faults that no real GPU has on
//! demand.

use std::path::Path;

use crate::binary::{Folder, Run};
use crate::emulator::{self, emulate};
use crate::support::skip;

macro_rules! again {
    ($($module:ident::$test:ident on $($gpus:literal)and+;)*) => {$(
        #[test]
        fn $test() {
            for gpus in [$($gpus),+] {
                emulate(concat!(stringify!($module), "::", stringify!($test)), gpus);
            }
        }
    )*};
}

// Architectures differ in their kernels, sm_90 most of all, so the tests are spread over them.
again! {
    gpu::every_operation_agrees_with_the_cpu on "86" and "90";
    gpu::products_of_many_rows_agree_with_the_cpu on "90";
    gpu::every_weight_type_is_decoded_to_the_bit on "86";
    gpu::parts_of_matrices_are_decoded_to_the_bit on "86";
    gpu::a_row_has_the_same_bits_in_any_batch_and_slab on "80" and "90";
    gpu::values_that_are_not_finite_are_reported_as_on_the_cpu on "86" and "90";
    gpu::sums_overflow_at_f16_precision_only on "86";
    gpu::equal_heads_have_a_gap_of_exactly_zero on "86";
    gpu::models_score_as_on_the_cpu_at_every_precision on "90";
    gpu::batch_sizes_and_placement_do_not_change_the_bits on "86,86";
    accuracy::trained_models_match_float64 on "90";
    accuracy::odd_shapes_and_optional_tensors_match_float64 on "86";
    engine::random_flags_give_the_same_bits_on_lfm2moe on "86" and "90";
    engine::a_non_finite_value_stops_the_run_or_spoils_only_its_sample on "86";
    nan::a_bad_token_is_placed_replayed_and_stepped_over on "90";
    nan::a_model_that_overflows_f16_scores_as_before_and_is_flagged on "90";
    tasks::a_candidate_scores_as_it_would_alone_on_every_architecture on "90";
    imatrix::parts_merge_to_the_whole_under_any_placement on "86";
    compare::each_token_has_the_divergence_that_float64_gives on "86";
    compare::a_model_against_itself_gives_exactly_zero on "90";
    base_files::the_records_hold_the_log_probabilities_of_float64 on "86";
}

/// A folder with a small model that has experts, and a kernel cache of its own.
struct Machine {
    folder: Folder,
    toolkit: &'static Path,
}

impl Machine {
    fn new() -> Option<Self> {
        Some(Self { toolkit: emulator::toolkit()?, folder: Folder::with("tiny-qwen3moe-Q8_0.gguf") })
    }

    /// `variables` are a shell's assignments, which replace those of one sound GPU.
    fn run(&self, variables: &str, arguments: &str) -> Run {
        let usual = emulator::variables(self.toolkit, "86").map(|(name, value)| format!("{name}={value:?}")).join(" ");
        let own = "XDG_CACHE_HOME=$PWD/cache EMULATED_CALLS=calls";
        self.folder
            .script(&format!("rm -f calls; env {usual} {own} {variables} gperplexity {arguments} --json out.json"))
    }

    fn score(&self, variables: &str, flags: &str) -> Run {
        self.run(variables, &format!("-m model.gguf -f text.txt -c 32 --chunks 2 {flags}"))
    }

    /// How many calls of the last run had `part` in their name.
    fn calls(&self, part: &str) -> usize {
        String::from_utf8(self.folder.read("calls")).unwrap().lines().filter(|call| call.contains(part)).count()
    }

    /// Links one of the emulator's libraries into a folder.
    fn install(&self, library: &str, folder: &str) {
        std::fs::create_dir_all(self.folder.path(folder)).unwrap();
        let emulator = self.toolkit.join("lib/libemulator.so");
        std::os::unix::fs::symlink(emulator, self.folder.path(folder).join(library)).unwrap();
    }
}

/// Only the driver is where the system's loader looks.
const BARE: &str = "LD_LIBRARY_PATH=$PWD/driver CUDA_HOME= CUDA_PATH= CONDA_PREFIX= VIRTUAL_ENV= HOME=$PWD";

#[test]
fn the_first_use_catches_a_wrong_kernel_and_a_verdict_is_kept() {
    let Some(machine) = Machine::new() else { return };
    for _ in 0..2 {
        machine.score("EMULATED_FAULT=1", "").ends(1).says("the kernel attention gives wrong results on the Emulated");
    }
    let (first, launches) = (machine.score("", "").ppl(), machine.calls("run_attention"));
    assert_eq!((machine.score("", "").ppl(), machine.calls("run_attention")), (first, launches - 1));
    // Another kind of GPU has its own verdicts.
    machine.score("EMULATED_FAULT=1 EMULATED_GPUS=89", "").ends(1).says("gives wrong results");
}

#[test]
fn a_cache_that_is_damaged_or_cannot_be_written_only_costs_time() {
    let Some(machine) = Machine::new() else { return };
    let expected = machine.score("", "").ppl();
    machine.folder.script("truncate -s -1 cache/gperplexity/*/*").ends(0);
    assert_eq!(machine.score("", "").ppl(), expected);
    // Not even root can make a folder inside a file.
    assert_eq!(machine.score("XDG_CACHE_HOME=$PWD/text.txt", "").ppl(), expected);
}

#[test]
fn a_missing_library_is_an_error_that_says_what_to_install() {
    let Some(machine) = Machine::new() else { return };
    machine.install("libcuda.so", "driver");
    let bare = machine.score(BARE, "");
    if !bare.stderr.contains("needs NVRTC") && bare.stderr.contains("emulator: ") {
        return skip("NVIDIA's libraries are installed for the whole machine");
    }
    bare.ends(1).says("needs NVRTC (libnvrtc.so.13)").says("pip install nvidia-cuda-nvrtc`").says("-dev none");
    machine.score(BARE, "-dev none").ends(0);

    machine.install("libnvrtc.so.13", "conda/lib");
    let conda = format!("{BARE} CONDA_PREFIX=$PWD/conda");
    machine.score(&conda, "").ends(1).says("needs cuBLAS").says("pip install nvidia-cublas`");
    machine.install("libcublasLt.so.13", ".local/lib/python3.12/site-packages/nvidia/cu13/lib");
    machine.score(&conda, "").ends(0).says("CUDA0: busy");

    // An older driver cannot run what CUDA 13 makes, even if the loader offers that first.
    let older = "EMULATED_DRIVER=12040 VIRTUAL_ENV=$PWD/venv";
    machine.score(older, "").ends(1).says("pip install nvidia-cuda-nvrtc-cu12`");
    machine.install("libnvrtc.so.12", "venv/lib/python3.10/site-packages/nvidia/cuda_nvrtc/lib");
    machine.install("libcublasLt.so.12", "venv/lib/python3.10/site-packages/nvidia/cublas/lib");
    machine.score(older, "").ends(0).says("CUDA0: busy");
}

#[test]
fn a_gpu_that_cannot_be_used_is_never_replaced_by_the_cpu() {
    let Some(machine) = Machine::new() else { return };
    machine.score("EMULATED_GPUS=75", "").ends(1).says("compute capability 7.5");
    machine.score("EMULATED_GPUS=75,86", "-dev CUDA1").ends(0).says("CUDA1: busy");
    machine.score("EMULATED_GPUS=130", "").ends(1).says("older than this GPU (sm_130)");
    machine.score("EMULATED_DRIVER=11080", "").ends(1).says("install version 525");
    machine.score("EMULATED_MEMORY=300", "").ends(1).says("CUDA0 is");
    machine.score("EMULATED_GPUS=", "").ends(0).says("CPU: busy");
}

#[test]
fn doctor_checks_each_card_and_says_what_is_missing() {
    let Some(machine) = Machine::new() else { return };
    let status = |run: &Run, part: &str| run.json["parts"][part]["status"].clone();
    let sound = machine.run("EMULATED_GPUS=90", "doctor").ends(0).prints("for CUDA 13.0").prints("Emulated sm_90");
    assert!(["CPU", "driver", "NVRTC", "cuBLAS", "cache", "CUDA0"].iter().all(|part| status(&sound, part) == "ok"));
    assert!(["run_product_hopper", "run_arrange", "run_merge"].iter().all(|name| machine.calls(name) > 0));
    assert!(machine.calls("run_decode") > 82);

    // A verdict in the cache must not stand in for a check.
    machine.score("", "").ends(0);
    let faulty = machine.run("EMULATED_FAULT=1 EMULATED_GPUS=86,75", "doctor").ends(1).says("CUDA0, CUDA1");
    faulty.prints("gives wrong results").prints("compute capability 7.5");
    machine.run("EMULATED_DRIVER=12040", "doctor").ends(1).prints("for CUDA 12.4");

    let none = machine.run("EMULATED_GPUS= XDG_CACHE_HOME=$PWD/text.txt", "doctor").ends(0).prints("runs use the CPU");
    assert_eq!(status(&none.prints("cannot be written"), "cache"), "note");
}

#[test]
fn cublas_without_an_even_algorithm_gets_a_warning() {
    let Some(machine) = Machine::new() else { return };
    let expected = machine.score("", "").ppl();
    assert_eq!(machine.score("EMULATED_UNEVEN=1", "").says("last bits").ppl(), expected);
}

#[test]
fn hopper_needs_no_cublas_for_usual_shapes() {
    let Some(mut machine) = Machine::new() else { return };
    machine.folder = Folder::with("tiny-lfm2moe-Q4_K_M.gguf");
    machine.score("EMULATED_GPUS=90", "").ends(0);
    assert!(machine.calls("cublas") == 0 && machine.calls("run_merge") > 0);
}

#[test]
fn a_compiler_that_is_slow_for_hopper_gets_one_warning() {
    let Some(mut machine) = Machine::new() else { return };
    machine.folder = Folder::with("tiny-lfm2moe-Q4_K_M.gguf");
    let old = "EMULATED_GPUS=90 EMULATED_OLD_NVRTC=1";
    let warnings = |variables| machine.score(variables, "").ends(0).stderr.matches("can take minutes").count();
    assert_eq!(["EMULATED_GPUS=90", old, old].map(warnings), [0, 1, 0]);
}

#[test]
fn values_cross_between_gpus_and_to_the_cpu() {
    let Some(machine) = Machine::new() else { return };
    let expected = machine.score("", "").ppl();
    assert_eq!(machine.score("EMULATED_GPUS=86,89", "-ts 1,1 -ngl 99 -ot up_exps=CUDA1").ppl(), expected);
    assert!(machine.calls("cuMemcpyPeerAsync") > 0);
    let mixed = machine.score("", "-cmoe --no-op-offload").says("CPU: busy").ppl();
    assert!((mixed / expected - 1.0).abs() < 1e-2, "{mixed}, not {expected}");
}

#[test]
fn the_host_waits_once_a_layer() {
    let Some(machine) = Machine::new() else { return };
    machine.score("", "").ends(0);
    let layers = machine.score("", "").ends(0).json["model"]["layers"].as_u64().unwrap() as usize;
    // The embedding and the head count as layers.
    assert_eq!(machine.calls("wait for kernels"), layers + 2);
}
