//! What all tests of damaged input share: one byte mutator, and a seeded loop that is quick unless asked to be long.
//!
//! `GPERPLEXITY_FUZZ_SECONDS` keeps each loop going for that long, and `GPERPLEXITY_FUZZ_SEED` starts it elsewhere.

use std::cell::Cell;
use std::time::{Duration, Instant};

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::{Index, select};
use proptest::test_runner::{Config, RngSeed, TestRunner};

use crate::binary::{Folder, Run};

/// Runs `test` on rounds of `cases` inputs. It fails by a panic, and the input is then shrunk and shown.
pub fn fuzz<S: Strategy>(cases: u32, inputs: S, test: impl Fn(S::Value)) {
    let number = |name| std::env::var(name).ok().map(|text| text.parse::<u64>().expect(name));
    let (seconds, first) = (number("GPERPLEXITY_FUZZ_SECONDS"), number("GPERPLEXITY_FUZZ_SEED").unwrap_or(1));
    let (started, count) = (Instant::now(), Cell::new(0u64));
    let is_over = || seconds.is_some_and(|seconds| started.elapsed() > Duration::from_secs(seconds));
    for seed in first.. {
        let rng_seed = RngSeed::Fixed(seed);
        let config = Config { cases, rng_seed, failure_persistence: None, max_shrink_iters: 40, ..Config::default() };
        let outcome = TestRunner::new(config).run(&inputs, |input| {
            if !is_over() {
                count.set(count.get() + 1);
                test(input);
            }
            Ok(())
        });
        outcome.unwrap_or_else(|error| panic!("seed {seed}, after {} cases: {error}", count.get()));
        if seconds.is_none() || is_over() {
            return println!("{} cases, seeds {first} to {seed}", count.get());
        }
    }
}

/// Formats keep their counts and tables at their ends, so half of all changes fall within this many bytes of one.
const END_BYTES: usize = 1500;

#[derive(Clone, Debug)]
pub struct Mutation {
    region: usize,
    at: Index,
    change: Change,
}

#[derive(Clone, Debug)]
enum Change {
    Flip(u8),
    Overwrite(Vec<u8>),
    /// To the 32-bit number there.
    Add(i32),
    Insert(Vec<u8>),
    Remove(usize),
    /// Overwrites with this many bytes from elsewhere.
    Copy(Index, usize),
    Cut,
}

/// Edges of integers and floats in each width, and what separates the fields of text.
fn pieces() -> impl Strategy<Value = Vec<u8>> {
    let integer = (0..64u32, -1..=1i64).prop_map(|(bit, near)| (1i64 << bit).wrapping_add(near));
    let integer = (prop_oneof![-1..40i64, integer], select(&[1, 2, 4, 8][..]));
    let float = select(&[f32::NAN, f32::INFINITY, f32::MAX, -1.0, 1e-45][..]);
    let text = select(&["\n", "\r\n", ",", "\"", "_", " ", "=", ":", "-", "é", "\u{feff}", "99999999999999999999"][..]);
    prop_oneof![
        4 => integer.prop_map(|(number, width)| number.to_le_bytes()[..width].to_vec()),
        1 => float.prop_map(|number| number.to_le_bytes().to_vec()),
        2 => text.prop_map(Vec::from),
        2 => vec(any::<u8>(), 1..4),
    ]
}

pub fn mutations() -> impl Strategy<Value = Vec<Mutation>> {
    let change = prop_oneof![
        4 => (0..8u8).prop_map(Change::Flip),
        8 => pieces().prop_map(Change::Overwrite),
        4 => (-8..=8).prop_map(Change::Add),
        1 => pieces().prop_map(Change::Insert),
        1 => (1..40usize).prop_map(Change::Remove),
        2 => (any::<Index>(), 1..40usize).prop_map(|(from, length)| Change::Copy(from, length)),
        1 => Just(Change::Cut),
    ];
    let one = (0..4usize, any::<Index>(), change).prop_map(|(region, at, change)| Mutation { region, at, change });
    prop_oneof![vec(one.clone(), 1), vec(one, 2..5)]
}

pub fn mutate(original: &[u8], mutations: &[Mutation]) -> Vec<u8> {
    let mut bytes = original.to_vec();
    for Mutation { region, at, change } in mutations {
        let length = bytes.len();
        if length == 0 {
            break;
        }
        let at = match region {
            0 => at.index(length.min(END_BYTES)),
            1 => length - 1 - at.index(length.min(END_BYTES)),
            _ => at.index(length),
        };
        let overwrite =
            |bytes: &mut [u8], new: &[u8]| bytes[at..].iter_mut().zip(new).for_each(|(old, new)| *old = *new);
        match change {
            Change::Flip(bit) => bytes[at] ^= 1 << bit,
            Change::Overwrite(new) => overwrite(&mut bytes, new),
            Change::Add(term) => {
                let old = i32::from_le_bytes(std::array::from_fn(|index| bytes.get(at + index).copied().unwrap_or(0)));
                overwrite(&mut bytes, &old.wrapping_add(*term).to_le_bytes());
            }
            Change::Insert(new) => drop(bytes.splice(at..at, new.iter().copied())),
            Change::Remove(count) => drop(bytes.drain(at..length.min(at + count))),
            Change::Copy(from, count) => {
                let new: Vec<_> = bytes[from.index(length)..].iter().take(*count).copied().collect();
                overwrite(&mut bytes, &new);
            }
            Change::Cut => bytes.truncate(at),
        }
    }
    bytes
}

impl Folder {
    /// Runs the program, which must end in time, with a message exactly if it fails, and print no NaN as a result.
    pub fn survives(&self, arguments: &str) -> Run {
        let run = self.script(&format!("timeout -s KILL 280 gperplexity {arguments}"));
        let has_message = run.stderr.lines().any(|line| line.starts_with("error: "));
        assert!(run.status <= 4 && (run.status != 0) == has_message, "{arguments}: {run:?}");
        assert!(!run.stdout.contains("NaN"), "{arguments}: {run:?}");
        run
    }
}
