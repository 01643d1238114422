//! The engine on virtual devices, which the GPU carries if there is one: the same bits under any plan, and a prompt end
//! when something goes wrong.

use std::collections::{BTreeMap, HashMap};
use std::ops::Range;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

use anyhow::{Result, bail};
use gperplexity::backend::{Buffer, Call, Place, Site};
use gperplexity::commands::Model;
use gperplexity::engine::{
    self, End, Exchange, Hardware, Machine, NonFinite, Observer, Options, Outcome, Progress, Tap, Tapped,
    VirtualDevices,
};
use gperplexity::gguf::Tensor;
use gperplexity::placement::{self, Plan, Rule, Settings, Shortfall};
use gperplexity::program::{Batch, Op, Part, Program, Sample, Step, Tally};
use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed, TestRunner};

use crate::support;

const MODELS: [&str; 3] = ["tiny-deepseek2-IQK.gguf", "tiny-qwen35moe-Q4_K_M.gguf", "tiny-lfm2moe-Q4_K_M.gguf"];
const SAMPLES: usize = 19;

fn open(name: &str) -> Model {
    Model::open(&support::model(name), &Default::default()).unwrap()
}

/// Of uneven lengths, so that no cut is regular.
fn samples() -> Vec<Sample> {
    let chunk = |index: usize| {
        let tokens: Vec<_> = (0..6 + index * 5 % 11).map(|at| ((index * 131 + at * at * 37) % 997) as u32).collect();
        Batch::chunk(&tokens, tokens.len() / 2)
    };
    (0..SAMPLES).map(chunk).collect()
}

fn machine(count: usize, bytes: usize) -> Machine {
    let virtual_devices = Some(VirtualDevices { count, bytes: Some(bytes) });
    Machine::discover(&Hardware { threads: 2, virtual_devices, ..Hardware::default() }).unwrap()
}

const ROOMY: usize = 256 << 20;

fn plan(machine: &Machine, settings: &Settings, model: &Model) -> Result<Plan> {
    placement::plan(settings, machine.capacities(), &model.file, model.description.program.clone(), samples())
}

/// The memory with which every size is at its least.
fn least_bytes(count: usize, settings: &Settings, model: &Model) -> usize {
    let shortfall: Shortfall = plan(&machine(count, 0), settings, model).err().unwrap().downcast().unwrap();
    shortfall.weights + shortfall.working
}

fn pipelined() -> Settings {
    Settings { gpu_layers: Some(99), wave_rows: Some(30), ..Settings::default() }
}

type Bits = BTreeMap<usize, Vec<u32>>;

/// Keeps all that it is told.
struct Record<'a> {
    plan: &'a Plan,
    /// By step, then by sample.
    emitted: Mutex<BTreeMap<usize, Bits>>,
    finished: Mutex<Vec<(Range<usize>, Vec<NonFinite>)>>,
    fractions: Mutex<Vec<f64>>,
    /// A `Feed` gets what the step before it emitted, but for NaN in row 2 of these samples.
    poisoned: &'a [usize],
}

impl<'a> Record<'a> {
    fn new(plan: &'a Plan) -> Self {
        Self { plan, emitted: Mutex::default(), finished: Mutex::default(), fractions: Mutex::default(), poisoned: &[] }
    }

    fn tallies(&self) -> Bits {
        self.emitted.lock().unwrap()[&(self.plan.program.steps.len() - 1)].clone()
    }
}

