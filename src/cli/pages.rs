//! Collects a command's tables, and writes `--markdown` and `--html` from them and from the JSON.

use anyhow::Result;
use serde_json::Value;

use super::flag::{Group, report};
use super::{Session, Status};
use crate::report::{Table, html, markdown};

pub const PAGES: Group = Group {
    heading: "Output",
    flags: &[
        report("--markdown", "Write the main table for a model card"),
        report("--html", "Write a page with tables, plots and findings, which needs no network"),
    ],
};

type Render = fn(&Value, &[Table]) -> String;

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

    /// A command that has neither a result nor a verdict leaves older pages as they are.
    pub(super) fn write_pages(&self, status: Status) -> Result<()> {
        let tables = self.tables.lock().expect("no code panics under this lock");
        let has_content =
            status == Status::Fault || matches!(status, Status::Ok | Status::Threshold) && !tables.is_empty();
        for (flag, render) in [("--markdown", markdown as Render), ("--html", html)] {
            match self.report(flag) {
                Some(file) if has_content => {
                    file.write(|out| Ok(out.write_all(render(&self.json.document(), &tables).as_bytes())?))?
                }
                Some(_) if status == Status::Ok => tracing::info!("{flag} is not written, as there is no result"),
                _ => {}
            }
        }
        Ok(())
    }
}
