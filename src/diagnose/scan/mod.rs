//! Finds damage in a model's weights, without running it.
//!
//! One pass over the bytes counts each tensor's scales by their exponent, and notes runs of zero bytes. Counts add up
//! and runs join, so the findings do not depend on how a tensor was cut into pieces, or in which order they came. Only
//! a tensor whose counts show damage is read again, to say where.

mod finding;
mod holes;
mod survey;
mod verdict;

use std::collections::HashMap;
use std::ops::Range;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard};

use anyhow::Result;
use rayon::prelude::*;

pub use finding::{ExpertCount, Finding, Place, Problem};
use survey::{Shape, Survey};

use crate::gguf::{ModelFile, Tensor};

/// Small enough to stay in a core's cache between the read and the scan.
const PIECE_BYTES: usize = 1 << 18;

/// All findings, in the order of [`Problem`] and then of the file. It fails only if the file cannot be read.
pub fn scan_model(file: &ModelFile) -> Result<Vec<Finding>> {
    Scanner::new(file).finish()
}

/// A scan that is fed the bytes which somebody reads anyway, from any number of threads.
pub struct Scanner {
    /// In file order.
    tensors: Vec<Watched>,
    index: HashMap<String, usize>,
}

struct Watched {
    tensor: Arc<Tensor>,
    shape: Shape,
    /// The row groups that nobody has begun to scan, in order.
    unseen: Mutex<Vec<Range<usize>>>,
    surveyed: Mutex<Surveyed>,
}

impl Scanner {
    pub fn new(file: &ModelFile) -> Self {
        let watch = |tensor: &Arc<Tensor>| {
            let shape = Shape::of(tensor);
            let unseen = Mutex::new(std::iter::once(0..shape.groups).collect());
            let surveyed = Mutex::new(Surveyed { tensor: tensor.clone(), shape, survey: Survey::default() });
            Watched { tensor: tensor.clone(), shape, unseen, surveyed }
        };
        let mut tensors: Vec<_> = file.tensors().iter().filter(|tensor| tensor.elements() > 0).map(watch).collect();
        tensors.sort_by(|a, b| place(&a.tensor).cmp(&place(&b.tensor)));
        let index = tensors.iter().enumerate().map(|(at, watched)| (watched.tensor.name.clone(), at)).collect();
        Self { tensors, index }
    }

    /// Scans `bytes`, which start at byte `offset` of `tensor`. Rows that were fed before are skipped, and rows of
    /// which only a part is here are left for later.
    ///
    /// Returns whether the tensor is now known to be damaged, in which case [`Self::finish`] will give a fault.
    pub fn feed(&self, tensor: &Tensor, offset: usize, bytes: &[u8]) -> bool {
        let Some(watched) = self.index.get(&tensor.name).map(|&at| &self.tensors[at]) else { return false };
        watched.feed(offset, bytes) || watched.surveyed().is_whole_and_damaged()
    }

    /// Reads and scans whatever was never fed, and gives the findings as [`scan_model`] does.
    pub fn finish(self) -> Result<Vec<Finding>> {
        self.finish_some(|_| true, |_| Ok(()))
    }

    /// The same, but an unfinished tensor is left out unless it is `wanted`, has shown a non-finite number, or may
    /// continue a hole. `progress` hears the share that has been read, and its error ends the scan.
    pub fn finish_some(
        self,
        wanted: impl Fn(&Tensor) -> bool,
        progress: impl Fn(f64) -> Result<()> + Sync,
    ) -> Result<Vec<Finding>> {
        let is_read = |own: &&Watched| wanted(&own.tensor) || own.surveyed().survey.has_non_finite();
        let read: Vec<_> = self.tensors.iter().filter(is_read).collect();
        let (total, done) = (read.iter().map(|own| own.unseen_bytes()).sum::<usize>(), AtomicUsize::new(0));
        let count = |bytes| progress(((done.fetch_add(bytes, Relaxed) + bytes) as f64 / total as f64).min(1.0));
        read.par_iter().try_for_each(|watched| watched.read_unseen(count))?;
        for pair in self.tensors.windows(2).filter(|pair| holes::may_end_in_one(&pair[0].surveyed())) {
            pair[1].read_unseen(count)?;
        }
        for pair in self.tensors.windows(2).rev().filter(|pair| holes::may_start_in_one(&pair[1].surveyed())) {
            pair[0].read_unseen(count)?;
        }
        let surveyed = |watched: Watched| match watched.surveyed.into_inner().expect("no scan panicked") {
            own if own.is_whole() => own,
            own => Surveyed { survey: Survey::default(), ..own },
        };
        let tensors: Vec<_> = self.tensors.into_iter().map(surveyed).collect();
        let mut findings: Vec<_> = tensors.par_iter().flat_map_iter(verdict::findings).collect();
        findings.extend(holes::findings(&tensors));
        findings.sort_by_key(|finding| finding.problem);
        Ok(findings)
    }
}

