//! Encodes rows, in two steps: fit scales and codes to weights of given importance, and pack them into bytes.
//!
//! Between the two a caller may round the weights again in any order, as GPTQ does. What a type can store, and where,
//! comes from the formula that also decodes it, so an encoder is only a row in `effort`: how widely to search.

mod batch;
mod codebook;
mod effort;
mod levels;
mod pack;
mod search;
mod trellis;

use std::sync::OnceLock;

use anyhow::{Result, bail, ensure};
use fearless_simd::dispatch;
use half::prelude::*;

use super::formula::{Formula, Numbers, Values};
use super::scalar::{Scalar, half_to_f32};
use super::{Coding, WeightType};
use effort::{EFFORTS, Effort};
use levels::{Even, Paired, Uneven};
use pack::Packer;
use search::{Scope, Search};
use trellis::Trellis;

/// What 16 or 32 consecutive weights share. Each of them is `step() * level + offset()`.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Group {
    /// The same throughout a block, or a row if the type has a row header. A block's must be [`storable`].
    pub d: f32,
    /// Likewise.
    pub dmin: f32,
    pub scale: f32,
    pub min: f32,
    pub shift: f32,
    /// Which half of the seeds IQ4_KT draws from.
    pub book: u16,
}

impl Group {
    pub fn step(&self) -> f32 {
        self.d * self.scale
    }

    pub fn offset(&self) -> f32 {
        self.step() * self.shift - self.dmin * self.min
    }
}

/// The nearest finite half float; 0 for NaN.
#[inline]
pub fn storable(value: f32) -> f32 {
    half_to_f32(finite_half(value).to_bits())
}

#[inline(always)]
fn finite_half(value: f32) -> f16 {
    const LARGEST: f32 = f16::MAX.to_f32_const();
    if value.is_nan() { f16::ZERO } else { f16::from_f32(value.clamp(-LARGEST, LARGEST)) }
}

/// The largest magnitude, or NaN if there is one.
#[inline(always)]
pub fn peak(values: &[f32]) -> f32 {
    let mut bits = 0;
    for value in values {
        bits = bits.max(value.abs().to_bits() as i32);
    }
    f32::from_bits(bits as u32)
}

pub struct Encoder {
    pub kind: &'static WeightType,
    /// How many consecutive weights share a [`Group`].
    pub group: usize,
    /// How many consecutive weights must be rounded together.
    pub joint: usize,
    storage: Storage,
    method: Method,
    packer: Packer,
}

/// The numbers that a type can store, each list ascending.
struct Storage {
    levels: Vec<f32>,
    scales: Vec<f32>,
    mins: Vec<f32>,
    shifts: Vec<f32>,
}

enum Method {
    Even(Search<Even>),
    Uneven(Search<Uneven>),
    Paired(Search<Paired>),
    Quads(Trellis<1>),
    Octets(Trellis<2>),
}

/// Evaluates `$body` with the search of whichever of these methods is in use, compiled for the processor.
macro_rules! with_search {
    ($encoder:expr, $($method:ident)|+, |$simd:ident, $search:ident| $body:expr) => {
        match &$encoder.method {
            $(Method::$method($search) => dispatch!(crate::simd::level(), $simd => $body),)+
            #[allow(unreachable_patterns)]
            _ => panic!("{} cannot round a weight alone", $encoder.kind.name),
        }
    };
}

