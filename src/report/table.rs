//! A table of text, which the terminal, Markdown and the HTML page all show.

use std::fmt;

use comfy_table::{CellAlignment, presets};

use super::printable;

#[derive(Clone, Debug, Default)]
pub struct Table {
    pub title: String,
    pub header: Vec<String>,
    /// This many columns hold text, and the others numbers.
    pub labels: usize,
    pub rows: Vec<Vec<String>>,
    /// Sentences that stand below it.
    pub notes: Vec<String>,
    /// It sums a result up, so it goes on a model card and at the top of a page.
    pub is_main: bool,
}

impl Table {
    /// A column without any entry is left out. Control characters are spelled out.
    pub fn new(title: &str, header: &[&str], labels: usize, rows: Vec<Vec<String>>) -> Self {
        let used: Vec<_> = (0..header.len()).filter(|&column| rows.iter().any(|row| !row[column].is_empty())).collect();
        Self {
            title: printable(title),
            header: used.iter().map(|&column| header[column].into()).collect(),
            labels: used.partition_point(|&column| column < labels),
            rows: rows.iter().map(|row| used.iter().map(|&column| printable(&row[column])).collect()).collect(),
            ..Self::default()
        }
    }

    pub fn main(self) -> Self {
        Self { is_main: true, ..self }
    }

    pub fn with_notes(self, notes: impl IntoIterator<Item = String>) -> Self {
        Self { notes: notes.into_iter().map(|note| printable(&note)).collect(), ..self }
    }
}

/// For a terminal, with an empty line after it. A table without rows is nothing.
impl fmt::Display for Table {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        if self.rows.is_empty() {
            return Ok(());
        }
        let mut table = comfy_table::Table::new();
        table.load_style(presets::NOTHING).set_header(&self.header).add_rows(&self.rows);
        table.column_iter_mut().skip(self.labels).for_each(|column| column.set_cell_alignment(CellAlignment::Right));
        writeln!(out, "{}\n{}", self.title, table.trim_fmt())?;
        self.notes.iter().try_for_each(|note| writeln!(out, "{note}"))?;
        writeln!(out)
    }
}
