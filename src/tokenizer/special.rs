//! Cuts special tokens out of a text.
//!
//! They are taken longest first, each from what the earlier ones left. A long token therefore beats a short one that
//! overlaps it from the left, which a single scan would get wrong.

use std::cmp::Reverse;

use anyhow::Result;
use memchr::memmem::Finder;

use super::vocabulary::{Kind, Vocabulary};
use crate::gguf::Metadata;

#[derive(Clone, Copy)]
pub(super) enum Fragment<'t> {
    Token(u32),
    /// Never empty.
    Text(&'t [u8]),
}

struct Special<'a> {
    id: u32,
    kind: Kind,
    finder: Finder<'a>,
    /// White space after it is dropped.
    strips: bool,
}

/// Longest first.
pub(super) struct Specials<'a>(Vec<Special<'a>>);

impl<'a> Specials<'a> {
    pub fn new(metadata: &Metadata, vocabulary: &Vocabulary<'a>) -> Result<Self> {
        let name = String::from_utf8_lossy(metadata.optional("general.name")?.unwrap_or_default()).to_lowercase();
        let phi = name.contains("phi-3") || name.contains("phi3");
        let special = |(id, &spelling): (u32, &&'a [u8])| {
            let kind = Some(vocabulary.kind(id)).filter(|&kind| kind != Kind::Plain && !spelling.is_empty())?;
            let strips = phi && !matches!(spelling, b"<unk>" | b"<s>" | b"<|endoftext|>");
            Some(Special { id, kind, finder: Finder::new(spelling), strips })
        };
        let mut specials: Vec<_> = (0..).zip(vocabulary.spellings()).filter_map(special).collect();
        specials.sort_by_key(|special| Reverse(special.finder.needle().len()));
        Ok(Self(specials))
    }

    pub fn cut<'t>(&self, text: &'t [u8], parse_special: bool) -> Vec<Fragment<'t>> {
        let fragment = |text: &'t [u8]| (!text.is_empty()).then_some(Fragment::Text(text));
        let mut fragments = Vec::from_iter(fragment(text));
        let wanted = self.0.iter().filter(|special| parse_special || special.kind == Kind::UserDefined);
        for special in wanted.filter(|special| special.finder.find(text).is_some()) {
            for old in std::mem::take(&mut fragments) {
                let Fragment::Text(mut rest) = old else {
                    fragments.push(old);
                    continue;
                };
                while let Some(at) = special.finder.find(rest) {
                    fragments.extend(fragment(&rest[..at]));
                    fragments.push(Fragment::Token(special.id));
                    rest = &rest[at + special.finder.needle().len()..];
                    while let (true, [b' ' | b'\t'..=b'\r', after @ ..]) = (special.strips, rest) {
                        rest = after;
                    }
                }
                fragments.extend(fragment(rest));
            }
        }
        fragments
    }

    pub fn controls_in(&self, text: &[u8]) -> Vec<(String, usize)> {
        let controls = self.0.iter().filter(|special| special.kind == Kind::Control).map(|special| &special.finder);
        let count = |finder: &Finder| (String::from_utf8_lossy(finder.needle()).into(), finder.find_iter(text).count());
        let mut found: Vec<(String, _)> = controls.map(count).collect();
        found.retain(|(spelling, count)| *count > 0 && spelling != "<unk>");
        found.sort_by_key(|&(_, count)| Reverse(count));
        found
    }
}
