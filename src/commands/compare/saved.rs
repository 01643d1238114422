//! A base as a file, which stands in for its model. docs/compare.md describes the format.
//!
//! It is a GGUF file, so it is read with a model's limits and mapped like one.

use std::io::Write;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use xxhash_rust::xxh3::{Xxh3, xxh3_128};

use super::base::{Origin, Rows};
use super::passage::tokenizer_keys;
use super::{Base, Head, Passage};
use crate::gguf::{ModelFile, Tensor, TensorLayout, Value, Writer};
use crate::metrics::perplexity::Chunking;
use crate::program::{Constant, Matrix, RowRuns, Tally};
use crate::quant::WeightType;

const ARCHITECTURE: &str = "gperplexity-base";
const VERSION: u32 = 1;
/// Hexadecimal digits, which end the file with no padding after them.
const CHECKSUM_BYTES: usize = 32;

/// A tensor to write, and its bytes in pieces.
type Section<'a> = (TensorLayout, Vec<&'a [u8]>);

fn section<'a, T: bytemuck::Pod>(name: &str, kind: u32, dims: &[usize], pieces: Vec<&'a [T]>) -> Section<'a> {
    let kind = WeightType::by_id(kind).expect("a plain type");
    (
        TensorLayout { name: name.into(), dims: dims.into(), kind },
        pieces.into_iter().map(bytemuck::cast_slice).collect(),
    )
}

fn copy_of<'a>(name: &str, tensor: &'a Tensor) -> Section<'a> {
    (TensorLayout { name: name.into(), dims: tensor.dims.clone(), kind: tensor.kind }, vec![tensor.bytes()])
}

const F32: u32 = 0;
const I8: u32 = 24;
const I32: u32 = 26;

impl Base {
    /// Whether `path` is a saved base, of any version, as opposed to a model or anything else.
    pub fn is_saved(path: &Path) -> bool {
        let is_ours =
            |file: ModelFile| file.metadata.value("general.architecture") == Some(&Value::string(ARCHITECTURE));
        ModelFile::open(path).is_ok_and(is_ours)
    }

    /// The size of the file for this passage and head, but for the few megabytes of the tokenizer.
    #[doc(hidden)]
    pub fn saved_bytes(passage: &Passage, head: &Head) -> usize {
        let rows = passage.chunks() * passage.scored();
        4 * (passage.ids.len() + rows * (head.matrix.inputs() + Tally::WIDTH)) + head.matrix.tensor.size()
    }

    pub fn save(&self, out: &mut dyn Write) -> Result<()> {
        let mut hasher = Xxh3::new();
        self.write_up_to_checksum(&mut hasher)?;
        let mut writer = self.write_up_to_checksum(out)?;
        writer.append(format!("{:032x}", hasher.digest128()).as_bytes())?;
        writer.finish().map(drop)
    }

    fn write_up_to_checksum<W: Write>(&self, out: W) -> Result<Writer<W>> {
        let (Self { passage, head, .. }, mut metadata) = (self, self.tokenizer_keys.clone());
        let Chunking { context, stride, skipped, .. } = passage.chunking;
        metadata.set("general.architecture", Value::string(ARCHITECTURE));
        metadata.set("base.version", Value::U32(VERSION));
        metadata.set("base.origin", Value::string(&serde_json::to_string(&self.origin)?));
        let optional = stride.map(|stride| ("base.stride", stride));
        for (key, count) in [("base.context", context), ("base.skipped", skipped)].into_iter().chain(optional) {
            metadata.set(key, Value::U32(count.try_into()?));
        }
        if let Some(cap) = head.cap {
            metadata.set("base.cap", Value::F32(cap));
        }

        let dims = |width| [width, passage.scored(), passage.chunks()];
        let mut sections = vec![
            section("tokens", I32, &[passage.ids.len()], vec![&passage.ids]),
            section("tallies", F32, &dims(Tally::WIDTH), self.tallies()),
            section("states", F32, &dims(head.matrix.inputs()), self.states()),
            copy_of("output.weight", &head.matrix.tensor),
        ];
        sections.extend(head.matrix.scale.as_ref().map(|scale| copy_of("output.scale", scale)));
        sections.extend(head.bias.as_ref().and_then(Constant::tensor).map(|bias| copy_of("output.bias", bias)));
        sections.push(section::<u8>("checksum", I8, &[CHECKSUM_BYTES], vec![]));
        let (layouts, pieces): (Vec<_>, Vec<_>) = sections.into_iter().unzip();
        let mut writer = Writer::new(out, &metadata, &layouts)?;
        pieces.into_iter().flatten().try_for_each(|bytes| writer.append(bytes))?;
        Ok(writer)
    }

    /// Opens what [`Self::save`] wrote. This reads all of it once, for its checksum.
    pub fn open(path: &Path) -> Result<Self> {
        Self::read(&ModelFile::open(path)?).with_context(|| format!("the saved base {}", path.display()))
    }

    fn read(file: &ModelFile) -> Result<Self> {
        let (metadata, tensor) = (&file.metadata, |name| file.tensor(name).with_context(|| format!("it lacks {name}")));
        let version: u32 = metadata.required("base.version")?;
        ensure!(version == VERSION, "it has version {version}, and this program reads {VERSION}; save it again");
        let checksum = tensor("checksum")?;
        let found = format!("{:032x}", xxh3_128(&checksum.shard.map()[..checksum.extent.start]));
        ensure!(found.as_bytes() == checksum.bytes(), "it is damaged: its checksum does not match; save it again");

        let origin: Origin = serde_json::from_str(metadata.required("base.origin")?)?;
        let (context, skipped) = (metadata.required("base.context")?, metadata.required("base.skipped")?);
        let chunking = Chunking { context, stride: metadata.optional("base.stride")?, skipped, limit: None };
        let ids: Vec<u32> = bytemuck::pod_collect_to_vec(tensor("tokens")?.bytes());
        let passage = Passage::new(&ids, chunking, tensor("states")?.dim(2))?;
        let matrix =
            Matrix { scale: file.tensor("output.scale").cloned(), ..Matrix::of(tensor("output.weight")?.clone()) };
        passage.check_range(matrix.outputs())?;
        let bias = file.tensor("output.bias");
        let fits = matrix.inputs() > 0
            && origin.bos.is_none_or(|bos| (bos as usize) < matrix.outputs())
            && bias.is_none_or(|bias| bias.elements() == matrix.outputs())
            && matrix.scale.as_ref().is_none_or(|scale| scale.elements() == 1);
        ensure!(fits, "the parts of its head do not fit each other");
        let bias = bias.map(|bias| Constant::Tensor(bias.clone(), RowRuns::of(0..bias.elements())));
        let rows = |name, width| {
            let own = tensor(name)?;
            let fits = own.kind.id == F32 && own.dims == [width, passage.scored(), passage.chunks()];
            ensure!(fits && own.extent.start.is_multiple_of(4), "its {name} do not fit its tokens and its head");
            Ok(Rows::Mapped(own.clone()))
        };
        let (tallies, states) = (rows("tallies", Tally::WIDTH)?, rows("states", matrix.inputs())?);
        let head = Head { matrix, bias, cap: metadata.optional("base.cap")? };
        Ok(Self { origin, passage, head, tokenizer_keys: tokenizer_keys(metadata), tallies, states, left_out: 0 })
    }
}
