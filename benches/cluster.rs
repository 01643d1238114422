//! Drives the real planner and scheduler with 16 simulated RTX 3090s, over all of DeepSeek-R1 and 561 chunks:
//! `cargo bench --bench cluster [-- SLOWDOWN]`.
//!
//! A simulated card computes nothing. Each call takes its time on the card's queue or link, and waiting for either is a
//! real sleep, so the scheduler's own delays count. On a busy host, SLOWDOWN makes a simulated second last longer. The
//! file is not read: the host is taken to supply weights as fast as the cards take them.

#[path = "../tests/suite/deepseek_r1.rs"]
mod deepseek_r1;

use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use gperplexity::backend::{Backend, Buffer, Call, Fence, Memory, Precision, Sizes, cuda};
use gperplexity::engine::{self, End, Exchange, Machine, Observer, Options, Work};
use gperplexity::gguf::ModelFile;
use gperplexity::placement::{self, Capacity, Rule, Settings, bytes};
use gperplexity::program::{Batch, Part};

const CARDS: usize = 16;
const CARD_BYTES: usize = 24 << 30;
const OPERATIONS_PER_SECOND: f64 = 70e12;
const MEMORY_BYTES_PER_SECOND: f64 = 900e9;
const LINK_BYTES_PER_SECOND: f64 = 25e9;
const CHUNKS: usize = 561;

/// Something that does one thing at a time.
struct Resource {
    free_at: Instant,
    /// In simulated seconds.
    used: f64,
}

#[derive(Clone)]
struct Card {
    queue: Arc<Mutex<Resource>>,
    link: Arc<Mutex<Resource>>,
    slowdown: f64,
}

fn sleep_until(time: Instant) -> Result<()> {
    std::thread::sleep(time.saturating_duration_since(Instant::now()));
    Ok(())
}

impl Card {
    fn new(slowdown: f64) -> Self {
        let idle = || Arc::new(Mutex::new(Resource { free_at: Instant::now(), used: 0.0 }));
        Self { queue: idle(), link: idle(), slowdown }
    }

    /// Returns the time at which the work is done.
    fn occupy(&self, resource: &Mutex<Resource>, seconds: f64) -> Instant {
        let mut resource = resource.lock().unwrap();
        resource.free_at = resource.free_at.max(Instant::now()) + Duration::from_secs_f64(seconds * self.slowdown);
        resource.used += seconds;
        resource.free_at
    }

    fn transfer(&self, bytes: usize) -> Instant {
        self.occupy(&self.link, bytes as f64 / LINK_BYTES_PER_SECOND)
    }

    /// A transfer that holds up the queue. It does not count as busy time.
    fn transfer_in_queue(&self, bytes: usize) -> Instant {
        let arrived = self.transfer(bytes);
        let mut queue = self.queue.lock().unwrap();
        let duration = Duration::from_secs_f64(bytes as f64 / LINK_BYTES_PER_SECOND * self.slowdown);
        queue.free_at = arrived.max(queue.free_at + duration);
        queue.free_at
    }
}

impl Backend for Card {
    fn sizes(&self) -> Arc<dyn Sizes> {
        cuda::sizes(Precision::Auto)
    }

    fn allocate(&self, _bytes: usize) -> Result<Memory> {
        Ok(Box::new(()))
    }

    fn write(&self, to: &Buffer, _bytes: &[u8]) -> Result<()> {
        self.transfer_in_queue(to.size());
        Ok(())
    }

    fn read(&self, from: &Buffer, bytes: &mut [u8]) -> Result<()> {
        bytes.fill(0);
        sleep_until(self.transfer_in_queue(from.size()))
    }

    fn upload(&self, to: &Buffer, _bytes: &[u8]) -> Result<()> {
        sleep_until(self.transfer(to.size()))
    }

    fn copy(&self, _from: &Buffer, to: &Buffer) -> Result<bool> {
        sleep_until(self.transfer_in_queue(to.size())).map(|()| true)
    }

