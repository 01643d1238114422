//! The three file formats. Empty rows mean nothing; any other row that is no task is an error or is reported.

use anyhow::{Context, Result, ensure};

use super::{Candidate, Skipped, Task, TaskFile};

/// A title and a header, but too few lines to be a damaged task.
const MOST_HEADER_LINES: usize = 3;
const MOST_ANSWERS: usize = 100;

impl TaskFile {
    fn push(&mut self, candidates: Vec<Candidate>) {
        self.tasks.push(Task { index: self.tasks.len(), candidates });
    }

    fn skip(&mut self, line: usize, reason: &'static str) {
        self.skipped.push(Skipped { place: format!("line {line}"), reason });
    }
}

/// The lines that hold more than spaces and a spreadsheet's separators, with their numbers.
fn rows<'a>(file: &'a [u8], filler: &[u8]) -> Vec<(usize, &'a [u8])> {
    let lines = file.split(|&byte| byte == b'\n').map(|line| line.strip_suffix(b"\r").unwrap_or(line));
    (1..).zip(lines).filter(|(_, line)| line.iter().any(|byte| !filler.contains(byte))).collect()
}

/// A one-digit number, which a spreadsheet may have written as `2.0`.
fn digit(field: &[u8]) -> Option<usize> {
    match field.trim_ascii() {
        [digit @ b'0'..=b'9'] | [digit @ b'0'..=b'9', b'.', b'0'] => Some(usize::from(digit - b'0')),
        _ => None,
    }
}

fn continuation(context: &[u8], ending: &[u8], right: bool) -> Candidate {
    Candidate { text: [context, b" ", ending].concat(), stem: None, right }
}

pub(super) fn hellaswag(file: &[u8]) -> Result<TaskFile> {
    const FORM: &str = "a HellaSwag task is six lines: the context, the right ending's number (0 to 3), four endings";
    let (rows, mut parsed) = (rows(file, b" \t"), TaskFile::default());
    let label = |(_, line): &(usize, &[u8])| digit(line).filter(|&label| label < 4);
    let header = rows.iter().skip(1).take(1 + MOST_HEADER_LINES).position(|row| label(row).is_some()).unwrap_or(0);
    rows[..header].iter().for_each(|(line, _)| parsed.skip(*line, "it comes before the first task"));
    for task in rows[header..].chunks(6) {
        let (first, context) = task[0];
        ensure!(task.len() == 6, "the file ends within the task that starts on line {first}; {FORM}");
        let right =
            label(&task[1]).with_context(|| format!("line {} is not a number from 0 to 3; {FORM}", task[1].0))?;
        parsed.push((0..4).map(|ending| continuation(context, task[2 + ending].1, ending == right)).collect());
    }
    ensure!(!parsed.tasks.is_empty(), "the file has no tasks; {FORM}");
    Ok(parsed)
}

pub(super) fn winogrande(file: &[u8]) -> Result<TaskFile> {
    let mut parsed = TaskFile::default();
    for (line, row) in rows(file, b" \t,;\"") {
        match winogrande_row(row) {
            Ok(candidates) => parsed.push(candidates),
            Err(reason) => parsed.skip(line, reason),
        }
    }
    let last = parsed.skipped.last().map_or(String::new(), |last| format!(" ({}: {})", last.place, last.reason));
    ensure!(
        !parsed.tasks.is_empty(),
        "the file has no tasks{last}; a Winogrande task is a line of index,sentence,option1,option2,answer, with _ in \
         the sentence and the answer 1 or 2"
    );
    Ok(parsed)
}

/// No CSV reader will do, because published scores are for sentences whose doubled quotes stay doubled.
fn winogrande_row(row: &[u8]) -> Result<Vec<Candidate>, &'static str> {
    const FIELDS: &str = "it is not index,sentence,option1,option2,answer";
    let separator = row.iter().find(|byte| b",;\t|".contains(byte)).ok_or(FIELDS)?;
    let mut quoted = false;
    let ends_field = |byte: &u8| {
        quoted ^= *byte == b'"';
        !quoted && byte == separator
    };
    let fields: Vec<_> = row.split(ends_field).skip(1).take(4).collect();
    let fields: [&[u8]; 4] = fields.try_into().map_err(|_| FIELDS)?;
    let padded = fields[1..].iter().all(|field| field.starts_with(b" "));
    let [sentence, first, second, answer] = fields.map(|field| match if padded { field.trim_ascii() } else { field } {
        [b'"', inner @ .., b'"'] => inner,
        plain => plain,
    });
    let blank = sentence.iter().position(|&byte| byte == b'_').ok_or("its sentence has no _")?;
    let answer = digit(answer).filter(|answer| matches!(answer, 1 | 2)).ok_or("its answer is not 1 or 2")?;
    let candidate = |(number, option): (usize, &[u8])| Candidate {
        text: [&sentence[..blank], option, &sentence[blank + 1..]].concat(),
        stem: Some(blank + option.len()),
        right: number == answer,
    };
    Ok([(1, first), (2, second)].map(candidate).into())
}

pub(super) fn multiple_choice(file: &[u8]) -> Result<TaskFile> {
    let (mut reader, mut parsed) = (Reader(file), TaskFile::default());
    let count = reader.number().filter(|&count| count > 0 && reader.take(4 * count).is_some());
    let count =
        count.context("this is not a multiple-choice file, which is binary and starts with a table of tasks")?;
    let mut size = 0;
    for index in 0..count {
        let offset = file.len() - reader.0.len();
        let (question, answers) = reader.task().with_context(|| {
            format!("task {index} of {count}, at byte {offset}, is cut short or has over {MOST_ANSWERS} answers")
        })?;
        // Every answer repeats its question.
        size += question.len() * answers.len();
        ensure!(size as u64 <= crate::text::LIMIT, "the candidates are longer in all than the limit for a text");
        let complete = !question.is_empty() && answers.iter().all(|(answer, _)| !answer.is_empty());
        let candidates =
            answers.iter().filter(|_| complete).map(|&(answer, right)| continuation(question, answer, right));
        parsed.push(candidates.collect());
    }
    Ok(parsed)
}

/// Each with whether it is right.
type Answers<'a> = Vec<(&'a [u8], bool)>;

struct Reader<'a>(&'a [u8]);

impl<'a> Reader<'a> {
    fn take(&mut self, count: usize) -> Option<&'a [u8]> {
        self.0.split_off(..count)
    }

    fn number(&mut self) -> Option<usize> {
        Some(u32::from_le_bytes(self.take(4)?.try_into().ok()?) as usize)
    }

    fn string(&mut self) -> Option<&'a [u8]> {
        let length = self.number()?;
        self.take(length)
    }

    fn answers(&mut self) -> Option<Answers<'a>> {
        let count = self.number().filter(|&count| count <= MOST_ANSWERS)?;
        let texts = (0..count).map(|_| self.string()).collect::<Option<Vec<_>>>()?;
        texts.into_iter().map(|text| Some((text, self.number()? == 1))).collect()
    }

    /// The second set of answers has no use here.
    fn task(&mut self) -> Option<(&'a [u8], Answers<'a>)> {
        let (question, answers, _) = (self.string()?, self.answers()?, self.answers()?);
        Some((question, answers))
    }
}
