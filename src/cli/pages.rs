//! Collects a command's tables.

use anyhow::Result;

use super::Session;
use crate::report::Table;

impl Session {
    /// Prints a table as a result, and keeps it for the pages.
    pub fn show(&self, table: Table) -> Result<()> {
        let text = table.to_string();
        self.keep(table);
        if text.is_empty() { Ok(()) } else { self.console.print(&text) }
    }

    /// Keeps a table for the pages alone.
    pub fn keep(&self, table: Table) {
        self.tables.lock().expect("no code panics under this lock").push(table);
    }
}
