//! Reads a command line against the table, into raw values that settings are made from.
//!
//! llama.cpp's grammar has long names after one dash and values that start with one, which clap cannot tell apart. So
//! each flag is first rewritten as `--name=value`.

use std::ffi::{OsStr, OsString};
use std::fmt::Display;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::str::FromStr;

use anyhow::{Context, Result};
use clap::parser::ValueSource;
use clap::{ArgMatches, ValueEnum};

use super::flag::{Effect, Flag, Takes};
use super::{Subcommand, Usage};

/// A command's arguments, and the environment's defaults. Flags go by [`Flag::name`]; one that the command does not
/// take counts as absent. Every error is a [`Usage`].
pub struct Given {
    command: &'static Subcommand,
    matches: ArgMatches,
    /// The flags without effect, as typed, each once.
    pub ignored: Vec<String>,
    /// What is wrong with the line. Reading goes on after a mistake, so that `--json` can report it.
    pub mistakes: Vec<String>,
}

impl Given {
    /// Fails when clap has an answer of its own, such as the help.
    pub fn read(command: &'static Subcommand, arguments: &[OsString]) -> Result<Self, clap::Error> {
        let mut given = Self { command, matches: ArgMatches::default(), ignored: vec![], mistakes: vec![] };
        let rewritten = given.rewrite(arguments);
        given.matches = command.to_clap().no_binary_name(true).try_get_matches_from(rewritten)?;
        for flag in command.flags().filter(|flag| flag.effect == Effect::Refused) {
            let is_on =
                |variable: &&str| std::env::var(variable).is_ok_and(|value| !["", "0", "false"].contains(&&*value));
            given.mistakes.extend(flag.variable().filter(is_on).map(|variable| refusal(variable, flag)));
        }
        Ok(given)
    }

    fn rewrite(&mut self, arguments: &[OsString]) -> Vec<OsString> {
        let (mut flags, mut positional) = (Vec::<OsString>::new(), Vec::<&OsStr>::new());
        let mut arguments = arguments.iter().map(OsString::as_os_str).peekable();
        while let Some(argument) = arguments.next() {
            if argument == "--" {
                positional.extend(arguments.by_ref());
                break;
            }
            if argument == "-" || !argument.as_bytes().starts_with(b"-") {
                positional.push(argument);
                continue;
            }
            let (name, attached) = split_flag(argument);
            if ["-h", "--help", "--usage", "--version"].contains(&&*name) {
                return vec![name.replace("usage", "help").into()];
            }
            let Some(flag) = self.command.flags().find(|flag| flag.spellings().any(|spelling| spelling == name)) else {
                let known = self.command.flags().flat_map(Flag::spellings).chain(["--help", "--version"]);
                self.mistakes.push(format!("unknown flag {name}{}", suggestion(&name, known)));
                continue;
            };
            let value = attached.or_else(|| match flag.takes {
                Takes::Nothing => None,
                Takes::OneOf(words) => {
                    arguments.next_if(|next: &&OsStr| words.iter().any(|word| next.eq_ignore_ascii_case(word)))
                }
                Takes::Value | Takes::Input | Takes::Report => arguments.next(),
            });
            match (flag.effect, flag.takes, value) {
                (Effect::Refused, ..) => self.mistakes.push(refusal(&name, flag)),
                (_, Takes::Nothing, Some(_)) => self.mistakes.push(format!("{name} takes no value")),
                (_, Takes::Value | Takes::Input | Takes::Report, None) => {
                    self.mistakes.push(format!("{name} needs a value"));
                }
                (Effect::None, ..) if self.ignored.contains(&name) => {}
                (Effect::None, ..) => self.ignored.push(name),
                (Effect::Works, _, None) => flags.push(flag.name().into()),
                (Effect::Works, _, Some(value)) => flags.push([flag.name().as_ref(), value].join(OsStr::new("="))),
            }
        }
        let places = self.command.flags().filter(|flag| flag.is_positional());
        let room: usize = places.map(|flag| if flag.names.ends_with("...") { positional.len() } else { 1 }).sum();
        if let Some(extra) = positional.get(room).filter(|_| self.mistakes.is_empty()) {
            let extra = extra.to_string_lossy();
            self.mistakes.push(format!("unexpected argument {extra}{}", suggestion(&extra, super::command_names())));
        }
        flags.push("--".into());
        flags.extend(positional.into_iter().take(room).map(OsStr::to_owned));
        flags
    }

    /// Whether the command has such a flag, and it works.
    pub fn takes(&self, name: &str) -> bool {
        self.command.flags().any(|flag| flag.name() == name && flag.effect == Effect::Works)
    }

    /// Whether a switch is on.
    pub fn has(&self, name: &str) -> bool {
        matches!(self.matches.try_get_one(name), Ok(Some(true)))
    }

    /// Of two opposite switches, whether `on` was given after `off`.
    pub fn prefers(&self, on: &str, off: &str) -> bool {
        self.has(on) && (!self.has(off) || self.matches.index_of(on) > self.matches.index_of(off))
    }

    /// Whether a flag stands on the command line, rather than in the environment or nowhere.
    pub fn is_typed(&self, name: &str) -> bool {
        self.matches.try_contains_id(name).is_ok() && self.matches.value_source(name) == Some(ValueSource::CommandLine)
    }

    /// Every value of a flag, in order. An empty environment variable counts as unset.
    pub fn all(&self, name: &str) -> Vec<&OsStr> {
        let values = self.matches.try_get_many::<OsString>(name).ok().flatten().into_iter().flatten();
        values.map(OsString::as_os_str).filter(|value| !value.is_empty() || self.is_typed(name)).collect()
    }

