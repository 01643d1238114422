//! Streams a plan into its files.
//!
//! A tensor goes in slabs, each shared among the threads while the one before is being written. The bytes that are read
//! also pass through the weight scan, and no file takes its name until all are whole and the scan has found no damage.

use std::io::{Read, Write};
use std::ops::Range;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use rayon::prelude::*;

use super::convert::Piece;
use super::{Plan, Planned};
use crate::commands::Monitor;
use crate::diagnose::Fault;
use crate::diagnose::scan::{Problem, Scanner};
use crate::gguf::{Metadata, TensorLayout, Value, Writer, check_unchanged, shard_name};
use crate::metrics::error::Error;
use crate::quant::Rows;
use crate::report::OutputFile;

/// The most weights that a thread takes at once, and the fewest.
const PIECE_WEIGHTS: Range<usize> = 1 << 14..1 << 18;
/// Enough that threads seldom wait for the last.
const PIECES_A_THREAD: usize = 16;

/// Gives a tensor's bytes if they were encoded elsewhere. It is asked for each converted tensor, in order.
pub type Encoded<'a> = dyn Fn(&Planned) -> Result<Option<Box<dyn Read + 'a>>> + 'a;

impl Plan {
    /// The files that `path` stands for, found to be writable, to have room, and to be neither the model nor `inputs`.
    pub fn outputs(&self, path: &Path, inputs: &[PathBuf]) -> Result<Vec<OutputFile>> {
        let shards = self.model.shard_paths();
        let paths = if self.settings.keep_split {
            let prefix = path.to_str().context("the name of a split model must be UTF-8")?.trim_end_matches(".gguf");
            (0..shards.len()).map(|index| shard_name(prefix, index, shards.len()).into()).collect()
        } else {
            vec![path.to_owned()]
        };
        let inputs = [shards, inputs].concat();
        let outputs = paths.iter().map(|path| OutputFile::new(path, &inputs)).collect::<Result<Vec<_>>>()?;
        outputs[0].ensure_room(self.file_bytes()?)?;
        Ok(outputs)
    }

    /// The size of all the files that it writes.
    pub fn file_bytes(&self) -> Result<usize> {
        let shards = if self.settings.keep_split { self.model.shard_paths().len() } else { 1 };
        let sizes = (0..shards).map(|shard| {
            let (keys, layouts) = self.header(shard, shards);
            Writer::new(std::io::sink(), &keys, &layouts).map(|writer| writer.total())
        });
        sizes.sum()
    }

    fn header(&self, shard: usize, shards: usize) -> (Metadata, Vec<TensorLayout>) {
        let mut keys = if shard == 0 { self.metadata.clone() } else { Metadata::default() };
        if self.settings.keep_split {
            keys.set("split.no", Value::U16(shard as u16));
            keys.set("split.count", Value::U16(shards as u16));
            keys.set("split.tensors.count", Value::I32(self.tensors.len() as i32));
        }
        (keys, self.tensors.iter().filter(|tensor| tensor.shard == shard).map(Planned::layout).collect())
    }

    /// Writes the [`Self::outputs`] on the current thread pool. `done` hears each tensor's index and error.
    pub fn write<'a>(
        &self,
        outputs: &'a [OutputFile],
        encoded: &Encoded,
        monitor: &dyn Monitor,
        mut done: impl FnMut(usize, Error) -> Result<()>,
    ) -> Result<()> {
        self.check()?;
        let job = Job { plan: self, monitor, scanner: Scanner::new(&self.model) };
        let total: usize = self.tensors.iter().map(|tensor| tensor.source.elements()).sum();
        let mut weights = 0;
        let mut draft = |(shard, output): (usize, &'a OutputFile)| {
            let (keys, layouts) = self.header(shard, outputs.len());
            let fill = |out: &mut (dyn Write + Send)| {
                let mut sink = Sink { writer: Writer::new(out, &keys, &layouts)?, ready: vec![], spare: vec![] };
                for (index, tensor) in self.tensors.iter().enumerate().filter(|(_, tensor)| tensor.shard == shard) {
                    let progress = |more| monitor.progress((weights + more) as f64 / total as f64, &tensor.name);
                    done(index, job.tensor(tensor, encoded, &mut sink, progress)?)?;
                    weights += tensor.source.elements();
                }
                sink.writer.append(&sink.ready)?;
                sink.writer.finish().map(drop)
            };
            output.draft(fill).map(|((), draft)| draft)
        };
        let drafts: Result<Vec<_>> = outputs.iter().enumerate().map(&mut draft).collect();
        check_unchanged(self.model.tensors())?;
        let mut findings = job.scanner.finish_some(|_| false, |_| Ok(()))?;
        // A matrix of zeros may be meant, and loses nothing here.
        findings.retain(|finding| finding.problem != Problem::AllZero);
        match Fault::of_damage(&self.model, &findings) {
            Some(fault) => Err(fault.into()),
            None => drafts?.into_iter().try_for_each(|draft| draft.commit()),
        }
    }
}

