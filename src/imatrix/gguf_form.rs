//! The GGUF form of an imatrix: a tensor of sums and one of counts for each weight.

use std::io::Write;
use std::path::Path;

use anyhow::{Context, Result, ensure};

use super::{Entry, Imatrix};
use crate::gguf::{Metadata, ModelFile, TensorLayout, Value, Writer};
use crate::quant::WeightType;

const SUMS: &str = ".in_sum2";
const COUNTS: &str = ".counts";

pub(super) fn read(path: &Path) -> Result<Imatrix> {
    let file = ModelFile::open(path)?;
    let keys = &file.metadata;
    ensure!(keys.value("imatrix.chunk_count").is_some(), "it is a GGUF file of another kind, such as a model");
    let datasets: Vec<&[u8]> = keys.optional("imatrix.datasets")?.unwrap_or_default();
    let mut imatrix = Imatrix {
        datasets: datasets.into_iter().map(|name| String::from_utf8_lossy(name).into_owned()).collect(),
        chunks: keys.required("imatrix.chunk_count")?,
        chunk_size: keys.optional("imatrix.chunk_size")?.unwrap_or(0),
        ..Imatrix::default()
    };
    for tensor in file.tensors() {
        let Some(name) = tensor.name.strip_suffix(SUMS).or(tensor.name.strip_suffix(COUNTS)) else { continue };
        if imatrix.entries.contains_key(name) {
            continue;
        }
        let values = |suffix: &str| {
            let tensor = file.tensor(&format!("{name}{suffix}")).with_context(|| format!("{name} has no {suffix}"))?;
            ensure!(tensor.kind.name == "F32", "{} is {}, and not F32", tensor.name, tensor.kind.name);
            Ok(tensor.to_f32())
        };
        imatrix.entries.insert(name.to_owned(), Entry { sums: values(SUMS)?, counts: values(COUNTS)? });
    }
    Ok(imatrix)
}

pub(super) fn write(imatrix: &Imatrix, out: &mut dyn Write) -> Result<()> {
    let datasets = imatrix.datasets.iter().map(|name| Value::string(name)).collect();
    let keys = Metadata::from_iter([
        ("general.type", Value::string("imatrix")),
        ("imatrix.datasets", Value::Array(Value::string("").type_id(), datasets)),
        ("imatrix.chunk_count", Value::U32(imatrix.chunks)),
        ("imatrix.chunk_size", Value::U32(imatrix.chunk_size)),
    ]);
    let (kind, mut layouts) = (WeightType::stored_as(0)?, Vec::new());
    for (name, entry) in &imatrix.entries {
        let experts = Some(entry.counts.len()).filter(|&experts| experts > 1);
        for (suffix, columns) in [(SUMS, entry.columns()), (COUNTS, 1)] {
            let dims = [columns].into_iter().chain(experts).collect();
            layouts.push(TensorLayout { name: format!("{name}{suffix}"), dims, kind });
        }
    }
    let mut writer = Writer::new(out, &keys, &layouts)?;
    for values in imatrix.entries.values().flat_map(|entry| [&entry.sums, &entry.counts]) {
        writer.append(bytemuck::cast_slice(values))?;
    }
    writer.finish().map(drop)
}
