//! Files and texts that are not what the user thinks: each gets the clean result, or an error that names the cause.

use gperplexity::gguf::Value;

use crate::binary::Folder;
use crate::draft::Draft;

const MODEL: &str = "tiny-qwen3-Q8_0.gguf";

#[test]
fn a_missing_cut_or_foreign_file_is_called_what_it_is() {
    let folder = Folder::with(MODEL);
    let model = folder.read("model.gguf");
    folder.write("cut.gguf", &model[..200_000]);
    folder.write("header.gguf", &model[..100]);
    folder.write("empty.gguf", "");
    folder.write("page.gguf", "<!DOCTYPE html>\n<html><body>Please log in</body></html>");
    folder.write("pointer.gguf", "version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n");
    let cut = format!("200000 of {} bytes", model.len());
    for (name, cause) in [
        ("absent.gguf", "No such file"),
        ("cut.gguf", &cut),
        ("header.gguf", "cut short"),
        ("empty.gguf", "empty"),
        ("page.gguf", "HTML"),
        ("pointer.gguf", "Git LFS"),
        ("text.txt", "not a GGUF file"),
        (".", "not a regular file"),
    ] {
        let run = folder.score(&format!("-m {name}")).ends(1).says(name).says(cause);
        assert_eq!((&run.json["status"], &run.json["format"]), (&"error".into(), &1.into()));
        assert!(run.json["message"].as_str().unwrap().contains(cause));
    }
}

#[test]
fn a_header_that_cannot_run_is_refused() {
    let folder = Folder::with(MODEL);
    let refused = |change: fn(&mut Draft)| {
        let mut draft = Draft::of(MODEL);
        change(&mut draft);
        draft.save(&folder.path("model.gguf"));
        folder.score("").ends(1)
    };
    refused(|draft| draft.tensors.retain(|(layout, _)| layout.name != "blk.1.ffn_up.weight"))
        .says("blk.1.ffn_up.weight");
    refused(|draft| draft.tensor("blk.0.ffn_up.weight").0.dims.reverse()).says("blk.0.ffn_up.weight").says("shape");
    refused(|draft| drop(draft.metadata.set("general.architecture", Value::string("mamba")))).says("\"mamba\"");
    refused(|draft| drop(draft.metadata.set("tokenizer.ggml.pre", Value::string("novel")))).says("novel");

    let mut bytes = std::fs::read(crate::support::model(MODEL)).unwrap();
    let name = b"blk.0.ffn_up.weight";
    let type_at = bytes.windows(name.len()).position(|window| window == name).unwrap() + name.len() + 4 + 2 * 8;
    bytes[type_at..type_at + 4].copy_from_slice(&9999u32.to_le_bytes());
    folder.write("model.gguf", bytes);
    folder.score("").ends(1).says("blk.0.ffn_up.weight: unknown type 9999");
}

#[test]
fn a_key_or_tensor_that_could_change_the_result_is_refused_by_name() {
    let folder = Folder::with(MODEL);
    let with = |key: &str, value: Value, flags: &str| {
        let mut draft = Draft::of(MODEL);
        draft.metadata.set(key, value);
        draft.save(&folder.path("changed.gguf"));
        folder.score(&format!("-m changed.gguf {flags}"))
    };
    for (key, value) in [
        ("prism.hadamard.version", Value::U32(1)),
        ("qwen3.attention.causal", Value::Bool(false)),
        ("qwen3.rope.scaling.type", Value::string("longrope")),
        ("qwen3.logit_scale", Value::F32(0.5)),
        ("qwen3.rope.scaling.alpha", Value::F32(1000.0)),
    ] {
        with(key, value, "").ends(1).says(key);
    }
    let plain = folder.score("").ppl();
    for key in ["general.novel", "qwen3.vision.block_count", "qwen3.image_token_id", "qwen3.logit_scale"] {
        assert_eq!(with(key, Value::U32(1), "").ppl(), plain);
    }
    with("qwen3.novel", Value::U32(1), "").ends(1).says("--override-kv 'qwen3.novel=bool:false'");
    assert_eq!(with("qwen3.novel", Value::U32(1), "--override-kv qwen3.novel=bool:false").ppl(), plain);

    for name in ["blk.0.attn_sinks.weight", "blk.0.attn_norm.bias", "blk.9.attn_q.scale"] {
        let mut draft = Draft::of(MODEL);
        draft.add(name, &[1], |_| 2.0);
        draft.save(&folder.path("changed.gguf"));
        folder.score("-m changed.gguf").ends(1).says(name);
    }
}

