//! The two streams: results on stdout; logs and progress on stderr.
//!
//! All text passes through here, so the progress bar never tears a line, and no name from a file can steer the terminal.

use std::fs::File;
use std::io::{self, IsTerminal, Write};
use std::path::Path;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use indicatif::{HumanDuration, ProgressBar, ProgressStyle};
use tracing::{Event, Level, Subscriber};
use tracing_subscriber::fmt::{FmtContext, FormatEvent, FormatFields, format};
use tracing_subscriber::registry::LookupSpan;

use super::text::printable_lines;

/// Often enough to show life in a batch job's log, and seldom enough to leave it readable.
const PLAIN_PROGRESS_EVERY: Duration = Duration::from_secs(10);
const BAR_STEPS: u64 = 1000;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Verbosity {
    /// Results and errors only.
    Quiet,
    #[default]
    Normal,
    Verbose,
}

/// Clones share the streams.
#[derive(Clone, Default)]
pub struct Console(Arc<Mutex<State>>);

#[derive(Default)]
struct State {
    verbosity: Verbosity,
    results_on_stderr: bool,
    results_dropped: bool,
    log_file: Option<File>,
    /// The last result did not end its line.
    result_open: bool,
    /// Nor has anything else since, so a log line must start a new one in case the streams are merged.
    line_open: bool,
    progress: Option<Progress>,
}

struct Progress {
    started: Instant,
    last_line: Instant,
    /// Only on a terminal.
    bar: Option<ProgressBar>,
}

impl Console {
    fn state(&self) -> MutexGuard<'_, State> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Makes this the place where the process's `tracing` events go.
    pub fn collect_logs(&self, verbosity: Verbosity) {
        self.state().verbosity = verbosity;
        let level = match verbosity {
            Verbosity::Quiet => Level::ERROR,
            Verbosity::Normal => Level::INFO,
            Verbosity::Verbose => Level::DEBUG,
        };
        let console = self.clone();
        let logs = tracing_subscriber::fmt().with_max_level(level).event_format(PlainLine);
        // A program that embeds the command line may have a subscriber already, and keeps it.
        let _ = logs.with_writer(move || LogWriter(console.clone())).try_init();
    }

    /// Also writes results and logs to `path`, as they come, so that a killed job leaves its log.
    pub fn copy_to(&self, path: &Path) -> Result<()> {
        self.state().log_file = Some(File::create(path).with_context(|| format!("cannot write {}", path.display()))?);
        Ok(())
    }

    /// Leaves stdout to a document that the user sent there.
    pub fn move_results_to_stderr(&self) {
        self.state().results_on_stderr = true;
    }

    /// Leaves the results to another process.
    pub fn drop_results(&self) {
        self.state().results_dropped = true;
    }

    /// Prints a result, with no newline added. A result that nobody receives is an error.
    pub fn print(&self, text: &str) -> Result<()> {
        let (mut state, text) = (self.state(), printable_lines(text));
        if state.results_dropped {
            return Ok(());
        }
        let on_stderr = state.results_on_stderr;
        let open = !text.ends_with('\n');
        // The bar is redrawn over the cursor's line.
        let break_for_bar = open && state.bar().is_some() && (on_stderr || io::stdout().is_terminal());
        let written = state.beside_bar(|| {
            let out: &mut dyn Write = if on_stderr { &mut io::stderr() } else { &mut io::stdout() };
            out.write_all(text.as_bytes())?;
            out.flush()?;
            if break_for_bar { writeln!(io::stderr()) } else { Ok(()) }
        });
        (state.result_open, state.line_open) = (open, open && state.bar().is_none());
        written.context("cannot write the results")?;
        state.log_file.as_mut().map_or(Ok(()), |file| file.write_all(text.as_bytes())).context("cannot write the log")
    }

    /// Prints a result and a newline.
    pub fn line(&self, text: &str) -> Result<()> {
        self.print(&format!("{text}\n"))
    }

    /// Ends the line of the last result, if that did not.
    pub fn end_line(&self) -> Result<()> {
        let open = self.state().result_open;
        if open { self.print("\n") } else { Ok(()) }
    }

    /// Logs what the user has asked to see, however quiet the log is.
    pub fn note(&self, text: &str) {
        self.state().log(&format!("{text}\n"));
    }

    pub fn error(&self, message: &str) {
        self.state().log(&format!("error: {message}\n"));
    }

    /// Shows that the share `done` of the work is finished, and what is happening now: as a bar on a terminal, and
    /// otherwise as an occasional line. The time left counts from the first call since [`Self::end_progress`].
    pub fn progress(&self, done: f64, activity: &str) {
        let mut state = self.state();
        if state.verbosity == Verbosity::Quiet {
            return;
        }
        let progress = state.progress.get_or_insert_with(Progress::start);
        let left = Duration::try_from_secs_f64(progress.started.elapsed().as_secs_f64() * (1.0 - done) / done);
        let left = left.map_or(String::new(), |left| format!(", {} left", HumanDuration(left)));
        let message = format!("{:3.0}% {}{left}", 100.0 * done, super::printable(activity));
        if let Some(bar) = &progress.bar {
            bar.set_position((done * BAR_STEPS as f64) as u64);
            bar.set_message(message);
        } else if progress.last_line.elapsed() >= PLAIN_PROGRESS_EVERY {
            progress.last_line = Instant::now();
            state.log(&format!("progress: {message}\n"));
        }
    }

    pub fn end_progress(&self) {
        if let Some(bar) = self.state().progress.take().and_then(|progress| progress.bar) {
            bar.finish_and_clear();
        }
    }
}

impl Progress {
    fn start() -> Self {
        let style = ProgressStyle::with_template("{bar:30} {wide_msg}").expect("the template is valid");
        let bar = Some(ProgressBar::new(BAR_STEPS).with_style(style)).filter(|bar| !bar.is_hidden());
        Self { started: Instant::now(), last_line: Instant::now(), bar }
    }
}

impl State {
    fn bar(&self) -> Option<&ProgressBar> {
        self.progress.as_ref()?.bar.as_ref()
    }

    fn beside_bar<T>(&self, write: impl FnOnce() -> T) -> T {
        match self.bar() {
            Some(bar) => bar.suspend(write),
            None => write(),
        }
    }

    /// A log that cannot be written does not end the run, whose results may still arrive.
    fn log(&mut self, text: &str) {
        let start = if std::mem::take(&mut self.line_open) { "\n" } else { "" };
        let text = format!("{start}{}", printable_lines(text));
        let _ = self.beside_bar(|| io::stderr().write_all(text.as_bytes()));
        let _ = self.log_file.as_mut().map(|file| file.write_all(text.as_bytes()));
    }
}

/// Gets each event in one write.
struct LogWriter(Console);

impl Write for LogWriter {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.state().log(&String::from_utf8_lossy(bytes));
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// The message alone, since scripts search for llama-perplexity's lines.
struct PlainLine;

impl<S: Subscriber + for<'a> LookupSpan<'a>, N: for<'a> FormatFields<'a> + 'static> FormatEvent<S, N> for PlainLine {
    fn format_event(&self, context: &FmtContext<S, N>, mut line: format::Writer, event: &Event) -> std::fmt::Result {
        match *event.metadata().level() {
            Level::ERROR => line.write_str("error: ")?,
            Level::WARN => line.write_str("warning: ")?,
            _ => {}
        }
        context.format_fields(line.by_ref(), event)?;
        writeln!(line)
    }
}