    /// Each use of any of these flags, in the order of the command line. A switch has an empty value.
    pub fn in_order<'a>(&self, names: &[&'a str]) -> Vec<(&'a str, &OsStr)> {
        let mut uses = vec![];
        for &name in names {
            let values = if self.has(name) { vec![OsStr::new("")] } else { self.all(name) };
            let places = (!values.is_empty()).then(|| self.matches.indices_of(name)).flatten();
            uses.extend(places.into_iter().flatten().zip(values).map(|(place, value)| (place, name, value)));
        }
        // What the environment gives comes first, so that the command line wins where the last use counts.
        uses.sort_by_key(|&(place, name, _)| (self.is_typed(name), place));
        uses.into_iter().map(|(_, name, value)| (name, value)).collect()
    }

    pub fn path(&self, name: &str) -> Option<PathBuf> {
        self.all(name).pop().map(PathBuf::from)
    }

    pub fn required_path(&self, name: &str) -> Result<PathBuf> {
        self.path(name).with_context(|| Usage(format!("{name} is required")))
    }

    /// The last value of a flag, as `parse` reads it.
    pub fn parse<T>(&self, name: &str, parse: impl FnOnce(&str) -> Result<T>) -> Result<Option<T>> {
        self.all(name).pop().map(|value| self.parse_value(name, value, parse)).transpose()
    }

    pub fn get<T: FromStr<Err: Display>>(&self, name: &str) -> Result<Option<T>> {
        self.parse(name, |text| text.trim().parse().map_err(|error| anyhow::anyhow!("{error}")))
    }

    /// A whole number, for which a negative one means none, as in llama.cpp.
    pub fn count(&self, name: &str) -> Result<Option<usize>> {
        Ok(self.get::<i32>(name)?.and_then(|number| number.try_into().ok()))
    }

    /// The last value of a flag, which must be one of the words in `choices`.
    pub fn choice<T: Clone>(&self, name: &str, choices: &[(&str, T)]) -> Result<Option<T>> {
        self.parse(name, |text| {
            let chosen = choices.iter().find(|(word, _)| word.eq_ignore_ascii_case(text));
            let words = || choices.iter().map(|(word, _)| *word).collect::<Vec<_>>().join(", ");
            chosen.map(|(_, value)| value.clone()).with_context(|| format!("expected one of {}", words()))
        })
    }

    /// The same, with the words of an enumeration.
    pub fn variant<T: ValueEnum>(&self, name: &str) -> Result<Option<T>> {
        let words: Vec<_> = T::value_variants().iter().filter_map(T::to_possible_value).collect();
        let choices = words.iter().map(|word| word.get_name()).zip(T::value_variants().iter().cloned());
        self.choice(name, &choices.collect::<Vec<_>>())
    }

    /// Arguments that give the `wanted` flags their values again, whatever the environment. A secret is left out.
    pub fn words(&self, wanted: impl Fn(&Flag) -> bool) -> Vec<&OsStr> {
        let flags = self.command.flags().filter(|flag| flag.effect == Effect::Works && flag.name() != "--hf-token");
        let names: Vec<_> = flags.filter(|flag| wanted(flag)).map(Flag::name).collect();
        let words = self.in_order(&names).into_iter().flat_map(|(name, value)| {
            [name.starts_with('-').then_some(name.as_ref()), (!self.has(name)).then_some(value)]
        });
        words.flatten().collect()
    }

    /// One value of a flag, as `parse` reads it. An error names where the value came from.
    pub fn parse_value<T>(&self, name: &str, value: &OsStr, parse: impl FnOnce(&str) -> Result<T>) -> Result<T> {
        value.to_str().context("not UTF-8").and_then(parse).with_context(|| {
            let variable = self.command.flags().find(|flag| flag.name() == name).and_then(Flag::variable);
            let source = variable.filter(|_| !self.is_typed(name)).unwrap_or(name);
            Usage(format!("{source} {}", crate::report::shell_word(value)))
        })
    }

    /// The files that the command reads.
    pub fn inputs(&self) -> Vec<PathBuf> {
        let flags = self.command.flags().filter(|flag| flag.takes == Takes::Input);
        flags.flat_map(|flag| self.all(flag.name())).map(PathBuf::from).collect()
    }

    /// The reports that were asked for, each with its flag.
    pub fn reports(&self) -> Vec<(&'static str, PathBuf)> {
        let flags = self.command.flags().filter(|flag| flag.takes == Takes::Report);
        flags.filter_map(|flag| Some((flag.name(), self.path(flag.name())?))).collect()
    }
}

/// A flag's name and, after two dashes, a value joined by `=`. There an underscore also equals a dash.
fn split_flag(argument: &OsStr) -> (String, Option<&OsStr>) {
    if !argument.as_bytes().starts_with(b"--") {
        return (argument.to_string_lossy().into_owned(), None);
    }
    let mut parts = argument.as_bytes().splitn(2, |&byte| byte == b'=');
    (String::from_utf8_lossy(parts.next().unwrap_or_default()).replace('_', "-"), parts.next().map(OsStr::from_bytes))
}

fn refusal(name: &str, flag: &Flag) -> String {
    format!("{name} is not supported: {}", flag.help)
}

/// `; did you mean X?` if one of `known` is near enough, dashes in front aside.
fn suggestion(typed: &str, known: impl Iterator<Item = &'static str>) -> String {
    let typed = typed.trim_start_matches('-');
    let likeness = |name: &str| strsim::jaro_winkler(typed, name.trim_start_matches('-'));
    let nearest = known.map(|name| (likeness(name), name)).max_by(|a, b| a.0.total_cmp(&b.0));
    nearest.filter(|&(likeness, _)| likeness > 0.8).map_or(String::new(), |(_, name)| format!("; did you mean {name}?"))
}