impl Observer for Record<'_> {
    fn emit(&self, from: &Exchange, mut values: &[f32]) -> Result<()> {
        let (shape, mut emitted) = (self.plan.program.shape(from.value), self.emitted.lock().unwrap());
        for sample in from.samples.clone() {
            let own = values.split_off(..self.plan.samples[sample].rows(shape.rows) * shape.width).unwrap();
            assert!(emitted.entry(from.step).or_default().insert(sample, bytemuck::cast_slice(own).to_vec()).is_none());
        }
        assert!(values.is_empty());
        Ok(())
    }

    fn feed(&self, to: &Exchange, mut values: &mut [f32]) -> Result<()> {
        for sample in to.samples.clone() {
            let bits = &self.emitted.lock().unwrap()[&(to.step - 1)][&sample];
            let own = values.split_off_mut(..bits.len()).unwrap();
            own.copy_from_slice(bytemuck::cast_slice(bits));
            if self.poisoned.contains(&sample) {
                own[2 * self.plan.program.shape(to.value).width] = f32::NAN;
            }
        }
        Ok(())
    }

    fn finished(&self, samples: Range<usize>, bad: &[NonFinite]) -> Result<()> {
        self.finished.lock().unwrap().push((samples, bad.to_vec()));
        Ok(())
    }

    fn progress(&self, progress: Progress) {
        self.fractions.lock().unwrap().push(progress.fraction);
    }
}

/// Runs a plan to its end, and checks what must hold of every run.
fn score(machine: &Machine, plan: &Plan) -> (Bits, Outcome) {
    let record = Record::new(plan);
    let outcome = engine::run(machine, plan, &record, &Options::default()).unwrap();
    assert_eq!((outcome.end, &outcome.bad[..]), (End::Finished, &[][..]));
    let mut finished: Vec<_> =
        record.finished.lock().unwrap().iter().flat_map(|(samples, _)| samples.clone()).collect();
    finished.sort_unstable();
    assert!(finished.into_iter().eq(0..SAMPLES));
    let fractions = record.fractions.lock().unwrap().clone();
    assert!(fractions.is_sorted() && (fractions[fractions.len() - 1] - 1.0).abs() < 1e-9);
    for used in &outcome.usage.devices {
        let planned = plan.summary.devices.iter().find(|device| device.name == used.name).unwrap();
        assert_eq!(used.peak_bytes, planned.allocated_bytes, "{}", used.name);
        assert!(used.busy_share > 0.0 && used.busy_share <= 1.0);
    }
    (record.tallies(), outcome)
}

fn score_alone(model: &Model) -> (Bits, Outcome) {
    let machine = Machine::discover(&Hardware { threads: 1, ..Hardware::default() }).unwrap();
    let (bits, outcome) = score(&machine, &plan(&machine, &Settings::default(), model).unwrap());
    let mut tallies = bits.values().flat_map(|bits| bytemuck::cast_slice::<_, Tally>(bits));
    assert!(tallies.all(|tally| tally.loss() > 0.0 && tally.loss() < 100.0));
    (bits, outcome)
}

#[test]
fn one_device_and_sixteen_give_the_same_bits_resident_and_streamed() {
    for name in MODELS.into_iter().chain(["tiny-qwen35-merged-Q8_0.gguf", "tiny-gemma4-Q8_0.gguf"]) {
        let model = open(name);
        let (expected, alone) = score_alone(&model);
        let least = least_bytes(16, &Settings::default(), &model);
        for (count, bytes) in [(16, ROOMY), (16, least), (1, least), (3, least + least / 4)] {
            let machine = machine(count, bytes);
            let plan = plan(&machine, &Settings::default(), &model).unwrap();
            let streamed = plan.summary.devices.last().unwrap().streamed_bytes > 0;
            assert!(plan.devices().count() == count && (streamed == (bytes != ROOMY) || count == 3));
            let (bits, outcome) = score(&machine, &plan);
            assert!(bits == expected && outcome.peaks == alone.peaks, "{name} on {count} devices of {bytes} bytes");
        }
    }
}

struct NoPeerAccess;

impl Tap for NoPeerAccess {
    fn copy(&self, _on: Tapped, _from: &Buffer, _to: &Buffer) -> Result<bool> {
        Ok(false)
    }
}

