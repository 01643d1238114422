//! Judges one tensor by its counts, and finds the places of what is wrong with it.

use rayon::prelude::*;

use super::Surveyed;
use super::finding::{ExpertCount, Finding, Place, Problem};
use super::survey::{NON_FINITE, Tally, exponent};
use crate::backend::F16_MAX;
use crate::gguf::Tensor;
use crate::quant::Scale;

/// How many doublings above its ordinary large ones a scale is absurd. Trained outliers reach about 7, and a half
/// float whose top exponent bit has flipped gains 16.
const ABSURD_IN_MATRIX: u8 = 12;
/// Norms and biases have wider outliers.
const ABSURD_IN_VECTOR: u8 = 15;
/// From this exponent on, a scale times a code may overflow F32, however many others are as large.
const OVERFLOWING: u8 = 240;
const MAX_PLACES: usize = 16;

pub(super) fn findings(surveyed: &Surveyed) -> Vec<Finding> {
    let mut findings = of_scales(surveyed);
    if !findings.iter().any(|finding| finding.fault) {
        findings.extend(beyond_f16(&surveyed.tensor, &surveyed.survey.total()));
    }
    findings
}

pub(super) fn is_damaged(surveyed: &Surveyed) -> bool {
    of_scales(surveyed).iter().any(|finding| finding.fault)
}

fn of_scales(surveyed: &Surveyed) -> Vec<Finding> {
    let (tensor, total) = (&surveyed.tensor, surveyed.survey.total());
    let mut non_finite = Finding::new(tensor, Problem::NonFinite);
    let mut absurd = Finding::new(tensor, Problem::Absurd);
    let margin = if tensor.rows() > 1 { ABSURD_IN_MATRIX } else { ABSURD_IN_VECTOR };
    let ceiling = if tensor.kind.is_quantized() { OVERFLOWING } else { NON_FINITE };
    for (&expert, tally) in &surveyed.survey.experts {
        // An expert may be large throughout, or dead but for a few rows, so it must stand out both ways.
        let ordinary = |of_minimum| tally.ordinary(of_minimum).max(total.ordinary(of_minimum));
        let ordinary = [ordinary(false), ordinary(false).max(ordinary(true))];
        let limits = ordinary.map(|ordinary| ordinary.map_or(ceiling, |own| own.saturating_add(margin).min(ceiling)));
        let is_bad = |of_minimum, exponent| exponent >= limits[usize::from(of_minimum)];
        if !tally.scales.keys().any(|&(of_minimum, exponent)| is_bad(of_minimum, exponent)) {
            continue;
        }
        let (groups, size) = (surveyed.shape.expert_groups(), surveyed.shape.group_bytes);
        for group in expert * groups..(expert + 1) * groups {
            tensor.kind.for_each_scale(&tensor.bytes()[group * size..][..size], 1, |scale| {
                if is_bad(scale.of_minimum, exponent(scale.value)) {
                    let finding = if scale.value.is_finite() { &mut absurd } else { &mut non_finite };
                    record(finding, surveyed, group, scale);
                }
            });
        }
    }
    absurd.ordinary = total.ordinary(false).map(|exponent| 2f32.powi(i32::from(exponent) - 126));
    let own = tensor.stored_rows().scale;
    if !own.is_finite() {
        let offset = tensor.extent.start + tensor.rows() * tensor.row_bytes();
        non_finite.places.push(Place { offset, value: format!("{own}"), ..Place::default() });
        non_finite.count += 1;
    }
    [non_finite, absurd].into_iter().chain(zeros(surveyed, &total)).filter(|finding| finding.count > 0).collect()
}

/// Only a matrix with a scale that could reach so far is decoded.
fn beyond_f16(tensor: &Tensor, total: &Tally) -> Option<Finding> {
    let largest_code = match tensor.kind {
        kind if !kind.is_quantized() => 1.0,
        kind if kind.block <= 64 && kind.row_header == 0 => 128.0,
        _ => 32_768.0,
    };
    let top = total.scales.keys().map(|&(_, exponent)| exponent).max()?;
    if tensor.rows() == 1 || top < exponent(F16_MAX / largest_code) {
        return None;
    }
    let rows = tensor.stored_rows();
    let of_row = |weights: &mut Vec<f32>, row| {
        rows.decode(row, weights);
        (weights.iter().filter(|weight| weight.abs() > F16_MAX).count(), crate::diagnose::largest(weights))
    };
    let each = (0..tensor.rows()).into_par_iter().map_init(|| vec![0.0; rows.columns], of_row);
    let (count, largest) = each.reduce(|| (0, 0.0), |a, b| (a.0 + b.0, a.1.max(b.1)));
    (count > 0).then(|| Finding { count, largest: Some(largest), ..Finding::new(tensor, Problem::BeyondF16) })
}

fn record(finding: &mut Finding, Surveyed { tensor, shape, .. }: &Surveyed, group: usize, scale: Scale) {
    let expert = (shape.experts > 1).then(|| group / shape.expert_groups());
    finding.count += 1;
    match (finding.experts.last_mut(), expert) {
        (Some(last), Some(expert)) if last.expert == expert => last.count += 1,
        _ => finding.experts.extend(expert.map(|expert| ExpertCount { expert, count: 1 })),
    }
    if finding.places.len() < MAX_PLACES {
        let row = group % shape.expert_groups() * tensor.kind.interleave + scale.row;
        let block = scale.column.map(|column| (row * tensor.columns() + column) / tensor.kind.block);
        finding.places.push(Place {
            expert,
            row: Some(row),
            column: scale.column,
            block: block.filter(|_| tensor.kind.is_quantized()),
            offset: tensor.extent.start + group * shape.group_bytes + scale.offset,
            value: format!("{:?}", scale.value),
        });
    }
}

/// Whether a model is broken if this tensor is all zero. Biases and gates may well be.
pub(super) fn must_not_be_zero(tensor: &Tensor) -> bool {
    let name = &tensor.name;
    !name.ends_with("bias") && (tensor.rows() > 1 || name.contains("norm") || name.ends_with(".scale"))
}

fn zeros(Surveyed { tensor, shape, survey }: &Surveyed, total: &Tally) -> Vec<Finding> {
    if !must_not_be_zero(tensor) {
        return Vec::new();
    }
    if total.zero_rows == tensor.rows() || tensor.stored_rows().scale == 0.0 {
        return vec![Finding { count: tensor.elements(), ..Finding::new(tensor, Problem::AllZero) }];
    }
    let (mut dead, mut rows) = (Finding::new(tensor, Problem::DeadExperts), Finding::new(tensor, Problem::ZeroRows));
    for (&expert, &Tally { zero_rows: count, .. }) in survey.experts.iter().filter(|(_, tally)| tally.zero_rows > 0) {
        let (finding, added) = if count == tensor.rows() / shape.experts { (&mut dead, 1) } else { (&mut rows, count) };
        finding.count += added;
        finding.experts.extend((shape.experts > 1).then_some(ExpertCount { expert, count }));
    }
    vec![dead, rows]
}
