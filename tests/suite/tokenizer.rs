//! Token ids against llama.cpp's: its test vectors, its ids for the standard text, and its `llama-tokenize`.

use std::path::Path;
use std::process::Command;

use gperplexity::gguf::{Metadata, ModelFile, Value, Writer};
use gperplexity::text;
use gperplexity::tokenizer::Tokenizer;
use sha2::{Digest, Sha256};

use crate::support::{model, outside};

fn vocabulary(folder: &Path, name: &str) -> Metadata {
    ModelFile::open(&folder.join(format!("ggml-vocab-{name}.gguf"))).unwrap().metadata
}

fn tiny(name: &str) -> Metadata {
    ModelFile::open(&model(name)).unwrap().metadata
}

fn numbers(text: &str) -> Vec<u32> {
    text.split(|c: char| !c.is_ascii_digit())
        .filter(|word| !word.is_empty())
        .map(|word| word.parse().unwrap())
        .collect()
}

#[test]
fn the_vectors_of_llama_cpp_match() {
    let Some(folder) = outside("GPERPLEXITY_VOCABS") else { return };
    let names = "qwen2 qwen35 llama-bpe deepseek-llm deepseek-coder gpt-2 starcoder llama-spm gemma-4 phi-3 mpt refact \
                 command-r";
    for name in names.split(' ') {
        let metadata = vocabulary(&folder, name);
        let tokenizer = Tokenizer::new(&metadata).unwrap();
        let read = |end| std::fs::read_to_string(folder.join(format!("ggml-vocab-{name}.gguf.{end}"))).unwrap();
        let (inputs, outputs) = (read("inp"), read("out"));
        let cases: Vec<_> = inputs.split_terminator("\n__ggml_vocab_test__\n").collect();
        assert!(cases.len() >= 45 && cases.len() == outputs.lines().count());
        for ((case, ids), line) in cases.iter().zip(tokenizer.encode_all(&cases, false).unwrap()).zip(outputs.lines()) {
            assert_eq!(ids, Vec::from_iter(tokenizer.bos().into_iter().chain(numbers(line))), "{name}: {case:?}");
        }
    }
}

#[test]
fn the_standard_text_gets_the_ids_of_llama_cpp() {
    let (Some(folder), Some(wiki)) = (outside("GPERPLEXITY_VOCABS"), outside("GPERPLEXITY_WIKI")) else { return };
    let text = text::read(&wiki).unwrap().bytes;
    for (name, count, hash) in [
        ("qwen2", 299079, "2103afdd560c8f9c"),
        ("qwen35", 299079, "2103afdd560c8f9c"),
        ("llama-bpe", 289078, "793f386ceb660517"),
        ("deepseek-llm", 305346, "8f10d381310ff4eb"),
        ("deepseek-coder", 333981, "8ce916c351151762"),
        ("gpt-2", 286220, "9a277ea51cc89c79"),
        ("starcoder", 355914, "1409b8f18601df63"),
        ("llama-spm", 335687, "f5dd3e72f588912b"),
        ("gemma-4", 295215, "c0d27c12b70f5062"),
    ] {
        let ids = Tokenizer::new(&vocabulary(&folder, name)).unwrap().encode(&text, false).unwrap();
        let found = format!("{:x}", Sha256::digest(Vec::from_iter(ids.iter().flat_map(|id| id.to_le_bytes()))));
        assert_eq!((ids.len(), &found[..16]), (count, hash), "{name}");
    }
}

#[test]
fn the_small_models_get_the_counts_and_sums_of_llama_cpp() {
    let Some(wiki) = outside("GPERPLEXITY_WIKI") else { return };
    let text = text::read_binary(&wiki).unwrap().bytes;
    for (name, count, sum) in [
        ("tiny-deepseek2-IQK.gguf", 438983, 232999856),
        ("tiny-qwen35moe-Q4_K_M.gguf", 444557, 226155815),
        ("tiny-lfm2moe-Q4_K_M.gguf", 439074, 233732424),
        ("tiny-deepseek2-lite-Q8_0.gguf", 513816, 186542844),
        ("tiny-qwen35-Q8_0.gguf", 516980, 182193426),
        ("tiny-lfm2-Q8_0.gguf", 514207, 187428781),
        ("tiny-qwen3-Q8_0.gguf", 516980, 182193426),
        ("tiny-qwen2-Q8_0.gguf", 516980, 182193426),
        ("tiny-gemma4-Q8_0.gguf", 534599, 245469361),
    ] {
        let ids = Tokenizer::new(&tiny(name)).unwrap().encode(&text, false).unwrap();
        assert_eq!((ids.len(), ids.iter().sum::<u32>()), (count, sum), "{name}");
    }
}

