//! Runs the real program in a scratch folder, as a user would.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use serde_json::Value;
use tempfile::TempDir;

use crate::support::model;

pub const PROGRAM: &str = env!("CARGO_BIN_EXE_gperplexity");

/// A folder that holds `model.gguf` and `text.txt`, so that command lines can be written out.
pub struct Folder(TempDir);

#[derive(Debug)]
pub struct Run {
    pub status: i32,
    pub stdout: String,
    pub stderr: String,
    /// Null if none was written.
    pub json: Value,
}

impl Folder {
    /// With a copy of this file from `models/`, and of the sample text.
    pub fn with(name: &str) -> Self {
        let folder = Self(TempDir::new().unwrap());
        std::fs::copy(model(name), folder.path("model.gguf")).unwrap();
        std::fs::copy(model("sample.txt"), folder.path("text.txt")).unwrap();
        folder
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    pub fn read(&self, name: &str) -> Vec<u8> {
        std::fs::read(self.path(name)).unwrap()
    }

    pub fn write(&self, name: &str, bytes: impl AsRef<[u8]>) {
        std::fs::write(self.path(name), bytes).unwrap();
    }

    /// A shell in the folder, in which `gperplexity` is the program.
    pub fn shell(&self, script: &str) -> Command {
        let mut path = Path::new(PROGRAM).parent().unwrap().as_os_str().to_owned();
        path.extend([":".into(), std::env::var_os("PATH").unwrap()]);
        let mut shell = Command::new("bash");
        shell.args(["-o", "pipefail", "-c", script]).current_dir(&self.0).env("PATH", path);
        for (name, _) in std::env::vars().filter(|(name, _)| name.starts_with("LLAMA_")) {
            shell.env_remove(name);
        }
        shell
    }

    /// Runs a shell script, and reads `out.json` if it wrote one. A panic or a hang fails the test.
    pub fn script(&self, script: &str) -> Run {
        let _ = std::fs::remove_file(self.path("out.json"));
        let output = assert_cmd::Command::from(self.shell(script)).timeout(Duration::from_secs(300)).output().unwrap();
        let text = |bytes: &[u8]| String::from_utf8(bytes.to_vec()).unwrap();
        let json =
            std::fs::read(self.path("out.json")).map_or(Value::Null, |json| serde_json::from_slice(&json).unwrap());
        let (stdout, stderr) = (text(&output.stdout), text(&output.stderr));
        assert!(
            output.status.code().is_some() && !stderr.contains("panicked"),
            "{script}: {}\n{stderr}",
            output.status
        );
        Run { status: output.status.code().unwrap(), stdout, stderr, json }
    }

    /// Runs the program with these arguments and `--json`.
    pub fn run(&self, arguments: &str) -> Run {
        self.script(&format!("exec gperplexity {arguments} --json out.json"))
    }

    /// The stdout of llama.cpp's `llama-perplexity` in `programs`, in its exact arithmetic unless the arguments say
    /// otherwise.
    pub fn llama_perplexity(&self, programs: &Path, arguments: &str) -> String {
        let line = format!("'{}/llama-perplexity' -ctk f32 -ctv f32 -fa off -t 1 {arguments}", programs.display());
        self.whole_output(&line, |output| output.ends_with("\n\n"))
    }

    /// On a busy machine `llama-perplexity` exits before its last lines are written, so `line` is run until they are.
    pub fn whole_output(&self, line: &str, is_whole: fn(&str) -> bool) -> String {
        let mut outputs = (0..50).map(|_| self.script(line).ends(0).stdout);
        outputs.find(|output| is_whole(output)).unwrap_or_else(|| panic!("{line} never gave a whole result"))
    }

    /// Scores four short chunks of the text. Later flags replace earlier ones.
    pub fn score(&self, flags: &str) -> Run {
        self.run(&format!("-m model.gguf -f text.txt -c 64 --chunks 4 {flags}"))
    }
}

impl Run {
    /// Asserts the exit status.
    #[track_caller]
    pub fn ends(self, status: i32) -> Self {
        assert_eq!(self.status, status, "{}{}", self.stdout, self.stderr);
        assert!(status == 0 || !self.stdout.contains("Final estimate"), "{}", self.stdout);
        self
    }

    /// Asserts that the log holds `text`.
    #[track_caller]
    pub fn says(self, text: &str) -> Self {
        assert!(self.stderr.contains(text), "no {text:?} in:\n{}", self.stderr);
        self
    }

    /// Asserts that the results hold `text`.
    #[track_caller]
    pub fn prints(self, text: &str) -> Self {
        assert!(self.stdout.contains(text), "no {text:?} in:\n{}", self.stdout);
        self
    }

    /// The perplexity of a run that succeeded.
    #[track_caller]
    pub fn ppl(self) -> f64 {
        self.ends(0).json["ppl"].as_f64().unwrap()
    }

    /// Each chunk's mean loss, to the bit.
    pub fn losses(&self) -> Vec<f64> {
        self.json["chunks"].as_array().unwrap().iter().map(|chunk| chunk["nll"].as_f64().unwrap()).collect()
    }
}
