//! Checks a GPU's kernels against the CPU back end in F32.
//!
//! Users have cards that the kernels have never met. A kernel that is wrong there must give an error that names it, and
//! never a perplexity.

use anyhow::{Context, Result, ensure};

use super::kernels::HOPPER_PRODUCT;
use super::layout::padded;
use super::{Cuda, Kernel, Need, Specimen, random_tensor};
use crate::backend::cpu::Cpu;
use crate::backend::{Device, Precision, Stepped, Stepper};
use crate::program::{Format, Matrix, Op, Part, Program, RowRuns, Tally};

impl Cuda {
    /// Returns the error as a share of what is allowed.
    pub(super) fn check(&self, need: Need) -> Result<f64> {
        match need {
            Need::Step(program, step) => self.check_step(program, step).context(program.steps[step].name),
            Need::Decoder(matrix) => self.check_decoder(matrix).map(|()| 0.0),
        }
    }

    /// Runs the kernels of a step on a [`Specimen`] of it, and compares what they write and report with the CPU's.
    fn check_step(&self, program: &Program, step: usize) -> Result<f64> {
        let (target, original) = (self.shared.target, &program.steps[step].op);
        let kernels = target.kernels(program, original)?;
        let Specimen { program, batch, inputs, .. } = &Specimen::of(program, step, &self.layout())?;
        let op = &program.steps[0].op;
        ensure!(target.kernels(program, op)? == kernels, "the specimen of a step has other kernels");
        let run = |device| Stepper { device: &device, program, batch, slab_bytes: usize::MAX / 2 }.step(0, inputs);
        let found = run(self.unchecked()).with_context(|| self.blame(&kernels, "cannot run"))?;
        let expected = run(Device::new("CPU", usize::MAX, Box::new(Cpu::new(Precision::F32, 1)?)))?;
        let share = compare(program, &found, &expected, tolerance(program, target.precision));
        share.with_context(|| self.blame(&kernels, "gives wrong results"))
    }

    /// Decodes seeded bytes of the matrix's type, and demands the CPU's bits.
    fn check_decoder(&self, matrix: &Matrix) -> Result<()> {
        let Matrix { transposed, exact, ref tensor, .. } = *matrix;
        let tensor = random_tensor(tensor.kind, 512 + tensor.columns() % 8, 64)?;
        let runs = RowRuns { first: 17, length: 3, stride: 5, count: 2 };
        let small = Matrix { experts: 2, runs, transposed, exact, ..Matrix::of(tensor) };
        let part = Part { experts: 0..2, outputs: 0..small.outputs(), matrix: small };
        self.check_decoding(&part).with_context(|| self.blame(&[self.shared.target.decoder(matrix)], "fails"))
    }

    /// Decodes `part`, and demands the CPU's bits, rounded as operands are.
    pub fn check_decoding(&self, part: &Part) -> Result<()> {
        let (Part { matrix, experts, outputs }, device) = (part, self.unchecked());
        let (tensor, inputs, element) = (&matrix.tensor, matrix.inputs(), self.layout().operand(matrix));
        let bytes = &tensor.bytes()[part.stored_bytes()];
        let (stored, decoded) = (device.allocate(bytes.len())?, device.allocate(device.sizes().decoded_bytes(part))?);
        device.upload(&stored, bytes)?;
        device.decode(part, &stored, &decoded)?;
        let found = device.read_values(&decoded, if matrix.exact { Format::Wide } else { Format::Narrow })?;

        let (rows, columns, factors) =
            (crate::quant::Rows { scale: 1.0, ..tensor.stored_rows() }, tensor.columns(), matrix.factors());
        let mut values = vec![0.0; matrix.runs.total() * columns];
        for (expert, found) in experts.clone().zip(found.chunks(padded(outputs.len()) * inputs)) {
            for (index, row) in values.chunks_mut(columns).enumerate() {
                rows.decode(expert * matrix.expert_rows() + matrix.runs.row(index), row);
            }
            let place = |output: usize, input: usize| match matrix.transposed {
                true => (output / columns * inputs + input) * columns + output % columns,
                false => output * columns + input,
            };
            let places = outputs.clone().flat_map(|output| (0..inputs).map(move |input| place(output, input)));
            let expected: Vec<_> = places.map(|place| values[place] * factors[expert]).collect();
            for (index, (found, expected)) in found.iter().zip(element.rounded(&expected)).enumerate() {
                let same = found.to_bits() == expected.to_bits() || found.is_nan() && expected.is_nan();
                ensure!(same, "{} value {index} of expert {expert} is {found:?}, not {expected:?}", tensor.kind.name);
            }
        }
        Ok(())
    }

