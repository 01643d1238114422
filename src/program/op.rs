//! The operations, each with its formula.
//!
//! An output is another value than any input, unless the operation says that it works in place. Arithmetic between
//! loads and stores is F32. A value may be wide or narrow wherever no format is named.

use std::ops::Range;

use super::{ConstantId, Contrast, Matrix, Value};

#[derive(Clone, Debug)]
pub enum Op {
    Embed(Embed),
    /// `output[i] = input[scored[i].row]`; both have the same format.
    Select {
        input: Value,
        output: Value,
    },
    Norm(Norm),
    Product(Product),
    Pointwise(Pointwise),
    Rope(Rope),
    Round(Round),
    Attention(Attention),
    Conv(Conv),
    DeltaNet(DeltaNet),
    Route(Route),
    Score(Score),
    Contrast(Box<Contrast>),
    /// Hands a value to the host. The engine does this itself; no back end sees it.
    Emit(Value),
    /// Takes a value from the host, likewise.
    Feed(Value),
}

/// `output = scale * table[token][columns]`, wide. The host looks the rows up, so no device holds the table.
#[derive(Clone, Debug)]
pub struct Embed {
    pub table: Matrix,
    pub columns: Range<usize>,
    pub scale: f32,
    pub output: Value,
}

/// `x / sqrt(mean(x²) + epsilon) * weight` over each run of `size` values.
#[derive(Clone, Copy, Debug)]
pub struct Rms {
    pub size: usize,
    pub epsilon: f32,
    /// `[size]`.
    pub weight: Option<ConstantId>,
}

