//! Tells the zeros that a broken download leaves from those that a model is meant to have.
//!
//! A model's zeros follow its structure: whole rows, experts or biases, or the same columns of every row. A download
//! knows nothing of that, so its holes start or end in the middle of a healthy row, or swallow whole matrices.

use std::ops::Range;
use std::sync::Arc;

use super::Surveyed;
use super::finding::{Finding, Place, Problem};
use super::survey::exponent;
use super::verdict::must_not_be_zero;

const SHORTEST_HOLE: usize = 1024;
/// Fewer zero bytes beside a run may be chance.
const CHANCE: usize = 16;
/// A row is healthy if its largest scale is within this many doublings of the tensor's ordinary large ones.
const HEALTHY: u8 = 6;
const MAX_HOLES_A_TENSOR: usize = 16;

/// The runs of zeros in `bytes` that could be holes, or that touch either end.
pub(super) fn zero_runs(bytes: &[u8]) -> impl Iterator<Item = Range<usize>> {
    let mut done = 0;
    let probes = (0..bytes.len()).step_by(SHORTEST_HOLE).chain(bytes.len().checked_sub(1));
    probes.filter_map(move |probe| {
        if probe < done || bytes[probe] != 0 {
            return None;
        }
        let start = bytes[..probe].iter().rposition(|&byte| byte != 0).map_or(0, |last| last + 1);
        let words = probe + 16 * bytes[probe..].as_chunks().0.iter().take_while(|&&word| word == [0; 16]).count();
        done = words + bytes[words..].iter().take_while(|&&byte| byte == 0).count();
        (done - start >= SHORTEST_HOLE || start == 0 || done == bytes.len()).then_some(start..done)
    })
}

/// Whether a hole may come into this tensor from the one before.
pub(super) fn may_start_in_one(of: &Surveyed) -> bool {
    of.survey.zero_runs.iter().any(|run| run.start == 0 && run.len() >= CHANCE.min(of.shape.group_bytes))
}

pub(super) fn may_end_in_one(of: &Surveyed) -> bool {
    let end = of.shape.groups * of.shape.group_bytes;
    of.survey.zero_runs.iter().any(|run| run.end == end && run.len() >= CHANCE.min(of.shape.group_bytes))
}

/// The part of a run of zeros that lies in one tensor.
struct Part<'a> {
    of: &'a Surveyed,
    bytes: Range<usize>,
}

/// `tensors` are in file order.
pub(super) fn findings(tensors: &[Surveyed]) -> Vec<Finding> {
    let (mut findings, mut run) = (Vec::new(), Vec::<Part>::new());
    for (index, surveyed) in tensors.iter().enumerate() {
        let (mut runs, before) = (surveyed.survey.zero_runs.clone(), findings.len());
        runs.sort_by_key(|run| run.start);
        for bytes in runs {
            match run.last_mut() {
                Some(last) if std::ptr::eq(last.of, surveyed) && last.bytes.end == bytes.start => {
                    last.bytes.end = bytes.end;
                    continue;
                }
                Some(last) if bytes.start == 0 && last.leads_into(surveyed, &tensors[index - 1]) => {}
                Some(last) if findings.len() > before + MAX_HOLES_A_TENSOR && last.is_inside() => run.clear(),
                _ => findings.extend(judge(std::mem::take(&mut run))),
            }
            run.push(Part { of: surveyed, bytes });
        }
    }
    findings.extend(judge(run));
    findings
}

