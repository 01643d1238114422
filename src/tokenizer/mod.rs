//! Turns text into the token ids that llama.cpp gives, from a GGUF file's metadata alone.
//!
//! One differing id shifts every later chunk, so where llama.cpp and a model's original tokenizer differ, this follows
//! llama.cpp, and an unknown setting is an error.
//!
//! Special tokens are cut out first. The fragments between them are cut into words that no token spans, and each
//! distinct word is merged once.

mod bytes;
mod families;
mod ranks;
mod scores;
mod special;
mod split;
mod vocabulary;

use std::borrow::Cow;

use ahash::AHashMap;
use anyhow::{Context, Result, bail, ensure};

use crate::gguf::Metadata;
use families::Family;
use ranks::Ranks;
use scores::Scores;
use special::{Fragment, Specials};
use split::{Patterns, Spaces};
use vocabulary::{Kind, Vocabulary};

pub struct Tokenizer<'a> {
    vocabulary: Vocabulary<'a>,
    specials: Specials<'a>,
    model: Model<'a>,
    bos: Option<u32>,
}

enum Model<'a> {
    /// `gpt2`. With `whole`, a word that is a token is that token, even if merging would not reach it.
    ByteLevel {
        patterns: Patterns,
        whole: bool,
        ranks: Ranks<'a>,
    },
    /// `llama`. With `prefix`, a space goes before every fragment.
    SentencePiece {
        spaces: Spaces,
        prefix: bool,
        scores: Scores,
    },
    Gemma4 {
        spaces: Spaces,
        ranks: Ranks<'a>,
    },
}

/// A text, after it has been cut up.
#[derive(Clone, Copy)]
enum Item {
    Token(u32),
    /// An index among the distinct words.
    Word(u32),
}

impl<'a> Tokenizer<'a> {
    pub fn new(metadata: &'a Metadata) -> Result<Self> {
        ensure!(
            metadata.optional("tokenizer.ggml.add_eos_token")? != Some(true),
            "the model asks for an end token after every text, for which perplexity is not defined; to score it \
             without one, add --override-kv tokenizer.ggml.add_eos_token=bool:false"
        );
        let vocabulary = Vocabulary::new(metadata)?;
        let asked = metadata.optional("tokenizer.ggml.add_bos_token")?;
        let pre = metadata.optional("tokenizer.ggml.pre")?.filter(|name: &&str| !name.is_empty());
        let (model, add_bos, default_bos) = match (metadata.required("tokenizer.ggml.model")?, pre) {
            ("gemma4", _) | ("gpt2", Some("gemma4")) => {
                let ranks = Ranks::new(metadata)?;
                (Model::Gemma4 { spaces: Spaces::new(ranks.pairs()), ranks }, true, None)
            }
            ("gpt2", _) => {
                let family = Family::named(pre.unwrap_or("default"))?;
                let (patterns, ranks) = (Patterns::new(family)?, Ranks::new(metadata)?);
                (Model::ByteLevel { patterns, whole: family.whole, ranks }, asked.unwrap_or(family.bos), Some(11))
            }
            ("llama", _) => {
                let spaces = Spaces::new(vocabulary.spellings().iter().map(|&token| [token, &[]]));
                let prefix = metadata.optional("tokenizer.ggml.add_space_prefix")?.unwrap_or(true);
                let scores = Scores::new(metadata, &vocabulary)?;
                (Model::SentencePiece { spaces, prefix, scores }, asked.unwrap_or(true), Some(1))
            }
            (other, _) => bail!("tokenizer {other:?} is not supported; gpt2, llama and gemma4 are"),
        };
        let in_range = |id: &i64| (0..vocabulary.spellings().len() as i64).contains(id);
        let bos = metadata.optional("tokenizer.ggml.bos_token_id")?.filter(in_range).or(default_bos.filter(in_range));
        let bos = add_bos.then(|| bos.context("the model needs a BOS token, but has no valid bos_token_id"));
        let (bos, specials) = (bos.transpose()?.map(|id| id as u32), Specials::new(metadata, &vocabulary)?);
        Ok(Self { vocabulary, specials, model, bos })
    }

    /// The token that goes in front of a text, if the model has one added.
    pub fn bos(&self) -> Option<u32> {
        self.bos
    }

    /// The number of tokens. Every id from [`Self::encode`] is below it.
    pub fn size(&self) -> usize {
        self.vocabulary.spellings().len()
    }

    /// The ids of `text`, with [`Self::bos`] in front. Control tokens spelled out in it are plain text unless
    /// `parse_special` is set.
    pub fn encode(&self, text: &[u8], parse_special: bool) -> Result<Vec<u32>> {
        Ok(self.encode_all(&[text], parse_special)?.remove(0))
    }

    /// The same for many texts. Each call passes over the whole vocabulary, so this is far quicker than a call for each.
    pub fn encode_all(&self, texts: &[impl AsRef<[u8]>], parse_special: bool) -> Result<Vec<Vec<u32>>> {
        self.encode_words(texts, parse_special, usize::MAX)
    }

