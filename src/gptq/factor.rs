//! Orders a Hessian's columns by importance, damps it and factorises it.
//!
//! The library factorises each panel's pivot. The rest is its matrix product, shared among threads by columns.

use anyhow::{Context, Result};
use nalgebra::{DMatrixView, DMatrixViewMut};
use rayon::prelude::*;

use super::Dense;
use crate::quant::encode::Encoder;

/// Columns that are eliminated together; a multiple of every group.
pub(super) const PANEL: usize = 128;

pub struct Factor {
    /// The stored column at each place. A group's columns stay together, and the last place is rounded first.
    pub(super) order: Vec<usize>,
    /// `U`, and its mirror image to the left of each panel's pivot.
    pub(super) upper: Dense,
    /// `U⁻ᵀ` of each pivot.
    pub(super) inverses: Vec<Dense>,
    /// The undamped Hessian's, by stored column.
    pub(super) diagonal: Vec<f32>,
    /// The share of its diagonal that was added to the Hessian.
    pub damping: f32,
    /// The group, and whether its columns keep their order.
    layout: (usize, bool),
}

fn layout(encoder: &Encoder) -> (usize, bool) {
    (encoder.group, encoder.joint > 1)
}

impl Factor {
    /// Raises the damping if rounding has left the Hessian short of definite.
    pub fn new(hessian: &Dense, damping: f32, encoder: &Encoder) -> Result<Self> {
        let (size, layout) = (hessian.nrows(), layout(encoder));
        let diagonal: Vec<f32> = hessian.diagonal().data.into();
        let order = order(&diagonal, layout);
        // The mean would follow a few huge columns, and drown all others.
        let mut live: Vec<f32> = diagonal.iter().copied().filter(|&value| value > f32::MIN_POSITIVE).collect();
        live.sort_by(f32::total_cmp);
        let typical = live.get(live.len() / 2).copied().unwrap_or(1.0);
        let attempt = |damping: f32| {
            let mut upper = Dense::zeros(size, size);
            upper.as_mut_slice().par_chunks_mut(size).zip(&order).enumerate().for_each(|(at, (out, &column))| {
                let stored = &hessian.as_slice()[column * size..][..size];
                out[..size.min((at + 1).next_multiple_of(PANEL))]
                    .iter_mut()
                    .zip(&order)
                    .for_each(|(out, &row)| *out = stored[row]);
                out[at] += damping * (out[at] + typical) / 2.0;
            });
            Some((factorise(&mut upper)?, upper, damping))
        };
        let found = (0..6).find_map(|tries| attempt(damping * 4f32.powi(tries)));
        let (inverses, upper, damping) = found.context("the Hessian cannot be factorised: its inputs overflow F32")?;
        Ok(Self { order, upper, inverses, diagonal, damping, layout })
    }

    /// Whether it also serves this encoder.
    pub fn suits(&self, encoder: &Encoder) -> bool {
        self.layout == layout(encoder)
    }

    /// Multiplies by `U⁻ᵀ`, in place.
    pub(super) fn whiten(&self, columns: &mut Dense) {
        for (inverse, start) in self.inverses.iter().zip((0..).step_by(PANEL)) {
            substitute(self.upper.view((start, 0), (inverse.nrows(), start)), inverse, columns.as_view_mut());
        }
    }
}

fn order(diagonal: &[f32], (group, keeps_order): (usize, bool)) -> Vec<usize> {
    let columns: Vec<usize> = (0..diagonal.len()).collect();
    let mut groups: Vec<Vec<usize>> = columns.chunks(group).map(<[usize]>::to_vec).collect();
    if !keeps_order {
        groups.iter_mut().for_each(|columns| columns.sort_by(|&a, &b| diagonal[a].total_cmp(&diagonal[b])));
    }
    // The bits of floats that are not negative order as they do.
    groups.sort_by_cached_key(|columns| columns.iter().map(|&column| diagonal[column]).sum::<f32>().to_bits());
    groups.concat()
}

/// Turns a symmetric matrix, of which the upper panels are given, into [`Factor::upper`].
fn factorise(matrix: &mut Dense) -> Option<Vec<Dense>> {
    let (size, mut inverses) = (matrix.nrows(), Vec::new());
    for start in (0..size).step_by(PANEL) {
        let width = PANEL.min(size - start);
        let above = matrix.view((0, start), (start, width));
        let (left, mut pivot) = (above.transpose(), matrix.view((start, start), (width, width)).into_owned());
        pivot.gemm(-1.0, &left, &above, 1.0);
        let lower = pivot.cholesky()?.unpack();
        let inverse = lower.solve_lower_triangular(&Dense::identity(width, width))?;
        if !lower.iter().chain(&inverse).all(|value| value.is_finite()) {
            return None;
        }
        matrix.view_mut((start, 0), (width, start)).copy_from(&left);
        matrix.view_mut((start, start), (width, width)).copy_from(&lower.transpose());
        matrix.as_mut_slice()[(start + width) * size..].par_chunks_mut(PANEL * size).for_each(|columns| {
            let count = columns.len() / size;
            substitute(left.as_view(), &inverse, DMatrixViewMut::from_slice(columns, size, count));
        });
        inverses.push(inverse);
    }
    Some(inverses)
}

/// One panel of a forward substitution. `left` is that panel's rows of `Uᵀ`, up to its pivot.
fn substitute(left: DMatrixView<f32>, inverse: &Dense, mut columns: DMatrixViewMut<f32>) {
    let (width, start) = left.shape();
    let mut rest = columns.rows(start, width).into_owned();
    rest.gemm(-1.0, &left, &columns.rows(0, start), 1.0);
    columns.rows_mut(start, width).gemm(1.0, inverse, &rest, 0.0);
}
