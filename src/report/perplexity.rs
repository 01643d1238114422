//! A perplexity in llama.cpp's result lines, as JSON, and token by token as CSV.

use std::io::Write;

use anyhow::Result;
use serde_json::{Value, json};

use super::csv_text;
use crate::metrics::perplexity::{Chunk, Chunking, Estimate, Perplexity};

/// What `--ppl-output-type` chooses.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Layout {
    /// `[1]8.7222,[2]17.5200,` on one line.
    List,
    /// A line for each chunk, which starts with its offset in tokens.
    Columns,
}

pub fn running_value(chunk: &Chunk, chunking: &Chunking, layout: Layout) -> String {
    let (offset, running) = (chunking.offset(chunk.index), &chunk.running);
    let perplexity = running.perplexity();
    match (layout, chunking.stride) {
        (Layout::List, _) => format!("[{}]{perplexity:.4},", chunk.index + 1),
        (Layout::Columns, Some(_)) => format!("{offset:8}  {perplexity:.4}\n"),
        (Layout::Columns, None) => {
            format!("{offset:8}  {perplexity:.4}  {:.6}  {:.6}\n", running.mean(), running.mean_error())
        }
    }
}

pub fn final_line(estimate: &Estimate) -> String {
    format!("Final estimate: PPL = {:.4} +/- {:.5}", estimate.perplexity(), estimate.error())
}

/// Worded so that no script takes it for the final line.
pub fn partial_line(so_far: &Perplexity, chunks: usize) -> String {
    let (done, estimate) = (so_far.chunks.len(), so_far.estimate());
    format!(
        "Partial result, of {done} of {chunks} chunks: perplexity {:.4} +/- {:.5}",
        estimate.perplexity(),
        estimate.error()
    )
}

/// Each chunk's mean loss, and the running perplexity after it.
pub fn chunks_json(result: &Perplexity) -> Vec<Value> {
    let entry = |chunk: &Chunk| json!({ "chunk": chunk.index + 1, "nll": Estimate::of(&chunk.losses).mean(), "ppl": chunk.running.perplexity() });
    result.chunks.iter().map(entry).collect()
}

/// A row for each scored token: its chunk, its position there, its id, its text and its loss.
pub fn write_per_token(
    out: &mut dyn Write,
    result: &Perplexity,
    chunking: &Chunking,
    tokens: &[u32],
    piece: impl Fn(u32) -> Vec<u8>,
) -> Result<()> {
    writeln!(out, "chunk,position,token,text,nll")?;
    for chunk in &result.chunks {
        for (position, loss) in (chunking.first_scored() + 1..).zip(&chunk.losses) {
            let token = tokens[chunking.offset(chunk.index) + position];
            let text = csv_text(&String::from_utf8_lossy(&piece(token)));
            writeln!(out, "{},{position},{token},{text},{loss}", chunk.index + 1)?;
        }
    }
    Ok(())
}
