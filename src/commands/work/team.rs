//! How the ranks of a job hear of each other: each keeps rewriting a note in the work folder.
//!
//! Rank 0 reads all notes, and the others read rank 0's. A note counts only once it has been seen to change, so those of
//! an earlier job mislead nobody, and no two clocks are compared. A note that stops changing is a rank that is gone.

use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant, SystemTime};

use anyhow::{Context, Result, anyhow, ensure};
use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::xxh3_64;

use super::{Rank, WorkDir};
use crate::commands::Cancelled;
use crate::engine::lock;

/// Raised when a field of a note changes.
const FORMAT: u32 = 1;
const BEAT: Duration = Duration::from_millis(200);
/// How long rank 0, ending early, waits for ranks that are still starting. Later ones find it gone.
const LINGER: Duration = Duration::from_secs(2);

/// How far a rank is with its share of a run.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(super) enum Standing {
    Working,
    Done,
    /// It has met damaged weights or a non-finite value.
    Faulty,
    Interrupted,
    Failed(String),
}

impl Standing {
    pub fn of(error: &anyhow::Error) -> Self {
        if error.is::<Cancelled>() { Self::Interrupted } else { Self::Failed(format!("{error:#}")) }
    }
}

/// How a rank's command has ended.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Ending {
    pub status: u8,
    pub message: Option<String>,
}

/// A fault that only one rank sees.
#[derive(Debug, thiserror::Error)]
#[error(
    "{0} met a non-finite value or damaged weights in work that is sound here, so suspect that machine. Check it with \
     --no-ranks --verify."
)]
pub struct Suspect(String);

#[derive(Clone, Serialize, Deserialize)]
struct Note {
    format: u32,
    host: String,
    /// Together these make each writing differ.
    started: SystemTime,
    beat: u64,
    /// Each run of the command so far, with its key.
    runs: Vec<(String, Standing)>,
    ending: Option<Ending>,
}

struct Peer {
    index: usize,
    bytes: Option<Vec<u8>>,
    note: Option<Note>,
    /// Counted in beats of our own, so that a job that is suspended as a whole does not miss itself.
    silence: Duration,
}

impl Peer {
    fn name(&self) -> String {
        self.note
            .as_ref()
            .map_or(format!("rank {}", self.index), |note| format!("rank {} on {}", self.index, note.host))
    }

    fn standing(&self, run: usize) -> &Standing {
        self.note.as_ref().and_then(|note| note.runs.get(run)).map_or(&Standing::Working, |(_, standing)| standing)
    }

    fn ending(&self) -> Option<&Ending> {
        self.note.as_ref()?.ending.as_ref()
    }

    fn check_alive(&self, timeout: Duration) -> Result<()> {
        let verb = if self.note.is_some() { "has vanished: it has been silent" } else { "has not appeared" };
        ensure!(
            self.silence < timeout,
            "{} {verb} for {} s (--rank-timeout). All ranks must reach the same --work-dir. The same command again does \
             only what is missing.",
            self.name(),
            timeout.as_secs_f64()
        );
        Ok(())
    }

    /// Whether it can still be counted on for its share of a run.
    fn check(&self, run: usize, key: &str, timeout: Duration) -> Result<()> {
        let (name, own) = (self.name(), self.note.as_ref().and_then(|note| note.runs.get(run)));
        ensure!(
            own.is_none_or(|(own, _)| own == key),
            "{name} has another model, text, settings, arithmetic or version of gperplexity"
        );
        match (self.standing(run), self.ending()) {
            (Standing::Done | Standing::Faulty, _) => Ok(()),
            (Standing::Interrupted, _) => Err(anyhow!(Cancelled).context(name)),
            (Standing::Failed(message), _) | (_, Some(Ending { message: Some(message), .. })) => {
                Err(anyhow!("{name} failed: {message}"))
            }
            (Standing::Working, Some(_)) => Err(anyhow!("{name} has ended without its share: it has another command")),
            (Standing::Working, None) => self.check_alive(timeout),
        }
    }
}

struct State {
    index: usize,
    folder: PathBuf,
    timeout: Duration,
    own: Note,
    peers: Vec<Peer>,
    stop: Arc<AtomicBool>,
    /// Why `stop` was set from here.
    failure: Option<anyhow::Error>,
}

impl State {
    fn path(&self, index: usize) -> PathBuf {
        self.folder.join(format!("{index}.json"))
    }

    fn write(&mut self) -> Result<()> {
        self.own.beat += 1;
        let path = self.path(self.index);
        let draft = path.with_extension("draft");
        let written =
            std::fs::write(&draft, serde_json::to_vec(&self.own)?).and_then(|()| std::fs::rename(&draft, &path));
        written.with_context(|| format!("cannot write {}", path.display()))
    }

    fn change(&mut self, change: impl FnOnce(&mut Note)) {
        change(&mut self.own);
        if let Err(error) = self.write().and_then(|()| self.check())
            && !self.stop.swap(true, Relaxed)
        {
            self.failure = Some(error);
        }
    }

