//! Reads weights from the file on many threads, and uploads each piece to all the devices that asked for it.
//!
//! Requests are served in order. A station has one loader, so its devices share every reading.

use std::collections::{HashMap, VecDeque};
use std::ops::Range;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};

use anyhow::{Context, Result};
use memmap2::Advice;

use super::Run;
use super::halt::{Monitor, lock};
use crate::backend::{Buffer, Device, Fence, Staging};
use crate::gguf::Tensor;

/// The number of pieces of a request that have not arrived.
pub(super) type Ticket = Arc<Monitor<usize>>;

/// Must have passed before a target is written. The first thread to come waits for it, and the others for that thread.
pub(super) type Gate = Arc<Mutex<Option<Fence>>>;

pub(super) struct Target {
    pub device: Arc<Device>,
    pub buffer: Buffer,
    pub gate: Gate,
}

/// Names a request that `peers` devices make, each with its own target.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct Key {
    /// None for resident weights.
    pub round: Option<usize>,
    pub sequence: usize,
    pub peers: usize,
}

struct Job {
    tensor: Arc<Tensor>,
    bytes: Range<usize>,
    targets: Vec<Target>,
    /// The CPU will read these bytes in the mapping, so they are only faulted in.
    mapped: bool,
    ticket: Ticket,
}

#[derive(Default)]
struct Queues {
    /// Jobs, each with its next byte.
    wanted: VecDeque<(Arc<Job>, usize)>,
    /// Read only for the observer, when there is nothing else to do.
    unused: VecDeque<(Arc<Job>, usize)>,
    closed: bool,
}

pub(super) struct Loader {
    gathering: Mutex<HashMap<Key, Job>>,
    queues: Monitor<Queues>,
    piece_bytes: usize,
    pub threads: usize,
}

/// For each tensor that the observer wants to see, the byte up to which it has.
#[derive(Default)]
pub(super) struct Shown(Mutex<HashMap<usize, usize>>);

/// Tells tensors apart, also those of several files.
pub(super) fn identity(tensor: &Arc<Tensor>) -> usize {
    Arc::as_ptr(tensor).addr()
}

fn rows_end(tensor: &Tensor) -> usize {
    tensor.rows() * tensor.row_bytes()
}

impl Shown {
    pub fn nothing_of(tensors: &[Arc<Tensor>]) -> Self {
        Self(Mutex::new(tensors.iter().map(|tensor| (identity(tensor), 0)).collect()))
    }

    /// The part of `bytes` that continues what has been shown; the caller must show it.
    fn claim(&self, tensor: &Arc<Tensor>, bytes: &Range<usize>) -> Option<Range<usize>> {
        let (mut shown, end) = (lock(&self.0), bytes.end.min(rows_end(tensor)));
        let mark = shown.get_mut(&identity(tensor)).filter(|mark| (bytes.start..end).contains(mark))?;
        Some(std::mem::replace(mark, end)..end)
    }

    fn rest(&self, tensor: &Arc<Tensor>) -> Option<Range<usize>> {
        Some(*lock(&self.0).get(&identity(tensor))?..rows_end(tensor)).filter(|rest| !rest.is_empty())
    }
}

impl Loader {
    /// `threads` is the number that reading may take.
    pub fn new(devices: usize, threads: usize) -> Self {
        // An upload holds its thread, so many devices need many threads to keep their links busy, and larger pieces to
        // keep those from waking too often.
        let (threads, piece_bytes) = if devices > 4 { (2 * devices, 16 << 20) } else { (threads, 4 << 20) };
        Self { gathering: Mutex::default(), queues: Monitor::default(), piece_bytes, threads }
    }

    fn piece_bytes(&self, tensor: &Tensor) -> usize {
        let group = (tensor.row_bytes() * tensor.kind.interleave).max(1);
        (self.piece_bytes / group).max(1) * group
    }

    fn job(&self, tensor: &Arc<Tensor>, bytes: Range<usize>, mapped: bool) -> Job {
        let ticket = Arc::new(Monitor::new(bytes.len().div_ceil(self.piece_bytes(tensor))));
        Job { tensor: tensor.clone(), bytes, targets: vec![], mapped, ticket }
    }

    fn queue(&self, job: Job) {
        let start = job.bytes.start;
        self.queues.update(|queues| queues.wanted.push_back((Arc::new(job), start)));
    }

