//! Parses the header of one GGUF file from its bytes.
//!
//! Every count is held to a limit before anything is allocated for it, so a damaged header fails quickly.

use anyhow::{Context, Result, bail, ensure};

use super::metadata::{Metadata, Value};

/// Over all shards. A large mixture of experts has about 1,100, or 70,000 with a tensor for each expert.
pub(super) const MAX_TENSORS: u64 = 1 << 18;
const MAX_KEYS: u64 = 1 << 14;
const MAX_NAME_BYTES: u64 = 1 << 10;
/// Over all strings of a file. An embedded `tokenizer.json` has up to about 35 million.
const MAX_STRING_BYTES: u64 = 1 << 27;
/// Over all arrays of a file. The largest vocabularies bring about 1.3 million.
const MAX_ARRAY_ITEMS: u64 = 1 << 22;
const MAX_DIMENSIONS: u32 = 4;
const MAX_ALIGNMENT: u32 = 1 << 24;

pub(super) struct Header {
    pub metadata: Metadata,
    pub tensors: Vec<TensorEntry>,
    pub alignment: u64,
    /// Where the tensors' offsets count from.
    pub data_start: u64,
}

pub(super) struct TensorEntry {
    pub name: String,
    pub dims: Vec<u64>,
    pub type_id: u32,
    pub offset: u64,
}

pub(super) fn parse(bytes: &[u8]) -> Result<Header> {
    ensure!(bytes.starts_with(b"GGUF"), "not a GGUF file: {}", what_it_is(bytes));
    let mut reader = Reader { bytes, at: 4, array_items: 0, string_bytes: 0 };
    match reader.u32()? {
        2 | 3 => {}
        version if version & 0xffff == 0 && version != 0 => bail!("a big-endian GGUF file, which is not supported"),
        version => bail!("GGUF version {version} is not supported; 2 and 3 are"),
    }
    let tensor_count = reader.count("tensors", 0, MAX_TENSORS)?;
    let key_count = reader.count("keys", 0, MAX_KEYS)?;

    let mut metadata = Metadata::default();
    for _ in 0..key_count {
        let key = reader.name()?;
        let value = reader.u32().and_then(|type_id| reader.value(type_id)).with_context(|| format!("key {key}"))?;
        ensure!(metadata.set(&key, value).is_none(), "key {key} occurs twice");
    }
    let tensors = (0..tensor_count).map(|_| reader.tensor()).collect::<Result<_>>()?;
    let alignment = alignment(&metadata)?;
    Ok(Header { metadata, tensors, alignment, data_start: (reader.at as u64).next_multiple_of(alignment) })
}

pub(super) fn alignment(metadata: &Metadata) -> Result<u64> {
    let alignment = metadata.optional::<u32>("general.alignment")?.unwrap_or(32);
    ensure!(alignment.is_power_of_two(), "general.alignment is {alignment}, which is not a power of two");
    ensure!(alignment <= MAX_ALIGNMENT, "general.alignment is {alignment}; the limit is {MAX_ALIGNMENT}");
    Ok(alignment.into())
}

/// Names the things that people get in place of a model.
fn what_it_is(bytes: &[u8]) -> &'static str {
    let start = bytes[..bytes.len().min(256)].trim_ascii_start().to_ascii_lowercase();
    if bytes.is_empty() {
        "it is empty"
    } else if start.starts_with(b"version https://git-lfs") {
        "it is a Git LFS pointer; fetch the model with `git lfs pull`"
    } else if start.starts_with(b"<!doctype") || start.starts_with(b"<html") {
        "it is an HTML page; download the file itself, not the page that shows it"
    } else if bytes.get(8..10) == Some(b"{\"") {
        "it looks like a safetensors file; convert it to GGUF first"
    } else {
        "it does not start with the bytes GGUF"
    }
}

struct Reader<'a> {
    bytes: &'a [u8],
    at: usize,
    array_items: u64,
    string_bytes: u64,
}

impl<'a> Reader<'a> {
    fn take(&mut self, count: usize) -> Result<&'a [u8]> {
        let Some(taken) = self.bytes[self.at..].get(..count) else {
            bail!("the file is cut short: it ends inside its header, after {} bytes", self.bytes.len());
        };
        self.at += count;
        Ok(taken)
    }

    fn array<const N: usize>(&mut self) -> Result<[u8; N]> {
        Ok(self.take(N)?.try_into()?)
    }

    fn u32(&mut self) -> Result<u32> {
        self.array().map(u32::from_le_bytes)
    }

    fn u64(&mut self) -> Result<u64> {
        self.array().map(u64::from_le_bytes)
    }

    /// The limit is on this count and `earlier` ones together.
    fn count(&mut self, what: &str, earlier: u64, limit: u64) -> Result<usize> {
        let (at, count) = (self.at, self.u64()?);
        let scope = if earlier > 0 { " for the whole file" } else { "" };
        ensure!(count <= limit - earlier, "the header claims {count} {what} at byte {at}; the limit is {limit}{scope}");
        Ok(count as usize)
    }

    fn name(&mut self) -> Result<String> {
        let length = self.count("bytes in a name", 0, MAX_NAME_BYTES)?;
        Ok(String::from_utf8_lossy(self.take(length)?).into_owned())
    }

    fn value(&mut self, type_id: u32) -> Result<Value> {
        Ok(match type_id {
            0 => Value::U8(u8::from_le_bytes(self.array()?)),
            1 => Value::I8(i8::from_le_bytes(self.array()?)),
            2 => Value::U16(u16::from_le_bytes(self.array()?)),
            3 => Value::I16(i16::from_le_bytes(self.array()?)),
            4 => Value::U32(self.u32()?),
            5 => Value::I32(i32::from_le_bytes(self.array()?)),
            6 => Value::F32(f32::from_le_bytes(self.array()?)),
            7 => Value::Bool(self.array()? != [0]),
            8 => {
                let length = self.count("bytes in a string", self.string_bytes, MAX_STRING_BYTES)?;
                self.string_bytes += length as u64;
                Value::String(self.take(length)?.into())
            }
            9 => {
                let item_type = self.u32()?;
                ensure!(item_type != 9, "arrays of arrays are not supported");
                let count = self.count("array items", self.array_items, MAX_ARRAY_ITEMS)?;
                self.array_items += count as u64;
                Value::Array(item_type, (0..count).map(|_| self.value(item_type)).collect::<Result<_>>()?)
            }
            10 => Value::U64(self.u64()?),
            11 => Value::I64(i64::from_le_bytes(self.array()?)),
            12 => Value::F64(f64::from_le_bytes(self.array()?)),
            _ => bail!("unknown value type {type_id}"),
        })
    }

    fn tensor(&mut self) -> Result<TensorEntry> {
        let name = self.name()?;
        let rank = self.u32()?;
        ensure!(rank <= MAX_DIMENSIONS, "tensor {name} has {rank} dimensions; the limit is {MAX_DIMENSIONS}");
        let dims = (0..rank).map(|_| self.u64()).collect::<Result<_>>()?;
        Ok(TensorEntry { name, dims, type_id: self.u32()?, offset: self.u64()? })
    }
}
