//! Stands between the engine and a command's observer, and does what every run needs.

use std::ops::Range;

use anyhow::Result;

use super::Monitor;
use crate::engine::{Exchange, NonFinite, Observer, Progress};

pub(super) struct Checked<'a> {
    pub observer: &'a dyn Observer,
    pub monitor: &'a dyn Monitor,
    pub layers: usize,
}

impl Observer for Checked<'_> {
    fn emit(&self, from: &Exchange, values: &[f32]) -> Result<()> {
        self.observer.emit(from, values)
    }

    fn feed(&self, to: &Exchange, values: &mut [f32]) -> Result<()> {
        self.observer.feed(to, values)
    }

    fn finished(&self, samples: Range<usize>, bad: &[NonFinite]) -> Result<()> {
        self.observer.finished(samples, bad)
    }

    fn progress(&self, progress: Progress) {
        let activity = progress.layer.map_or("scoring".into(), |layer| format!("layer {}/{}", layer + 1, self.layers));
        self.monitor.progress(progress.fraction, &activity);
        self.observer.progress(progress);
    }
}
