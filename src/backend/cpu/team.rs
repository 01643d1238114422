//! Shares an operation's tasks among threads.
//!
//! An operation may last a tenth of a millisecond, about as long as waking a thread and being woken by it. So the caller
//! works too, and a thread that runs out of tasks stays awake for a moment, until the others have finished.

use std::sync::Mutex;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::{Duration, Instant};

use anyhow::Result;
use rayon::{ThreadPool, ThreadPoolBuilder};

const PATIENCE: Duration = Duration::from_micros(200);

pub struct Team {
    /// With the caller.
    pub threads: usize,
    helpers: ThreadPool,
}

impl Team {
    pub fn new(threads: usize) -> Result<Self> {
        let helpers = ThreadPoolBuilder::new().num_threads(threads.max(2) - 1);
        Ok(Self { threads, helpers: helpers.thread_name(|index| format!("cpu-{}", index + 1)).build()? })
    }

    /// Tasks are started in order, each by the first thread that is free.
    pub fn each<T>(&self, tasks: impl Iterator<Item = T> + Send, work: impl Fn(T) + Sync) {
        let threads = self.threads.min(tasks.size_hint().1.unwrap_or(usize::MAX));
        let tasks = Mutex::new(tasks);
        let next = || tasks.lock().ok()?.next();
        self.together(threads, &|| std::iter::from_fn(next).for_each(&work));
    }

    fn together(&self, threads: usize, work: &(dyn Fn() + Sync)) {
        if threads <= 1 {
            return work();
        }
        let (working, helping) = (AtomicUsize::new(threads), AtomicUsize::new(threads - 1));
        self.helpers.in_place_scope(|scope| {
            for _ in 1..threads {
                scope.spawn(|_| {
                    work();
                    working.fetch_sub(1, Relaxed);
                    linger(&working);
                    helping.fetch_sub(1, Relaxed);
                });
            }
            work();
            working.fetch_sub(1, Relaxed);
            linger(&helping);
        });
    }
}

/// Gives a count a moment to reach 0. Only speed depends on it: the scope does the real waiting.
fn linger(count: &AtomicUsize) {
    let start = Instant::now();
    while count.load(Relaxed) > 0 && start.elapsed() < PATIENCE {
        std::hint::spin_loop();
    }
}
