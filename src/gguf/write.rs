//! Writes a GGUF file front to back: the header, then each tensor's bytes as they are produced.

use std::io::{self, Read, Write};

use anyhow::{Result, ensure};

use super::metadata::{Metadata, Value};
use crate::quant::WeightType;

/// What the header says of a tensor.
#[derive(Clone, Debug)]
pub struct TensorLayout {
    pub name: String,
    pub dims: Vec<usize>,
    pub kind: &'static WeightType,
}

impl TensorLayout {
    pub fn size(&self) -> usize {
        self.kind.tensor_bytes(self.dims.iter().skip(1).product(), self.dims.first().copied().unwrap_or(1))
    }
}

pub struct Writer<W> {
    out: W,
    alignment: usize,
    written: usize,
    /// The bytes still owed for each tensor, the next one last.
    owed: Vec<usize>,
}

impl<W: Write> Writer<W> {
    /// Writes the header.
    pub fn new(out: W, metadata: &Metadata, tensors: &[TensorLayout]) -> Result<Self> {
        let alignment = super::header::alignment(metadata)? as usize;
        let mut header = b"GGUF".to_vec();
        header.extend(3u32.to_le_bytes());
        put_size(&mut header, tensors.len());
        put_size(&mut header, metadata.iter().len());
        for (key, value) in metadata.iter() {
            put_string(&mut header, key.as_bytes());
            header.extend(value.type_id().to_le_bytes());
            put_value(&mut header, value);
        }
        let mut offset = 0;
        for tensor in tensors {
            put_string(&mut header, tensor.name.as_bytes());
            header.extend((tensor.dims.len() as u32).to_le_bytes());
            tensor.dims.iter().for_each(|&dim| put_size(&mut header, dim));
            header.extend(tensor.kind.id.to_le_bytes());
            put_size(&mut header, offset);
            offset += tensor.size().next_multiple_of(alignment);
        }
        let sizes = tensors.iter().rev().map(TensorLayout::size).filter(|&size| size > 0);
        let mut writer = Self { out, alignment, written: 0, owed: sizes.chain([header.len()]).collect() };
        writer.append(&header)?;
        Ok(writer)
    }

    /// Writes the next bytes of the current tensor, and the padding if they complete it.
    pub fn append(&mut self, bytes: &[u8]) -> Result<()> {
        if bytes.is_empty() {
            return Ok(());
        }
        let owed = self.owed.pop().unwrap_or(0);
        ensure!(bytes.len() <= owed, "{} bytes were given for a tensor that lacks {owed}", bytes.len());
        self.out.write_all(bytes)?;
        self.written += bytes.len();
        if bytes.len() < owed {
            self.owed.push(owed - bytes.len());
        } else {
            let padding = self.written.next_multiple_of(self.alignment) - self.written;
            self.written += io::copy(&mut io::repeat(0).take(padding as u64), &mut self.out)? as usize;
        }
        Ok(())
    }

    /// The size that the file will have.
    pub fn total(&self) -> usize {
        self.owed.iter().rfold(self.written, |end, owed| (end + owed).next_multiple_of(self.alignment))
    }

    pub fn finish(mut self) -> Result<W> {
        ensure!(self.owed.is_empty(), "{} tensors were not written", self.owed.len());
        self.out.flush()?;
        Ok(self.out)
    }
}

fn put_size(out: &mut Vec<u8>, size: usize) {
    out.extend((size as u64).to_le_bytes());
}

fn put_string(out: &mut Vec<u8>, bytes: &[u8]) {
    put_size(out, bytes.len());
    out.extend(bytes);
}

fn put_value(out: &mut Vec<u8>, value: &Value) {
    match value {
        Value::U8(n) => out.push(*n),
        Value::I8(n) => out.extend(n.to_le_bytes()),
        Value::U16(n) => out.extend(n.to_le_bytes()),
        Value::I16(n) => out.extend(n.to_le_bytes()),
        Value::U32(n) => out.extend(n.to_le_bytes()),
        Value::I32(n) => out.extend(n.to_le_bytes()),
        Value::F32(x) => out.extend(x.to_le_bytes()),
        Value::Bool(flag) => out.push((*flag).into()),
        Value::String(bytes) => put_string(out, bytes),
        Value::Array(item_type, items) => {
            out.extend(item_type.to_le_bytes());
            put_size(out, items.len());
            items.iter().for_each(|item| put_value(out, item));
        }
        Value::U64(n) => out.extend(n.to_le_bytes()),
        Value::I64(n) => out.extend(n.to_le_bytes()),
        Value::F64(x) => out.extend(x.to_le_bytes()),
    }
}
