//! `-hf`, against a stand-in for Hugging Face that each test starts on the loopback address.

use std::io::{BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::{Arc, Mutex};

use gperplexity::gguf::shard_name;
use serde_json::json;
use sha2::{Digest, Sha256};
use tempfile::TempDir;

use crate::binary::{Folder, PROGRAM};
use crate::draft::Draft;
use crate::support::model;

const REPOSITORY: &str = "owner/tiny-GGUF";

#[derive(Default)]
struct State {
    files: Vec<(String, Vec<u8>)>,
    commit: usize,
    token: Option<&'static str>,
    token_left_the_hub: bool,
    /// What happens to the next download.
    mishap: Option<Mishap>,
    down: bool,
    requests: usize,
    /// Each download's file and first byte.
    downloads: Vec<(String, usize)>,
}

enum Mishap {
    Cut,
    Flip,
}

struct Hub {
    address: String,
    state: Arc<Mutex<State>>,
    home: TempDir,
}

impl Hub {
    fn start(files: Vec<(String, Vec<u8>)>) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let state = Arc::new(Mutex::new(State { files, ..State::default() }));
        let hub = Self {
            address: format!("http://{}", listener.local_addr().unwrap()),
            state,
            home: TempDir::new().unwrap(),
        };
        let state = hub.state.clone();
        std::thread::spawn(move || {
            listener.incoming().for_each(|stream| serve(stream.unwrap(), &mut state.lock().unwrap()))
        });
        hub
    }

    fn state(&self) -> std::sync::MutexGuard<'_, State> {
        self.state.lock().unwrap()
    }

    /// The result lines, or the errors.
    fn run(&self, arguments: &[&str]) -> Result<String, String> {
        let mut command = std::process::Command::new(PROGRAM);
        command.env_clear().env("HF_ENDPOINT", &self.address).env("HF_HOME", self.home.path());
        command.args(["-dev", "none", "-c", "64", "--chunks", "1", "-f"]).arg(model("sample.txt"));
        let output = command.args(arguments).output().unwrap();
        let text = |bytes| String::from_utf8(bytes).unwrap();
        if output.status.success() { Ok(text(output.stdout)) } else { Err(text(output.stderr)) }
    }

    fn get(&self, quant: &str, more: &[&str]) -> Result<String, String> {
        self.run(&[&["-hf", &format!("{REPOSITORY}{quant}")], more].concat())
    }

    fn local(&self, name: &str) -> Result<String, String> {
        Ok(self.run(&["-m", model(name).to_str().unwrap()]).unwrap())
    }
}

/// As on the real hub, a file's address redirects to a store on another host, here `localhost`.
fn serve(mut stream: TcpStream, state: &mut State) {
    let lines: Vec<_> =
        BufReader::new(&stream).lines().map(Result::unwrap).take_while(|line| !line.is_empty()).collect();
    let header = |start: &str| lines.iter().find_map(|line| Some(line.to_lowercase().strip_prefix(start)?.to_owned()));
    let (path, commit) = (lines[0].split(' ').nth(1).unwrap().replace("%20", " "), format!("{:040x}", state.commit));
    let (port, token) = (stream.local_addr().unwrap().port(), header("authorization: bearer "));
    let mut answer = |status: &str, headers: &str, length: usize, body: &[u8]| {
        let head = format!("HTTP/1.1 {status}\r\n{headers}Content-Length: {length}\r\nConnection: close\r\n\r\n");
        let _ = stream.write_all(&[head.as_bytes(), body].concat());
    };
    state.requests += 1;
    let file = state.files.iter().position(|(name, _)| path == format!("/{REPOSITORY}/resolve/{commit}/{name}"));
    if state.down {
        answer("503 Service Unavailable", "", 0, b"");
    } else if let Some(index) = path.strip_prefix("/store/") {
        state.token_left_the_hub |= token.is_some();
        let (name, bytes) = &state.files[index.parse::<usize>().unwrap()];
        let first = header("range: bytes=").map_or(0, |range| range.trim_end_matches('-').parse().unwrap());
        state.downloads.push((name.clone(), first));
        let (mut body, status) = (bytes[first..].to_vec(), if first > 0 { "206 Partial Content" } else { "200 OK" });
        match state.mishap.take() {
            Some(Mishap::Cut) => body.truncate(bytes.len() / 2),
            Some(Mishap::Flip) => *body.last_mut().unwrap() ^= 1,
            None => {}
        }
        answer(status, "", bytes.len() - first, &body);
    } else if state.token.is_some() && state.token != token.as_deref() {
        answer("401 Unauthorized", "", 0, b"");
    } else if let Some(rest) = path.split_once("old-name").map(|(before, after)| format!("{before}tiny-GGUF{after}")) {
        answer("307 Temporary Redirect", &format!("Location: {rest}\r\n"), 0, b"");
    } else if path == format!("/api/models/{REPOSITORY}/revision/main") {
        let siblings: Vec<_> = state.files.iter().map(|(name, _)| json!({ "rfilename": name })).collect();
        let body = json!({ "sha": commit, "siblings": siblings }).to_string();
        answer("200 OK", "", body.len(), body.as_bytes());
    } else if let Some(index) = file {
        let (tag, size) = (Sha256::digest(&state.files[index].1), state.files[index].1.len());
        let linked = format!("X-Linked-Etag: \"{tag:x}\"\r\nX-Linked-Size: {size}\r\n");
        answer("302 Found", &format!("{linked}Location: http://localhost:{port}/store/{index}\r\n"), 0, b"");
    } else {
        answer("404 Not Found", "", 0, b"");
    }
}