    fn decode(&self, _part: &Part, stored: &Buffer, to: &Buffer) -> Result<()> {
        self.occupy(&self.queue, (stored.size() + to.size()) as f64 / MEMORY_BYTES_PER_SECOND);
        Ok(())
    }

    fn run(&self, call: &Call) -> Result<()> {
        let Work { operations, bytes } = Work::of(call);
        let seconds =
            if operations > 0.0 { operations / OPERATIONS_PER_SECOND } else { bytes / MEMORY_BYTES_PER_SECOND };
        self.occupy(&self.queue, seconds);
        Ok(())
    }

    fn fence(&self) -> Result<Fence> {
        let done = self.queue.lock().unwrap().free_at;
        Ok(Box::new(move || sleep_until(done)))
    }
}

struct Nobody;

impl Observer for Nobody {
    fn emit(&self, _from: &Exchange, _values: &[f32]) -> Result<()> {
        Ok(())
    }
}

/// Returns the simulated seconds, and the least share of them for which a card was busy.
fn simulate(name: &str, file: &ModelFile, settings: &Settings, slowdown: f64) -> Result<(f64, f64)> {
    let (mut machine, sizes) = (Machine::cpu(Precision::Auto, 12)?, cuda::sizes(Precision::Auto));
    let cards: Vec<_> = (0..CARDS).map(|_| Card::new(slowdown)).collect();
    for (index, card) in cards.iter().cloned().enumerate() {
        let capacity = Capacity { name: format!("CUDA{index}"), bytes: CARD_BYTES, gpu: true, sizes: sizes.clone() };
        machine.add(capacity, "simulated RTX 3090".into(), Box::new(move || Ok(Box::new(card.clone()))));
    }
    // The host really looks up the embedding's rows, so the chunks use few.
    let tokens: Vec<u32> = (0..512).map(|position| position % 16).collect();
    let program = gperplexity::arch::describe(file, &Default::default())?.program;
    let plan =
        placement::plan(settings, machine.capacities(), file, program, vec![Batch::chunk(&tokens, 256); CHUNKS])?;

    let outcome = engine::run(&machine, &plan, &Nobody, &Options { read: &|_, _, _| Ok(()), ..Options::default() })?;
    ensure!(outcome.end == End::Finished, "the run ended early");
    let seconds = outcome.usage.seconds / slowdown;
    let shares: Vec<_> = cards.iter().map(|card| card.queue.lock().unwrap().used / seconds).collect();
    let (least, most) = (shares.iter().copied().fold(1.0, f64::min), shares.iter().copied().fold(0.0, f64::max));
    let peak = outcome.usage.devices.iter().map(|device| device.peak_bytes).max().unwrap_or(0);
    println!(
        "{name}: {seconds:.1} simulated seconds, cards busy {:.0}% to {:.0}%, {} waves, {} read, at most {} on a card",
        100.0 * least,
        100.0 * most,
        plan.summary.waves,
        bytes(outcome.usage.bytes_read),
        bytes(peak)
    );
    Ok((seconds, least))
}

fn main() -> Result<()> {
    let slowdown = std::env::args().find_map(|argument| argument.parse().ok()).unwrap_or(1.0);
    let sparse = deepseek_r1::sparse_file();
    let file = ModelFile::open(sparse.path())?;
    let (_, busy) = simulate("no flags", &file, &Settings::default(), slowdown)?;
    let published = Settings {
        gpu_layers: Some(999),
        tensor_split: placement::parse_tensor_split(deepseek_r1::SPLIT)?,
        rules: Rule::parse_list(&deepseek_r1::rules().join(","))?,
        ..Settings::default()
    };
    let (seconds, _) = simulate("the published -ot rules", &file, &published, slowdown)?;
    ensure!(busy >= 0.85, "with no flags, each card should be busy 85% of the time");
    ensure!(seconds <= 45.0, "the published rules should take at most 45 simulated seconds");
    Ok(())
}
