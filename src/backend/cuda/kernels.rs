//! Chooses the kernels of an operation and their settings. Pure arithmetic: it opens no device.
//!
//! Sizes that shape a kernel's registers are settings. Widths and counts are arguments, so that one kernel serves many
//! steps, and a check on a small input runs the very code that the model will.

use anyhow::{Context, Result, bail, ensure};

use super::compile::Kernel;
use super::layout::{Layout, TILE_OUTPUTS, TILE_ROWS};
use crate::backend::{Element, Precision, Sizes};
use crate::program::*;

/// The most shared memory that a block gets on sm_86, sm_89 and sm_120.
const LEAST_SHARED_BYTES: usize = 99 << 10;

/// A product's rows and weights, each of 128 bytes.
const STAGE_BYTES: usize = (TILE_ROWS + TILE_OUTPUTS) * 128;

/// The most outputs for which `product.cu` has a narrower tile.
const FEW_OUTPUTS: usize = 32;

pub const PRODUCT: &str = "product";
pub const HOPPER_PRODUCT: &str = "product_hopper";
const FINISH: &str = "finish";
const TALLY: &str = "tally";

/// Whether these kernels, which are one operation's, follow products by cuBLASLt.
pub fn need_blas(kernels: &[Kernel]) -> bool {
    kernels.iter().any(|kernel| [FINISH, TALLY].contains(&kernel.name))
}

/// What the choice of kernels depends on.
#[derive(Clone, Copy, Debug)]
pub struct Target {
    pub precision: Precision,
    /// 86 for sm_86.
    pub architecture: u32,
}

/// How many neighbouring values a thread takes, so that no access crosses one of these borders.
fn vector(borders: &[usize]) -> usize {
    1 << borders.iter().fold(8, |bits, border| bits | border).trailing_zeros()
}

fn activation(kernel: Kernel, activation: Option<Activation>) -> Kernel {
    let name = match activation {
        None => "IDENTITY",
        Some(Activation::Silu) => "SILU",
        Some(Activation::Gelu) => "GELU",
    };
    kernel.choice("ACTIVATION", name)
}

impl Target {
    /// The most shared memory that a block can have.
    pub fn shared_bytes(self) -> usize {
        match self.architecture {
            80 => 163 << 10,
            90 | 100 | 103 => 227 << 10,
            _ => LEAST_SHARED_BYTES,
        }
    }

    /// The kernels that `op` launches, in order.
    pub fn kernels(self, program: &Program, op: &Op) -> Result<Vec<Kernel>> {
        let chooser = Chooser { target: self, layout: Layout { precision: self.precision }, program };
        Ok(vec![match op {
            Op::Embed(op) => chooser.gather(Element::F32, op.output),
            Op::Select { input, output } => chooser.gather(chooser.element(*input), *output),
            Op::Norm(op) => chooser.norm(op),
            Op::Product(op @ Product { routing: Some(routing), .. }) => return chooser.experts(op, routing),
            Op::Product(op) => chooser.dense(op)?,
            Op::Pointwise(op) => chooser.pointwise(op),
            Op::Rope(op) => chooser.rope(op)?,
            Op::Round(op) => chooser.round(op),
            Op::Attention(op) => chooser.attention(op)?,
            Op::Conv(op) => chooser.conv(op),
            Op::DeltaNet(op) => chooser.delta_net(op)?,
            Op::Route(op) => chooser.route(op),
            Op::Score(op) => return chooser.head(op),
            Op::Contrast(op) => {
                // Unfused, so that equal logits have a difference of exactly 0.
                return Ok(vec![chooser.tally(&op.tested)?, chooser.tally(&op.base)?, Kernel::new("gap").unfused()]);
            }
            Op::Emit(_) | Op::Feed(_) => return Ok(vec![]),
        }])
    }

    pub fn decoder(self, matrix: &Matrix) -> Kernel {
        (Kernel::new("decode").unfused().decoder(matrix.tensor.kind))
            .element("Output", Layout { precision: self.precision }.operand(matrix))
            .number("VEC", if matrix.transposed { 1 } else { vector(&[matrix.inputs()]) })
            .flag("TRANSPOSED", matrix.transposed)
    }
}

struct Chooser<'a> {
    target: Target,
    layout: Layout,
    program: &'a Program,
}

