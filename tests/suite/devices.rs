//! The placement flags as a user meets them: what the log says, what the JSON holds, and what is refused.

use crate::binary::Folder;
use crate::deepseek_r1;

const MODEL: &str = "tiny-lfm2moe-Q4_K_M.gguf";

#[test]
fn every_flag_runs_to_the_same_bits_and_says_what_it_did() {
    let folder = Folder::with(MODEL);
    let plain = folder.score("").ends(0);
    for (flags, busy, said) in [
        ("", "CUDA0 CUDA1 CUDA2", "3 devices each take a share through all layers, with resident weights"),
        ("--virtual-devices 2:2", "CUDA0 CUDA1", "with weights streamed from the file"),
        ("-sm row", "CUDA0 CUDA1 CUDA2", "-sm row: no matrix is cut across devices; in its place"),
        ("-sm graph -ts 1,1", "CUDA0 CUDA1", "layers are split as with -sm layer"),
        ("-sm none -mg 2", "CUDA2", "CUDA2 runs all layers"),
        ("-mg 2", "CUDA0 CUDA1 CUDA2", "--main-gpu has no effect without -sm none"),
        ("-dev CUDA2,CUDA0 -ngl 2", "CUDA0 CUDA2", "waves are pipelined through 2 devices"),
        ("-ts 0,1,0,5", "CUDA1", "only the first 3 have a GPU"),
        ("-ts 1 -cmoe", "CUDA0", "rule '--cpu-moe' took 6 tensors"),
        ("-ts 1 -ncmoe 2", "CUDA0", "rule '--n-cpu-moe 2' took 3 tensors"),
        ("-ts 1 -ot 'gate_exps=CUDA1, down_exps=CUDA2'", "CUDA0 CUDA1 CUDA2", "rule 'down_exps=CUDA2' took 2 tensors"),
        ("-ts 1 -cmoe --no-op-offload", "CPU CUDA0", "CPU: busy"),
        ("-ngl 0", "CPU", "the CPU runs all layers"),
    ] {
        let run = folder.score(&format!("--virtual-devices 3:64 {flags}")).ends(0).says(said).says("peak memory");
        let devices = run.json["usage"]["devices"].as_array().unwrap();
        let names: Vec<_> = devices.iter().map(|device| device["name"].as_str().unwrap()).collect();
        assert_eq!(names.join(" "), busy, "{flags}");
        assert!(run.json["usage"]["bytes_read"].as_u64().unwrap() > 1 << 20);
        // Only moving work between a real GPU and the CPU may change the bits.
        if run.json["settings"]["arithmetic"] == plain.json["settings"]["arithmetic"] {
            assert_eq!(run.losses(), plain.losses(), "{flags}");
        }
    }
}

#[test]
fn a_wrong_device_or_a_plan_that_cannot_fit_is_refused_before_loading() {
    let folder = Folder::with(MODEL);
    for (flags, status, message) in [
        ("-ot exps=cuda1", 2, "'exps=cuda1': there is no device \"cuda1\"; the devices are CPU, CUDA0, CUDA1"),
        ("-dev CUDA2", 2, "there is no device \"CUDA2\""),
        ("-sm none -mg 2", 2, "the GPUs are numbered 0 to 1"),
        ("--virtual-devices 1:0", 1, "error: CUDA0 is "),
        ("--virtual-devices 2:1 -ts 0,1", 1, "weights that do not fit are streamed"),
    ] {
        let run = folder.score(&format!("--virtual-devices 2 {flags}")).ends(status).says(message);
        assert!(!run.stderr.contains("calculating"), "{flags}");
    }
}

#[test]
fn the_published_command_is_planned_from_the_header_alone() {
    let (folder, model) = (Folder::with(MODEL), deepseek_r1::sparse_file());
    let rules: String = deepseek_r1::rules().iter().map(|rule| format!(" -ot '{rule}'")).collect();
    let line = format!("-m {} -ts {} -ngl 999 {rules}", model.path().display(), deepseek_r1::SPLIT);
    let run = folder.run(&format!("{line} --virtual-devices 16:24576 --dry-run")).ends(0).prints("through 16 devices");
    for (tensor, device) in [("blk.5.ffn_up_exps", "CUDA0"), ("blk.5.attn_q_a", "CUDA1"), ("output", "CUDA15")] {
        assert_eq!(run.json["placement"][format!("{tensor}.weight")], device);
    }
    folder.run(&format!("{line} --virtual-devices 16:16384 --dry-run")).ends(1).says("GiB short");
}
