//! The verdict `weights`: joins what the scan found to the place where a run met it.

use std::collections::HashSet;

use super::scan::{Finding, Problem};
use super::{Cause, Fault, Scene, place};
use crate::backend::{Place, Site};
use crate::engine::NonFinite;
use crate::gguf::{ModelFile, Tensor};
use crate::placement::layer_of;
use crate::program::{Op, Program};

fn uses(program: &Program, step: usize, tensor: &Tensor) -> bool {
    program.tensors_of(&program.steps[step].op).any(|own| std::ptr::eq(&**own, tensor))
}

pub fn first_step_with(program: &Program, tensor: &Tensor) -> Option<usize> {
    (0..program.steps.len()).find(|&step| uses(program, step, tensor))
}

impl Fault {
    /// The first fault among a scan's findings, if there is one.
    pub fn of_damage(file: &ModelFile, findings: &[Finding]) -> Option<Self> {
        Some(Self::default().damaged(file, findings.iter().find(|finding| finding.fault)?, findings))
    }

    fn damaged(mut self, file: &ModelFile, finding: &Finding, all: &[Finding]) -> Self {
        if self.headline.is_empty() {
            self.headline = "the model's weights are damaged".into();
        }
        (self.tensor, self.expert) = (Some(finding.tensor.clone()), finding.expert());
        (self.layer, self.model) = (self.layer.or(layer_of(&finding.tensor)), file.path.clone());
        self.evidence.push(("file", finding.file.escape_debug().to_string()));
        let others = all.iter().filter(|finding| finding.fault).count() - 1;
        let more = (others > 0).then(|| format!("and {others} more faults, which `gperplexity check` lists"));
        let remedy = match (finding.problem, finding.expert()) {
            (Problem::Hole, _) => "Download it again, or copy it again from where it was made.".into(),
            (Problem::NonFinite, Some(expert)) => format!(
                "If its checksum is the published one, quantize this tensor again, and check that the imatrix covers \
                 expert {expert}."
            ),
            _ => {
                "If its checksum is the published one, check the file that it was made from, and make it again.".into()
            }
        };
        let evidence = [finding.to_string()].into_iter().chain(more);
        self.blaming(Cause::Weights, evidence, format!("The file is damaged. {remedy}"))
    }
}

impl Scene<'_> {
    /// The names of the tensors that can have had a part in what a step computed.
    pub fn tensors_up_to(&self, step: usize) -> HashSet<&str> {
        let program = &self.plan.program;
        program.steps[..=step].iter().flat_map(|step| program.tensors_of(&step.op)).map(|own| &*own.name).collect()
    }

    /// The fault among `findings` that explains `bad`, or else the first.
    pub fn damage(&self, findings: &[Finding], bad: Option<&NonFinite>) -> Option<Fault> {
        let program = &self.plan.program;
        let faults = findings.iter().filter(|finding| finding.fault);
        let faults = faults.filter_map(|finding| Some((finding, &**self.file.tensor(&finding.tensor)?)));
        let at_bad = |tensor| bad.map(|bad| bad.place.step()).filter(|&step| uses(program, step, tensor));
        let (finding, tensor) = faults.min_by_key(|&(_, tensor)| at_bad(tensor).is_none())?;
        let step = at_bad(tensor).or_else(|| first_step_with(program, tensor));
        let met = step.and_then(|step| {
            bad.copied().filter(|bad| bad.place.step() >= step).or_else(|| self.first_bad_token(step))
        });
        let own = step.map(|step| &program.steps[step]);
        let mut fault = met.as_ref().map(|bad| self.fault_of(bad)).unwrap_or_default();
        if let Some(later) = met.map(|bad| bad.place.step()).filter(|&later| Some(later) != step) {
            let later = &program.steps[later];
            fault.headline += &format!(" (at {})", place(later.name, later.layer));
        }
        (fault.op, fault.layer) = (own.map(|own| own.name), own.and_then(|own| own.layer));
        Some(fault.damaged(self.file, finding, findings))
    }

    /// The text alone tells where a damaged row of an embedding is first used, however early the run was stopped.
    fn first_bad_token(&self, step: usize) -> Option<NonFinite> {
        let Op::Embed(embed) = &self.plan.program.steps[step].op else { return None };
        let mut sound = HashSet::new();
        let mut is_bad = |token: u32| {
            sound.insert(token) && embed.table.look_up(&[token], embed.columns.clone()).iter().any(|x| !x.is_finite())
        };
        self.plan.samples.iter().enumerate().find_map(|(sample, own)| {
            let row = own.tokens.iter().position(|&token| is_bad(token))?;
            let (place, device) = (Place::new(step, Site::Output), self.plan.device_of(sample, step));
            Some(NonFinite { sample, place, row, device })
        })
    }
}
