//! A model file as blocks read it: keys and tensors by their short names, checked against the expected shapes.
//!
//! It remembers what was asked for, so that whatever is left over can be refused instead of silently ignored.

use std::cell::RefCell;
use std::collections::BTreeSet;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};

use crate::gguf::{FromValue, ModelFile, Tensor, Value};
use crate::program::{Matrix, RowRuns};

pub struct Source<'a> {
    pub file: &'a ModelFile,
    pub architecture: &'a str,
    /// The layer that tensor names and per-layer keys refer to.
    pub layer: Option<usize>,
    pub keys_read: RefCell<BTreeSet<String>>,
    pub tensors_read: RefCell<BTreeSet<String>>,
}

/// A matrix with its optional companions.
#[derive(Clone)]
pub struct Linear {
    pub matrix: Matrix,
    pub bias: Option<(Arc<Tensor>, RowRuns)>,
}

impl Linear {
    /// Keeps only some outputs. It must have had all of its tensor's, or one range of them.
    pub fn take(&self, runs: RowRuns) -> Self {
        let within = |all: RowRuns| RowRuns { first: all.first + runs.first, ..runs };
        let matrix = Matrix { runs: within(self.matrix.runs), ..self.matrix.clone() };
        Self { matrix, bias: self.bias.clone().map(|(tensor, all)| (tensor, within(all))) }
    }

    /// Cuts the outputs into consecutive parts.
    pub fn split<const N: usize>(&self, sizes: [usize; N]) -> [Self; N] {
        let mut end = 0;
        sizes.map(|size| {
            end += size;
            self.take(RowRuns::of(end - size..end))
        })
    }

    /// Cuts each head's outputs into two parts.
    pub fn split_heads(&self, heads: usize, [first, second]: [usize; 2]) -> [Self; 2] {
        [(0, first), (first, second)]
            .map(|(start, length)| self.take(RowRuns { first: start, length, stride: first + second, count: heads }))
    }

    pub fn exact(mut self) -> Self {
        self.matrix.exact = true;
        self
    }
}

impl<'a> Source<'a> {
    pub fn new(file: &'a ModelFile, architecture: &'a str) -> Self {
        Self { file, architecture, layer: None, keys_read: RefCell::default(), tensors_read: RefCell::default() }
    }

    pub fn key_name(&self, key: &str) -> String {
        format!("{}.{key}", self.architecture)
    }

