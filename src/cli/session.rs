//! What every command reports through: the console, the JSON document, and the files that were asked for.

use std::sync::atomic::AtomicBool;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use serde_json::{Value, json};

use super::{Given, Status, Usage};
use crate::commands::work::WorkDir;
use crate::commands::{Model, Monitor, RunReport, Runner};
use crate::engine::{Phase, Profiler};
use crate::metrics::perplexity::Chunking;
use crate::placement::Plan;
use crate::report::{Console, Json, OutputFile, Table, Verbosity, bytes, printable};

pub struct Session {
    pub console: Console,
    /// Written at the end, however the command ends.
    pub json: Json,
    /// For `--markdown` and `--html`.
    pub(super) tables: Mutex<Vec<Table>>,
    pub(super) interrupted: Arc<AtomicBool>,
    pub(super) work: Option<WorkDir>,
    leads: bool,
    reports: Vec<(&'static str, OutputFile)>,
    started: Instant,
    /// The arguments that a replay of one chunk keeps.
    pub(super) replay: Option<Vec<std::ffi::OsString>>,
    profiler: Option<Arc<Profiler>>,
}

impl Session {
    pub(super) fn new(command: &str, interrupted: Arc<AtomicBool>) -> Self {
        let (console, json) = (Console::default(), Json::new(command));
        Self {
            console,
            json,
            tables: Mutex::default(),
            interrupted,
            reports: vec![],
            started: Instant::now(),
            work: None,
            leads: true,
            replay: None,
            profiler: None,
        }
    }

    /// False for the ranks after rank 0, which print no results and must write no files.
    pub fn leads(&self) -> bool {
        self.leads
    }

    /// The file that a report flag names, which was found writable before the command started. Only rank 0 has any.
    pub fn report(&self, flag: &str) -> Option<&OutputFile> {
        self.reports.iter().find(|(name, _)| *name == flag).map(|(_, file)| file)
    }

    /// Logs which model this is, and gives the same for the JSON.
    pub fn describe(&self, model: &Model) -> Value {
        let (path, architecture) = (model.file.path.to_string_lossy(), &model.description.architecture);
        let name: Option<&str> = model.file.metadata.optional("general.name").unwrap_or_default();
        let (layers, size, bits) = (model.description.program.layers, model.size(), model.bits_per_weight());
        let shown = printable(&path);
        tracing::info!("model: {shown}, {architecture}, {layers} layers, {}, {bits:.2} bits a weight", bytes(size));
        json!({
            "path": path, "name": name, "architecture": architecture, "layers": layers, "bytes": size,
            "weights": model.weights(), "bits_per_weight": bits,
        })
    }

    /// Says in the JSON what a run over chunks of a text scores, and how.
    pub fn describe_run(&self, runner: &Runner, plan: &Plan, chunking: &Chunking) {
        let hardware = &runner.settings.hardware;
        let settings = json!({
            "ctx": chunking.context, "stride": chunking.stride, "first_chunk": chunking.skipped + 1,
            "chunks": plan.samples.len(), "precision": hardware.precision, "arithmetic": runner.arithmetic(plan),
            "noise_floor": runner.noise_floor(plan), "threads": hardware.threads,
        });
        self.json.set("settings", settings);
    }

    /// Adds seconds to `timings` in the JSON, which are also the phases of `--profile`.
    pub fn add_timing(&self, name: &str, time: Duration) {
        self.json.update("timings", |timings| {
            timings[name] = (timings[name].as_f64().unwrap_or(0.0) + time.as_secs_f64()).into();
        });
    }

