//! What a run leaves behind: result lines that scripts search, files that are whole, and an honest exit status.

use std::io::{BufRead, BufReader, Read};
use std::os::unix::fs::PermissionsExt;
use std::process::Stdio;

use regex::Regex;

use crate::binary::Folder;
use crate::draft::Draft;

const MODEL: &str = "tiny-qwen3-Q8_0.gguf";

#[test]
fn the_result_lines_are_llama_cpps() {
    let folder = Folder::with(MODEL);
    let run = folder.score("").ends(0).says("perplexity: calculating perplexity over 4 chunks, n_ctx=64");
    let number = |value: &serde_json::Value| value.as_f64().unwrap();
    let list: String = (0..4).map(|at| format!("[{}]{:.4},", at + 1, number(&run.json["chunks"][at]["ppl"]))).collect();
    let (ppl, error) = (number(&run.json["ppl"]), number(&run.json["error"]));
    assert_eq!(run.stdout, format!("{list}\nFinal estimate: PPL = {ppl:.4} +/- {error:.5}\n"));
    assert_eq!(run.json["status"], "ok");

    // Scripts merge the streams, and take the first line that has both words.
    let merged = folder.script("gperplexity -m model.gguf -f text.txt -c 64 --chunks 4 2>&1").ends(0).stdout;
    let line = merged.lines().find(|line| line.contains("Final") && line.contains("PPL")).unwrap();
    assert_eq!(Regex::new(r"PPL *= *([0-9.]+)").unwrap().captures(line).unwrap()[1], format!("{ppl:.4}"));
    assert!(merged.lines().any(|line| line == list), "{merged}");

    let columns = Regex::new(r"(?m)^     192  \d+\.\d{4}  \d+\.\d{6}  0\.\d{6}\nFinal").unwrap();
    assert!(columns.is_match(&folder.score("--ppl-output-type 1").stdout));
    let columns = Regex::new(r"(?m)^      96  \d+\.\d{4}$").unwrap();
    assert!(columns.is_match(&folder.score("--ppl-output-type 1 --ppl-stride 32").stdout));
}

#[test]
fn the_tokens_losses_add_up_to_the_result() {
    let folder = Folder::with(MODEL);
    let run = folder.score("--per-token tokens.csv").ends(0);
    let csv = String::from_utf8(folder.read("tokens.csv")).unwrap();
    let rows: Vec<_> = csv.lines().skip(1).collect();
    assert!(rows.len() == 4 * 31 && rows[0].starts_with("1,33,") && rows[123].starts_with("4,63,"), "{csv}");
    let sum: f64 = rows.iter().map(|row| row.rsplit(',').next().unwrap().parse::<f64>().unwrap()).sum();
    assert_eq!(folder.score("--first-chunk 3 --chunks 1").ends(0).prints("[3]").losses(), run.losses()[2..3]);
    approx::assert_relative_eq!((sum / 124.0).exp(), run.ppl(), max_relative = 1e-12);
}

#[test]
fn a_document_on_stdout_has_it_to_itself() {
    let run = Folder::with(MODEL).script("gperplexity -m model.gguf -f text.txt --chunks 1 --json - > out.json");
    assert!(run.says("Final estimate").ppl() > 1.0);
}

#[test]
fn the_log_can_be_silenced_or_copied() {
    let folder = Folder::with(MODEL);
    assert_eq!(folder.score("--log-disable").ends(0).prints("Final estimate").stderr, "");
    folder.score("--log-file run.log").ends(0);
    let log = String::from_utf8(folder.read("run.log")).unwrap();
    assert!(log.contains("calculating perplexity") && log.contains("Final estimate"), "{log}");
}

#[test]
fn a_profile_accounts_for_the_run_and_changes_no_bit() {
    let folder = Folder::with(MODEL);
    let run = folder.score("--profile --log-disable").ends(0).says("decode Q8_0").says("GFLOP/s");
    let profile = &run.json["profile"];
    let seconds = |line: &serde_json::Value| line["seconds"].as_f64().unwrap();
    let phase = profile["phases"].as_array().unwrap().iter().find(|phase| phase["name"] == "run").unwrap();
    let operations: f64 = profile["operations"].as_array().unwrap().iter().map(seconds).sum();
    assert!(operations > 0.0 && operations <= seconds(phase), "{profile}");
    assert!(profile["peak"]["operations_per_second"].as_f64().unwrap() > 0.0);
    assert_eq!(run.losses(), folder.score("").losses());
}