    /// Reading starts when all of the key's peers have asked.
    pub fn upload(&self, key: Key, tensor: &Arc<Tensor>, bytes: Range<usize>, target: Target) -> Ticket {
        let mut gathering = lock(&self.gathering);
        let mut job = gathering.remove(&key).unwrap_or_else(|| self.job(tensor, bytes, false));
        job.targets.push(target);
        let ticket = job.ticket.clone();
        if job.targets.len() == key.peers {
            self.queue(job);
        } else {
            gathering.insert(key, job);
        }
        ticket
    }

    pub fn fault_in(&self, tensor: &Arc<Tensor>, bytes: Range<usize>) -> Ticket {
        let job = self.job(tensor, bytes, true);
        let ticket = job.ticket.clone();
        self.queue(job);
        ticket
    }

    /// Has the observer shown all that it has not seen of a tensor.
    pub fn show_rest(&self, shown: &Shown, tensor: &Arc<Tensor>) {
        if let Some(rest) = shown.rest(tensor) {
            let job = (Arc::new(self.job(tensor, rest.clone(), false)), rest.start);
            self.queues.update(|queues| queues.unused.push_back(job));
        }
    }

    /// Lets the threads go once they have done what was asked.
    pub fn close(&self) {
        self.queues.update(|queues| queues.closed = true);
    }

    /// The life of the `thread`th thread.
    pub fn serve(&self, run: &Run, thread: usize) -> Result<()> {
        let mut staging: Staging = Box::<Vec<u8>>::default();
        let mut pinned = false;
        while let Some((job, piece, show)) = run.halt.check().and_then(|()| self.next(run))? {
            let Job { tensor, targets, .. } = &*job;
            let bytes = if job.mapped {
                run.halt.observed(fault_in(tensor, &piece))?;
                &tensor.bytes()[piece.clone()]
            } else {
                if staging.len() < piece.len() || !pinned && !targets.is_empty() {
                    let size = piece.len().max(self.piece_bytes);
                    pinned = !targets.is_empty();
                    staging = if pinned { targets[0].device.staging(size)? } else { Box::new(vec![0; size]) };
                }
                run.halt.observed((run.options.read)(tensor, piece.start, &mut staging[..piece.len()]))?;
                &staging[..piece.len()]
            };
            run.bytes_read.fetch_add(piece.len(), Relaxed);
            // Threads start at different devices, so that all links work at once.
            for turn in 0..targets.len() {
                let Target { device, buffer, gate } = &targets[(thread + turn) % targets.len()];
                run.halt.guard(&device.name, || {
                    lock(gate).take().map_or(Ok(()), |fence| fence())?;
                    device.upload(&buffer.slice(piece.start - job.bytes.start..piece.end - job.bytes.start), bytes)
                })?;
            }
            job.ticket.update(|missing| *missing -= 1);
            if let Some(show) = show {
                let unseen = &bytes[show.start - piece.start..show.end - piece.start];
                run.halt.observed(run.observer.weights(tensor, show.start, unseen))?;
            }
        }
        Ok(())
    }

    /// A job, its next piece, and the part of that to show.
    #[expect(clippy::type_complexity)]
    fn next(&self, run: &Run) -> Result<Option<(Arc<Job>, Range<usize>, Option<Range<usize>>)>> {
        self.queues.wait(&run.halt, |queues| {
            let queue = if queues.wanted.is_empty() { &mut queues.unused } else { &mut queues.wanted };
            let Some((job, start)) = queue.pop_front() else { return queues.closed.then_some(None) };
            let piece = start..job.bytes.end.min(start + self.piece_bytes(&job.tensor));
            if piece.end < job.bytes.end {
                queue.push_front((job.clone(), piece.end));
            }
            let show = run.shown.claim(&job.tensor, &piece);
            Some(Some((job, piece, show)))
        })
    }
}

/// Unlike touching the pages, this maps many at a time, and fails without a signal if the file has been cut.
fn fault_in(tensor: &Tensor, bytes: &Range<usize>) -> Result<()> {
    match tensor.shard.map().advise_range(Advice::PopulateRead, tensor.extent.start + bytes.start, bytes.len()) {
        // Linux before 5.14; the pages then come when they are touched.
        Err(error) if error.kind() == std::io::ErrorKind::InvalidInput => Ok(()),
        result => result.with_context(|| {
            let (name, path) = (&tensor.name, tensor.shard.path().display());
            format!("cannot read tensor {name} from {path}; has the file been cut short since it was opened?")
        }),
    }
}
