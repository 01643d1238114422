//! The running share of right answers, and its uncertainty. All shares are in percent.

use super::Answer;

#[derive(Clone, Copy, Debug, Default)]
pub struct Accuracy {
    pub scored: usize,
    pub right: usize,
    candidates: usize,
}

impl Accuracy {
    pub fn add(&mut self, answer: &Answer) {
        self.scored += 1;
        self.right += usize::from(answer.right);
        self.candidates += answer.scores.len();
    }

    pub fn percent(&self) -> f64 {
        100.0 * self.right as f64 / self.scored as f64
    }

    /// What guessing would score.
    pub fn chance(&self) -> f64 {
        100.0 * self.scored as f64 / self.candidates as f64
    }

    /// The standard error of a share of this many tasks; 0 for a single task.
    pub fn error_of(&self, percent: f64) -> f64 {
        if self.scored < 2 { 0.0 } else { (percent * (100.0 - percent) / (self.scored - 1) as f64).sqrt() }
    }

    /// Wilson's 95% interval.
    pub fn interval(&self) -> [f64; 2] {
        const Z: f64 = 1.959_963_984_54;
        let (share, weight) = (self.percent() / 100.0, Z * Z / self.scored as f64);
        let half = (weight * (4.0 * share * (1.0 - share) + weight)).sqrt() / 2.0;
        [-half, half].map(|offset| 100.0 * (share + weight / 2.0 + offset).max(0.0) / (1.0 + weight))
    }
}

impl serde::Serialize for Accuracy {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let (percent, chance) = (self.percent(), self.chance());
        let fields = serde_json::json!({
            "percent": percent, "error": self.error_of(percent), "interval": self.interval(), "chance": chance,
        });
        fields.serialize(serializer)
    }
}
