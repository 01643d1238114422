//! The CUDA back end against the CPU's, on the first GPU. Without one these tests say that they were skipped, and
//! `emulated` runs them.

use gperplexity::backend::cpu::Cpu;
use gperplexity::backend::cuda::{self, Cuda, Specimen, catalogue, random_tensor};
use gperplexity::backend::{Device, Precision, Stepped, Stepper, Values};
use gperplexity::program::{Batch, Matrix, Op, Part, Program, RowRuns, Score, Value};
use gperplexity::quant::WeightType;

use crate::binary::Folder;
use crate::support::skip;

/// Widths and head sizes: as real models have them, and such that no vector or tile fits.
pub const USUAL: (usize, usize) = (192, 128);
pub const AWKWARD: (usize, usize) = (75, 22);

pub const PRECISIONS: [Precision; 4] = [Precision::Bf16, Precision::F16, Precision::Fine, Precision::F32];

pub fn operations((width, head): (usize, usize)) -> Program {
    catalogue(width, head, []).unwrap()
}

fn open(precision: Precision) -> Option<Cuda> {
    if cuda::gpus().unwrap().is_empty() {
        skip("there is no GPU");
        return None;
    }
    Some(Cuda::open(0, precision).unwrap())
}

fn device(gpu: Cuda) -> Device {
    Device::new("CUDA0", usize::MAX, Box::new(gpu))
}

fn specimens(device: &Device, program: Program) -> impl Iterator<Item = Specimen> {
    (0..program.steps.len()).map(move |step| Specimen::of(&program, step, &*device.sizes()).unwrap())
}

fn step(device: &Device, program: &Program, batch: &Batch, inputs: &Values, slab_bytes: usize) -> Stepped {
    Stepper { device, program, batch, slab_bytes }.step(0, inputs).unwrap()
}

const ONE_SLAB: usize = 1 << 30;

#[test]
fn every_operation_agrees_with_the_cpu() {
    for precision in PRECISIONS {
        let Some(gpu) = open(precision) else { return };
        for sizes in [USUAL, AWKWARD] {
            // The same check runs at first use, where a sound GPU must not come close to failing it.
            let shares = gpu.check_all(&operations(sizes)).unwrap();
            assert!(
                shares.len() > 30 && shares.iter().all(|&share| share < 0.5),
                "{precision:?} {sizes:?}: {shares:?}"
            );
        }
    }
}

/// A check has too few rows for the blocks to meet every kind of tile, in every order.
#[test]
fn products_of_many_rows_agree_with_the_cpu() {
    let Some(gpu) = open(Precision::Bf16).map(device) else { return };
    let cpu = Device::new("CPU", usize::MAX, Box::new(Cpu::new(Precision::F32, 1).unwrap()));
    let is_product = |specimen: &Specimen| matches!(specimen.program.steps[0].op, Op::Product(_));
    for Specimen { program, batch, inputs, .. } in specimens(&gpu, operations((640, 16))).filter(is_product) {
        let (name, op) = (program.steps[0].name, &program.steps[0].op);
        let copies = if name == "long experts" { 2 } else { 11 };
        let (many, output) = (Batch::pack(vec![&batch; copies]), op.writes()[0]);
        let repeated = inputs.iter().map(|(&value, rows)| (value, rows.repeat(copies))).collect();
        let found = step(&gpu, &program, &many, &repeated, ONE_SLAB);
        let [once, expected] = [&gpu, &cpu].map(|device| step(device, &program, &batch, &inputs, ONE_SLAB));
        assert!(found.outputs[&output] == once.outputs[&output].repeat(copies) && found.peaks == once.peaks, "{name}");
        let largest = expected.peaks[1].unwrap().0;
        let mut pairs = once.outputs[&output].iter().zip(&expected.outputs[&output]);
        assert!(pairs.all(|(found, expected)| (found - expected).abs() < 0.02 * largest), "{name}");
    }
}

