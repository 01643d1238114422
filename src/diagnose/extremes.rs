//! Finds which matrix and expert made a product's row non-finite, by working that one row out in F64.

use rayon::prelude::*;

use crate::backend::Values;
use crate::program::{Matrix, Op, Program};

/// The largest magnitudes that one matrix, or one expert's, brings to a row.
pub(super) struct Extremes<'a> {
    pub matrix: &'a Matrix,
    pub expert: Option<usize>,
    pub weight: f32,
    sum: f64,
}

/// The matrix and expert with the largest weight or sum, among those that `row` of the operation's output needs.
pub(super) fn culprit<'a>(
    program: &Program,
    op: &'a Op,
    row: usize,
    inputs: &Values,
    outputs: &Values,
) -> Option<Extremes<'a>> {
    let row_of = |values: &Values, value| {
        let width = program.shape(value).width;
        values[&value][row * width..][..width].to_vec()
    };
    let matrices = op.matrices();
    let (depth, input) = (matrices.first()?.inputs(), row_of(inputs, op.reads()[0]));
    let mut slots = vec![(None, &input[..])];
    if let Op::Product(product) = op
        && let Some(routing) = product.routing
    {
        let (routes, output) = (row_of(inputs, routing.routes), row_of(outputs, product.output));
        let is_bad = |slot: usize| {
            let width = product.matrix.outputs();
            !product.accumulate && output[slot * width..][..width].iter().any(|x| !x.is_finite())
        };
        let any_bad = (0..routing.chosen).any(is_bad);
        let own = |slot: usize| &input[if product.accumulate { slot * depth } else { 0 }..][..depth];
        let suspects = (0..routing.chosen).filter(|&slot| is_bad(slot) || !any_bad);
        slots = suspects.map(|slot| (Some(routes[slot] as usize), own(slot))).collect();
    }
    let all = slots.iter().flat_map(|&(expert, input)| matrices.iter().map(move |own| extremes(own, expert, input)));
    let size = |own: &Extremes| own.sum.max(own.weight.into());
    all.max_by(|a, b| size(a).total_cmp(&size(b)))
}

fn extremes<'a>(matrix: &'a Matrix, expert: Option<usize>, input: &[f32]) -> Extremes<'a> {
    let (mut rows, index) = (matrix.tensor.stored_rows(), expert.unwrap_or(0).min(matrix.experts - 1));
    rows.scale = matrix.factors()[index];
    let of_row = |weights: &mut Vec<f32>, row: usize| {
        rows.decode(index * matrix.expert_rows() + matrix.runs.row(row), weights);
        let sum: f64 = weights.iter().zip(input).map(|(&weight, &x)| f64::from(weight) * f64::from(x)).sum();
        // The stored rows of a transposed matrix are not its outputs, but then it is the only suspect.
        (super::largest(weights), if matrix.transposed { 0.0 } else { sum.abs() })
    };
    let each = (0..matrix.runs.total()).into_par_iter().map_init(|| vec![0.0; rows.columns], of_row);
    let (weight, sum) = each.reduce(|| (0.0, 0.0), |a, b| (a.0.max(b.0), a.1.max(b.1)));
    Extremes { matrix, expert, weight, sum }
}
