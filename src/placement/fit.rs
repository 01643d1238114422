//! Chooses the size of a wave: the fastest one that fits.
//!
//! Each wave decodes every weight, and fetches the streamed ones, so large waves are cheap. Small ones fill a pipeline
//! sooner, show results sooner and take less memory. The costs are weighed at the rates of a typical card; a card with
//! other rates only gets a somewhat worse size.

use super::layout::{Layout, Problem};
use super::summary::bytes;
use super::{CPU, Wave};
use crate::program::{Program, RowSet, Step};

/// The arithmetic that a GPU does in the time it takes to move a byte in its own memory, and to upload one.
const OPERATIONS_PER_BYTE: f64 = 100.0;
const OPERATIONS_PER_UPLOADED_BYTE: f64 = 6000.0;

/// A wave on a CPU has this many rows for each weight, within these bounds, and gets smaller above this memory.
const CPU_ROWS_PER_WEIGHT: f64 = 4096.0;
const CPU_WAVE_ROWS: std::ops::RangeInclusive<usize> = 8192..=32768;
const CPU_WORKING_BYTES: usize = 1280 << 20;

/// With resident weights, a GPU gains nothing from a larger wave.
const RESIDENT_WAVE_ROWS: usize = 1 << 19;

/// The multiplications and additions of a step's products, for one row of its output.
pub fn row_operations(step: &Step) -> f64 {
    let chosen = match &step.op {
        crate::program::Op::Product(product) => product.routing.map_or(1, |routing| routing.chosen),
        _ => 1,
    };
    step.op.matrices().iter().map(|matrix| 2.0 * (chosen * matrix.inputs() * matrix.outputs()) as f64).sum()
}

/// The same for an average token, of which only some are scored.
pub(super) fn token_operations(program: &Program, step: &Step, samples: &super::Samples) -> f64 {
    let all = samples.extent(0..samples.len());
    let rows = step.op.writes().first().map_or(0, |&value| all.rows(program.shape(value).rows));
    row_operations(step) * rows as f64 / all.rows(RowSet::All) as f64
}

/// What a wave costs whatever its size, as the number of rows whose arithmetic takes as long.
#[derive(Default)]
struct Overheads {
    decoding: f64,
    streaming: f64,
    /// Paid once.
    loading: f64,
    /// All weights over those that one row meets.
    sparsity: f64,
}

impl Overheads {
    fn of(problem: &Problem) -> Self {
        let (mut sums, mut operations) = (Self::default(), 1.0);
        for stage in &problem.route.stages {
            for (index, step) in stage.steps.clone().zip(stage.steps(problem.program)) {
                operations += token_operations(problem.program, step, problem.samples);
                for matrix in step.op.matrices() {
                    let weights = (matrix.experts * matrix.inputs() * matrix.outputs()) as f64;
                    let stored = weights * matrix.tensor.size() as f64 / matrix.tensor.elements().max(1) as f64;
                    sums.sparsity += 2.0 * weights;
                    sums.decoding += (stored + 2.0 * weights) * OPERATIONS_PER_BYTE;
                    let streams = problem.streams(stage.station, &matrix.tensor, index);
                    *if streams { &mut sums.streaming } else { &mut sums.loading } +=
                        stored * OPERATIONS_PER_UPLOADED_BYTE;
                }
            }
        }
        let [decoding, streaming, loading, sparsity] =
            [sums.decoding, sums.streaming, sums.loading, sums.sparsity].map(|sum| sum / operations);
        Self { decoding, streaming, loading, sparsity }
    }
}

pub(super) struct Fit {
    pub layout: Layout,
    /// Memory has forced sizes that cost much time.
    pub cramped: bool,
}

/// A plan that cannot fit, at its least size.
#[derive(Debug, thiserror::Error)]
#[error(
    "{device} is {} short: it has {}, and needs {} for weights and at least {} to work in. {advice}",
    bytes(.weights + .working - .available), bytes(*.available), bytes(*.weights), bytes(*.working)
)]
pub struct Shortfall {
    pub device: String,
    pub available: usize,
    pub weights: usize,
    pub working: usize,
    advice: &'static str,
}