#[test]
fn every_weight_type_is_decoded_to_the_bit() {
    let Some(gpu) = open(Precision::F32) else { return };
    let (file, mut checked) = (crate::weight_types::vectors(), 0);
    for kind in WeightType::all() {
        // `weight_types` holds the CPU to the vectors, and this holds the GPU to the CPU.
        let known = file.tensor(kind.name).inspect(|_| checked += 1).cloned();
        for tensor in known.into_iter().chain([random_tensor(kind, 768, 48).unwrap()]) {
            let part = Part { experts: 0..1, outputs: 0..tensor.rows(), matrix: Matrix::of(tensor) };
            gpu.check_decoding(&part).unwrap();
        }
    }
    assert_eq!(checked, 82);
}

#[test]
fn parts_of_matrices_are_decoded_to_the_bit() {
    let Some(gpu) = open(Precision::Bf16) else { return };
    for (kind, columns) in [("Q4_K", 256), ("IQ4_K_R4", 256), ("F16", 37)] {
        let tensor = random_tensor(WeightType::by_name(kind).unwrap(), columns, 3 * 32).unwrap();
        let scale = Some(random_tensor(WeightType::by_name("F16").unwrap(), 3, 1).unwrap());
        let runs = RowRuns { first: 5, length: 6, stride: 9, count: 3 };
        let matrix = Matrix { experts: 3, runs, scale, ..Matrix::of(tensor) };
        gpu.check_decoding(&Part { matrix: matrix.clone(), experts: 1..3, outputs: 7..17 }).unwrap();
        let matrix = Matrix { transposed: true, ..matrix };
        gpu.check_decoding(&Part { experts: 2..3, outputs: 0..matrix.outputs(), matrix }).unwrap();
    }
}

#[test]
fn a_row_has_the_same_bits_in_any_batch_and_slab() {
    let Some(device) = open(Precision::Bf16).map(device) else { return };
    for Specimen { program, samples, batch, inputs } in specimens(&device, operations(USUAL)) {
        let (together, mut rest) = (step(&device, &program, &batch, &inputs, ONE_SLAB).outputs, inputs);
        let mut apart = Values::new();
        for sample in &samples {
            let size = |value: Value| sample.rows(program.shape(value).rows) * program.shape(value).width;
            let own = rest.iter_mut().map(|(&value, rest)| (value, rest.drain(..size(value)).collect())).collect();
            for (value, rows) in step(&device, &program, sample, &own, 0).outputs {
                apart.entry(value).or_default().extend(rows);
            }
        }
        assert!(apart == together, "{}", program.steps[0].name);
    }
}

#[test]
fn values_that_are_not_finite_are_reported_as_on_the_cpu() {
    const ROW: usize = 40;
    let Some(gpu) = open(Precision::Bf16).map(device) else { return };
    let cpu = Device::new("CPU", usize::MAX, Box::new(Cpu::new(Precision::F32, 1).unwrap()));
    for Specimen { program, samples, batch, inputs } in specimens(&gpu, operations(USUAL)) {
        let (name, op) = (program.steps[0].name, &program.steps[0].op);
        let routes = if let Op::Product(op) = op { op.routing.map(|routing| routing.routes) } else { None };
        for value in op.reads().into_iter().filter(|&value| Some(value) != routes) {
            let mut inputs = inputs.clone();
            inputs.get_mut(&value).unwrap()[ROW * program.shape(value).width] = f32::NAN;
            let [found, expected] =
                [&gpu, &cpu].map(|device| step(device, &program, &batch, &inputs, ONE_SLAB).bad_rows);
            if matches!(op, Op::Attention(_) | Op::DeltaNet(_) | Op::Round(_)) {
                // A tile spreads a NaN to earlier rows, but never to another sample. The CPU may round one to a code.
                let (reported, within) = (|row| found.iter().any(|bad| bad.0 == row), samples[0].tokens.len());
                assert!(reported(ROW) && found.iter().all(|bad| bad.0 < within), "{name}: {found:?}");
            } else {
                assert!(!found.is_empty() && found == expected, "{name}: {found:?}, not {expected:?}");
            }
        }
    }
}

