//! How far a model's predictions lie from a base's, token by token, and where.
//!
//! Sums are F64 and run in the order of the text, so the result does not depend on how the work was divided.

mod statistics;

use serde::Serialize;

pub use statistics::{Distribution, Running, Statistics};

use super::interval::Interval;
use super::perplexity::Estimate;
use crate::program::Tally;

/// What one model makes of one position.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Prediction {
    /// `-ln p` of the token that follows.
    pub loss: f64,
    /// The likeliest token, the lowest winning a tie.
    pub top: u32,
    pub top_probability: f32,
}

impl From<&Tally> for Prediction {
    fn from(tally: &Tally) -> Self {
        Self { loss: tally.loss(), top: tally.top as u32, top_probability: tally.sum.recip() }
    }
}

/// Both models at one scored position.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Pair {
    pub base: Prediction,
    pub tested: Prediction,
    /// KL(base ‖ tested), in nats.
    pub kld: f64,
}

impl Pair {
    /// How much likelier the tested model finds the token that follows.
    pub fn delta_p(&self) -> f64 {
        (-self.tested.loss).exp() - (-self.base.loss).exp()
    }

    fn log_ratio(&self) -> f64 {
        self.tested.loss - self.base.loss
    }
}

/// A chunk that both models have scored.
#[derive(Clone, Debug)]
pub struct Compared {
    /// Its place in the text, from 0.
    pub index: usize,
    /// One for each scored position; all chunks have equally many.
    pub pairs: Vec<Pair>,
    /// Over the chunks up to and including this one.
    pub running: Running,
}

impl Compared {
    pub fn mean(&self, of: impl Fn(&Pair) -> f64) -> f64 {
        self.pairs.iter().map(of).sum::<f64>() / self.pairs.len() as f64
    }
}

/// The chunks compared so far, in the order of the text. All methods but [`Self::push`] need at least one.
#[derive(Clone, Debug, Default)]
pub struct Divergence {
    pub chunks: Vec<Compared>,
}

/// The mean KLD at some positions of all chunks.
#[derive(Clone, Copy, Debug, Serialize)]
pub struct Band {
    /// The positions of the predicted tokens, counted from 0.
    pub first: usize,
    pub last: usize,
    pub kld: f64,
}

/// The tokens whose KLD is at least `from`, and below the next bin's.
#[derive(Clone, Copy, Debug, Serialize)]
pub struct Bin {
    pub from: f64,
    pub tokens: usize,
}

/// A model's place among others.
#[derive(Clone, Copy, Debug, Serialize)]
pub struct Rank {
    /// Its index among those that were ranked.
    pub model: usize,
    /// How much more mean KLD the next has, paired by chunk.
    pub gap_to_next: Option<Interval>,
    /// Whether that interval lies above 0; none for the last.
    pub distinct_from_next: Option<bool>,
}

impl Divergence {
    pub fn push(&mut self, index: usize, pairs: Vec<Pair>) -> &Compared {
        let mut running = self.chunks.last().map(|chunk| chunk.running).unwrap_or_default();
        pairs.iter().for_each(|pair| running.add(pair));
        self.chunks.push(Compared { index, pairs, running });
        &self.chunks[self.chunks.len() - 1]
    }

    pub fn total(&self) -> &Running {
        &self.chunks[self.chunks.len() - 1].running
    }

    fn pairs(&self) -> impl Iterator<Item = &Pair> {
        self.chunks.iter().flat_map(|chunk| &chunk.pairs)
    }

    fn interval(&self, of: fn(&Pair) -> f64) -> Option<Interval> {
        Interval::of(self.chunks.iter().map(|chunk| chunk.mean(of)))
    }

    /// Up to `count` even bands. A chunk's first pair predicts the token at position `first`.
    pub fn by_position(&self, first: usize, count: usize) -> Vec<Band> {
        let scored = self.chunks[0].pairs.len();
        let count = count.min(scored);
        let band = |at: usize| {
            let (own, mut estimate) = (at * scored / count..(at + 1) * scored / count, Estimate::default());
            self.chunks.iter().flat_map(|chunk| &chunk.pairs[own.clone()]).for_each(|pair| estimate.add(&[pair.kld]));
            Band { first: first + own.start, last: first + own.end - 1, kld: estimate.mean() }
        };
        (0..count).map(band).collect()
    }

