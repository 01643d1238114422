//! What every command reports through: the console, the JSON document, and the files that were asked for.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::Instant;

use anyhow::{Result, ensure};

use super::{Given, Status, Usage};
use crate::report::{Console, Json, OutputFile, Verbosity};

pub struct Session {
    pub console: Console,
    /// Written at the end, however the command ends.
    pub json: Json,
    pub interrupted: Arc<AtomicBool>,
    reports: Vec<(&'static str, OutputFile)>,
    started: Instant,
}

impl Session {
    pub(super) fn new(command: &str, interrupted: Arc<AtomicBool>) -> Self {
        let (console, json) = (Console::default(), Json::new(command));
        Self { console, json, interrupted, reports: vec![], started: Instant::now() }
    }

    /// The file that a report flag names, which was found writable before the command started.
    pub fn report(&self, flag: &str) -> Option<&OutputFile> {
        self.reports.iter().find(|(name, _)| *name == flag).map(|(_, file)| file)
    }

    pub(super) fn prepare(&mut self, given: &Given) -> Result<()> {
        self.console.collect_logs(match (given.has("--log-disable"), given.has("--verbose")) {
            (true, _) => Verbosity::Quiet,
            (false, true) => Verbosity::Verbose,
            (false, false) => Verbosity::Normal,
        });
        let (inputs, mut reports) = (given.inputs(), given.reports());
        // The JSON comes first, so that it can tell of the others' errors.
        reports.sort_by_key(|(flag, _)| *flag != "--json");
        for (flag, path) in reports {
            let file = OutputFile::for_report(&path, &inputs)?;
            if let Some((other, _)) = self.reports.iter().find(|(_, other)| other.collides_with(&file)) {
                return Err(Usage(format!("{other} and {flag} both write {}", path.display())).into());
            }
            if file.is_stdout() {
                self.console.move_results_to_stderr();
            }
            self.reports.push((flag, file));
        }
        ensure!(given.mistakes.is_empty(), Usage(given.mistakes.join("\n")));
        if let Some(log) = self.report("--log-file") {
            ensure!(!log.is_stdout(), Usage("--log-file needs a file; 2>&1 sends the log to stdout".into()));
            self.console.copy_to(log.path())?;
        }
        if !given.ignored.is_empty() {
            tracing::info!("flags without effect here: {}", given.ignored.join(" "));
        }
        Ok(())
    }

    pub(super) fn finish(mut self, outcome: Result<()>) -> Status {
        self.console.end_progress();
        let status = outcome.as_ref().map_or_else(Status::of, |()| Status::Ok);
        self.json.set("status", status);
        self.json.set("seconds", self.started.elapsed().as_secs_f64());
        if let Err(error) = outcome {
            let message = format!("{error:#}");
            self.console.error(&message);
            self.json.set("message", message);
        }
        match self.report("--json").map(|file| self.json.write(file)) {
            Some(Err(error)) => {
                self.console.error(&format!("{error:#}"));
                if status == Status::Ok { Status::Error } else { status }
            }
            _ => status,
        }
    }
}
