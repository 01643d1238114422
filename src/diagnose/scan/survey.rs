//! The one pass over a tensor's bytes: counts of scales by exponent, zero rows, and runs of zero bytes.

use std::collections::BTreeMap;
use std::ops::Range;

use super::holes;
use crate::gguf::Tensor;
use crate::simd::prefetch;

/// A stack of more matrices is scanned as one, which bounds the counts that are kept.
const MAX_EXPERTS: usize = 1 << 14;
/// In a large float matrix, the largest of this many values stands for them, as a block's scale would.
const SPAN: usize = 256;
/// How far ahead bytes are asked for. The processor's own prefetching stops at each page of a mapped file.
const AHEAD: usize = 8192;

pub(super) const NON_FINITE: u8 = 255;

/// The biased exponent: 0 for zero and what is next to nothing, [`NON_FINITE`] for NaN and infinity.
pub(super) fn exponent(value: f32) -> u8 {
    (value.to_bits() >> 23) as u8
}

#[derive(Clone, Copy)]
pub(super) struct Shape {
    /// Interleaved groups of rows.
    pub groups: usize,
    pub group_bytes: usize,
    /// 1 unless the tensor is a stack of experts.
    pub experts: usize,
    pub span: usize,
}

impl Shape {
    pub fn of(tensor: &Tensor) -> Self {
        let (interleave, stacked) = (tensor.kind.interleave, tensor.rows() / tensor.dim(1));
        Self {
            groups: tensor.rows() / interleave,
            group_bytes: tensor.row_bytes() * interleave,
            experts: if tensor.name.contains("exps") && stacked <= MAX_EXPERTS { stacked } else { 1 },
            span: if tensor.elements() >= 64 * SPAN { SPAN } else { 1 },
        }
    }

    pub fn expert_groups(&self) -> usize {
        self.groups / self.experts
    }
}

#[derive(Default)]
pub(super) struct Tally {
    /// By whether they scale minimums, and by exponent.
    pub scales: BTreeMap<(bool, u8), usize>,
    pub zero_rows: usize,
}

impl Tally {
    pub fn add(&mut self, other: &Self) {
        self.zero_rows += other.zero_rows;
        for (&key, count) in &other.scales {
            *self.scales.entry(key).or_default() += count;
        }
    }

    /// The exponent of large scales that are still ordinary: all but a hundredth of those that are not zero lie at or
    /// below it. The median would not do, because most rows of a sound tensor may be next to zero.
    pub fn ordinary(&self, of_minimum: bool) -> Option<u8> {
        let counts = self.scales.range((of_minimum, 1)..(of_minimum, NON_FINITE));
        let total: usize = counts.clone().map(|(_, count)| count).sum();
        let mut passed = 0;
        let mut from_the_top = counts.rev().skip_while(|&(_, count)| {
            passed += count;
            passed <= (total / 100).max((total / 4).min(4))
        });
        from_the_top.next().map(|(&(_, exponent), _)| exponent)
    }
}

#[derive(Default)]
pub(super) struct Survey {
    /// How many have been scanned.
    pub groups: usize,
    pub experts: BTreeMap<usize, Tally>,
    /// Within the tensor, in no order: the runs that are long enough to be holes, or may join others that are.
    pub zero_runs: Vec<Range<usize>>,
}

impl Survey {
    /// `bytes` are whole groups, from number `first`.
    pub fn of(tensor: &Tensor, shape: &Shape, first: usize, bytes: &[u8]) -> Self {
        let (kind, start, mut survey) = (tensor.kind, first * shape.group_bytes, Self::default());
        let mut groups = bytes.chunks_exact(shape.group_bytes);
        survey.groups = groups.len();
        let (mut expert, mut skipped) = (first / shape.expert_groups(), first % shape.expert_groups());
        while groups.len() > 0 && kind.has_scales() {
            let (mut counts, mut zero_rows) = ([[0; 256]; 2], 0);
            for group in groups.by_ref().take(shape.expert_groups() - skipped) {
                let mut live_rows = 0u32;
                (0..group.len()).step_by(64).for_each(|at| prefetch(group.as_ptr().wrapping_add(at + AHEAD).cast()));
                kind.for_each_scale(group, shape.span, |scale| {
                    let exponent = exponent(scale.value);
                    counts[usize::from(scale.of_minimum)][usize::from(exponent)] += 1;
                    live_rows |= u32::from(exponent != 0) << scale.row;
                });
                zero_rows += kind.interleave - live_rows.count_ones() as usize;
            }
            let keys = [false, true].into_iter().flat_map(|of_minimum| (0..=255).map(move |at| (of_minimum, at)));
            let scales = keys.zip(counts.into_iter().flatten()).filter(|&(_, count)| count > 0).collect();
            survey.experts.insert(expert, Tally { scales, zero_rows });
            (expert, skipped) = (expert + 1, 0);
        }
        // These scattered probes come last, when the bytes are in the cache.
        if kind.has_scales() || kind.is_quantized() {
            survey.zero_runs.extend(holes::zero_runs(bytes).map(|run| start + run.start..start + run.end));
        }
        survey
    }

    pub fn add(&mut self, other: Self) {
        self.groups += other.groups;
        self.zero_runs.extend(other.zero_runs);
        for (expert, tally) in other.experts {
            self.experts.entry(expert).or_default().add(&tally);
        }
    }

    pub fn has_non_finite(&self) -> bool {
        self.experts.values().any(|tally| tally.scales.keys().any(|&(_, exponent)| exponent == NON_FINITE))
    }

    pub fn total(&self) -> Tally {
        let mut total = Tally::default();
        self.experts.values().for_each(|tally| total.add(tally));
        total
    }
}
