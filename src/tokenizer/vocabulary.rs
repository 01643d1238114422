//! The tokens' spellings and kinds, borrowed from the metadata.

use ahash::AHashMap;
use anyhow::{Context, Result, bail, ensure};

use crate::gguf::Metadata;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Kind {
    Plain,
    Unknown,
    Control,
    UserDefined,
}

pub(super) struct Vocabulary<'a> {
    spellings: Vec<&'a [u8]>,
    kinds: Vec<Kind>,
    ids: AHashMap<&'a [u8], u32>,
}

/// llama.cpp takes these for control tokens whatever their stored kind.
const ENDINGS: &str = "<|eot_id|> <|eot|> <|eom_id|> <|im_end|> <|end|> <|endoftext|> <|end_of_text|> <end_of_turn> \
    <end_of_utterance> </s> <eos> <turn|> <|tool_response> <|user|> <|observation|> <|return|> <|call|> <|calls|> \
    <|flush|> <EOT> _<EOT> [EOT] [EOS] [e~[ <｜end▁of▁sentence｜>";

/// So it does with one token for each fill-in-the-middle role that has no id key.
const INFILL: [(&str, &str); 6] = [
    ("fim_pre", "<|fim_prefix|> <fim-prefix> <fim_prefix> <｜fim▁begin｜> <PRE> ▁<PRE> <|code_prefix|>"),
    ("fim_suf", "<|fim_suffix|> <fim-suffix> <fim_suffix> <｜fim▁hole｜> <SUF> ▁<SUF> <|code_suffix|>"),
    ("fim_mid", "<|fim_middle|> <fim-middle> <fim_middle> <｜fim▁end｜> <MID> ▁<MID> <|code_middle|>"),
    ("fim_pad", "<|fim_pad|> <fim-pad> <fim_pad> <PAD> [PAD]"),
    ("fim_rep", "<|fim_repo|> <|repo_name|> <fim-repo> <REPO> <reponame>"),
    ("fim_sep", "<|file_sep|>"),
];

/// And these for user-defined ones.
const CHANNELS: &str = "<|channel|> <|message|> <|start|> <|constrain|>";

impl<'a> Vocabulary<'a> {
    pub fn new(metadata: &'a Metadata) -> Result<Self> {
        let spellings: Vec<&[u8]> = metadata.required("tokenizer.ggml.tokens")?;
        let count = spellings.len();
        let mut ids = AHashMap::with_capacity(count);
        for (id, &spelling) in (0..).zip(&spellings).filter(|(_, spelling)| !spelling.is_empty()) {
            if let Some(first) = ids.insert(spelling, id) {
                bail!("tokens {first} and {id} are both {:?}", String::from_utf8_lossy(spelling));
            }
        }
        let stored: Vec<i64> = metadata.optional("tokenizer.ggml.token_type")?.unwrap_or_else(|| vec![1; count]);
        ensure!(stored.len() >= count, "the model has {count} tokens, but only {} token types", stored.len());
        let kind = |stored: &i64| match stored {
            2 => Kind::Unknown,
            3 => Kind::Control,
            4 => Kind::UserDefined,
            _ => Kind::Plain,
        };
        let mut kinds: Vec<_> = stored[..count].iter().map(kind).collect();
        let present = |list: &'static str| list.split(' ').filter_map(|name| ids.get(name.as_bytes()).copied());
        let unnamed =
            INFILL.iter().filter(|(role, _)| metadata.value(&format!("tokenizer.ggml.{role}_token_id")).is_none());
        for id in present(ENDINGS).chain(unnamed.filter_map(|(_, list)| present(list).next())) {
            kinds[id as usize] = Kind::Control;
        }
        present(CHANNELS).for_each(|id| kinds[id as usize] = Kind::UserDefined);
        // In Gemma 4's vocabulary, which this token marks, `</s>` is only an HTML tag.
        if present("<|tool_response>").next().is_some() {
            present("</s>").for_each(|id| kinds[id as usize] = Kind::Plain);
        }
        Ok(Self { spellings, kinds, ids })
    }

    pub fn spellings(&self) -> &[&'a [u8]] {
        &self.spellings
    }

    pub fn kind(&self, id: u32) -> Kind {
        self.kinds[id as usize]
    }

    pub fn id(&self, spelling: &[u8]) -> Option<u32> {
        self.ids.get(spelling).copied()
    }

    /// A symbol's token, or else a byte token for each of its bytes.
    pub fn ids_or_bytes(&self, symbol: &[u8]) -> Result<Vec<u32>> {
        let byte_token = |&byte: &u8| {
            let id = self.id(format!("<0x{byte:02X}>").as_bytes()).or_else(|| self.id(&[byte]));
            id.with_context(|| format!("the text has the byte {byte:#04x}, for which the model has no token"))
        };
        self.id(symbol).map_or_else(|| symbol.iter().map(byte_token).collect(), |id| Ok(vec![id]))
    }
}
