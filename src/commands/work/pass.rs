//! Takes some samples from one step of a program to its end, and keeps what they leave on the way.
//!
//! The engine gets a program of its own: `Feed` steps for the state, then the remaining steps, with `Emit` steps for the
//! state after each layer. So a state suits any placement. The command hears of its own steps and samples only.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use anyhow::Result;

use super::Run;
use super::piece::{Draft, Piece};
use super::shelf::Shelf;
use crate::backend::Place;
use crate::engine::{self, Exchange, NonFinite, Observer, Outcome, Passed, Peak, Progress, lock};
use crate::gguf::Tensor;
use crate::placement::{self, Plan};
use crate::program::{Op, Program, Step};

/// A wave computes at least this many times as long as saving its state last took.
const WORK_PER_SAVING: u32 = 20;

pub(super) struct Start {
    pub sample: usize,
    /// The file that has its state, and its position there.
    pub state: Option<(Arc<Piece>, usize)>,
}

/// What a step of the engine's program is for.
#[derive(Clone, Copy)]
struct Role {
    /// The command's step: this one, or the next.
    step: usize,
    /// The index among the values of a work file, if it reads or writes one.
    value: usize,
    /// It is not the command's, but moves a state.
    is_added: bool,
}

/// What is being saved of a wave.
struct Saving {
    draft: Option<(usize, Arc<Draft>)>,
    /// When the draft was begun; without one, when the last was finished.
    since: Instant,
    pause: Duration,
    is_finite: bool,
}

impl Saving {
    fn draft_for(&self, stop: usize) -> Option<&Arc<Draft>> {
        self.draft.as_ref().filter(|(own, _)| *own == stop).map(|(_, draft)| draft)
    }
}

pub(super) struct Pass<'a> {
    run: Run<'a>,
    shelf: &'a Shelf<'a>,
    plan: Plan,
    roles: Vec<Role>,
    starts: &'a [Start],
    /// The command's index of each of the plan's samples.
    samples: Vec<usize>,
    /// This pass's part of all that is to do.
    progress: Range<f64>,
    save_every: Duration,
    /// By each wave's first sample.
    savings: Mutex<HashMap<usize, Saving>>,
}

fn program_from(whole: &Program, shelf: &Shelf, first: usize) -> (Program, Vec<Role>) {
    let (mut steps, mut roles, mut emitted) = (vec![], vec![], 0);
    for (at, step) in whole.steps.iter().enumerate().skip(first) {
        for (index, &value) in shelf.stops.get(&at).into_iter().flatten().enumerate() {
            let (op, beside) = if at == first { (Op::Feed(value), at) } else { (Op::Emit(value), at - 1) };
            steps.push(Step { name: "state", op, ..whole.steps[beside].clone() });
            roles.push(Role { step: at, value: index, is_added: true });
        }
        steps.push(step.clone());
        roles.push(Role { step: at, value: emitted, is_added: false });
        emitted += usize::from(matches!(step.op, Op::Emit(_)));
    }
    (Program { steps, ..whole.clone() }, roles)
}

impl<'a> Pass<'a> {
    pub fn new(
        run: Run<'a>,
        shelf: &'a Shelf<'a>,
        first: usize,
        starts: &'a [Start],
        progress: Range<f64>,
        save_every: Duration,
    ) -> Result<Self> {
        let (Run { runner, model, .. }, (program, roles)) = (run, program_from(&run.plan.program, shelf, first));
        let samples: Vec<_> = starts.iter().map(|start| start.sample).collect();
        let own = samples.iter().map(|&sample| run.plan.samples[sample].clone()).collect();
        let plan = placement::plan(&runner.settings.placement, runner.machine.capacities(), &model.file, program, own)?;
        // The whole plan has split what this one would.
        assert_eq!(plan.program.steps.len(), roles.len());
        tracing::debug!("{}", plan.summary);
        Ok(Self { run, shelf, plan, roles, starts, samples, progress, save_every, savings: Mutex::default() })
    }

    /// The peaks go to the shelf.
    pub fn run(&self) -> Result<Outcome> {
        let mut outcome = engine::run(&self.run.runner.machine, &self.plan, self, self.run.options)?;
        self.add_peaks(std::mem::take(&mut outcome.peaks));
        Ok(Outcome { bad: outcome.bad.iter().map(|bad| self.bad(bad)).collect(), ..outcome })
    }

    fn place(&self, place: Place) -> Place {
        Place::new(self.roles[place.step()].step, place.site())
    }

    fn bad(&self, bad: &NonFinite) -> NonFinite {
        NonFinite { sample: self.samples[bad.sample], place: self.place(bad.place), ..*bad }
    }

    fn add_peaks(&self, peaks: Vec<Peak>) {
        let translate = |peak: Peak| Peak { sample: self.samples[peak.sample], place: self.place(peak.place), ..peak };
        self.shelf.add_peaks(peaks.into_iter().map(translate));
    }

