//! The types that have an encoder, and how widely each searches.
//!
//! The numbers were tuned on Gaussian data and on a real model with its imatrix, up to where twice the time would gain
//! about 0.02 dB.

pub(super) struct Effort {
    pub name: &'static str,
    /// Where a group's extremes are aimed, as shares of the outermost levels: from, to, and at how many places. Above 1
    /// they are clipped.
    pub reach: (f32, f32, usize),
    /// For types with minimums: how far the middle of a group is moved either way, in steps, and to how many places.
    pub sway: (f32, usize),
    /// For types with integer scales: the reaches at which a block's widest group is given the largest scale. Each is
    /// a search of its own.
    pub tops: &'static [f32],
}

const fn effort(name: &'static str, reach: (f32, f32, usize), tops: &'static [f32]) -> Effort {
    Effort { name, reach, sway: (0.0, 1), tops }
}

impl Effort {
    const fn sway(self, steps: f32, places: usize) -> Self {
        Self { sway: (steps, places), ..self }
    }
}

pub(super) const EFFORTS: [Effort; 17] = [
    effort("Q4_0", (0.85, 1.15, 12), &[]),
    effort("Q4_1", (0.92, 1.1, 6), &[]).sway(0.4, 5),
    effort("Q5_0", (0.85, 1.06, 14), &[]),
    effort("Q5_1", (0.92, 1.04, 6), &[]).sway(0.4, 5),
    effort("Q6_0", (0.86, 1.03, 18), &[]),
    effort("Q8_0", (0.95, 1.0, 8), &[]),
    effort("Q2_K", (0.95, 1.6, 7), &[1.2, 1.35]).sway(0.4, 5),
    effort("Q3_K", (0.8, 1.3, 12), &[1.0]),
    effort("Q4_K", (0.92, 1.1, 7), &[1.0]).sway(0.4, 5),
    effort("Q5_K", (0.92, 1.04, 7), &[1.0]).sway(0.4, 5),
    effort("Q6_K", (0.82, 1.03, 22), &[0.97]),
    effort("IQ4_NL", (0.82, 1.15, 8), &[]),
    effort("IQ4_XS", (0.82, 1.15, 10), &[0.96, 1.04]),
    effort("IQ3_K", (0.8, 1.25, 6), &[1.0]),
    effort("IQ4_K", (0.8, 1.12, 8), &[1.0]),
    effort("IQ5_K", (0.8, 1.06, 8), &[1.0]),
    effort("IQ4_KSS", (0.8, 1.2, 12), &[1.0]),
];

/// `count` evenly spaced values; a single one is in the middle.
pub(super) fn spaced(from: f32, to: f32, count: usize) -> impl Iterator<Item = f32> + Clone {
    (0..count).map(move |at| from + (to - from) * if count == 1 { 0.5 } else { at as f32 / (count - 1) as f32 })
}
