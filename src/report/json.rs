//! The `--json` document. A command adds what it knows as it goes, so a run that fails still reports how far it came.

use anyhow::Result;
use serde::Serialize;
use serde_json::{Map, Value};

use super::OutputFile;

/// Raised when a field changes its meaning or goes away.
const FORMAT: u32 = 1;

pub struct Json(Map<String, Value>);

impl Json {
    pub fn new(command: &str) -> Self {
        let mut json = Self(Map::new());
        json.set("format", FORMAT);
        json.set("status", Value::Null);
        json.set("command", command);
        json.set("version", env!("CARGO_PKG_VERSION"));
        json
    }

    /// Sets a top-level field. Numbers that are not finite become `null`.
    ///
    /// # Panics
    /// If `value` has no JSON form, as a path that is not UTF-8 has none: pass its `to_string_lossy`.
    pub fn set(&mut self, key: &str, value: impl Serialize) {
        self.0.insert(key.to_owned(), serde_json::to_value(value).expect("a report field has a JSON form"));
    }

    pub fn write(&self, to: &OutputFile) -> Result<()> {
        to.write(|out| {
            serde_json::to_writer_pretty(&mut *out, &self.0)?;
            Ok(writeln!(out)?)
        })
    }
}