impl Watched {
    fn surveyed(&self) -> MutexGuard<'_, Surveyed> {
        self.surveyed.lock().expect("no scan panicked")
    }

    /// Returns whether a non-finite number was met.
    fn feed(&self, offset: usize, bytes: &[u8]) -> bool {
        let size = self.shape.group_bytes;
        let mut non_finite = false;
        let claimed = self.claim(offset.div_ceil(size)..(offset + bytes.len()) / size);
        for groups in claimed.into_iter().flat_map(|groups| self.pieces(groups)) {
            let piece = &bytes[groups.start * size - offset..groups.end * size - offset];
            let survey = Survey::of(&self.tensor, &self.shape, groups.start, piece);
            non_finite |= survey.has_non_finite();
            self.surveyed().survey.add(survey);
        }
        non_finite
    }

    /// Takes the unseen parts of `wanted` off the list.
    fn claim(&self, wanted: Range<usize>) -> Vec<Range<usize>> {
        let (mut unseen, mut claimed) = (self.unseen.lock().expect("no scan panicked"), Vec::new());
        for range in std::mem::take(&mut *unseen) {
            let common = range.start.max(wanted.start)..range.end.min(wanted.end);
            if common.is_empty() {
                unseen.push(range);
            } else {
                let rest = [range.start..common.start, common.end..range.end];
                unseen.extend(rest.into_iter().filter(|rest| !rest.is_empty()));
                claimed.push(common);
            }
        }
        claimed
    }

    fn pieces(&self, groups: Range<usize>) -> impl Iterator<Item = Range<usize>> + use<> {
        let step = PIECE_BYTES.div_ceil(self.shape.group_bytes);
        groups.clone().step_by(step).map(move |first| first..groups.end.min(first + step))
    }

    fn unseen_bytes(&self) -> usize {
        self.unseen.lock().expect("no scan panicked").iter().map(Range::len).sum::<usize>() * self.shape.group_bytes
    }

    /// Reading into a buffer, and not through the mapping, keeps the process small and makes a failed read an error.
    fn read_unseen(&self, count: impl Fn(usize) -> Result<()> + Sync) -> Result<()> {
        let (size, unseen) = (self.shape.group_bytes, self.unseen.lock().expect("no scan panicked").clone());
        let pieces: Vec<_> = unseen.into_iter().flat_map(|groups| self.pieces(groups)).collect();
        pieces.into_par_iter().try_for_each_init(Vec::new, |buffer, groups| {
            buffer.resize(groups.len() * size, 0);
            self.tensor.read_at(groups.start * size, buffer)?;
            self.feed(groups.start * size, buffer);
            count(buffer.len())
        })
    }
}

/// A tensor, and what has been seen of it.
struct Surveyed {
    tensor: Arc<Tensor>,
    shape: Shape,
    survey: Survey,
}

impl Surveyed {
    fn is_whole(&self) -> bool {
        self.survey.groups == self.shape.groups
    }

    /// What it shows alone is a fault whatever its neighbours hold.
    fn is_whole_and_damaged(&self) -> bool {
        self.is_whole() && (verdict::is_damaged(self) || !holes::findings(std::slice::from_ref(self)).is_empty())
    }
}

fn place(tensor: &Tensor) -> (&std::path::Path, usize) {
    (tensor.shard.path(), tensor.extent.start)
}
