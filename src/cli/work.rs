//! The flags of work folders and ranks, and what ranks change about a command's start and end.

use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use anyhow::{Context, Result, ensure};

use super::flag::{Group, refused, value};
use super::{Given, Session, Status, Usage};
use crate::commands::work::{Ending, Rank, Team, WorkDir};

/// For a command whose results all come from what the engine emits for each sample.
pub const FLAGS: Group = Group {
    heading: "Long runs and clusters",
    flags: &[
        value("--work-dir", "DIR", "Keep finished work here, and go on from it; ranks of mpirun or srun meet here"),
        value("--save-every", "SECONDS", "Keep a wave's state between layers this often [default: 60]"),
        value("--rank-timeout", "SECONDS", "A rank that is silent for this long fails the job [default: 60]"),
    ],
};

/// What every other command gets.
pub(super) const REFUSAL: Group = Group {
    heading: FLAGS.heading,
    flags: &[refused(
        "--work-dir --save-every --rank-timeout",
        "this command can neither resume nor be shared by ranks",
    )],
};

/// These look at all work as it is done, or stream what cannot be kept.
const ALONE: &[&str] = &["--verify", "--trace", "--kl-divergence-base"];

const RANK_TIMEOUT: Duration = Duration::from_secs(60);

/// None for a process that works alone.
pub(super) fn rank(given: &Given) -> Result<Option<Rank>> {
    if given.has("--no-ranks") {
        Ok(None)
    } else {
        Rank::find().context(Usage("cannot tell this process's rank; --no-ranks runs it alone".into()))
    }
}

fn seconds(given: &Given, name: &str, least: f64) -> Result<Option<Duration>> {
    given.parse(name, |text| {
        let seconds = text.trim().parse().ok().filter(|seconds| (least..1e9).contains(seconds));
        seconds.map(Duration::from_secs_f64).with_context(|| format!("expected {least} or more seconds"))
    })
}

impl Session {
    /// Opens the work folder, and joins the other ranks there.
    pub(super) fn open_work(&mut self, given: &Given, rank: Option<Rank>) -> Result<()> {
        let (save_every, timeout) = (seconds(given, "--save-every", 0.0)?, seconds(given, "--rank-timeout", 1.0)?);
        let Some(path) = given.path("--work-dir") else {
            ensure!(save_every.is_none(), Usage("--save-every needs --work-dir".into()));
            let Some(Rank { count, .. }) = rank else { return Ok(()) };
            let problem = match given.takes("--work-dir") {
                true => "they need --work-dir, a folder that all of them can reach",
                false => "they cannot share this command",
            };
            let advice = "with --no-ranks, each does the whole job alone";
            return Err(Usage(format!("this process is one of {count} ranks, and {problem}; {advice}")).into());
        };
        for flag in ALONE {
            let is_given = given.has(flag) || !given.all(flag).is_empty();
            ensure!(
                !is_given,
                Usage(format!("{flag} can neither resume nor be shared by ranks: leave out --work-dir"))
            );
        }
        ensure!(!path.as_os_str().is_empty(), Usage("--work-dir is empty".into()));
        let mut work = WorkDir::open(&path)?;
        work.save_every = save_every.unwrap_or(work.save_every);
        if let Some(rank) = rank {
            let (count, stop) = (rank.count, self.interrupted.clone());
            let team = Team::join(&work, rank, timeout.unwrap_or(RANK_TIMEOUT), stop)?;
            tracing::info!("this is {}, one of {count}", team.name());
            self.json.set("ranks", count);
            work.team = Some(team);
        }
        self.work = Some(work);
        Ok(())
    }

    fn team(&self) -> Option<&Team> {
        self.work.as_ref()?.team.as_ref()
    }

    /// Reports the use of the work folder. A job that another rank has stopped gets that rank's error.
    pub(super) fn close_work(&self, outcome: Result<()>) -> Result<()> {
        self.work.iter().for_each(|work| self.json.set("work", work.origins()));
        outcome.map_err(|error| {
            let was_stopped = Status::of(&error) == Status::Interrupted;
            if was_stopped && self.work.is_some() {
                tracing::info!("the finished work is kept, and the same command goes on from it");
            }
            self.team().filter(|_| was_stopped).and_then(Team::take_failure).unwrap_or(error)
        })
    }

    /// The last thing that a rank does. All end with rank 0's status, and the others print only what it has not.
    pub(super) fn part(&self, status: Status, message: Option<String>) -> u8 {
        // A verdict that rank 0's end has cut short adds nothing to its own.
        let is_cut_short = self.interrupted.load(Relaxed) && matches!(status, Status::Interrupted | Status::Fault);
        let ending = self.team().and_then(|team| team.end(Ending { status: status as u8, message: message.clone() }));
        let is_told = |message: &String| {
            let told = ending.as_ref().map(|ending| ending.message.as_deref().unwrap_or_default());
            told.is_some_and(|told| is_cut_short || told.contains(message))
        };
        if let Some(message) = message.filter(|message| !self.leads() && !is_told(message)) {
            self.console.error(&self.team().map_or(message.clone(), |team| format!("{}: {message}", team.name())));
        }
        ending.map_or(status as u8, |ending| ending.status)
    }
}
