//! Reads the text to score.
//!
//! How a file was saved must not change its perplexity: `-f` gives the same bytes for LF, CRLF or CR, for UTF-8 with
//! or without a byte-order mark, and for UTF-16 with one. Anything else is refused, since a guess would give a plausible
//! number that nobody else gets.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use encoding_rs::{DecoderResult, Encoding, UTF_8};

/// The largest input, in bytes. The usual test text has 1.3 million.
pub const LIMIT: u64 = 1 << 30;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Text {
    pub bytes: Vec<u8>,
    /// What was changed on the way from the file, for the user to read.
    pub notes: Vec<String>,
}

/// `-f`: UTF-8 with LF line ends, less the last newline.
pub fn read(path: &Path) -> Result<Text> {
    let mut text = clean(&read_binary(path)?.bytes).with_context(|| path.display().to_string())?;
    text.notes.iter_mut().for_each(|note| *note = format!("{}: {note}", path.display()));
    Ok(text)
}

/// `-bf`: the bytes as they are.
pub fn read_binary(path: &Path) -> Result<Text> {
    let read = || {
        let file = File::open(path)?;
        let check = |size: u64| {
            ensure!(size <= LIMIT, "it is larger than {} GiB, the limit for a text", LIMIT >> 30);
            Ok(size as usize)
        };
        // A pipe has no size to ask for, so the limit is also applied while reading.
        let mut bytes = Vec::with_capacity(check(file.metadata()?.len())?);
        file.take(LIMIT + 1).read_to_end(&mut bytes)?;
        check(bytes.len() as u64)?;
        anyhow::Ok(Text { bytes, notes: Vec::new() })
    };
    read().with_context(|| format!("cannot read {}", path.display()))
}

fn clean(saved: &[u8]) -> Result<Text> {
    const ADVICE: &str = "save it as UTF-8, or use -bf to take its bytes as they are";
    let (encoding, mark) = Encoding::for_bom(saved).unwrap_or((UTF_8, 0));
    let mut decoder = encoding.new_decoder_with_bom_removal();
    let mut text = String::with_capacity(saved.len() * 3 / 2 + 16);
    let (result, read) = decoder.decode_to_string_without_replacement(saved, &mut text, true);
    // UTF-16 of plain English is valid UTF-8, in which every other character is NUL.
    if let Some(at) = text.find('\0') {
        let offset = mark + if encoding == UTF_8 { at } else { 2 * text[..at].encode_utf16().count() };
        bail!(
            "not text: a zero byte at offset {offset}, as in a binary file, UTF-32, or UTF-16 without a byte-order \
             mark; {ADVICE}"
        );
    }
    if let DecoderResult::Malformed(length, after) = result {
        let (offset, line) = (read - usize::from(length + after), text.matches('\n').count() + 1);
        bail!("not valid {}: byte {:#04x} at offset {offset} (line {line}); {ADVICE}", encoding.name(), saved[offset]);
    }
    let mut notes = Vec::new();
    if encoding != UTF_8 {
        notes.push(format!("converted from {} to UTF-8", encoding.name()));
    } else if mark > 0 {
        notes.push("dropped the byte-order mark".into());
    }
    if text.contains("\r\n") {
        text = text.replace("\r\n", "\n");
        notes.push("read CRLF line ends as LF".into());
    } else if text.contains('\r') && !text.contains('\n') {
        text = text.replace('\r', "\n");
        notes.push("read CR line ends as LF".into());
    }
    let mut bytes = text.into_bytes();
    bytes.pop_if(|last| *last == b'\n');
    Ok(Text { bytes, notes })
}

/// `-e`: expands `\n \r \t \' \" \\` and `\xHH`. Any other backslash stays.
pub fn unescape(mut text: &[u8]) -> Vec<u8> {
    let digit = |byte: u8| char::from(byte).to_digit(16).map(|value| value as u8);
    let mut expanded = Vec::with_capacity(text.len());
    loop {
        let (byte, used) = match *text {
            [] => return expanded,
            [b'\\', b'n', ..] => (b'\n', 2),
            [b'\\', b'r', ..] => (b'\r', 2),
            [b'\\', b't', ..] => (b'\t', 2),
            [b'\\', quoted @ (b'\'' | b'"' | b'\\'), ..] => (quoted, 2),
            [b'\\', b'x', high, low, ..] => digit(high).zip(digit(low)).map_or((b'\\', 1), |(h, l)| (h << 4 | l, 4)),
            [plain, ..] => (plain, 1),
        };
        expanded.push(byte);
        text = &text[used..];
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn utf16(text: &str, bytes: fn(u16) -> [u8; 2]) -> Vec<u8> {
        text.encode_utf16().flat_map(bytes).collect()
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: prop::test_runner::RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn every_way_of_saving_gives_the_clean_text(text in "[a \n\té日本語😀]{0,60}") {
            let expected = text.strip_suffix('\n').unwrap_or(&text).as_bytes();
            prop_assert_eq!(clean(text.as_bytes()).unwrap(), Text { bytes: expected.to_vec(), notes: vec![] });
            let windows = format!("\u{feff}{}", text.replace('\n', "\r\n"));
            for saved in [utf16(&windows, u16::to_le_bytes), utf16(&windows, u16::to_be_bytes), windows.into_bytes()] {
                let found = clean(&saved).unwrap();
                prop_assert_eq!(found.bytes, expected);
                prop_assert_eq!(found.notes.len(), 1 + usize::from(text.contains('\n')));
            }
        }
    }

    #[test]
    fn other_encodings_are_refused_with_the_offset() {
        let cases: [(&[u8], &str); 7] = [
            (b"one\ncaf\xe9 au lait", "not valid UTF-8: byte 0xe9 at offset 7 (line 2)"),
            (b"\xef\xbb\xbfab\xff\xfe\xc3", "byte 0xff at offset 5"),
            (b"a\xf7\xbf\xbf\xbf", "byte 0xf7 at offset 1"),
            (b"cut \xe6\x97", "byte 0xe6 at offset 4"),
            (b"\xff\xfea\0\0\xd8b\0", "not valid UTF-16LE: byte 0x00 at offset 4"),
            (&utf16("café", u16::to_le_bytes), "a zero byte at offset 1"),
            (b"\xff\xfe\0\0a\0\0\0", "a zero byte at offset 2"),
        ];
        for (saved, expected) in cases {
            let message = clean(saved).unwrap_err().to_string();
            assert!(message.contains(expected), "{message}");
        }
    }

    #[test]
    fn a_file_past_the_limit_is_refused() {
        let file = tempfile::NamedTempFile::new().unwrap();
        file.as_file().set_len(LIMIT + 1).unwrap();
        assert!(format!("{:#}", read(file.path()).unwrap_err()).contains("larger than 1 GiB"));
    }

    #[test]
    fn escapes_expand_once_from_the_left() {
        assert_eq!(unescape(br#"a\n\r\t\'\"\\n\x41\xfF\x4g\q\"#), b"a\n\r\t'\"\\nA\xff\\x4g\\q\\");
    }
}
