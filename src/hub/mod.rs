//! `-hf`: finds a model in a Hugging Face repository, and brings it into the cache that other tools use too.
//!
//! There a file's content is `blobs/TAG`, `snapshots/COMMIT/FILE` links to it, and `refs/main` names the latest commit.
//! A blob gets its name only once it is whole and checked.

mod choice;
mod client;

use std::fs::{self, File};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use regex::Regex;
use tracing::{info, warn};

use client::Client;

#[derive(Clone, Default)]
pub struct Request {
    /// `OWNER/NAME`, or `OWNER/NAME:QUANT`.
    pub repository: String,
    /// A path within the repository, which overrides the quant.
    pub file: Option<String>,
    pub token: Option<String>,
    pub offline: bool,
}

/// Gets the share of a file that has arrived, and its name. It stops the download by failing.
pub type Progress<'a> = &'a dyn Fn(f64, &str) -> Result<()>;

/// The path of the model's first shard. All its shards lie beside it.
pub fn fetch(request: &Request, progress: Progress) -> Result<PathBuf> {
    let (name, quant) = request.repository.split_once(':').unwrap_or((&request.repository, ""));
    let valid = Regex::new(r"^[A-Za-z0-9_][A-Za-z0-9_.-]*/[A-Za-z0-9_][A-Za-z0-9_.-]*$")?.is_match(name);
    ensure!(valid, "-hf takes OWNER/NAME or OWNER/NAME:QUANT, not {:?}", request.repository);
    let home = variable("HF_HOME").map(PathBuf::from).or_else(|| {
        let caches = variable("XDG_CACHE_HOME").map(PathBuf::from).or_else(|| Some(dirs::home_dir()?.join(".cache")));
        Some(caches?.join("huggingface"))
    });
    let home = home.context("there is no home folder for the Hugging Face cache; set HF_HOME")?;
    let cache = variable("LLAMA_CACHE").or_else(|| variable("HF_HUB_CACHE")).map_or(home.join("hub"), PathBuf::from);
    let folder = PathBuf::from(format!("models--{}", name.replace('/', "--")));
    let (locks, folder) = (cache.join(".locks").join(&folder), cache.join(&folder));
    let repository = Repository { name, quant, file: request.file.as_deref(), folder, locks };
    let found = if request.offline {
        repository.cached()
    } else {
        let saved = || fs::read_to_string(variable("HF_TOKEN_PATH").map_or(home.join("token"), PathBuf::from)).ok();
        Client::new(name, request.token.clone().or_else(saved))
            .and_then(|client| repository.download(&client, progress))
    };
    found.with_context(|| format!("Hugging Face repository {name}"))
}

fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok().filter(|value| !value.is_empty())
}

struct Repository<'a> {
    name: &'a str,
    quant: &'a str,
    file: Option<&'a str>,
    /// Its part of the cache.
    folder: PathBuf,
    locks: PathBuf,
}

impl Repository<'_> {
    fn download(&self, client: &Client, progress: Progress) -> Result<PathBuf> {
        let (commit, files) = match client.list() {
            Ok(listing) => listing,
            Err(error) => {
                let path = self.cached().ok().with_context(|| format!("cannot list its files: {error:#}"))?;
                warn!("cannot list the files of {}, so the cached copy is used: {error:#}", self.name);
                return Ok(path);
            }
        };
        let (shards, snapshot) = (choice::choose(&files, self.quant, self.file)?, self.folder.join("snapshots"));
        let snapshot = snapshot.join(&commit);
        for shard in shards.iter().filter(|shard| !snapshot.join(shard).exists()) {
            let brought = self.bring(client, &commit, shard, &snapshot.join(shard), progress);
            brought.with_context(|| format!("cannot download {shard} to {}", self.folder.display()))?;
        }
        // A cache that is shared read-only still serves what it holds.
        let refs = self.folder.join("refs");
        let _ = fs::create_dir_all(&refs).and_then(|()| fs::write(refs.join("main"), commit));
        Ok(snapshot.join(&shards[0]))
    }

    fn bring(&self, client: &Client, commit: &str, file: &str, link: &Path, progress: Progress) -> Result<()> {
        let (remote, blobs) = (client.describe(commit, file)?, self.folder.join("blobs"));
        let folders = [&blobs, &self.locks, link.parent().context("a file has a folder")?];
        folders.into_iter().try_for_each(fs::create_dir_all)?;
        // Other ranks of the job, and Hugging Face's own client, may want the same file.
        let lock = File::create(self.locks.join(format!("{}.lock", remote.tag)))?;
        lock.lock()?;
        let (blob, partial) = (blobs.join(&remote.tag), blobs.join(format!("{}.incomplete", remote.tag)));
        if !blob.exists() {
            info!("downloading {file} ({})", indicatif::BinaryBytes(remote.size));
            client.download(&remote, &partial, &|done| progress(done, file))?;
            fs::rename(partial, blob)?;
        }
        if !link.exists() {
            // A link may have outlived its blob.
            let _ = fs::remove_file(link);
            let up = "../".repeat(1 + Path::new(file).components().count());
            std::os::unix::fs::symlink(format!("{up}blobs/{}", remote.tag), link)?;
        }
        Ok(())
    }

    /// From the newest snapshot that has the whole model.
    fn cached(&self) -> Result<PathBuf> {
        let folder = &self.folder;
        let current = fs::read_to_string(folder.join("refs/main")).unwrap_or_default();
        let mut snapshots = entries(&folder.join("snapshots"));
        snapshots.sort_by_key(|path| (path.ends_with(current.trim()), path.metadata().and_then(|m| m.modified()).ok()));
        let mut first_error = None;
        for snapshot in snapshots.iter().rev() {
            let inside = |path: &PathBuf| Some(path.strip_prefix(snapshot).ok()?.to_str()?.to_owned());
            match choice::choose(&files_under(snapshot).iter().filter_map(inside).collect(), self.quant, self.file) {
                Ok(shards) => return Ok(snapshot.join(&shards[0])),
                Err(error) => first_error = first_error.or(Some(error)),
            }
        }
        let missing = format!("offline, and the model is not in the cache {}", folder.display());
        Err(first_error.map_or(anyhow::anyhow!(missing.clone()), |error| error.context(missing)))
    }
}

fn entries(folder: &Path) -> Vec<PathBuf> {
    fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path()).collect()
}

fn files_under(path: &Path) -> Vec<PathBuf> {
    if path.is_file() { vec![path.into()] } else { entries(path).iter().flat_map(|entry| files_under(entry)).collect() }
}
