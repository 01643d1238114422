//! `--markdown`: a command's main tables and a line for each finding, for a model card.

use serde_json::Value;

use super::Table;
use super::comparison::text;
use super::findings::remarks;

pub fn markdown(document: &Value, tables: &[Table]) -> String {
    let mut blocks: Vec<_> = tables.iter().filter(|table| table.is_main && !table.rows.is_empty()).map(table).collect();
    blocks.extend(remarks(document).iter().map(|remark| format!("**{}.**\n", plain(&remark.headline))));
    blocks.push(format!("Measured with gperplexity {}.\n", text(&document["version"])));
    blocks.join("\n")
}

fn table(table: &Table) -> String {
    let line = |cells: Vec<String>| format!("| {} |\n", cells.join(" | "));
    let escaped = |cells: &Vec<String>| line(cells.iter().map(|cell| plain(cell)).collect());
    let rule = line((0..table.header.len()).map(|at| if at < table.labels { "---" } else { "---:" }.into()).collect());
    let rows: String = table.rows.iter().map(escaped).collect();
    let notes: String = table.notes.iter().map(|note| format!("\n{}\n", plain(note))).collect();
    format!("{}{rule}{rows}{notes}", escaped(&table.header))
}

/// Text within a line that no renderer takes for markup, a formula or a link. Names such as Q4_K_M stay as they are.
fn plain(text: &str) -> String {
    let mut safe = String::new();
    for (at, character) in text.char_indices() {
        let (before, after) = (&text[..at], &text[at + character.len_utf8()..]);
        let is_markup = match character {
            '_' => !(before.ends_with(char::is_alphanumeric) && after.starts_with(char::is_alphanumeric)),
            ':' => after.starts_with(|next: char| !next.is_whitespace()),
            '.' => before.ends_with("www"),
            _ => r"\`*[]<>|&~$@#".contains(character),
        };
        if is_markup { safe += &format!("&#{};", u32::from(character)) } else { safe.push(character) }
    }
    safe
}

#[cfg(test)]
mod tests {
    #[test]
    fn only_markup_is_escaped() {
        assert_eq!(super::plain("a-Q4_K_M.gguf: +0.5 ± 1%"), "a-Q4_K_M.gguf: +0.5 ± 1%");
        assert_eq!(super::plain("_a_|<b>[c](d://e)"), "&#95;a&#95;&#124;&#60;b&#62;&#91;c&#93;(d&#58;//e)");
    }
}