    fn exchange(&self, own: &Exchange, at: usize) -> Exchange {
        Exchange { step: self.roles[own.step].step, value: own.value, samples: self.samples[at]..self.samples[at] + 1 }
    }

    fn saving<T>(&self, wave: &Range<usize>, access: impl FnOnce(&mut Saving) -> T) -> T {
        let new = || Saving { draft: None, since: Instant::now(), pause: self.save_every, is_finite: true };
        access(lock(&self.savings).entry(wave.start).or_insert_with(new))
    }

    /// The wave's draft for the stop at this step, which is begun if need be.
    fn draft(&self, wave: &Range<usize>, stop: usize) -> Result<Arc<Draft>> {
        self.saving(wave, |saving| {
            // A wave that has gone bad never passes a layer, so it leaves its drafts unfinished.
            if let Some(draft) = saving.draft_for(stop) {
                return Ok(draft.clone());
            }
            saving.since = Instant::now();
            let draft = Arc::new(self.shelf.draft(stop, &self.samples[wave.clone()])?);
            Ok(saving.draft.insert((stop, draft)).1.clone())
        })
    }
}

impl Observer for Pass<'_> {
    /// A state is saved whole or not at all, so its first rows decide.
    fn wants(&self, from: &Exchange) -> bool {
        let (role, wave) = (self.roles[from.step], &self.plan.wave_of(from.samples.start).samples);
        let is_first = role.value == 0 && from.samples.start == wave.start;
        !role.is_added
            || self.saving(wave, |saving| {
                saving.draft_for(role.step).is_some() || is_first && saving.since.elapsed() >= saving.pause
            })
    }

    fn emit(&self, from: &Exchange, mut values: &[f32]) -> Result<()> {
        let (role, wave) = (self.roles[from.step], &self.plan.wave_of(from.samples.start).samples);
        let draft = self.draft(wave, if role.is_added { role.step } else { self.shelf.end() })?;
        // Kept, a value that its device did not report would fail every later run too.
        let is_finite = values.iter().fold(true, |all, value| all & value.is_finite());
        self.saving(wave, |saving| saving.is_finite &= is_finite);
        for at in from.samples.clone() {
            let rows = values.split_off(..self.plan.length(from.value, at)).expect("each sample has its rows");
            self.shelf.writing(|| draft.write(at - wave.start, role.value, rows))?;
            if !role.is_added {
                self.run.observer.emit(&self.exchange(from, at), rows)?;
            }
        }
        Ok(())
    }

    fn feed(&self, to: &Exchange, mut values: &mut [f32]) -> Result<()> {
        let role = self.roles[to.step];
        for at in to.samples.clone() {
            let rows = values.split_off_mut(..self.plan.length(to.value, at)).expect("each sample has its rows");
            match self.starts[at].state.as_ref().filter(|_| role.is_added) {
                Some((piece, position)) => piece.read(*position, role.value, rows)?,
                None => self.run.observer.feed(&self.exchange(to, at), rows)?,
            }
        }
        Ok(())
    }

    fn passed(&self, Passed { samples: wave, step, peaks }: &Passed) -> Result<()> {
        let reached = self.roles.get(*step).map_or(self.shelf.end(), |role| role.step);
        let whole =
            |own: &mut Saving| Some((own.draft.take_if(|(stop, _)| own.is_finite && *stop == reached)?.1, own.since));
        let Some((draft, begun)) = self.saving(wave, whole) else { return Ok(()) };
        self.add_peaks(peaks());
        let draft = Arc::into_inner(draft).expect("the wave's thread has written all");
        self.shelf.keep(draft, reached, &self.samples[wave.clone()])?;
        self.shelf.tidy();
        let least = if self.save_every.is_zero() { Duration::ZERO } else { WORK_PER_SAVING * begun.elapsed() };
        self.saving(wave, |saving| (saving.since, saving.pause) = (Instant::now(), self.save_every.max(least)));
        Ok(())
    }

    fn finished(&self, wave: Range<usize>, bad: &[NonFinite]) -> Result<()> {
        lock(&self.savings).remove(&wave.start);
        for run in self.samples[wave].chunk_by(|a, b| a + 1 == *b) {
            let samples = run[0]..run[0] + run.len();
            let bad: Vec<_> = bad.iter().map(|bad| self.bad(bad)).filter(|bad| samples.contains(&bad.sample)).collect();
            self.run.observer.finished(samples, &bad)?;
        }
        Ok(())
    }

    fn progress(&self, progress: Progress) {
        let Range { start, end } = self.progress;
        self.run.observer.progress(Progress { fraction: start + progress.fraction * (end - start), ..progress });
    }

    fn wants_weights(&self) -> bool {
        self.run.observer.wants_weights()
    }

    fn weights(&self, tensor: &Arc<Tensor>, offset: usize, bytes: &[u8]) -> Result<()> {
        self.run.observer.weights(tensor, offset, bytes)
    }
}
