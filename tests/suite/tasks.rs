//! HellaSwag, Winogrande and multiple choice: llama.cpp's lines and scores, on every architecture, from files as saved.

use gperplexity::commands::{Model, RunSettings, Runner};
use gperplexity::program::{Batch, Tally};
use serde_json::Value;

use crate::binary::{Folder, Run};
use crate::draft::Draft;
use crate::support::{model, outside};

const MODEL: &str = "tiny-qwen3-Q8_0.gguf";

/// A context, its endings, and the right one.
const STORIES: [(&str, [&str; 4], usize); 3] = [
    ("The ship left the harbour", ["at dawn .", "of the was a", "with a crew of forty men on board .", "in"], 2),
    ("The song was released in", ["the United States .", "the United Kingdom in May .", "a", "between river"], 0),
    ("He was born", ["in a small town .", "to the north of", "by 1942 and", "during the war , and died after it ."], 3),
];

pub const WINOGRANDE: &str = "\
0,The storm hit the town before the city so the _ was damaged first in the night.,town,city,1
1,\"When the game ended, the team thanked the crowd, and the _ left.\",team,crowd,2
2,Mary gave the book to John because _ had already read all of it twice.,Mary,John,1
3,Mary gave the book to John because _ had not read any of it before.,Mary,John,2
4,The army crossed the river and reached the _.,northern border,sea,2
5,The army crossed the river and reached the _.,town,old fort,1
";

pub fn hellaswag() -> String {
    STORIES.iter().map(|(context, endings, right)| format!("{context}\n{right}\n{}\n", endings.join("\n"))).collect()
}

/// The binary format, from questions with their answers and the right one.
fn multiple_choice(tasks: &[(&str, &[&str], usize)]) -> Vec<u8> {
    let number = |number: usize| (number as u32).to_le_bytes().to_vec();
    let string = |text: &str| [number(text.len()), text.into()].concat();
    let (mut table, mut bodies) = (number(tasks.len()), vec![]);
    for (question, answers, right) in tasks {
        table.extend(number(4 + 4 * tasks.len() + bodies.len()));
        bodies.extend([string(question), number(answers.len())].concat());
        bodies.extend(answers.iter().flat_map(|answer| string(answer)));
        bodies.extend((0..answers.len()).flat_map(|at| number(usize::from(at == *right))).chain(number(0)));
    }
    [table, bodies].concat()
}

pub fn stories() -> Vec<u8> {
    multiple_choice(&Vec::from_iter(STORIES.iter().map(|(context, endings, right)| (*context, &endings[..], *right))))
}

fn take(folder: &Folder, file: impl AsRef<[u8]>, flags: &str) -> Run {
    folder.write("tasks", file);
    folder.run(&format!("-m model.gguf -f tasks {flags}"))
}

fn scores(answer: &Value) -> Vec<f64> {
    answer["scores"].as_array().unwrap().iter().map(|score| score.as_f64().unwrap()).collect()
}

/// The same words, and numbers that differ by at most `tolerance`.
#[track_caller]
fn assert_same_lines(found: &str, expected: &str, tolerance: f64) {
    let same = |(a, b): (&str, &str)| match (a.parse::<f64>(), b.parse::<f64>()) {
        (Ok(x), Ok(y)) => a.len() == b.len() && (x - y).abs() <= tolerance,
        _ => a == b,
    };
    let words = |text| str::trim_end(text).split([' ', '\t', '\n']);
    let equal = words(found).count() == words(expected).count() && words(found).zip(words(expected)).all(same);
    assert!(equal, "found:\n{found}\nexpected:\n{expected}");
}

