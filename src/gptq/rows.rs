//! Takes some rows of a matrix from their weights to their bytes. Rows are independent, so tasks take them in tiles.

use std::ops::Range;

use nalgebra::DMatrixView;

use super::factor::PANEL;
pub use super::grid::ROWS_AT_ONCE;
use super::grid::Search;
use super::{Dense, Factor};
use crate::quant::encode::{Encoder, Group, storable};

/// Places whose correction is shrunk by one factor.
const BAND: usize = 64;
/// Fed-forward errors widen a group, so a block's factors leave room for that.
const HEADROOM: f32 = 1.07;

/// `XᵀE` for the rows at hand, from each half of the text.
pub type Drift = [Dense; 2];

/// Squared errors of the outputs, summed over the text.
#[derive(Clone, Copy, Debug, Default)]
pub struct Loss {
    /// What the rounding adds, by the damped Hessian.
    pub added: f64,
    /// What is taken out of the drift.
    pub removed: f64,
    /// The size of the outputs themselves, were the inputs' columns independent.
    pub signal: f64,
}

impl std::iter::Sum for Loss {
    fn sum<I: Iterator<Item = Self>>(losses: I) -> Self {
        losses.fold(Self::default(), |a, b| Self {
            added: a.added + b.added,
            removed: a.removed + b.removed,
            signal: a.signal + b.signal,
        })
    }
}

/// Up to [`ROWS_AT_ONCE`] rows.
pub struct Rounding<'a> {
    encoder: &'a Encoder,
    factor: &'a Factor,
    /// By stored column.
    weights: &'a Dense,
    /// Row after row, as stored.
    groups: Vec<Group>,
    codes: Vec<u16>,
    /// By place: `w - q` where that has been rounded.
    errors: Dense,
    loss: Loss,
}

impl<'a> Rounding<'a> {
    /// Encodes the columns of `weights` into `out`.
    pub fn run(
        encoder: &'a Encoder,
        factor: &'a Factor,
        weights: &'a Dense,
        drift: Option<Drift>,
        out: &mut [u8],
    ) -> Loss {
        let (size, rows) = weights.shape();
        let (groups, codes) = (vec![Group::default(); size * rows / encoder.group], vec![0; size * rows]);
        let errors = Dense::zeros(size, rows);
        let mut own = Self { encoder, factor, weights, groups, codes, errors, loss: Loss::default() };
        let energy = |row: &[f32]| row.iter().zip(&factor.diagonal).map(|(w, h)| w * w * h).sum::<f32>();
        own.loss.signal = weights.as_slice().chunks(size).map(energy).map(f64::from).sum();
        let mut pending = drift.map_or_else(|| Dense::zeros(size, rows), |drift| correction(factor, &drift));
        own.loss.removed = pending.norm_squared().into();
        if encoder.scales().len() > 1 {
            own.fit_blocks();
        }

        let mut search = Search::new(encoder);
        for start in (0..size).step_by(PANEL).rev() {
            let end = size.min(start + PANEL);
            own.feed(start..end, size, &mut pending);
            for first in (start..end).step_by(encoder.group).rev() {
                own.feed(first..first + encoder.group, end, &mut pending);
                own.round_group(first, pending.rows(first, encoder.group), &mut search);
            }
        }
        let rows = own.groups.chunks(size / encoder.group).zip(own.codes.chunks(size));
        for (out, (groups, codes)) in out.chunks_exact_mut(encoder.kind.row_bytes(size)).zip(rows) {
            encoder.pack(groups, codes, out);
        }
        own.loss
    }

    /// Fixes the factors that several groups share, as those groups are rounded far apart.
    fn fit_blocks(&mut self) {
        let (size, Factor { order, upper, .. }) = (self.weights.nrows(), self.factor);
        let mut importance = vec![0.0; size];
        order.iter().enumerate().for_each(|(place, &column)| importance[column] = upper[(place, place)].powi(2));
        let fitted = self.groups.chunks_mut(size / self.encoder.group).zip(self.codes.chunks_mut(size));
        for (row, (groups, codes)) in self.weights.as_slice().chunks(size).zip(fitted) {
            self.encoder.fit(row, &importance, groups, codes);
        }
        if self.encoder.joint == 1 {
            for group in &mut self.groups {
                [group.d, group.dmin] = [group.d, group.dmin].map(|factor| storable(HEADROOM * factor));
            }
        }
    }

