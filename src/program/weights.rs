//! How operations refer to weights: matrices, which are streamed and decoded on a device, and constants, which are
//! small and stay there in F32.

use std::ops::Range;
use std::sync::Arc;

use crate::gguf::Tensor;
use crate::quant::Rows;

/// A choice of rows: `count` runs of `length`, the first at `first` and each `stride` after the one before. It takes
/// the queries out of a fused matrix, or one part of each head, so that no value needs a strided view.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RowRuns {
    pub first: usize,
    pub length: usize,
    pub stride: usize,
    pub count: usize,
}

impl RowRuns {
    pub fn of(rows: Range<usize>) -> Self {
        Self { first: rows.start, length: rows.len(), stride: rows.len(), count: 1 }
    }

    pub fn total(&self) -> usize {
        self.length * self.count
    }

    /// The `index`th chosen row.
    pub fn row(&self, index: usize) -> usize {
        self.first + index / self.length * self.stride + index % self.length
    }
}

/// A weight matrix, or one for each expert, as a product sees it.
#[derive(Clone, Debug)]
pub struct Matrix {
    pub tensor: Arc<Tensor>,
    /// The tensor is this many equal matrices; 1 unless it is a stack of experts.
    pub experts: usize,
    /// The rows of each that are used.
    pub runs: RowRuns,
    /// Each run is stored transposed: its `runs.length` rows are the inputs, and its columns the outputs.
    pub transposed: bool,
    /// `X.scale`: one factor, or one for each expert. It is multiplied in when the weights are decoded.
    pub scale: Option<Arc<Tensor>>,
    /// The product is in F32 at every precision, and its input is wide. Routers need that.
    pub exact: bool,
    /// At most this many rows of a product meet it after each decoding.
    pub rows_served: usize,
}

impl Matrix {
    /// All rows of a tensor.
    pub fn of(tensor: Arc<Tensor>) -> Self {
        let runs = RowRuns::of(0..tensor.rows());
        Self { tensor, experts: 1, runs, transposed: false, scale: None, exact: false, rows_served: usize::MAX }
    }

    pub fn inputs(&self) -> usize {
        if self.transposed { self.runs.length } else { self.tensor.columns() }
    }

    /// Outputs of one expert.
    pub fn outputs(&self) -> usize {
        if self.transposed { self.runs.count * self.tensor.columns() } else { self.runs.total() }
    }

    /// Stored rows of one expert, used or not.
    pub fn expert_rows(&self) -> usize {
        self.tensor.rows() / self.experts
    }

    /// What every decoded value of each expert is multiplied by. This reads weights.
    pub fn factors(&self) -> Vec<f32> {
        let own = self.tensor.stored_rows().scale;
        let scales = self.scale.as_ref().map_or(vec![1.0], |scale| scale.to_f32());
        (0..self.experts).map(|expert| own * scales[expert % scales.len()]).collect()
    }

    /// The rows of `tokens`, decoded and cut to `columns`. This reads weights.
    pub fn look_up(&self, tokens: &[u32], columns: Range<usize>) -> Vec<f32> {
        use rayon::prelude::*;
        let stored = Rows { scale: self.factors()[0], ..self.tensor.stored_rows() };
        let mut values = vec![0.0; tokens.len() * columns.len()];
        let (together, width) = (stored.best_count(), columns.len());
        let tasks = values.par_chunks_mut(together * width).zip(tokens.par_chunks(together));
        tasks.for_each_init(Vec::new, |rows, (out, tokens)| {
            rows.resize(tokens.len() * stored.columns, 0.0);
            stored.decode_chosen(|index| tokens[index] as usize, rows);
            out.chunks_mut(width)
                .zip(rows.chunks(stored.columns))
                .for_each(|(out, row)| out.copy_from_slice(&row[columns.clone()]));
        });
        values
    }
}

/// Indexes [`Program::constants`](super::Program::constants).
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct ConstantId(pub usize);

#[derive(Clone, Debug)]
pub enum Constant {
    /// The chosen values of a tensor, counted through all its dimensions.
    Tensor(Arc<Tensor>, RowRuns),
    /// `[position][cosines, then sines]`, with one of each for every pair.
    Rope(RopeTable),
    /// `[position]`: `1 + scale * ln(1 + position / length)`, the division rounding down.
    Temperature { scale: f64, length: usize },
}

#[derive(Clone, Debug)]
pub struct RopeTable {
    /// Radians a position, for each pair.
    pub frequencies: Vec<f64>,
    /// Divides the frequencies.
    pub divisors: Option<Arc<Tensor>>,
    pub amplitude: f64,
}

impl Constant {
    /// How many values it has for sequences of up to `positions` tokens.
    pub fn count(&self, positions: usize) -> usize {
        match self {
            Self::Tensor(_, runs) => runs.total(),
            Self::Rope(table) => positions * 2 * table.frequencies.len(),
            Self::Temperature { .. } => positions,
        }
    }

    pub fn tensor(&self) -> Option<&Arc<Tensor>> {
        match self {
            Self::Tensor(tensor, _) => Some(tensor),
            Self::Rope(table) => table.divisors.as_ref(),
            Self::Temperature { .. } => None,
        }
    }

    /// This reads weights. Angles are computed in F64, so long contexts lose nothing.
    pub fn values(&self, positions: usize) -> Vec<f32> {
        let stored = self.tensor().map(|tensor| tensor.to_f32()).unwrap_or_default();
        match self {
            Self::Tensor(_, runs) => (0..runs.total()).map(|index| stored[runs.row(index)]).collect(),
            Self::Rope(RopeTable { frequencies, amplitude, .. }) => {
                let mut values = Vec::with_capacity(self.count(positions));
                for position in 0..positions {
                    for wave in [f64::cos, f64::sin] {
                        values.extend(frequencies.iter().enumerate().map(|(pair, frequency)| {
                            let divisor = stored.get(pair).map_or(1.0, |&divisor| f64::from(divisor));
                            (amplitude * wave(position as f64 * frequency / divisor)) as f32
                        }));
                    }
                }
                values
            }
            Self::Temperature { scale, length } => {
                (0..positions).map(|position| (1.0 + scale * ((position / length) as f64).ln_1p()) as f32).collect()
            }
        }
    }
}
