//! A GGUF file's keys, and typed access to them.
//!
//! Writers disagree on integer widths, so a reader asks for the Rust type it wants and gets any stored integer that
//! fits.

use std::collections::HashMap;

use anyhow::{Context, Result};

/// One stored value. Strings are bytes, because files with invalid UTF-8 exist and must be copied unchanged.
#[derive(Clone, Debug, PartialEq)]
pub enum Value {
    U8(u8),
    I8(i8),
    U16(u16),
    I16(i16),
    U32(u32),
    I32(i32),
    F32(f32),
    Bool(bool),
    String(Box<[u8]>),
    /// The items' type id, which an empty array still has, and the items.
    Array(u32, Box<[Value]>),
    U64(u64),
    I64(i64),
    F64(f64),
}

impl Value {
    pub fn string(text: &str) -> Self {
        Self::String(text.as_bytes().into())
    }

    /// The id that precedes this value in a file.
    pub fn type_id(&self) -> u32 {
        match self {
            Self::U8(_) => 0,
            Self::I8(_) => 1,
            Self::U16(_) => 2,
            Self::I16(_) => 3,
            Self::U32(_) => 4,
            Self::I32(_) => 5,
            Self::F32(_) => 6,
            Self::Bool(_) => 7,
            Self::String(_) => 8,
            Self::Array(..) => 9,
            Self::U64(_) => 10,
            Self::I64(_) => 11,
            Self::F64(_) => 12,
        }
    }

    fn integer(&self) -> Option<i128> {
        Some(match *self {
            Self::U8(n) => n.into(),
            Self::I8(n) => n.into(),
            Self::U16(n) => n.into(),
            Self::I16(n) => n.into(),
            Self::U32(n) => n.into(),
            Self::I32(n) => n.into(),
            Self::U64(n) => n.into(),
            Self::I64(n) => n.into(),
            _ => return None,
        })
    }

    fn describe(&self) -> String {
        match self {
            Self::String(_) => "a string".into(),
            Self::Array(_, items) => format!("an array of {} items", items.len()),
            scalar => format!("{scalar:?}"),
        }
    }
}

/// A Rust type that a stored value can be read as.
pub trait FromValue<'a>: Sized {
    const EXPECTED: &'static str;
    fn from_value(value: &'a Value) -> Option<Self>;
}

macro_rules! from_value {
    ($($target:ty, $expected:literal, |$value:ident| $convert:expr;)*) => {$(
        impl<'a> FromValue<'a> for $target {
            const EXPECTED: &'static str = $expected;
            fn from_value($value: &'a Value) -> Option<Self> {
                $convert
            }
        }
    )*};
}

from_value! {
    // Sizes stop at 32 bits, so that the product of two cannot wrap.
    usize, "a count below 2^32", |value| u32::from_value(value).map(|n| n as usize);
    u32, "a count below 2^32", |value| value.integer()?.try_into().ok();
    i64, "an integer", |value| value.integer()?.try_into().ok();
    f32, "a number", |value| f64::from_value(value).map(|x| x as f32);
    f64, "a number", |value| match *value {
        Value::F32(x) => Some(x.into()),
        Value::F64(x) => Some(x),
        _ => value.integer().map(|n| n as f64),
    };
    bool, "true or false", |value| match *value {
        Value::Bool(flag) => Some(flag),
        _ => value.integer().map(|n| n != 0),
    };
    &'a [u8], "a string", |value| if let Value::String(bytes) = value { Some(bytes) } else { None };
    &'a str, "a UTF-8 string", |value| str::from_utf8(<&[u8]>::from_value(value)?).ok();
}

impl<'a, T: FromValue<'a>> FromValue<'a> for Vec<T> {
    const EXPECTED: &'static str = "an array of another item type";
    fn from_value(value: &'a Value) -> Option<Self> {
        let Value::Array(_, items) = value else { return None };
        items.iter().map(T::from_value).collect()
    }
}

/// The keys of a file, in file order.
#[derive(Clone, Debug, Default)]
pub struct Metadata {
    entries: Vec<(String, Value)>,
    index: HashMap<String, usize>,
}

impl Metadata {
    /// Sets a key, and returns the value that it had.
    pub fn set(&mut self, key: &str, value: Value) -> Option<Value> {
        if let Some(&at) = self.index.get(key) {
            return Some(std::mem::replace(&mut self.entries[at].1, value));
        }
        self.index.insert(key.to_owned(), self.entries.len());
        self.entries.push((key.to_owned(), value));
        None
    }

    pub fn iter(&self) -> impl ExactSizeIterator<Item = (&str, &Value)> {
        self.entries.iter().map(|(key, value)| (key.as_str(), value))
    }

    pub fn value(&self, key: &str) -> Option<&Value> {
        self.index.get(key).map(|&at| &self.entries[at].1)
    }

    /// A key that may be absent. One that is present with the wrong type is an error.
    pub fn optional<'a, T: FromValue<'a>>(&'a self, key: &str) -> Result<Option<T>> {
        let read = |value: &'a Value| {
            T::from_value(value).with_context(|| format!("key {key} is {}; expected {}", value.describe(), T::EXPECTED))
        };
        self.value(key).map(read).transpose()
    }

    pub fn required<'a, T: FromValue<'a>>(&'a self, key: &str) -> Result<T> {
        self.optional(key)?.with_context(|| format!("the model has no key {key}"))
    }
}

impl<'a> FromIterator<(&'a str, Value)> for Metadata {
    fn from_iter<I: IntoIterator<Item = (&'a str, Value)>>(entries: I) -> Self {
        let mut metadata = Self::default();
        for (key, value) in entries {
            metadata.set(key, value);
        }
        metadata
    }
}
