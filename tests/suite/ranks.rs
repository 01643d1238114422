//! Several processes on one job: under Open MPI's `mpirun`, and with the variables that `srun` sets.

use crate::binary::{Folder, Run};
use crate::draft::Draft;
use crate::support;

const MODEL: &str = "tiny-qwen3-Q8_0.gguf";
const SCORE: &str = "gperplexity -m model.gguf -f text.txt -c 64 --chunks 7 --json out.json";

/// The command that starts three ranks on this machine.
fn mpirun() -> Option<String> {
    let flags = "--allow-run-as-root --oversubscribe --bind-to none --mca oob_tcp_if_include lo -np 3";
    Some(format!("{} {flags}", support::outside("GPERPLEXITY_MPIRUN")?.display()))
}

/// Runs a shell command as each of three tasks, and gives rank 0's status. The file `statuses` gets all three.
fn srun(folder: &Folder, command: &str) -> Run {
    folder.script(&format!(
        "export SLURM_STEP_NUM_TASKS=3 SLURM_STEP_TASKS_PER_NODE='1(x3)' SLURM_LOCALID=0
         for RANK in 0 1 2; do (export SLURM_PROCID=$RANK SLURM_NODEID=$RANK; {command}) & tasks+=($!); done
         for task in ${{tasks[@]}}; do wait $task; statuses+=($?); done
         echo ${{statuses[@]}} > statuses; exit ${{statuses[0]}}"
    ))
}

fn origins(run: &Run) -> [u64; 3] {
    ["kept", "computed", "received"].map(|name| run.json["work"][0][name].as_u64().unwrap())
}

#[test]
fn three_mpi_ranks_give_the_bits_of_one_process() {
    let Some(mpirun) = mpirun() else { return };
    let folder = Folder::with("tiny-lfm2moe-Q4_K_M.gguf");
    let alone = folder.script(&format!("{SCORE} --per-token alone.csv")).ends(0);
    let shared = folder.script(&format!("{mpirun} {SCORE} --per-token shared.csv --work-dir work")).ends(0);
    assert_eq!((&shared.stdout, &shared.json["chunks"]), (&alone.stdout, &alone.json["chunks"]));
    assert!(folder.read("shared.csv") == folder.read("alone.csv"));
    assert!(shared.json["ranks"] == 3 && origins(&shared)[1] == 3, "{}", shared.json["work"]);
    assert_eq!(shared.stderr.matches("calculating perplexity").count(), 1);

    folder.script(&format!("{mpirun} {SCORE}")).ends(2).says("one of 3 ranks, and they need --work-dir");
    let missing = "sh -c 'exec \"$@\" -f text$(echo $OMPI_COMM_WORLD_RANK | tr -d 01).txt' sh";
    let failed = folder.script(&format!("{mpirun} {missing} {SCORE} -c 32 --work-dir work")).ends(1);
    let message = failed.json["message"].as_str().unwrap();
    assert!(message.starts_with("rank 2 on ") && message.contains("text2.txt"), "{message}");
}

#[test]
fn ranks_share_tasks_and_a_comparison_in_which_one_quant_is_damaged() {
    let (folder, mut damaged) = (Folder::with("tiny-lfm2moe-Q8_0.gguf"), Draft::of("tiny-lfm2moe-Q4_K_M.gguf"));
    damaged.save(&folder.path("quant.gguf"));
    damaged.change_values("blk.1.ffn_down_exps.weight", |values| values[7] = f32::NAN);
    damaged.save(&folder.path("damaged.gguf"));
    let command =
        "gperplexity compare --base model.gguf damaged.gguf quant.gguf -f text.txt -c 64 --chunks 5 --json out.json";
    let alone = folder.script(&format!("{command} --save-base alone.base")).ends(3);
    let shared = srun(&folder, &format!("exec {command} --save-base shared.base --work-dir work")).ends(3);
    assert!(alone.json["models"][1]["kld"]["mean"].as_f64().unwrap() > 0.0);
    assert_eq!((&shared.stdout, &shared.json["models"][1]["kld"]), (&alone.stdout, &alone.json["models"][1]["kld"]));
    assert!(folder.read("shared.base") == folder.read("alone.base") && shared.json["work"][2]["computed"] == 2);

    let task = |n| format!("A text of {n} words\n{}\nends here.\ngoes on.\nis short.\nis not.\n", n % 4);
    folder.write("tasks.txt", (0..8).map(task).collect::<String>());
    let command = "exec gperplexity -m model.gguf --hellaswag -f tasks.txt --json out.json";
    let (alone, shared) =
        (folder.script(command).ends(0), srun(&folder, &format!("{command} --work-dir work")).ends(0));
    assert_eq!((&shared.stdout, &shared.json["answers"]), (&alone.stdout, &alone.json["answers"]));
}

