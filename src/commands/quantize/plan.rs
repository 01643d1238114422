//! Gives every tensor its name, place and type in the new file, from the header alone.
//!
//! From the strongest: exemptions, the options for single tensors, the first matching rule, `pure`, the recipe.

use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};

use super::recipe::{Role, Traits};
use super::{Settings, fitting_type, is_quantizable};
use crate::gguf::{Metadata, ModelFile, Tensor, TensorLayout};
use crate::placement::layer_of;
use crate::quant::{WeightType, encode};

const EMBEDDINGS: &str = "token_embd.weight";
const PER_LAYER_EMBEDDINGS: &str = "per_layer_token_embd.weight";
const OUTPUT: &str = "output.weight";

#[derive(Clone, Debug)]
pub struct Plan {
    pub model: ModelFile,
    pub settings: Settings,
    /// The new file's keys, without those of a split.
    pub metadata: Metadata,
    /// In the order in which they are written.
    pub tensors: Vec<Planned>,
}

#[derive(Clone, Debug)]
pub struct Planned {
    pub source: Arc<Tensor>,
    /// It differs from the source's after layers were pruned.
    pub name: String,
    pub kind: &'static WeightType,
    /// The type that was chosen first, if the rows do not fit its blocks.
    pub instead_of: Option<&'static WeightType>,
    pub chosen_by: ChosenBy,
    /// The index of its file.
    pub shard: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ChosenBy {
    /// It is never quantized.
    Exemption,
    Option(&'static str),
    /// The index among [`Settings::rules`].
    Rule(usize),
    Recipe,
}

impl Planned {
    pub fn size(&self) -> usize {
        self.kind.tensor_bytes(self.source.rows(), self.source.columns())
    }

    pub fn is_converted(&self) -> bool {
        self.kind != self.source.kind
    }

    pub fn layout(&self) -> TensorLayout {
        TensorLayout { name: self.name.clone(), dims: self.source.dims.clone(), kind: self.kind }
    }

    /// The embeddings and the output, for which an imatrix usually has no entry.
    pub fn is_outer(&self) -> bool {
        [EMBEDDINGS, PER_LAYER_EMBEDDINGS, OUTPUT].contains(&&*self.name)
    }
}

impl Plan {
    pub fn new(model: &ModelFile, settings: &Settings) -> Result<Self> {
        let architecture: &str = model.metadata.required("general.architecture")?;
        let traits = Traits::read(&model.metadata, architecture, settings.importance.is_some() || settings.calibrated)?;
        let (pruned, layers) = (&settings.pruned_layers, traits.layers);
        if let Some(last) = pruned.last() {
            ensure!(*last < layers, "layer {last} cannot be pruned: the model has {layers}, counted from 0");
            ensure!(pruned.len() < layers, "pruning would leave no layer");
        }
        let shards = if settings.keep_split { model.shard_paths() } else { &[] };
        let place = |source: &Arc<Tensor>| {
            let name = match layer_of(&source.name).zip(source.name.splitn(3, '.').nth(2)) {
                Some((layer, _)) if pruned.contains(&layer) => return None,
                Some((layer, rest)) => format!("blk.{}.{rest}", layer - pruned.range(..layer).count()),
                None => source.name.clone(),
            };
            let shard = shards.partition_point(|path| path.as_path() < source.shard.path());
            let (source, kind) = (source.clone(), source.kind);
            Some(Planned { source, name, kind, instead_of: None, chosen_by: ChosenBy::Exemption, shard })
        };
        let mut tensors: Vec<_> = model.tensors().iter().filter_map(place).collect();
        tensors.sort_by_cached_key(|tensor| (tensor.shard, layer_of(&tensor.name), tensor.name.clone()));
        let mut chooser = Chooser {
            values: tensors.iter().filter(|tensor| is_value(&tensor.name)).count(),
            is_tied: model.tensor(OUTPUT).is_none(),
            values_seen: 0,
            downs_seen: 0,
            architecture,
            settings,
            traits,
        };
        for tensor in &mut tensors {
            chooser.choose(tensor).with_context(|| format!("tensor {}", tensor.name))?;
        }
        let metadata = super::keys::of(&model.metadata, settings, architecture, layers)?;
        Ok(Self { model: model.clone(), settings: settings.clone(), metadata, tensors })
    }

    /// The imatrix's mean squares for a tensor, one matrix after another.
    pub fn importance(&self, tensor: &Planned) -> Option<Vec<f32>> {
        let importance = self.settings.importance.as_ref()?.imatrix.importance(&tensor.source.name);
        importance.filter(|values| values.len() == tensor.source.columns() * tensor.source.dim(2))
    }

    /// Whether the imatrix has an entry for a tensor.
    pub fn is_weighted(&self, tensor: &Planned) -> bool {
        self.entry_length(tensor) == Some(tensor.source.columns() * tensor.source.dim(2))
    }

    fn entry_length(&self, tensor: &Planned) -> Option<usize> {
        Some(self.settings.importance.as_ref()?.imatrix.entries.get(&tensor.source.name)?.sums.len())
    }

    /// Fails for whatever would stop [`Self::write`] and shows in the header.
    pub fn check(&self) -> Result<()> {
        let settings = &self.settings;
        for tensor in self.tensors.iter().filter(|tensor| tensor.is_converted()) {
            let Planned { name, kind, source, .. } = tensor;
            encode::check_writable(kind)?;
            ensure!(
                settings.allow_requantize || !source.kind.is_quantized(),
                "{name} is already {}, and its error would add to that of {}; start from a float model, or give \
                 --allow-requantize",
                source.kind.name,
                kind.name
            );
            let needs_entry = kind.name == "IQ2_KT" || (kind.name, settings.recipe.name) == ("Q2_K", "Q2_K_S");
            match self.entry_length(tensor) {
                Some(length) if !self.is_weighted(tensor) && name != EMBEDDINGS => bail!(
                    "the imatrix has {length} values for {name}, which has {} columns in {} matrices: it is of \
                     another model",
                    source.columns(),
                    source.dim(2)
                ),
                None if needs_entry && !tensor.is_outer() && !settings.ignore_imatrix_rules && !settings.calibrated => {
                    bail!(
                        "{name} has no imatrix entry, without which {} is of little use; give --imatrix, or \
                     --ignore-imatrix-rules",
                        kind.name
                    )
                }
                _ => {}
            }
        }
        Ok(())
    }
}

fn is_value(name: &str) -> bool {
    ["attn_v.weight", "attn_qkv.weight", "attn_qkv_gate.weight", "attn_kv_b.weight"]
        .iter()
        .any(|end| name.contains(end))
}

/// Takes the tensors in order, since recipes count them.
struct Chooser<'a> {
    settings: &'a Settings,
    architecture: &'a str,
    traits: Traits,
    is_tied: bool,
    values: usize,
    /// As in llama.cpp, a tensor that a rule takes is not counted.
    values_seen: usize,
    downs_seen: usize,
}

impl Chooser<'_> {
    fn choose(&mut self, tensor: &mut Planned) -> Result<()> {
        let (settings, name, columns) = (self.settings, &*tensor.name, tensor.source.columns());
        let Some(base) = settings.recipe.base() else { return Ok(()) };
        let mut rule = None;
        for (index, own) in settings.rules.iter().enumerate().filter(|_| base.is_quantized()) {
            if own.matches(name)? {
                rule = Some((own.kind, ChosenBy::Rule(index)));
                break;
            }
        }
        let embeddings = ("--token-embedding-type", settings.embedding_type);
        let (option, forced) = match name {
            OUTPUT if settings.leave_output => ("--leave-output-tensor", Some(tensor.source.kind)),
            _ if name.ends_with("ffn_gate_inp.weight") => ("--ffn-gate-inp-type", settings.router_type),
            _ if !is_quantizable(&tensor.source, self.architecture) => return Ok(()),
            OUTPUT => ("--output-tensor-type", settings.output_type),
            EMBEDDINGS => embeddings,
            PER_LAYER_EMBEDDINGS if settings.per_layer_embedding_type.is_none() && rule.is_none() => embeddings,
            PER_LAYER_EMBEDDINGS => ("--per-layer-token-embedding-type", settings.per_layer_embedding_type),
            _ => ("", None),
        };
        if let Some(kind) = forced {
            let fits = columns.is_multiple_of(kind.block);
            ensure!(
                fits,
                "{option} asks for {}, whose blocks of {} do not fit {columns} columns",
                kind.name,
                kind.block
            );
            (tensor.kind, tensor.chosen_by) = (kind, ChosenBy::Option(option));
        } else if is_quantizable(&tensor.source, self.architecture) {
            let (wanted, chosen_by) = match rule {
                Some(rule) => rule,
                None if settings.pure || !base.is_quantized() => (base, ChosenBy::Recipe),
                None => match (self.role(tensor), settings.output_type) {
                    (Role::Output, Some(kind)) => (kind, ChosenBy::Option("--output-tensor-type")),
                    (role, _) => {
                        (settings.recipe.departure(role, columns, &self.traits).unwrap_or(base), ChosenBy::Recipe)
                    }
                },
            };
            (tensor.kind, tensor.chosen_by) = (fitting_type(wanted, columns), chosen_by);
            tensor.instead_of = Some(wanted).filter(|&wanted| wanted != tensor.kind);
        }
        Ok(())
    }

    fn role(&mut self, tensor: &Planned) -> Role {
        let next = |seen: &mut usize| std::mem::replace(seen, *seen + 1);
        match &*tensor.name {
            name if name == OUTPUT || self.is_tied && tensor.is_outer() => Role::Output,
            name if is_value(name) => Role::Value { index: next(&mut self.values_seen), count: self.values },
            name if name.contains("attn_k.weight") => Role::Key,
            name if name.contains("attn_output.weight") => Role::AttentionOutput,
            name if name.contains("ffn_down") => {
                let counted = next(&mut self.downs_seen);
                Role::Down { layer: layer_of(name).filter(|_| self.traits.experts > 1).unwrap_or(counted) }
            }
            _ => Role::Other,
        }
    }
}
