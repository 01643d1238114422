//! Input past each stated limit is refused by name, under a cap on memory that obeying it would break.

use gperplexity::gguf::Value;

use crate::binary::{Folder, Run};
use crate::draft::Draft;

const MODEL: &str = "tiny-qwen3-Q8_0.gguf";

/// With 256 MiB for all that is not a mapped file, and ten seconds of CPU time.
fn capped(folder: &Folder, arguments: &str) -> Run {
    folder.script(&format!("ulimit -d 262144 -t 10; RAYON_NUM_THREADS=2 gperplexity {arguments} -t 2"))
}

fn number(count: u64) -> Vec<u8> {
    count.to_le_bytes().into()
}

/// A name, and the type or rank that follows it.
fn entry(name: &str, kind: u32) -> Vec<u8> {
    [&number(name.len() as u64), name.as_bytes(), &kind.to_le_bytes()].concat()
}

fn header(tensors: u64, keys: u64, rest: &[&[u8]]) -> Vec<u8> {
    [&b"GGUF\x03\0\0\0"[..], &number(tensors), &number(keys), &rest.concat()].concat()
}

#[test]
fn a_header_past_a_limit_is_refused() {
    let folder = Folder::with(MODEL);
    let array = |name, kind: u32, items| [entry(name, 9), kind.to_le_bytes().into(), number(items)].concat();
    let count = |name, count: u32| [entry(name, 4), count.to_le_bytes().into()].concat();
    let tensor =
        |dims: &[u64]| [entry("t", dims.len() as u32), dims.iter().flat_map(|&dim| number(dim)).collect()].concat();
    for (bytes, message) in [
        (header((1 << 18) + 1, 0, &[]), "262145 tensors at byte 8; the limit is 262144"),
        (header(0, u64::MAX, &[]), "keys at byte 16; the limit is 16384"),
        (header(0, 1, &[&number(1025)]), "1025 bytes in a name"),
        (header(0, 1, &[&entry("k", 8), &number(1 << 30)]), "bytes in a string at byte 37; the limit is 134217728"),
        (header(0, 2, &[&entry("j", 8), &number(1), b"x", &entry("k", 8), &number(1 << 27)]), "for the whole file"),
        (header(0, 1, &[&array("k", 0, 1 << 30)]), "array items at byte 41; the limit is 4194304"),
        (header(0, 2, &[&array("j", 0, 1), b"x", &array("k", 0, 1 << 22)]), "for the whole file"),
        (header(0, 1, &[&array("k", 9, 1)]), "arrays of arrays"),
        (header(0, 1, &[&count("general.alignment", 1 << 31)]), "the limit is 16777216"),
        (header(0, 1, &[&count("split.count", 16_385)]), "16385 shards; the limit is 16384"),
        (header(1, 0, &[&tensor(&[1; 5])]), "5 dimensions; the limit is 4"),
        (header(1, 0, &[&tensor(&[1 << 32])]), "2^31 a dimension"),
        (header(1, 0, &[&tensor(&[1 << 31; 4])]), "2^44 values"),
    ] {
        // Zeros are valid items and bytes, so the end of the file refuses nothing.
        folder.write("model.gguf", bytes);
        std::fs::File::options().write(true).open(folder.path("model.gguf")).unwrap().set_len(1 << 31).unwrap();
        capped(&folder, "check model.gguf").ends(1).says(message);
    }
}

#[test]
fn the_most_array_items_fit_under_the_cap() {
    let folder = Folder::with(MODEL);
    folder.write("model.gguf", header(0, 1, &[&entry("k", 9), &[0; 4], &number(1 << 22), &vec![0; 1 << 22]]));
    capped(&folder, "check model.gguf").ends(1).says("holds no tensors");
}

#[test]
fn layers_that_share_their_tensors_are_not_without_end() {
    let (folder, mut draft) = (Folder::with(MODEL), Draft::of(MODEL));
    draft.tensors.iter_mut().for_each(|(layout, _)| layout.name = layout.name.replace("blk.0.", ""));
    draft.metadata.set("qwen3.block_count", Value::U32(u32::MAX));
    draft.save(&folder.path("model.gguf"));
    capped(&folder, "-m model.gguf -f text.txt").ends(1).says("4294967295 layers; the limit is 4096");
}

#[test]
fn many_missing_shards_make_a_short_message() {
    let (folder, mut draft) = (Folder::with(MODEL), Draft::of(MODEL));
    draft.metadata.set("split.count", Value::U16(16_384));
    draft.save(&folder.path("m-00001-of-16384.gguf"));
    let run = capped(&folder, "check m-00001-of-16384.gguf").ends(1);
    run.says("missing 16383 of its 16384 shards: m-00002-of-16384.gguf to m-16384-of-16384.gguf\n");
}

#[test]
fn a_command_line_past_a_limit_is_refused() {
    let folder = Folder::with(MODEL);
    for (flags, status, message) in [
        ("-c 4194305", 2, "-c must be from 3 to 4194304"),
        ("-c 4194304", 1, "use a longer text"),
        ("-tb 1025", 2, "the limit is 1024"),
        ("--virtual-devices 257", 2, "from 1 to 256"),
        (&format!("-ot {}=CPU", "a".repeat(1 << 16)), 2, "the limit is 65536"),
        ("-ot '((a{999}){999}){999}=CPU'", 2, "is bad"),
        (&format!("-ot '{}{}=CPU'", "(".repeat(30_000), ")".repeat(30_000)), 2, "is bad"),
        (r"-ot '((.*)*)*(?!b)\2\1x=CPU'", 1, "backtrack"),
    ] {
        capped(&folder, &format!("-m model.gguf -f text.txt -c 64 {flags}")).ends(status).says(message);
    }
    folder.script("mkfifo pipe.gguf; gperplexity check pipe.gguf").ends(1).says("not a regular file");
}
