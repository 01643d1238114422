//! Cuts a fragment into words. No token spans two words.

use anyhow::{Context, Result, anyhow};
use memchr::memmem;
use tokenizers::SplitDelimiterBehavior::Isolated;
use tokenizers::pipeline::{PreTokenize, PreTokenizer, PreTokenizerScratch};
use tokenizers::pre_tokenizers::{Sequence, Split, SplitPattern};

use super::bytes::{characters, is_surrogate};
use super::families::Family;

/// A byte-level vocabulary's patterns.
pub(super) struct Patterns(Sequence);

impl Patterns {
    pub fn new(family: &Family) -> Result<Self> {
        let split = |pattern: String| Split::new(SplitPattern::Regex(pattern.into()), Isolated, false);
        let splits: Result<_, _> = family.patterns().map(|pattern| split(pattern).map(PreTokenizer::Split)).collect();
        Ok(Self(Sequence::new(splits.map_err(|error| anyhow!(error))?)))
    }

    /// `text` is UTF-8, but for surrogates.
    pub fn split(&self, text: &[u8], mut word: impl FnMut(&[u8])) -> Result<()> {
        // The patterns see stand-ins of the same length: a character of no class for a surrogate, and another small
        // letter for the long s, which llama.cpp does not fold to `s`.
        let mut seen = text.to_vec();
        for at in memchr::memchr_iter(0xED, text).filter(|&at| is_surrogate(&text[at..])) {
            seen[at..at + 3].copy_from_slice("\u{e000}".as_bytes());
        }
        for at in memmem::find_iter(text, "ſ") {
            seen[at..at + 2].copy_from_slice("ƀ".as_bytes());
        }
        let mut spans = Vec::new();
        let result = self.0.pre_tokenize(str::from_utf8(&seen)?, &mut PreTokenizerScratch::default(), &mut spans);
        result.map_err(|error| anyhow!(error)).context("the text cannot be split into words")?;
        spans.iter().for_each(|span| word(&text[span.range()]));
        Ok(())
    }
}

/// How SentencePiece and Gemma spell a space.
const MARK: &str = "▁";

pub(super) fn restore_spaces(spelling: &[u8]) -> Option<Vec<u8>> {
    Some(str::from_utf8(spelling).ok()?.replace(MARK, " ").into())
}

/// Words for the vocabularies that merge whole lines or texts. Cutting before a space changes nothing unless some
/// token has a space after the same byte, and it lets repeated words be merged once.
pub(super) struct Spaces {
    joins: [bool; 256],
}

impl Spaces {
    /// From everything that merging can produce, each given in two parts.
    pub fn new<'a>(results: impl Iterator<Item = [&'a [u8]; 2]>) -> Self {
        let (mut joins, mut joined) = ([false; 256], Vec::new());
        for parts in results {
            joined.clear();
            parts.iter().for_each(|part| joined.extend_from_slice(part));
            for window in joined.windows(1 + MARK.len()).filter(|window| &window[1..] == MARK.as_bytes()) {
                joins[usize::from(window[0])] = true;
            }
        }
        Self { joins }
    }

    pub fn split(&self, text: &[u8], prefix: bool, mut word: impl FnMut(&[u8])) {
        let mut marked = Vec::from(if prefix { MARK } else { "" });
        for &byte in text {
            if byte == b' ' { marked.extend_from_slice(MARK.as_bytes()) } else { marked.push(byte) }
        }
        let (mut start, mut end) = (0, 0);
        for character in characters(&marked) {
            if character == MARK.as_bytes() && end > 0 && !self.joins[usize::from(marked[end - 1])] {
                word(&marked[start..end]);
                start = end;
            }
            end += character.len();
        }
        word(&marked[start..]);
    }

    /// Gemma 4 also keeps runs of newlines apart. So is each surrogate kept, since no merge can hold one.
    pub fn split_lines(&self, text: &[u8], mut word: impl FnMut(&[u8])) {
        for mut run in text.chunk_by(|a, b| (*a == b'\n') == (*b == b'\n')) {
            while let Some(at) = memchr::memchr_iter(0xED, run).find(|&at| is_surrogate(&run[at..])) {
                self.split(&run[..at], false, &mut word);
                word(&run[at..at + 3]);
                run = &run[at + 3..];
            }
            self.split(run, false, &mut word);
        }
    }
}
