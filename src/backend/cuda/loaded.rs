//! Gets kernels ready at their first use: compiled, loaded onto the GPU, and checked against the CPU.
//!
//! Each of the three is done once, however many threads ask, and a failure is given to all of them.

use std::collections::{HashMap, HashSet};
use std::hash::Hash;
use std::sync::{Arc, LazyLock, Mutex, OnceLock};

use anyhow::{Context, Result, anyhow};

use super::blas::Blas;
use super::cache::Entry;
use super::compile::{Compiled, Kernel, SOURCE_HASH};
use super::kernels::need_blas;
use super::launch::Function;
use super::libraries::CUBLAS;
use super::{Cuda, Shared, Target};
use crate::program::{Matrix, Program};

const MAX_THREADS: usize = 16;

type Outcome<V> = Arc<OnceLock<Result<V, String>>>;

struct Memo<K, V>(Mutex<HashMap<K, Outcome<V>>>);

impl<K, V> Default for Memo<K, V> {
    fn default() -> Self {
        Self(Mutex::default())
    }
}

impl<K: Eq + Hash, V: Clone> Memo<K, V> {
    fn get(&self, key: K, make: impl FnOnce() -> Result<V>) -> Result<V> {
        let outcome = self.0.lock().unwrap().entry(key).or_default().clone();
        outcome.get_or_init(|| make().map_err(|error| format!("{error:#}"))).clone().map_err(|error| anyhow!(error))
    }
}

/// These are the process's, so that many GPUs of one kind compile and check each kernel once.
static COMPILED: LazyLock<Memo<(u32, Kernel), Arc<Compiled>>> = LazyLock::new(Memo::default);
static VERDICTS: LazyLock<Memo<String, ()>> = LazyLock::new(Memo::default);

/// What one check vouches for: kernels, and whether the product before them, if any, is exact.
type Subject = (Vec<Kernel>, bool);

/// What needs kernels of its own.
#[derive(Clone, Copy)]
pub enum Need<'a> {
    Step(&'a Program, usize),
    Decoder(&'a Matrix),
}

impl<'a> Need<'a> {
    fn subject(self, target: Target) -> Result<Subject> {
        match self {
            Self::Step(program, step) => {
                let op = &program.steps[step].op;
                Ok((target.kernels(program, op)?, op.matrices().iter().any(|matrix| matrix.exact)))
            }
            Self::Decoder(matrix) => Ok((vec![target.decoder(matrix)], false)),
        }
    }

    /// One for each different set of kernels that a program uses, with those kernels.
    pub fn all_of(program: &'a Program, target: Target) -> Result<Vec<(Self, Vec<Kernel>)>> {
        let (mut seen, mut needs) = (HashSet::new(), Vec::new());
        for (index, step) in program.steps.iter().enumerate() {
            for need in step.op.matrices().into_iter().map(Self::Decoder).chain([Self::Step(program, index)]) {
                let subject = need.subject(target).context(step.name)?;
                if !subject.0.is_empty() && seen.insert(subject.clone()) {
                    needs.push((need, subject.0));
                }
            }
        }
        // Tensor-core kernels take longest to compile, so they start first.
        needs.sort_by_key(|(_, kernels)| kernels.iter().all(|kernel| kernel.shared_bytes < 1024));
        Ok(needs)
    }
}

#[derive(Default)]
pub struct Loaded {
    functions: Memo<Kernel, Arc<Function>>,
    passed: Memo<Subject, ()>,
    blas: Memo<(), Arc<Blas>>,
}

impl Cuda {
    pub(super) fn functions(&self, need: Need) -> Result<Vec<Arc<Function>>> {
        let subject = need.subject(self.shared.target)?;
        let functions = subject.0.iter().map(|kernel| self.load(kernel)).collect::<Result<Vec<_>>>()?;
        if self.checks_first && !functions.is_empty() {
            self.shared.loaded.passed.get(subject.clone(), || self.verdict(need, &subject))?;
        }
        Ok(functions)
    }

    /// Started only for operations that need it, since that takes longer than all else but the driver.
    pub(super) fn blas(&self) -> Result<Arc<Blas>> {
        self.shared.loaded.blas.get((), || {
            CUBLAS.require(self.shared.properties.driver / 1000)?;
            Blas::new(&self.shared.queue).map(Arc::new)
        })
    }

    fn verdict(&self, need: Need, subject: &Subject) -> Result<()> {
        let Shared { properties, target, compiler, .. } = &*self.shared;
        let blas = need_blas(&subject.0).then(|| self.blas()).transpose()?.map(|blas| blas.version);
        let machine = (&properties.name, properties.driver, compiler.version, blas, target);
        let sources: String = subject.0.iter().map(Kernel::source).collect();
        let depends_on = format!("{machine:?}{SOURCE_HASH}{subject:?}{sources}");
        let entry = Entry::new("passed", &depends_on);
        VERDICTS.get(depends_on, || entry.read().map_or_else(|| self.check(need).map(|_| entry.write(&[])), |_| Ok(())))
    }

    fn load(&self, kernel: &Kernel) -> Result<Arc<Function>> {
        let Shared { properties, queue, compiler, loaded, .. } = &*self.shared;
        loaded.functions.get(kernel.clone(), || {
            let key = (properties.architecture, kernel.clone());
            let compiled = COMPILED.get(key, || compiler.compile(kernel).map(Arc::new))?;
            let function = Function::load(kernel.clone(), &compiled.cubin, queue, properties.multiprocessors);
            function.map(Arc::new).with_context(|| format!("cannot load the kernel {}", kernel.name))
        })
    }

    /// Checks all kernels of a program on this very GPU, whatever verdicts the cache holds. Returns the error of each
    /// check, as a share of what is allowed.
    pub fn check_all(&self, program: &Program) -> Result<Vec<f64>> {
        self.for_each_need(program, |need| self.check(need))
    }

    /// Works on plain threads: a check waits for a pool of its own, which a pool's thread must not do.
    pub(super) fn for_each_need<T: Send>(
        &self,
        program: &Program,
        work: impl Fn(Need) -> Result<T> + Sync,
    ) -> Result<Vec<T>> {
        let needs = Need::all_of(program, self.shared.target)?;
        let results: Vec<_> = needs.iter().map(|_| Mutex::new(None)).collect();
        let waiting = Mutex::new(needs.iter().zip(&results));
        let next = || waiting.lock().unwrap().next();
        let serve =
            || std::iter::from_fn(next).all(|((need, _), result)| result.lock().unwrap().insert(work(*need)).is_ok());
        let threads = std::thread::available_parallelism().map_or(1, usize::from).min(MAX_THREADS);
        std::thread::scope(|scope| (0..threads).for_each(|_| drop(scope.spawn(serve))));
        // Only needs after a failed one can be left, so the error is the first in order, whichever thread met it.
        results.into_iter().filter_map(|result| result.into_inner().unwrap()).collect()
    }
}
