//! Each encoder's SQNR and speed on one core, on Gaussian data with an all-ones imatrix: `cargo bench --bench encode`.
//!
//! Arguments that name a ggml library, such as llama.cpp's `libggml-base.so` or ik_llama.cpp's `libggml.so`, put its
//! encoders beside ours, on the same data and judged by the same decoder. Other arguments choose types.

#[path = "../tests/suite/gaussian.rs"]
mod gaussian;

use std::ffi::c_void;
use std::time::{Duration, Instant};

use anyhow::Result;
use gperplexity::metrics::error::Error;
use gperplexity::quant::{Rows, WeightType, encode};
use libloading::Library;

const ROWS: usize = 64;
const COLUMNS: usize = 4096;
/// Fast encoders are run again until this has passed, and the best time counts.
const PATIENCE: Duration = Duration::from_millis(150);
const FIRST_ID_OF_IK: u32 = 100;

/// `ggml_quantize_chunk`. Only ik_llama.cpp has the last argument, and C lets a caller pass more than is read.
type Chunk = unsafe extern "C" fn(u32, *const f32, *mut u8, i64, i64, i64, *const f32, *const c_void) -> usize;

#[repr(C)]
struct Start {
    bytes: usize,
    buffer: *mut c_void,
    no_alloc: bool,
}

struct Peer {
    chunk: Chunk,
    is_ik: bool,
    _library: Library,
}

impl Peer {
    fn open(path: &str) -> Result<Self> {
        // SAFETY: the user vouches that this is ggml, whose functions have these signatures.
        unsafe {
            let library = Library::new(path)?;
            let start = library.get::<unsafe extern "C" fn(Start) -> *mut c_void>(b"ggml_init")?;
            start(Start { bytes: 1024, buffer: std::ptr::null_mut(), no_alloc: false });
            let is_ik = library.get::<*const c_void>(b"quantize_iq4_kt").is_ok();
            Ok(Self { chunk: *library.get(b"ggml_quantize_chunk")?, is_ik, _library: library })
        }
    }
}

/// A cell of the table. `encode` first gets one row, so that it builds its tables.
fn measure(kind: &'static WeightType, x: &[f32], encode: impl Fn(&[f32], &mut [u8])) -> String {
    let mut bytes = vec![0; kind.tensor_bytes(ROWS, COLUMNS)];
    encode(&x[..COLUMNS], &mut bytes);
    let (started, mut best) = (Instant::now(), Duration::MAX);
    while started.elapsed() < PATIENCE {
        let started = Instant::now();
        encode(x, &mut bytes);
        best = best.min(started.elapsed());
    }
    let (rows, mut decoded) = (Rows { kind, columns: COLUMNS, bytes: &bytes, scale: 1.0 }, vec![0.0; x.len()]);
    rows.decode(0, &mut decoded);
    let (sqnr, speed) = (Error::between(x, &decoded).sqnr_db(), x.len() as f64 / best.as_secs_f64() / 1e6);
    format!("{sqnr:5.2} dB {speed:7.2} M/s")
}

fn main() -> Result<()> {
    let arguments = std::env::args().skip(1).filter(|argument| !argument.starts_with("--"));
    let (types, paths): (Vec<_>, Vec<_>) = arguments.partition(|argument| WeightType::by_name(argument).is_some());
    let peers = paths.iter().map(|path| Peer::open(path)).collect::<Result<Vec<_>>>()?;
    let (x, ones) = (gaussian::gaussian(ROWS * COLUMNS, 0), [1.0; COLUMNS]);
    let names = peers.iter().map(|peer| if peer.is_ik { " | ik_llama.cpp        " } else { " | llama.cpp           " });
    println!("Type     | gperplexity         {}", names.collect::<String>());
    let chosen = |name: &&str| types.is_empty() || types.iter().any(|own| own.eq_ignore_ascii_case(name));
    for kind in encode::writable().skip(1).filter(chosen).filter_map(WeightType::by_name) {
        let ours = measure(kind, &x, |x, out| {
            for (x, out) in x.chunks(COLUMNS).zip(out.chunks_mut(kind.row_bytes(COLUMNS))) {
                encode::encode_row(kind, x, &ones, out).expect("the type is writable");
            }
        });
        let theirs = peers.iter().map(|peer| match peer.is_ik || kind.id < FIRST_ID_OF_IK {
            // SAFETY: `out` has room for all rows, and the imatrix a value for each column.
            true => measure(kind, &x, |x, out| unsafe {
                let (rows, columns) = ((x.len() / COLUMNS) as i64, COLUMNS as i64);
                (peer.chunk)(kind.id, x.as_ptr(), out.as_mut_ptr(), 0, rows, columns, ones.as_ptr(), std::ptr::null());
            }),
            false => " ".repeat(ours.len()),
        });
        println!("{:8} | {}", kind.name, [ours.clone()].into_iter().chain(theirs).collect::<Vec<_>>().join(" | "));
    }
    Ok(())
}
