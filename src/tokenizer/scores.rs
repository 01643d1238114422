//! SentencePiece's merging: of all neighbours that spell a token, the pair with the highest score joins first, and the
//! leftmost on a tie.
//!
//! The `tokenizers` crate cannot do this exactly: it breaks ties by rank, and takes only valid UTF-8.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use anyhow::{Result, ensure};

use super::bytes::characters;
use super::vocabulary::Vocabulary;
use crate::gguf::Metadata;

/// For each token, an integer that orders as its score does.
pub(super) struct Scores(Vec<i32>);

impl Scores {
    pub fn new(metadata: &Metadata, vocabulary: &Vocabulary) -> Result<Self> {
        let count = vocabulary.spellings().len();
        let scores: Vec<f32> = metadata.optional("tokenizer.ggml.scores")?.unwrap_or_else(|| vec![0.0; count]);
        ensure!(scores.len() >= count, "the model has {count} tokens, but only {} scores", scores.len());
        let ordered = |score: &f32| score.abs().to_bits().cast_signed() * if *score < 0.0 { -1 } else { 1 };
        Ok(Self(scores.iter().map(ordered).collect()))
    }

    pub fn merge(&self, word: &[u8], vocabulary: &Vocabulary) -> Result<Vec<u32>> {
        // Symbols are linked by byte offset: where the one that starts here ends (0 if none does), and where the one
        // that ends here starts.
        let (mut ends, mut starts) = (vec![0; word.len() + 1], vec![0; word.len() + 1]);
        let candidate = |start: usize, end: usize| {
            vocabulary.id(&word[start..end]).map(|id| (self.0[id as usize], Reverse(start), end))
        };
        let (mut queue, mut start) = (BinaryHeap::new(), 0);
        for character in characters(word) {
            let end = start + character.len();
            (ends[start], starts[end]) = (end, start);
            if start > 0 {
                queue.extend(candidate(starts[start], end));
            }
            start = end;
        }
        while let Some((_, Reverse(start), end)) = queue.pop() {
            let middle = ends[start];
            if middle == 0 || ends[middle] != end {
                continue;
            }
            (ends[start], ends[middle], starts[end]) = (end, 0, start);
            if start > 0 {
                queue.extend(candidate(starts[start], end));
            }
            if end < word.len() {
                queue.extend(candidate(start, ends[end]));
            }
        }
        let mut ids = Vec::new();
        for (start, &end) in ends.iter().enumerate().filter(|(_, end)| **end > 0) {
            ids.extend(vocabulary.ids_or_bytes(&word[start..end])?);
        }
        Ok(ids)
    }
}
