//! Faults injected on one of 16 virtual devices are blamed on that device.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use anyhow::Result;
use gperplexity::backend::cpu::{self, Cpu};
use gperplexity::backend::{Buffer, Call, Element, Precision};
use gperplexity::commands::{Checks, Model, RunSettings, Runner};
use gperplexity::diagnose::{Cause, Fault};
use gperplexity::engine::{Hardware, Machine, Tap, Tapped, VirtualDevices};
use gperplexity::placement::{Capacity, Rule, Settings};
use gperplexity::program::Batch;
use half::{bf16, f16};

use crate::support::model;

const MODELS: [&str; 3] = ["tiny-deepseek2-IQK.gguf", "tiny-qwen35moe-Q4_K_M.gguf", "tiny-lfm2moe-Q4_K_M.gguf"];
const CULPRIT: &str = "CUDA11";
const ROW: usize = 5;

/// Changes row [`ROW`] of what an operation of layer 1, or of the head, writes on the culprit.
struct Corrupt {
    op: &'static str,
    change: fn(f32) -> f32,
    times: AtomicUsize,
}

fn corrupt(op: &'static str, change: fn(f32) -> f32, times: usize) -> Arc<dyn Tap> {
    Arc::new(Corrupt { op, change, times: times.into() })
}

impl Tap for Corrupt {
    fn run(&self, on: Tapped, call: &Call) -> Result<()> {
        on.backend.run(call)?;
        let step = &call.program.steps[call.step];
        let is_meant = on.name == CULPRIT && step.name == self.op && step.layer.is_none_or(|layer| layer == 1);
        if !is_meant || self.times.fetch_update(Relaxed, Relaxed, |left| left.checked_sub(1)).is_err() {
            return Ok(());
        }
        let (value, sizes) = (call.op().writes()[0], on.backend.sizes());
        let (shape, size) = (call.shape(value), sizes.row_bytes(call.shape(value)));
        let row = call.buffer(value).slice(ROW * size..(ROW + 1) * size);
        let values = on.backend.read_values(&row, shape.format)?.into_iter().map(self.change);
        let bytes = values.flat_map(|value| match sizes.element(shape.format) {
            Element::F32 => value.to_le_bytes().to_vec(),
            Element::Bf16 => bf16::from_f32(value).to_le_bytes().to_vec(),
            Element::F16 => f16::from_f32(value).to_le_bytes().to_vec(),
        });
        on.backend.write(&row, &bytes.collect::<Vec<_>>())
    }
}

fn settings(checks: Checks) -> RunSettings {
    let virtual_devices = Some(VirtualDevices { count: 16, bytes: Some(256 << 20) });
    let hardware = Hardware { threads: 2, virtual_devices, ..Hardware::default() };
    RunSettings { hardware, checks, ..RunSettings::default() }
}

/// Scores 16 short chunks, and gives the number that came through.
fn run_on(machine: Machine, name: &str, settings: &RunSettings) -> (usize, Result<()>) {
    let (model, mut scored) = (Model::open(&model(name), &Default::default()).unwrap(), 0);
    let chunk = |index: u32| Batch::chunk(&Vec::from_iter((0..17).map(|at| (index * 131 + at * at * 37) % 997)), 0);
    let runner = Runner::on(machine, settings, &()).unwrap();
    let plan = runner.plan(&model, model.description.program.clone(), (0..16).map(chunk).collect()).unwrap();
    let outcome = runner.tallies(&model, &plan, |_, _| {
        scored += 1;
        Ok(())
    });
    (scored, outcome)
}

fn run(name: &str, settings: &RunSettings, tap: Arc<dyn Tap>) -> (usize, Result<()>) {
    let mut machine = Machine::discover(&settings.hardware).unwrap();
    machine.tap(tap);
    run_on(machine, name, settings)
}

#[track_caller]
fn blamed((_, outcome): (usize, Result<()>)) -> Fault {
    let fault: Fault = outcome.unwrap_err().downcast().unwrap();
    assert_eq!((fault.cause, fault.device.as_deref()), (Cause::Device, Some(CULPRIT)), "{fault}");
    fault
}

