//! A model in memory, to be changed and written again.

use std::fs::File;
use std::path::Path;

use gperplexity::gguf::{Metadata, ModelFile, TensorLayout, Value, Writer, shard_name};
use gperplexity::quant::WeightType;

#[derive(Clone)]
pub struct Draft {
    pub metadata: Metadata,
    pub tensors: Vec<(TensorLayout, Vec<u8>)>,
    original: ModelFile,
}

impl Draft {
    /// Of a file in `models/`.
    pub fn of(name: &str) -> Self {
        let original = ModelFile::open(&crate::support::model(name)).unwrap();
        let tensors = original.tensors().iter().map(|tensor| {
            let layout = TensorLayout { name: tensor.name.clone(), dims: tensor.dims.clone(), kind: tensor.kind };
            (layout, tensor.bytes().to_vec())
        });
        Self { metadata: original.metadata.clone(), tensors: tensors.collect(), original }
    }

    pub fn tensor(&mut self, name: &str) -> &mut (TensorLayout, Vec<u8>) {
        self.tensors.iter_mut().find(|(layout, _)| layout.name == name).unwrap_or_else(|| panic!("no tensor {name}"))
    }

    /// Stores a tensor as F32, with the original's values as `change` leaves them.
    pub fn change_values(&mut self, name: &str, change: impl FnOnce(&mut [f32])) {
        let mut values = self.original.tensor(name).unwrap().to_f32();
        change(&mut values);
        let (layout, bytes) = self.tensor(name);
        (layout.kind, *bytes) = (WeightType::by_id(0).unwrap(), bytemuck::cast_slice(&values).to_vec());
    }

    /// Adds an F32 tensor.
    pub fn add(&mut self, name: &str, dims: &[usize], value: impl FnMut(usize) -> f32) {
        let values = Vec::from_iter((0..dims.iter().product()).map(value));
        let layout = TensorLayout { name: name.into(), dims: dims.into(), kind: WeightType::by_id(0).unwrap() };
        self.tensors.push((layout, bytemuck::cast_slice(&values).to_vec()));
    }

    /// With every tensor in F32, on which llama.cpp's arithmetic is exact.
    pub fn expanded(name: &str) -> Self {
        let mut draft = Self::of(name);
        draft.original.clone().tensors().iter().for_each(|tensor| draft.change_values(&tensor.name, |_| {}));
        draft
    }

    pub fn save(&self, path: &Path) {
        write(path, &self.metadata, &self.tensors);
    }

    /// Writes `PREFIX-00001-of-….gguf` and the others, as llama-gguf-split does.
    pub fn save_shards(&self, prefix: &Path, count: usize) {
        let total = self.tensors.len();
        for index in 0..count {
            let mut metadata = if index == 0 { self.metadata.clone() } else { Metadata::default() };
            metadata.set("split.no", Value::U16(index as u16));
            metadata.set("split.count", Value::U16(count as u16));
            metadata.set("split.tensors.count", Value::I32(total as i32));
            let tensors = &self.tensors[index * total / count..(index + 1) * total / count];
            write(shard_name(prefix.to_str().unwrap(), index, count).as_ref(), &metadata, tensors);
        }
    }
}

fn write(path: &Path, metadata: &Metadata, tensors: &[(TensorLayout, Vec<u8>)]) {
    let layouts: Vec<_> = tensors.iter().map(|(layout, _)| layout.clone()).collect();
    let mut writer = Writer::new(File::create(path).unwrap(), metadata, &layouts).unwrap();
    tensors.iter().for_each(|(_, bytes)| writer.append(bytes).unwrap());
    writer.finish().unwrap();
}