/// `output = scale * rms(input) * silu(gate)`, or `output +=` that.
#[derive(Clone, Debug)]
pub struct Norm {
    pub input: Value,
    pub rms: Rms,
    pub scale: f32,
    pub gate: Option<Value>,
    pub output: Value,
    pub accumulate: bool,
    /// Receives the result too, unrounded, for a router.
    pub wide_copy: Option<Value>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Activation {
    Silu,
    /// The tanh form.
    Gelu,
}

/// `output = activation(input · gateᵀ + gate.bias) * (input · matrixᵀ + bias)`, or `output +=` that.
///
/// The input is narrow unless the matrix is exact. Only a wide output accumulates, and never with a gate. With a gate,
/// both sums are rounded as narrow values are before they meet.
#[derive(Clone, Debug)]
pub struct Product {
    pub input: Value,
    pub matrix: Matrix,
    pub bias: Option<ConstantId>,
    pub gate: Option<Gate>,
    pub routing: Option<Routing>,
    pub output: Value,
    pub accumulate: bool,
}

#[derive(Clone, Debug)]
pub struct Gate {
    pub matrix: Matrix,
    pub bias: Option<ConstantId>,
    pub activation: Activation,
}

/// Makes a product one of routed experts, which have no biases. A call covers one slab of experts, and touches only the
/// slots of those.
///
/// A row has `chosen` slots. Without `accumulate`, slot `j` of the output is the product of the input row with its
/// `j`th expert. With it, the input has the slots, and `output += weight[j] * product[j]` is done for `j` in order, each
/// sum rounded to F32, so that the size of a slab does not change the bits.
#[derive(Clone, Copy, Debug)]
pub struct Routing {
    /// The output of a [`Route`].
    pub routes: Value,
    pub chosen: usize,
}

#[derive(Clone, Copy, Debug)]
pub enum Function {
    /// `activation(first) * second`.
    Gated(Activation),
    /// `first * sigmoid(second)`. A `second` of width 1 serves the whole row.
    SigmoidGate,
    /// `(first + second) * factor`.
    Sum(f32),
    /// `first * constant[0]`; there is no `second`.
    Scale(ConstantId),
}

/// `output = function(first, second)`, or `output +=` that.
#[derive(Clone, Debug)]
pub struct Pointwise {
    pub first: Value,
    pub second: Option<Value>,
    pub function: Function,
    pub output: Value,
    pub accumulate: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Pairing {
    /// Pair `i` is values `2i` and `2i + 1`.
    Adjacent,
    /// Pair `i` is values `i` and `i + pairs`.
    Halves,
}

/// In place, on each head of `head_size` values: the norm, the rotation of the values `rotated`, the temperature.
#[derive(Clone, Debug)]
pub struct Rope {
    pub value: Value,
    pub head_size: usize,
    pub norm: Option<Rms>,
    pub rotated: Range<usize>,
    pub pairing: Pairing,
    /// A [`Constant::Rope`](super::Constant::Rope).
    pub table: ConstantId,
    /// A [`Constant::Temperature`](super::Constant::Temperature), which multiplies the whole row.
    pub temperature: Option<ConstantId>,
}

/// What `-ctk` and `-ctv` can name.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CacheType {
    F16,
    Bf16,
    Q8_0,
    /// Q4_0, Q5_0 or Q6_0, by its bits: the value of largest magnitude gets the lowest code.
    Symmetric(u32),
    /// Q4_1 or Q5_1, by its bits: codes run from the minimum to the maximum.
    Offset(u32),
    Iq4Nl,
}

/// In place: `x = H · round(H · x)`, as a KV cache of that type would read it back. Block types take 32 values at a
/// time. `H` is the normalised Walsh-Hadamard matrix on each run of `rotation` values; 1 is none.
#[derive(Clone, Debug)]
pub struct Round {
    pub value: Value,
    pub kind: CacheType,
    pub rotation: usize,
}

/// Causal attention within each sequence: `softmax(scale * q · k) · v`. All values are narrow.
///
/// Query head `h` uses key head `h / (heads / kv_heads)`. A key is its head's part of `keys`, followed by `shared_keys`.
#[derive(Clone, Debug)]
pub struct Attention {
    pub queries: Value,
    pub keys: Value,
    pub shared_keys: Option<Value>,
    pub values: Value,
    pub heads: usize,
    pub kv_heads: usize,
    pub scale: f32,
    /// Only this many keys count, the query's own among them.
    pub window: Option<usize>,
    pub output: Value,
}

/// Causal convolution of each channel within each sequence: `output = after * activation(conv(before * input))`.
#[derive(Clone, Debug)]
pub struct Conv {
    pub input: Value,
    pub before: Option<Value>,
    /// `[channel][tap]`; the last tap meets the current position.
    pub taps: ConstantId,
    pub tap_count: usize,
    pub activation: Option<Activation>,
    pub after: Option<Value>,
    pub output: Value,
}

/// The gated delta rule within each sequence. Value head `h` uses key head `h % key_heads`, and for each position:
///
/// ```text
/// k = k / sqrt(Σk² + ε)      q = q / sqrt(Σq² + ε) / sqrt(head_size)
/// S = exp(rate * softplus(alpha + bias)) * S      S += k (sigmoid(beta) * (v - Sᵀk))ᵀ      output = Sᵀq
/// ```
#[derive(Clone, Debug)]
pub struct DeltaNet {
    /// All query heads, then all key heads, then all value heads.
    pub mixed: Value,
    /// Wide, `[value_heads]`.
    pub beta: Value,
    /// Wide, `[value_heads]`.
    pub alpha: Value,
    pub rate: ConstantId,
    pub bias: ConstantId,
    pub key_heads: usize,
    pub value_heads: usize,
    pub head_size: usize,
    pub epsilon: f32,
    pub output: Value,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Gating {
    Softmax,
    Sigmoid,
}

/// Chooses each row's experts from wide logits. The lower index wins a tie, among groups and among experts.
///
/// The output is wide: `chosen` expert numbers (as floats) in increasing order, then their weights. It holds valid,
/// distinct numbers even if the logits are not finite.
#[derive(Clone, Debug)]
pub struct Route {
    pub logits: Value,
    pub gating: Gating,
    /// Added to the probabilities for choosing, but not for weighing.
    pub selection_bias: Option<ConstantId>,
    /// `(groups, used)`: only experts of the `used` groups whose two best scores sum highest can be chosen.
    pub groups: Option<(usize, usize)>,
    pub chosen: usize,
    /// `(kept, threshold)`: after the best `kept`, an expert whose score is below `threshold` times the best score gets
    /// the weight 0.
    pub reduction: Option<(usize, f32)>,
    /// Divides the weights by their sum, or by 2^-14 if that is more.
    pub normalise: bool,
    pub scale: f32,
    pub output: Value,
}

/// The head: `logits = cap * tanh((input · matrixᵀ + bias) / cap)`, reduced to a [`Tally`] for each scored row.
///
/// A call covers one slab of the vocabulary: the first starts the tally, and later ones continue it. Slabs start at
/// multiples of [`VOCABULARY_STEP`], and their size does not change the bits.
#[derive(Clone, Debug)]
pub struct Score {
    pub input: Value,
    pub matrix: Matrix,
    pub bias: Option<ConstantId>,
    pub cap: Option<f32>,
    pub output: Value,
}

pub const VOCABULARY_STEP: usize = 2048;

/// A row of [`Score`]'s wide output.
#[derive(Clone, Copy, Debug, PartialEq, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
pub struct Tally {
    pub max: f32,
    /// `Σ exp(logit - max)`.
    pub sum: f32,
    /// The target's logit; 0 until its slab has come.
    pub target: f32,
    /// The lowest token whose logit is `max`, as a float.
    pub top: f32,
}

impl Tally {
    pub const WIDTH: usize = 4;