struct Sink<'a> {
    writer: Writer<&'a mut (dyn Write + Send)>,
    /// The last slab, not yet written.
    ready: Vec<u8>,
    spare: Vec<u8>,
}

struct Job<'a> {
    plan: &'a Plan,
    monitor: &'a dyn Monitor,
    scanner: Scanner,
}

/// Where a slab's bytes come from.
#[derive(Clone, Copy)]
enum Origin<'a> {
    Copied,
    Encoder(Option<&'a [f32]>),
    Elsewhere,
}

impl Job<'_> {
    fn tensor(&self, tensor: &Planned, encoded: &Encoded, sink: &mut Sink, progress: impl Fn(usize)) -> Result<Error> {
        let (source, columns) = (&*tensor.source, tensor.source.columns().max(1));
        let mut elsewhere = if tensor.is_converted() { encoded(tensor)? } else { None };
        let importance = self.plan.importance(tensor);
        let origin = match elsewhere {
            Some(_) => Origin::Elsewhere,
            None if tensor.is_converted() => Origin::Encoder(importance.as_deref()),
            None => Origin::Copied,
        };
        let (pieces, row_bytes) = (rayon::current_num_threads() * PIECES_A_THREAD, tensor.kind.row_bytes(columns));
        let weights = (source.elements() / pieces).clamp(PIECE_WEIGHTS.start, PIECE_WEIGHTS.end);
        let piece = weights.div_ceil(columns).next_multiple_of(source.kind.interleave);
        let slab = piece * (self.plan.settings.buffer_bytes / 2 / (piece * row_bytes).max(1)).clamp(1, pieces);
        let mut total = Error::default();
        for first in (0..if source.elements() > 0 { source.rows() } else { 0 }).step_by(slab) {
            let (Sink { writer, ready, spare }, rows) = (&mut *sink, first..source.rows().min(first + slab));
            spare.resize(rows.len() * row_bytes, 0);
            if let Some(bytes) = &mut elsewhere {
                bytes.read_exact(spare).with_context(|| format!("cannot read the encoded {}", tensor.name))?;
            }
            let parts = spare.par_chunks_mut(piece * row_bytes).enumerate();
            let work = |(index, out)| self.piece(tensor, origin, first + index * piece, out);
            let (written, errors) =
                rayon::join(|| writer.append(ready), || parts.map(work).collect::<Result<Vec<_>>>());
            total = written.and(errors)?.into_iter().chain([total]).sum();
            std::mem::swap(ready, spare);
            progress(rows.end * columns);
        }
        // A scale for the whole tensor follows its rows.
        if !tensor.is_converted() {
            sink.ready.extend(&source.bytes()[source.rows() * source.row_bytes()..]);
        }
        Ok(total)
    }

    fn piece(&self, tensor: &Planned, origin: Origin, first: usize, out: &mut [u8]) -> Result<Error> {
        self.monitor.goes_on()?;
        let source = &*tensor.source;
        let rows = first..first + out.len() / tensor.kind.row_bytes(source.columns());
        let (offset, mut bytes) = (first * source.row_bytes(), vec![0; rows.len() * source.row_bytes()]);
        source.read_at(offset, &mut bytes)?;
        ensure!(!self.scanner.feed(source, offset, &bytes), "{} holds a value that is not finite", source.name);
        let piece = Piece { source, stored: Rows { bytes: &bytes, ..source.stored_rows() }, first, rows };
        match origin {
            Origin::Encoder(importance) => piece.encode(tensor.kind, importance, out),
            Origin::Elsewhere => piece.measure(tensor.kind, out),
            Origin::Copied => {
                out.copy_from_slice(&bytes);
                Ok(Error::default())
            }
        }
    }
}
