//! `--work-dir`: whenever and however a command is stopped, the same command goes on to the same bits, and never from
//! work that is stale or damaged.

use std::os::unix::fs::FileExt;
use std::os::unix::process::ExitStatusExt;
use std::path::PathBuf;
use std::process::Stdio;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::time::{Duration, Instant};

use gperplexity::commands::work::WorkDir;
use gperplexity::commands::{Cancelled, Model, Monitor, RunSettings, Scoring, TextSettings, TextSource};
use gperplexity::metrics::perplexity::Chunking;
use gperplexity::placement::Rule;
use proptest::prelude::Rng;
use proptest::test_runner::{RngAlgorithm, TestRng};
use serde_json::Value;

use crate::binary::{Folder, Run};
use crate::draft::Draft;
use crate::support;

const MODEL: &str = "tiny-qwen3-Q8_0.gguf";

/// Cancels a job once so many layers have been reported.
struct Impatient {
    work: WorkDir,
    layers: AtomicUsize,
    cancel: AtomicBool,
}

impl Monitor for Impatient {
    fn cancel_flag(&self) -> Option<&AtomicBool> {
        Some(&self.cancel)
    }

    fn work_dir(&self) -> Option<&WorkDir> {
        Some(&self.work)
    }

    fn progress(&self, _done: f64, activity: &str) {
        if activity.starts_with("layer") && self.layers.fetch_sub(1, Relaxed) == 1 {
            self.cancel.store(true, Relaxed);
        }
    }
}

fn losses(model: &Model, settings: &RunSettings, monitor: &dyn Monitor) -> anyhow::Result<Vec<Vec<f64>>> {
    let text = TextSettings::new(TextSource::File(support::model("sample.txt")));
    let chunking = Chunking { context: 16, limit: Some(7), ..Chunking::default() };
    let result = Scoring::prepare(model, &text, chunking, settings, monitor)?.run(|_| Ok(()))?;
    Ok(result.chunks.into_iter().map(|chunk| chunk.losses).collect())
}

#[test]
fn a_wave_goes_on_from_any_layer_under_any_placement() {
    let mut placements = [(); 3].map(|()| RunSettings::default());
    placements[1].hardware.virtual_devices = "3".parse().ok();
    placements[2].hardware.virtual_devices = "3".parse().ok();
    placements[2].placement.rules = Rule::parse_list("ffn_down=CUDA0").unwrap();
    placements[2].placement.wave_rows = Some(45);
    for name in ["deepseek2-IQK", "qwen35moe-Q4_K_M", "lfm2moe-Q4_K_M", "gemma4-Q8_0"] {
        let model = Model::open(&support::model(&format!("tiny-{name}.gguf")), &Default::default()).unwrap();
        let (expected, folder) = (losses(&model, &placements[0], &()).unwrap(), tempfile::tempdir().unwrap());
        let mut continued = 0;
        // Each attempt gets one wave through one layer, so without saved states none would ever finish.
        let found = placements.iter().cycle().take(100).find_map(|settings| {
            let mut work = WorkDir::open(folder.path()).unwrap();
            work.save_every = Duration::ZERO;
            let monitor = Impatient { work, layers: 1.into(), cancel: false.into() };
            let result = losses(&model, settings, &monitor);
            continued += monitor.work.origins()[0].continued;
            result.inspect_err(|error| assert!(error.is::<Cancelled>(), "{error:#}")).ok()
        });
        assert!(found == Some(expected) && continued > 0, "{name}");
    }
}

/// The run's `kept` and `computed` samples.
fn origins(run: &Run) -> (u64, u64) {
    let count = |name| run.json["work"][0][name].as_u64().unwrap();
    (count("kept"), count("computed"))
}

fn work_files(folder: &Folder) -> Vec<PathBuf> {
    folder.script("find work -type f | sort").stdout.lines().map(|name| folder.path(name)).collect()
}

