//! Collects what a program emits, and hands it on in the order of the samples, however the waves finish.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Mutex;

use anyhow::{Context, Result, ensure};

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
        mut each: impl FnMut(usize, &[Tally]) -> Result<()> + Send,
    ) -> Result<()> {
        self.emitted(model, plan, &[], |sample, emitted| {
            each(sample, emitted.first().map_or(Ok(&[][..]), |own| tallies(own))?)
        })
    }

    /// The same for any program: `each` gets the sample's rows of every `Emit` step, in the order of the steps. `fed`
    /// has each sample's rows for a `Feed` step.
    pub fn emitted(
        &self,
        model: &Model,
        plan: &Plan,
        fed: &[&[f32]],
        each: impl FnMut(usize, Vec<Vec<f32>>) -> Result<()> + Send,
    ) -> Result<()> {
        let queue = Queue { emitted: BTreeMap::new(), finished: BTreeMap::new(), next: 0, each };
        self.run(model, plan, &InOrder { plan, fed, queue: Mutex::new(queue) })
    }
}

/// The output of a score.
pub(super) fn tallies(values: &[f32]) -> Result<&[Tally]> {
    let tallies = bytemuck::cast_slice::<_, Tally>(values);
    let is_finite = tallies.iter().all(|tally| tally.loss().is_finite());
    ensure!(is_finite, "a device gave a loss that is not finite from logits that were");
    Ok(tallies)
}

struct InOrder<'a, F> {
    plan: &'a Plan,
    fed: &'a [&'a [f32]],
    queue: Mutex<Queue<F>>,
}

struct Queue<F> {
    emitted: BTreeMap<usize, Vec<Vec<f32>>>,
    /// Samples that wait for earlier ones; none for a bad one.
    finished: BTreeMap<usize, Option<Vec<Vec<f32>>>>,
    next: usize,
    each: F,
}

impl<F: FnMut(usize, Vec<Vec<f32>>) -> Result<()> + Send> Observer for InOrder<'_, F> {
    fn emit(&self, from: &Exchange, mut values: &[f32]) -> Result<()> {
        let mut queue = self.queue.lock().expect("a panic ends the run");
        for sample in from.samples.clone() {
            let own = values.split_off(..self.plan.length(from.value, sample)).expect("each sample has its rows");
            queue.emitted.entry(sample).or_default().push(own.to_vec());
        }
        Ok(())
    }

    fn feed(&self, to: &Exchange, mut values: &mut [f32]) -> Result<()> {
        for sample in to.samples.clone() {
            let own = values.split_off_mut(..self.plan.length(to.value, sample)).expect("each sample has its rows");
            own.copy_from_slice(self.fed.get(sample).context("the program takes values that nothing supplies")?);
        }
        Ok(())
    }

    fn finished(&self, samples: Range<usize>, bad: &[NonFinite]) -> Result<()> {
        let queue = &mut *self.queue.lock().expect("a panic ends the run");
        queue.finished.extend(samples.map(|sample| (sample, Some(queue.emitted.remove(&sample).unwrap_or_default()))));
        queue.finished.extend(bad.iter().map(|bad| (bad.sample, None)));
        while let Some(emitted) = queue.finished.remove(&queue.next) {
            if let Some(emitted) = emitted {
                (queue.each)(queue.next, emitted)?;
            }
            queue.next += 1;
        }
        Ok(())
    }
}