fn whole(name: &str, source: &str) -> (String, Vec<u8>) {
    (name.into(), std::fs::read(model(source)).unwrap())
}

fn in_two_shards(folder: &str, prefix: &str, source: &str) -> Vec<(String, Vec<u8>)> {
    let scratch = Folder::with(source);
    Draft::of(source).save_shards(&scratch.path(prefix), 2);
    [0, 1]
        .map(|index| shard_name(prefix, index, 2))
        .map(|name| (format!("{folder}/{name}"), scratch.read(&name)))
        .into()
}

const QWEN2: &str = "tiny-qwen2-Q8_0.gguf";
const QWEN3: &str = "tiny-qwen3-Q8_0.gguf";

#[test]
fn shards_are_downloaded_once_and_then_serve_offline() {
    let mut files = in_two_shards("Q8_0", "tiny-Q8_0", QWEN3);
    files.push(whole("tiny-Q4_K_M.gguf", QWEN2));
    let hub = Hub::start(files);
    let expected = hub.local(QWEN3);
    assert!(hub.get(":Q8_0", &["--offline"]).unwrap_err().contains("not in the cache"));
    assert_eq!(hub.state().requests, 0);
    assert_eq!(hub.get(":q8_0", &[]), expected);
    let snapshot = hub.home.path().join("hub/models--owner--tiny-GGUF/snapshots").join("0".repeat(40));
    assert!(snapshot.join("Q8_0/tiny-Q8_0-00002-of-00002.gguf").exists());

    hub.state().commit += 1;
    assert_eq!(hub.get("", &["-hff", "Q8_0/tiny-Q8_0-00002-of-00002.gguf"]), expected);
    assert_eq!(hub.state().downloads.len(), 2, "a commit that leaves the files alone costs no download");

    hub.state().commit += 1;
    assert_eq!(hub.get("", &[]), hub.local(QWEN2));
    let requests = hub.state().requests;
    assert_eq!(hub.get(":Q8_0", &["--offline"]), expected, "an earlier snapshot has it");
    assert_eq!(hub.state().requests, requests);
    hub.state().down = true;
    assert_eq!(hub.get(":Q8_0", &[]), expected);
}

#[test]
fn a_broken_download_resumes_and_a_replaced_file_is_fetched_again() {
    let hub = Hub::start(vec![whole("tiny.gguf", QWEN3)]);
    hub.state().mishap = Some(Mishap::Flip);
    assert!(hub.get("", &[]).unwrap_err().contains("checksum"));
    hub.state().downloads.clear();
    hub.state().mishap = Some(Mishap::Cut);
    assert_eq!(hub.get("", &[]), hub.local(QWEN3));
    let half = hub.state().files[0].1.len() / 2;
    assert_eq!(hub.state().downloads, [("tiny.gguf".into(), 0), ("tiny.gguf".into(), half)]);
    hub.state().files[0] = whole("tiny 2.gguf", QWEN2);
    hub.state().commit += 1;
    assert_eq!(hub.get("", &[]), hub.local(QWEN2));
}

#[test]
fn a_private_repository_needs_its_token() {
    let hub = Hub::start(vec![
        whole("tiny-F16.gguf", QWEN3),
        whole("tiny-BF16.gguf", QWEN2),
        whole("mmproj-F16.gguf", QWEN2),
    ]);
    hub.state().token = Some("made-up");
    let message = hub.get(":F16", &["-hft", "wrong-token"]).unwrap_err();
    assert!(message.contains("401") && message.contains("HF_TOKEN") && !message.contains("wrong-token"), "{message}");
    assert_eq!(hub.get(":F16", &["-hft", "made-up"]), hub.local(QWEN3));
    std::fs::write(hub.home.path().join("token"), "made-up\n").unwrap();
    assert_eq!(hub.run(&["-hf", "owner/old-name:BF16"]), hub.local(QWEN2));
    assert!(!hub.state().token_left_the_hub);
}

#[test]
fn an_unclear_choice_is_an_error_that_lists_the_files() {
    let names = ["a-Q4_K_M.gguf", "b-Q4_K_M.gguf", "a-Q6_K-00001-of-00002.gguf", "README.md"];
    let hub = Hub::start(names.map(|name| (name.into(), vec![0; 8])).into());
    for (quant, expected) in [
        ("", "choose one with -hff FILE:\n  a-Q4_K_M.gguf\n  b-Q4_K_M.gguf"),
        (":Q4_K", "no model fits \"Q4_K\"; its GGUF files are:\n  a-Q4_K_M.gguf"),
        (":Q6_K", "1 of 2 shards are missing:\n  a-Q6_K-00002-of-00002.gguf"),
        ("-misspelt", "404"),
        ("/tree/main", "-hf takes OWNER/NAME"),
    ] {
        let message = hub.get(quant, &[]).unwrap_err();
        assert!(message.contains(expected), "{message}");
    }
    assert!(hub.state().downloads.is_empty());
}
