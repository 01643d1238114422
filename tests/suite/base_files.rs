//! llama.cpp's base files: agreement with that program, and all the ways in which such a file goes wrong.

use gperplexity::commands::Model;
use gperplexity::program::Batch;

use crate::binary::{Folder, Run};
use crate::compare::{TEXT, assert_near, log_probabilities, number, widened, with_quants};
use crate::draft::Draft;
use crate::support::outside;

/// The bytes before the first record, and those of a record, of the file that [`written`] makes.
const START: usize = 20 + 4 * 4 * 64;
const RECORD: usize = 8 + 2 * 1024;

fn written() -> Folder {
    let folder = with_quants();
    folder
        .score("--kl-divergence-base base.dat")
        .ends(0)
        .says("base.dat will take 249.99 KiB, of ")
        .prints("Final estimate");
    assert_eq!(folder.read("base.dat").len(), START + 4 * 31 * RECORD);
    folder
}

fn against(folder: &Folder, flags: &str) -> Run {
    let run = folder.run(&format!("-m poor.gguf --kl-divergence-base base.dat --kl-divergence {flags}"));
    assert_eq!(run.stdout.contains("Mean    KLD"), matches!(run.status, 0 | 4), "{run:?}");
    run
}

#[test]
fn the_records_hold_the_log_probabilities_of_float64() {
    let folder = Folder::with("tiny-qwen3-Q8_0.gguf");
    // An odd vocabulary of several slabs, with a bias and a cap.
    widened("tiny-gemma4-Q8_0.gguf", 9001).save(&folder.path("model.gguf"));
    folder.score("-c 32 --chunks 3 --precision f32 --save-all-logits base.dat").ends(0);
    let (file, model) =
        (folder.read("base.dat"), Model::open(&folder.path("model.gguf"), &Default::default()).unwrap());
    let words: Vec<u32> = bytemuck::pod_collect_to_vec(&file[8..20 + 4 * 96]);
    assert_eq!((&file[..8], &words[..3]), (&b"_logits_"[..], &[32, 9001, 3][..]));
    let bos = model.tokenizer().unwrap().bos().unwrap();
    let samples: Vec<_> = words[3..].chunks(32).map(|ids| Batch::chunk(&[&[bos], &ids[1..]].concat(), 16)).collect();
    let (expected, records) =
        (log_probabilities(&model, &Batch::pack(&samples)), file[20 + 4 * 96..].chunks(8 + 2 * 9002));
    assert_eq!(records.len(), expected.len());
    for (record, expected) in records.zip(expected) {
        let [scale, floor]: [f32; 2] = bytemuck::pod_read_unaligned(&record[..8]);
        let codes: Vec<u16> = bytemuck::pod_collect_to_vec(&record[8..]);
        let least = expected.iter().copied().fold(f64::MIN, f64::max) - 16.0;
        let error =
            |(&code, expected): (&u16, &f64)| (f64::from(scale * f32::from(code) + floor) - expected.max(least)).abs();
        assert!(codes.iter().zip(&expected).all(|pair| error(pair) < 3e-4) && codes[9001] == 0);
    }
}

#[test]
fn a_file_gives_what_compare_gives_and_so_does_a_pipe() {
    let folder = written();
    let (run, direct) =
        (against(&folder, "").ends(0), folder.run(&format!("compare --base model.gguf poor.gguf {TEXT}")));
    assert_eq!(run.json["settings"]["precision"], "fine");
    for pointer in ["/ppl", "/base_ppl", "/kld/mean", "/kld/max", "/rms_delta_p", "/same_top"] {
        assert_near(number(&run.json, pointer), number(&direct.json["models"][0], pointer), 2e-3);
    }
    // The file's 16-bit codes move one token's KLD by about 1e-5, so a median must be large for them to resolve it.
    let (bad, direct) =
        (against(&folder, "-m bad.gguf"), folder.run(&format!("compare --base model.gguf bad.gguf {TEXT}")));
    assert_near(number(&bad.json, "/kld/median"), number(&direct.json["models"][0], "/kld/median"), 2e-3);
    let write = format!("gperplexity -m model.gguf {TEXT} --kl-divergence-base");
    let read = "gperplexity -m poor.gguf --json out.json --kl-divergence --kl-divergence-base";
    for script in [
        format!("mkfifo p; {write} p & {read} p --virtual-devices 2 && wait $!"),
        format!("{write} - | {read} /dev/stdin"),
    ] {
        assert_eq!(folder.script(&script).ends(0).json["kld"], run.json["kld"]);
    }
    against(&folder, "--max-kld 1e-9").ends(4).says("the mean KLD is");
}

