//! A program with every kind of operation, so that a GPU can be checked without a model.
//!
//! Its steps have nothing to do with each other, and its weights are noise: only their [`Specimen`](super::Specimen)s run.

use anyhow::{Context, Result};

use super::layout::LONG_SIDE;
use super::random_tensor;
use crate::program::Format::{Narrow, Wide};
use crate::program::*;
use crate::quant::WeightType;

struct Catalogue {
    program: Program,
    f32: &'static WeightType,
    width: usize,
    head: usize,
}

/// For a model of this width, with heads of this size, which is even. There is a product for each of `kinds`.
pub fn catalogue(width: usize, head: usize, kinds: impl IntoIterator<Item = &'static WeightType>) -> Result<Program> {
    let f32 = WeightType::by_name("F32").context("there is no type F32")?;
    let mut all = Catalogue { program: Program::default(), f32, width, head };
    all.ends()?;
    all.norms()?;
    all.products()?;
    all.pointwise()?;
    all.attention()?;
    all.recurrent()?;
    all.routes()?;
    for kind in kinds {
        let product = all.product(Matrix::of(random_tensor(kind, 512, 16)?), Narrow);
        all.push("a weight type", Op::Product(product));
    }
    Ok(all.program)
}

impl Catalogue {
    fn push(&mut self, name: &'static str, op: Op) {
        self.program.steps.push(Step { name, layer: None, block: 0, op });
    }

    fn value(&mut self, width: usize, format: Format) -> Value {
        self.program.new_value(Shape { rows: RowSet::All, width, format })
    }

    fn scored(&mut self, width: usize, format: Format) -> Value {
        self.program.new_value(Shape { rows: RowSet::Scored, width, format })
    }

    fn constant(&mut self, constant: Constant) -> ConstantId {
        self.program.constants.push(constant);
        ConstantId(self.program.constants.len() - 1)
    }

    fn vector(&mut self, count: usize) -> Result<ConstantId> {
        Ok(self.constant(Constant::Tensor(random_tensor(self.f32, count, 1)?, RowRuns::of(0..count))))
    }

    fn matrix(&self, outputs: usize, experts: usize) -> Result<Matrix> {
        let all = Matrix::of(random_tensor(self.f32, self.width, outputs * experts)?);
        Ok(Matrix { experts, runs: RowRuns::of(0..outputs), ..all })
    }

    fn rms(&mut self, size: usize) -> Result<Rms> {
        Ok(Rms { size, epsilon: 1e-6, weight: Some(self.vector(size)?) })
    }

    fn product(&mut self, matrix: Matrix, format: Format) -> Product {
        let input = self.value(matrix.inputs(), if matrix.exact { Wide } else { Narrow });
        let output = self.value(matrix.outputs(), format);
        Product { input, matrix, bias: None, gate: None, routing: None, output, accumulate: false }
    }

    fn ends(&mut self) -> Result<()> {
        let (width, tokens) = (self.width, VOCABULARY_STEP + 77);
        let (table, output) = (self.matrix(1, 1)?, self.value(width, Wide));
        self.push("embedding", Op::Embed(Embed { table, columns: 0..width, scale: 1.5, output }));
        let selected = self.scored(width, Wide);
        self.push("selection", Op::Select { input: output, output: selected });
        let (matrix, bias) = (self.matrix(tokens, 1)?, self.vector(tokens)?);
        let [tested, base] = [(None, None), (Some(bias), Some(2.0))].map(|(bias, cap)| {
            let (input, output) = (self.scored(width, Narrow), self.scored(Tally::WIDTH, Wide));
            Score { input, matrix: matrix.clone(), bias, cap, output }
        });
        let output = self.scored(Gap::WIDTH, Wide);
        self.push("head", Op::Score(tested.clone()));
        let matrix = self.matrix(VOCABULARY_STEP + 320, 1)?;
        self.push("head of whole panels", Op::Score(Score { matrix, ..tested.clone() }));
        self.push("two heads", Op::Contrast(Box::new(Contrast { tested, base, output })));
        Ok(())
    }