impl Encoder {
    pub fn of(kind: &'static WeightType) -> Result<&'static Self> {
        static ENCODERS: [OnceLock<Encoder>; EFFORTS.len()] = [const { OnceLock::new() }; _];
        check_writable(kind)?;
        match (kind.coding, EFFORTS.iter().position(|effort| effort.name == kind.name)) {
            (Coding::Blocks(formula), Some(at)) => {
                Ok(ENCODERS[at].get_or_init(|| Self::new(kind, &formula(&kind.layout), &EFFORTS[at])))
            }
            _ => bail!("{} has no scales to fit", kind.name),
        }
    }

    fn new(kind: &'static WeightType, formula: &Formula, effort: &Effort) -> Self {
        let ascending = |numbers: &Numbers| {
            let mut values = numbers.table.clone();
            values.sort_by(f32::total_cmp);
            values
        };
        let storage = Storage {
            levels: if let Values::Levels(levels) = &formula.values { ascending(levels) } else { vec![] },
            scales: ascending(&formula.scale),
            mins: formula.minimum.as_ref().map_or(vec![0.0], |(_, min)| ascending(min)),
            shifts: ascending(&formula.shift),
        };
        let (group, paired) = (formula.group(), kind.name == "IQ4_KSS");
        let (method, joint) = match &formula.values {
            Values::Trellis { seeds, .. } if seeds.each() == 4 => {
                (Method::Quads(Trellis::new(true, false, &storage.scales, effort)), 4)
            }
            &Values::Trellis { absolute, .. } => {
                (Method::Octets(Trellis::new(false, absolute, &storage.scales, effort)), 8)
            }
            Values::Levels(levels) if levels.offset().is_some() => {
                (Method::Even(Search::new(kind, group, &storage, effort)), 1)
            }
            _ if paired => (Method::Paired(Search::new(kind, group, &storage, effort)), group),
            _ => (Method::Uneven(Search::new(kind, group, &storage, effort)), 1),
        };
        Self { kind, group, joint, storage, method, packer: Packer::new(kind, formula, paired) }
    }

    /// The level of each code, ascending. A trellis type has none: its first code of every [`Self::joint`] is a seed,
    /// and the second holds their signs.
    pub fn levels(&self) -> &[f32] {
        &self.storage.levels
    }

    /// What [`Group::scale`] may be, ascending.
    pub fn scales(&self) -> &[f32] {
        &self.storage.scales
    }

    /// What [`Group::min`] may be, ascending.
    pub fn mins(&self) -> &[f32] {
        &self.storage.mins
    }

    /// What [`Group::shift`] may be, ascending.
    pub fn shifts(&self) -> &[f32] {
        &self.storage.shifts
    }

    /// Chooses groups, and a code for each weight, that make `Σ importance * (x - decoded)²` small.
    ///
    /// `x` is a row, or for a type without a row header any whole blocks. Sixteen groups are searched at a time.
    pub fn fit(&self, x: &[f32], importance: &[f32], groups: &mut [Group], codes: &mut [u16]) {
        assert!(x.len().is_multiple_of(self.kind.block), "{} weights are not whole blocks", x.len());
        self.search(Scope::Blocks, x, importance, groups, codes);
    }

    /// Like [`Self::fit`], but keeps `d` and `dmin` where the type also has integer scales. `x` is any whole groups.
    pub fn refit(&self, x: &[f32], importance: &[f32], groups: &mut [Group], codes: &mut [u16]) {
        self.search(Scope::Groups, x, importance, groups, codes);
    }

    /// Rounds [`Self::joint`] weights of a group, if that is more than 1, and leaves their decoded values in `x`.
    pub fn round_joint(&self, x: &mut [f32], importance: &[f32], group: &Group, codes: &mut [u16]) {
        assert_eq!(x.len(), self.joint);
        self.search(Scope::Codes, x, importance, &mut [*group], codes);
        let levels: Vec<_> = match &self.method {
            Method::Quads(trellis) => trellis.levels(codes).collect(),
            Method::Octets(trellis) => trellis.levels(codes).collect(),
            _ => codes.iter().map(|&code| self.levels()[usize::from(code)]).collect(),
        };
        x.iter_mut().zip(levels).for_each(|(x, level)| *x = group.step() * level + group.offset());
    }

    fn search(&self, scope: Scope, x: &[f32], importance: &[f32], groups: &mut [Group], codes: &mut [u16]) {
        assert_eq!([importance.len(), codes.len(), groups.len()], [x.len(), x.len(), x.len().div_ceil(self.group)]);
        with_search!(self, Even | Uneven | Paired | Quads | Octets, |simd, search| search
            .run(simd, scope, x, importance, groups, codes));
    }

    /// Rounds each `x` to the nearest level under its own step and offset, and leaves the decoded value in its place.
    pub fn round(&self, x: &mut [f32], steps: &[f32], offsets: &[f32], codes: &mut [u16]) {
        assert_eq!([steps.len(), offsets.len(), codes.len()], [x.len(); 3]);
        with_search!(self, Even | Uneven, |simd, search| search.round(simd, x, steps, offsets, codes));
    }

    /// Writes one row.
    pub fn pack(&self, groups: &[Group], codes: &[u16], out: &mut [u8]) {
        assert_eq!([groups.len() * self.group, out.len()], [codes.len(), self.kind.row_bytes(codes.len())]);
        self.packer.pack(groups, codes, out);
    }
}

/// The names of the types that [`encode_row`] writes.
pub fn writable() -> impl Iterator<Item = &'static str> {
    ["F32", "F16", "BF16"].into_iter().chain(EFFORTS.iter().map(|effort| effort.name))
}

pub fn check_writable(kind: &WeightType) -> Result<()> {
    ensure!(
        writable().any(|name| name == kind.name),
        "{} can be read but not written; there are encoders for {}",
        kind.name,
        writable().collect::<Vec<_>>().join(", ")
    );
    Ok(())
}

/// The largest magnitude that a type can hold.
pub fn largest(kind: &'static WeightType) -> Result<f32> {
    let farthest = |ascending: &[f32]| ascending[0].abs().max(ascending[ascending.len() - 1]);
    Ok(match kind.name {
        "F32" | "BF16" => f32::MAX,
        "F16" => f16::MAX.into(),
        // The search sums squares.
        _ if kind.row_header > 0 => 1e15,
        _ => match Encoder::of(kind)? {
            encoder if encoder.mins() != [0.0] => f16::MAX.to_f32() * farthest(encoder.mins()),
            encoder => f16::MAX.to_f32() * farthest(encoder.scales()) * farthest(encoder.levels()),
        },
    })
}

/// Fits and packs one row, or for a type without a row header any number. Finite values stay finite: those beyond a float type's range become its largest.
pub fn encode_row(kind: &'static WeightType, x: &[f32], importance: &[f32], out: &mut [u8]) -> Result<()> {
    let halves = out.as_chunks_mut().0.iter_mut().zip(x);
    match kind.coding {
        Coding::Scalar(Scalar::F32) => out.copy_from_slice(bytemuck::cast_slice(x)),
        Coding::Scalar(Scalar::F16) => {
            let mut rounded = vec![f16::ZERO; x.len()];
            rounded.convert_from_f32_slice(x);
            for ((out, _), half) in halves.zip(rounded) {
                *out = (half.to_bits() - u16::from(half.is_infinite())).to_le_bytes();
            }
        }
        Coding::Scalar(Scalar::BF16) if kind.interleave == 1 => {
            let largest = bf16::MAX.to_f32();
            halves.for_each(|(out, x)| *out = bf16::from_f32(x.clamp(-largest, largest)).to_le_bytes());
        }
        _ => {
            let encoder = Encoder::of(kind)?;
            let (mut groups, mut codes) = (vec![Group::default(); x.len() / encoder.group], vec![0; x.len()]);
            encoder.fit(x, importance, &mut groups, &mut codes);
            encoder.pack(&groups, &codes, out);
        }
    }
    Ok(())
}
