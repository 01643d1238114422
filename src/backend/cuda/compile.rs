//! Turns a kernel's file and settings into machine code, with NVRTC. This needs no GPU.
//!
//! The result is a CUBIN: PTX would be refused by a driver that is older than NVRTC.

use std::ffi::{CStr, CString, c_char};
use std::fmt::Display;
use std::ptr::null_mut;
use std::sync::Once;

use anyhow::{Context, Result, ensure};
use cudarc::nvrtc::sys as rtc;

use super::cache::Entry;
use super::kernels::HOPPER_PRODUCT;
use super::libraries::{NVRTC, call};
use crate::backend::Element;
use crate::quant::WeightType;

include!(concat!(env!("OUT_DIR"), "/sources.rs"));

/// NVRTC recurses deeply, and expects more stack than Rust gives a thread.
const STACK_BYTES: usize = 64 << 20;

/// One file of `cuda/`, specialised. Its entry point is `run_` and its name.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Kernel {
    pub name: &'static str,
    pub threads: usize,
    pub shared_bytes: usize,
    /// How many blocks work together.
    pub cluster: usize,
    numbers: Vec<(&'static str, usize)>,
    declarations: String,
    decoder: Option<u32>,
    /// No product is merged with a sum, so that the bits are the CPU's.
    unfused: bool,
}

impl Kernel {
    pub(super) fn new(name: &'static str) -> Self {
        let (numbers, declarations) = Default::default();
        Self { name, threads: 256, shared_bytes: 0, cluster: 1, numbers, declarations, decoder: None, unfused: false }
    }

    pub(super) fn block(self, threads: usize, shared_bytes: usize) -> Self {
        Self { threads, shared_bytes, ..self }
    }

    pub(super) fn in_pairs(self) -> Self {
        Self { cluster: 2, ..self }
    }

    pub(super) fn unfused(self) -> Self {
        Self { unfused: true, ..self }
    }

    pub(super) fn decoder(self, kind: &WeightType) -> Self {
        Self { decoder: Some(kind.id), ..self }
    }

    pub(super) fn number(mut self, name: &'static str, value: usize) -> Self {
        self.numbers.push((name, value));
        self
    }

    pub(super) fn flag(self, name: &str, value: bool) -> Self {
        self.declare(format_args!("constexpr bool {name} = {value};"))
    }

    /// `value` is C++ that the kernel's file gives a meaning, such as an enumerator.
    pub(super) fn choice(self, name: &str, value: &str) -> Self {
        self.declare(format_args!("#define {name} {value}"))
    }

    pub(super) fn element(self, name: &str, element: Element) -> Self {
        let spelling = match element {
            Element::F32 => "float",
            Element::Bf16 => "bf16",
            Element::F16 => "f16",
        };
        self.declare(format_args!("using {name} = {spelling};"))
    }

    fn declare(mut self, line: impl Display) -> Self {
        self.declarations += &format!("{line}\n");
        self
    }

    /// # Panics
    /// If the kernel has no such number.
    pub(super) fn get(&self, name: &str) -> usize {
        self.numbers.iter().find(|(own, _)| *own == name).expect("the kernel has the number").1
    }

    /// All that is declared before the kernel's file.
    pub fn settings(&self) -> String {
        let numbers = [("THREADS", self.threads), ("SHARED_BYTES", self.shared_bytes), ("CLUSTER", self.cluster)];
        let numbers = numbers.into_iter().chain(self.numbers.iter().copied());
        numbers.map(|(name, value)| format!("constexpr int {name} = {value};\n")).collect::<String>()
            + &self.declarations
    }

    pub(super) fn source(&self) -> String {
        let file = format!("{}.cu", self.name);
        let text = SOURCES.iter().find(|(name, _)| *name == file).expect("the kernel has a file").1;
        let decoder = self.decoder.and_then(WeightType::by_id).map(WeightType::cuda_decoder).unwrap_or_default();
        format!("#include \"common.cuh\"\n{}{decoder}\n#line 1 \"{file}\"\n{text}", self.settings())
    }
}

pub struct Compiled {
    pub cubin: Vec<u8>,
    /// The assembler's report of registers and spills.
    pub log: String,
}

impl Compiled {
    /// The number before `unit` in the log, such as `registers` or `bytes spill stores`.
    pub fn figure(&self, unit: &str) -> Option<usize> {
        self.log.split_once(&format!(" {unit}"))?.0.rsplit(' ').next()?.parse().ok()
    }
}

/// The library must be present.
pub fn version() -> Result<(i32, i32)> {
    let (mut major, mut minor) = (0, 0);
    // SAFETY: the pointers are to locals.
    unsafe { call!(rtc::nvrtcVersion(&mut major, &mut minor) in NVRTC) }.map(|()| (major, minor))
}

/// NVRTC, for one architecture.
#[derive(Debug)]
pub struct Compiler {
    architecture: u32,
    pub version: (i32, i32),
}

