//! The new file's keys: the old ones, what says how it was made, and the user's.

use anyhow::{Context, Result};

use super::Settings;
use crate::gguf::{Metadata, Value};

const QUANTIZATION_VERSION: u32 = 2;
/// llama.cpp keeps these strings in 128 bytes.
const MAX_NAME_BYTES: usize = 127;

pub(super) fn of(old: &Metadata, settings: &Settings, architecture: &str, layers: usize) -> Result<Metadata> {
    let (pruned, own) = (&settings.pruned_layers, format!("{architecture}."));
    // What an earlier imatrix left must not mix with the keys of a new one.
    let is_stale = |key: &str| settings.importance.is_some() && key.starts_with("quantize.imatrix.");
    let mut keys = Metadata::default();
    for (key, value) in old.iter().filter(|(key, _)| !key.starts_with("split.") && !is_stale(key)) {
        let value = match (key.strip_prefix(&own).filter(|_| !pruned.is_empty()), value) {
            (Some("block_count" | "leading_dense_block_count"), _) => {
                let count: usize = old.required(key)?;
                Value::U32((count - pruned.range(..count).count()) as u32)
            }
            (Some(name), Value::Array(kind, items)) if items.len() == layers && !name.starts_with("rope.") => {
                let kept = items.iter().enumerate().filter(|(layer, _)| !pruned.contains(layer));
                Value::Array(*kind, kept.map(|(_, item)| item.clone()).collect())
            }
            _ => value.clone(),
        };
        keys.set(key, value);
    }
    keys.set("general.quantization_version", Value::U32(QUANTIZATION_VERSION));
    if let Some(number) = settings.recipe.number {
        keys.set("general.file_type", Value::U32(number));
    }
    if let Some(importance) = &settings.importance {
        let imatrix = &importance.imatrix;
        let short = |text: &str| Value::string(&text[..text.floor_char_boundary(MAX_NAME_BYTES)]);
        if let Some(name) = &importance.name {
            keys.set("quantize.imatrix.file", short(name));
            if let Some(dataset) = imatrix.datasets.first() {
                keys.set("quantize.imatrix.dataset", short(dataset));
            }
        }
        keys.set("quantize.imatrix.entries_count", Value::U32(imatrix.entries.len() as u32));
        if imatrix.chunks > 0 {
            keys.set("quantize.imatrix.chunks_count", Value::U32(imatrix.chunks));
        }
    }
    for (key, value) in &settings.overrides {
        let value = match (value, keys.value(key)) {
            (&Value::I64(number), old) => {
                stored_integer(number, old).with_context(|| format!("{number} does not fit {key}"))?
            }
            _ => value.clone(),
        };
        keys.set(key, value);
    }
    Ok(keys)
}

/// llama.cpp refuses a key of another width than it expects, which for nearly all is that of a `u32`.
fn stored_integer(number: i64, old: Option<&Value>) -> Option<Value> {
    match old {
        Some(Value::I64(_)) => Some(Value::I64(number)),
        Some(Value::U64(_)) => number.try_into().ok().map(Value::U64),
        Some(Value::U32(_)) => number.try_into().ok().map(Value::U32),
        _ if number < 0 || matches!(old, Some(Value::I32(_))) => number.try_into().ok().map(Value::I32),
        _ => number.try_into().ok().map(Value::U32),
    }
}
