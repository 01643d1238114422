//! The folder of one run's work files: what they hold at each step, which can be used, and which are no longer needed.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::sync::Mutex;

use anyhow::{Context, Result, ensure};

use super::piece::{Draft, EXTENSION, Label, Offsets, Piece};
use crate::backend::Place;
use crate::engine::{Peak, lock};
use crate::gguf::check_unchanged;
use crate::placement::Plan;
use crate::program::{Program, Value};

pub(super) struct Shelf<'a> {
    plan: &'a Plan,
    folder: PathBuf,
    key: String,
    /// Starts the names of this rank's drafts.
    draft_prefix: String,
    /// The steps at which work is kept, each with its values. At the program's end these are all that it has emitted.
    pub stops: BTreeMap<usize, Vec<Value>>,
    stock: Mutex<Stock>,
}

struct Stock {
    /// For each sample, the furthest step of which there is a sound file.
    reached: Vec<usize>,
    /// The files of states between layers, each with its step and samples.
    states: BTreeMap<PathBuf, (usize, Vec<usize>)>,
    peaks: BTreeMap<Place, Peak>,
}

/// A wave can stop after any layer before it has emitted something. Its state is the values that later steps read.
fn stops(program: &Program) -> BTreeMap<usize, Vec<Value>> {
    let (emits, values): (Vec<_>, _) = program.emits().unzip();
    let (mut stops, mut live) = (BTreeMap::from([(program.steps.len(), values)]), BTreeSet::new());
    for (at, step) in program.steps.iter().enumerate().skip(1).rev() {
        step.op.writes().iter().for_each(|value| _ = live.remove(value));
        live.extend(step.op.reads());
        let before = program.steps[at - 1].layer;
        if before.is_some() && before != step.layer && emits.first().is_some_and(|&first| at <= first) {
            stops.insert(at, live.iter().copied().collect());
        }
    }
    stops
}

impl<'a> Shelf<'a> {
    /// Removes the drafts that this rank left when it was killed.
    pub fn open(work: &Path, key: &str, plan: &'a Plan, rank: usize) -> Result<Self> {
        let stock = Stock { reached: vec![0; plan.samples.len()], states: BTreeMap::new(), peaks: BTreeMap::new() };
        let (folder, draft_prefix, stops) = (work.join(key), format!("draft-{rank}-"), stops(&plan.program));
        let shelf = Self { plan, folder, key: key.to_owned(), draft_prefix, stops, stock: Mutex::new(stock) };
        shelf.writing(|| Ok(std::fs::create_dir_all(&shelf.folder)?))?;
        shelf.list(|name| name.starts_with(&shelf.draft_prefix))?.iter().for_each(|path| remove(path));
        Ok(shelf)
    }

    pub fn writing<T>(&self, write: impl FnOnce() -> Result<T>) -> Result<T> {
        write().with_context(|| format!("cannot keep work in {}", self.folder.display()))
    }

    fn list(&self, wanted: impl Fn(&str) -> bool) -> Result<BTreeSet<PathBuf>> {
        let names = std::fs::read_dir(&self.folder).and_then(|entries| entries.collect::<Result<Vec<_>, _>>());
        let names = names.with_context(|| format!("cannot read {}", self.folder.display()))?;
        Ok(names.iter().filter(|entry| wanted(&entry.file_name().to_string_lossy())).map(|own| own.path()).collect())
    }

    /// The step that finished samples have reached.
    pub fn end(&self) -> usize {
        self.plan.program.steps.len()
    }

    fn offsets(&self, step: usize, samples: &[usize]) -> Offsets {
        let values = &self.stops[&step];
        let lengths = samples.iter().flat_map(|&sample| values.iter().map(move |&own| self.plan.length(own, sample)));
        Offsets::new(values.len(), lengths)
    }