fn same_bits_under_random_flags(name: &str) {
    let model = open(name);
    let (expected, layers) = (score_alone(&model).0, model.description.program.layers);
    // Only moving work between a real GPU and the CPU may change the bits.
    let all_alike = !machine(1, 0).capacities()[1].gpu;
    let parts =
        ["ffn_gate", "ffn_up", "ffn_down", "ffn_(up|gate)_exps", "shexp", "ffn_gate_inp", "attn_[kv]", "norm", ""];
    let rule = (prop::option::of(0..layers), prop::sample::select(parts.to_vec()), 0..20usize);
    let flags = (
        prop::collection::vec(0..4u8, 1..=16),
        1..layers + 4,
        prop::collection::vec(rule, 0..6),
        (any::<bool>(), any::<bool>(), any::<bool>()),
        prop::option::of(1..100usize),
    );
    let config = Config {
        cases: 12,
        rng_seed: RngSeed::Fixed(3),
        max_shrink_iters: 16,
        failure_persistence: None,
        ..Config::default()
    };
    let result =
        TestRunner::new(config).run(&flags, |(shares, gpu_layers, rules, (on_host, tight, peers), wave_rows)| {
            let count = shares.len();
            let rule = |&(layer, part, device): &(Option<usize>, &str, usize)| {
                let device = if device >= 16 { "CPU".into() } else { format!("CUDA{}", device % count) };
                let layer = layer.map_or(String::new(), |layer| format!(r"blk\.{layer}\..*"));
                Rule::parse_list(&format!("{layer}{part}={device}")).unwrap()
            };
            let settings = Settings {
                gpu_layers: Some(gpu_layers),
                tensor_split: shares.iter().map(|&share| share.into()).collect(),
                rules: rules.iter().flat_map(rule).collect(),
                no_op_offload: on_host && all_alike,
                wave_rows,
                ..Settings::default()
            };
            let least =
                plan(&machine(count, 0), &settings, &model).err().and_then(|error| error.downcast::<Shortfall>().ok());
            let mut machine =
                machine(count, least.filter(|_| tight).map_or(ROOMY, |least| least.weights + least.working));
            if !peers {
                machine.tap(Arc::new(NoPeerAccess));
            }
            prop_assert!(score(&machine, &plan(&machine, &settings, &model).unwrap()).0 == expected);
            Ok(())
        });
    result.unwrap();
}

#[test]
fn random_flags_give_the_same_bits_on_deepseek2() {
    same_bits_under_random_flags(MODELS[0]);
}

#[test]
fn random_flags_give_the_same_bits_on_qwen35moe() {
    same_bits_under_random_flags(MODELS[1]);
}

#[test]
fn random_flags_give_the_same_bits_on_lfm2moe() {
    same_bits_under_random_flags(MODELS[2]);
}

#[test]
fn gate_up_and_down_experts_may_lie_on_three_devices() {
    for name in MODELS {
        let (model, machine) = (open(name), machine(4, ROOMY));
        let rules = Rule::parse_list("gate_exps=CUDA1, up_exps=CUDA2, down_exps=CUDA3").unwrap();
        let plan = plan(&machine, &Settings { rules, tensor_split: vec![1.0], ..pipelined() }, &model).unwrap();
        assert_eq!(plan.devices().count(), 4);
        assert!(score(&machine, &plan).0 == score_alone(&model).0, "{name}");
    }
}

#[test]
fn streamed_weights_are_read_once_a_round_for_all_devices() {
    let model = open(MODELS[2]);
    let machine = machine(8, least_bytes(8, &Settings::default(), &model));
    let plan = plan(&machine, &Settings::default(), &model).unwrap();
    let (rounds, streamed) = (plan.summary.waves.div_ceil(8), plan.summary.devices.last().unwrap().streamed_bytes);
    assert!(rounds > 1 && streamed > model.size() / 2);
    assert_eq!(score(&machine, &plan).1.usage.bytes_read, rounds * streamed);
}

#[derive(Default)]
struct Scan {
    pieces: Mutex<HashMap<String, Vec<Range<usize>>>>,
    damaged: &'static str,
}

impl Observer for Scan {
    fn emit(&self, _from: &Exchange, _values: &[f32]) -> Result<()> {
        Ok(())
    }

    fn wants_weights(&self) -> bool {
        true
    }