    /// A key, or this layer's entry if it is an array with one for each layer.
    pub fn optional<T: FromValue<'a>>(&self, key: &str) -> Result<Option<T>> {
        let name = self.note_key(key);
        let (Some(Value::Array(..)), Some(layer)) = (self.file.metadata.value(&name), self.layer) else {
            return self.file.metadata.optional(&name);
        };
        let entry = self.file.metadata.required::<Vec<T>>(&name)?.into_iter().nth(layer);
        entry.with_context(|| format!("key {name} has no entry for layer {layer}")).map(Some)
    }

    /// An array that is not by layer.
    pub fn list<T: FromValue<'a>>(&self, key: &str) -> Result<Vec<T>> {
        self.file.metadata.required(&self.note_key(key))
    }

    fn note_key(&self, key: &str) -> String {
        let name = self.key_name(key);
        self.keys_read.borrow_mut().insert(name.clone());
        name
    }

    pub fn required<T: FromValue<'a>>(&self, key: &str) -> Result<T> {
        self.optional(key)?.with_context(|| format!("the model has no key {}", self.key_name(key)))
    }

    /// A size, where 0 means the same as no key.
    pub fn optional_size(&self, key: &str) -> Result<Option<usize>> {
        Ok(self.optional(key)?.filter(|&size| size != 0))
    }

    pub fn size(&self, key: &str) -> Result<usize> {
        let size = self.required(key)?;
        ensure!(size != 0, "key {} is 0", self.key_name(key));
        Ok(size)
    }

    /// A finite number that is not negative, where 0 means the same as no key.
    pub fn positive(&self, key: &str) -> Result<Option<f64>> {
        let number = self.optional::<f32>(key)?.unwrap_or(0.0);
        ensure!(number.is_finite() && number >= 0.0, "key {} is {number}", self.key_name(key));
        Ok((number != 0.0).then_some(number.into()))
    }

    fn tensor_name(&self, name: &str) -> String {
        self.layer.map_or(name.into(), |layer| format!("blk.{layer}.{name}"))
    }

    /// This layer's tensor of that name, or else the whole model's.
    fn find(&self, name: &str) -> Option<&'a Arc<Tensor>> {
        self.file.tensor(&self.tensor_name(name)).or_else(|| self.file.tensor(name))
    }

    pub fn has(&self, name: &str) -> bool {
        self.find(&format!("{name}.weight")).is_some()
    }

    /// Passes over matrices that are known not to count.
    pub fn ignore(&self, names: &[&str]) {
        let companions = |name| ["weight", "scale", "bias"].map(|suffix| self.tensor_name(&format!("{name}.{suffix}")));
        self.tensors_read.borrow_mut().extend(names.iter().flat_map(companions));
    }

    /// Axes of size 1 do not count in the comparison, since writers differ in keeping them.
    pub fn optional_tensor(&self, name: &str, shape: &[usize]) -> Result<Option<Arc<Tensor>>> {
        let Some(tensor) = self.find(name) else { return Ok(None) };
        let long_axes = |dims: &[usize]| dims.iter().copied().filter(|&dim| dim != 1).collect::<Vec<_>>();
        ensure!(
            long_axes(&tensor.dims) == long_axes(shape) && tensor.elements() != 0,
            "tensor {} has the shape {:?}, but the model's keys call for {shape:?}",
            tensor.name,
            tensor.dims
        );
        ensure!(
            !["I8", "I16", "I32", "I64"].contains(&tensor.kind.name),
            "tensor {} has the type {}, which holds tables and not weights",
            tensor.name,
            tensor.kind.name
        );
        self.tensors_read.borrow_mut().insert(tensor.name.clone());
        Ok(Some(tensor.clone()))
    }

    pub fn tensor(&self, name: &str, shape: &[usize]) -> Result<Arc<Tensor>> {
        let tensor = self.optional_tensor(name, shape)?;
        tensor.with_context(|| format!("the model has no tensor {}", self.tensor_name(name)))
    }

    /// The size of a weight along one axis, for sizes that only the tensor states.
    pub fn dim(&self, name: &str, axis: usize) -> Result<usize> {
        let name = format!("{name}.weight");
        Ok(self.find(&name).with_context(|| format!("the model has no tensor {}", self.tensor_name(&name)))?.dim(axis))
    }

    /// `name.weight` alone. The shape starts with the row length.
    pub fn bare_matrix(&self, name: &str, shape: &[usize]) -> Result<Matrix> {
        let tensor = self.tensor(&format!("{name}.weight"), shape)?;
        ensure!(tensor.columns() == shape[0], "tensor {} must have rows of {} values", tensor.name, shape[0]);
        Ok(Matrix::of(tensor))
    }

    /// `name.weight` with its scale.
    pub fn matrix(&self, name: &str, shape: &[usize]) -> Result<Matrix> {
        Ok(Matrix { scale: self.optional_tensor(&format!("{name}.scale"), &[1])?, ..self.bare_matrix(name, shape)? })
    }

    pub fn bias(&self, name: &str, outputs: usize) -> Result<Option<(Arc<Tensor>, RowRuns)>> {
        Ok(self.optional_tensor(&format!("{name}.bias"), &[outputs])?.map(|bias| (bias, RowRuns::of(0..outputs))))
    }

    pub fn linear(&self, name: &str, inputs: usize, outputs: usize) -> Result<Linear> {
        Ok(Linear { matrix: self.matrix(name, &[inputs, outputs])?, bias: self.bias(name, outputs)? })
    }

    /// The matrices `names`, or the parts of the one matrix `fused` that holds their rows in that order.
    pub fn linears<const N: usize>(
        &self,
        fused: &str,
        names: [&str; N],
        inputs: usize,
        outputs: [usize; N],
    ) -> Result<[Linear; N]> {
        let mut parts = Vec::new();
        if self.has(fused) {
            parts.extend(self.linear(fused, inputs, outputs.iter().sum())?.split(outputs));
            for ((part, name), outputs) in parts.iter_mut().zip(names).zip(outputs) {
                if part.bias.is_none() {
                    part.bias = self.bias(name, outputs)?;
                }
            }
        } else {
            for (name, outputs) in names.into_iter().zip(outputs) {
                parts.push(self.linear(name, inputs, outputs)?);
            }
        }
        Ok(std::array::from_fn(|index| parts[index].clone()))
    }

    pub fn experts(&self, name: &str, inputs: usize, outputs: usize, experts: usize) -> Result<Linear> {
        let scale_name = format!("{name}.scale");
        let factors = if self.find(&scale_name).is_some_and(|scale| scale.elements() == 1) { 1 } else { experts };
        let scale = self.optional_tensor(&scale_name, &[factors])?;
        let whole = self.bare_matrix(name, &[inputs, outputs, experts])?;
        Ok(Linear { matrix: Matrix { experts, runs: RowRuns::of(0..outputs), scale, ..whole }, bias: None })
    }
}
