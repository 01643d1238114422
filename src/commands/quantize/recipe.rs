//! Recipes: a base type, and the tensors for which llama.cpp departs from it.

use anyhow::{Result, bail};

use super::tensors::named;
use crate::gguf::Metadata;
use crate::quant::WeightType;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Recipe {
    pub name: &'static str,
    /// What `general.file_type` holds. COPY has none.
    pub number: Option<u32>,
}

/// Those whose types all have an encoder.
const RECIPES: [(&str, u32); 28] = [
    ("F32", 0),
    ("F16", 1),
    ("BF16", 32),
    ("Q4_0", 2),
    ("Q4_1", 3),
    ("Q5_0", 8),
    ("Q5_1", 9),
    ("Q8_0", 7),
    ("Q2_K", 10),
    ("Q2_K_S", 21),
    ("Q3_K_S", 11),
    ("Q3_K_M", 12),
    ("Q3_K_L", 13),
    ("Q4_K_S", 14),
    ("Q4_K_M", 15),
    ("Q5_K_S", 16),
    ("Q5_K_M", 17),
    ("Q6_K", 18),
    ("IQ4_NL", 25),
    ("IQ4_XS", 30),
    ("Q6_0", 135),
    ("IQ3_K", 139),
    ("IQ4_K", 140),
    ("IQ5_K", 141),
    ("IQ4_KSS", 148),
    ("IQ2_KT", 151),
    ("IQ3_KT", 152),
    ("IQ4_KT", 153),
];
const FIRST_OF_IK: u32 = 100;

/// What recipes ask of a model.
pub(super) struct Traits {
    pub layers: usize,
    pub experts: usize,
    /// Query heads for each key head, in the first layer.
    sharing: usize,
    is_70b: bool,
    is_falcon: bool,
    has_imatrix: bool,
}

impl Traits {
    pub fn read(metadata: &Metadata, architecture: &str, has_imatrix: bool) -> Result<Self> {
        let first = |name: &str| {
            let key = format!("{architecture}.{name}");
            let by_layer = metadata.optional::<Vec<usize>>(&key).map(|all| all.and_then(|all| all.first().copied()));
            by_layer.or_else(|_| metadata.optional::<usize>(&key))
        };
        let (layers, heads) = (first("block_count")?.unwrap_or(0), first("attention.head_count")?.unwrap_or(0));
        let sharing = heads.checked_div(first("attention.head_count_kv")?.unwrap_or(heads)).unwrap_or(0);
        let is_70b = matches!((architecture, layers, sharing), ("llama", 80, 2..) | ("qwen2" | "deci" | "olmo", 80, _))
            || (architecture, layers) == ("jais2", 68);
        let (experts, is_falcon) = (first("expert_count")?.unwrap_or(0), architecture == "falcon");
        Ok(Self { layers, experts, sharing, is_70b, is_falcon, has_imatrix })
    }
}

/// What a tensor is to a recipe.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Role {
    /// Also embeddings that are tied to it.
    Output,
    /// The `index`th of `count` value projections.
    Value {
        index: usize,
        count: usize,
    },
    Key,
    AttentionOutput,
    Down {
        layer: usize,
    },
    Other,
}

/// The first and the last eighth, and every third between.
fn gets_more(index: usize, count: usize) -> bool {
    index < count / 8 || index >= 7 * count / 8 || (index - count / 8) % 3 == 2
}

