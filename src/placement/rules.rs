//! `-ot` rules: reading them, finding the first that takes a tensor, and explaining what each did.

use std::collections::{BTreeSet, HashMap};

use anyhow::{Context, Result, ensure};
use fancy_regex::Regex;

use super::summary::RuleSummary;
use crate::gguf::ModelFile;

const MAX_PATTERN_BYTES: usize = 1 << 16;
const EXPERTS: &str = r"\.ffn_(up|down|gate|gate_up)_(ch|)exps";

#[derive(Clone, Debug)]
pub struct Rule {
    /// As the user wrote it.
    text: String,
    /// Searched for anywhere in a tensor's name.
    pattern: Regex,
    /// Only layers below this one are taken.
    layers: Option<usize>,
    pub(super) device: String,
}

impl Rule {
    /// Reads the value of one `-ot`: `PATTERN=DEVICE`, any number of times, with commas between.
    pub fn parse_list(text: &str) -> Result<Vec<Self>> {
        let pieces = text.split(',').map(str::trim).filter(|piece| !piece.is_empty());
        let rules = pieces.map(Self::parse).collect::<Result<Vec<_>>>()?;
        ensure!(!rules.is_empty(), "no rule is given; write PATTERN=DEVICE");
        Ok(rules)
    }

    fn parse(text: &str) -> Result<Self> {
        ensure!(text.len() <= MAX_PATTERN_BYTES, "a rule has {} bytes; the limit is {MAX_PATTERN_BYTES}", text.len());
        let (pattern, device) = text.split_once('=').with_context(|| {
            format!("the rule {text:?} is not PATTERN=DEVICE (every comma ends a rule, also one within braces)")
        })?;
        let pattern =
            Regex::new(pattern).map_err(|cause| anyhow::anyhow!("the pattern {pattern:?} is bad: {cause}"))?;
        Ok(Self { text: text.to_owned(), pattern, layers: None, device: device.trim().to_owned() })
    }

    /// `-cmoe`, or `-ncmoe` with its number of layers.
    pub fn cpu_moe(layers: Option<usize>) -> Self {
        let text = layers.map_or("--cpu-moe".to_owned(), |layers| format!("--n-cpu-moe {layers}"));
        Self { text, pattern: Regex::new(EXPERTS).expect("a valid pattern"), layers, device: "CPU".to_owned() }
    }

    /// `-ncffn`: the dense feed-forward weights of the first `layers` layers.
    pub fn cpu_ffn(layers: usize) -> Self {
        let pattern = Regex::new(r"\.ffn_(up|down|gate)\.").expect("a valid pattern");
        Self { text: format!("--n-cpu-ffn {layers}"), pattern, layers: Some(layers), device: "CPU".to_owned() }
    }

    pub(super) fn text(&self) -> &str {
        &self.text
    }

    fn matches(&self, name: &str) -> Result<bool> {
        let in_range = self.layers.is_none_or(|end| layer_of(name).is_some_and(|layer| layer < end));
        Ok(in_range && self.pattern.is_match(name).with_context(|| format!("the rule {:?}", self.text))?)
    }
}

/// The `N` of `blk.N.…`.
pub fn layer_of(name: &str) -> Option<usize> {
    name.strip_prefix("blk.")?.split_once('.')?.0.parse().ok()
}

/// For each name that a rule matches, the index of the first such rule.
pub(super) fn first_matches<'a>(
    rules: &[Rule],
    names: impl Iterator<Item = &'a str>,
) -> Result<HashMap<String, usize>> {
    let mut taken = HashMap::new();
    for name in names.collect::<BTreeSet<_>>() {
        for (index, rule) in rules.iter().enumerate() {
            if rule.matches(name)? {
                taken.insert(name.to_owned(), index);
                break;
            }
        }
    }
    Ok(taken)
}

pub(super) fn explain(rules: &[Rule], taken: &HashMap<String, usize>, file: &ModelFile) -> Result<Vec<RuleSummary>> {
    let explain = |(index, rule): (usize, &Rule)| {
        let own: Vec<_> = file.tensors().iter().filter(|tensor| taken.get(&tensor.name) == Some(&index)).collect();
        Ok(RuleSummary {
            rule: rule.text.clone(),
            device: rule.device.clone(),
            tensors: own.len(),
            bytes: own.iter().map(|tensor| tensor.size()).sum(),
            layers: own.iter().filter_map(|tensor| layer_of(&tensor.name)).collect(),
            why_none: own.is_empty().then(|| why_none(rule, rules, taken, file)).transpose()?,
        })
    };
    rules.iter().enumerate().map(explain).collect()
}

fn why_none(rule: &Rule, rules: &[Rule], taken: &HashMap<String, usize>, file: &ModelFile) -> Result<String> {
    let names = || file.tensors().iter().map(|tensor| tensor.name.as_str());
    for name in names() {
        if rule.matches(name)? {
            let earlier = &rules[taken[name]].text;
            return Ok(format!("the earlier rule '{earlier}' took what it matches, and the first match wins"));
        }
    }
    let pattern = rule.pattern.as_str();
    let would_match = |changed: &str| {
        Regex::new(changed).is_ok_and(|regex| names().any(|name| regex.is_match(name).unwrap_or(false)))
    };
    let any_layer = regex::Regex::new(r"\d+")?.replace_all(pattern, r"\d+");
    let layers = names().filter_map(layer_of).max().map_or(0, |last| last + 1);
    Ok(if pattern.contains("exps") && !names().any(|name| name.contains("exps")) {
        "this model has no routed experts".to_owned()
    } else if let Some(end) = rule.layers {
        format!("no layer below {end} has such weights")
    } else if would_match(&format!("(?i){pattern}")) {
        "patterns are case-sensitive".to_owned()
    } else if would_match(&pattern.replace(r"\\", r"\")) {
        "its backslashes are doubled".to_owned()
    } else if would_match(&pattern.replace([' ', '"', '\''], "")) {
        "it holds a space or a quotation mark".to_owned()
    } else if would_match(&any_layer) {
        format!("the layers that it names have no such tensor (the model has {layers}, counted from 0)")
    } else {
        let example = names().find(|name| layer_of(name).is_some()).or(names().next()).unwrap_or_default();
        format!("no tensor's name matches; names look like {example:?}")
    })
}