    pub(super) fn prepare(&mut self, given: &Given) -> Result<()> {
        let rank = super::work::rank(given);
        self.leads = !matches!(&rank, Ok(Some(rank)) if rank.index > 0);
        self.console.collect_logs(match (given.has("--log-disable"), given.has("--verbose")) {
            (false, true) => Verbosity::Verbose,
            (false, false) if self.leads => Verbosity::Normal,
            _ => Verbosity::Quiet,
        });
        if !self.leads {
            self.console.drop_results();
        }
        let reports = if self.leads { self.open_reports(given) } else { Ok(()) };
        ensure!(given.mistakes.is_empty(), Usage(given.mistakes.join("\n")));
        // Rank 0 joins even if it cannot write its files, so that the others hear of its end.
        self.open_work(given, rank?)?;
        reports?;
        self.profiler = (given.has("--profile") && self.leads).then(Arc::default);
        if let Some(log) = self.report("--log-file") {
            ensure!(!log.is_stdout(), Usage("--log-file needs a file; 2>&1 sends the log to stdout".into()));
            self.console.copy_to(log.path())?;
        }
        self.json.set("arguments", given.words(|_| true).iter().map(|word| word.to_string_lossy()).collect::<Vec<_>>());
        self.replay = super::faults::replay_arguments(given);
        self.json.set("ignored_flags", &given.ignored);
        if !given.ignored.is_empty() {
            tracing::info!("flags without effect here: {}", given.ignored.join(" "));
        }
        Ok(())
    }

    fn open_reports(&mut self, given: &Given) -> Result<()> {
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
        Ok(())
    }

    fn report_profile(&self, profiler: &Profiler) {
        let mut phases = vec![];
        self.json.update("timings", |timings| {
            let phase =
                |(name, seconds): (&String, &Value)| Some(Phase { name: name.clone(), seconds: seconds.as_f64()? });
            phases.extend(timings.as_object().into_iter().flatten().filter_map(phase));
        });
        let profile = profiler.profile(phases);
        self.console.note(&profile.to_string());
        self.json.set("profile", profile);
    }

    pub(super) fn finish(self, outcome: Result<()>) -> u8 {
        self.console.end_progress();
        let outcome = self.close_work(outcome).and(self.console.end_line());
        let mut status = outcome.as_ref().map_or_else(Status::of, |()| Status::Ok);
        self.json.set("status", status);
        if status == Status::Interrupted {
            self.json.set("partial", true);
        }
        self.add_timing("total", self.started.elapsed());
        self.profiler.iter().filter(|_| status != Status::Usage).for_each(|profiler| self.report_profile(profiler));
        let message = outcome.err().map(|error| self.explain(&error));
        if let Some(message) = message.as_ref().filter(|_| self.leads) {
            self.console.error(message);
            self.json.set("message", message);
        }
        if let Err(error) = self.write_pages(status) {
            self.console.error(&format!("{error:#}"));
            if status == Status::Ok {
                status = Status::Error;
                self.json.set("status", status);
                self.json.set("message", format!("{error:#}"));
            }
        }
        if let Some(Err(error)) = self.report("--json").map(|file| self.json.write(file)) {
            self.console.error(&format!("{error:#}"));
            status = if status == Status::Ok { Status::Error } else { status };
        }
        self.part(status, message)
    }
}

/// Every command that runs the engine thus reports it in the same way.
impl Monitor for Session {
    fn cancel_flag(&self) -> Option<&AtomicBool> {
        Some(&self.interrupted)
    }

    fn profiler(&self) -> Option<&Arc<Profiler>> {
        self.profiler.as_ref()
    }

    fn work_dir(&self) -> Option<&WorkDir> {
        self.work.as_ref()
    }

    fn planned(&self, plan: &Plan) {
        let mut summary = json!(plan.summary);
        self.json.set("placement", summary.as_object_mut().and_then(|fields| fields.shift_remove("placement")));
        self.json.set("plan", summary);
    }

    fn progress(&self, done: f64, activity: &str) {
        self.console.progress(done, activity);
    }

    fn ran(&self, report: &RunReport) -> Result<()> {
        self.console.end_progress();
        self.console.end_line()?;
        tracing::info!("{}", report.usage);
        self.json.set("usage", &report.usage);
        self.add_timing("run", Duration::from_secs_f64(report.usage.seconds));
        self.report_checks(report)
    }
}