impl Chooser<'_> {
    fn width(&self, value: Value) -> usize {
        self.program.shape(value).width
    }

    fn element(&self, value: Value) -> Element {
        self.layout.element(self.program.shape(value).format)
    }

    /// The element of a value that may be absent.
    fn optional(&self, value: Option<Value>) -> Element {
        value.map_or(Element::F32, |value| self.element(value))
    }

    /// A kernel that walks over `output`.
    fn walking(&self, name: &'static str, output: Value) -> Kernel {
        Kernel::new(name).element("Output", self.element(output)).number("VEC", vector(&[self.width(output)]))
    }

    /// A kernel that uses `tile.cuh`.
    fn tiled(&self, name: &'static str) -> Kernel {
        Kernel::new(name)
            .element("Operand", self.layout.narrow())
            .flag("SPLIT", self.target.precision == Precision::F32)
    }

    fn tile_bytes(&self, rows: usize, columns: usize) -> usize {
        rows * (columns * self.layout.narrow().bytes()).next_multiple_of(128)
    }

    fn require_operand(&self, input: Value, matrix: &Matrix) -> Result<()> {
        ensure!(self.element(input) == self.layout.operand(matrix), "the input is not in the format of the weights");
        ensure!(self.width(input).is_multiple_of(matrix.inputs()), "the input is not as wide as the weights");
        Ok(())
    }

    fn gather(&self, input: Element, output: Value) -> Kernel {
        self.walking("gather", output).element("Input", input)
    }

    fn norm(&self, op: &Norm) -> Kernel {
        let vec = vector(&[op.rms.size]);
        // Two vectors a thread keep enough loads in flight.
        let group = (op.rms.size / vec).div_ceil(2).next_power_of_two().min(256);
        (Kernel::new("norm").block(256, 32))
            .element("Input", self.element(op.input))
            .element("Gate", self.optional(op.gate))
            .element("Output", self.element(op.output))
            .number("SIZE", op.rms.size)
            .number("VEC", vec)
            .number("GROUP", group)
            .flag("WEIGHTED", op.rms.weight.is_some())
            .flag("GATED", op.gate.is_some())
            .flag("ACCUMULATE", op.accumulate)
            .flag("WIDE_COPY", op.wide_copy.is_some())
    }

    /// Whether products are ours wherever a kernel fits them, so that most models need no cuBLASLt. Only on Hopper, in BF16,
    /// are our kernels known to be as fast.
    fn prefers_own(&self) -> bool {
        self.target.architecture == 90 && self.layout.narrow() == Element::Bf16
    }

    /// The kernel for Hopper's `wgmma`, if it can multiply by this matrix.
    fn hopper(&self, matrix: &Matrix) -> Option<Kernel> {
        // Four stages, a panel of results for each of eight warps, barriers, and room to align them.
        let shared_bytes = 4 * STAGE_BYTES + self.tile_bytes(8 * 16, 64) + 64 + 1024;
        let fits = self.prefers_own() && !matrix.exact && (matrix.inputs() | matrix.outputs()).is_multiple_of(64);
        fits.then(|| self.tiled(HOPPER_PRODUCT).block(384, shared_bytes).in_pairs())
    }

    /// Our kernel for a product without biases: by `wgmma` if that can do it. Only that one can add to its `output`.
    fn product(&self, op: &Product, output: Element) -> Kernel {
        let (matrix, routed) = (&op.matrix, op.routing.is_some());
        let kernel = match self.hopper(matrix).filter(|_| output == Element::Bf16 || !routed && op.gate.is_none()) {
            Some(kernel) => (kernel.flag("GATHERS", routed && !self.layout.arranges(matrix)))
                .flag("ACCUMULATE", !routed && op.accumulate),
            None => {
                let (operand, stages) = (self.layout.operand(matrix), self.target.shared_bytes() / STAGE_BYTES);
                let (row_bytes, stages) = (matrix.inputs() * operand.bytes(), stages.clamp(2, 4));
                (Kernel::new(PRODUCT).block(256, stages * STAGE_BYTES).element("Operand", operand))
                    .flag("SPLIT", matrix.exact || self.target.precision == Precision::F32)
                    .number("STAGES", stages)
                    .number("VEC", vector(&[matrix.outputs()]))
                    .flag("WHOLE", row_bytes.is_multiple_of(16))
                    .flag("RAGGED", !row_bytes.is_multiple_of(128))
                    .flag("FEW", matrix.outputs() <= FEW_OUTPUTS && op.gate.is_none())
            }
        };
        activation(kernel.element("Output", output), op.gate.as_ref().map(|gate| gate.activation))
            .number("CHOSEN", op.routing.map_or(1, |routing| routing.chosen))
            .flag("ROUTED", routed)
            .flag("FINAL", !routed || !op.accumulate)
    }

    /// The whole product, or else what finishes cuBLASLt's.
    fn dense(&self, op: &Product) -> Result<Kernel> {
        self.require_operand(op.input, &op.matrix)?;
        if self.prefers_own() && op.bias.is_none() && op.gate.as_ref().is_none_or(|gate| gate.bias.is_none()) {
            // `mma.sync` keeps up where memory sets the pace, and in F32, where cuBLASLt cannot use tensor cores.
            let (output, keeps_up) = (self.element(op.output), op.matrix.exact || op.matrix.outputs() <= FEW_OUTPUTS);
            let kernel = self.product(op, output);
            if kernel.name == HOPPER_PRODUCT
                || keeps_up && output == Element::F32 && !op.accumulate && op.gate.is_none()
            {
                return Ok(kernel);
            }
        }
        let (layout, gate_bias) = (self.layout, op.gate.as_ref().and_then(|gate| gate.bias));
        Ok(activation(self.walking(FINISH, op.output), op.gate.as_ref().map(|gate| gate.activation))
            .element("Sum", layout.sums(self.program, op, op.bias))
            .element("GateSum", layout.sums(self.program, op, gate_bias))
            .element("Narrow", layout.narrow())
            .flag("BIAS", op.bias.is_some())
            .flag("GATE_BIAS", gate_bias.is_some())
            .flag("ACCUMULATE", op.accumulate)
            .flag("IN_PLACE", layout.sums_in_place(self.program, op)))
    }

    fn experts(&self, op: &Product, routing: &Routing) -> Result<Vec<Kernel>> {
        ensure!(!op.matrix.exact, "routed experts cannot be exact");
        self.require_operand(op.input, &op.matrix)?;
        let (narrow, vec) = (self.layout.narrow(), vector(&[op.matrix.outputs()]));
        let output = if op.accumulate { narrow } else { self.element(op.output) };
        let products = self.product(op, output);
        let mut kernels = vec![Kernel::new("sort"), Kernel::new("schedule").block(32, 0)];
        if products.name == HOPPER_PRODUCT && self.layout.arranges(&op.matrix) {
            kernels.push(Kernel::new("arrange"));
        }
        kernels.push(products);
        let combine =
            Kernel::new("combine").element("Product", narrow).number("CHOSEN", routing.chosen).number("VEC", vec);
        kernels.extend(op.accumulate.then_some(combine));
        Ok(kernels)
    }

    fn pointwise(&self, op: &Pointwise) -> Kernel {
        let (function, gate) = match op.function {
            Function::Gated(activation) => ("GATED", Some(activation)),
            Function::SigmoidGate => ("SIGMOID_GATE", None),
            Function::Sum(_) => ("SUM", None),
            Function::Scale(_) => ("SCALE", None),
        };
        activation(self.walking("pointwise", op.output), gate)
            .choice("FUNCTION", function)
            .element("First", self.element(op.first))
            .element("Second", self.optional(op.second))
            .flag("ONE_SECOND", op.second.is_none_or(|second| self.width(second) == 1))
            .flag("ACCUMULATE", op.accumulate)
    }

    fn rope(&self, op: &Rope) -> Result<Kernel> {
        ensure!(op.norm.is_none_or(|rms| rms.size == op.head_size), "a rope's norm must cover one head");
        let (pairs, adjacent) = (op.rotated.len() / 2, op.pairing == Pairing::Adjacent);
        let vec = vector(&[op.head_size, op.rotated.start, if adjacent { 2 * pairs } else { pairs }]);
        Ok((Kernel::new("rope").element("Value", self.element(op.value)))
            .number("SIZE", op.head_size)
            .number("FIRST", op.rotated.start)
            .number("PAIRS", pairs)
            .number("VEC", vec)
            .number("GROUP", (op.head_size / vec).next_power_of_two().min(32))
            .flag("ADJACENT", adjacent)
            .flag("NORMED", op.norm.is_some())
            .flag("WEIGHTED", op.norm.is_some_and(|rms| rms.weight.is_some()))
            .flag("TEMPERED", op.temperature.is_some()))
    }

    fn round(&self, op: &Round) -> Kernel {
        let (kind, bits) = match op.kind {
            CacheType::F16 => ("F16", 0),
            CacheType::Bf16 => ("BF16", 0),
            CacheType::Q8_0 => ("Q8_0", 8),
            CacheType::Symmetric(bits) => ("SYMMETRIC", bits),
            CacheType::Offset(bits) => ("OFFSET", bits),
            CacheType::Iq4Nl => ("IQ4_NL", 4),
        };
        (Kernel::new("round").unfused().element("Value", self.element(op.value)))
            .choice("KIND", kind)
            .choice("LEVELS", &format!("{{{}}}", crate::quant::NL4.map(|level| level.to_string()).join(", ")))
            .number("BITS", bits as usize)
            .number("ROTATION", op.rotation)
    }

    fn attention(&self, op: &Attention) -> Result<Kernel> {
        let values = [op.queries, op.keys, op.values, op.output].into_iter().chain(op.shared_keys);
        ensure!(values.map(|value| self.element(value)).all(|e| e == self.layout.narrow()), "a value is not narrow");
        let (key_size, value_size) = (self.width(op.keys) / op.kv_heads, self.width(op.values) / op.kv_heads);
        let shared_size = op.shared_keys.map_or(0, |keys| self.width(keys));
        // A lane has registers for the results of this many values; a larger head takes several blocks.
        let (most_values, most_keys) = if self.layout.narrow().bytes() == 2 { (256, 64) } else { (128, 32) };
        let slice = value_size.div_ceil(value_size.div_ceil(most_values)).next_multiple_of(16);
        let most_keys = if slice > 192 { 32 } else { most_keys };
        let bytes = |(queries, keys): (usize, usize)| {
            let operands = self.tile_bytes(queries + keys, key_size + shared_size) + self.tile_bytes(keys, slice);
            operands.max(self.tile_bytes(queries, slice))
        };
        let mut tiles = [(64, 64), (64, 32), (64, 16), (32, 16), (16, 16)].into_iter();
        let tile = tiles.find(|&tile| tile.1 <= most_keys && bytes(tile) <= LEAST_SHARED_BYTES);
        let tile =
            tile.with_context(|| format!("heads of {} values are too large for a GPU", key_size + shared_size))?;
        Ok((self.tiled("attention").block(2 * tile.0, bytes(tile)))
            .number("KEY_SIZE", key_size)
            .number("SHARED_SIZE", shared_size)
            .number("VALUE_SIZE", value_size)
            .number("KEYS", tile.1)
            .number("SLICE", slice))
    }

    fn conv(&self, op: &Conv) -> Kernel {
        activation(self.walking("conv", op.output), op.activation)
            .element("Input", self.element(op.input))
            .element("Before", self.optional(op.before))
            .element("After", self.optional(op.after))
            .number("TAPS", op.tap_count)
            .flag("BEFORE", op.before.is_some())
            .flag("AFTER", op.after.is_some())
    }

    fn delta_net(&self, op: &DeltaNet) -> Result<Kernel> {
        const ROUND: usize = 32;
        let (size, slice) = (op.head_size, op.head_size.next_multiple_of(16).min(128));
        let stage = 2 * self.tile_bytes(ROUND, size) + self.tile_bytes(ROUND, slice);
        let rest = 2 * self.tile_bytes(ROUND, ROUND) + 4 * ROUND * (2 * (ROUND + 4) + 2 * 4 + 3);
        let Some(stages) = [2, 1].into_iter().find(|stages| stages * stage + rest <= LEAST_SHARED_BYTES) else {
            bail!("delta-net heads of {size} values are too large for a GPU");
        };
        let shared_bytes = stages * stage + rest;
        // A second block works while the first inverts, if its registers allow that.
        let paired = size <= 128 && self.layout.narrow().bytes() == 2 && 2 * shared_bytes < self.target.shared_bytes();
        Ok((self.tiled("delta_net").block(2 * slice, shared_bytes))
            .element("Mixed", self.element(op.mixed))
            .element("Output", self.element(op.output))
            .number("SIZE", size)
            .number("STAGES", stages)
            .number("BLOCKS", if paired { 2 } else { 1 }))
    }

    fn route(&self, op: &Route) -> Kernel {
        let (groups, used) = op.groups.unwrap_or((1, 1));
        (Kernel::new("route").number("EXPERTS", self.width(op.logits)))
            .number("CHOSEN", op.chosen)
            .number("GROUPS", groups)
            .number("USED_GROUPS", used)
            .flag("SOFTMAX", op.gating == Gating::Softmax)
            .flag("BIASED", op.selection_bias.is_some())
            .flag("NORMALISE", op.normalise)
    }

    fn head(&self, op: &Score) -> Result<Vec<Kernel>> {
        let tally = self.tally(op)?;
        let Some(mut kernel) = self.hopper(&op.matrix).filter(|_| op.bias.is_none() && op.cap.is_none()) else {
            return Ok(vec![tally]);
        };
        for name in ["ROUTED", "GATHERS", "ACCUMULATE", "FINAL"] {
            kernel = kernel.flag(name, false);
        }
        let kernel = activation(kernel, None).choice("Output", "Tally").number("CHOSEN", 1);
        // A thread takes a row, so small blocks reach more multiprocessors.
        Ok(vec![kernel, Kernel::new("merge").block(64, 0)])
    }

    fn tally(&self, op: &Score) -> Result<Kernel> {
        self.require_operand(op.input, &op.matrix)?;
        let kernel = Kernel::new(TALLY).number("STEP", VOCABULARY_STEP);
        Ok(kernel.flag("BIASED", op.bias.is_some()).flag("CAPPED", op.cap.is_some()))
    }
}
