//! Compares two files' weights, tensor by tensor. It needs no knowledge of the architecture.
//!
//! Rows are summed in fixed runs and the runs in order, so the result does not depend on the threads.

use std::ops::Range;
use std::sync::Arc;

use anyhow::Result;
use rayon::prelude::*;

use super::{Diff, Error, ExpertError, TensorDiff};
use crate::gguf::{ModelFile, Tensor};
use crate::placement::layer_of;
use crate::quant::Rows;
use crate::simd::LANES;

const RUN_WEIGHTS: usize = 1 << 18;
const PANEL_COLUMNS: usize = 256;
const WORST_EXPERTS: usize = 5;

impl Diff {
    /// `progress` gets the share that is done before each tensor, and stops the work by failing.
    pub fn of_weights(
        base: &ModelFile,
        quant: &ModelFile,
        mut progress: impl FnMut(f64, &str) -> Result<()>,
    ) -> Result<Self> {
        let only_in = |file: &ModelFile, other: &ModelFile| {
            own_tensors(file).filter(|tensor| other.tensor(&tensor.name).is_none()).map(|t| t.name.clone()).collect()
        };
        let mut diff =
            Self { only_in_base: only_in(base, quant), only_in_quant: only_in(quant, base), ..Self::default() };
        let pairs: Vec<_> =
            own_tensors(base).filter_map(|tensor| Some((tensor, quant.tensor(&tensor.name)?))).collect();
        let (total, mut done) = (pairs.iter().map(|(tensor, _)| tensor.size()).sum::<usize>().max(1), 0);
        for (original, copy) in pairs {
            progress(done as f64 / total as f64, &original.name)?;
            done += original.size();
            // Writers differ on whether heads are an axis of their own.
            if (original.columns(), original.rows()) == (copy.columns(), copy.rows()) {
                diff.tensors.push(compare([scaled(base, original), scaled(quant, copy)]));
            } else {
                diff.different_shape.push(original.name.clone());
            }
        }
        diff.tensors.sort_by(|a, b| a.error.worst_first(&b.error));
        Ok(diff)
    }
}

/// `X.scale`, if it is a factor on `X.weight` or on each of its experts.
pub(super) fn scale_of<'a>(file: &'a ModelFile, tensor: &Tensor) -> Option<&'a Arc<Tensor>> {
    let scale = file.tensor(&format!("{}.scale", tensor.name.strip_suffix(".weight")?))?;
    [1, tensor.dim(2)].contains(&scale.elements()).then_some(scale)
}

/// All but the scales, which count with their weights.
fn own_tensors(file: &ModelFile) -> impl Iterator<Item = &Arc<Tensor>> {
    file.tensors().iter().filter(|tensor| {
        let weight = tensor.name.strip_suffix(".scale").and_then(|stem| file.tensor(&format!("{stem}.weight")));
        weight.is_none_or(|weight| scale_of(file, weight).is_none())
    })
}

fn scaled(file: &ModelFile, tensor: &Arc<Tensor>) -> (Arc<Tensor>, Vec<f32>) {
    (tensor.clone(), scale_of(file, tensor).map_or(vec![1.0], |scale| scale.to_f32()))
}

/// The order of the weights does not matter, so rows stay side by side, as the decoder has them, as far as they go.
fn between_rows(stored: [Rows; 2], rows: Range<usize>) -> Error {
    let (columns, whole) = (stored[0].columns, rows.start..rows.end - rows.len() % LANES);
    let (mut errors, mut lanes) = (Vec::new(), [[[0.0; LANES]; PANEL_COLUMNS]; 2]);
    for first in whole.clone().step_by(LANES) {
        let panels = stored.map(|stored| stored.panel(|lane| first + lane));
        for column in (0..columns).step_by(PANEL_COLUMNS) {
            let count = PANEL_COLUMNS.min(columns - column);
            for (panel, lanes) in panels.iter().zip(&mut lanes) {
                panel.prefetch(column + count..column + count + PANEL_COLUMNS);
                panel.decode(column, &mut lanes[..count]);
            }
            errors.push(Error::between(lanes[0][..count].as_flattened(), lanes[1][..count].as_flattened()));
        }
    }
    let rest = stored.map(|stored| {
        let mut values = vec![0.0; (rows.end - whole.end) * columns];
        stored.decode(whole.end, &mut values);
        values
    });
    errors.into_iter().chain([Error::between(&rest[0], &rest[1])]).sum()
}

fn compare(sides: [(Arc<Tensor>, Vec<f32>); 2]) -> TensorDiff {
    let [(base, _), (quant, _)] = &sides;
    let (columns, stack) = (base.columns(), base.dim(2).max(quant.dim(2)));
    let (rows, step) = (base.rows() / stack.max(1), RUN_WEIGHTS.div_ceil(columns.max(1)).next_multiple_of(LANES));
    let run = |part: usize, range: Range<usize>| -> Error {
        let stored = sides.each_ref().map(|(tensor, scales)| {
            let plain = tensor.stored_rows();
            Rows { scale: plain.scale * scales[part % scales.len()], ..plain }
        });
        between_rows(stored, part * rows + range.start..part * rows + range.end)
    };
    let part = |part: usize| {
        let runs = (0..rows).into_par_iter().step_by(step).map(|start| run(part, start..rows.min(start + step)));
        ExpertError { expert: part, error: runs.collect::<Vec<_>>().into_iter().sum() }
    };
    let mut parts: Vec<_> = (0..if base.elements() == 0 { 0 } else { stack }).into_par_iter().map(part).collect();
    let error = parts.iter().map(|part| part.error).sum();
    parts.retain(|part| base.name.contains("exps") && !part.error.is_identical());
    parts.sort_by(|a, b| a.error.worst_first(&b.error));
    parts.truncate(WORST_EXPERTS);
    let layer = layer_of(&base.name);
    let role = layer.and_then(|_| base.name.splitn(3, '.').nth(2)).unwrap_or(&base.name);
    TensorDiff {
        name: base.name.clone(),
        layer,
        role: role.strip_suffix(".weight").unwrap_or(role).into(),
        base_type: base.kind.name,
        quant_type: quant.kind.name,
        columns,
        weights: base.elements(),
        base_bytes: base.size(),
        bytes: quant.size(),
        error,
        worst_experts: parts,
        effect: None,
    }
}
