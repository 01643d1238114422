//! Picks a model among a repository's files. The choice is never a guess: if several fit, the error lists them.

use std::collections::BTreeSet;
use std::path::{Component, Path};

use anyhow::{Result, bail, ensure};
use regex::Regex;

use crate::gguf::shard_name;

/// Tried in order when no quant is named, as llama.cpp does.
const USUAL_QUANTS: [&str; 2] = ["Q4_K_M", "Q8_0"];

/// The wanted model's shards, in order. A `file` overrides the `quant`, which is empty if none was named.
pub(super) fn choose(files: &BTreeSet<String>, quant: &str, file: Option<&str>) -> Result<Vec<String>> {
    let sharded = Regex::new(r"^(.*)-[0-9]{5}-of-([0-9]{5})\.gguf$")?;
    // A model goes by the name of its first shard.
    let shard = |file: &str, index: usize| {
        let Some((_, [prefix, count])) = sharded.captures(file).map(|found| found.extract()) else {
            return (index == 0).then(|| file.to_owned());
        };
        count.parse().ok().filter(|&count| index < count).map(|count| shard_name(prefix, index, count))
    };
    let plain = |file: &str| Path::new(file).components().all(|part| matches!(part, Component::Normal(_)));
    let models = files.iter().filter(|file| file.ends_with(".gguf") && plain(file));
    let models: BTreeSet<_> = models.filter_map(|file| shard(file, 0)).collect();
    let list = |models: &[&String]| models.iter().map(|model| format!("\n  {model}")).collect::<String>();
    let all = Vec::from_iter(&models);
    ensure!(!all.is_empty(), "it has no GGUF file");

    let companion = |model: &str| {
        let name = model.rsplit_once('/').map_or(model, |(_, name)| name);
        name.contains("mmproj")
            || name.starts_with("mtp-")
            || name.starts_with("imatrix")
            || name.ends_with("imatrix.gguf")
    };
    let proper: Vec<_> = models.iter().filter(|model| !companion(model)).collect();
    let of_quant = |quant: &str| Vec::from_iter(proper.iter().copied().filter(|model| has_quant(model, quant)));
    let fitting = match (file, quant) {
        (Some(file), _) => Vec::from_iter(shard(file, 0).and_then(|first| models.get(&first))),
        (None, "") => USUAL_QUANTS.map(of_quant).into_iter().find(|found| !found.is_empty()).unwrap_or(proper.clone()),
        (None, quant) => of_quant(quant),
    };
    let first = match fitting[..] {
        [only] => only,
        [] => bail!("no model fits {:?}; its GGUF files are:{}", file.unwrap_or(quant), list(&all)),
        _ => bail!("several models fit; choose one with -hff FILE:{}", list(&fitting)),
    };
    let shards: Vec<_> = (0..).map_while(|index| shard(first, index)).collect();
    let missing: Vec<_> = shards.iter().filter(|shard| !files.contains(*shard)).collect();
    ensure!(missing.is_empty(), "{} of {} shards are missing:{}", missing.len(), shards.len(), list(&missing));
    Ok(shards)
}

/// `Q4_K` is not in `Q4_K_M`, nor `F16` in `BF16`.
fn has_quant(path: &str, quant: &str) -> bool {
    let (path, quant) = (path.to_uppercase(), quant.to_uppercase());
    path.match_indices(&quant).any(|(at, _)| {
        !path[..at].ends_with(char::is_alphanumeric) && path[at + quant.len()..].starts_with(['.', '-', '/'])
    })
}