    fn norms(&mut self) -> Result<()> {
        let (width, head) = (7 * self.width, self.head);
        let [input, wide, narrow] = [Wide, Wide, Narrow].map(|format| self.value(width, format));
        let rms = self.rms(width)?;
        let norm = Norm { input, rms, scale: 1.0, gate: None, output: narrow, accumulate: false, wide_copy: None };
        self.push("norm for a router", Op::Norm(Norm { wide_copy: Some(wide), ..norm.clone() }));
        let rms = Rms { weight: None, ..rms };
        self.push("added norm", Op::Norm(Norm { rms, scale: 0.5, output: wide, accumulate: true, ..norm.clone() }));
        let ([input, gate, output], rms) = ([(); 3].map(|()| self.value(3 * head, Narrow)), self.rms(head)?);
        self.push("gated norm", Op::Norm(Norm { input, rms, gate: Some(gate), output, ..norm }));
        Ok(())
    }

    fn products(&mut self) -> Result<()> {
        const EXPERTS: usize = 5;
        const CHOSEN: usize = 2;
        let (width, matrix) = (self.width, self.matrix(self.width, 1)?);
        let (plain, bias) = (self.product(matrix.clone(), Narrow), Some(self.vector(width)?));
        let gated = |activation, bias, product: &Product| Product {
            gate: Some(Gate { matrix: product.matrix.clone(), bias, activation }),
            bias,
            ..product.clone()
        };
        let added = Product { accumulate: true, ..self.product(matrix, Wide) };
        let exact = self.product(Matrix { exact: true, ..self.matrix(3, 1)? }, Wide);
        self.push("gated product", Op::Product(gated(Activation::Silu, None, &plain)));
        self.push("gated product with biases", Op::Product(gated(Activation::Gelu, bias, &plain)));
        self.push("product", Op::Product(plain));
        self.push("wide product", Op::Product(Product { accumulate: false, ..added.clone() }));
        self.push("added product", Op::Product(added));
        self.push("exact product", Op::Product(exact));
        for (name, outputs, exact) in [("router", 72, true), ("product of few outputs", 32, false)] {
            let product = self.product(Matrix { exact, ..self.matrix(outputs, 1)? }, Wide);
            self.push(name, Op::Product(product));
        }

        let routing = Some(Routing { routes: self.value(2 * CHOSEN, Wide), chosen: CHOSEN });
        let down = Product { routing, ..self.product(self.matrix(width, EXPERTS)?, Wide) };
        let slots = self.value(CHOSEN * width, Narrow);
        let up = Product { output: slots, ..down.clone() };
        self.push("gated experts", Op::Product(gated(Activation::Silu, None, &up)));
        self.push("experts", Op::Product(up));
        self.push("added experts", Op::Product(Product { input: slots, accumulate: true, ..down }));

        let narrow_side = 64 + width % 64;
        for (inputs, outputs, accumulate) in [(LONG_SIDE, narrow_side, false), (narrow_side, LONG_SIDE, true)] {
            let all = Matrix::of(random_tensor(self.f32, inputs, outputs * 3)?);
            let plain = self.product(Matrix { experts: 3, runs: RowRuns::of(0..outputs), ..all }, Wide);
            let (long, slots) = (Product { routing, accumulate, ..plain }, self.value(CHOSEN * narrow_side, Narrow));
            let product = match accumulate {
                true => Product { input: slots, ..long },
                false => gated(Activation::Silu, None, &Product { output: slots, ..long }),
            };
            self.push("long experts", Op::Product(product));
        }
        Ok(())
    }

    fn pointwise(&mut self) -> Result<()> {
        let [first, second, narrow, wide] = [Narrow, Narrow, Narrow, Wide].map(|format| self.value(self.width, format));
        for (function, second, output) in [
            (Function::Gated(Activation::Gelu), Some(second), narrow),
            (Function::SigmoidGate, Some(self.value(1, Wide)), wide),
            (Function::Sum(0.7), Some(second), narrow),
            (Function::Scale(self.vector(1)?), None, narrow),
        ] {
            let accumulate = output == wide;
            self.push("pointwise", Op::Pointwise(Pointwise { first, second, function, output, accumulate }));
        }
        Ok(())
    }

