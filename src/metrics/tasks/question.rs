//! From a task to a sample, and from the sample's losses to an answer.
//!
//! A candidate's score is the mean log-probability of its tokens after those that all candidates share. Tokens that
//! no score depends on get no row.

use std::ops::Range;

use anyhow::Result;
use serde::Serialize;

use super::{Mode, Skipped, Task};
use crate::program::{Sample, Scored, Sequence};
use crate::tokenizer::Tokenizer;

/// A sample is never divided, so it must stay small.
const MOST_IN_SAMPLE: usize = 4;

/// What is needed to judge a task once its sample has run.
#[derive(Clone, Debug)]
pub struct Question {
    mode: Mode,
    /// [`Task::index`].
    pub task: usize,
    /// How many tokens the candidates have in common. They are the sample's first rows.
    shared: usize,
    /// For each candidate: its part of the sample's scored tokens, and whether it is right.
    candidates: Vec<(Range<usize>, bool)>,
}

#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Answer {
    /// [`Task::index`].
    pub task: usize,
    pub scores: Vec<f64>,
    /// The candidate with the best score, from 0.
    pub choice: usize,
    /// The first right candidate.
    pub expected: Option<usize>,
    pub right: bool,
}

impl Question {
    pub fn for_each_of(
        tasks: &[&Task],
        mode: Mode,
        tokenizer: &Tokenizer,
        parse_special: bool,
    ) -> Result<Vec<Result<(Self, Sample), Skipped>>> {
        let candidates = || tasks.iter().flat_map(|task| &task.candidates);
        let stems = candidates().filter_map(|candidate| Some(&candidate.text[..candidate.stem?]));
        let texts: Vec<_> = candidates().map(|candidate| &candidate.text[..]).chain(stems).collect();
        let mut ids = tokenizer.encode_all(&texts, parse_special)?;
        let mut stems = ids.split_off(candidates().count()).into_iter().map(|stem| stem.len());
        let mut ids = ids.into_iter();
        let pose = |task: &&Task| {
            let count = task.candidates.len();
            let (ids, stems) = (Vec::from_iter(ids.by_ref().take(count)), Vec::from_iter(stems.by_ref().take(count)));
            Self::new(task, mode, &ids, &stems)
                .map_err(|reason| Skipped { place: format!("task {}", task.index), reason })
        };
        Ok(tasks.iter().map(pose).collect())
    }

    fn new(task: &Task, mode: Mode, ids: &[Vec<u32>], stems: &[usize]) -> Result<(Self, Sample), &'static str> {
        let shortest = ids.iter().map(Vec::len).min().filter(|&length| length > 0);
        let shortest = shortest.ok_or("its question or one of its answers is empty")?;
        // A candidate that is the beginning of another keeps its last token, or it would have no score.
        let shared = (0..shortest - 1).take_while(|&at| ids.iter().all(|other| other[at] == ids[0][at])).count();
        let scored_positions = |(candidate, own): (usize, &Vec<u32>)| {
            if mode != Mode::Winogrande {
                return shared..own.len();
            }
            // The option itself and the closing full stop are left out where enough remains.
            let start = if shortest - shared > 3 { stems[candidate].clamp(shared, own.len() - 1) } else { shared };
            start..own.len() - usize::from(own.len() - start > 1)
        };
        let positions: Vec<_> = ids.iter().enumerate().map(scored_positions).collect();
        if positions.iter().any(|scored| scored.start == 0) {
            return Err("its candidates differ in their first token, which nothing predicts");
        }
        // llama-perplexity predicts such a token of option 2 from the end of candidate 1. Published scores include that.
        let crossed = mode == Mode::Winogrande && positions[1].start == shared;

        let (mut sample, mut candidates) = (Sample::default(), Vec::new());
        let prefix = append(&mut sample, &ids[0][..shared], 0..0).rows;
        for (candidate, (own, scored)) in ids.iter().zip(positions).enumerate() {
            let end = if crossed && candidate == 0 { own.len() } else { scored.end - 1 };
            let sequence = append(&mut sample, &own[shared..end], prefix.clone());
            let first = sample.scored.len();
            sample.scored.extend(scored.map(|at| Scored { row: sequence.row_at(at - 1), target: own[at] }));
            if crossed && candidate == 1 {
                sample.scored[first].row = ids[0].len() - 1;
            }
            candidates.push((first..sample.scored.len(), task.candidates[candidate].right));
        }
        Ok((Self { mode, task: task.index, shared, candidates }, sample))
    }

    /// Puts neighbours with the same context, as Winogrande's twin sentences often have, in one sample that runs it once.
    pub fn join(posed: Vec<(Self, Sample)>) -> Vec<(Vec<Self>, Sample)> {
        let mut joined = Vec::<(Vec<Self>, Sample)>::new();
        for (mut question, own) in posed {
            let shared = question.shared;
            let Some((questions, sample)) = joined.last_mut().filter(|(others, sample)| {
                let same = others[0].shared == shared && sample.tokens[..shared] == own.tokens[..shared];
                same && shared > 0 && others.len() < MOST_IN_SAMPLE
            }) else {
                joined.push((vec![question], own));
                continue;
            };
            let (later, before) = (sample.tokens.len() - shared, sample.scored.len());
            for sequence in &own.sequences[1..] {
                append(sample, &own.tokens[sequence.rows.clone()], 0..shared);
            }
            let moved = |&Scored { row, target }| Scored { row: if row < shared { row } else { row + later }, target };
            sample.scored.extend(own.scored.iter().map(moved));
            question.candidates.iter_mut().for_each(|(part, _)| *part = part.start + before..part.end + before);
            questions.push(question);
        }
        joined
    }

    /// `losses` has one for each of the sample's scored tokens, and all are finite.
    pub fn answer(&self, losses: &[f64]) -> Answer {
        let mean = |part: &Range<usize>| -losses[part.clone()].iter().sum::<f64>() / part.len() as f64;
        let scores: Vec<_> = self.candidates.iter().map(|(part, _)| mean(part)).collect();
        let wins = |later: f64, best: f64| later > best || later == best && self.mode == Mode::Winogrande;
        let choice = (1..scores.len()).fold(0, |best, next| if wins(scores[next], scores[best]) { next } else { best });
        let expected = self.candidates.iter().position(|&(_, right)| right);
        Answer { task: self.task, scores, choice, expected, right: self.candidates[choice].1 }
    }
}

fn append(sample: &mut Sample, tokens: &[u32], prefix: Range<usize>) -> Sequence {
    let sequence = Sequence { prefix, rows: sample.tokens.len()..sample.tokens.len() + tokens.len() };
    sample.tokens.extend(tokens);
    if !tokens.is_empty() {
        sample.sequences.push(sequence.clone());
    }
    sequence
}
