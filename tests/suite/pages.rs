//! `--html` in a real browser, and `--markdown`, with markup in every name and token.

use std::process::Command;

use gperplexity::gguf::Value;
use regex::Regex;

use crate::binary::Folder;
use crate::compare::{TEXT, number, with_quants};
use crate::draft::Draft;
use crate::support::skip;

const MODEL: &str = "tiny-qwen3-Q8_0.gguf";
const MARKUP: &str = "</title></style>\"'><img src=x onerror=document.body.remove()>&amp;|*a*";
const FILE: &str = "<img src=y>|[a](b).gguf";

/// The page as Chromium has built it, after the checks that every page must pass. None without a browser.
fn in_browser(folder: &Folder, name: &str) -> Option<String> {
    let profile = format!("--user-data-dir={}", folder.path("profile").display());
    let flags = "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking \
                 --disable-component-update --disable-sync --enable-logging=stderr --dump-dom";
    // Chromium refuses to start as root with its sandbox.
    let as_root = (folder.script("id -u").stdout == "0\n").then_some("--no-sandbox");
    let mut command = Command::new("chromium");
    let Ok(output) = command.args(flags.split_whitespace()).arg(profile).args(as_root).arg(folder.path(name)).output()
    else {
        assert!(std::env::var_os("CI").is_none(), "chromium must be installed in CI");
        skip("chromium is not installed");
        return None;
    };
    let (page, log) = (String::from_utf8(output.stdout).unwrap(), String::from_utf8_lossy(&output.stderr).into_owned());
    // The console is where a blocked request or a bad attribute of a plot would show.
    assert!(output.status.success() && !log.contains(":CONSOLE"), "{log}");
    let ours = "html head meta link title style body header h1 h2 h3 p section div span table thead tbody tr th td pre \
                footer svg g line polyline circle rect text";
    for tag in Regex::new(r"<([a-z0-9]+)([^>]*)>").unwrap().captures_iter(&page) {
        assert!(ours.split_whitespace().any(|own| own == &tag[1]), "{}", &tag[0]);
        assert!(
            !["src=", "http:", "https:", " on", "NaN", "inf"].iter().any(|part| tag[2].contains(part)),
            "{}",
            &tag[0]
        );
    }
    assert!(page.contains("<footer>") && !page.contains("url("));
    Some(page)
}

#[track_caller]
fn assert_has(page: &str, parts: &[&str]) {
    parts.iter().for_each(|part| assert!(page.contains(part), "no {part:?} in:\n{page}"));
}

/// A base and a quant whose names hold markup, as does a token that their text is full of.
fn with_markup() -> Folder {
    let (folder, mut draft) = (with_quants(), Draft::of(MODEL));
    for (key, item) in [("tokenizer.ggml.tokens", Value::string(MARKUP)), ("tokenizer.ggml.token_type", Value::I32(4))]
    {
        let Some(Value::Array(kind, mut items)) = draft.metadata.value(key).cloned() else { panic!("no {key}") };
        // A control token, which no merge needs.
        let types: Vec<i64> = draft.metadata.required("tokenizer.ggml.token_type").unwrap();
        items[types.iter().position(|&kind| kind == 3).unwrap()] = item;
        draft.metadata.set(key, Value::Array(kind, items));
    }
    draft.metadata.set("general.name", Value::string(MARKUP));
    draft.save(&folder.path("model.gguf"));
    folder.write("text.txt", String::from_utf8(folder.read("text.txt")).unwrap().replace(" ", &format!(" {MARKUP}")));
    // The same function as before but for the disturbance, with values beyond F16 on the way.
    draft.change_values("blk.1.ffn_up.weight", |values| values.iter_mut().for_each(|value| *value *= 1e6));
    draft.change_values("blk.1.ffn_down.weight", |values| values.iter_mut().for_each(|value| *value *= 1.2e-6));
    draft.save(&folder.path(FILE));
    draft.change_values("blk.0.ffn_down.weight", |values| values[7] = f32::NAN);
    draft.save(&folder.path("damaged.gguf"));
    folder
}

#[test]
fn a_comparison_shows_its_plots_and_findings_and_markup_stays_text() {
    let folder = with_markup();
    let arguments = format!("compare --base model.gguf '{FILE}' damaged.gguf model.gguf {TEXT}");
    let run = folder.run(&format!("{arguments} --html page.html --markdown card.md")).ends(3);
    let kld = format!("{:.6}", number(&run.json, "/models/0/kld/mean"));

    let card = String::from_utf8(folder.read("card.md")).unwrap();
    assert_has(&card, &[&kld, "| model.gguf (base) |", "**damaged.gguf: the file is damaged.**", "noise floor"]);
    let rows: Vec<_> = card.lines().take_while(|line| line.starts_with('|')).collect();
    assert!(rows.len() == 6 && rows.iter().all(|row| row.matches('|').count() == 11), "{card}");
    assert!(!card.contains(['<', '[']), "{card}");

    let Some(page) = in_browser(&folder, "page.html") else { return };
    let shown = MARKUP.replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;");
    assert_has(&page, &[&kld, &format!("<h1>{shown}</h1>"), ">&lt;img src=y&gt;|[a](b).gguf</td>"]);
    assert_has(page.split_once("Worst tokens").unwrap().1, &[&shown[shown.len() - 20..]]);
    assert_has(&page, &["against size", "<circle", "Running perplexity", "<polyline", "by position"]);
    assert_has(&page, &["Weight error by layer and role", "<title>blk.1.ffn_up.weight (F32)"]);
    assert_has(
        &page,
        &["damaged.gguf: the file is damaged", "blk.0.ffn_down.weight", "values pass 65504", ", layer 1: "],
    );
}

#[test]
fn a_plain_run_has_a_page_with_its_result_or_its_verdict() {
    let folder = with_markup();
    let ppl = format!("{:.4} ± ", folder.score("--html good.html --markdown card.md").ppl());
    assert_has(&String::from_utf8(folder.read("card.md")).unwrap(), &["| model.gguf |", &ppl]);
    folder.score("-m damaged.gguf --html bad.html").ends(3);
    let before = folder.read("good.html");
    folder.score("-m missing.gguf --html good.html").ends(1);
    assert_eq!(folder.read("good.html"), before);
    assert_eq!(folder.score("--html /dev/full").says("No space left").json["status"], "error");

    let [Some(good), Some(bad)] = ["good.html", "bad.html"].map(|name| in_browser(&folder, name)) else { return };
    assert_has(&good, &[&ppl, "Running perplexity", "<polyline", "No damaged weights"]);
    assert_has(&bad, &["damaged.gguf: the file is damaged", "blk.0.ffn_down.weight"]);
    assert!(!bad.contains("No damaged weights"));
}

#[test]
fn a_diff_has_its_heat_maps() {
    let folder = with_markup();
    folder.run(&format!("diff model.gguf '{FILE}' {TEXT} --html page.html --markdown card.md")).ends(0);
    assert_has(&String::from_utf8(folder.read("card.md")).unwrap(), &["| ffn_down |", "SQNR"]);
    let Some(page) = in_browser(&folder, "page.html") else { return };
    assert_has(
        &page,
        &["Weight error by layer", "Estimated KL divergence by layer", "<title>blk.1.ffn_down.weight (F32)"],
    );
}
