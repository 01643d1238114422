//! The `--json` document. A command adds what it knows as it goes, so a run that fails still reports how far it came.

use std::sync::{Mutex, MutexGuard, PoisonError};

use anyhow::Result;
use serde::Serialize;
use serde_json::{Map, Value};

use super::OutputFile;

/// Raised when a field changes its meaning or goes away.
const FORMAT: u32 = 1;

pub struct Json(Mutex<Map<String, Value>>);

impl Json {
    pub fn new(command: &str) -> Self {
        let json = Self(Mutex::default());
        json.set("format", FORMAT);
        json.set("status", Value::Null);
        json.set("command", command);
        json.set("version", env!("CARGO_PKG_VERSION"));
        json
    }

    fn fields(&self) -> MutexGuard<'_, Map<String, Value>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Sets a top-level field. Numbers that are not finite become `null`.
    ///
    /// # Panics
    /// If `value` has no JSON form, as a path that is not UTF-8 has none: pass its `to_string_lossy`.
    pub fn set(&self, key: &str, value: impl Serialize) {
        self.fields().insert(key.to_owned(), serde_json::to_value(value).expect("a report field has a JSON form"));
    }

    /// Changes a top-level field, which starts as `null`.
    pub fn update(&self, key: &str, change: impl FnOnce(&mut Value)) {
        change(self.fields().entry(key).or_insert(Value::Null));
    }

    /// Removes a top-level field.
    pub fn take(&self, key: &str) -> Option<Value> {
        self.fields().shift_remove(key)
    }

    /// All fields so far.
    pub fn document(&self) -> Value {
        Value::Object(self.fields().clone())
    }

    pub fn write(&self, to: &OutputFile) -> Result<()> {
        to.write(|out| {
            serde_json::to_writer_pretty(&mut *out, &*self.fields())?;
            Ok(writeln!(out)?)
        })
    }
}
