//! Ends a run from any of its threads, so that none is left waiting.
//!
//! Every wait in the engine goes through [`Monitor::wait`], which gives up once the run is halted, and every thread runs
//! under [`Halt::guard`], which halts it on an error or a panic. The first cause is the one reported.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Condvar, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use anyhow::{Result, anyhow};

use super::{End, Stop};

/// A signal handler can only set the cancel flag, so waiting threads have to look at it.
const POLL: Duration = Duration::from_millis(50);

/// What unwinds a thread whose run has been halted elsewhere.
#[derive(Debug, thiserror::Error)]
#[error("the run was halted")]
pub(super) struct Halted;

pub(super) struct Halt<'a> {
    cause: Mutex<Option<Result<End>>>,
    cancel: Option<&'a AtomicBool>,
}

/// A panic has halted the run already, so a poisoned lock adds nothing.
pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl<'a> Halt<'a> {
    pub fn new(cancel: Option<&'a AtomicBool>) -> Self {
        Self { cause: Mutex::new(None), cancel }
    }

    /// Returns the error with which the caller unwinds.
    pub fn halt(&self, cause: Result<End>) -> anyhow::Error {
        lock(&self.cause).get_or_insert(cause);
        Halted.into()
    }

    /// Passes on an observer's result. Its error ends the run as it is, without a device's name.
    pub fn observed<T>(&self, result: Result<T>) -> Result<T> {
        result.map_err(|error| self.halt(if error.is::<Stop>() { Ok(End::Stopped) } else { Err(error) }))
    }

    pub fn check(&self) -> Result<()> {
        if self.cancel.is_some_and(|flag| flag.load(Relaxed)) {
            return Err(self.halt(Ok(End::Cancelled)));
        }
        if lock(&self.cause).is_some() { Err(Halted.into()) } else { Ok(()) }
    }

    /// Runs `work` on behalf of the device `name`.
    pub fn guard<T>(&self, name: &str, work: impl FnOnce() -> Result<T>) -> Result<T> {
        let result = catch_unwind(AssertUnwindSafe(work)).unwrap_or_else(|panic| {
            let text = panic.downcast_ref::<String>().map(String::as_str).or(panic.downcast_ref::<&str>().copied());
            Err(anyhow!("internal error: {}", text.unwrap_or("a panic")))
        });
        result.map_err(|error| self.halt(Err(error.context(name.to_owned()))))
    }

    pub fn end(self) -> Result<End> {
        lock(&self.cause).take().unwrap_or(Ok(End::Finished))
    }
}

/// State that threads wait on.
#[derive(Default)]
pub(super) struct Monitor<T> {
    state: Mutex<T>,
    changed: Condvar,
}

impl<T> Monitor<T> {
    pub fn new(state: T) -> Self {
        Self { state: Mutex::new(state), changed: Condvar::new() }
    }

    /// For a change that nobody waits for.
    pub fn lock(&self) -> MutexGuard<'_, T> {
        lock(&self.state)
    }

    pub fn update<R>(&self, change: impl FnOnce(&mut T) -> R) -> R {
        let result = change(&mut self.lock());
        self.changed.notify_all();
        result
    }

    /// Waits until `take` gives something.
    pub fn wait<R>(&self, halt: &Halt, mut take: impl FnMut(&mut T) -> Option<R>) -> Result<R> {
        let mut state = self.lock();
        loop {
            halt.check()?;
            if let Some(taken) = take(&mut state) {
                return Ok(taken);
            }
            state = self.changed.wait_timeout(state, POLL).unwrap_or_else(PoisonError::into_inner).0;
        }
    }
}