/// Candidates share their context's rows, which a recurrent state or a convolution must not notice.
#[test]
fn a_candidate_scores_as_it_would_alone_on_every_architecture() {
    let names = ["deepseek2-lite-Q8_0", "gemma4-Q8_0", "lfm2-Q8_0", "lfm2moe-Q4_K_M", "qwen2-Q8_0", "qwen3moe-Q8_0"];
    for name in names.into_iter().chain(["qwen35-Q8_0", "qwen35moe-Q4_K_M"]).map(|name| format!("tiny-{name}.gguf")) {
        // Longer than Gemma's window and the delta net's blocks.
        let context = "The river runs through the town and past the old mill . ".repeat(9) + STORIES[0].0;
        let file = multiple_choice(&[(STORIES[1].0, &STORIES[1].1, 0), (&context, &STORIES[0].1, 0)]);
        let run = take(&Folder::with(&name), file, "--multiple-choice --precision f32").ends(0);

        let model = Model::open(&model(&name), &Default::default()).unwrap();
        let tokenizer = model.tokenizer().unwrap();
        let ids = |text: &str| tokenizer.encode(text.as_bytes(), false).unwrap();
        let whole = STORIES[0].1.map(|ending| ids(&format!("{context} {ending}")));
        let shared = (0..).take_while(|&at| whole.iter().all(|own| own[at] == whole[0][at])).count();
        let mut settings = RunSettings::default();
        (settings.hardware.precision, settings.hardware.cpu_only) = (gperplexity::backend::Precision::F32, true);
        let (runner, mut alone) = (Runner::new(&settings, &()).unwrap(), vec![]);
        let samples = whole.iter().map(|own| Batch::chunk(own, shared - 1)).collect();
        let plan = runner.plan(&model, model.description.program.clone(), samples).unwrap();
        let note = |_, tallies: &[Tally]| {
            alone.push(-tallies.iter().map(Tally::loss).sum::<f64>() / tallies.len() as f64);
            Ok(())
        };
        runner.tallies(&model, &plan, note).unwrap();
        let packed = scores(&run.json["answers"][1]);
        let close = packed.iter().zip(&alone).all(|(a, b)| (a - b).abs() < 1e-4);
        assert!(close && packed.len() == 4, "{name}: {packed:?} {alone:?}");
    }
}

#[test]
fn the_lines_are_llama_cpps() {
    let Some(peer) = outside("GPERPLEXITY_LLAMA_CPP") else { return };
    let folder = Folder::with(MODEL);
    Draft::expanded(MODEL).save(&folder.path("model.gguf"));
    for (file, flags) in [
        (hellaswag().into_bytes(), "--hellaswag"),
        // llama.cpp loses a last task that no empty line follows.
        (format!("{WINOGRANDE}\n").into_bytes(), "--winogrande"),
        (format!("{WINOGRANDE}\n").into_bytes(), "--winogrande --winogrande-tasks 3"),
        (stories(), "-bf tasks --multiple-choice --multiple-choice-tasks 2"),
    ] {
        let ours = take(&folder, file, &format!("{flags} --precision f32")).ends(0).stdout;
        let theirs = folder.llama_perplexity(&peer, &format!("-m model.gguf -f tasks {flags}"));
        // llama.cpp prints the summary on stderr.
        assert_same_lines(ours.split("Final").next().unwrap(), &theirs, 1e-4);
    }
}

#[test]
fn published_scores_are_reproduced() {
    let (Some(data), Some(models)) = (outside("GPERPLEXITY_TASKS"), outside("GPERPLEXITY_SMOLLM2")) else { return };
    let folder = Folder::with(MODEL);
    for (mode, extension, summary) in [
        ("hellaswag", "txt", ""),
        ("winogrande", "csv", ""),
        ("multiple-choice", "bin", "Final result: 42.5000 +/- 7.9158\nRandom chance: 25.0000 +/- 6.9338\n"),
    ] {
        let (model, file) = (models.join("smollm2-Q8_0.gguf"), data.join(format!("{mode}-100.{extension}")));
        let line = format!("-m '{}' -f '{}' -c 256 --{mode} --{mode}-tasks 40", model.display(), file.display());
        let run = folder.run(&line).ends(0).prints(summary).says("tasks: 100 read, 0 skipped, 40 scored");
        let expected = std::fs::read_to_string(data.join(format!("{mode}-100.first40.smollm2-q8_0.txt"))).unwrap();
        if mode != "winogrande" {
            assert_same_lines(run.stdout.split("Final").next().unwrap(), &expected, 0.0);
            continue;
        }
        // In small batches llama.cpp rounds activations to 8 bits, which has moved these scores by up to 0.09 from its
        // own exact ones, and turned one near tie. So this compares all but the choices.
        let scores = |lines: &str| -> String {
            let rows = lines.trim_end().lines().map(|line| Vec::from_iter(line.split_whitespace()));
            rows.map(|row| format!("{} {} {} answer-{}\n", row[0], row[2], row[3], row[5])).collect()
        };
        assert_same_lines(&scores(&run.stdout), &scores(&expected), 0.1);
    }
}

