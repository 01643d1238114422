//! Prints a type's formula as a CUDA function that decodes eight weights.
//!
//! Each of the eight is printed by itself, with its positions as functions of the octet's number in the block. Those
//! are nearly always sums over that number's bits, and are printed so; the rest become small tables. Equal expressions
//! are printed once. Stored bytes are read singly, because blocks are not aligned.

use std::collections::HashMap;

use super::bits::Bits;
use super::formula::{Float, Formula, Numbers, TRELLIS_MEAN, TRELLIS_POWERS, TRELLIS_START, Values};
use super::scalar::Scalar;
use super::{Coding, WeightType};

pub(super) fn decoder(kind: &WeightType) -> String {
    let WeightType { name, block, block_bytes, row_header, interleave, .. } = kind;
    let body = match kind.coding {
        Coding::Scalar(scalar) => scalars(kind, scalar),
        Coding::Blocks(formula) => {
            let mut printer = Printer { kind, lines: String::new(), names: HashMap::new() };
            printer.weights(&formula(&kind.layout));
            format!("    const u32 octet = column % {block} / 8;\n{}", printer.lines)
        }
    };
    format!(
        "// {name}
DEV void decode8(const u8* rows, u64 row, u32 columns, u32 column, float (&out)[8]) {{
    const u32 share = (u32)(row % {interleave});
    const u8* group = rows + (row - share) * ({row_header} + (u64)(columns / {block}) * {block_bytes});
    const u8* block = group + {interleave} * ({row_header} + (u64)(column / {block}) * {block_bytes});
{body}}}
"
    )
}

fn scalars(kind: &WeightType, scalar: Scalar) -> String {
    let (size, value, WeightType { block, block_bytes, interleave, .. }) = (scalar.bytes(), scalar.cuda(), kind);
    format!(
        "    if ({interleave} == 1 && (u64)block % 8 == 0 && columns - column >= 8) {{
        for (u32 k = 0; k < 8; k++) {{
            const u64 bits = ((const u64*)block)[k * {size} / 8] >> 8 * (k * {size} % 8);
            out[k] = {value};
        }}
        return;
    }}
    for (u32 k = 0; k < 8; k++) {{
        const u8* stored = block + (k / {block} * {interleave} + share) * {block_bytes} + k % {block} * {size};
        u64 bits = 0;
        for (u32 byte = 0; byte < {size} && column + k < columns; byte++) bits |= (u64)stored[byte] << 8 * byte;
        out[k] = {value};
    }}
"
    )
}

struct Printer<'a> {
    kind: &'a WeightType,
    lines: String,
    names: HashMap<String, String>,
}