#[test]
fn an_input_is_never_overwritten() {
    let folder = Folder::with(MODEL);
    Draft::of(MODEL).save_shards(&folder.path("part"), 2);
    folder.script("ln -s text.txt soft && ln text.txt hard").ends(0);
    let contents = || ["model.gguf", "text.txt", "part-00002-of-00002.gguf"].map(|name| folder.read(name));
    let before = contents();
    for flag in ["--json", "--per-token", "--log-file"] {
        for target in ["./text.txt", "soft", "hard", "model.gguf", "part-00002-of-00002.gguf"] {
            let line = format!("gperplexity -m part-00001-of-00002.gguf -f text.txt {flag} {target}");
            folder.script(&line).ends(1).says("cannot write");
        }
    }
    assert!(contents() == before);
    folder.score("--per-token ./out.json").ends(2).says("both write");
}

#[test]
fn files_are_checked_first_and_replaced_only_by_a_whole_result() {
    let folder = Folder::with(MODEL);
    for target in ["absent/tokens.csv", "."] {
        let run = folder.score(&format!("--per-token {target}")).ends(1).says("cannot write");
        assert!(run.stdout.is_empty() && !run.stderr.contains("calculating"));
    }
    folder.write("tokens.csv", "earlier");
    folder.score("--per-token tokens.csv -c 100000").ends(1);
    assert_eq!(folder.read("tokens.csv"), b"earlier");

    folder.script("chmod 640 tokens.csv && ln -s tokens.csv link.csv").ends(0);
    folder.score("--per-token link.csv").ends(0);
    assert!(folder.path("link.csv").is_symlink() && folder.read("tokens.csv").starts_with(b"chunk,"));
    assert_eq!(folder.path("tokens.csv").metadata().unwrap().permissions().mode() & 0o777, 0o640);
    assert_eq!(folder.script("ls -A | grep -c gperplexity").stdout, "0\n");
}

#[test]
fn a_result_that_cannot_be_delivered_is_a_failure() {
    let folder = Folder::with(MODEL);
    let command = "gperplexity -m model.gguf -f text.txt --chunks 2";
    assert_eq!(folder.script(&format!("{command} --json /dev/full")).says("No space").status, 1);
    let run = folder.script(&format!("{command} --json out.json > /dev/full")).ends(1).says("cannot write the results");
    assert_eq!(run.json["status"], "error");

    let (reader, writer) = std::io::pipe().unwrap();
    drop(reader);
    let status = folder.shell(command).stdout(writer.try_clone().unwrap()).stderr(writer).status().unwrap();
    assert_eq!(status.code(), Some(1));
}

/// Starts a run of many seconds, does something to it once it computes, and gives its status and the rest of its log.
fn disturb(folder: &Folder, act: impl FnOnce(u32)) -> (Option<i32>, String) {
    folder.write("long.txt", folder.read("text.txt").repeat(400));
    let mut shell = folder.shell("exec gperplexity -m model.gguf -f long.txt -t 1 --json out.json");
    let mut child = shell.stdout(Stdio::null()).stderr(Stdio::piped()).spawn().unwrap();
    let mut log = BufReader::new(child.stderr.take().unwrap());
    assert!(log.by_ref().lines().any(|line| line.unwrap().contains("calculating perplexity")));
    act(child.id());
    let rest = std::io::read_to_string(log).unwrap();
    (child.wait().unwrap().code(), rest)
}

#[test]
fn an_interrupted_run_says_that_it_is_partial() {
    for signal in ["INT", "TERM"] {
        let folder = Folder::with(MODEL);
        let (status, log) = disturb(&folder, |id| drop(folder.script(&format!("kill -{signal} {id}")).ends(0)));
        assert_eq!(status, Some(130), "{log}");
        let json: serde_json::Value = serde_json::from_slice(&folder.read("out.json")).unwrap();
        assert!(json["status"] == "interrupted" && json["partial"] == true && json["ppl"].is_null(), "{json}");
    }
}

#[test]
fn a_model_cut_short_during_the_run_ends_it_clearly() {
    let folder = Folder::with(MODEL);
    let (status, log) = disturb(&folder, |_| folder.write("model.gguf", ""));
    assert!(status == Some(1) && (log.contains("cut short") || log.contains("cannot read")), "{status:?} {log}");
}
