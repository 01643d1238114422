//! Rounds values as a KV cache would.

use anyhow::Result;
use half::f16;

use super::context::Context;
use super::vector;
use crate::backend::Element;
use crate::program::{CacheType, Round};
use crate::quant::NL4;

pub fn round(context: &Context, op: &Round) -> Result<()> {
    context.each_row(op.value, |_, values| {
        values.chunks_mut(op.rotation).for_each(hadamard);
        match op.kind {
            CacheType::F16 => vector::round(values, Element::F16),
            CacheType::Bf16 => vector::round(values, Element::Bf16),
            kind => values.chunks_mut(32).for_each(|block| round_block(block, kind)),
        }
        values.chunks_mut(op.rotation).for_each(hadamard);
    })
}

fn hadamard(values: &mut [f32]) {
    for half in (0..values.len().ilog2()).map(|stage| 1 << stage) {
        for (low, high) in values.chunks_mut(2 * half).map(|pair| pair.split_at_mut(half)) {
            low.iter_mut().zip(high).for_each(|(a, b)| (*a, *b) = (*a + *b, *a - *b));
        }
    }
    let factor = (values.len() as f32).sqrt().recip();
    values.iter_mut().for_each(|value| *value *= factor);
}

fn round_block(block: &mut [f32], kind: CacheType) {
    let extreme = block.iter().fold(0.0f32, |extreme, &x| if x.abs() > extreme.abs() { x } else { extreme });
    let (low, high) = block.iter().fold((f32::MAX, f32::MIN), |(low, high), &x| (low.min(x), high.max(x)));
    let (mut step, offset) = match kind {
        CacheType::Symmetric(bits) => (-extreme / (1 << (bits - 1)) as f32, 0.0),
        CacheType::Offset(bits) => ((high - low) / ((1 << bits) - 1) as f32, low),
        CacheType::Iq4Nl => (-extreme / 127.0, 0.0),
        _ => (extreme.abs() / 127.0, 0.0),
    };
    let inverse = if step == 0.0 { 0.0 } else { step.recip() };
    let code = |x: f32| {
        let x = (x - offset) * inverse;
        match kind {
            CacheType::Symmetric(bits) => (x + 0.5).floor().min((1 << (bits - 1)) as f32 - 1.0),
            CacheType::Offset(_) => (x + 0.5).floor(),
            CacheType::Iq4Nl => {
                let levels = NL4.iter().map(|&level| level as f32);
                levels.fold(
                    f32::MAX,
                    |nearest, level| if (x - level).abs() <= (x - nearest).abs() { level } else { nearest },
                )
            }
            _ => x.round(),
        }
    };
    if kind == CacheType::Iq4Nl && step != 0.0 {
        let moment = |power: i32| block.iter().map(|&x| x.powi(4 - power) * code(x).powi(power)).sum::<f32>();
        step = if moment(2) > 0.0 { moment(1) / moment(2) } else { 0.0 };
    }
    let stored = |x: f32| f16::from_f32(x).to_f32();
    block.iter_mut().for_each(|x| *x = stored(step) * code(*x) + stored(offset));
}
