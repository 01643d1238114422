//! The tokens that a base has scored, and the checks that a comparison is about the same ones.

use anyhow::{Context, Result, bail, ensure};

use crate::commands::{Model, TextSettings};
use crate::gguf::Metadata;
use crate::metrics::perplexity::Chunking;
use crate::program::Sample;
use crate::report::printable;
use crate::tokenizer::Tokenizer;

/// Some chunks of a text.
#[derive(Clone, Debug, PartialEq)]
pub struct Passage {
    /// From the start of the text to the end of the last chunk.
    pub ids: Vec<u32>,
    /// Its limit is the number of chunks.
    pub chunking: Chunking,
}

impl Passage {
    /// The first `count` chunks that `chunking` cuts from `ids`.
    pub fn new(ids: &[u32], chunking: Chunking, count: usize) -> Result<Self> {
        let chunking = Chunking { limit: Some(count), ..chunking };
        chunking.check()?;
        let end = chunking.offset(chunking.skipped + count - 1).checked_add(chunking.window());
        let ids = end.and_then(|end| ids.get(..end)).with_context(|| format!("{count} chunks need more tokens"))?;
        Ok(Self { ids: ids.to_vec(), chunking })
    }

    pub fn chunks(&self) -> usize {
        self.chunking.limit.unwrap_or_default()
    }

    /// Scored positions in a chunk.
    pub fn scored(&self) -> usize {
        self.chunking.window() - 1 - self.chunking.first_scored()
    }

    /// The chunks that `wanted` asks for, which must be cut in the same way.
    pub fn part(&self, wanted: Chunking) -> Result<Self> {
        let (own, end) = (&self.chunking, self.chunking.skipped + self.chunks());
        ensure!(wanted.context == own.context, "it was made with -c {}, not {}", own.context, wanted.context);
        ensure!(wanted.stride == own.stride, "it was made with another --ppl-stride");
        ensure!((own.skipped..end).contains(&wanted.skipped), "it has only chunks {} to {end}", own.skipped + 1);
        Self::new(&self.ids, wanted, wanted.limit.unwrap_or(usize::MAX).min(end - wanted.skipped))
    }

    /// Enough tokens for [`Chunking::samples`], which wants a text to go on beyond a single chunk.
    pub fn padded_ids(&self) -> Vec<u32> {
        let mut ids = self.ids.clone();
        ids.resize(self.chunking.tokens_needed().unwrap_or(ids.len()), 0);
        ids
    }

    pub fn samples(&self, bos: Option<u32>) -> Result<Vec<Sample>> {
        self.chunking.samples(&self.padded_ids(), bos)
    }

    pub fn check_range(&self, vocabulary: usize) -> Result<()> {
        match self.ids.iter().position(|&id| id as usize >= vocabulary) {
            Some(at) => bail!("token {at} has the id {}, and the vocabulary only {vocabulary}", self.ids[at]),
            None => Ok(()),
        }
    }

    /// Checks that `tokenizer` makes these tokens of the text.
    pub fn check_text(&self, text: &TextSettings, tokenizer: &Tokenizer) -> Result<()> {
        let found = tokenizer.encode_first(&text.read()?, text.parse_special, self.ids.len())?;
        let Some(at) = (0..self.ids.len()).find(|&at| found.get(at) != self.ids.get(at)) else { return Ok(()) };
        let name = |&id: &u32| format!("{id} {}", quoted(&tokenizer.piece(id)));
        let before: Vec<u8> = found[at.saturating_sub(8)..at].iter().flat_map(|&id| tokenizer.piece(id)).collect();
        bail!(
            "the text's tokens differ from the base's at position {at}, after {}: {} in place of {}",
            quoted(&before),
            found.get(at).map_or("the end of the text".into(), name),
            name(&self.ids[at])
        )
    }
}

fn quoted(bytes: &[u8]) -> String {
    format!("\"{}\"", printable(&String::from_utf8_lossy(bytes)))
}

const PREFIX: &str = "tokenizer.ggml.";

/// All that decides how a model cuts a text into tokens.
pub(super) fn tokenizer_keys(metadata: &Metadata) -> Metadata {
    metadata.iter().filter(|(key, _)| key.starts_with(PREFIX)).map(|(key, value)| (key, value.clone())).collect()
}

/// What a model must share with its base.
pub(super) struct Vocabulary<'a> {
    /// At least the base's [`tokenizer_keys`].
    pub keys: &'a Metadata,
    /// Those of the head, which may be more than the tokenizer has.
    pub rows: usize,
    pub bos: Option<u32>,
}

impl Vocabulary<'_> {
    /// Checks that an id means the same to `model`, and that it would see the same passage.
    pub fn check(&self, model: &Model, passage: &Passage, text: Option<&TextSettings>) -> Result<()> {
        let (keys, rows) = (&model.file.metadata, model.description.vocabulary);
        let spellings = |keys| Metadata::required::<Vec<&[u8]>>(keys, "tokenizer.ggml.tokens");
        let (own, base) = (spellings(keys)?, spellings(self.keys)?);
        if let Some(id) = (0..own.len().max(base.len())).find(|&id| own.get(id) != base.get(id)) {
            let [own, base] = [own, base].map(|list| list.get(id).map_or("missing".into(), |token| quoted(token)));
            bail!("its tokens differ from the base's: token {id} is {own}, and in the base {base}");
        }
        ensure!(rows == self.rows, "its tokens differ from the base's: its head has {rows} rows, not {}", self.rows);
        let mut names =
            keys.iter().chain(self.keys.iter()).map(|(name, _)| name).filter(|name| name.starts_with(PREFIX));
        let Some(differing) = names.find(|name| keys.value(name) != self.keys.value(name)) else { return Ok(()) };
        let tokenizer = model.tokenizer()?;
        let [own, base] = [tokenizer.bos(), self.bos].map(|bos| bos.map_or("no BOS".into(), |id| format!("BOS {id}")));
        ensure!(own == base, "its tokens differ from the base's at position 0: it has {own}, and the base {base}");
        let differing = printable(differing);
        let advice = || format!("its {differing} differs from the base's; name the text with -f, to check the tokens");
        passage.check_text(text.with_context(advice)?, &tokenizer)
    }
}