#[test]
fn work_is_used_exactly_when_it_gives_the_same_result() {
    let folder = Folder::with(MODEL);
    let first = folder.score("--work-dir work --save-every 0").ends(0);
    assert_eq!((origins(&first), &first.stdout), ((0, 4), &folder.score("").stdout));
    assert_eq!(work_files(&folder).len(), 1, "states are removed once they are outdated");

    Draft::of(MODEL).save_shards(&folder.path("part"), 3);
    for same in ["", "-t 1 --virtual-devices 2 -ts 1,1", "-m part-00001-of-00003.gguf"] {
        let run = folder.score(&format!("--work-dir work {same}")).ends(0);
        assert_eq!((origins(&run), &run.stdout), ((4, 0), &first.stdout), "{same}");
    }
    folder.write("other.txt", [b"A word more. ", &folder.read("text.txt")[..]].concat());
    let epsilon = "--override-kv qwen3.attention.layer_norm_rms_epsilon=float:0.01";
    for other in
        ["-f other.txt", "-c 48", "--first-chunk 2", "--precision f32", "-ctk q8_0", "--rope-freq-base 99", epsilon]
    {
        assert_eq!(origins(&folder.score(&format!("--work-dir work {other}")).ends(0)), (0, 4), "{other}");
    }

    // One bit of one weight changes, in a file that keeps its size, its place and its time.
    let mut draft = Draft::of(MODEL);
    draft.tensor("blk.1.ffn_up.weight").1[1000] ^= 1;
    draft.save(&folder.path("changed.gguf"));
    folder.script("cp -p model.gguf old && cat changed.gguf > model.gguf && touch -r old model.gguf").ends(0);
    assert_eq!(origins(&folder.score("--work-dir work").ends(0)), (0, 4));
}

fn random(seed: u8) -> impl FnMut(usize) -> usize {
    let mut rng = TestRng::from_seed(RngAlgorithm::ChaCha, &[seed; 32]);
    move |below| rng.next_u64() as usize % below
}

#[test]
fn a_damaged_work_file_is_passed_over() {
    let folder = Folder::with(MODEL);
    let expected = folder.score("--work-dir work").ends(0).losses();
    let path = work_files(&folder).remove(0);
    std::fs::write(&path, &std::fs::read(&path).unwrap()[..100]).unwrap();
    let run = folder.score("--work-dir work").ends(0).says("is not used");
    assert_eq!((origins(&run), run.losses()), ((0, 4), expected));
}

#[test]
fn kept_work_hides_no_warning_and_no_fault() {
    let (folder, mut draft) = (Folder::with(MODEL), Draft::of(MODEL));
    draft.change_values("blk.0.attn_v.weight", |values| values.iter_mut().for_each(|value| *value *= 1e6));
    draft.save(&folder.path("model.gguf"));
    let expected = folder.score("").ends(0).json["f16_overflows"].take();
    assert!(!expected[0].is_null());
    for kept in [0, 4] {
        let run = folder.score("--work-dir work").ends(0);
        assert_eq!((origins(&run).0, &run.json["f16_overflows"]), (kept, &expected));
    }

    // No chunk meets this weight, so all are finished and kept before the scan has its say.
    let mut draft = Draft::of("tiny-lfm2moe-Q8_0.gguf");
    draft.change_values("token_embd.weight", |_| {});
    let mut unused = draft.tensor("token_embd.weight").clone();
    unused.0.name = "output.weight".into();
    draft.tensors.retain(|(layout, _)| layout.name != unused.0.name);
    draft.tensors.push(unused);
    let bytes = &mut draft.tensor("token_embd.weight").1;
    let last = bytes.len() - 4;
    bytes[last..].copy_from_slice(&f32::NAN.to_le_bytes());
    draft.save(&folder.path("model.gguf"));
    for _ in 0..2 {
        assert_eq!(folder.score("--work-dir work --keep-going").ends(3).json["fault"]["cause"], "weights");
    }
}

