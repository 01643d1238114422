//! How far a quant's weights are from its base's.

use serde::Serialize;

/// How some weights differ. Pairs in which either is not finite are only counted.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Error {
    /// The sum of the base's squares.
    pub signal: f64,
    /// The sum of the differences' squares.
    pub noise: f64,
    pub max_abs: f64,
    /// In the base, and in the quant.
    pub non_finite: [usize; 2],
}

impl Error {
    pub fn between(base: &[f32], quant: &[f32]) -> Self {
        quickly(base, quant).unwrap_or_else(|| carefully(base, quant))
    }

    /// Infinite for equal weights.
    pub fn sqnr_db(&self) -> f64 {
        if self.noise == 0.0 { f64::INFINITY } else { 10.0 * (self.signal / self.noise).log10() }
    }

    pub fn is_damaged(&self) -> bool {
        self.non_finite != [0; 2]
    }

    pub fn is_identical(&self) -> bool {
        self.max_abs == 0.0 && !self.is_damaged()
    }

    pub fn worst_first(&self, other: &Self) -> std::cmp::Ordering {
        other.is_damaged().cmp(&self.is_damaged()).then(self.sqnr_db().total_cmp(&other.sqnr_db()))
    }
}

impl std::iter::Sum for Error {
    fn sum<I: Iterator<Item = Self>>(parts: I) -> Self {
        parts.fold(Self::default(), |sum, part| Self {
            signal: sum.signal + part.signal,
            noise: sum.noise + part.noise,
            max_abs: sum.max_abs.max(part.max_abs),
            non_finite: [0, 1].map(|side| sum.non_finite[side] + part.non_finite[side]),
        })
    }
}

impl Serialize for Error {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let fields = serde_json::json!({
            "sqnr_db": self.sqnr_db(),
            "max_abs_error": self.max_abs,
            "identical": self.is_identical(),
            "non_finite": { "base": self.non_finite[0], "quant": self.non_finite[1] },
        });
        fields.serialize(serializer)
    }
}

/// In F32 lanes, which the compiler turns into SIMD. None if a value or a sum is not finite.
fn quickly(base: &[f32], quant: &[f32]) -> Option<Error> {
    const LANES: usize = 16;
    let ((base, base_rest), (quant, quant_rest)) = (base.as_chunks::<LANES>(), quant.as_chunks::<LANES>());
    let [mut signal, mut noise, mut most] = [[0f32; LANES]; 3];
    for (base, quant) in base.iter().zip(quant) {
        for lane in 0..LANES {
            let difference = (quant[lane] - base[lane]).abs();
            signal[lane] += base[lane] * base[lane];
            noise[lane] += difference * difference;
            most[lane] = if most[lane] > difference { most[lane] } else { difference };
        }
    }
    let [signal, noise] = [signal, noise].map(|lanes| f64::from(lanes.iter().sum::<f32>()));
    let lanes = Error { signal, noise, max_abs: most.into_iter().fold(0.0, f32::max).into(), non_finite: [0; 2] };
    (signal + noise).is_finite().then(|| [lanes, carefully(base_rest, quant_rest)].into_iter().sum())
}

fn carefully(base: &[f32], quant: &[f32]) -> Error {
    let pair = |(&base, &quant): (&f32, &f32)| {
        let non_finite = [base, quant].map(|value| usize::from(!value.is_finite()));
        let (base, difference) = (f64::from(base), f64::from(quant) - f64::from(base));
        match non_finite {
            [0, 0] => {
                Error { signal: base * base, noise: difference * difference, max_abs: difference.abs(), non_finite }
            }
            _ => Error { non_finite, ..Error::default() },
        }
    };
    base.iter().zip(quant).map(pair).sum()
}