    fn unchecked(&self) -> Device {
        Device::new(&self.shared.properties.name, usize::MAX, Box::new(Self { checks_first: false, ..self.clone() }))
    }

    fn blame(&self, kernels: &[Kernel], fault: &str) -> String {
        let names: Vec<_> = kernels.iter().map(|kernel| kernel.name).collect();
        let (gpu, other_kernel) = (&self.shared.properties, names.contains(&HOPPER_PRODUCT));
        let way_out = if other_kernel { "--precision f16" } else { "-dev none" };
        format!(
            "the kernel {} {fault} on the {} (sm_{}); please report this, and use {way_out} meanwhile",
            names.join(" or "),
            gpu.name,
            gpu.architecture
        )
    }
}

/// The error allowed in any one row, relative to the size of the values: a few roundings of the precision's operands.
fn tolerance(program: &Program, precision: Precision) -> f64 {
    let op = &program.steps[0].op;
    let narrow = op.reads().into_iter().chain(op.writes()).any(|value| program.shape(value).format == Format::Narrow);
    match precision {
        Precision::Auto | Precision::Bf16 if narrow => 0.03,
        Precision::F16 | Precision::Fine if narrow => 0.006,
        // The order of a sum can move a refitted step to the next F16.
        _ if matches!(op, Op::Round(_)) => 0.002,
        _ => 5e-5,
    }
}

/// An output as arrays of like values. Each comes with the number of rows that a near tie may change.
fn arrays(op: &Op, values: &[f32], width: usize) -> Vec<(Vec<Vec<f32>>, usize)> {
    let each_row = |pick: &dyn Fn(&[f32]) -> Vec<f32>| values.chunks(width).map(pick).collect();
    // Numbers of tokens and experts are scattered, so that a neighbour is as wrong as any other.
    let scattered = |numbers: &[f32]| numbers.iter().map(|&number| (f64::from(number) * 2.4).sin() as f32).collect();
    match op {
        Op::Route(op) => {
            vec![(each_row(&|row| scattered(&row[..op.chosen])), 2), (each_row(&|row| row[op.chosen..].to_vec()), 2)]
        }
        Op::Score(_) | Op::Contrast(_) if width == Tally::WIDTH => {
            let logits = |row: &[f32]| {
                let Tally { max, sum, target, .. } = bytemuck::cast_slice(row)[0];
                vec![max, target, sum.ln()]
            };
            vec![(each_row(&logits), 0), (each_row(&|row| scattered(&row[3..])), values.len() / width / 8)]
        }
        _ => vec![(each_row(&<[f32]>::to_vec), 0)],
    }
}

fn compare(program: &Program, found: &Stepped, expected: &Stepped, tolerance: f64) -> Result<f64> {
    let (op, mut worst) = (&program.steps[0].op, 0f64);
    let squares = |values: &mut dyn Iterator<Item = f32>| values.map(|x| f64::from(x).powi(2)).sum::<f64>();
    for value in op.writes() {
        let [found, expected] =
            [found, expected].map(|run| arrays(op, &run.outputs[&value], program.shape(value).width));
        for ((found, forgiven), (expected, _)) in found.iter().zip(&expected) {
            let usual = squares(&mut expected.iter().flatten().copied()) / expected.len() as f64;
            let error = |(found, expected): (&Vec<f32>, &Vec<f32>)| {
                let difference = squares(&mut found.iter().zip(expected).map(|(a, b)| a - b));
                (difference / squares(&mut expected.iter().copied()).max(usual).max(f64::MIN_POSITIVE)).sqrt()
            };
            let mut errors: Vec<_> = found.iter().zip(expected).map(error).zip(0..).collect();
            ensure!(errors.iter().all(|(error, _)| error.is_finite()), "a result is not finite");
            errors.sort_by(|a, b| b.0.total_cmp(&a.0));
            let (error, row) = errors[*forgiven];
            ensure!(error <= tolerance, "row {row} is off by {error:.2e} of its size, where {tolerance:e} is allowed");
            worst = worst.max(error);
        }
    }
    ensure!(found.bad_rows == expected.bad_rows, "it reports the rows {:?} as not finite", found.bad_rows);
    for [found, expected] in
        found.peaks.into_iter().zip(expected.peaks).map(|(a, b)| [a, b].map(|peak| peak.map_or(0.0, |peak| peak.0)))
    {
        ensure!(
            f64::from((found - expected).abs()) <= tolerance * f64::from(expected),
            "it reports a peak of {found}, not {expected}"
        );
    }
    Ok(worst / tolerance)
}