    /// `-ln p(target)`.
    pub fn loss(&self) -> f64 {
        f64::from(self.sum).ln() + f64::from(self.max) - f64::from(self.target)
    }
}

impl Op {
    /// The values that must exist before it runs, among them one that it updates in place.
    pub fn reads(&self) -> Vec<Value> {
        let list: &[Option<Value>] = match self {
            Self::Embed(_) | Self::Feed(_) => &[],
            Self::Select { input, .. } | Self::Emit(input) => &[Some(*input)],
            Self::Norm(op) => &[Some(op.input), op.gate, op.accumulate.then_some(op.output)],
            Self::Product(op) => &[Some(op.input), op.routing.map(|r| r.routes), op.accumulate.then_some(op.output)],
            Self::Pointwise(op) => &[Some(op.first), op.second, op.accumulate.then_some(op.output)],
            Self::Rope(Rope { value, .. }) | Self::Round(Round { value, .. }) => &[Some(*value)],
            Self::Attention(op) => &[Some(op.queries), Some(op.keys), op.shared_keys, Some(op.values)],
            Self::Conv(op) => &[Some(op.input), op.before, op.after],
            Self::DeltaNet(op) => &[Some(op.mixed), Some(op.beta), Some(op.alpha)],
            Self::Route(op) => &[Some(op.logits)],
            Self::Score(op) => &[Some(op.input)],
            Self::Contrast(op) => &[Some(op.tested.input), Some(op.base.input)],
        };
        list.iter().flatten().copied().collect()
    }

    /// The values that it writes, the main one first.
    pub fn writes(&self) -> Vec<Value> {
        match self {
            Self::Emit(_) => vec![],
            Self::Contrast(op) => vec![op.tested.output, op.base.output, op.output],
            Self::Norm(op) => [op.output].into_iter().chain(op.wide_copy).collect(),
            Self::Embed(Embed { output, .. })
            | Self::Select { output, .. }
            | Self::Product(Product { output, .. })
            | Self::Pointwise(Pointwise { output, .. })
            | Self::Rope(Rope { value: output, .. })
            | Self::Round(Round { value: output, .. })
            | Self::Attention(Attention { output, .. })
            | Self::Conv(Conv { output, .. })
            | Self::DeltaNet(DeltaNet { output, .. })
            | Self::Route(Route { output, .. })
            | Self::Score(Score { output, .. })
            | Self::Feed(output) => vec![*output],
        }
    }

