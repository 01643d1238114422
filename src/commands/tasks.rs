//! A model's accuracy on HellaSwag, Winogrande or multiple-choice tasks.

use anyhow::{Context, Result, ensure};

use super::{Model, Monitor, RunSettings, Runner, TextSettings, TextSource};
use crate::diagnose::Fault;
use crate::metrics::tasks::{Accuracy, Answer, Mode, Question, Skipped};
use crate::placement::Plan;
use crate::program::{Sample, Tally};

/// More would bury the log; the caller gets all.
const MOST_SKIPS_LOGGED: usize = 10;

#[derive(Clone, Debug)]
pub struct TaskSettings {
    pub mode: Mode,
    pub file: TextSettings,
    /// How many tasks to draw; 0 is all.
    pub wanted: usize,
}

/// The tasks that were drawn from a file.
#[derive(Clone, Debug)]
pub struct Exam {
    /// All tasks of the file.
    pub read: usize,
    /// Lines that are no task, and drawn tasks that cannot be scored.
    pub skipped: Vec<Skipped>,
    /// In the order drawn: those of each of the plan's samples.
    pub questions: Vec<Vec<Question>>,
}

/// Tasks that are ready to be scored: drawn, tokenized and planned, with no weight read yet.
pub struct TaskScoring<'a> {
    pub model: &'a Model,
    pub exam: Exam,
    pub runner: Runner<'a>,
    pub plan: Plan,
}

impl TaskSettings {
    fn draw(&self, model: &Model) -> Result<(Exam, Vec<Sample>)> {
        let (name, bytes) = match &self.file.source {
            // This format is binary whichever flag names it, and its strings have stated lengths.
            TextSource::File(path) | TextSource::Binary(path) if self.mode == Mode::MultipleChoice => {
                (path.display().to_string(), TextSettings::new(TextSource::Binary(path.clone())).read()?)
            }
            TextSource::File(path) | TextSource::Binary(path) => (path.display().to_string(), self.file.read()?),
            TextSource::Bytes(_) => ("-p".into(), self.file.read()?),
        };
        let file = self.mode.parse(&bytes).with_context(|| name.clone())?;
        let drawn: Vec<_> = self.mode.draw(file.tasks.len(), self.wanted).iter().map(|&at| &file.tasks[at]).collect();
        let (mut posed, mut skipped) = (vec![], file.skipped);
        for outcome in Question::for_each_of(&drawn, self.mode, &model.tokenizer()?, self.file.parse_special)? {
            outcome.map_or_else(|own| skipped.push(own), |own| posed.push(own));
        }
        let (questions, samples): (_, Vec<_>) = Question::join(posed).into_iter().unzip();
        let exam = Exam { read: file.tasks.len(), skipped, questions };
        for Skipped { place, reason } in exam.skipped.iter().take(MOST_SKIPS_LOGGED) {
            tracing::warn!("{name}: {place} is skipped: {reason}");
        }
        ensure!(!samples.is_empty(), "{name}: none of the {} tasks drawn can be scored", drawn.len());
        Ok((exam, samples))
    }
}

impl<'a> TaskScoring<'a> {
    /// Reads the tasks while the devices open. The context is as long as the longest task needs.
    pub fn prepare(
        model: &'a Model,
        tasks: &TaskSettings,
        settings: &'a RunSettings,
        monitor: &'a dyn Monitor,
    ) -> Result<Self> {
        let (runner, (exam, samples)) = Runner::open_during(settings, monitor, || tasks.draw(model))?;
        let plan = runner.plan(model, model.description.program.clone(), samples)?;
        Ok(Self { model, exam, runner, plan })
    }

    /// Scores all tasks, and shows each answer to `on_answer`, in order, with the accuracy that includes it.
    pub fn run(&self, mut on_answer: impl FnMut(&Answer, &Accuracy) -> Result<()> + Send) -> Result<Accuracy> {
        let mut accuracy = Accuracy::default();
        let outcome = self.runner.tallies(self.model, &self.plan, |sample, tallies| {
            let losses = Vec::from_iter(tallies.iter().map(Tally::loss));
            self.exam.questions[sample].iter().try_for_each(|question| {
                let answer = question.answer(&losses);
                accuracy.add(&answer);
                on_answer(&answer, &accuracy)
            })
        });
        outcome.map(|()| accuracy).map_err(|error| match error.downcast_ref().and_then(|fault: &Fault| fault.chunk) {
            Some(chunk) => {
                let task = self.exam.questions[chunk - 1][0].task;
                error.context(format!("in task {task} of the file, which is run as chunk {chunk}"))
            }
            None => error,
        })
    }
}