/// Seeded text from many scripts, with special tokens and bytes that are not UTF-8. It leaves out what llama.cpp's
/// releases disagree on: combining marks, `~` and overlong sequences.
fn mixed_text() -> Vec<u8> {
    let words = "the|The|HTTPServer|camelCase|'s|'LL|'ſ|n't| | | |  |    |\t|\n|\n\n|\r\n|7|42|123456|٣٤|½|.|,|?!|/|$|+=|\
                 (|\"|’|—|é|Über|naïve|Привет|ΑΘΗΝΑ|日本語|かなカナ|한국어|，|。|ไทย|😀|\u{a0}|\u{3000}|\u{2003}|▁|\u{1}|\u{4}|\
                 <s>|</s>|<unk>|<bos>|<think>|<fim_prefix>|[PAD151646]|> </";
    let mut parts: Vec<&[u8]> = words.split('|').map(str::as_bytes).collect();
    parts.extend([&b"\xff"[..], b"\xe6\x97 ", b"\xed\xa0\x80", b"\xc3 ", b"<|im_end|>", b"<|endoftext|>", b"<|end|>"]);
    let mut state = 1u32;
    let mut draw = || {
        state = state.wrapping_mul(1_664_525).wrapping_add(1_013_904_223);
        parts[(state >> 16) as usize % parts.len()]
    };
    (0..3000).flat_map(|_| draw()).copied().collect()
}

fn assert_same_as_llama_tokenize(programs: &Path, metadata: &Metadata, parse_special: bool, label: &str) {
    let folder = tempfile::tempdir().unwrap();
    let (file, input, text) = (folder.path().join("vocabulary.gguf"), folder.path().join("text"), mixed_text());
    Writer::new(std::io::BufWriter::new(std::fs::File::create(&file).unwrap()), metadata, &[])
        .unwrap()
        .finish()
        .unwrap();
    std::fs::write(&input, &text).unwrap();
    let mut command = Command::new(programs.join("llama-tokenize"));
    command.args(["--ids", "--no-escape", "--log-disable"]).args((!parse_special).then_some("--no-parse-special"));
    let output = command.arg("-m").arg(file).arg("-f").arg(input).output().unwrap();
    assert!(output.status.success(), "{label}: {}", String::from_utf8_lossy(&output.stderr));
    let tokenizer = Tokenizer::new(metadata).unwrap();
    let expected = numbers(&String::from_utf8_lossy(&output.stdout));
    let found = tokenizer.encode(&text, parse_special).unwrap();
    let at = found.iter().zip(&expected).take_while(|(a, b)| a == b).count();
    let show = |ids: &[u32]| {
        Vec::from_iter(ids[at..].iter().take(6).map(|&id| tokenizer.piece(id).escape_ascii().to_string()))
    };
    assert!(found == expected, "{label}, token {at}: {:?} should be {:?}", show(&found), show(&expected));
}

#[test]
fn every_pre_tokenizer_splits_as_llama_tokenize_does() {
    let (Some(folder), Some(programs)) = (outside("GPERPLEXITY_VOCABS"), outside("GPERPLEXITY_LLAMA_CPP")) else {
        return;
    };
    let mut metadata = vocabulary(&folder, "llama-bpe");
    for pre in
        "qwen2 qwen35 lfm2 dbrx deepseek-v3 deepseek-llm deepseek-coder kimi-k2 tekken gpt-4o smollm gpt-2 default"
            .split(' ')
    {
        metadata.set("tokenizer.ggml.pre", Value::string(pre));
        assert_same_as_llama_tokenize(&programs, &metadata, false, pre);
    }
}

#[test]
fn special_tokens_and_invalid_bytes_go_as_in_llama_tokenize() {
    let (Some(folder), Some(programs)) = (outside("GPERPLEXITY_VOCABS"), outside("GPERPLEXITY_LLAMA_CPP")) else {
        return;
    };
    for name in ["llama-spm", "phi-3", "mpt", "starcoder", "gemma-4"] {
        let metadata = vocabulary(&folder, name);
        for parse_special in [false, true] {
            assert_same_as_llama_tokenize(&programs, &metadata, parse_special, &format!("{name} {parse_special}"));
        }
    }
}