    fn weights(&self, tensor: &Arc<Tensor>, offset: usize, bytes: &[u8]) -> Result<()> {
        anyhow::ensure!(tensor.name != self.damaged, "damaged");
        assert!(offset.is_multiple_of(tensor.row_bytes()) && tensor.bytes()[offset..].starts_with(bytes));
        self.pieces.lock().unwrap().entry(tensor.name.clone()).or_default().push(offset..offset + bytes.len());
        Ok(())
    }
}

#[test]
fn the_observer_is_shown_every_weight_once_and_may_stop_the_run() {
    let model = open(MODELS[0]);
    let on_cpu = Settings { gpu_layers: Some(0), ..pipelined() };
    let least = least_bytes(2, &Settings::default(), &model);
    for (bytes, settings) in [(ROOMY, on_cpu), (ROOMY, pipelined()), (least, Settings::default())] {
        let (machine, scan) = (machine(2, bytes), Scan::default());
        let plan = plan(&machine, &settings, &model).unwrap();
        assert_eq!(engine::run(&machine, &plan, &scan, &Options::default()).unwrap().end, End::Finished);
        let mut pieces = scan.pieces.into_inner().unwrap();
        for tensor in model.file.tensors() {
            let pieces = pieces.get_mut(&tensor.name).unwrap();
            pieces.sort_by_key(|piece| piece.start);
            assert_eq!(
                pieces.iter().try_fold(0, |end, piece| (piece.start == end).then_some(piece.end)),
                Some(tensor.size())
            );
        }
        for damaged in ["token_embd.weight", "blk.1.ffn_down_exps.weight"] {
            let error = engine::run(&machine, &plan, &Scan { damaged, ..Scan::default() }, &Options::default());
            assert_eq!(format!("{:#}", error.unwrap_err()), "damaged");
        }
    }
}

/// The program with the stream going through the host after layer 1, and the `Feed`'s index.
fn through_the_host(model: &Model) -> (Program, usize) {
    let (mut program, (last, stream)) = (model.description.program.clone(), model.description.layer_ends[1]);
    let steps = [Op::Emit(stream), Op::Feed(stream)].map(|op| Step { op, ..program.steps[last].clone() });
    program.steps.splice(last + 1..last + 1, steps);
    (program, last + 2)
}

#[test]
fn a_non_finite_value_stops_the_run_or_spoils_only_its_sample() {
    let (model, machine) = (open(MODELS[2]), machine(3, ROOMY));
    let (program, feed) = through_the_host(&model);
    let plan = placement::plan(&pipelined(), machine.capacities(), &model.file, program, samples()).unwrap();
    let expected = score_alone(&model).0;
    assert!(score(&machine, &plan).0 == expected);

    let place = Place::new(feed + 1, Site::Output);
    let bad = [7, 16].map(|sample| NonFinite { sample, place, row: 2, device: plan.device_of(sample, feed + 1) });
    let record = Record { poisoned: &[7, 16], ..Record::new(&plan) };
    let stopped = engine::run(&machine, &plan, &record, &Options::default()).unwrap();
    assert_eq!((stopped.end, &stopped.bad[..]), (End::NonFinite, &bad[..1]));
    assert!(record.finished.lock().unwrap().iter().all(|(samples, _)| samples.end <= 7));

    let record = Record { poisoned: &[7, 16], ..Record::new(&plan) };
    let whole = engine::run(&machine, &plan, &record, &Options { keep_going: true, ..Options::default() }).unwrap();
    assert_eq!((whole.end, &whole.bad[..]), (End::Finished, &bad[..]));
    assert!(record.finished.lock().unwrap().iter().flat_map(|(_, bad)| bad).eq(&bad));
    let tallies = record.tallies();
    assert!(
        (0..SAMPLES).filter(|sample| ![7, 16].contains(sample)).all(|sample| tallies[&sample] == expected[&sample])
    );
}

/// Makes the second call of one kind on CUDA2 go wrong.
struct Fault {
    kind: &'static str,
    effect: Box<dyn Fn() -> Result<()> + Send + Sync>,
    calls: AtomicUsize,
}

