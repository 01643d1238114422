//! Access to what an operation refers to, for building one program out of others.

use super::*;

impl Op {
    /// Every value that it reads or writes.
    pub fn values_mut(&mut self) -> Vec<&mut Value> {
        let (always, optional): (Vec<&mut Value>, [Option<&mut Value>; 2]) = match self {
            Self::Embed(Embed { output: value, .. })
            | Self::Rope(Rope { value, .. })
            | Self::Round(Round { value, .. })
            | Self::Emit(value)
            | Self::Feed(value) => (vec![value], [None, None]),
            Self::Select { input, output }
            | Self::Route(Route { logits: input, output, .. })
            | Self::Score(Score { input, output, .. }) => (vec![input, output], [None, None]),
            Self::Contrast(op) => {
                let Contrast { tested, base, output } = &mut **op;
                (vec![&mut tested.input, &mut tested.output, &mut base.input, &mut base.output, output], [None, None])
            }
            Self::Norm(op) => (vec![&mut op.input, &mut op.output], [op.gate.as_mut(), op.wide_copy.as_mut()]),
            Self::Product(op) => {
                (vec![&mut op.input, &mut op.output], [op.routing.as_mut().map(|routing| &mut routing.routes), None])
            }
            Self::Pointwise(op) => (vec![&mut op.first, &mut op.output], [op.second.as_mut(), None]),
            Self::Attention(op) => {
                (vec![&mut op.queries, &mut op.keys, &mut op.values, &mut op.output], [op.shared_keys.as_mut(), None])
            }
            Self::Conv(op) => (vec![&mut op.input, &mut op.output], [op.before.as_mut(), op.after.as_mut()]),
            Self::DeltaNet(op) => (vec![&mut op.mixed, &mut op.beta, &mut op.alpha, &mut op.output], [None, None]),
        };
        always.into_iter().chain(optional.into_iter().flatten()).collect()
    }

    /// [`Self::matrices`], or an embedding's table.
    pub fn tables_mut(&mut self) -> Vec<&mut Matrix> {
        match self {
            Self::Product(op) => {
                [&mut op.matrix].into_iter().chain(op.gate.as_mut().map(|gate| &mut gate.matrix)).collect()
            }
            Self::Score(Score { matrix, .. }) | Self::Embed(Embed { table: matrix, .. }) => vec![matrix],
            Self::Contrast(op) => vec![&mut op.tested.matrix, &mut op.base.matrix],
            _ => vec![],
        }
    }

    pub fn constants_mut(&mut self) -> Vec<&mut ConstantId> {
        let list = match self {
            Self::Norm(op) => vec![op.rms.weight.as_mut()],
            Self::Product(op) => vec![op.bias.as_mut(), op.gate.as_mut().and_then(|gate| gate.bias.as_mut())],
            Self::Pointwise(Pointwise { function: Function::Scale(factor), .. }) => vec![Some(factor)],
            Self::Rope(op) => {
                vec![op.norm.as_mut().and_then(|rms| rms.weight.as_mut()), Some(&mut op.table), op.temperature.as_mut()]
            }
            Self::Conv(op) => vec![Some(&mut op.taps)],
            Self::DeltaNet(op) => vec![Some(&mut op.rate), Some(&mut op.bias)],
            Self::Route(op) => vec![op.selection_bias.as_mut()],
            Self::Score(op) => vec![op.bias.as_mut()],
            Self::Contrast(op) => vec![op.tested.bias.as_mut(), op.base.bias.as_mut()],
            _ => vec![],
        };
        list.into_iter().flatten().collect()
    }
}