    fn attention(&mut self) -> Result<()> {
        let (head, shared) = (self.head, self.head / 4 * 2);
        let frequencies = (0..shared / 2).map(|pair| 0.8f64.powi(pair as i32)).collect();
        let table = self.constant(Constant::Rope(RopeTable { frequencies, divisors: None, amplitude: 1.1 }));
        let (value, norm) = (self.value(3 * head, Narrow), Some(self.rms(head)?));
        let (rotated, pairing) = (0..shared, Pairing::Halves);
        let rope = Rope { value, head_size: head, norm, rotated, pairing, table, temperature: None };
        let temperature = Some(self.constant(Constant::Temperature { scale: 0.1, length: 16 }));
        let (rotated, pairing) = (head - shared..head, Pairing::Adjacent);
        self.push("latent rope", Op::Rope(Rope { norm: None, rotated, pairing, temperature, ..rope.clone() }));
        self.push("rope", Op::Rope(rope));

        use CacheType::*;
        let value = self.value(128, Narrow);
        for (kind, rotation) in [(F16, 1), (Bf16, 1), (Q8_0, 64), (Symmetric(4), 1), (Offset(5), 16), (Iq4Nl, 1)] {
            self.push("cache rounding", Op::Round(Round { value, kind, rotation }));
        }
        for (heads, kv_heads, size, shared, window) in [(2, 2, head, shared, None), (2, 1, 2 * head, 0, Some(50))] {
            let widths = [heads * (size + shared), kv_heads * size, kv_heads * size, heads * size];
            let [queries, keys, values, output] = widths.map(|width| self.value(width, Narrow));
            let shared_keys = (shared > 0).then(|| self.value(shared, Narrow));
            let attention =
                Attention { queries, keys, shared_keys, values, heads, kv_heads, scale: 0.1, window, output };
            self.push("attention", Op::Attention(attention));
        }
        Ok(())
    }

    fn recurrent(&mut self) -> Result<()> {
        let (width, head_size) = (self.width, self.head);
        let [input, before, after, output] = [(); 4].map(|()| self.value(width, Narrow));
        for (tap_count, activation, before, after) in
            [(4, Some(Activation::Silu), None, None), (3, None, Some(before), Some(after))]
        {
            let taps = self.vector(tap_count * width)?;
            self.push("convolution", Op::Conv(Conv { input, before, taps, tap_count, activation, after, output }));
        }
        let [mixed, output] = [4, 2].map(|heads| self.value(heads * head_size, Narrow));
        let ([beta, alpha], rate, bias) = ([(); 2].map(|()| self.value(2, Wide)), self.vector(2)?, self.vector(2)?);
        let (key_heads, value_heads, epsilon) = (1, 2, 1e-6);
        let rule = DeltaNet { mixed, beta, alpha, rate, bias, key_heads, value_heads, head_size, epsilon, output };
        self.push("delta net", Op::DeltaNet(rule));
        Ok(())
    }

    fn routes(&mut self) -> Result<()> {
        let (experts, chosen) = (self.head * 2, 3);
        let (logits, output) = (self.value(experts, Wide), self.value(2 * chosen, Wide));
        let (gating, (selection_bias, groups, reduction)) = (Gating::Softmax, Default::default());
        let plain =
            Route { logits, gating, selection_bias, groups, chosen, reduction, normalise: false, scale: 1.0, output };
        let (selection_bias, groups, reduction) = (Some(self.vector(experts)?), Some((4, 2)), Some((1, 0.95)));
        let (gating, scale) = (Gating::Sigmoid, 2.5);
        let grouped = Route { gating, selection_bias, groups, reduction, normalise: true, scale, ..plain.clone() };
        self.push("route", Op::Route(plain));
        self.push("route by groups", Op::Route(grouped));
        Ok(())
    }
}
