//! llama.cpp's base files, which hold a 16-bit log-probability for every token at every scored position.
//!
//! Both ways, the model first runs as a [`Base`] does. Its head then runs again in waves of bounded size, while the
//! file is written or read strictly front to back, so that it may be a pipe.

mod record;
mod rows;

use std::fs::File;
use std::io::{self, Read, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use rayon::prelude::*;

use self::record::Record;
use super::{Base, Model, Monitor, Passage, RunSettings, Runner, Scoring, TextSettings, Tokens};
use crate::metrics::divergence::{Compared, Divergence};
use crate::metrics::perplexity::Chunking;
use crate::report::LOGITS_MAGIC;

const HEADER_BYTES: usize = 20;
const MAX_VOCABULARY: usize = 1 << 24;

/// Records that are converted between two calls to the file: few enough to stay in cache.
fn group_rows() -> usize {
    8 * rayon::current_num_threads()
}

/// The exact size of a file, which a header can make larger than 64 bits hold.
fn size(context: usize, vocabulary: usize, chunks: usize) -> u128 {
    let chunk = 4 * context + (context - 1 - context / 2) * 2 * record::words(vocabulary);
    HEADER_BYTES as u128 + chunks as u128 * chunk as u128
}

/// A base file whose header has been read.
pub struct LogitsFile {
    pub passage: Passage,
    path: PathBuf,
    vocabulary: usize,
    file: File,
    /// The first record, which was read to find a poisoned file before the long work.
    ahead: Vec<u16>,
}

/// A model against a base file.
pub struct AgainstFile {
    pub divergence: Divergence,
    /// How many targets were less likely than the file can say. They make the base's perplexity too low.
    pub clamped_targets: usize,
}

impl LogitsFile {
    /// The size of the file for a scoring. The format knows only plain chunks from the start of a text.
    pub fn bytes(Scoring { model, chunking, plan, .. }: &Scoring) -> Result<usize> {
        ensure!(
            chunking.stride.is_none() && chunking.skipped == 0,
            "a base file cannot record --ppl-stride or --first-chunk"
        );
        Ok(size(chunking.context, model.description.vocabulary, plan.samples.len()).try_into()?)
    }

    /// Writes the file for what [`Base::run`] left of `scoring`.
    pub fn write(scoring: &Scoring, base: &Base, out: &mut (dyn Write + Send)) -> Result<()> {
        Self::bytes(scoring)?;
        let (Base { passage, .. }, vocabulary, tallies) = (base, base.head.matrix.outputs(), base.tallies().concat());
        out.write_all(LOGITS_MAGIC)?;
        for count in [passage.chunking.context, vocabulary, passage.chunks()] {
            out.write_all(&i32::try_from(count)?.to_le_bytes())?;
        }
        out.write_all(bytemuck::cast_slice(&passage.ids))?;
        let (words, mut records) = (record::words(vocabulary), vec![]);
        rows::for_each(scoring, base, |first, logits| {
            for (logits, tallies) in logits.chunks(group_rows() * vocabulary).zip(tallies[first..].chunks(group_rows()))
            {
                records.resize(logits.len() / vocabulary * words, 0);
                let rows = logits.par_chunks(vocabulary).zip(tallies).zip(records.par_chunks_mut(words));
                rows.for_each(|((logits, tally), record)| record::encode(logits, tally, record));
                out.write_all(bytemuck::cast_slice(&records))?;
            }
            Ok(())
        })
    }

    /// Reads the header, the tokens and the first record. The length of a regular file is checked too.
    pub fn open(path: &Path) -> Result<Self> {
        Self::read_start(path).with_context(|| named(path))
    }

    fn read_start(path: &Path) -> Result<Self> {
        let (mut file, mut header) = (File::open(path)?, vec![]);
        (&file).take(HEADER_BYTES as u64).read_to_end(&mut header)?;
        ensure!(!header.starts_with(b"GGUF"), "it is a GGUF file, which `gperplexity compare --base` takes");
        let is_ours = header.iter().zip(LOGITS_MAGIC).all(|(found, expected)| found == expected);
        ensure!(is_ours, "it is not one: it does not start with _logits_");
        ensure!(header.len() == HEADER_BYTES, "it is cut short: it has only {} bytes", header.len());
        let counts: [u32; 3] = bytemuck::pod_read_unaligned(&header[LOGITS_MAGIC.len()..]);
        let [context, vocabulary, chunks] = counts.map(|count| count as usize);
        let chunking = Chunking { context, limit: Some(chunks), ..Default::default() };
        ensure!(
            chunking.check().is_ok() && (1..=MAX_VOCABULARY).contains(&vocabulary),
            "its header is damaged: it says {chunks} chunks of {context} tokens, from a vocabulary of {vocabulary}"
        );
        let (found, expected) = (file.metadata()?, size(context, vocabulary, chunks));
        if found.is_file() && u128::from(found.len()) != expected {
            let problem = if u128::from(found.len()) < expected { "cut short" } else { "longer than its header says" };
            bail!("it is {problem}: it has {} bytes, and its {chunks} chunks take {expected}", found.len());
        }
        // The buffer grows only as bytes come, whatever a pipe's header promises.
        let (mut ids, length) = (vec![], 4 * context * chunks);
        (&file).take(length as u64).read_to_end(&mut ids)?;
        ensure!(ids.len() == length, "it is cut short: it ends within its tokens");
        let passage = Passage::new(&bytemuck::pod_collect_to_vec(&ids), chunking, chunks)?;
        passage.check_range(vocabulary)?;
        let mut ahead = vec![0; record::words(vocabulary)];
        read_records(&mut file, &mut ahead, 0)?;
        Record::new(&ahead, vocabulary)
            .decode(&mut vec![0.0; vocabulary])
            .with_context(|| poisoned(&chunking, 0, 0))?;
        Ok(Self { passage, path: path.into(), vocabulary, file, ahead })
    }

    /// Plans `model`'s run over the chunks of the file that `chunking` asks for. A text is only checked against them.
    pub fn scoring<'a>(
        &self,
        model: &'a Model,
        text: Option<&TextSettings>,
        chunking: Chunking,
        settings: &'a RunSettings,
        monitor: &'a dyn Monitor,
    ) -> Result<Scoring<'a>> {
        let check = || {
            let (passage, own, tokenizer) =
                (self.passage.part(chunking)?, model.description.vocabulary, model.tokenizer()?);
            ensure!(
                own == self.vocabulary,
                "it has a vocabulary of {} tokens, and the model one of {own}",
                self.vocabulary
            );
            text.map_or(Ok(()), |text| passage.check_text(text, &tokenizer))?;
            Ok((Tokens::without_text(passage.padded_ids(), tokenizer.bos()), passage.chunking))
        };
        let (runner, (tokens, chunking)) =
            Runner::open_during(settings, monitor, || check().with_context(|| named(&self.path)))?;
        Scoring::new(model, tokens, chunking, runner)
    }

    /// Runs what [`Self::scoring`] gave against the file, and shows each chunk to `on_chunk`, in order.
    pub fn compare(
        self,
        scoring: &Scoring,
        mut on_chunk: impl FnMut(&Compared) -> Result<()> + Send,
    ) -> Result<AgainstFile> {
        let (tested, Self { path, vocabulary, file, ahead, .. }) = (Base::run(scoring, |_| Ok(()))?, self);
        let (chunking, scored, words) = (scoring.chunking, tested.passage.scored(), record::words(vocabulary));
        let (mut file, tallies) = (bytemuck::cast_slice::<_, u8>(&ahead).chain(file), tested.tallies().concat());
        let skipped = (chunking.skipped * scored * 2 * words) as u64;
        io::copy(&mut file.by_ref().take(skipped), &mut io::sink()).with_context(|| named(&path))?;

        let (mut result, mut pairs, mut records) =
            (AgainstFile { divergence: Divergence::default(), clamped_targets: 0 }, vec![], vec![]);
        rows::for_each(scoring, &tested, |first, logits| {
            for (logits, first) in logits.chunks(group_rows() * vocabulary).zip((first..).step_by(group_rows())) {
                records.resize(logits.len() / vocabulary * words, 0);
                read_records(&mut file, &mut records, chunking.skipped + first / scored)
                    .with_context(|| named(&path))?;
                let compare = |decoded: &mut Vec<f32>, (at, (logits, record)): (usize, (&[f32], &[u16]))| {
                    let (record, row) = (Record::new(record, vocabulary), first + at);
                    record.decode(decoded).with_context(|| poisoned(&chunking, row / scored, row % scored))?;
                    let target = scoring.plan.samples[row / scored].scored[row % scored].target;
                    anyhow::Ok((record.pair(decoded, logits, &tallies[row], target), record.clamps(target)))
                };
                let rows = logits.par_chunks(vocabulary).zip(records.par_chunks(words)).enumerate().with_min_len(4);
                for compared in rows.map_init(|| vec![0.0; vocabulary], compare).collect::<Vec<_>>() {
                    let (pair, is_clamped) = compared.with_context(|| named(&path))?;
                    result.clamped_targets += usize::from(is_clamped);
                    pairs.push(pair);
                    if pairs.len() == scored {
                        let index = chunking.skipped + result.divergence.chunks.len();
                        on_chunk(result.divergence.push(index, std::mem::take(&mut pairs)))?;
                    }
                }
            }
            Ok(())
        })?;
        Ok(result)
    }
}

fn named(path: &Path) -> String {
    format!("the base file {}", path.display())
}

fn poisoned(chunking: &Chunking, sample: usize, scored: usize) -> String {
    let (chunk, position) = (chunking.skipped + sample + 1, chunking.first_scored() + scored);
    format!("it is damaged, or was written by a run that gave NaN: the record of chunk {chunk}, position {position}")
}

/// `chunks` is the number that have been read whole.
fn read_records(from: &mut impl Read, records: &mut [u16], chunks: usize) -> Result<()> {
    match from.read_exact(bytemuck::cast_slice_mut(records)) {
        Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => {
            bail!("it is cut short: it ends after {chunks} chunks")
        }
        result => Ok(result?),
    }
}
