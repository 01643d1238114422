//! Collects what a program's head emits, and hands it on in the order of the samples, however the waves finish.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Mutex;

use anyhow::{Result, ensure};

use super::{Model, Runner};
use crate::engine::{Exchange, NonFinite, Observer};
use crate::placement::Plan;
use crate::program::Tally;

impl Runner<'_> {
    /// Runs a plan of the model's own program, and calls `each` with every sample's index and the tallies of its scored
    /// rows, in order, as soon as they can be trusted. A run that keeps going leaves out the samples that went bad.
    pub fn tallies(
        &self,
        model: &Model,
        plan: &Plan,
        each: impl FnMut(usize, &[Tally]) -> Result<()> + Send,
    ) -> Result<()> {
        let queue = Queue { emitted: BTreeMap::new(), finished: BTreeMap::new(), next: 0, each };
        self.run(model, plan, &InOrder { plan, queue: Mutex::new(queue) })
    }
}

struct InOrder<'a, F> {
    plan: &'a Plan,
    queue: Mutex<Queue<F>>,
}

struct Queue<F> {
    emitted: BTreeMap<usize, Vec<Tally>>,
    /// Samples that wait for earlier ones; none for a bad one.
    finished: BTreeMap<usize, Option<Vec<Tally>>>,
    next: usize,
    each: F,
}

impl<F: FnMut(usize, &[Tally]) -> Result<()> + Send> Observer for InOrder<'_, F> {
    fn emit(&self, from: &Exchange, values: &[f32]) -> Result<()> {
        let mut queue = self.queue.lock().expect("a panic ends the run");
        let mut tallies = bytemuck::cast_slice::<_, Tally>(values).iter().copied();
        for sample in from.samples.clone() {
            queue.emitted.insert(sample, tallies.by_ref().take(self.plan.samples[sample].scored.len()).collect());
        }
        Ok(())
    }

    fn finished(&self, samples: Range<usize>, bad: &[NonFinite]) -> Result<()> {
        let queue = &mut *self.queue.lock().expect("a panic ends the run");
        queue.finished.extend(samples.map(|sample| (sample, Some(queue.emitted.remove(&sample).unwrap_or_default()))));
        queue.finished.extend(bad.iter().map(|bad| (bad.sample, None)));
        while let Some(tallies) = queue.finished.remove(&queue.next) {
            if let Some(tallies) = tallies {
                let is_finite = tallies.iter().all(|tally| tally.loss().is_finite());
                ensure!(is_finite, "a device gave a loss that is not finite from logits that were");
                (queue.each)(queue.next, &tallies)?;
            }
            queue.next += 1;
        }
        Ok(())
    }
}
