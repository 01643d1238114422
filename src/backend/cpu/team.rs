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

/// Apart from its neighbours' cache lines.
#[repr(align(128))]
struct Stretch<'a, T>(Mutex<&'a mut [Option<T>]>);

impl Team {
    pub fn new(threads: usize) -> Result<Self> {
        let helpers = ThreadPoolBuilder::new().num_threads(threads.max(2) - 1);
        Ok(Self { threads, helpers: helpers.thread_name(|index| format!("cpu-{}", index + 1)).build()? })
    }

    /// Each thread starts on its own stretch of the tasks, and then takes from the ends of the others'. Operations list
    /// their tasks by row, so a thread mostly reads what it has written itself, which is still in its cache.
    pub fn each<T: Send>(&self, tasks: impl Iterator<Item = T>, work: impl Fn(T) + Sync) {
        let mut tasks: Vec<_> = tasks.map(Some).collect();
        let (count, threads, mut rest) = (tasks.len(), self.threads.min(tasks.len()), &mut tasks[..]);
        let length = |thread: usize| count * (thread + 1) / threads - count * thread / threads;
        let stretch = |thread| Stretch(Mutex::new(rest.split_off_mut(..length(thread)).expect("the lengths add up")));
        let stretches: Vec<_> = (0..threads).map(stretch).collect();
        self.together(threads, &|thread| {
            for turn in 0..threads {
                let Stretch(stretch) = &stretches[(thread + turn) % threads];
                let end = if turn == 0 { <[_]>::split_off_first_mut } else { <[_]>::split_off_last_mut };
                std::iter::from_fn(|| end(&mut *stretch.lock().ok()?)?.take()).for_each(&work);
            }
        });
    }

    /// `work` gets the thread's number.
    fn together(&self, threads: usize, work: &(dyn Fn(usize) + Sync)) {
        if threads <= 1 {
            return work(0);
        }
        let (working, helping) = (AtomicUsize::new(threads), AtomicUsize::new(threads - 1));
        self.helpers.in_place_scope(|scope| {
            for _ in 1..threads {
                scope.spawn(|_| {
                    work(self.helpers.current_thread_index().map_or(0, |index| index + 1));
                    working.fetch_sub(1, Relaxed);
                    linger(&working);
                    helping.fetch_sub(1, Relaxed);
                });
            }
            work(0);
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
