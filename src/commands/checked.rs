//! Stands between the engine and a command's observer: scans the weights that stream by, and lets no result through
//! before they have all been found sound.
//!
//! A damaged tensor does not stop the run at once. The first wave may still pass its layer, so that the verdict can
//! also say which token met it.

use std::ops::Range;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex, RwLock};

use anyhow::{Result, ensure};

use super::{Model, Monitor};
use crate::backend::{Place, Site};
use crate::diagnose::scan::{Finding, Scanner};
use crate::diagnose::{Scene, first_step_with};
use crate::engine::{Exchange, NonFinite, Observer, Progress, Stop};
use crate::gguf::Tensor;
use crate::placement::Plan;
use crate::program::{Op, Tally};

const POISONED: &str = "a panic ends the run";

pub(super) struct Checked<'a> {
    observer: &'a dyn Observer,
    monitor: &'a dyn Monitor,
    model: &'a Model,
    plan: &'a Plan,
    keep_going: bool,
    /// None once the model has its findings.
    scanner: RwLock<Option<Scanner>>,
    /// The number of layers that a wave has left.
    layers_passed: AtomicUsize,
    /// The run stops when that number reaches this one.
    stop_after: AtomicUsize,
    /// Tallies that are not finite, which a sound device would have reported itself.
    bad_tallies: Mutex<Vec<NonFinite>>,
}

impl<'a> Checked<'a> {
    pub fn new(
        observer: &'a dyn Observer,
        monitor: &'a dyn Monitor,
        model: &'a Model,
        plan: &'a Plan,
        keep_going: bool,
    ) -> Self {
        let scanner = RwLock::new(model.findings.get().is_none().then(|| Scanner::new(&model.file)));
        let (layers_passed, stop_after, bad_tallies) = (0.into(), usize::MAX.into(), Mutex::default());
        Self { observer, monitor, model, plan, keep_going, scanner, layers_passed, stop_after, bad_tallies }
    }

    /// Scans what the engine has not shown, which after a wave is little.
    fn whole_scan(&self) -> Result<&'a [Finding]> {
        if self.model.findings.get().is_none() {
            let mut scanner = self.scanner.write().expect(POISONED);
            if let Some(scanner) = scanner.take() {
                let findings = scanner.finish_some(|_| true, |_| self.monitor.goes_on())?;
                Finding::warning(&findings).inspect(|warning| tracing::warn!("{warning}"));
                self.model.findings.get_or_init(|| findings);
            }
        }
        // If another thread's scan has failed, that thread's error should be the one to end the run.
        self.model.findings.get().map(Vec::as_slice).ok_or_else(|| self.monitor.goes_on().err().unwrap_or(Stop.into()))
    }

    /// Adds the samples that only this observer saw to be bad.
    pub fn with_unreported(&self, samples: Range<usize>, reported: &[NonFinite]) -> Vec<NonFinite> {
        let tallies = self.bad_tallies.lock().expect(POISONED);
        let mut all: Vec<_> =
            reported.iter().chain(tallies.iter().filter(|bad| samples.contains(&bad.sample))).collect();
        all.sort_by_key(|bad| bad.sample);
        all.dedup_by_key(|bad| bad.sample);
        all.into_iter().copied().collect()
    }

    /// After a run that ended early, only the tensors that can explain it are read to their ends.
    pub fn findings(self, scene: &Scene, bad: Option<&NonFinite>) -> Result<Vec<Finding>> {
        let scanner = self.scanner.write().expect(POISONED).take();
        let Some(scanner) = scanner else { return Ok(self.model.findings.get().cloned().unwrap_or_default()) };
        let suspects = bad.map(|bad| scene.tensors_up_to(bad.place.step())).unwrap_or_default();
        scanner.finish_some(|tensor| suspects.contains(&*tensor.name), |_| self.monitor.goes_on())
    }
}

impl Observer for Checked<'_> {
    fn emit(&self, from: &Exchange, values: &[f32]) -> Result<()> {
        let steps = &self.plan.program.steps[..from.step];
        let head = steps.iter().rposition(|step| !matches!(step.op, Op::Emit(_)));
        if let Some(step) = head.filter(|&at| steps[at].op.is_head() && steps[at].op.writes()[0] == from.value) {
            let rows =
                from.samples.clone().flat_map(|at| self.plan.samples[at].scored.iter().map(move |s| (at, s.row)));
            let tallies = rows.zip(bytemuck::cast_slice::<_, Tally>(values));
            let bad = tallies.filter(|(_, tally)| !tally.loss().is_finite()).map(|((sample, row), _)| {
                let (place, device) = (Place::new(step, Site::Output), self.plan.device_of(sample, step));
                NonFinite { sample, place, row, device }
            });
            let mut bad: Vec<_> = bad.collect();
            bad.dedup_by_key(|bad| bad.sample);
            self.bad_tallies.lock().expect(POISONED).extend(bad);
        }
        self.observer.emit(from, values)
    }

    fn feed(&self, to: &Exchange, values: &mut [f32]) -> Result<()> {
        self.observer.feed(to, values)
    }

    fn finished(&self, samples: Range<usize>, bad: &[NonFinite]) -> Result<()> {
        let (bad, findings) = (self.with_unreported(samples.clone(), bad), self.whole_scan()?);
        ensure!(self.keep_going || bad.is_empty() && !findings.iter().any(|finding| finding.fault), Stop);
        self.observer.finished(samples, &bad)
    }

    fn progress(&self, progress: Progress) {
        let layers = self.plan.program.layers;
        self.layers_passed.fetch_max(progress.layer.map_or(0, |layer| layer + 1), Relaxed);
        let activity = progress.layer.map_or("scoring".into(), |layer| format!("layer {}/{layers}", layer + 1));
        self.monitor.progress(progress.fraction, &activity);
        self.observer.progress(progress);
    }

    fn wants_weights(&self) -> bool {
        self.model.findings.get().is_none()
    }

    fn weights(&self, tensor: &Arc<Tensor>, offset: usize, bytes: &[u8]) -> Result<()> {
        let is_damaged =
            self.scanner.read().expect(POISONED).as_ref().is_some_and(|own| own.feed(tensor, offset, bytes));
        if is_damaged && !self.keep_going {
            let (program, step) = (&self.plan.program, first_step_with(&self.plan.program, tensor));
            let layers = step.map_or(0, |step| match &program.steps[step] {
                step if matches!(step.op, Op::Embed(_)) => 1,
                step => step.layer.map_or(usize::MAX, |layer| layer + 1),
            });
            self.stop_after.fetch_min(layers, Relaxed);
        }
        ensure!(self.layers_passed.load(Relaxed) < self.stop_after.load(Relaxed), Stop);
        Ok(())
    }
}
