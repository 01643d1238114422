//! Writes a program step by step around the residual stream.

use std::ops::Deref;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};

use super::{Linear, Options, Source};
use crate::gguf::Tensor;
use crate::program::*;

/// Layers may share tensors, so the file's size is no bound. The deepest models have under 200.
const MAX_LAYERS: usize = 4096;

pub struct Builder<'a> {
    pub source: Source<'a>,
    pub options: &'a Options,
    pub program: Program,
    pub warnings: Vec<String>,
    /// For each finished layer, the index of its last step and the stream after it.
    pub layer_ends: Vec<(usize, Value)>,
    pub stream: Value,
    /// Of the stream.
    pub width: usize,
    pub epsilon: f32,
    pub vocabulary: usize,
    block: usize,
}

/// Where a block leaves its result.
#[derive(Clone, Copy, PartialEq)]
pub enum Sink {
    /// Added to the stream.
    Stream,
    /// In a new value.
    Apart(Format),
}

impl<'a> Deref for Builder<'a> {
    type Target = Source<'a>;

    fn deref(&self) -> &Source<'a> {
        &self.source
    }
}

impl<'a> Builder<'a> {
    pub fn new(source: Source<'a>, options: &'a Options) -> Result<Self> {
        let width = source.size("embedding_length")?;
        let predicting = source.optional("nextn_predict_layers")?.unwrap_or(0);
        let declared = source.size("block_count")?;
        ensure!(declared <= MAX_LAYERS, "the model claims {declared} layers; the limit is {MAX_LAYERS}");
        let layers = declared.checked_sub(predicting).filter(|&layers| layers > 0);
        let mut program =
            Program { layers: layers.context("the model has only prediction layers")?, ..Program::default() };
        Ok(Self {
            stream: program.new_value(Shape { rows: RowSet::All, width, format: Format::Wide }),
            epsilon: source.positive("attention.layer_norm_rms_epsilon")?.with_context(|| {
                format!("the model has no positive key {}", source.key_name("attention.layer_norm_rms_epsilon"))
            })? as f32,
            vocabulary: source.file.metadata.required::<Vec<&[u8]>>("tokenizer.ggml.tokens")?.len(),
            source,
            options,
            program,
            warnings: Vec::new(),
            layer_ends: Vec::new(),
            width,
            block: 0,
        })
    }

    /// Calls `describe` for each layer, with names referring to that layer.
    pub fn layers(&mut self, mut describe: impl FnMut(&mut Self, usize) -> Result<()>) -> Result<()> {
        for layer in 0..self.program.layers {
            self.source.layer = Some(layer);
            describe(self, layer)?;
            self.layer_ends.push((self.program.steps.len() - 1, self.stream));
        }
        self.source.layer = None;
        Ok(())
    }

    pub fn warn(&mut self, warning: String) {
        if !self.warnings.contains(&warning) {
            self.warnings.push(warning);
        }
    }

    pub fn push(&mut self, name: &'static str, op: Op) {
        self.program.steps.push(Step { name, layer: self.source.layer, block: self.block, op });
    }

    pub fn width_of(&self, value: Value) -> usize {
        self.program.shape(value).width
    }

    /// A new value with the rows of `like`.
    pub fn value(&mut self, like: Value, width: usize, format: Format) -> Value {
        self.program.new_value(Shape { width, format, ..self.program.shape(like) })
    }

    /// The value that a result goes to, and whether it is added there.
    pub fn output(&mut self, sink: Sink, like: Value, width: usize) -> (Value, bool) {
        match sink {
            Sink::Stream => (self.stream, true),
            Sink::Apart(format) => (self.value(like, width, format), false),
        }
    }

    pub fn constant(&mut self, constant: Constant) -> ConstantId {
        self.program.constants.push(constant);
        ConstantId(self.program.constants.len() - 1)
    }

    pub fn whole(&mut self, tensor: Arc<Tensor>) -> ConstantId {
        let all = RowRuns::of(0..tensor.elements());
        self.constant(Constant::Tensor(tensor, all))
    }