impl Printer<'_> {
    fn weights(&mut self, formula: &Formula) {
        for k in 0..8 {
            let (d, scale) = (self.float(&formula.d, k), self.number(&formula.scale, k));
            let scale = self.value("float", format!("{d} * {:?}f * {scale}", formula.factor));
            let mut value = self.unscaled(&formula.values, k);
            if formula.shift.table != [0.0] {
                value = format!("({value} + {})", self.number(&formula.shift, k));
            }
            let mut weight = format!("{scale} * {value}");
            if let Some(signs) = &formula.signs {
                weight = format!("({weight}) * ((u32){} >> {k} & 1 ? -1.0f : 1.0f)", self.number(signs, k));
            }
            if let Some((dmin, min)) = &formula.minimum {
                weight = format!("{weight} - {} * {}", self.float(dmin, k), self.number(min, k));
            }
            self.lines += &format!("    out[{k}] = {weight};\n");
        }
    }

    fn unscaled(&mut self, values: &Values, k: usize) -> String {
        match values {
            Values::Levels(levels) => self.number(levels, k),
            Values::Grid(index, grid) => {
                let width = index.each();
                let word = |entry: &[i8]| entry.iter().rfold(0, |word, &value| word << 8 | u64::from(value as u8));
                let item = if width == 8 { "u64" } else { "u32" };
                let table = self.table(item, grid.chunks(width).map(|entry| format!("{:#x}u", word(entry))));
                let index = self.bits(index, k);
                let entry = self.value(item, format!("{table}[{index}]"));
                format!("(float)(signed char)({entry} >> {})", 8 * (k % width))
            }
            Values::Trellis { seeds, absolute } => {
                let (seed, power) = (self.bits(seeds, k), TRELLIS_POWERS[k % seeds.each()]);
                let sum = format!("(({seed} + {TRELLIS_START}) * {power}u & 0x3f3f3f3f) * 0x01010101u >> 24");
                let value = self.value("int", format!("(int)({sum}) - {TRELLIS_MEAN}"));
                if *absolute { format!("(float)({value} < 0 ? -{value} : {value})") } else { format!("(float){value}") }
            }
            Values::Trits(bytes, powers) => {
                let (byte, power) = (self.bits(bytes, k), self.by_octet(k, |weight| powers[weight].into()));
                format!("(float)((int)(({byte} * {power} & 255) * 3 >> 8) - 1)")
            }
        }
    }

    fn float(&mut self, float: &Float, k: usize) -> String {
        let expression = match float {
            Float::Half(bits) => format!("f16_to_f32((u16){})", self.bits(bits, k)),
            Float::Table(numbers) => self.number(numbers, k),
            Float::Row => {
                let (scalar, header) = (self.kind.header_scale().expect("the type has a header"), self.kind.row_header);
                let byte = |byte| format!("(u32)group[share * {header} + {byte}] << {}", 8 * byte);
                let bits = self.value("u32", (0..scalar.bytes()).map(byte).collect::<Vec<_>>().join(" | "));
                scalar.cuda().replace("bits", &bits)
            }
        };
        self.value("float", expression)
    }

    fn number(&mut self, numbers: &Numbers, k: usize) -> String {
        if let [constant] = numbers.table[..] {
            return format!("({constant:?}f)");
        }
        let code = self.bits(&numbers.bits, k);
        let expression = match numbers.offset() {
            Some(offset) => format!("(float)((int){code} + {offset})"),
            None => format!("{}[{code}]", self.table("float", numbers.table.iter().map(|value| format!("{value:?}f")))),
        };
        self.value("float", expression)
    }

    fn bits(&mut self, bits: &Bits, k: usize) -> String {
        let mut parts = vec![format!("{}u", bits.flip)];
        for piece in &bits.pieces {
            let bit = |weight| piece.position(weight).unwrap_or(0);
            let mut stored = self.byte(k, |weight| bit(weight) / 8);
            if (k..self.kind.block).step_by(8).any(|weight| bit(weight) % 8 + piece.width > 8) {
                let last = self.kind.block_bytes - 1;
                stored = format!("({stored} | {} << 8)", self.byte(k, |weight| last.min(bit(weight) / 8 + 1)));
            }
            let shift = self.by_octet(k, |weight| bit(weight) % 8);
            let mask = self.by_octet(k, |weight| piece.position(weight).map_or(0, |_| (1 << piece.width) - 1));
            parts.push(format!("(({stored} >> {shift} & {mask}) << {})", piece.at));
        }
        self.value("u32", parts.join(" ^ "))
    }

    /// Loads the byte of the row's share that `byte` gives for each weight.
    fn byte(&mut self, k: usize, byte: impl Fn(usize) -> usize) -> String {
        let kind = self.kind;
        let mut at = self.by_octet(k, |weight| kind.layout.place(byte(weight), kind.interleave).0);
        if kind.interleave > 1 {
            at += &format!(" + share * {}", self.by_octet(k, |weight| kind.layout.place(byte(weight), 1).1));
        }
        self.value("u32", format!("block[{at}]"))
    }

    /// An expression for `function` of weight `k` of the octet.
    fn by_octet(&mut self, k: usize, function: impl Fn(usize) -> usize) -> String {
        let values: Vec<_> = (k..self.kind.block).step_by(8).map(|weight| function(weight) as i64).collect();
        let first = values[0];
        let steps: Vec<_> = (0..values.len().ilog2()).map(|bit| values[1 << bit] - first).collect();
        let sum =
            |octet: usize| steps.iter().enumerate().map(|(bit, step)| (octet >> bit & 1) as i64 * step).sum::<i64>();
        let varying = if values.iter().enumerate().any(|(octet, value)| value - first != sum(octet)) {
            format!("{}[octet]", self.table("short", values.iter().map(|value| (value - first).to_string())))
        } else {
            let (mut terms, mut bit) = (Vec::new(), 0);
            for run in steps.chunk_by(|low, high| 2 * low == *high) {
                if run[0] != 0 {
                    terms.push(format!("(int)(octet >> {bit} & {}) * {}", (1 << run.len()) - 1, run[0]));
                }
                bit += run.len();
            }
            if terms.is_empty() {
                return first.to_string();
            }
            terms.join(" + ")
        };
        format!("({} + {first})", self.value("int", varying))
    }

    fn value(&mut self, item: &str, expression: String) -> String {
        self.declare(&format!("const {item}"), format!(" = {expression}"))
    }

    fn table(&mut self, item: &str, entries: impl Iterator<Item = String>) -> String {
        self.declare(&format!("static const {item}"), format!("[] = {{{}}}", entries.collect::<Vec<_>>().join(", ")))
    }

    fn declare(&mut self, before: &str, after: String) -> String {
        let name = format!("v{}", self.names.len());
        let declare = || {
            self.lines += &format!("    {before} {name}{after};\n");
            name
        };
        self.names.entry(format!("{before}{after}")).or_insert_with(declare).clone()
    }
}