impl Compiler {
    /// `architecture` is 86 for sm_86, and `newest` the latest major version of CUDA that the driver runs.
    pub fn new(architecture: u32, newest: u32) -> Result<Self> {
        let path = NVRTC.require(newest)?;
        let ((major, minor), mut count) = (version()?, 0);
        // SAFETY: the pointers are to locals, and the list has the length that NVRTC has named.
        let known = unsafe {
            call!(rtc::nvrtcGetNumSupportedArchs(&mut count) in NVRTC)?;
            let mut known = vec![0; count as usize];
            call!(rtc::nvrtcGetSupportedArchs(known.as_mut_ptr()) in NVRTC).map(|()| known)?
        };
        ensure!(
            known.contains(&(architecture as i32)),
            "NVRTC {major}.{minor} ({}) is older than this GPU (sm_{architecture}); install a newer CUDA toolkit and set \
             CUDA_HOME to it",
            path.display()
        );
        Ok(Self { architecture, version: (major, minor) })
    }

    /// Compiles the kernel, or finds it in the cache.
    pub fn compile(&self, kernel: &Kernel) -> Result<Compiled> {
        let source = kernel.source();
        let options = [
            // The suffix admits the instructions that only Hopper has.
            format!("--gpu-architecture=sm_{}{}", self.architecture, if self.architecture == 90 { "a" } else { "" }),
            format!("--fmad={}", !kernel.unfused),
            "--std=c++17".into(),
            "-default-device".into(),
            // A setting that a kernel does not use is no mistake.
            "--diag-suppress=177".into(),
            "--ptxas-options=-v".into(),
        ];
        let headers: Vec<_> = SOURCES.iter().copied().filter(|(name, _)| name.ends_with(".cuh")).collect();
        let texts: String = headers.iter().map(|(_, text)| *text).collect();
        let entry = Entry::new(kernel.name, &format!("{self:?}{options:?}{texts}{source}"));
        if let Some(cached) = entry.read() {
            let log = CStr::from_bytes_until_nul(&cached)?;
            return Ok(Compiled { cubin: cached[log.count_bytes() + 1..].into(), log: log.to_string_lossy().into() });
        }
        // Older assemblers take long over a kernel with many `wgmma`s, and the run would seem to hang.
        if kernel.name == HOPPER_PRODUCT && self.version < (12, 6) {
            static WARNING: Once = Once::new();
            let (major, minor) = self.version;
            WARNING.call_once(|| {
                tracing::warn!(
                    "NVRTC {major}.{minor} can take minutes to compile the kernels for this GPU, which are then kept; \
                     12.6 and later take seconds, and CUDA_HOME chooses which is used"
                )
            });
        }
        let compiled = std::thread::scope(|scope| {
            let compile = || Unit::new(kernel.name, &source, &headers)?.compile(&options);
            let thread = std::thread::Builder::new().stack_size(STACK_BYTES).spawn_scoped(scope, compile)?;
            thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
        });
        let compiled = compiled.with_context(|| format!("cannot compile the kernel {}", kernel.name))?;
        entry.write(&[compiled.log.as_bytes(), b"\0", &compiled.cubin].concat());
        Ok(compiled)
    }
}

/// C strings, and the array of pointers to them.
fn c_strings<'a>(texts: impl Iterator<Item = &'a str>) -> Result<(Vec<CString>, Vec<*const c_char>)> {
    let strings = texts.map(CString::new).collect::<Result<Vec<_>, _>>()?;
    let pointers = strings.iter().map(|string| string.as_ptr()).collect();
    Ok((strings, pointers))
}

struct Unit(rtc::nvrtcProgram);

impl Unit {
    fn new(name: &str, source: &str, headers: &[(&str, &str)]) -> Result<Self> {
        let (name, source, mut unit) = (CString::new(name)?, CString::new(source)?, null_mut());
        let (_names, names) = c_strings(headers.iter().map(|header| header.0))?;
        let (_texts, texts) = c_strings(headers.iter().map(|header| header.1))?;
        let count = headers.len() as i32;
        // SAFETY: all strings outlive the call, which copies them.
        unsafe {
            call!(rtc::nvrtcCreateProgram(
                &mut unit,
                source.as_ptr(),
                name.as_ptr(),
                count,
                texts.as_ptr(),
                names.as_ptr()
            ) in NVRTC)
        }?;
        Ok(Self(unit))
    }

    fn compile(&self, options: &[String]) -> Result<Compiled> {
        let ((_options, options), mut size) = (c_strings(options.iter().map(String::as_str))?, 0);
        // SAFETY: the unit is alive, and each buffer has the size that NVRTC has just named.
        unsafe {
            let status = call!(rtc::nvrtcCompileProgram(self.0, options.len() as i32, options.as_ptr()) in NVRTC);
            call!(rtc::nvrtcGetProgramLogSize(self.0, &mut size) in NVRTC)?;
            let mut log = vec![0u8; size + 1];
            call!(rtc::nvrtcGetProgramLog(self.0, log.as_mut_ptr().cast()) in NVRTC)?;
            let log = CStr::from_bytes_until_nul(&log)?.to_string_lossy().into_owned();
            status.with_context(|| log.clone())?;
            call!(rtc::nvrtcGetCUBINSize(self.0, &mut size) in NVRTC)?;
            let mut cubin = vec![0u8; size];
            call!(rtc::nvrtcGetCUBIN(self.0, cubin.as_mut_ptr().cast()) in NVRTC)?;
            Ok(Compiled { cubin, log })
        }
    }
}

impl Drop for Unit {
    fn drop(&mut self) {
        // SAFETY: nothing else holds the unit.
        _ = unsafe { call!(rtc::nvrtcDestroyProgram(&mut self.0) in NVRTC) };
    }
}
