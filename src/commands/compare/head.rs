//! A model's head apart from its model, and the programs that end with something other than one score.

use crate::commands::Model;
use crate::program::{
    Constant, ConstantId, Contrast, Format, Gap, Matrix, Op, Program, Score, Shape, Step, Tally, Value,
};

/// What turns a last hidden state into logits: see [`Score`].
#[derive(Clone, Debug)]
pub struct Head {
    pub matrix: Matrix,
    pub bias: Option<Constant>,
    pub cap: Option<f32>,
}

/// A model's own score, and the index of its step.
fn score_of(program: &Program) -> (usize, &Score) {
    let mut steps = program.steps.iter().enumerate();
    let found = steps.find_map(|(at, step)| if let Op::Score(score) = &step.op { Some((at, score)) } else { None });
    found.expect("a model's program has a score")
}

/// A model's program that also emits the scored rows' last hidden states, after their tallies.
pub(super) fn emitting_states(model: &Model) -> Program {
    let mut program = model.description.program.clone();
    let (at, score) = score_of(&program);
    program.steps.push(Step { name: "head.states", op: Op::Emit(score.input), ..program.steps[at].clone() });
    program
}

impl Head {
    pub fn of(model: &Model) -> Self {
        let (program, (_, score)) = (&model.description.program, score_of(&model.description.program));
        Self {
            matrix: score.matrix.clone(),
            bias: score.bias.map(|id| program.constants[id.0].clone()),
            cap: score.cap,
        }
    }

    /// `tested`'s program with this head beside its own. It is fed this head's input, and emits the tested model's
    /// tallies, this head's, and the gaps.
    pub fn beside(&self, tested: &Model) -> Program {
        let mut program = tested.description.program.clone();
        let (at, tested) = score_of(&tested.description.program);
        let (head, states) = (program.steps[at].clone(), program.shape(tested.input));
        let mut wide = |width| program.new_value(Shape { width, format: Format::Wide, ..states });
        let (tallies, gaps) = (wide(Tally::WIDTH), wide(Gap::WIDTH));
        let input = program.new_value(Shape { width: self.matrix.inputs(), ..states });
        let bias = self.bias.clone().map(|bias| {
            program.constants.push(bias);
            ConstantId(program.constants.len() - 1)
        });
        let base = Score { input, matrix: self.matrix.clone(), bias, cap: self.cap, output: tallies };
        let contrast = Op::Contrast(Box::new(Contrast { tested: tested.clone(), base, output: gaps }));
        let emit = |value: Value| ("head.emit", Op::Emit(value));
        let steps =
            [("head.feed", Op::Feed(input)), (head.name, contrast), emit(tested.output), emit(tallies), emit(gaps)];
        program.steps.splice(at.., steps.map(|(name, op)| Step { name, op, ..head.clone() }));
        program
    }
}