/// A byte-level vocabulary in which `user` are user-defined tokens, numbered after `plain`.
fn made_up(plain: &[&str], user: &[&str], merges: &[&str]) -> Metadata {
    let strings = |items: &[&str]| Value::Array(8, items.iter().map(|item| Value::string(item)).collect());
    let kinds = plain.iter().map(|_| Value::I32(1)).chain(user.iter().map(|_| Value::I32(4)));
    Metadata::from_iter([
        ("tokenizer.ggml.model", Value::string("gpt2")),
        ("tokenizer.ggml.pre", Value::string("gpt-2")),
        ("tokenizer.ggml.tokens", strings(&[plain, user].concat())),
        ("tokenizer.ggml.token_type", Value::Array(5, kinds.collect())),
        ("tokenizer.ggml.merges", strings(merges)),
    ])
}

#[test]
fn odd_vocabularies_follow_the_rules_of_llama_cpp() {
    let encode =
        |metadata: Metadata, text: &str| Tokenizer::new(&metadata).unwrap().encode(text.as_bytes(), false).unwrap();
    let letters = ["a", "b", "c", "ab", "bc"];
    assert_eq!(encode(made_up(&letters, &[], &["a b", "b c", "a b"]), "abc"), [3, 2], "the first of two merges counts");
    assert_eq!(encode(made_up(&letters, &[], &["a b"]), "azb"), [0, 1], "a byte without a token still separates");
    assert_eq!(encode(made_up(&letters, &[], &["c a", "a b"]), "cab"), [2, 0, 1], "a merge without a token applies");
    assert_eq!(encode(made_up(&letters, &["ca", "abb"], &[]), "cabb"), [2, 6], "the longer special token wins");
    assert_eq!(encode(made_up(&letters, &[], &[]), ""), [0u32; 0]);
    let mut glm = made_up(&letters, &[], &[]);
    glm.set("tokenizer.ggml.pre", Value::string("glm4"));
    assert_eq!(encode(glm, "bc"), [4], "a whole word needs no merge");
}

#[test]
fn the_first_ids_are_those_of_the_whole_text() {
    let text = mixed_text();
    // The last vocabulary has no token for most words.
    for metadata in [tiny("tiny-lfm2-Q8_0.gguf"), tiny("tiny-gemma4-Q8_0.gguf"), made_up(&["e"], &["<s>"], &[])] {
        let tokenizer = Tokenizer::new(&metadata).unwrap();
        let all = tokenizer.encode(&text, true).unwrap();
        for count in [0, 1, 2, 100, all.len(), all.len() + 1, usize::MAX] {
            assert_eq!(tokenizer.encode_first(&text, true, count).unwrap(), all[..count.min(all.len())]);
        }
    }
}

#[test]
fn pieces_spell_the_text_again() {
    let text = "Naïve  text,\n\n日本語 😀 <b>";
    for name in ["tiny-qwen3-Q8_0.gguf", "tiny-gemma4-Q8_0.gguf"] {
        let metadata = tiny(name);
        let tokenizer = Tokenizer::new(&metadata).unwrap();
        let ids = tokenizer.encode(text.as_bytes(), false).unwrap();
        let pieces = ids.iter().skip(usize::from(tokenizer.bos().is_some())).flat_map(|&id| tokenizer.piece(id));
        assert_eq!(Vec::from_iter(pieces), text.as_bytes());
    }
}

#[test]
fn control_tokens_are_found_and_parsed_on_request() {
    let metadata = tiny("tiny-gemma4-Q8_0.gguf");
    let tokenizer = Tokenizer::new(&metadata).unwrap();
    assert_eq!(tokenizer.control_tokens_in(b"<bos> a <unk> <bos>"), [("<bos>".to_string(), 2)]);
    assert_eq!(tokenizer.encode(b"<bos>", true).unwrap(), [2, 2]);
    assert!(!tokenizer.encode(b"<bos>", false).unwrap()[1..].contains(&2));
}

#[test]
fn settings_that_cannot_be_honoured_are_refused() {
    for (key, value, expected) in [
        ("pre", Value::string("novel"), "unknown pre-tokenizer \"novel\""),
        ("model", Value::string("bert"), "tokenizer \"bert\" is not supported"),
        ("add_eos_token", Value::Bool(true), "--override-kv tokenizer.ggml.add_eos_token=bool:false"),
        ("add_bos_token", Value::Bool(true), "no valid bos_token_id"),
        ("token_type", Value::Array(5, [].into()), "only 0 token types"),
        ("tokens", Value::Array(8, vec![Value::string("a"); 2].into()), "tokens 0 and 1 are both \"a\""),
    ] {
        let mut metadata = made_up(&["a", "b"], &[], &[]);
        metadata.set(&format!("tokenizer.ggml.{key}"), value);
        let message = Tokenizer::new(&metadata).err().unwrap().to_string();
        assert!(message.contains(expected), "{message}");
    }
}
