//! Turns some rows of a tensor into another type, and measures what that lost.

use std::ops::Range;

use anyhow::{Result, ensure};

use crate::gguf::Tensor;
use crate::metrics::error::Error;
use crate::quant::{Rows, WeightType, encode};

/// Rows are encoded together up to this many weights, which fills the vectors and stays in the cache.
const TOGETHER: usize = 1 << 13;

/// Encodes `rows` of a tensor on this thread. `importance` has a value for each column of each matrix.
pub fn encode_rows(
    source: &Tensor,
    rows: Range<usize>,
    kind: &'static WeightType,
    importance: Option<&[f32]>,
    out: &mut [u8],
) -> Result<Error> {
    Piece { source, stored: source.stored_rows(), first: 0, rows }.encode(kind, importance, out)
}

/// Some `rows` of a tensor, among `stored` ones that start at row `first`.
pub(super) struct Piece<'a> {
    pub source: &'a Tensor,
    pub stored: Rows<'a>,
    pub first: usize,
    pub rows: Range<usize>,
}

impl Piece<'_> {
    pub fn encode(&self, kind: &'static WeightType, importance: Option<&[f32]>, out: &mut [u8]) -> Result<Error> {
        let (columns, largest, mut weights) = (self.stored.columns, encode::largest(kind)?, Vec::new());
        self.compare(kind, out, |first, x, out| {
            let magnitude = encode::peak(x);
            let (name, to) = (&self.source.name, kind.name);
            ensure!(magnitude.is_finite(), "{name} holds a value that is not finite");
            ensure!(magnitude <= largest, "{name} holds {magnitude:e}, which {to} cannot; give it BF16 by a rule");
            weights.resize(x.len(), 1.0);
            for (row, weights) in (first..).zip(weights.chunks_mut(columns)) {
                if let Some(importance) = importance {
                    let matrix = row / self.source.dim(1) % self.source.dim(2);
                    weights.copy_from_slice(&importance[matrix * columns..][..columns]);
                }
            }
            encode::encode_row(kind, x, &weights, out)
        })
    }

    /// The error of rows that were encoded elsewhere.
    pub fn measure(&self, kind: &'static WeightType, encoded: &mut [u8]) -> Result<Error> {
        self.compare(kind, encoded, |_, _, _| Ok(()))
    }

    /// Decodes what `fill` leaves in `out` for each few rows, so that the error is that of the bytes in the file.
    fn compare(
        &self,
        kind: &'static WeightType,
        out: &mut [u8],
        mut fill: impl FnMut(usize, &[f32], &mut [u8]) -> Result<()>,
    ) -> Result<Error> {
        let (columns, row_bytes) = (self.stored.columns, kind.row_bytes(self.stored.columns));
        let together = if kind.row_header == 0 { TOGETHER.div_ceil(columns) } else { 1 };
        let (mut x, mut decoded, mut total) = (Vec::new(), Vec::new(), Error::default());
        for (first, out) in self.rows.clone().step_by(together).zip(out.chunks_mut(together * row_bytes)) {
            x.resize(out.len() / row_bytes * columns, 0.0);
            decoded.resize(x.len(), 0.0);
            self.stored.decode(first - self.first, &mut x);
            fill(first, &x, out)?;
            Rows { kind, columns: x.len(), bytes: out, scale: 1.0 }.decode(0, &mut decoded);
            total = [total, Error::between(&x, &decoded)].into_iter().sum();
        }
        ensure!(total.non_finite[1] == 0, "{} would not be finite as {}", self.source.name, kind.name);
        Ok(total)
    }
}