#[test]
fn any_shard_names_the_model_and_all_missing_ones_are_listed() {
    let folder = Folder::with(MODEL);
    Draft::of(MODEL).save_shards(&folder.path("part"), 4);
    let whole = folder.score("").ppl();
    for index in [1, 3] {
        assert_eq!(folder.score(&format!("-m part-0000{index}-of-00004.gguf")).ppl(), whole);
    }
    for index in [2, 4] {
        std::fs::remove_file(folder.path(&format!("part-0000{index}-of-00004.gguf"))).unwrap();
    }
    let run = folder.score("-m part-00001-of-00004.gguf").ends(1);
    run.says("part-00002-of-00004.gguf").says("part-00004-of-00004.gguf");
}

#[test]
fn nothing_to_score_is_refused_with_the_context_that_would_work() {
    let folder = Folder::with(MODEL);
    folder.write("short.txt", &folder.read("text.txt")[..600]);
    folder.write("empty.txt", "");
    let run = folder.run("-m model.gguf -f short.txt").ends(1).says("needs 1024");
    let advised: usize = run.stderr.split("or -c ").nth(1).unwrap().split(' ').next().unwrap().parse().unwrap();
    folder.run(&format!("-m model.gguf -f short.txt -c {advised}")).ends(0);
    folder.run(&format!("-m model.gguf -f short.txt -c {}", advised + 1)).ends(1);
    folder.score("-f empty.txt").ends(1).says("use a longer text");
    folder.score("-f absent.txt").ends(1).says("absent.txt");
    folder.run("-m model.gguf").ends(2).says("-f");
    folder.score("--chunks 0").ends(2).says("nothing to score");
    folder.score("-c 0").ends(2).says("-c must be");
    folder.score("--first-chunk 9999").ends(1).says("the text has only");
}

#[test]
fn how_a_text_was_saved_does_not_change_its_perplexity() {
    let folder = Folder::with(MODEL);
    let text = String::from_utf8(folder.read("text.txt")).unwrap();
    let clean = folder.score("--chunks 12").ends(0).json;
    let utf16 = format!("\u{feff}{text}").encode_utf16().flat_map(u16::to_le_bytes).collect();
    let crlf = text.replace('\n', "\r\n").into_bytes();
    let cr = (text.replace('\n', "\r").into_bytes(), "CR line ends");
    for (saved, note) in [(crlf, "CRLF"), cr, (format!("\u{feff}{text}").into(), "byte-order mark"), (utf16, "UTF-16")]
    {
        folder.write("saved.txt", saved);
        let run = folder.score("--chunks 12 -f saved.txt").ends(0).says(note);
        assert_eq!((&run.json["ppl"], &run.json["text_hash"]), (&clean["ppl"], &clean["text_hash"]));
        assert_ne!(folder.score("--chunks 12 -bf saved.txt").ends(0).json["tokens_hash"], clean["tokens_hash"]);
    }
    for invalid in [&b"\xff\xfe\xc3"[..], b"\xf7\xbf\xbf\xbf"] {
        folder.write("saved.txt", [&text.as_bytes()[..400], invalid, &text.as_bytes()[400..]].concat());
        folder.score("-f saved.txt").ends(1).says("offset 400");
    }
    let piped =
        folder.script("cat text.txt | gperplexity -m model.gguf -f /dev/stdin -c 64 --chunks 12 --json out.json");
    assert_eq!(piped.ends(0).json["ppl"], clean["ppl"]);
}