#[test]
fn a_device_that_always_gives_nan_is_named_with_the_operation_and_token() {
    for name in MODELS {
        // A NaN in V also reaches earlier queries, and one in a tally meets no further operation.
        for op in ["attn.v", "moe.down", "head.score"] {
            let fault = blamed(run(name, &settings(Checks::default()), corrupt(op, |_| f32::NAN, usize::MAX)));
            assert_eq!((fault.op, fault.chunk, fault.token), (Some(op), Some(12), Some(ROW)), "{fault}");
        }
    }
}

#[test]
fn the_device_that_made_a_nan_is_blamed_and_not_the_one_that_met_it() {
    let rules = Rule::parse_list(&format!("blk.1.ffn_down_exps={CULPRIT}")).unwrap();
    let placement = Settings { gpu_layers: Some(99), rules, ..Settings::default() };
    let settings = RunSettings { placement, ..settings(Checks::default()) };
    let fault = blamed(run(MODELS[2], &settings, corrupt("moe.down", |_| f32::NAN, usize::MAX)));
    assert!(fault.op == Some("moe.down") && !fault.one_of_many);
}

#[test]
fn a_nan_that_does_not_come_again_is_the_devices_and_spoils_one_chunk() {
    let settings = settings(Checks { keep_going: true, ..Checks::default() });
    let outcome = run(MODELS[2], &settings, corrupt("attn.q", |_| f32::NAN, 1));
    assert_eq!(outcome.0, 15);
    let fault = blamed(outcome);
    assert!(fault.to_string().contains("when it is repeated") && fault.bad_chunks == Some(vec![12]), "{fault}");
}

#[test]
fn a_finite_error_that_overflows_later_is_traced_back() {
    let fault = blamed(run(MODELS[2], &settings(Checks::default()), corrupt("attn.out", |_| 1e30, usize::MAX)));
    assert_eq!(fault.op, Some("attn.out"), "{fault}");
}

#[test]
fn verify_finds_finite_wrong_numbers() {
    let verify = settings(Checks { verify: true, ..Checks::default() });
    for op in ["embed", "attn.q", "attn.attend", "moe.route", "moe.up", "moe.down", "head.norm", "head.score"] {
        let wrong = || corrupt(op, |value| if value.fract() == 0.0 { value } else { 2.0 * value }, usize::MAX);
        let fault = blamed(run(MODELS[2], &verify, wrong()));
        assert_eq!((fault.op, fault.chunk), (Some(op), Some(12)), "{fault}");
        if op == "attn.q" {
            run(MODELS[2], &settings(Checks::default()), wrong()).1.unwrap();
        }
    }
}

struct DamagedUploads;

impl Tap for DamagedUploads {
    fn upload(&self, on: Tapped, to: &Buffer, bytes: &[u8]) -> Result<()> {
        // In Q8_0 blocks, this halves every code and leaves the scales.
        let halve = |(at, &byte): (usize, &u8)| if at % 34 < 2 { byte } else { (byte as i8 / 2) as u8 };
        let damaged: Vec<_> = bytes.iter().enumerate().map(halve).collect();
        on.backend.upload(to, if on.name == CULPRIT && bytes.len().is_multiple_of(34) { &damaged } else { bytes })
    }
}

#[test]
fn verify_finds_weights_that_were_damaged_on_their_way() {
    let verify = settings(Checks { verify: true, ..Checks::default() });
    assert_eq!(blamed(run("tiny-qwen3-Q8_0.gguf", &verify, Arc::new(DamagedUploads))).op, Some("attn.q"));
}

/// The CPU in BF16 stands in for a GPU, whose rounding is not the witness's.
#[test]
fn verify_allows_for_a_gpus_rounding() {
    let settings = RunSettings { checks: Checks { verify: true, ..Checks::default() }, ..RunSettings::default() };
    for name in MODELS.into_iter().chain(["tiny-gemma4-Q8_0.gguf"]) {
        let mut machine = Machine::cpu(Precision::Auto, 2).unwrap();
        let card = Capacity { name: "CUDA0".into(), bytes: 1 << 30, gpu: true, sizes: cpu::sizes(Precision::Bf16) };
        machine.add(card, "BF16".into(), Box::new(|| Ok(Box::new(Cpu::new(Precision::Bf16, 2)?))));
        run_on(machine, name, &settings).1.unwrap();
    }
}