impl Recipe {
    pub fn names() -> impl Iterator<Item = &'static str> {
        RECIPES.iter().map(|&(name, _)| name).chain(["COPY"])
    }

    /// By name in any case, or by number.
    pub fn parse(text: &str) -> Result<Self> {
        let upper = text.to_ascii_uppercase();
        let name = if ["Q3_K", "Q4_K", "Q5_K"].contains(&&*upper) { upper + "_M" } else { upper };
        match RECIPES.iter().find(|(own, number)| *own == name || name.parse() == Ok(*number)) {
            Some(&(name, number)) => Ok(Self { name, number: Some(number) }),
            None if name == "COPY" => Ok(Self { name: "COPY", number: None }),
            None => {
                let is_known = WeightType::by_name(&name).is_some()
                    || ["IQ2_M", "IQ3_XS", "IQ3_M", "IQ3_KL", "MXFP4_MOE"].contains(&&*name);
                let problem = if is_known { "needs a type that can be read but not written" } else { "is no recipe" };
                bail!("{name} {problem}; the recipes are {}", Self::names().collect::<Vec<_>>().join(", "))
            }
        }
    }

    /// The type of most tensors. COPY has none.
    pub fn base(&self) -> Option<&'static WeightType> {
        WeightType::by_name(
            ["_S", "_M", "_L"].iter().find_map(|size| self.name.strip_suffix(size)).unwrap_or(self.name),
        )
    }

    /// The type for a role, if it is not the base type.
    pub(super) fn departure(&self, role: Role, columns: usize, model: &Traits) -> Option<&'static WeightType> {
        let base = self.base()?;
        let name = match role {
            Role::Output if base.name == "Q8_0" || model.is_falcon || !columns.is_multiple_of(base.block) => "Q8_0",
            Role::Output => "Q6_K",
            _ if self.number >= Some(FIRST_OF_IK) => return None,
            Role::Value { .. } | Role::Key if model.experts == 8 => "Q8_0",
            Role::Value { index, count } => match self.value(index, count, model).unwrap_or(base.name) {
                "Q3_K" | "Q4_K" if model.is_70b => "Q5_K",
                name => name,
            },
            Role::AttentionOutput => self.attention_output(model)?,
            Role::Down { layer } => self.down(layer, model)?,
            Role::Key | Role::Other => return None,
        };
        Some(named(name))
    }

    fn value(&self, index: usize, count: usize, model: &Traits) -> Option<&'static str> {
        Some(match self.name {
            "Q2_K" | "Q2_K_S" if model.sharing >= 4 => "Q4_K",
            "Q2_K" => "Q3_K",
            "Q3_K_M" if index >= 2 => "Q4_K",
            "Q3_K_M" | "Q3_K_L" => "Q5_K",
            "IQ4_NL" | "IQ4_XS" if model.sharing >= 4 => "Q5_K",
            "Q4_K_S" if index < 4 => "Q5_K",
            "Q4_K_M" | "Q5_K_M" if gets_more(index, count) => "Q6_K",
            _ => return None,
        })
    }

    fn attention_output(&self, model: &Traits) -> Option<&'static str> {
        Some(match self.name {
            "Q3_K_L" if model.is_falcon => "Q4_K",
            _ if model.is_falcon => return None,
            "Q2_K" | "Q3_K_S" | "Q3_K_M" | "Q4_K_S" | "Q4_K_M" | "IQ4_NL" | "IQ4_XS" if model.experts == 8 => "Q5_K",
            _ if model.experts == 8 => return None,
            "Q2_K" => "Q3_K",
            "Q3_K_M" => "Q4_K",
            "Q3_K_L" => "Q5_K",
            _ => return None,
        })
    }

    fn down(&self, layer: usize, model: &Traits) -> Option<&'static str> {
        let (earliest, early) = (layer < model.layers / 16, layer < model.layers / 8);
        let (more, falcon) = (gets_more(layer, model.layers), model.is_falcon);
        Some(match self.name {
            "Q2_K" => "Q3_K",
            "Q2_K_S" if early => "Q4_K",
            "Q3_K_M" if earliest => "Q5_K",
            "Q3_K_M" if more || !falcon => "Q4_K",
            "Q3_K_L" if falcon => "Q4_K",
            "Q3_K_L" => "Q5_K",
            "Q4_K_S" if early && !falcon => "Q5_K",
            "Q4_K_M" if more && falcon && !earliest => "Q5_K",
            "Q4_K_M" | "Q5_K_M" if more => "Q6_K",
            "IQ4_NL" | "IQ4_XS" if early && !model.has_imatrix => "Q5_K",
            "Q4_0" if early && model.has_imatrix => "Q4_1",
            "Q5_0" if early && model.has_imatrix => "Q5_1",
            _ => return None,
        })
    }
}
