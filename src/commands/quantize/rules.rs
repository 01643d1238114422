//! Rules that give tensors a type by their name, and what each of them took.

use std::collections::BTreeMap;

use anyhow::{Context, Result, anyhow, ensure};
use fancy_regex::Regex;
use serde::Serialize;

use super::{ChosenBy, Plan, Planned};
use crate::placement::layer_of;
use crate::quant::{WeightType, encode};

const MAX_PATTERN_BYTES: usize = 1 << 16;

#[derive(Clone, Debug)]
pub struct Rule {
    /// As the user wrote it.
    pub text: String,
    pub kind: &'static WeightType,
    /// Searched for anywhere in a name.
    pattern: Regex,
}

/// A type that has an encoder, by its name in any case.
pub fn writable_type(name: &str) -> Result<&'static WeightType> {
    let known = || encode::writable().collect::<Vec<_>>().join(", ");
    let kind = WeightType::by_name(name.trim()).with_context(|| format!("{name:?} is no type; try {}", known()))?;
    encode::check_writable(kind).map(|()| kind)
}

impl Rule {
    pub fn new(text: String, pattern: &str, kind: &'static WeightType) -> Result<Self> {
        let length = pattern.len();
        ensure!(length <= MAX_PATTERN_BYTES, "a pattern has {length} bytes; the limit is {MAX_PATTERN_BYTES}");
        let pattern = Regex::new(pattern).map_err(|cause| anyhow!("the pattern {pattern:?} is bad: {cause}"))?;
        Ok(Self { text, kind, pattern })
    }

    /// `PATTERN=TYPE`. As in llama.cpp, capitals in the pattern also match small letters.
    pub fn parse(text: &str) -> Result<Self> {
        let parts = text.rsplit_once('=').filter(|(pattern, _)| !pattern.is_empty());
        let (pattern, kind) = parts.with_context(|| format!("the rule {text:?} is not PATTERN=TYPE"))?;
        // What follows a backslash is left alone: in small letters, `\D` would mean its opposite.
        let before = std::iter::once(' ').chain(pattern.chars());
        let lower = pattern.chars().zip(before).map(|(own, before)| match before {
            '\\' => own,
            _ => own.to_ascii_lowercase(),
        });
        Self::new(text.into(), &lower.collect::<String>(), writable_type(kind)?)
    }

    pub(super) fn matches(&self, name: &str) -> Result<bool> {
        self.pattern.is_match(name).with_context(|| format!("the rule {:?}", self.text))
    }
}

#[derive(Clone, Debug, Serialize)]
pub struct RuleSummary {
    pub rule: String,
    pub tensors: usize,
    /// In the new file.
    pub bytes: usize,
    /// How many tensors it took under each name, without the layer.
    pub roles: BTreeMap<String, usize>,
    pub why_none: Option<String>,
}

impl Plan {
    /// What each rule took.
    pub fn explain_rules(&self) -> Result<Vec<RuleSummary>> {
        let explain = |(index, rule): (usize, &Rule)| {
            let own: Vec<_> = self.tensors.iter().filter(|own| own.chosen_by == ChosenBy::Rule(index)).collect();
            let mut roles = BTreeMap::new();
            for Planned { name, .. } in &own {
                let role = layer_of(name).and_then(|_| name.splitn(3, '.').nth(2)).unwrap_or(name);
                *roles.entry(role.trim_end_matches(".weight").to_owned()).or_default() += 1;
            }
            let (tensors, bytes) = (own.len(), own.iter().map(|own| own.size()).sum());
            let why_none = own.is_empty().then(|| self.why_none(rule)).transpose()?;
            Ok(RuleSummary { rule: rule.text.clone(), tensors, bytes, roles, why_none })
        };
        self.settings.rules.iter().enumerate().map(explain).collect()
    }

    fn why_none(&self, rule: &Rule) -> Result<String> {
        if !self.settings.recipe.base().is_some_and(WeightType::is_quantized) {
            return Ok(format!("the recipe {} leaves no choice to rules", self.settings.recipe.name));
        }
        let mut exempt = None;
        for tensor in &self.tensors {
            match tensor.chosen_by {
                _ if !rule.matches(&tensor.name)? => {}
                ChosenBy::Rule(earlier) => {
                    let earlier = &self.settings.rules[earlier].text;
                    return Ok(format!("the earlier rule '{earlier}' took what it matches, and the first match wins"));
                }
                ChosenBy::Option(option) => return Ok(format!("{option} decides {}", tensor.name)),
                ChosenBy::Exemption | ChosenBy::Recipe => exempt = exempt.or(Some(&tensor.name)),
            }
        }
        let example = self.tensors.iter().rfind(|tensor| tensor.chosen_by != ChosenBy::Exemption);
        Ok(match exempt {
            Some(name) => format!("what it matches is never quantized, such as {name}"),
            None => format!("no tensor's name matches; names look like {:?}", example.map_or("", |own| &own.name)),
        })
    }
}