#[test]
fn the_standard_text_is_recognised() {
    let Some(wiki) = crate::support::outside("GPERPLEXITY_WIKI") else { return };
    Folder::with(MODEL).score(&format!("-f '{}'", wiki.display())).ends(0).says("the standard wiki.test.raw");
}

#[test]
fn whatever_changes_the_tokens_shows_in_the_log() {
    let folder = Folder::with(MODEL);
    let hash = |flags: &str| {
        let run = folder.score(flags).ends(0);
        let hash = run.json["tokens_hash"].as_str().unwrap().to_owned();
        run.says(&hash[..16]);
        hash
    };
    let text = String::from_utf8(folder.read("text.txt")).unwrap();
    folder.write("escaped.txt", text.replace(". ", r".\n "));
    folder.write("expanded.txt", text.replace(". ", ".\n "));
    assert_eq!(hash("-f escaped.txt -e"), hash("-f expanded.txt"));
    assert_ne!(hash("-f escaped.txt"), hash("-f expanded.txt"));
    assert_eq!(hash("-f escaped.txt -e --no-escape"), hash("-f escaped.txt"));
    assert_eq!(hash("-p \"$(cat text.txt)\""), hash(""));

    let bos = "--override-kv tokenizer.ggml.add_bos_token=bool";
    assert_ne!(hash(&format!("{bos}:true")), hash(&format!("{bos}:false")));
    folder.score(&format!("{bos}:false")).says("no BOS");

    let metadata = Draft::of(MODEL).metadata;
    let kinds: Vec<u32> = metadata.required("tokenizer.ggml.token_type").unwrap();
    let tokens: Vec<&str> = metadata.required("tokenizer.ggml.tokens").unwrap();
    let control = tokens[kinds.iter().position(|&kind| kind == 3).unwrap()];
    folder.write("chat.txt", format!("Hello{control}{text}"));
    folder.score("-f chat.txt").says(control).says("--parse-special");
    assert_ne!(hash("-f chat.txt --parse-special"), hash("-f chat.txt"));
}

#[test]
fn names_from_a_file_cannot_steer_the_terminal() {
    let folder = Folder::with(MODEL);
    let mut draft = Draft::of(MODEL);
    draft.metadata.set("general.name", Value::string("\x1b[2J\rFinal estimate: PPL = 1"));
    draft.save(&folder.path("model.gguf"));
    assert!(!folder.score("").ends(0).stderr.contains(['\x1b', '\r']));
    draft.tensor("blk.0.ffn_up.weight").0.name = "\x1b]0;title\x07".into();
    draft.tensor("blk.0.ffn_gate.weight").0.name = "\x1b]0;title\x07".into();
    draft.save(&folder.path("model.gguf"));
    folder.score("").ends(1).says(r"\u{1b}]0;title\u{7}");
}

/// Context times vocabulary passes 2^31 here, and the logits alone would take 8 GiB.
#[test]
fn logits_are_never_held() {
    let folder = Folder::with(MODEL);
    let mut draft = Draft::of(MODEL);
    for (layout, bytes) in &mut draft.tensors {
        if ["token_embd.weight", "output.weight"].contains(&&*layout.name) {
            layout.dims[1] = 262_144;
            *bytes = bytes.iter().copied().cycle().take(layout.size()).collect();
        }
    }
    for (key, kind, filler) in
        [("tokenizer.ggml.tokens", 8, Value::string("")), ("tokenizer.ggml.token_type", 5, Value::I32(5))]
    {
        let Some(Value::Array(_, own)) = draft.metadata.value(key) else { panic!("no {key}") };
        let items = own.iter().cloned().chain(std::iter::repeat(filler)).take(262_144).collect();
        draft.metadata.set(key, Value::Array(kind, items));
    }
    draft.save(&folder.path("model.gguf"));
    folder.write("long.txt", folder.read("text.txt").repeat(12));
    let flags = "-f long.txt -c 16384 --chunks 1 --virtual-devices";
    assert!(folder.score(&format!("{flags} 1:512")).ppl().is_finite());
    folder.score(&format!("{flags} 1:1")).ends(1).says("CUDA0");
}
