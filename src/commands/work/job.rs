//! One run with a work folder: hands on the samples that are finished, and has the engine do the others.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Result;

use super::pass::{Pass, Start};
use super::piece::Piece;
use super::shelf::Shelf;
use super::{Origins, Run, WorkDir, key};
use crate::engine::{End, Exchange, Outcome, Stop, Usage};

pub(super) struct Job<'a> {
    run: Run<'a>,
    shelf: Shelf<'a>,
    save_every: Duration,
    /// Whether the observer has had each sample.
    done: Vec<bool>,
    started: Instant,
    pub origins: Origins,
    /// So far, and without the peaks, which the shelf has.
    pub outcome: Outcome,
}

impl<'a> Job<'a> {
    pub fn open(run: Run<'a>, work: &WorkDir) -> Result<Self> {
        let (started, key) = (Instant::now(), key::of(&run)?);
        tracing::debug!("hashing the weights took {:.2} s", started.elapsed().as_secs_f64());
        let rank = work.team.as_ref().map_or(0, |team| team.rank().index);
        Ok(Self {
            run,
            shelf: Shelf::open(&work.path, &key, run.plan, rank)?,
            save_every: work.save_every,
            done: vec![false; run.plan.samples.len()],
            started,
            origins: Origins { key, ..Origins::default() },
            outcome: Outcome { end: End::Finished, bad: vec![], peaks: vec![], usage: Usage::default() },
        })
    }

    /// Takes all that is finished, and computes what is missing of `share`.
    pub fn resume(&mut self, share: Range<usize>) -> Result<()> {
        self.origins.kept = self.take_finished()?;
        let Origins { key, kept, .. } = &self.origins;
        tracing::info!("work: {kept} of {} were finished before, under the key {key}", self.done.len());
        self.compute(share)
    }

    /// Takes what has been finished since, and computes all that is still missing.
    pub fn complete(&mut self) -> Result<()> {
        self.origins.received = self.take_finished()?;
        self.compute(0..self.done.len())
    }

    pub fn into_outcome(mut self) -> Outcome {
        let idle = self.started.elapsed().as_secs_f64() - self.outcome.usage.seconds;
        self.outcome.usage.add(&Usage { seconds: idle, ..Usage::default() });
        self.outcome.bad.sort();
        Outcome { peaks: self.shelf.peaks(), ..self.outcome }
    }

    /// Returns how many samples it has handed on.
    fn take_finished(&mut self) -> Result<usize> {
        let (shelf, mut count) = (&self.shelf, 0);
        for piece in shelf.pieces()?.filter(|piece| piece.label.step == shelf.end()) {
            let samples = piece.label.samples.iter().copied().enumerate();
            let missing: Vec<_> = samples.filter(|&(_, sample)| !self.done[sample]).collect();
            if missing.is_empty() || !shelf.accept(&piece) {
                continue;
            }
            for (position, sample) in missing {
                self.outcome.end = replay(&self.run, &piece, position, sample)?;
                if self.outcome.end != End::Finished {
                    return Ok(count);
                }
                self.done[sample] = true;
                count += 1;
            }
        }
        shelf.tidy();
        Ok(count)
    }

    /// The missing samples of `share`, by the step from which they go on.
    fn starts(&self, share: Range<usize>) -> Result<BTreeMap<usize, Vec<Start>>> {
        let mut missing: BTreeMap<_, _> = share.filter(|&at| !self.done[at]).map(|at| (at, None)).collect();
        let mut states: Vec<_> = self.shelf.pieces()?.filter(|piece| piece.label.step < self.shelf.end()).collect();
        states.sort_by_key(|piece| std::cmp::Reverse(piece.label.step));
        for piece in states.into_iter().map(Arc::new) {
            let lacks = |sample: &usize| missing.get(sample).is_some_and(Option::is_none);
            if piece.label.samples.iter().any(lacks) && self.shelf.accept(&piece) {
                for (position, sample) in piece.label.samples.iter().enumerate() {
                    missing.entry(*sample).and_modify(|state| _ = state.get_or_insert((piece.clone(), position)));
                }
            }
        }
        let mut starts = BTreeMap::<_, Vec<_>>::new();
        for (sample, state) in missing {
            let step = state.as_ref().map_or(0, |(piece, _)| piece.label.step);
            starts.entry(step).or_default().push(Start { sample, state });
        }
        Ok(starts)
    }

    fn compute(&mut self, share: Range<usize>) -> Result<()> {
        if self.outcome.end != End::Finished {
            return Ok(());
        }
        let (plan, starts) = (self.run.plan, self.starts(share)?);
        let weight = |step: usize, starts: &[Start]| (starts.len() * (self.shelf.end() - step)) as f64;
        let (total, mut before) = (starts.iter().map(|(&step, own)| weight(step, own)).sum::<f64>(), 0.0);
        for (&step, starts) in starts.iter().rev() {
            if let Some(layer) = step.checked_sub(1).and_then(|last| plan.program.steps[last].layer) {
                tracing::info!("work: {} go on after layer {layer}", starts.len());
            }
            *if step == 0 { &mut self.origins.computed } else { &mut self.origins.continued } += starts.len();
            let progress = before..before + weight(step, starts) / total;
            before = progress.end;
            let outcome = Pass::new(self.run, &self.shelf, step, starts, progress, self.save_every)?.run()?;
            starts.iter().for_each(|start| self.done[start.sample] = true);
            self.outcome.end = outcome.end;
            self.outcome.bad.extend(outcome.bad);
            self.outcome.usage.add(&outcome.usage);
            if outcome.end != End::Finished {
                break;
            }
        }
        Ok(())
    }
}

/// Tells the observer of a finished sample as the engine would.
fn replay(&Run { runner, plan, observer, .. }: &Run, piece: &Piece, position: usize, sample: usize) -> Result<End> {
    if runner.monitor.goes_on().is_err() {
        return Ok(End::Cancelled);
    }
    let tell = || {
        for (index, (step, value)) in plan.program.emits().enumerate() {
            let mut rows = vec![0.0; plan.length(value, sample)];
            piece.read(position, index, &mut rows)?;
            observer.emit(&Exchange { step, value, samples: sample..sample + 1 }, &rows)?;
        }
        observer.finished(sample..sample + 1, &[])
    };
    match tell() {
        Err(error) if error.is::<Stop>() => Ok(End::Stopped),
        result => result.map(|()| End::Finished),
    }
}
