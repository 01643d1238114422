//! `--work-dir`: runs that go on where they were stopped, and runs that several processes share.
//!
//! Both stand between a command and the engine. What a program emits is kept by sample, and handed to the command later
//! as if it had just been computed. A command thus sees every sample of every run, whoever computed it and whenever.

mod job;
mod key;
mod pass;
mod piece;
mod rank;
mod shelf;
mod team;

use std::path::{Path, PathBuf};
use std::sync::Mutex;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use serde::Serialize;

pub use rank::Rank;
pub use team::{Ending, Suspect, Team};

use super::{Checks, Model, Runner};
use crate::engine::{self, End, Observer, Options, Outcome, lock};
use crate::placement::Plan;
use job::Job;
use team::Standing;

/// A folder in which jobs keep their work. A [`Monitor`](super::Monitor) offers it to them.
pub struct WorkDir {
    path: PathBuf,
    /// The least time between two savings of a wave's state.
    pub save_every: Duration,
    #[doc(hidden)]
    pub team: Option<Team>,
    runs: Mutex<Vec<Origins>>,
}

/// Where the samples of one run came from.
#[derive(Clone, Debug, Default, Serialize)]
pub struct Origins {
    /// The name of the run's folder.
    pub key: String,
    /// Finished before the run began.
    pub kept: usize,
    /// Taken on from a state between two layers.
    pub continued: usize,
    /// Taken through all layers.
    pub computed: usize,
    /// Finished by other ranks meanwhile.
    pub received: usize,
}

impl WorkDir {
    /// Makes the folder if it does not exist, and checks that it can be written.
    pub fn open(path: &Path) -> Result<Self> {
        let check = || std::fs::create_dir_all(path).and_then(|()| tempfile::tempfile_in(path));
        check().with_context(|| format!("cannot keep work in {}", path.display()))?;
        Ok(Self { path: path.to_owned(), save_every: Duration::from_secs(60), team: None, runs: Mutex::default() })
    }

    /// One entry for each run so far.
    #[doc(hidden)]
    pub fn origins(&self) -> Vec<Origins> {
        lock(&self.runs).clone()
    }
}

/// What a run is made of.
#[derive(Clone, Copy)]
struct Run<'a> {
    runner: &'a Runner<'a>,
    model: &'a Model,
    plan: &'a Plan,
    observer: &'a dyn Observer,
    options: &'a Options<'a>,
}

impl Runner<'_> {
    /// [`engine::run`], with the help of the monitor's work folder if it has one.
    pub(super) fn run_or_resume(
        &self,
        model: &Model,
        plan: &Plan,
        observer: &dyn Observer,
        options: &Options,
    ) -> Result<Outcome> {
        let Some(work) = self.monitor.work_dir() else { return engine::run(&self.machine, plan, observer, options) };
        let Checks { verify, trace, .. } = self.settings.checks;
        ensure!(!verify && !trace, "a run that is verified or traced cannot use a work folder");
        let mut job = Job::open(Run { runner: self, model, plan, observer, options }, work)?;
        let result = match &work.team {
            None => job.resume(0..plan.samples.len()),
            Some(team) => share(&mut job, team, plan.samples.len()),
        };
        lock(&work.runs).push(job.origins.clone());
        result.map(|()| job.into_outcome())
    }
}

/// Does this rank's share, and then takes in the others'.
fn share(job: &mut Job, team: &Team, samples: usize) -> Result<()> {
    team.enter(&job.origins.key);
    let result = job.resume(team.rank().share(samples));
    let standing = match (&result, job.outcome.end) {
        (Err(error), _) => Standing::of(error),
        (_, End::Cancelled) => Standing::Interrupted,
        (_, End::Finished) if job.outcome.bad.is_empty() => Standing::Done,
        _ => Standing::Faulty,
    };
    if result.is_err() || job.outcome.end != End::Finished {
        team.leave(standing);
        return result;
    }
    let suspect = team.meet(standing)?;
    // Samples that went bad on another rank were not kept. They fail again here, where the fault can be examined.
    job.complete()?;
    let is_sound = job.outcome.end == End::Finished && job.outcome.bad.is_empty();
    suspect.filter(|_| is_sound).map_or(Ok(()), |suspect| Err(suspect.into()))
}
