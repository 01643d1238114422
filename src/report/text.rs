//! Turns users' names and sizes into text that is safe in a terminal, a spreadsheet or a shell.

use std::borrow::Cow;
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;

/// Control characters move the cursor or start escape sequences, and direction marks reorder the line.
fn steers_terminal(character: char) -> bool {
    character.is_control() || matches!(character, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

fn escape(text: &str, kept: &[char]) -> String {
    let mut safe = String::with_capacity(text.len());
    for character in text.chars() {
        if steers_terminal(character) && !kept.contains(&character) {
            safe.extend(character.escape_default());
        } else {
            safe.push(character);
        }
    }
    safe
}

/// A name or a token on one line, with its control characters spelled out.
pub fn printable(text: &str) -> String {
    escape(text, &[])
}

/// The same for a whole message, which keeps its lines and tabs.
pub(super) fn printable_lines(text: &str) -> String {
    escape(text, &['\n', '\t'])
}

/// A quoted CSV field. One that a spreadsheet would take for a formula gets an apostrophe in front.
pub fn csv_text(text: &str) -> String {
    let guard = if text.trim_start().starts_with(['=', '+', '-', '@']) { "'" } else { "" };
    format!("\"{guard}{}\"", printable(text).replace('"', "\"\""))
}

/// One argument as a shell reads it back. Bytes that cannot be shown take the `$'…'` form of bash and zsh.
pub fn shell_word(word: &OsStr) -> Cow<'_, str> {
    let plain = |character: char| character.is_ascii_alphanumeric() || "_-+.,/:@%".contains(character);
    match word.to_str().filter(|text| !text.contains(steers_terminal)) {
        Some(text) if !text.is_empty() && text.chars().all(plain) => text.into(),
        Some(text) => format!("'{}'", text.replace('\'', r"'\''")).into(),
        None => format!("$'{}'", word.as_bytes().escape_ascii()).into(),
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    #[test]
    fn names_cannot_steer_a_terminal_or_a_spreadsheet() {
        assert_eq!(printable("a\x1b[2J\r\n\u{202e}é"), r"a\u{1b}[2J\r\n\u{202e}é");
        assert_eq!(csv_text(" =\"1\",\n"), r#""' =""1"",\n""#);
    }

    proptest! {
        #![proptest_config(ProptestConfig { cases: 40, rng_seed: RngSeed::Fixed(1), ..Default::default() })]
        #[test]
        fn bash_reads_a_word_back(word in prop_oneof![
            proptest::collection::vec(1..=255u8, 0..12),
            proptest::collection::vec(32..127u8, 0..12),
        ]) {
            let script = format!("printf %s {}", shell_word(OsStr::from_bytes(&word)));
            prop_assert_eq!(std::process::Command::new("bash").args(["-c", &script]).output()?.stdout, word);
        }
    }
}