    fn beat(&mut self) {
        for at in 0..self.peers.len() {
            let (bytes, peer) = (std::fs::read(self.path(self.peers[at].index)).ok(), &mut self.peers[at]);
            peer.silence += BEAT;
            let fresh = bytes.as_deref().filter(|_| bytes != peer.bytes);
            let note = fresh.and_then(|bytes| serde_json::from_slice::<Note>(bytes).ok());
            if let Some(note) = note.filter(|note| note.format == FORMAT) {
                (peer.bytes, peer.note, peer.silence) = (bytes, Some(note), Duration::ZERO);
            }
        }
        self.change(|_| {});
    }

    /// Rank 0 needs the others only until they have done their shares. They need it to the end.
    fn check(&self) -> Result<()> {
        if self.index > 0 {
            ensure!(self.peers[0].ending().is_none(), Cancelled);
            return self.peers[0].check_alive(self.timeout);
        }
        let Some((key, Standing::Working)) = self.own.runs.last() else { return Ok(()) };
        self.peers.iter().try_for_each(|peer| peer.check(self.own.runs.len() - 1, key, self.timeout))
    }
}

/// This process's part in a job of several.
pub struct Team {
    rank: Rank,
    state: Arc<Mutex<State>>,
}

impl Team {
    /// When the job cannot go on, `stop` is set, and [`Self::take_failure`] says why.
    pub fn join(work: &WorkDir, rank: Rank, timeout: Duration, stop: Arc<AtomicBool>) -> Result<Self> {
        let folder = work.path.join(format!("ranks-{:016x}", xxh3_64(rank.launch.as_bytes())));
        std::fs::create_dir_all(&folder).with_context(|| format!("cannot make {}", folder.display()))?;
        let host = std::fs::read_to_string("/proc/sys/kernel/hostname")?.trim().to_owned();
        let own = Note { format: FORMAT, host, started: SystemTime::now(), beat: 0, runs: vec![], ending: None };
        let mut state = State { index: rank.index, folder, timeout, own, peers: vec![], stop, failure: None };
        let peer =
            |index| Peer { index, bytes: std::fs::read(state.path(index)).ok(), note: None, silence: Duration::ZERO };
        state.peers = if rank.index == 0 { 1..rank.count } else { 0..1 }.map(peer).collect();
        state.write()?;
        let state = Arc::new(Mutex::new(state));
        let weak = Arc::downgrade(&state);
        std::thread::Builder::new().name("ranks".into()).spawn(move || {
            while weak.upgrade().map(|state| lock(&state).beat()).is_some() {
                std::thread::sleep(BEAT);
            }
        })?;
        Ok(Self { rank, state })
    }

    pub fn rank(&self) -> &Rank {
        &self.rank
    }

    /// Such as `rank 2 on node7`.
    pub fn name(&self) -> String {
        format!("rank {} on {}", self.rank.index, lock(&self.state).own.host)
    }

    pub fn take_failure(&self) -> Option<anyhow::Error> {
        lock(&self.state).failure.take()
    }

    fn wait<T>(&self, mut take: impl FnMut(&State) -> Option<T>) -> T {
        loop {
            if let Some(taken) = take(&lock(&self.state)) {
                return taken;
            }
            std::thread::sleep(BEAT / 10);
        }
    }

    pub(super) fn enter(&self, key: &str) {
        lock(&self.state).change(|note| note.runs.push((key.to_owned(), Standing::Working)));
    }

    pub(super) fn leave(&self, standing: Standing) {
        lock(&self.state).change(|note| note.runs.last_mut().expect("a run was entered").1 = standing);
    }

    /// Leaves the run, and waits until all have. Rank 0 says so for all, by leaving last.
    pub(super) fn meet(&self, standing: Standing) -> Result<Option<Suspect>> {
        if self.rank.index > 0 {
            self.leave(standing.clone());
        }
        tracing::info!("waiting for the other ranks");
        let met = self.wait(|State { own, peers, stop, .. }| {
            let run = own.runs.len() - 1;
            let has_left = |peer: &Peer| matches!(peer.standing(run), Standing::Done | Standing::Faulty);
            let faulty = peers.iter().find(|peer| *peer.standing(run) == Standing::Faulty);
            if stop.load(Relaxed) {
                return Some(Err(Cancelled.into()));
            }
            peers.iter().all(has_left).then(|| Ok(faulty.map(|peer| Suspect(peer.name()))))
        });
        if self.rank.index == 0 && met.is_ok() {
            self.leave(standing);
        }
        met
    }

    /// Tells the others how this rank has ended, and gives rank 0's ending unless that has vanished. The others wait
    /// for it, because a launcher kills the whole job at the first failure, and rank 0 may still have to report it.
    pub fn end(&self, ending: Ending) -> Option<Ending> {
        let begun = Instant::now();
        if self.rank.index == 0 {
            self.wait(|state| {
                (state.peers.iter().all(|peer| peer.note.is_some()) || begun.elapsed() > LINGER).then_some(())
            });
        }
        lock(&self.state).change(|note| note.ending = Some(ending.clone()));
        if self.rank.index == 0 {
            return Some(ending);
        }
        self.wait(|State { peers, timeout, .. }| {
            let (ending, is_gone) = (peers[0].ending().cloned(), peers[0].check_alive(*timeout).is_err());
            (ending.is_some() || is_gone).then_some(ending)
        })
    }
}