#[test]
fn a_rank_that_vanishes_is_named_and_a_rerun_does_only_its_share() {
    let folder = Folder::with(MODEL);
    let (expected, command) = (folder.script(SCORE).ends(0), format!("{SCORE} --work-dir work"));
    // Rank 2 waits for its text, and is killed once the others have done their shares.
    let script = format!(
        "[ $RANK = 2 ] || exec {command} --rank-timeout 3
         mkfifo never; {command} -f never &
         until [ $(ls work/*/*.work 2>/dev/null | wc -l) = 2 ] && [ -e work/*/2.json ]; do sleep 0.1; done
         sleep 0.5; kill -9 $!"
    );
    let failed = srun(&folder, &script).ends(1).says("error: rank 2 on ").says("has vanished");
    assert!(failed.json["partial"] == true && folder.read("statuses").starts_with(b"1 1"));

    // Rank 2 starts late, so what its earlier self wrote is all that the others see at first.
    let rerun = srun(&folder, &format!("[ $RANK = 2 ] && sleep 0.5; exec {command}")).ends(0);
    let [kept, computed, received] = origins(&rerun);
    assert!(kept >= 5 && (computed, kept + received) == (0, 7));
    assert_eq!((rerun.stdout, folder.read("statuses")), (expected.stdout, b"0 0 0\n".into()));
}

#[test]
fn ranks_that_differ_or_are_absent_fail_the_job() {
    let folder = Folder::with(MODEL);
    let run = srun(&folder, &format!("exec {SCORE} --work-dir work -c $((RANK == 1 ? 48 : 64))")).ends(1);
    run.says("error: rank 1 on ").says("has another model, text, settings");
    assert_eq!(folder.read("statuses"), b"1 1 1\n");
    let without = |rank| srun(&folder, &format!("[ $RANK = {rank} ] || exec {SCORE} --work-dir work --rank-timeout 2"));
    without(1).ends(1).says("rank 1 has not appeared");
    without(0).says("rank 0 has not appeared");
    assert_eq!(folder.read("statuses"), b"0 1 1\n");
}

#[test]
fn there_may_be_more_ranks_than_chunks_and_ranks_may_work_alone() {
    let folder = Folder::with(MODEL);
    let expected = folder.script(&format!("{SCORE} --chunks 2")).ends(0).stdout;
    assert_eq!(srun(&folder, &format!("exec {SCORE} --chunks 2 --work-dir work")).ends(0).stdout, expected);
    srun(&folder, &format!("exec {SCORE} --chunks 2 --no-ranks > $RANK.txt")).ends(0);
    assert_eq!(folder.read("2.txt"), expected.as_bytes());
    let imatrix = "exec gperplexity imatrix -m model.gguf -f text.txt -o imatrix.gguf";
    srun(&folder, imatrix).ends(2).says("they cannot share this command");
}

#[test]
fn a_fault_in_any_share_gets_the_verdict_of_one_process() {
    let (folder, mut draft) = (Folder::with(MODEL), Draft::of(MODEL));
    // Only chunks with an unusually large value overflow F16.
    folder.script(&format!("{SCORE} --trace trace.json")).ends(0);
    let trace: serde_json::Value = serde_json::from_slice(&folder.read("trace.json")).unwrap();
    let ops = trace["layers"].as_array().unwrap().iter().filter(|layer| layer["layer"] == 1);
    let peak = ops.flat_map(|layer| layer["ops"].as_array().unwrap()).find(|op| op["op"] == "ffn.down").unwrap();
    let factor = 65504.0 * 1.001 / peak["max"].as_f64().unwrap() as f32;
    draft.change_values("blk.1.ffn_down.weight", |values| values.iter_mut().for_each(|value| *value *= factor));
    draft.save(&folder.path("model.gguf"));
    for (work, flags) in [("first", ""), ("second", "--keep-going")] {
        let command = format!("exec {SCORE} --precision f16 {flags}");
        let alone = folder.script(&command).ends(3);
        assert!(alone.json["fault"]["chunk"].as_u64().unwrap() > 3, "{}", alone.json["fault"]);
        let shared = srun(&folder, &format!("{command} --work-dir {work}")).ends(3);
        assert_eq!(
            (&shared.json["fault"], &shared.json["bad_chunks"]),
            (&alone.json["fault"], &alone.json["bad_chunks"])
        );
        assert_eq!(folder.read("statuses"), b"3 3 3\n");
        assert_eq!(shared.stderr.matches("error: ").count(), 1, "{}", shared.stderr);
    }
}