#[test]
fn an_interrupted_run_marks_its_result_as_partial_and_goes_on_later() {
    let folder = Folder::with(MODEL);
    folder.write("text.txt", folder.read("text.txt").repeat(40));
    let command = "gperplexity -m model.gguf -f text.txt -c 128 --chunks 700 -t 1 --json out.json";
    let wait = "until [ -s results ]; do sleep 0.01; done";
    let script = format!("{command} --work-dir work > results & {wait}; kill $!; wait $!; s=$?; cat results; exit $s");
    let stopped =
        folder.script(&script).ends(130).prints(" of 700 chunks: perplexity").says("the same command goes on");
    assert!(stopped.json["partial"] == true && stopped.json["ppl"].is_null() && !stopped.stdout.contains("PPL"));
    let resumed = folder.script(&format!("{command} --work-dir work")).ends(0);
    assert!(origins(&resumed).0 >= stopped.losses().len() as u64 && origins(&resumed).1 > 0);
    assert_eq!(resumed.losses(), folder.script(command).ends(0).losses());
}

/// What must not depend on how often a command was killed.
fn lasting(name: &str, bytes: Vec<u8>) -> Vec<u8> {
    if !name.ends_with(".json") {
        return bytes;
    }
    let json: Value = serde_json::from_slice(&bytes).expect("a whole document");
    let models = json["models"].as_array().into_iter().flatten().map(|model| (&model["ppl"], &model["kld"]));
    let result = ["status", "ppl", "error", "chunks", "f16_overflows", "tensors"].map(|field| &json[field]);
    serde_json::to_vec(&(result, models.collect::<Vec<_>>())).unwrap()
}

/// Kills a command at `kills` random moments, often several times on the way to one result.
fn survives_kills(folder: &Folder, arguments: &str, outputs: &[&str], kills: usize) {
    let (command, mut random) = (format!("exec gperplexity {arguments}"), random(kills as u8));
    let read = |name: &&str| std::fs::read(folder.path(name)).ok().map(|bytes| lasting(name, bytes));
    let finish = || {
        let begun = Instant::now();
        let stdout = folder.script(&command).ends(0).stdout;
        let result = (stdout, outputs.iter().map(|name| read(name).unwrap()).collect::<Vec<_>>());
        folder
            .script(&format!(
                "test -z \"$(find . -name 'draft-*' -o -name '.gperplexity-*')\" && rm -rf work {}",
                outputs.join(" ")
            ))
            .ends(0);
        (result, begun.elapsed())
    };
    let ((expected, mut time), mut killed) = (finish(), 0);
    while killed < kills {
        let mut child = folder.shell(&command).stdout(Stdio::null()).stderr(Stdio::null()).spawn().unwrap();
        std::thread::sleep(time * random(1000) as u32 / 1000);
        child.kill().unwrap();
        let was_running = child.wait().unwrap().signal() == Some(libc::SIGKILL);
        for (name, whole) in outputs.iter().zip(&expected.1) {
            assert!(read(name).is_none_or(|found| found == *whole), "{name} is half written");
        }
        killed += usize::from(was_running);
        // The first run may have been slowed by others.
        time = if was_running { time } else { time * 9 / 10 };
        if !was_running || killed == kills || random(2) == 0 {
            assert!(finish().0 == expected, "after {killed} kills");
        }
    }
}

const RESUMING: &str = "-f text.txt -c 64 --chunks 12 --work-dir work --save-every 0 --json result.json";

#[test]
fn scoring_survives_forty_kills() {
    let arguments = format!("-m model.gguf {RESUMING} --virtual-devices 3 --per-token tokens.csv");
    survives_kills(&Folder::with("tiny-lfm2moe-Q4_K_M.gguf"), &arguments, &["result.json", "tokens.csv"], 40);
}