#[test]
fn a_base_file_is_never_replaced_unasked() {
    let folder = written();
    let before = folder.read("base.dat");
    folder.run("-m poor.gguf --kl-divergence-base base.dat").ends(1).says("did you mean --kl-divergence");
    folder.score("-m poor.gguf --kl-divergence-base base.dat").ends(1).says("did you mean --kl-divergence");
    folder.score("--per-token base.dat").ends(1).says("it is a base file");
    folder.score("-m damaged.gguf --kl-divergence-base base.dat --overwrite").ends(3);
    folder.score("--kl-divergence-base good.gguf --overwrite").ends(1).says("GGUF");
    assert_eq!(folder.read("base.dat"), before);
    folder.score("-m poor.gguf --kl-divergence-base base.dat --overwrite").ends(0);
    assert!(number(&against(&folder, "").ends(0).json, "/kld/mean").abs() < 1e-5);
}

#[test]
fn a_file_that_cannot_be_written_whole_is_an_error() {
    let folder = with_quants();
    folder.score("--kl-divergence-base /dev/full").ends(1).says("No space left");
    let limited =
        format!("trap '' XFSZ; ulimit -f 100; gperplexity -m model.gguf {TEXT} --kl-divergence-base base.dat");
    folder.script(&limited).ends(1).says("cannot write base.dat");
    folder.score("-m damaged.gguf --kl-divergence-base base.dat --keep-going").ends(3);
    folder.score("--kl-divergence-base base.dat --first-chunk 2").ends(2).says("cannot record");
    assert!(!folder.path("base.dat").exists());
    let file = gperplexity::report::OutputFile::new(&folder.path("base.dat"), &[] as &[&str]).unwrap();
    assert!(file.ensure_room(1 << 60).unwrap_err().to_string().contains("it needs 1.00 EiB, and its disk has"));
}

#[test]
fn a_cut_or_poisoned_file_is_an_error() {
    let folder = written();
    let whole = folder.read("base.dat");
    for length in [0, 12, 100, START + 5, whole.len() - 1] {
        folder.write("base.dat", &whole[..length]);
        against(&folder, "").ends(1).says("base.dat").says("cut short");
        let piped = "cat base.dat | gperplexity -m poor.gguf --kl-divergence --kl-divergence-base /dev/stdin";
        folder.script(piped).ends(1).says("cut short");
    }
    let last = whole.len() - RECORD;
    for (at, bytes, message) in [
        (0, &b"GGUF"[..], "compare --base"),
        (3, b"x", "does not start with _logits_"),
        (8, &[0xff; 4], "header is damaged"),
        (16, &[3], "longer than its header says"),
        (16, &[0xff; 4], "cut short"),
        (24, &[0xff; 4], "token 1 has the id"),
        (START, &f32::NAN.to_le_bytes(), "chunk 1, position 32: its scale is NaN"),
        (last + 4, &f32::NEG_INFINITY.to_le_bytes(), "chunk 4, position 62"),
        (last, &[0; RECORD], "add up to 1024"),
        (last + 8, &[0; RECORD - 8], "add up to"),
    ] {
        folder.write("base.dat", [&whole[..at], bytes, &whole[at + bytes.len()..]].concat());
        against(&folder, "").ends(1).says(message);
    }
}

#[test]
fn a_file_for_something_else_is_refused_and_chunks_are_honoured() {
    let folder = written();
    let all = against(&folder, TEXT).ends(0).json;
    for (flags, range) in [("--chunks 1", 0..1), ("--first-chunk 3", 2..4)] {
        let klds = |json: &serde_json::Value| {
            Vec::from_iter(json["chunks"].as_array().unwrap().iter().map(|own| own["kld"].clone()))
        };
        assert_eq!(klds(&against(&folder, flags).ends(0).json), klds(&all)[range]);
    }
    against(&folder, "-p 'Another text.'").ends(1).says("tokens differ from the base's at position 0");
    against(&folder, "-c 128").ends(1).says("made with -c 64, not 128");
    widened("tiny-qwen2-Q8_0.gguf", 1100).save(&folder.path("other.gguf"));
    against(&folder, "-m other.gguf").ends(1).says("a vocabulary of 1024 tokens, and the model one of 1100");
    folder.score("--kl-divergence").ends(2).says("needs --kl-divergence-base");
    // llama.cpp reads a file of one chunk too, though it refuses so short a text.
    folder.score("--chunks 1 --kl-divergence-base base.dat --overwrite").ends(0);
    assert_eq!(against(&folder, "").ends(0).json["chunks"][0], all["chunks"][0]);
}

