//! Importance matrices: for each weight matrix and expert, the mean square of each input column over a text.
//!
//! Files come in two forms, told apart by their first bytes. Both are read into sums and counts, so that any two merge
//! by addition.

mod gguf_form;
mod legacy;

use std::collections::BTreeMap;
use std::io::{Read, Write};
use std::path::Path;

use anyhow::{Context, Result, ensure};

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Imatrix {
    /// By the weight's full name.
    pub entries: BTreeMap<String, Entry>,
    /// The names of the texts.
    pub datasets: Vec<String>,
    pub chunks: u32,
    /// Tokens in a chunk.
    pub chunk_size: u32,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Entry {
    /// The sums of squares of each expert's columns, one expert after another.
    pub sums: Vec<f32>,
    /// The tokens summed, for each expert. The legacy form has one count for all.
    pub counts: Vec<f32>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, clap::ValueEnum, serde::Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Form {
    #[default]
    Gguf,
    /// The legacy form, which is the only one that ik_llama.cpp reads
    Dat,
}

impl Imatrix {
    /// Reads a file of either form. Every value in the result is finite and not negative.
    pub fn open(path: &Path) -> Result<Self> {
        let read = || {
            let mut magic = Vec::new();
            std::fs::File::open(path)?.take(4).read_to_end(&mut magic)?;
            let imatrix = if magic == b"GGUF" { gguf_form::read(path)? } else { legacy::read(path)? };
            imatrix.check()?;
            anyhow::Ok(imatrix)
        };
        read().with_context(|| format!("cannot read the imatrix {}", path.display()))
    }

    pub fn write(&self, form: Form, out: &mut dyn Write) -> Result<()> {
        self.check()?;
        match form {
            Form::Gguf => gguf_form::write(self, out),
            Form::Dat => legacy::write(self, out),
        }
    }

    /// The mean squares for a weight, one expert after another.
    pub fn importance(&self, name: &str) -> Option<Vec<f32>> {
        self.entries.get(name).map(Entry::means)
    }

    /// Adds what `other` has seen, as if its text had followed ours.
    pub fn merge(&mut self, other: Self) -> Result<()> {
        for (name, entry) in other.entries {
            match self.entries.get_mut(&name) {
                Some(own) => own.merge(&entry).with_context(|| format!("entry {name}"))?,
                None => drop(self.entries.insert(name, entry)),
            }
        }
        self.datasets.extend(other.datasets);
        self.chunks = self.chunks.saturating_add(other.chunks);
        self.chunk_size = self.chunk_size.max(other.chunk_size);
        Ok(())
    }

    fn check(&self) -> Result<()> {
        ensure!(!self.entries.is_empty(), "it has no entries");
        for (name, Entry { sums, counts }) in &self.entries {
            let (values, experts) = (sums.len(), counts.len());
            ensure!(values > 0 && values.is_multiple_of(experts), "{name} has {values} values for {experts} experts");
            let bad = sums.iter().chain(counts).find(|value| !(0.0..=f32::MAX).contains(*value));
            ensure!(bad.is_none(), "{name} holds {}, which is no sum of squares", bad.unwrap_or(&0.0));
        }
        Ok(())
    }
}

impl Entry {
    pub fn columns(&self) -> usize {
        self.sums.len() / self.counts.len()
    }

    /// An expert that saw no token gets 1 in every column.
    pub fn means(&self) -> Vec<f32> {
        let experts = self.sums.chunks(self.columns()).zip(&self.counts);
        experts
            .flat_map(|(sums, &count)| sums.iter().map(move |sum| if count >= 1.0 { sum / count } else { 1.0 }))
            .collect()
    }

    /// The experts that no token reached.
    pub fn unreached(&self) -> Vec<usize> {
        (0..self.counts.len()).filter(|&expert| self.counts[expert] == 0.0).collect()
    }

    /// Gives each expert a count of its own, where the legacy form had one for all. That form marks an expert that
    /// saw nothing by means of exactly 1, which must not be added to real ones.
    fn by_expert(&self, experts: usize) -> Self {
        if self.counts.len() == experts {
            return self.clone();
        }
        let mut entry = Self { sums: self.sums.clone(), counts: vec![self.counts[0]; experts] };
        for (sums, count) in entry.sums.chunks_mut(self.sums.len() / experts).zip(&mut entry.counts) {
            if sums.iter().all(|sum| sum == count) {
                sums.fill(0.0);
                *count = 0.0;
            }
        }
        entry
    }

    fn merge(&mut self, other: &Self) -> Result<()> {
        let (ours, theirs) = (self.counts.len(), other.counts.len());
        ensure!(
            self.sums.len() == other.sums.len() && (ours == theirs || ours.min(theirs) == 1),
            "{} values for {ours} experts cannot be merged with {} for {theirs}: they are of different models",
            self.sums.len(),
            other.sums.len()
        );
        let other = other.by_expert(ours.max(theirs));
        *self = self.by_expert(ours.max(theirs));
        let own = self.sums.iter_mut().chain(&mut self.counts);
        own.zip(other.sums.iter().chain(&other.counts)).for_each(|(own, added)| *own += added);
        Ok(())
    }
}