fn judge(mut run: Vec<Part>) -> Option<Finding> {
    run.retain(|part| part.bytes.len() >= CHANCE || part.is_whole());
    let (first, last) = (run.first()?, run.last()?);
    let (start, end) = (first.of.tensor.extent.start + first.bytes.start, last.of.tensor.extent.start + last.bytes.end);
    let swallows = |part: &Part| part.is_whole() && must_not_be_zero(&part.of.tensor);
    let is_hole = end - start >= SHORTEST_HOLE
        && (first.starts_in_a_row()
            || last.ends_in_a_row()
            || run.len() > 1 && run.iter().any(swallows)
            || run.iter().any(Part::has_many_rows));
    let Surveyed { tensor, shape, .. } = first.of;
    let group = first.bytes.start / shape.group_bytes;
    let expert = (shape.experts > 1).then(|| group / shape.expert_groups());
    let row = Some(group % shape.expert_groups() * tensor.kind.interleave);
    is_hole.then(|| Finding {
        count: end - start,
        places: vec![Place { expert, row, offset: start, value: "0".into(), ..Place::default() }],
        other_tensors: run[1..].iter().map(|part| part.of.tensor.name.clone()).collect(),
        ..Finding::new(tensor, Problem::Hole)
    })
}

impl Part<'_> {
    fn reaches_the_end(&self) -> bool {
        self.bytes.end == self.of.shape.groups * self.of.shape.group_bytes
    }

    fn is_whole(&self) -> bool {
        self.bytes.start == 0 && self.reaches_the_end()
    }

    fn is_inside(&self) -> bool {
        self.bytes.start > 0 && !self.reaches_the_end()
    }

    fn leads_into(&self, next: &Surveyed, before_next: &Surveyed) -> bool {
        self.reaches_the_end()
            && std::ptr::eq(self.of, before_next)
            && Arc::ptr_eq(&self.of.tensor.shard, &next.tensor.shard)
    }

    fn starts_in_a_row(&self) -> bool {
        let size = self.of.shape.group_bytes;
        let (group, from) = (self.bytes.start / size, self.bytes.start % size);
        self.cuts(group, from..size.min(from + self.bytes.len()), group.checked_sub(1))
    }

    fn ends_in_a_row(&self) -> bool {
        let size = self.of.shape.group_bytes;
        let (group, to) = (self.bytes.end / size, self.bytes.end % size);
        self.cuts(group, to.saturating_sub(self.bytes.len())..to, Some(group + 1))
    }

    /// Whether the `zeros` in a group of rows are out of place: the rest of it is healthy, and the neighbouring group
    /// has weights in those columns.
    fn cuts(&self, group: usize, zeros: Range<usize>, neighbour: Option<usize>) -> bool {
        let Surveyed { tensor, shape, survey } = self.of;
        if zeros.len() < CHANCE || zeros.len() == shape.group_bytes || !must_not_be_zero(tensor) {
            return false;
        }
        let group_at = |group: usize| tensor.bytes().chunks_exact(shape.group_bytes).nth(group);
        let filled = |group: &[u8]| 4 * group[zeros.clone()].iter().filter(|&&byte| byte != 0).count() > zeros.len();
        let mut top = 0;
        tensor.kind.for_each_scale(group_at(group).unwrap_or_default(), shape.span, |scale| {
            top = exponent(scale.value).max(top);
        });
        let ordinary = survey.total().ordinary(false).unwrap_or(0);
        top >= ordinary.saturating_sub(HEALTHY) && neighbour.and_then(group_at).is_none_or(filled)
    }

    /// Whether these are more than a few rows: a quarter of the tensor, or over 256 rows and a mebibyte. Padding at a
    /// matrix's end and dead experts are not counted, nor is a run among many other zero rows.
    fn has_many_rows(&self) -> bool {
        let Surveyed { tensor, shape, survey } = self.of;
        let groups = self.bytes.start.div_ceil(shape.group_bytes)..self.bytes.end / shape.group_bytes;
        let rows = groups.len() * tensor.kind.interleave;
        let is_vocabulary = tensor.name.contains("token_embd") || tensor.name.starts_with("output");
        let ends_a_matrix = groups.end.is_multiple_of(shape.expert_groups());
        let is_meant = ends_a_matrix && (is_vocabulary || groups.start.is_multiple_of(shape.expert_groups()));
        let is_large = rows > if is_vocabulary { 4096 } else { 256 } && self.bytes.len() >= 1 << 20 && !ends_a_matrix;
        (is_large || rows > 16 && 4 * rows >= tensor.rows())
            && !is_meant
            && must_not_be_zero(tensor)
            && survey.total().zero_rows <= rows + 16
    }
}
