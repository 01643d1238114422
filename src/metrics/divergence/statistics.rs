//! llama-perplexity's statistics of a comparison, and our intervals beside them.
//!
//! An `error` is its standard error, which takes the tokens as independent. An `interval` is paired and over chunks.

use serde::Serialize;

use super::{Divergence, Pair};
use crate::metrics::interval::Interval;
use crate::metrics::perplexity::Estimate;

/// Running sums over pairs.
#[derive(Clone, Copy, Debug, Default)]
pub struct Running {
    pub tested: Estimate,
    pub base: Estimate,
    /// The tested model's loss less the base's.
    pub log_ratio: Estimate,
    pub kld: Estimate,
    pub delta_p: Estimate,
    pub same_top: Estimate,
    squared_delta_p: Estimate,
}

impl Running {
    pub(super) fn add(&mut self, pair: &Pair) {
        self.tested.add(&[pair.tested.loss]);
        self.base.add(&[pair.base.loss]);
        self.log_ratio.add(&[pair.log_ratio()]);
        self.kld.add(&[pair.kld]);
        self.delta_p.add(&[pair.delta_p()]);
        self.squared_delta_p.add(&[pair.delta_p().powi(2)]);
        self.same_top.add(&[f64::from(pair.base.top == pair.tested.top)]);
    }

    /// The root of the mean square of Δp, and its error.
    pub fn rms_delta_p(&self) -> (f64, f64) {
        let root = self.squared_delta_p.mean().sqrt();
        (root, if root == 0.0 { 0.0 } else { self.squared_delta_p.mean_error() / (2.0 * root) })
    }
}

/// Of one number a token. Percentiles interpolate linearly.
#[derive(Clone, Copy, Debug, Serialize)]
pub struct Distribution {
    pub mean: f64,
    pub error: f64,
    pub interval: Option<Interval>,
    pub median: f64,
    pub max: f64,
    pub p99_9: f64,
    pub p99: f64,
    pub p95: f64,
    pub p90: f64,
    pub p75: f64,
    pub p25: f64,
    pub p10: f64,
    pub p5: f64,
    pub p1: f64,
    pub p0_1: f64,
    pub min: f64,
}

/// Probabilities and shares are fractions of 1.
#[derive(Clone, Copy, Debug, Serialize)]
pub struct Statistics {
    pub scored_tokens: usize,
    pub ppl: f64,
    pub error: f64,
    pub base_ppl: f64,
    pub base_error: f64,
    /// Of the two models' losses.
    pub correlation: f64,
    pub log_ppl_ratio: f64,
    pub log_ppl_ratio_error: f64,
    pub ppl_ratio: f64,
    pub ppl_ratio_error: f64,
    pub ppl_ratio_interval: Option<Interval>,
    pub ppl_difference: f64,
    pub ppl_difference_error: f64,
    pub kld: Distribution,
    pub delta_p: Distribution,
    pub rms_delta_p: f64,
    pub rms_delta_p_error: f64,
    pub same_top: f64,
    pub same_top_error: f64,
    pub same_top_interval: Option<Interval>,
}

impl Divergence {
    pub fn statistics(&self) -> Statistics {
        let total @ Running { tested, base, log_ratio, kld, delta_p, same_top, .. } = self.total();
        let errors = [tested, base, log_ratio].map(Estimate::mean_error);
        let covariance = (errors[0].powi(2) + errors[1].powi(2) - errors[2].powi(2)) / 2.0;
        let together = 2.0 * tested.perplexity() * base.perplexity() * covariance;
        let (rms_delta_p, rms_delta_p_error) = total.rms_delta_p();
        let same = self.interval(|pair| f64::from(pair.base.top == pair.tested.top));
        Statistics {
            scored_tokens: tested.tokens,
            ppl: tested.perplexity(),
            error: tested.error(),
            base_ppl: base.perplexity(),
            base_error: base.error(),
            correlation: if errors[2] == 0.0 { 1.0 } else { covariance / (errors[0] * errors[1]) },
            log_ppl_ratio: log_ratio.mean(),
            log_ppl_ratio_error: log_ratio.mean_error(),
            ppl_ratio: log_ratio.perplexity(),
            ppl_ratio_error: log_ratio.error(),
            ppl_ratio_interval: self.interval(Pair::log_ratio).map(|interval| interval.map(f64::exp)),
            ppl_difference: tested.perplexity() - base.perplexity(),
            ppl_difference_error: (tested.error().powi(2) + base.error().powi(2) - together).max(0.0).sqrt(),
            kld: self.distribution(kld, |pair| pair.kld),
            delta_p: self.distribution(delta_p, Pair::delta_p),
            rms_delta_p,
            rms_delta_p_error,
            same_top: same_top.mean(),
            same_top_error: same_top.mean_error(),
            same_top_interval: same.map(|interval| interval.map(|share| share.clamp(0.0, 1.0))),
        }
    }

    fn distribution(&self, estimate: &Estimate, of: fn(&Pair) -> f64) -> Distribution {
        let mut sorted: Vec<f64> = self.pairs().map(of).collect();
        sorted.sort_unstable_by(f64::total_cmp);
        let at = |percent: f64| {
            let place = percent / 100.0 * (sorted.len() - 1) as f64;
            let (below, above) = (sorted[place as usize], sorted[place.ceil() as usize]);
            below + place.fract() * (above - below)
        };
        Distribution {
            mean: estimate.mean(),
            error: estimate.mean_error(),
            interval: self.interval(of),
            median: at(50.0),
            max: at(100.0),
            p99_9: at(99.9),
            p99: at(99.0),
            p95: at(95.0),
            p90: at(90.0),
            p75: at(75.0),
            p25: at(25.0),
            p10: at(10.0),
            p5: at(5.0),
            p1: at(1.0),
            p0_1: at(0.1),
            min: at(0.0),
        }
    }
}