    fn judge(&self, Label { key, step, samples, peaks }: &Label) -> Result<Offsets> {
        let (all, places) = (&self.plan.samples, Place::count(&self.plan.program));
        let is_known = |&(place, _, sample, row): &(u32, f32, usize, usize)| {
            (place as usize) < places && all.get(sample).is_some_and(|sample| row < sample.tokens.len())
        };
        let fits = samples.is_sorted_by(|a, b| a < b) && samples.last().is_some_and(|&last| last < all.len());
        let belongs = *key == self.key && self.stops.contains_key(step) && fits && peaks.iter().all(is_known);
        ensure!(belongs, "it belongs to another run");
        Ok(self.offsets(*step, samples))
    }

    /// The files that are there now, by their first samples. Each is opened when its turn comes.
    pub fn pieces(&self) -> Result<impl Iterator<Item = Piece>> {
        let open = |path: PathBuf| {
            let piece = passing_over(&path, Piece::open(&path, |label| self.judge(label)))?;
            self.note_state(path, &piece.label);
            Some(piece)
        };
        Ok(self.list(|name| name.ends_with(EXTENSION))?.into_iter().filter_map(open))
    }

    /// Whether a file is sound. If so, its peaks count as the run's.
    pub fn accept(&self, piece: &Piece) -> bool {
        let Label { peaks, .. } = &piece.label;
        let peak = |&(place, magnitude, sample, row): &_| Peak { place: Place(place), magnitude, sample, row };
        let is_sound = passing_over(&piece.path, piece.verify()).is_some();
        if is_sound {
            self.add_peaks(peaks.iter().map(peak));
            self.advance(&piece.label);
        }
        is_sound
    }

    pub fn draft(&self, step: usize, samples: &[usize]) -> Result<Draft> {
        self.writing(|| Draft::new(&self.folder, &self.draft_prefix, self.offsets(step, samples)))
    }

    /// The samples' peaks must have been added.
    pub fn keep(&self, draft: Draft, step: usize, samples: &[usize]) -> Result<()> {
        check_unchanged(self.plan.program.tensors())?;
        let peaks = self.peaks().iter().map(|peak| (peak.place.0, peak.magnitude, peak.sample, peak.row)).collect();
        let label = Label { key: self.key.clone(), step, samples: samples.to_vec(), peaks };
        self.note_state(self.writing(|| draft.finish(&label))?, &label);
        self.advance(&label);
        Ok(())
    }

    fn note_state(&self, path: PathBuf, label: &Label) {
        if label.step < self.end() {
            lock(&self.stock).states.insert(path, (label.step, label.samples.clone()));
        }
    }

    fn advance(&self, label: &Label) {
        let reached = &mut lock(&self.stock).reached;
        label.samples.iter().for_each(|&sample| reached[sample] = label.step.max(reached[sample]));
    }

    /// Removes the states that all their samples have left behind.
    pub fn tidy(&self) {
        let Stock { reached, states, .. } = &mut *lock(&self.stock);
        let outdated = states.extract_if(.., |_, (step, samples)| samples.iter().all(|&at| reached[at] > *step));
        outdated.for_each(|(path, _)| remove(&path));
    }

    /// The earlier row wins a tie, as it does on a device.
    pub fn add_peaks(&self, peaks: impl IntoIterator<Item = Peak>) {
        let rank = |peak: &Peak| (peak.magnitude.to_bits(), std::cmp::Reverse((peak.sample, peak.row)));
        let all = &mut lock(&self.stock).peaks;
        for peak in peaks {
            all.entry(peak.place).and_modify(|known| *known = std::cmp::max_by_key(*known, peak, rank)).or_insert(peak);
        }
    }

    pub fn peaks(&self) -> Vec<Peak> {
        lock(&self.stock).peaks.values().copied().collect()
    }
}

/// A file that stays only takes room, and another rank may have removed it already.
fn remove(path: &Path) {
    _ = std::fs::remove_file(path);
}

/// A file that cannot be used costs time and nothing else. A state may also have been outdated since it was listed.
fn passing_over<T>(path: &Path, result: Result<T>) -> Option<T> {
    let warn = |error: &anyhow::Error| {
        if path.exists() {
            tracing::warn!("{} is not used, and its work is done again: {error:#}", path.display());
        }
    };
    result.inspect_err(warn).ok()
}