#[test]
fn sums_overflow_at_f16_precision_only() {
    for (precision, overflows) in [(Precision::F16, true), (Precision::Bf16, false)] {
        let Some(gpu) = open(precision).map(device) else { return };
        let is_added = |specimen: &Specimen| matches!(&specimen.program.steps[0].op, Op::Product(op) if op.accumulate);
        for Specimen { program, batch, mut inputs, .. } in specimens(&gpu, operations(USUAL)).filter(is_added) {
            let input = program.steps[0].op.reads()[0];
            inputs.get_mut(&input).unwrap().chunks_mut(program.shape(input).width).nth(7).unwrap().fill(60000.0);
            let Stepped { bad_rows, peaks, .. } = step(&gpu, &program, &batch, &inputs, ONE_SLAB);
            assert!(peaks[0].is_some_and(|(peak, row)| peak > 65504.0 && row == 7), "{peaks:?}");
            assert_eq!(bad_rows, Vec::from_iter(overflows.then_some((7, gperplexity::backend::Site::Sums))));
        }
    }
}

#[test]
fn equal_heads_have_a_gap_of_exactly_zero() {
    let Some(gpu) = open(Precision::Bf16).map(device) else { return };
    let is_contrast = |specimen: &Specimen| matches!(specimen.program.steps[0].op, Op::Contrast(_));
    let Specimen { mut program, batch, inputs, .. } = specimens(&gpu, operations(USUAL)).find(is_contrast).unwrap();
    let Op::Contrast(op) = &mut program.steps[0].op else { unreachable!() };
    op.tested = Score { output: op.tested.output, ..op.base.clone() };
    let (values, outputs) = (program.steps[0].op.writes(), step(&gpu, &program, &batch, &inputs, 0).outputs);
    assert!(outputs[&values[0]] == outputs[&values[1]] && outputs[&values[2]].chunks(2).all(|gap| gap[1] == 0.0));
}

const MODELS: [&str; 3] = ["tiny-deepseek2-lite-Q8_0.gguf", "tiny-qwen35moe-Q4_K_M.gguf", "tiny-lfm2moe-Q4_K_M.gguf"];

#[test]
fn models_score_as_on_the_cpu_at_every_precision() {
    let Some(_) = open(Precision::Auto) else { return };
    for name in MODELS {
        let folder = Folder::with(name);
        let expected = folder.score("-dev none --precision f32").ppl();
        // `fine` has as many bits as F16, but cuBLAS may cut the rest off where F16 rounds.
        for (precision, tolerance) in [("bf16", 1e-2), ("f16", 1e-3), ("fine", 3e-3), ("f32", 1e-5)] {
            let found = folder.score(&format!("--precision {precision}")).says("CUDA0: busy").ppl();
            assert!((found / expected - 1.0).abs() < tolerance, "{name} at {precision}: {found}, not {expected}");
        }
    }
}

#[test]
fn batch_sizes_and_placement_do_not_change_the_bits() {
    let Some(_) = open(Precision::Auto) else { return };
    // Different kinds of GPU may differ in their bits.
    let gpus = cuda::gpus().unwrap();
    let pair = gpus.get(1).is_some_and(|second| second.name == gpus[0].name);
    let two = if pair { "-dev CUDA0,CUDA1" } else { "--virtual-devices 2" };
    for name in MODELS {
        let folder = Folder::with(name);
        let expected = folder.score("-dev CUDA0").ends(0).losses();
        for flags in [
            "-dev CUDA0 -b 64 -ub 64 -cmoe",
            two,
            &format!("{two} -ts 1,1 -ngl 99 -b 128"),
            &format!("{two} -ts 1,0 -ngl 99 -ot up_exps=CUDA1,attn_q=CUDA1"),
        ] {
            assert_eq!(folder.score(flags).ends(0).losses(), expected, "{name} {flags}");
        }
    }
}