impl Problem<'_> {
    pub fn fit(&self, most_rows: Option<usize>) -> Result<Fit, Shortfall> {
        let overheads = Overheads::of(self);
        let best = self.best_rows(&overheads).min(most_rows.unwrap_or(usize::MAX)).max(1);
        let longest = self.samples.largest((0..self.samples.len()).map(|at| at..at + 1)).rows(RowSet::All);
        let smaller = |&rows: &usize| (rows > 1).then(|| if rows <= longest { 1 } else { rows * 3 / 4 });
        let sizes = std::iter::successors(Some(best), smaller).map(|rows| (rows, 8));
        let mut least = None;
        for (rows, divisor) in [(best, 4)].into_iter().chain(sizes).chain([(1, 32), (1, usize::MAX)]) {
            let layout = self.lay_out(self.waves(rows, &overheads), divisor);
            let greedy = |(station, memory): (usize, &super::StationLayout)| {
                !self.capacity(station).gpu && memory.working_bytes() > CPU_WORKING_BYTES
            };
            if rows * 3 / 4 >= *CPU_WAVE_ROWS.start() && layout.stations.iter().enumerate().any(greedy) {
                continue;
            }
            least = self.shortfall(&layout);
            if least.is_none() {
                let cramped = divisor > 8 || rows < best.min(8 * overheads.decoding as usize);
                return Ok(Fit { layout, cramped });
            }
        }
        Err(least.expect("the least size was tried"))
    }

    fn best_rows(&self, overheads: &Overheads) -> usize {
        let (stations, total) = (&self.route.stations, self.samples.rows(0..self.samples.len()));
        let mut rows = total.div_ceil(stations[0].devices.len());
        if stations.len() > 1 {
            // W waves through S stations take (W + S - 1) * (total / W + overhead), which is least here.
            let overhead = overheads.decoding + overheads.streaming;
            rows = rows.min((total as f64 * overhead / (stations.len() - 1) as f64).sqrt() as usize);
        }
        if (0..stations.len()).any(|station| !self.capacity(station).gpu) {
            let wanted = (CPU_ROWS_PER_WEIGHT * overheads.sparsity) as usize;
            rows.min(wanted.clamp(*CPU_WAVE_ROWS.start(), *CPU_WAVE_ROWS.end()))
        } else if overheads.streaming == 0.0 {
            rows.min(RESIDENT_WAVE_ROWS)
        } else {
            rows
        }
    }

    /// Rounds of one wave for each of a station's devices.
    fn waves(&self, rows: usize, overheads: &Overheads) -> Vec<Wave> {
        let (samples, width) = (self.samples, self.route.stations[0].devices.len());
        let total = samples.rows(0..samples.len());
        // A short first round gives the first results early. It is nearly free if it still hides the loading.
        let resident = self.route.stations.len() == 1 && self.capacity(0).gpu && overheads.streaming == 0.0;
        let early_rows = (overheads.loading + 32.0 * overheads.decoding) as usize;
        let early = resident && early_rows < rows && 4 * width * early_rows < total;
        let first = if early { samples.locate(width * early_rows).0.max(width) } else { 0 };
        let rounds = samples.rows(first..samples.len()).div_ceil(width * rows);
        let ranges = [samples.split(0..first, width), samples.split(first..samples.len(), rounds * width)].concat();
        let count = ranges.len();
        let wave = |(index, samples)| {
            let round = index / width;
            Wave { samples, lane: index % width, round, peers: width.min(count - round * width) }
        };
        ranges.into_iter().enumerate().map(wave).collect()
    }

    /// The worst one, if any station has too little memory.
    fn shortfall(&self, layout: &Layout) -> Option<Shortfall> {
        let missing = |&station: &usize| layout.stations[station].bytes().saturating_sub(self.capacity(station).bytes);
        let station = (0..layout.stations.len()).rev().max_by_key(missing).filter(|station| missing(station) > 0)?;
        let (capacity, memory) = (self.capacity(station), &layout.stations[station]);
        let advice = if self.route.stations[station].devices == [CPU] {
            "Free some memory, or use a shorter context (-c)."
        } else if memory.resident.is_empty() {
            "Give it more memory, use a shorter context (-c), or run on the CPU with -ngl 0."
        } else {
            "Without -ngl, -ts, -sm and -ot, weights that do not fit are streamed; or keep the experts in host memory \
             with -cmoe, or move some layers with -ts or -ngl."
        };
        let (weights, working) = (memory.resident_bytes(), memory.working_bytes());
        Some(Shortfall { device: capacity.name.clone(), available: capacity.bytes, weights, working, advice })
    }
}
