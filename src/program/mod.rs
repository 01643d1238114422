//! A model's forward pass as a flat list of coarse operations.
//!
//! Architectures write this list; nothing else knows what a layer looks like. The planner cuts it into stages, a back
//! end runs one operation at a time, and a replay steps through it, so all of them serve every architecture.
//!
//! Every value is a dense array with one row for each token of a batch, or for each scored token. No operation mixes
//! rows of different samples, and none lets a row's result depend on which other samples share its batch.

mod batch;
mod contrast;
mod edit;
mod op;
mod weights;

use std::collections::HashSet;
use std::sync::Arc;

use crate::gguf::Tensor;
pub use batch::{Batch, Sample, Scored, Sequence};
pub use contrast::{Contrast, Gap};
pub use op::*;
pub use weights::{Constant, ConstantId, Matrix, RopeTable, RowRuns};

/// Names an array of activations.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Value(pub usize);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Shape {
    pub rows: RowSet,
    pub width: usize,
    pub format: Format,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RowSet {
    /// One row for each token.
    All,
    /// One row for each entry of [`Batch::scored`].
    Scored,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Format {
    /// F32 on every device.
    Wide,
    /// Stored as the device stores operands, which may be in 16 bits.
    Narrow,
}

/// An operation, and where in the model it stands.
#[derive(Clone, Debug)]
pub struct Step {
    /// What messages call it, such as `attn.q` or `moe.down`.
    pub name: &'static str,
    /// None for the embedding and the head.
    pub layer: Option<usize>,
    /// Steps of one block (embedding, mixer, feed-forward, head) are consecutive and share this number.
    pub block: usize,
    pub op: Op,
}

#[derive(Clone, Debug, Default)]
pub struct Program {
    pub steps: Vec<Step>,
    pub shapes: Vec<Shape>,
    pub constants: Vec<Constant>,
    /// The number of repeating layers.
    pub layers: usize,
}

impl Program {
    pub fn shape(&self, value: Value) -> Shape {
        self.shapes[value.0]
    }

    pub fn new_value(&mut self, shape: Shape) -> Value {
        self.shapes.push(shape);
        Value(self.shapes.len() - 1)
    }

    /// The index and the value of each `Emit` step.
    pub fn emits(&self) -> impl Iterator<Item = (usize, Value)> {
        let steps = self.steps.iter().enumerate();
        steps.filter_map(|(at, step)| if let Op::Emit(value) = step.op { Some((at, value)) } else { None })
    }

    /// All tensors that an operation reads.
    pub fn tensors_of<'a>(&'a self, op: &'a Op) -> impl Iterator<Item = &'a Arc<Tensor>> {
        let table = if let Op::Embed(embed) = op { Some(&embed.table) } else { None };
        let matrices = op.matrices().into_iter().chain(table);
        let constants = op.constants().into_iter().filter_map(|id| self.constants[id.0].tensor());
        matrices.flat_map(|matrix| [&matrix.tensor].into_iter().chain(&matrix.scale)).chain(constants)
    }

    /// The same for all steps, each tensor once.
    pub fn tensors(&self) -> Vec<&Arc<Tensor>> {
        let (all, mut seen) = (self.steps.iter().flat_map(|step| self.tensors_of(&step.op)), HashSet::new());
        all.filter(|&tensor| seen.insert(Arc::as_ptr(tensor))).collect()
    }

    /// Turns each gated product for which `apart(gate, up)` holds into two products and a pointwise step, so that the
    /// two matrices can live on different devices. Every back end gives the same bits for both forms.
    pub fn split_gated(&mut self, apart: impl Fn(&Matrix, &Matrix) -> bool) {
        for step in std::mem::take(&mut self.steps) {
            let Op::Product(fused @ Product { gate: Some(gate), .. }) = &step.op else {
                self.steps.push(step);
                continue;
            };
            if !apart(&gate.matrix, &fused.matrix) {
                self.steps.push(step);
                continue;
            }
            let shape = Shape { format: Format::Narrow, ..self.shape(fused.output) };
            let (first, second) = (self.new_value(shape), self.new_value(shape));
            let up = Product { gate: None, output: second, ..fused.clone() };
            let gating = Product { matrix: gate.matrix.clone(), bias: gate.bias, output: first, ..up.clone() };
            let function = Function::Gated(gate.activation);
            let join = Pointwise { first, second: Some(second), function, output: fused.output, accumulate: false };
            let ops = [Op::Product(gating), Op::Product(up), Op::Pointwise(join)];
            self.steps.extend(ops.map(|op| Step { op, ..step.clone() }));
        }
    }
}
