//! Which tensors would gain most from more bits, for the bytes that those cost.
//!
//! A tensor's harm is its estimated KL divergence if a text was run, and otherwise its noise relative to its weights.
//! Another type scales that harm by the ratio of that type's usual noise to the noise that was measured.

use std::collections::BTreeMap;

use serde::Serialize;

use super::{Diff, TensorDiff};
use crate::metrics::budget::{Choice, rules, spend};
use crate::quant::WeightType;

/// Types that both llama.cpp and ik_llama.cpp write, each with the SQNR in dB that it has on usual weights.
const LADDER: [(&str, f64); 8] = [
    ("Q2_K", 10.4),
    ("Q3_K", 16.3),
    ("IQ4_NL", 22.2),
    ("Q4_K", 22.8),
    ("Q5_0", 27.1),
    ("Q5_K", 28.7),
    ("Q6_K", 34.9),
    ("Q8_0", 45.2),
];
/// An importance matrix trades plain SQNR for a better output, so a smaller step may be no gain.
const LEAST_MORE_DB: f64 = 3.0;

#[derive(Clone, Debug, Serialize)]
pub struct Advice {
    /// The best value first.
    pub upgrades: Vec<Upgrade>,
    /// The same as values of `--tensor-type`.
    pub rules: Vec<String>,
}

#[derive(Clone, Debug, Serialize)]
pub struct Upgrade {
    pub name: String,
    pub from: &'static str,
    pub to: &'static str,
    pub extra_bytes: usize,
    /// The share of the quant's whole error that it should remove.
    pub gain: f64,
}

impl Diff {
    /// Upgrades that add at most the share `growth` to the quant's size, or else the one best upgrade.
    pub fn advice(&self, growth: f64) -> Advice {
        let harm = |tensor: &TensorDiff| match self.outputs {
            Some(_) => tensor.effect.map_or(0.0, |effect| effect.estimated_kld),
            None if tensor.error.noise == 0.0 => 0.0,
            None => tensor.error.noise / tensor.error.signal.max(tensor.error.noise),
        };
        let all_harm = self.tensors.iter().map(harm).sum::<f64>().max(f64::MIN_POSITIVE);
        let (types, choices): (Vec<Vec<_>>, Vec<Vec<_>>) =
            self.tensors.iter().map(|tensor| ladder(tensor, harm(tensor) / all_harm).unzip()).unzip();
        let least = spend(&choices, usize::MAX).first().map_or(0, |best| best.extra_bytes);
        let purchases = spend(&choices, least.max((growth * self.total().bytes as f64) as usize));
        let chosen: BTreeMap<_, _> = purchases.iter().map(|purchase| (purchase.tensor, purchase.choice)).collect();
        let upgrade = |(&at, &choice): (&usize, &usize)| {
            let (TensorDiff { name, quant_type, .. }, now, next) =
                (&self.tensors[at], choices[at][0], choices[at][choice]);
            let (extra_bytes, gain) = (next.bytes - now.bytes, now.harm - next.harm);
            Upgrade { name: name.clone(), from: quant_type, to: types[at][choice], extra_bytes, gain }
        };
        let mut upgrades: Vec<_> = chosen.iter().map(upgrade).collect();
        upgrades.sort_by(|a, b| (b.gain / b.extra_bytes as f64).total_cmp(&(a.gain / a.extra_bytes as f64)));
        Advice { upgrades, rules: self.rules(|at| chosen.get(&at).map(|&choice| types[at][choice])) }
    }

    /// A recipe counts the tensors of a role as it goes, and one that a rule takes is not counted, which shifts the
    /// types of the others. So where these differ, they get rules that keep them.
    fn rules(&self, new_type: impl Fn(usize) -> Option<&'static str>) -> Vec<String> {
        let mut roles = BTreeMap::<_, Vec<_>>::new();
        for (at, tensor) in self.tensors.iter().enumerate() {
            roles.entry((tensor.layer.is_some(), &tensor.role)).or_default().push((tensor, new_type(at)));
        }
        let changed = roles.values().filter(|tensors| tensors.iter().any(|(_, to)| to.is_some()));
        rules(changed.flat_map(|tensors| {
            let is_mixed = tensors.iter().any(|(tensor, _)| tensor.quant_type != tensors[0].0.quant_type);
            let kinds = tensors.iter().map(move |(tensor, to)| (tensor, to.or(is_mixed.then_some(tensor.quant_type))));
            kinds.filter_map(|(tensor, kind)| Some((&*tensor.name, kind?)))
        }))
    }
}

/// The tensor as it is, and then in each better type that fits its rows and has no more bits than the base.
fn ladder(tensor: &TensorDiff, harm: f64) -> impl Iterator<Item = (&'static str, Choice)> {
    let better = LADDER.iter().filter_map(move |&(name, sqnr_db)| {
        let kind = WeightType::by_name(name).filter(|kind| tensor.columns.is_multiple_of(kind.block))?;
        let bytes = kind.tensor_bytes(tensor.weights.checked_div(tensor.columns)?, tensor.columns);
        let more_db = sqnr_db - tensor.error.sqnr_db();
        let helps = more_db >= LEAST_MORE_DB && bytes > tensor.bytes && bytes <= tensor.base_bytes;
        helps.then(|| (name, Choice { bytes, harm: harm * 0.1f64.powf(more_db / 10.0) }))
    });
    [(tensor.quant_type, Choice { bytes: tensor.bytes, harm })].into_iter().chain(better)
}