#[test]
fn clamped_targets_are_counted_in_a_file_and_exact_in_a_saved_base() {
    let folder = Folder::with("tiny-qwen3-Q8_0.gguf");
    let mut confident = Draft::of("tiny-qwen3-Q8_0.gguf");
    confident.change_values("output_norm.weight", |values| values.iter_mut().for_each(|value| *value *= 4.0));
    confident.save(&folder.path("model.gguf"));
    let written = folder.score("--kl-divergence-base base.dat").ppl();
    let read = against(&folder, "-m model.gguf").ends(0).says("less likely than the base file can record").json;
    assert!(number(&read, "/clamped_targets") > 0.0 && number(&read, "/base_ppl") < 0.99 * written);
    assert_eq!(number(&read, "/ppl"), written);
    folder.run(&format!("compare --base model.gguf {TEXT} --save-base saved")).ends(0);
    let saved = folder.run("compare --base saved model.gguf").ends(0).json;
    assert_eq!(["/base/ppl", "/models/0/ppl_ratio"].map(|pointer| number(&saved, pointer)), [written, 1.0]);
}

/// The lines from the header of the rows on: each with its digits and signs blanked, and its numbers.
fn tables(output: &str) -> Vec<(String, Vec<f64>)> {
    let digits = regex::Regex::new(r" *-?\d+\.\d+").unwrap();
    let line = |line: &str| {
        let numbers = digits.find_iter(line).map(|number| number.as_str().trim().parse().unwrap()).collect();
        (digits.replace_all(line, |found: &regex::Captures| "#".repeat(found[0].len())).into_owned(), numbers)
    };
    output[output.find("chunk    ").expect(output)..].trim_end().lines().map(line).collect()
}

#[test]
fn smollm2_matches_llama_cpp_and_each_reads_the_file_of_the_other() {
    let [Some(wiki), Some(models), Some(peer)] =
        ["GPERPLEXITY_WIKI", "GPERPLEXITY_SMOLLM2", "GPERPLEXITY_LLAMA_CPP"].map(outside)
    else {
        return;
    };
    let folder = Folder::with("tiny-qwen3-Q8_0.gguf");
    let file = |kind: &str| format!("{:?}", models.join(format!("smollm2-{kind}.gguf")));
    let (text, theirs) = (format!("-f {wiki:?} -c 128 --chunks 2"), format!("{:?}", peer.join("llama-perplexity")));
    let run = |program: &str, kind: &str, base: &str| {
        let line = format!("{program} -m {} {text} --kl-divergence-base {base}", file(kind));
        match base.ends_with("--kl-divergence") {
            true => folder.whole_output(&line, |output| output.contains("Same top p:")),
            false => folder.script(&line).ends(0).stdout,
        }
    };
    run(&theirs, "BF16", "theirs.dat");
    run("gperplexity", "BF16", "ours.dat");
    let direct =
        folder.run(&format!("compare --base {} {} {} {text}", file("BF16"), file("Q8_0"), file("Q4_K_M"))).ends(0).json;
    for (at, kind) in ["Q8_0", "Q4_K_M"].into_iter().enumerate() {
        let read = |program, base| tables(&run(program, kind, &format!("{base}.dat --kl-divergence")));
        let mean =
            |lines: &[(String, Vec<f64>)]| lines.iter().find(|line| line.0.starts_with("Mean    KLD")).unwrap().1[0];
        let (expected, ours) = (read(&theirs, "theirs"), read("gperplexity", "ours"));
        let others = [mean(&ours), mean(&read("gperplexity", "theirs")), mean(&read(&theirs, "ours"))];
        for found in others.into_iter().chain([number(&direct, &format!("/models/{at}/kld/mean"))]) {
            assert_near(found, mean(&expected), 0.01);
        }
        assert_eq!(
            Vec::from_iter(ours.iter().map(|line| &line.0)),
            Vec::from_iter(expected.iter().map(|line| &line.0))
        );
    }
    // With the same arithmetic, every number of the tables agrees.
    let [ours, expected] = ["gperplexity --precision f32", &format!("{theirs} -ctk f32 -ctv f32 -fa off")]
        .map(|program| tables(&run(program, "Q4_K_M", "theirs.dat --kl-divergence")));
    for ((line, ours), (_, expected)) in ours.iter().zip(&expected) {
        let unit = if line.contains("Δp") || line.ends_with('%') { 2e-3 } else { 2e-5 };
        let is_near = ours.iter().zip(expected).all(|(a, b)| (a - b).abs() <= unit + 1e-3 * b.abs());
        assert!(is_near, "{line}: {ours:?}, not {expected:?}");
    }
}