impl Fault {
    fn at(&self, on: Tapped, kind: &str) -> Result<()> {
        let due = on.name == "CUDA2" && kind == self.kind && self.calls.fetch_add(1, Relaxed) == 1;
        if due { (self.effect)() } else { Ok(()) }
    }
}

impl Tap for Fault {
    fn upload(&self, on: Tapped, to: &Buffer, bytes: &[u8]) -> Result<()> {
        self.at(on, "upload").and_then(|()| on.backend.upload(to, bytes))
    }

    fn copy(&self, on: Tapped, from: &Buffer, to: &Buffer) -> Result<bool> {
        self.at(on, "copy").and_then(|()| on.backend.copy(from, to))
    }

    fn decode(&self, on: Tapped, part: &Part, stored: &Buffer, to: &Buffer) -> Result<()> {
        self.at(on, "decode").and_then(|()| on.backend.decode(part, stored, to))
    }

    fn run(&self, on: Tapped, call: &Call) -> Result<()> {
        self.at(on, "run").and_then(|()| on.backend.run(call))
    }
}

#[test]
fn an_error_a_panic_or_cancelling_ends_the_run() {
    let model = open(MODELS[2]);
    let streamed = (least_bytes(4, &Settings::default(), &model), Settings::default());
    let kinds = ["upload", "decode", "run"].map(|kind| (kind, streamed.clone()));
    let all = ["upload", "copy", "decode", "run"].map(|kind| (kind, (ROOMY, pipelined()))).into_iter().chain(kinds);
    for (kind, (bytes, settings)) in all {
        let cancel = Arc::new(AtomicBool::new(false));
        let run = |effect| {
            let mut machine = machine(4, bytes);
            machine.tap(Arc::new(Fault { kind, effect, calls: AtomicUsize::new(0) }));
            let plan = plan(&machine, &settings, &model).unwrap();
            engine::run(&machine, &plan, &Record::new(&plan), &Options { cancel: Some(&cancel), ..Options::default() })
        };
        for error in [run(Box::new(|| bail!("on fire"))), run(Box::new(|| panic!("on fire")))] {
            let message = format!("{:#}", error.unwrap_err());
            assert!(message.starts_with("CUDA2: ") && message.ends_with("on fire"), "{kind}: {message}");
        }
        let flag = cancel.clone();
        let interrupt = move || {
            flag.store(true, Relaxed);
            Ok(())
        };
        assert_eq!(run(Box::new(interrupt)).unwrap().end, End::Cancelled);
    }
}

#[test]
fn a_file_that_is_cut_after_planning_is_an_error() {
    for settings in [Settings::default(), Settings { gpu_layers: Some(0), ..Settings::default() }] {
        let copy = tempfile::NamedTempFile::new().unwrap();
        std::fs::copy(support::model(MODELS[2]), copy.path()).unwrap();
        let (model, machine) = (Model::open(copy.path(), &Default::default()).unwrap(), machine(1, ROOMY));
        let plan = plan(&machine, &settings, &model).unwrap();
        let last = model.file.tensors().iter().max_by_key(|tensor| tensor.extent.start).unwrap();
        copy.as_file().set_len(last.extent.start as u64).unwrap();
        let error = engine::run(&machine, &plan, &Record::new(&plan), &Options::default()).unwrap_err();
        assert!(error.to_string().starts_with(&format!("cannot read tensor {}", last.name)), "{error:#}");
    }
}

#[test]
fn a_virtual_device_keeps_to_its_limit_and_its_own_buffers() {
    let machine = machine(2, 1 << 20);
    let [first, second] = [1, 2].map(|index| machine.device(index).unwrap());
    let buffer = first.allocate(1 << 20).unwrap();
    assert!(first.allocate(1).is_err() && second.allocate(1).is_ok());
    assert!(second.write(&buffer.slice(0..4), &[0; 4]).is_err() && first.write(&buffer.slice(0..4), &[0; 4]).is_ok());
}