    /// Adds to some places what the errors from their end up to `until` do to them.
    fn feed(&self, places: Range<usize>, until: usize, pending: &mut Dense) {
        let later = places.end..until;
        if !later.is_empty() {
            let upper = self.factor.upper.view_range(places.clone(), later.clone());
            pending.rows_range_mut(places).gemm(1.0, &upper, &self.errors.rows_range(later), 1.0);
        }
    }

    fn round_group(&mut self, first: usize, pending: DMatrixView<f32>, search: &mut Search) {
        let ((size, rows), group) = (self.weights.shape(), self.encoder.group);
        let (columns, within) = (&self.factor.order[first..first + group], first % PANEL);
        let upper = self.factor.upper.view((first, first), (group, group));
        let inverse = self.factor.inverses[first / PANEL].view((within, within), (group, group)).transpose();
        let (moves, weights) = (inverse * pending, self.weights.select_rows(columns));
        let (targets, at) = (&weights + &moves, |row: usize| (row * size + columns[0]) / group);
        if self.encoder.joint > 1 {
            let errors = self.round_jointly(columns[0], &targets, upper);
            self.loss.added += f64::from((upper * &errors).norm_squared());
            self.errors.rows_mut(first, group).copy_from(&(errors - moves));
            return;
        }
        for (row, targets) in targets.as_slice().chunks(group).enumerate() {
            search.groups[row] = self.groups[at(row)];
            search.targets.iter_mut().zip(targets).for_each(|(across, &target)| across[row] = target);
        }
        search.run(upper);
        for (row, moves) in moves.as_slice().chunks(group).enumerate() {
            self.groups[at(row)] = search.groups[row];
            let errors = &mut self.errors.as_mut_slice()[row * size + first..][..group];
            for (place, &column) in columns.iter().enumerate() {
                self.codes[row * size + column] = search.codes[place][row];
                errors[place] = search.errors[place][row] - moves[place];
            }
        }
        self.loss.added += f64::from(search.losses[..rows].iter().sum::<f32>());
    }

    /// For types that cannot round a weight alone, errors are fed forward only between groups. Gives the errors.
    fn round_jointly(&mut self, column: usize, targets: &Dense, upper: DMatrixView<f32>) -> Dense {
        let ((size, rows), &Encoder { group, joint, .. }) = (self.weights.shape(), self.encoder);
        let importance = Vec::from_iter(upper.column_iter().map(|column| column.norm_squared())).repeat(rows);
        let mut groups: Vec<Group> = (0..rows).map(|row| self.groups[(row * size + column) / group]).collect();
        self.encoder.refit(targets.as_slice(), &importance, &mut groups, &mut vec![0; group * rows]);
        let mut decoded = targets.clone();
        for (row, (values, fitted)) in decoded.as_mut_slice().chunks_mut(group).zip(&groups).enumerate() {
            self.groups[(row * size + column) / group] = *fitted;
            let pieces = values.chunks_mut(joint).zip(self.codes[row * size + column..].chunks_mut(joint));
            for ((values, codes), importance) in pieces.zip(importance.chunks(joint)) {
                self.encoder.round_joint(values, importance, fitted, codes);
            }
        }
        targets - decoded
    }
}

/// `z`, as far as it can be trusted. A fit to the drift also follows its noise, which would be added on any other text,
/// in layer after layer. So each band is shrunk to the share of it on which the two halves of the text agree.
fn correction(factor: &Factor, drift: &Drift) -> Dense {
    let [first, second] = drift.each_ref().map(|half| {
        let mut half = half.select_rows(&factor.order);
        factor.whiten(&mut half);
        half
    });
    let mut whole = &first + &second;
    for start in (0..whole.nrows()).step_by(BAND) {
        let band = start..whole.nrows().min(start + BAND);
        let agreed = 4.0 * first.rows_range(band.clone()).dot(&second.rows_range(band.clone()));
        let mut band = whole.rows_range_mut(band);
        let share = agreed / band.norm_squared();
        if share > 0.0 { band *= share.min(1.0) } else { band.fill(0.0) }
    }
    whole
}
