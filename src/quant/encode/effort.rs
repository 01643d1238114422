//! The types that have an encoder, and how widely each searches.
//!
//! The numbers were tuned on Gaussian data, and on heavy-tailed data of uneven importance, up to where twice the time
//! would gain less than 0.1 dB.

use super::codebook::Grid;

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
    /// For trellis types, whose reach is a group's spread as a share of their entries'.
    pub grid: Grid,
}

const fn effort(name: &'static str, reach: (f32, f32, usize), tops: &'static [f32]) -> Effort {
    Effort { name, reach, sway: (0.0, 1), tops, grid: Grid { cuts: 0, listed: 0, bend: 0.0 } }
}

impl Effort {
    const fn sway(self, steps: f32, places: usize) -> Self {
        Self { sway: (steps, places), ..self }
    }

    const fn grid(self, cuts: usize, listed: usize, bend: f32) -> Self {
        Self { grid: Grid { cuts, listed, bend }, ..self }
    }
}

pub(super) const EFFORTS: [Effort; 20] = [
    effort("Q4_0", (0.78, 1.3, 16), &[]),
    effort("Q4_1", (0.9, 1.15, 7), &[]).sway(0.45, 5),
    effort("Q5_0", (0.8, 1.12, 18), &[]),
    effort("Q5_1", (0.89, 1.07, 9), &[]).sway(0.45, 5),
    effort("Q6_0", (0.82, 1.06, 24), &[]),
    effort("Q8_0", (0.92, 1.0, 14), &[]),
    effort("Q2_K", (0.95, 1.8, 7), &[1.15, 1.35]).sway(0.45, 5),
    effort("Q3_K", (0.75, 1.5, 16), &[1.0]),
    effort("Q4_K", (0.89, 1.17, 11), &[0.97]).sway(0.5, 5),
    effort("Q5_K", (0.88, 1.08, 13), &[0.97]).sway(0.7, 5),
    effort("Q6_K", (0.81, 1.04, 24), &[0.93]),
    effort("IQ4_NL", (0.76, 1.2, 11), &[]),
    effort("IQ4_XS", (0.75, 1.2, 11), &[0.85, 0.97]),
    effort("IQ3_K", (0.72, 1.3, 8), &[0.95]),
    effort("IQ4_K", (0.7, 1.15, 11), &[0.85]),
    effort("IQ5_K", (0.72, 1.08, 11), &[0.8, 0.93]),
    effort("IQ4_KSS", (0.75, 1.22, 13), &[1.0]),
    effort("IQ2_KT", (0.75, 1.25, 6), &[0.95]).grid(3, 256, 64.0),
    effort("IQ3_KT", (0.75, 1.25, 8), &[0.9]).grid(3, 512, 60.0),
    effort("IQ4_KT", (0.62, 1.18, 32), &[0.8]).grid(18, 16, 60.0),
];

/// `count` evenly spaced values; a single one is in the middle.
pub(super) fn spaced(from: f32, to: f32, count: usize) -> impl Iterator<Item = f32> + Clone {
    (0..count).map(move |at| from + (to - from) * if count == 1 { 0.5 } else { at as f32 / (count - 1) as f32 })
}
