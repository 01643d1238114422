//! Speaks to the hub: lists a repository, and downloads a file, going on from where an earlier attempt stopped.
//!
//! The token goes to the hub's own host only, and never to the store that a download is redirected to.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io::{BufRead, BufReader, Write};
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use serde::Deserialize;
use ureq::config::RedirectAuthHeaders;
use ureq::tls::{PemItem, RootCerts, TlsConfig, parse_pem};
use ureq::{Agent, RequestBuilder};

use super::variable;

const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'/').remove(b'-').remove(b'_').remove(b'.');
const SILENCE: Duration = Duration::from_secs(30);
/// Attempts in a row that bring no byte.
const ATTEMPTS: u32 = 3;
const MOST_RENAMES: usize = 5;
const BUFFER: usize = 1 << 20;

pub(super) struct Client<'a> {
    agent: Agent,
    endpoint: String,
    repository: &'a str,
    token: Option<String>,
}

pub(super) struct Remote {
    url: String,
    /// Names the content: for a large file, its SHA-256.
    pub tag: String,
    pub size: u64,
}

impl<'a> Client<'a> {
    pub fn new(repository: &'a str, token: Option<String>) -> Result<Self> {
        #[allow(deprecated, reason = "the other provider adds post-quantum key exchange, and minutes to the build")]
        let provider = Arc::new(rustls::crypto::ring::default_provider());
        let tls = TlsConfig::builder().unversioned_rustls_crypto_provider(provider).root_certs(authorities()?);
        let config = Agent::config_builder()
            .tls_config(tls.build())
            .user_agent(concat!("gperplexity/", env!("CARGO_PKG_VERSION")))
            .redirect_auth_headers(RedirectAuthHeaders::SameHost)
            .timeout_connect(Some(SILENCE))
            .timeout_per_read(Some(SILENCE));
        let endpoint = variable("MODEL_ENDPOINT").or_else(|| variable("HF_ENDPOINT"));
        let endpoint = endpoint.as_deref().unwrap_or("https://huggingface.co").trim_end_matches('/').into();
        let token = token.map(|token| token.trim().to_owned()).filter(|token| !token.is_empty());
        Ok(Self { agent: config.build().into(), endpoint, repository, token })
    }

    fn signed<T>(&self, request: RequestBuilder<T>) -> RequestBuilder<T> {
        self.token.iter().fold(request, |request, token| request.header("Authorization", format!("Bearer {token}")))
    }

    /// The latest commit, and its files.
    pub fn list(&self) -> Result<(String, BTreeSet<String>)> {
        #[derive(Deserialize)]
        struct Listing {
            sha: String,
            siblings: Vec<Sibling>,
        }
        #[derive(Deserialize)]
        struct Sibling {
            rfilename: String,
        }
        let url = format!("{}/api/models/{}/revision/main", self.endpoint, self.repository);
        let body = self.signed(self.agent.get(url)).call().map_err(explain)?.body_mut().read_to_vec()?;
        let listing: Listing = serde_json::from_slice(&body).context("the answer is not a list of files")?;
        Ok((file_name(&listing.sha)?, listing.siblings.into_iter().map(|file| file.rfilename).collect()))
    }

    /// The hub tells of a large file in its redirect to the store, so only its redirects to itself are followed.
    pub fn describe(&self, commit: &str, file: &str) -> Result<Remote> {
        let file = utf8_percent_encode(file, ESCAPED);
        let mut url = format!("{}/{}/resolve/{commit}/{file}", self.endpoint, self.repository);
        for _ in 0..MOST_RENAMES {
            let request = self.signed(self.agent.head(&url)).config().max_redirects(0).build();
            let response = request.call().map_err(explain)?;
            let header = |name| response.headers().get(name).and_then(|value| value.to_str().ok());
            if let Some(path) = header("location").filter(|to| to.starts_with('/') && !to.starts_with("//")) {
                url = url.splitn(4, '/').take(3).collect::<Vec<_>>().join("/") + path;
                continue;
            }
            let tag = header("x-linked-etag").or(header("etag")).context("the server gives no ETag")?;
            let size = header("x-linked-size").or(header("content-length")).and_then(|size| size.parse().ok());
            let tag = file_name(tag.trim_start_matches("W/").trim_matches('"'))?;
            return Ok(Remote { url, tag, size: size.context("the server gives no size")? });
        }
        bail!("the server redirects in a circle")
    }