    /// Four bins a decade from 1e-7 to 100. The first and the last also hold what lies beyond them.
    pub fn histogram(&self) -> Vec<Bin> {
        let mut bins = Vec::from_iter((-28..8).map(|at| Bin { from: 10f64.powf(f64::from(at) / 4.0), tokens: 0 }));
        for pair in self.pairs() {
            let at = bins.partition_point(|bin| bin.from <= pair.kld).saturating_sub(1);
            bins[at].tokens += 1;
        }
        bins
    }

    /// The `count` pairs of largest KLD, the worst first, each with its chunk's index and its own in that chunk.
    pub fn worst(&self, count: usize) -> Vec<(usize, usize, &Pair)> {
        let mut worst = Vec::<(_, _, &Pair)>::new();
        for chunk in &self.chunks {
            for (at, pair) in chunk.pairs.iter().enumerate() {
                worst.insert(worst.partition_point(|other| other.2.kld >= pair.kld), (chunk.index, at, pair));
                worst.truncate(count);
            }
        }
        worst
    }
}

/// Orders comparisons with one base on one text by their mean KLD, the least first. Those that are none are left out.
pub fn rank(results: &[Option<Divergence>]) -> Vec<Rank> {
    let mut order: Vec<_> = results.iter().enumerate().filter_map(|(at, own)| Some((at, own.as_ref()?))).collect();
    order.sort_by(|a, b| a.1.total().kld.mean().total_cmp(&b.1.total().kld.mean()));
    let rank = |(place, &(model, own)): (usize, &(usize, &Divergence))| {
        let gap = order.get(place + 1).map(|(_, next)| {
            let chunks = own.chunks.iter().zip(&next.chunks);
            Interval::of(chunks.map(|(own, next)| next.mean(|pair| pair.kld) - own.mean(|pair| pair.kld)))
        });
        let distinct_from_next = gap.map(|gap| gap.is_some_and(|gap| gap.low > 0.0));
        Rank { model, gap_to_next: gap.flatten(), distinct_from_next }
    };
    order.iter().enumerate().map(rank).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn with(chunks: &[&[f64]]) -> Divergence {
        let prediction = Prediction { loss: 1.0, top: 0, top_probability: 1.0 };
        let mut divergence = Divergence::default();
        for (index, values) in chunks.iter().enumerate() {
            divergence
                .push(index, values.iter().map(|&kld| Pair { base: prediction, tested: prediction, kld }).collect());
        }
        divergence
    }

    #[test]
    fn pairing_tells_apart_what_the_spread_of_the_text_would_hide() {
        let best = with(&[&[1.0], &[5.0], &[9.0]]);
        let always_worse = with(&[&[1.1], &[5.11], &[9.1]]);
        let worse_by_chance = with(&[&[0.5], &[7.0], &[9.0]]);
        let ranks = rank(&[Some(worse_by_chance), None, Some(best), Some(always_worse)]);
        let found: Vec<_> = ranks.iter().map(|rank| (rank.model, rank.distinct_from_next)).collect();
        assert_eq!(found, [(2, Some(true)), (3, Some(false)), (0, None)]);
    }

    #[test]
    fn bands_bins_and_worst_tokens_find_their_places() {
        let divergence = with(&[&[0.0, 2.0, 3.0], &[0.02, 500.0, 3.0]]);
        let bands: Vec<_> = divergence.by_position(5, 2).iter().map(|band| (band.first, band.last, band.kld)).collect();
        assert_eq!(bands, [(5, 5, 0.01), (6, 7, 127.0)]);
        let worst: Vec<_> = divergence.worst(3).iter().map(|&(chunk, at, _)| (chunk, at)).collect();
        assert_eq!(worst, [(1, 1), (0, 2), (1, 2)]);
        let bins = divergence.histogram().into_iter().enumerate().filter(|(_, bin)| bin.tokens > 0);
        assert_eq!(Vec::from_iter(bins.map(|(at, bin)| (at, bin.tokens))), [(0, 1), (21, 1), (29, 3), (35, 1)]);
    }
}
