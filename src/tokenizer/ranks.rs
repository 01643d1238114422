//! Byte-pair merging by rank, done by the `tokenizers` crate.
//!
//! Building the crate's model from a quarter of a million merges takes far longer than using it. A merge can only
//! apply if its result occurs in the text, so the model is built for each call, from those alone.
//!
//! That model has symbols of its own, which become tokens afterwards. So a merge or a character that has no token
//! takes part as it does in llama.cpp.

use std::borrow::Cow;

use ahash::{AHashMap, AHashSet};
use anyhow::{Result, anyhow};
use tokenizers::models::bpe::{BPE, BpeConfig};
use tokenizers::pipeline::Tokenize;

use crate::gguf::Metadata;

/// The stored merges, each `left right`, the first to apply first.
pub(super) struct Ranks<'a>(Vec<&'a [u8]>);

impl<'a> Ranks<'a> {
    pub fn new(metadata: &'a Metadata) -> Result<Self> {
        Ok(Self(metadata.required("tokenizer.ggml.merges")?))
    }

    pub fn pairs(&self) -> impl Iterator<Item = [&'a [u8]; 2]> {
        self.0.iter().filter_map(|merge| {
            let space = 1 + merge.iter().skip(1).position(|&byte| byte == b' ')?;
            Some([&merge[..space], &merge[space + 1..]])
        })
    }

    /// The ids of each word. `known` gives the token of a word that is not to be merged, and `tokens` those of a
    /// symbol that merging left.
    pub fn merge(
        &self,
        words: &[Cow<str>],
        known: impl Fn(&str) -> Option<u32>,
        tokens: impl Fn(&[u8]) -> Result<Vec<u32>>,
    ) -> Result<Vec<Vec<u32>>> {
        let known: Vec<_> = words.iter().map(|word| known(word)).collect();
        let open: Vec<_> = words.iter().zip(&known).filter(|(_, id)| id.is_none()).map(|(word, _)| &**word).collect();
        let (model, symbols) = self.model_for(&open)?;
        let (mut scratch, mut merged, mut resolved) = (model.init_scratch(), Vec::new(), AHashMap::new());
        let mut encode = |word: &str| {
            merged.clear();
            model.tokenize(word, &mut scratch, &mut merged).map_err(|error| anyhow!(error))?;
            let mut ids = Vec::with_capacity(merged.len());
            for symbol in merged.iter().map(|symbol| symbol.id()) {
                if !resolved.contains_key(&symbol) {
                    resolved.insert(symbol, tokens(symbols[symbol as usize].as_bytes())?);
                }
                ids.extend(&resolved[&symbol]);
            }
            Ok(ids)
        };
        words.iter().zip(known).map(|(word, id)| id.map_or_else(|| encode(word), |id| Ok(vec![id]))).collect()
    }

    /// A model that is right for these words, and the spellings of its symbols.
    fn model_for(&self, words: &[&str]) -> Result<(BPE, Vec<String>)> {
        let sieve = Sieve::new(words);
        let mut seen = AHashSet::new();
        // Of repeated merges llama.cpp keeps the first, and the crate the last.
        let possible = self.pairs().filter(|&pair| !pair[1].is_empty() && sieve.may_hold(pair) && seen.insert(pair));
        let text = |bytes| str::from_utf8(bytes).ok().map(String::from);
        let merges: Vec<_> = possible.filter_map(|[left, right]| text(left).zip(text(right))).collect();
        let letters: AHashSet<char> = words.iter().flat_map(|word| word.chars()).collect();
        let parts = merges.iter().flat_map(|(left, right)| [left.clone(), right.clone(), format!("{left}{right}")]);
        let symbols: AHashSet<String> = letters.into_iter().map(String::from).chain(parts).collect();
        let symbols = Vec::from_iter(symbols);
        let mut config = BpeConfig::default();
        config.vocab = symbols.iter().cloned().zip(0..).collect();
        config.merges = merges;
        config.cache_capacity = 0;
        Ok((BPE::from_config(config).map_err(|error| anyhow!(error))?, symbols))
    }
}

/// One bit for the hash of every run of up to eight bytes in some words.
struct Sieve(Vec<u64>);

impl Sieve {
    const BITS: u32 = 22;

    fn new(words: &[&str]) -> Self {
        let mut bits = vec![0; 1 << (Self::BITS - 6)];
        for word in words {
            for (length, run) in (1..).zip(Self::runs(word.as_bytes().iter())) {
                for kept in 1..=length.min(8) {
                    let bit = Self::bit(run & u64::MAX >> (64 - 8 * kept));
                    bits[bit / 64] |= 1 << (bit % 64);
                }
            }
        }
        Self(bits)
    }

    /// False only if no word holds the two parts side by side.
    fn may_hold(&self, [left, right]: [&[u8]; 2]) -> bool {
        Self::runs(left.iter().chain(right)).map(Self::bit).all(|bit| self.0[bit / 64] >> (bit % 64) & 1 == 1)
    }

    /// The last eight bytes at each position.
    fn runs<'b>(bytes: impl Iterator<Item = &'b u8>) -> impl Iterator<Item = u64> {
        bytes.scan(0, |run, &byte| {
            *run = *run << 8 | u64::from(byte);
            Some(*run)
        })
    }

    fn bit(run: u64) -> usize {
        (run.wrapping_mul(0x9E37_79B9_7F4A_7C15) >> (64 - Self::BITS)) as usize
    }
}
