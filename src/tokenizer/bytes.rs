//! How bytes are spelled in vocabularies, and what llama.cpp makes of bytes that are not UTF-8.

use std::borrow::Cow;

/// Byte-level vocabularies spell a printable byte as itself, and the others as U+0100 and up.
const ALPHABET: [char; 256] = {
    let (mut alphabet, mut byte, mut next) = (['\0'; 256], 0, 256);
    while byte < 256 {
        let printable = matches!(byte, 33..=126 | 161..=172 | 174..=255);
        alphabet[byte as usize] = char::from_u32(if printable { byte } else { next }).unwrap();
        next += !printable as u32;
        byte += 1;
    }
    alphabet
};

pub(super) fn to_alphabet(bytes: &[u8]) -> String {
    bytes.iter().map(|&byte| ALPHABET[usize::from(byte)]).collect()
}

pub(super) fn from_alphabet(spelling: &[u8]) -> Option<Vec<u8>> {
    let byte = |letter| ALPHABET.iter().position(|&other| other == letter).map(|byte| byte as u8);
    str::from_utf8(spelling).ok()?.chars().map(byte).collect()
}

/// The byte of `<0xXX>`.
pub(super) fn from_byte_token(spelling: &[u8]) -> Option<u8> {
    u8::from_str_radix(str::from_utf8(spelling).ok()?.strip_prefix("<0x")?.strip_suffix('>')?, 16).ok()
}

/// Whether `bytes` starts with half a UTF-16 pair, encoded as if it were a character.
pub(super) fn is_surrogate(bytes: &[u8]) -> bool {
    matches!(bytes, [0xED, 0xA0..=0xBF, 0x80..=0xBF, ..])
}

/// Replaces each byte at which no character starts by U+FFFD. Surrogates stay.
pub(super) fn repair(mut text: &[u8]) -> Cow<'_, [u8]> {
    let mut repaired = Vec::new();
    while let Err(error) = str::from_utf8(text) {
        let (valid, rest) = text.split_at(error.valid_up_to());
        let (replacement, used) = if is_surrogate(rest) { (&rest[..3], 3) } else { ("\u{fffd}".as_bytes(), 1) };
        repaired.extend(valid.iter().chain(replacement));
        text = &rest[used..];
    }
    if repaired.is_empty() { text.into() } else { [&repaired, text].concat().into() }
}

/// Cuts by each character's first byte alone, as llama.cpp does.
pub(super) fn characters(mut text: &[u8]) -> impl Iterator<Item = &[u8]> {
    std::iter::from_fn(move || {
        let length = (text.first()?.leading_ones() as usize).clamp(1, 4);
        text.split_off(..length.min(text.len()))
    })
}