    /// The first `count` ids of [`Self::encode`], or all if there are fewer, without the work for the others.
    pub fn encode_first(&self, text: &[u8], parse_special: bool, count: usize) -> Result<Vec<u32>> {
        // Nearly every word has an id; one made only of bytes that the vocabulary lacks has none.
        let mut ids = self.encode_words(&[text], parse_special, count)?.remove(0);
        if ids.len() < count && count <= text.len() {
            ids = self.encode(text, parse_special)?;
        }
        ids.truncate(count);
        Ok(ids)
    }

    /// The ids of each text's first `limit` words and special tokens.
    fn encode_words(&self, texts: &[impl AsRef<[u8]>], parse_special: bool, limit: usize) -> Result<Vec<Vec<u32>>> {
        let mut distinct = AHashMap::<Box<[u8]>, u32>::new();
        let mut cut = |text: &[u8]| {
            let mut items = Vec::from_iter(self.bos.map(Item::Token));
            for fragment in self.specials.cut(text, parse_special) {
                match fragment {
                    _ if items.len() >= limit => break,
                    Fragment::Token(id) => items.push(Item::Token(id)),
                    Fragment::Text(text) => self.split(text, |word| {
                        if items.len() >= limit {
                            return;
                        }
                        let (known, next) = (distinct.get(word).copied(), distinct.len() as u32);
                        items.push(Item::Word(known.unwrap_or_else(|| *distinct.entry(word.into()).or_insert(next))));
                    })?,
                }
            }
            Ok(items)
        };
        let texts = texts.iter().map(|text| cut(text.as_ref())).collect::<Result<Vec<_>>>()?;
        let mut words = vec![&[][..]; distinct.len()];
        distinct.iter().for_each(|(word, &index)| words[index as usize] = word);
        let merged = self.merge(&words)?;
        let join = |items: Vec<Item>| {
            let mut ids = Vec::with_capacity(items.len());
            for item in items {
                match item {
                    Item::Token(id) => ids.push(id),
                    Item::Word(index) => ids.extend(&merged[index as usize]),
                }
            }
            ids
        };
        Ok(texts.into_iter().map(join).collect())
    }

    /// The bytes that a token stands for, which need not be whole characters. An id past the vocabulary has none.
    pub fn piece(&self, id: u32) -> Vec<u8> {
        let Some(&spelling) = self.vocabulary.spellings().get(id as usize) else { return Vec::new() };
        let decoded = match (self.vocabulary.kind(id), &self.model) {
            (Kind::Control | Kind::UserDefined, _) => None,
            (_, Model::ByteLevel { .. }) => bytes::from_alphabet(spelling),
            _ => bytes::from_byte_token(spelling).map(|byte| vec![byte]).or_else(|| split::restore_spaces(spelling)),
        };
        decoded.unwrap_or_else(|| spelling.to_vec())
    }

    /// The control tokens that `text` spells out, each with its count, the most frequent first. `<unk>` is none of them:
    /// the standard test text is full of it.
    pub fn control_tokens_in(&self, text: &[u8]) -> Vec<(String, usize)> {
        self.specials.controls_in(text)
    }

    fn split(&self, fragment: &[u8], word: impl FnMut(&[u8])) -> Result<()> {
        match &self.model {
            Model::ByteLevel { patterns, .. } => patterns.split(&bytes::repair(fragment), word)?,
            Model::SentencePiece { spaces, prefix, .. } => spaces.split(fragment, *prefix, word),
            Model::Gemma4 { spaces, .. } => spaces.split_lines(&bytes::repair(fragment), word),
        }
        Ok(())
    }

    fn merge(&self, words: &[&[u8]]) -> Result<Vec<Vec<u32>>> {
        let vocabulary = &self.vocabulary;
        match &self.model {
            Model::ByteLevel { whole, ranks, .. } => {
                let spelled: Vec<_> = words.iter().map(|word| Cow::from(bytes::to_alphabet(word))).collect();
                let known = |word: &str| vocabulary.id(word.as_bytes()).filter(|_| *whole);
                ranks.merge(&spelled, known, |symbol| {
                    // Of a symbol that is no token, llama.cpp keeps the bytes that are tokens and drops the rest.
                    let parts = || symbol.chunks(1).filter_map(|byte| vocabulary.id(byte)).collect();
                    Ok(vocabulary.id(symbol).map_or_else(parts, |id| vec![id]))
                })
            }
            Model::SentencePiece { scores, .. } => words.iter().map(|word| scores.merge(word, vocabulary)).collect(),
            Model::Gemma4 { ranks, .. } => {
                let mut merged = {
                    let spelled: Vec<_> = words.iter().map(|word| String::from_utf8_lossy(word)).collect();
                    let known = |word: &str| vocabulary.id(word.as_bytes()).filter(|_| word.starts_with('\n'));
                    ranks.merge(&spelled, known, |symbol| vocabulary.ids_or_bytes(symbol))?
                };
                for (word, ids) in words.iter().zip(&mut merged).filter(|(word, _)| bytes::is_surrogate(word)) {
                    *ids = vocabulary.ids_or_bytes(word)?;
                }
                Ok(merged)
            }
        }
    }
}
