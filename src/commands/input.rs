//! From a user's text to tokens, with the hashes by which two runs can tell that they scored the same thing.

use std::path::PathBuf;

use anyhow::Result;
use xxhash_rust::xxh3::xxh3_128;

use crate::report::printable;
use crate::text;
use crate::tokenizer::Tokenizer;

/// The XXH3-128 of WikiText-2's `wiki.test.raw`, less the last newline.
const STANDARD_TEXT: &str = "4d924996ab303ee9d28ae1c019a08214";

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum TextSource {
    /// A text file, however it was saved: see [`text::read`].
    File(PathBuf),
    /// A file, byte for byte.
    Binary(PathBuf),
    Bytes(Vec<u8>),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct TextSettings {
    pub source: TextSource,
    /// Expands backslash escapes first.
    pub escape: bool,
    /// Reads control tokens that the text spells out as tokens.
    pub parse_special: bool,
}

/// A text as a model sees it.
#[derive(Clone, Debug)]
pub struct Tokens {
    pub ids: Vec<u32>,
    /// What starts every chunk, if the model asks for that.
    pub bos: Option<u32>,
    /// The XXH3-128 of the bytes that were tokenized.
    pub text_hash: String,
    /// The XXH3-128 of the ids, each as four little-endian bytes.
    pub hash: String,
}

impl Tokens {
    /// Tokens that a file has recorded. Their text's hash is empty.
    pub fn without_text(ids: Vec<u32>, bos: Option<u32>) -> Self {
        let id_bytes: Vec<u8> = ids.iter().flat_map(|id| id.to_le_bytes()).collect();
        Self { ids, bos, text_hash: String::new(), hash: hash(&id_bytes) }
    }
}

impl TextSettings {
    pub fn new(source: TextSource) -> Self {
        Self { source, escape: false, parse_special: false }
    }

    /// The bytes to tokenize. A pipe can be read only once.
    pub fn read(&self) -> Result<Vec<u8>> {
        let text = match &self.source {
            TextSource::File(path) => text::read(path)?,
            TextSource::Binary(path) => text::read_binary(path)?,
            TextSource::Bytes(bytes) => text::Text { bytes: bytes.clone(), notes: vec![] },
        };
        text.notes.iter().for_each(|note| tracing::info!("{}", printable(note)));
        Ok(if self.escape { text::unescape(&text.bytes) } else { text.bytes })
    }

    /// Reads and tokenizes the text, and logs all that decides which tokens it gives.
    /// With `needed`, no more tokens than that are made.
    #[doc(hidden)]
    pub fn tokenize(&self, tokenizer: &Tokenizer, needed: Option<usize>) -> Result<Tokens> {
        let text = self.read()?;
        let ids = tokenizer.encode_first(&text, self.parse_special, needed.unwrap_or(usize::MAX))?;
        if let Some((token, count)) = tokenizer.control_tokens_in(&text).first().filter(|_| !self.parse_special) {
            tracing::warn!(
                "the text spells out control tokens, such as {} ({count} times), which are scored as plain text; \
                 --parse-special reads them as tokens",
                printable(token)
            );
        }
        let tokens = Tokens { text_hash: hash(&text), ..Tokens::without_text(ids, tokenizer.bos()) };
        let known = if tokens.text_hash == STANDARD_TEXT { " (the standard wiki.test.raw)" } else { "" };
        let escapes = if self.escape { "expanded" } else { "left as they are" };
        tracing::info!("text: {} bytes, hash {:.16}{known}, escapes {escapes}", text.len(), tokens.text_hash);
        let bos = tokens.bos.map_or("no BOS".into(), |id| format!("BOS {id}"));
        let part = if needed == Some(tokens.ids.len()) { "the first " } else { "" };
        tracing::info!("tokens: {part}{}, hash {:.16}, {bos}", tokens.ids.len(), tokens.hash);
        Ok(tokens)
    }
}

pub(super) fn hash(bytes: &[u8]) -> String {
    format!("{:032x}", xxh3_128(bytes))
}