    /// The matrices that a device decodes for it: the main one, then a gate's or a base's.
    pub fn matrices(&self) -> Vec<&Matrix> {
        match self {
            Self::Product(op) => [&op.matrix].into_iter().chain(op.gate.as_ref().map(|gate| &gate.matrix)).collect(),
            Self::Score(op) => vec![&op.matrix],
            Self::Contrast(op) => vec![&op.tested.matrix, &op.base.matrix],
            _ => vec![],
        }
    }

    pub fn constants(&self) -> Vec<ConstantId> {
        let list: &[Option<ConstantId>] = match self {
            Self::Norm(op) => &[op.rms.weight],
            Self::Product(op) => &[op.bias, op.gate.as_ref().and_then(|gate| gate.bias)],
            Self::Pointwise(Pointwise { function: Function::Scale(factor), .. }) => &[Some(*factor)],
            Self::Rope(op) => &[op.norm.and_then(|rms| rms.weight), Some(op.table), op.temperature],
            Self::Conv(op) => &[Some(op.taps)],
            Self::DeltaNet(op) => &[Some(op.rate), Some(op.bias)],
            Self::Route(op) => &[op.selection_bias],
            Self::Score(op) => &[op.bias],
            Self::Contrast(op) => &[op.tested.bias, op.base.bias],
            _ => &[],
        };
        list.iter().flatten().copied().collect()
    }

    /// Whether its main output is a [`Tally`] for each row.
    pub fn is_head(&self) -> bool {
        matches!(self, Self::Score(_) | Self::Contrast(_))
    }

    /// How its weights can be taken in slabs: the number of experts or tokens, and the step at which a slab may start.
    pub fn slabs(&self) -> Option<(usize, usize)> {
        match self {
            Self::Product(op) if op.routing.is_some() => Some((op.matrix.experts, 1)),
            Self::Score(_) | Self::Contrast(_) => Some((self.matrices()[0].outputs(), VOCABULARY_STEP)),
            _ => None,
        }
    }

    /// The part of `matrix`, one of its own, that a slab of this operation covers.
    pub fn part(&self, matrix: &Matrix, slab: &Range<usize>) -> Part {
        let mut part = Part { matrix: matrix.clone(), experts: 0..matrix.experts, outputs: 0..matrix.outputs() };
        match self {
            Self::Product(op) if op.routing.is_some() => part.experts = slab.clone(),
            Self::Score(_) | Self::Contrast(_) => part.outputs = slab.clone(),
            _ => {}
        }
        part
    }
}

/// What is decoded at one time: these outputs of these experts. A transposed matrix is always taken whole.
#[derive(Clone, Debug)]
pub struct Part {
    pub matrix: Matrix,
    pub experts: Range<usize>,
    pub outputs: Range<usize>,
}

impl Part {
    /// The tensor's rows that hold it, widened to whole interleaved groups.
    pub fn stored_rows(&self) -> Range<usize> {
        let Matrix { runs, tensor, transposed, .. } = &self.matrix;
        let used = if *transposed { 0..runs.total() } else { self.outputs.clone() };
        let first = self.experts.start * self.matrix.expert_rows() + runs.row(used.start);
        let last = (self.experts.end - 1) * self.matrix.expert_rows() + runs.row(used.end - 1);
        let group = tensor.kind.interleave;
        first / group * group..(last + 1).next_multiple_of(group)
    }

    /// The same as bytes of the tensor.
    pub fn stored_bytes(&self) -> Range<usize> {
        let (rows, row_bytes) = (self.stored_rows(), self.matrix.tensor.row_bytes());
        rows.start * row_bytes..rows.end * row_bytes
    }
}