    /// A small tensor, by its full name within the layer.
    pub fn vector(&mut self, name: &str, shape: &[usize]) -> Result<ConstantId> {
        Ok(self.whole(self.tensor(name, shape)?))
    }

    pub fn bias_of(&mut self, linear: &Linear) -> Option<ConstantId> {
        linear.bias.clone().map(|(tensor, runs)| self.constant(Constant::Tensor(tensor, runs)))
    }

    /// The norm whose weight is `name.weight`.
    pub fn rms(&mut self, name: &str, size: usize) -> Result<Rms> {
        Ok(Rms { size, epsilon: self.epsilon, weight: Some(self.vector(&format!("{name}.weight"), &[size])?) })
    }

    /// A norm step without extras, for the caller to change and push.
    pub fn plain_norm(&mut self, input: Value, rms: Rms, sink: Sink) -> Norm {
        let (output, accumulate) = self.output(sink, input, self.width_of(input));
        Norm { input, rms, scale: 1.0, gate: None, output, accumulate, wide_copy: None }
    }

    /// Normalises whole rows with `weight.weight`.
    pub fn norm(&mut self, name: &'static str, input: Value, weight: &str, sink: Sink) -> Result<Value> {
        let rms = self.rms(weight, self.width_of(input))?;
        let norm = self.plain_norm(input, rms, sink);
        let output = norm.output;
        self.push(name, Op::Norm(norm));
        Ok(output)
    }

    pub fn next_block(&mut self) {
        self.block += 1;
    }

    /// Starts a block, and gives its input: the normalised stream.
    pub fn begin(&mut self, name: &'static str, weight: &str) -> Result<Value> {
        self.next_block();
        self.norm(name, self.stream, weight, Sink::Apart(Format::Narrow))
    }

    /// A product without gate or routing, for the caller to change and push.
    pub fn plain_product(&mut self, input: Value, linear: &Linear, sink: Sink, width: usize) -> Product {
        let (output, accumulate) = self.output(sink, input, width);
        let (matrix, bias) = (linear.matrix.clone(), self.bias_of(linear));
        Product { input, matrix, bias, gate: None, routing: None, output, accumulate }
    }

    pub fn product(&mut self, name: &'static str, input: Value, linear: &Linear, sink: Sink) -> Value {
        let product = self.plain_product(input, linear, sink, linear.matrix.outputs());
        let output = product.output;
        self.push(name, Op::Product(product));
        output
    }

    /// A product into a new narrow value.
    pub fn project(&mut self, name: &'static str, input: Value, linear: &Linear) -> Value {
        self.product(name, input, linear, Sink::Apart(Format::Narrow))
    }

    pub fn pointwise(
        &mut self,
        name: &'static str,
        function: Function,
        [first, second]: [Value; 2],
        sink: Sink,
    ) -> Value {
        let (output, accumulate) = self.output(sink, first, self.width_of(first));
        self.push(name, Op::Pointwise(Pointwise { first, second: Some(second), function, output, accumulate }));
        output
    }

    /// Only the scored rows of `input`.
    pub fn select(&mut self, input: Value) -> Value {
        let shape = self.program.shape(input);
        if shape.rows == RowSet::Scored {
            return input;
        }
        let output = self.program.new_value(Shape { rows: RowSet::Scored, ..shape });
        self.push("select", Op::Select { input, output });
        output
    }

    /// The rows of `value` that the stream still has.
    pub fn like_stream(&mut self, value: Value) -> Value {
        if self.program.shape(self.stream).rows == RowSet::Scored { self.select(value) } else { value }
    }

    /// Ends a mixer with its output matrix. After the last one, nothing looks at other rows than the scored ones.
    pub fn mix_out(&mut self, name: &'static str, mixed: Value, matrix: &str, sink: Sink) -> Result<Value> {
        if self.layer == Some(self.program.layers - 1) && !self.options.all_rows {
            self.stream = self.select(self.stream);
        }
        let (mixed, linear) = (self.like_stream(mixed), self.linear(matrix, self.width_of(mixed), self.width)?);
        Ok(self.product(name, mixed, &linear, sink))
    }
}
