//! Host memory behind [`Buffer`]s, and the only code that turns it into slices.
//!
//! Buffers are shared handles, so the borrow rules are enforced at run time: each allocation lists its live borrows.

use std::cell::RefCell;
use std::marker::PhantomData;
use std::ops::{Deref, DerefMut, Range};
use std::sync::{Arc, Mutex};

use anyhow::{Context, Result, ensure};
use bytemuck::{Pod, Zeroable};
use memmap2::{MmapMut, MmapRaw};

use crate::backend::Buffer;
use crate::gguf::Tensor;

pub enum HostMemory {
    Owned { pages: MmapRaw, borrows: Mutex<Vec<Borrow>> },
    Mapped(Arc<Tensor>),
}

#[derive(Clone, PartialEq)]
pub struct Borrow {
    bytes: Range<usize>,
    exclusive: bool,
}

impl HostMemory {
    pub fn allocate(bytes: usize) -> Result<Self> {
        let pages = MmapMut::map_anon(bytes.max(1)).with_context(|| format!("cannot allocate {bytes} bytes"))?;
        // Only advice: huge pages save most of the page faults and TLB misses.
        #[cfg(target_os = "linux")]
        let _ = pages.advise(memmap2::Advice::HugePage);
        Ok(Self::Owned { pages: pages.into(), borrows: Mutex::default() })
    }
}

/// A slice of a buffer, borrowed until this is dropped.
pub struct Guard<'a, S> {
    slice: S,
    entry: Option<(&'a Mutex<Vec<Borrow>>, Borrow)>,
}

pub type Reading<'a, T> = Guard<'a, &'a [T]>;
pub type Writing<'a, T> = Guard<'a, &'a mut [T]>;

impl<S: Deref> Deref for Guard<'_, S> {
    type Target = S::Target;

    fn deref(&self) -> &S::Target {
        &self.slice
    }
}

impl<S: DerefMut> DerefMut for Guard<'_, S> {
    fn deref_mut(&mut self) -> &mut S::Target {
        &mut self.slice
    }
}

impl<S> Drop for Guard<'_, S> {
    fn drop(&mut self) {
        if let Some((borrows, own)) = &self.entry {
            let mut borrows = borrows.lock().expect("no code panics under this lock");
            let at = borrows.iter().position(|borrow| borrow == own);
            borrows.swap_remove(at.expect("it was listed when the guard was made"));
        }
    }
}

/// Lists a borrow, and gives the address of its first byte.
fn borrow(buffer: &Buffer, exclusive: bool) -> Result<Guard<'_, *mut u8>> {
    let (memory, bytes) = buffer.memory::<HostMemory>().context("the buffer is not in host memory")?;
    match memory {
        HostMemory::Mapped(tensor) => {
            ensure!(!exclusive, "a mapped tensor cannot be written");
            Ok(Guard { slice: tensor.bytes()[bytes].as_ptr().cast_mut(), entry: None })
        }
        HostMemory::Owned { pages, borrows } => {
            let mut live = borrows.lock().expect("no code panics under this lock");
            let overlaps = |other: &Range<usize>| other.start.max(bytes.start) < other.end.min(bytes.end);
            let clash = live.iter().any(|other| (exclusive || other.exclusive) && overlaps(&other.bytes));
            ensure!(!clash && bytes.end <= pages.len(), "bytes {bytes:?} of a buffer are in use twice at once");
            let (start, own) = (pages.as_mut_ptr().wrapping_add(bytes.start), Borrow { bytes, exclusive });
            live.push(own.clone());
            Ok(Guard { slice: start, entry: Some((borrows, own)) })
        }
    }
}

pub fn read<T: Pod>(buffer: &Buffer) -> Result<Reading<'_, T>> {
    let mut raw = borrow(buffer, false)?;
    // SAFETY: the bytes lie in the allocation, which `buffer` keeps alive, and no exclusive borrow overlaps them while
    // ours is listed.
    let bytes = unsafe { std::slice::from_raw_parts(raw.slice, buffer.size()) };
    Ok(Guard { slice: bytemuck::cast_slice(bytes), entry: raw.entry.take() })
}

pub fn write<T: Pod>(buffer: &Buffer) -> Result<Writing<'_, T>> {
    let mut raw = borrow(buffer, true)?;
    // SAFETY: as in `read`, and no other borrow at all overlaps them.
    let bytes = unsafe { std::slice::from_raw_parts_mut(raw.slice, buffer.size()) };
    Ok(Guard { slice: bytemuck::cast_slice_mut(bytes), entry: raw.entry.take() })
}

/// A slice that parallel tasks write in scattered pieces, which `chunks_mut` cannot express.
pub struct Scattered<'a> {
    start: *mut f32,
    length: usize,
    _slice: PhantomData<&'a mut [f32]>,
}

// SAFETY: it stands for a `&mut [f32]`, and `piece` leaves keeping threads apart to its callers.
unsafe impl Sync for Scattered<'_> {}

impl<'a> Scattered<'a> {
    pub fn new(slice: &'a mut [f32]) -> Self {
        Self { start: slice.as_mut_ptr(), length: slice.len(), _slice: PhantomData }
    }

    pub fn address(&self, at: usize) -> *const f32 {
        self.start.wrapping_add(at)
    }

    /// # Safety
    /// Pieces that are alive at the same time must not overlap.
    #[expect(clippy::mut_from_ref, reason = "that is its purpose")]
    pub unsafe fn piece(&self, start: usize, length: usize) -> &mut [f32] {
        assert!(start + length <= self.length);
        // SAFETY: in bounds by the assertion, and exclusive by the caller's promise.
        unsafe { std::slice::from_raw_parts_mut(self.start.add(start), length) }
    }
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C, align(64))]
struct Line([f32; 16]);

thread_local! {
    static SPARE: RefCell<Vec<Vec<Line>>> = const { RefCell::new(Vec::new()) };
}

/// A task's working space, aligned to cache lines and with any content. Each thread reuses its own, so that it is warm.
pub struct Local {
    lines: Vec<Line>,
    length: usize,
}

impl Local {
    pub fn new(length: usize) -> Self {
        let mut lines = SPARE.with_borrow_mut(Vec::pop).unwrap_or_default();
        if lines.len() < length.div_ceil(16) {
            lines = bytemuck::zeroed_vec(length.div_ceil(16));
        }
        Self { lines, length }
    }
}

impl Deref for Local {
    type Target = [f32];

    fn deref(&self) -> &[f32] {
        &bytemuck::cast_slice(&self.lines)[..self.length]
    }
}

impl DerefMut for Local {
    fn deref_mut(&mut self) -> &mut [f32] {
        &mut bytemuck::cast_slice_mut(&mut self.lines)[..self.length]
    }
}

impl Drop for Local {
    fn drop(&mut self) {
        SPARE.with_borrow_mut(|spare| spare.push(std::mem::take(&mut self.lines)));
    }
}
