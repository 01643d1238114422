//! Seeded Gaussian numbers, for the encoders' tests and benchmark.

use xxhash_rust::xxh3::xxh3_64_with_seed;

/// By the method of Box and Muller.
pub fn gaussian(count: usize, seed: u64) -> Vec<f32> {
    let sample = |index: usize| {
        let bits = xxh3_64_with_seed(&index.to_le_bytes(), seed);
        let [radius, angle] = [bits >> 32, bits & 0xffff_ffff].map(|half| (half as f64 + 0.5) / 2f64.powi(32));
        ((-2.0 * radius.ln()).sqrt() * (std::f64::consts::TAU * angle).cos()) as f32
    };
    (0..count).map(sample).collect()
}
