//! Task scores in llama-perplexity's result lines.

use crate::metrics::tasks::{Accuracy, Answer, Mode};

/// What precedes the rows of `count` tasks.
pub fn header(mode: Mode, count: usize) -> String {
    match mode {
        Mode::Hellaswag => "\ntask\tacc_norm\t95% confidence interval\n".into(),
        Mode::Winogrande => String::new(),
        Mode::MultipleChoice => {
            let dots = if count > 500 { 0 } else { count / (count / 100).max(1) };
            format!("{}done\n\ntask\tacc_norm\n", ".".repeat(dots))
        }
    }
}

/// `running` includes `answer`.
pub fn row(mode: Mode, answer: &Answer, running: &Accuracy) -> String {
    let (count, percent) = (running.scored, running.percent());
    match mode {
        Mode::Hellaswag => {
            let [low, high] = running.interval();
            format!("{count}\t{percent:.8}%\t[{low:.4}%, {high:.4}%]\n")
        }
        Mode::Winogrande => {
            let (scores, choice, expected) = (&answer.scores, answer.choice + 1, answer.expected.unwrap_or(0) + 1);
            format!("{count}\t{percent:.4}\t{:10.6}  {:10.6}  {choice}  {expected}\n", scores[0], scores[1])
        }
        Mode::MultipleChoice => format!("{count}\t{percent:.8}\n"),
    }
}

/// What follows the rows. For HellaSwag, and for few Winogrande tasks, the last row is the result.
pub fn ending(mode: Mode, total: &Accuracy) -> String {
    let with_error = |percent: f64| format!("{percent:.4} +/- {:.4}", total.error_of(percent));
    let (score, chance) = (with_error(total.percent()), with_error(total.chance()));
    match mode {
        Mode::Winogrande if total.scored >= 100 => {
            format!("\nFinal Winogrande score({} tasks): {score}\n", total.scored)
        }
        Mode::MultipleChoice => format!("\nFinal result: {score}\nRandom chance: {chance}\n"),
        _ => "\n".into(),
    }
}
