//! Confidence intervals over chunks.
//!
//! The tokens of a chunk share a subject and are not independent, so an interval over tokens is too narrow. Chunks
//! nearly are.

use serde::Serialize;

use super::perplexity::Estimate;

/// A 95% interval, by Student's t.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub struct Interval {
    pub low: f64,
    pub high: f64,
}

impl Interval {
    /// For the mean of one value a chunk. One chunk gives none.
    pub fn of(values: impl Iterator<Item = f64>) -> Option<Self> {
        let estimate = Estimate::of(&Vec::from_iter(values));
        let half = student(estimate.tokens.checked_sub(1).filter(|&freedom| freedom > 0)?) * estimate.mean_error();
        Some(Self { low: estimate.mean() - half, high: estimate.mean() + half })
    }

    pub fn map(self, rising: impl Fn(f64) -> f64) -> Self {
        Self { low: rising(self.low), high: rising(self.high) }
    }
}

/// The 97.5% point of Student's t, within 0.001: Fisher's series, where that is good enough.
fn student(freedom: usize) -> f64 {
    const FEW: [f64; 4] = [12.7062, 4.3027, 3.1824, 2.7764];
    const SERIES: [f64; 5] = [1.959_964, 2.372_271, 2.822_499, 2.555_850, 1.589_534];
    FEW.get(freedom - 1).copied().unwrap_or_else(|| SERIES.iter().rfold(0.0, |sum, term| sum / freedom as f64 + term))
}

#[cfg(test)]
mod tests {
    use approx::assert_abs_diff_eq;

    use super::*;

    #[test]
    fn the_points_are_those_of_the_tables() {
        for (freedom, point) in [(1, 12.706), (4, 2.776), (5, 2.571), (9, 2.262), (30, 2.042), (500, 1.965)] {
            assert_abs_diff_eq!(student(freedom), point, epsilon = 1e-3);
        }
    }

    /// The differences in Student's own data on two sleeping drugs.
    #[test]
    fn the_interval_is_the_textbook_one() {
        let interval = Interval::of([1.2, 2.4, 1.3, 1.3, 0.0, 1.0, 1.8, 0.8, 4.6, 1.4].into_iter()).unwrap();
        assert_abs_diff_eq!(interval.low, 0.7001, epsilon = 1e-4);
        assert_abs_diff_eq!(interval.high, 2.4599, epsilon = 1e-4);
        assert_eq!(Interval::of([1.0].into_iter()), None);
    }
}