#[test]
fn compare_survives_thirty_kills() {
    let folder = Folder::with("tiny-lfm2moe-Q8_0.gguf");
    std::fs::copy(support::model("tiny-lfm2moe-Q4_K_M.gguf"), folder.path("quant.gguf")).unwrap();
    let arguments = format!("compare --base model.gguf quant.gguf {RESUMING} --chunks 6 --save-base saved.base");
    survives_kills(&folder, &arguments, &["result.json", "saved.base"], 30);
}

#[test]
fn quantize_survives_thirty_kills() {
    let (folder, arguments) = (Folder::with("tiny-lfm2moe-Q8_0.gguf"), "--allow-requantize model.gguf new.gguf Q4_K_M");
    survives_kills(&folder, &format!("quantize --json result.json {arguments}"), &["result.json", "new.gguf"], 30);
    folder.script(&format!("ulimit -f 100; gperplexity quantize {arguments}")).ends(1).says("cannot write new.gguf");
    assert_eq!(folder.script("ls -A").stdout, "model.gguf\ntext.txt\n");
}

#[test]
fn a_model_that_is_rewritten_during_a_run_gives_no_result_and_leaves_no_work() {
    let (folder, mut settings) = (Folder::with(MODEL), RunSettings::default());
    settings.placement.wave_rows = Some(1);
    let text = TextSettings::new(TextSource::File(folder.path("text.txt")));
    let chunking = Chunking { context: 16, limit: Some(3), ..Chunking::default() };
    let work = Impatient { work: WorkDir::open(&folder.path("work")).unwrap(), layers: 0.into(), cancel: false.into() };
    for monitor in [&() as &dyn Monitor, &work] {
        let file = std::fs::File::options().write(true).open(folder.path("model.gguf")).unwrap();
        file.set_modified(std::time::UNIX_EPOCH).unwrap();
        let model = Model::open(&folder.path("model.gguf"), &Default::default()).unwrap();
        let at = model.file.tensor("blk.1.ffn_up.weight").unwrap().extent.start as u64 + 10;
        let scoring = Scoring::prepare(&model, &text, chunking, &settings, monitor).unwrap();
        let error = scoring.run(|_| Ok(file.write_all_at(&[1], at)?)).unwrap_err();
        assert!(error.to_string().contains("model.gguf was changed"), "{error:#}");
    }
    assert_eq!(work_files(&folder).len(), 1, "only the wave before the change is kept");
}

#[test]
fn a_full_disk_or_a_closed_pipe_ends_the_run_and_spoils_no_work() {
    let folder = Folder::with(MODEL);
    let (command, expected) =
        ("gperplexity -m model.gguf -f text.txt --chunks 2 --work-dir work", folder.score("-c 512 --chunks 2"));
    for saving in ["", "--save-every 0"] {
        folder.script(&format!("ulimit -f 4; {command} {saving}")).ends(1).says("cannot keep work in work/");
        assert_eq!(work_files(&folder), [] as [PathBuf; 0]);
    }
    let (reader, writer) = std::io::pipe().unwrap();
    drop(reader);
    assert_eq!(folder.shell(command).stdout(writer).stderr(Stdio::null()).status().unwrap().code(), Some(1));
    let run = folder.script(&format!("{command} --json out.json")).ends(0);
    assert_eq!((origins(&run), run.losses()), ((2, 0), expected.losses()));
    folder.score("--work-dir text.txt/work").ends(1).says("cannot keep work in text.txt/work");
}

#[test]
fn what_cannot_resume_says_so() {
    let folder = Folder::with(MODEL);
    folder.run("imatrix -m model.gguf -f text.txt -o imatrix.gguf --work-dir work").ends(2).says("can neither resume");
    for flag in ["--verify", "--trace trace.json"] {
        folder.score(&format!("--work-dir work {flag}")).ends(2).says("can neither resume");
    }
    folder.score("--save-every 5").ends(2).says("needs --work-dir");
    folder.score("--work-dir work --save-every nan").ends(2).says("seconds");
}