#[test]
fn no_task_is_lost_to_the_context_or_to_its_number_of_answers() {
    let folder = Folder::with(MODEL);
    let expected = take(&folder, hellaswag(), "--hellaswag").ends(0).stdout;
    let small = take(&folder, hellaswag(), "--hellaswag -c 4 -np 1").ends(0).says("3 read, 0 skipped, 3 scored");
    assert_eq!(small.stdout, expected);

    let many = ["one", "two", "three", "four", "five", "six", "seven of them"];
    let file = multiple_choice(&[("There were", &many, 6), ("There were", &["", "two"], 1), ("It is", &many[..2], 0)]);
    let run = take(&folder, file, "--multiple-choice").ends(0).says("3 read, 1 skipped, 2 scored").says("task 1");
    assert_eq!(scores(&run.prints("Random chance: 22.2222").json["answers"][0]).len(), 7);

    // A published line.
    folder.write("tasks.bin", stories());
    let line = "-m model.gguf -bf tasks.bin --multiple-choice -t 1 -ngl 100 -c 2048 --virtual-devices 2";
    folder.run(line).ends(0).prints("Final result: ");
}

#[test]
fn how_a_task_file_was_saved_does_not_change_its_score() {
    let folder = Folder::with(MODEL);
    let header = "index,sentence,option1,option2,answer\n";
    for (clean, flag, title) in [(hellaswag(), "--hellaswag", "Tasks\n"), (WINOGRANDE.into(), "--winogrande", header)] {
        let expected = take(&folder, &clean, flag).ends(0).says(" 0 skipped").json["answers"].clone();
        let windows = format!("\u{feff}{}", clean.replace('\n', "\r\n"));
        for saved in [
            windows.encode_utf16().flat_map(u16::to_le_bytes).collect(),
            windows.into_bytes(),
            clean.trim_end().into(),
            format!("{title}{clean}").into(),
            format!("\n{}\n\n", clean.replacen('\n', "\n\n", 2)).into(),
        ] {
            assert_eq!(take(&folder, saved, flag).ends(0).json["answers"], expected);
        }
        take(&folder, [b"caf\xe9", clean.as_bytes()].concat(), flag).ends(1).says("offset 3");
    }
}

#[test]
fn a_nan_gives_no_accuracy_and_names_its_task() {
    let (folder, mut draft) = (Folder::with(MODEL), Draft::of(MODEL));
    draft.change_values("blk.0.attn_norm.weight", |values| values.fill(1e30));
    draft.change_values("blk.0.ffn_norm.weight", |values| values.fill(1e30));
    draft.save(&folder.path("model.gguf"));
    let run = take(&folder, WINOGRANDE, "--winogrande").ends(3).says("in task 0 of the file");
    assert!(run.stdout.trim().is_empty() && run.json["accuracy"].is_null(), "{}", run.stdout);
}

#[test]
fn winogrande_takes_a_spreadsheets_separators() {
    let folder = Folder::with(MODEL);
    let saved = |separator: &str| {
        let row = ["7", "\"Ann met Sue, and _ smiled.\"", "Ann", "Sue", "2"].join(separator);
        take(&folder, row, "--winogrande").ends(0).stdout
    };
    assert!([";", "\t", ", "].into_iter().all(|separator| saved(separator) == saved(",")));
}

#[test]
fn a_file_that_holds_no_tasks_is_called_what_it_is() {
    let folder = Folder::with(MODEL);
    let text = hellaswag();
    take(&folder, text.replacen("at dawn .\n", "", 1), "--hellaswag").ends(1).says("line 8 is not a number");
    take(&folder, text.trim_end().rsplit_once('\n').unwrap().0, "--hellaswag").ends(1).says("starts on line 13");
    take(&folder, &text, "--winogrande").ends(1).says("no tasks");
    take(&folder, &text, "--multiple-choice").ends(1).says("not a multiple-choice file");
    take(&folder, &stories()[..200], "--multiple-choice").ends(1).says("cut short");
    take(&folder, "", "--hellaswag").ends(1).says("no tasks");
    take(&folder, &text, "--hellaswag --per-token tokens.csv").ends(2).says("--per-token");
}