    /// Completes the file at `path`, and checks it. One that fails the check is removed.
    pub fn download(&self, remote: &Remote, path: &Path, progress: &dyn Fn(f64) -> Result<()>) -> Result<()> {
        let mut file = File::options().create(true).append(true).open(path)?;
        let (mut failures, mut most) = (0, file.metadata()?.len());
        while file.metadata()?.len() < remote.size {
            let Err(broken) = self.append(remote, &mut file, progress)? else { break };
            let held = file.metadata()?.len();
            (failures, most) = if held > most { (0, held) } else { (failures + 1, most) };
            ensure!(failures < ATTEMPTS, "{broken:#}; the same command goes on from byte {held}");
            std::thread::sleep(Duration::from_secs(failures.into()));
        }
        file.sync_all()?;
        if file.metadata()?.len() != remote.size || remote.tag.len() == 64 && sha256(path, progress)? != remote.tag {
            fs::remove_file(path)?;
            bail!("what arrived does not have the size and checksum that the server stated; try again");
        }
        Ok(())
    }

    /// One attempt. The inner error is the network's, after which another may succeed.
    fn append(&self, remote: &Remote, file: &mut File, progress: &dyn Fn(f64) -> Result<()>) -> Result<Result<()>> {
        let (mut held, request) = (file.metadata()?.len(), self.signed(self.agent.get(&remote.url)));
        let request = if held > 0 { request.header("Range", format!("bytes={held}-")) } else { request };
        let response = match request.call() {
            Ok(response) => response,
            Err(error) => return Ok(Err(explain(error))),
        };
        if response.status() != 206 {
            held = 0;
            file.set_len(0)?;
        }
        let mut body = BufReader::with_capacity(BUFFER, response.into_body().into_reader());
        while held < remote.size {
            let count = match body.fill_buf() {
                Ok([]) => return Ok(Err(anyhow!("the connection closed early"))),
                Ok(bytes) => file.write_all(bytes).map(|()| bytes.len())?,
                Err(error) => return Ok(Err(error.into())),
            };
            body.consume(count);
            held += count as u64;
            progress(held as f64 / remote.size as f64)?;
        }
        Ok(Ok(()))
    }
}

/// Those in `SSL_CERT_FILE`, as behind a company's proxy, or else Mozilla's.
fn authorities() -> Result<RootCerts> {
    let Some(path) = variable("SSL_CERT_FILE") else { return Ok(RootCerts::WebPki) };
    let text = fs::read(&path).with_context(|| format!("cannot read SSL_CERT_FILE {path}"))?;
    let certificate = |item| if let PemItem::Certificate(certificate) = item { Some(certificate) } else { None };
    Ok(parse_pem(&text).flatten().filter_map(certificate).into())
}

fn explain(error: ureq::Error) -> anyhow::Error {
    match error {
        ureq::Error::StatusCode(status @ (401 | 403 | 404)) => {
            anyhow!("status {status}. Check the name; a private or gated model needs -hft or HF_TOKEN")
        }
        other => other.into(),
    }
}

/// The server's word becomes a name in the cache, so it must not lead out of it.
fn file_name(word: &str) -> Result<String> {
    let plain = !word.is_empty() && word.chars().all(|character| character.is_ascii_alphanumeric() || character == '-');
    ensure!(plain, "the server names a version {word:?}");
    Ok(word.into())
}

fn sha256(path: &Path, progress: &dyn Fn(f64) -> Result<()>) -> Result<String> {
    let mut reader = BufReader::with_capacity(BUFFER, File::open(path)?);
    let mut digest = ring::digest::Context::new(&ring::digest::SHA256);
    while let count @ 1.. = reader.fill_buf()?.len() {
        digest.update(reader.buffer());
        reader.consume(count);
        progress(1.0)?;
    }
    Ok(digest.finish().as_ref().iter().map(|byte| format!("{byte:02x}")).collect())
}
