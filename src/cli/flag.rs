//! What the table says of one flag, and how clap gets to know it.

use clap::builder::{FalseyValueParser, ValueParser};
use clap::{Arg, ArgAction, ValueHint};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Takes {
    Nothing,
    Value,
    /// The next argument if it is one of these words, in any case: the flag once had no value.
    OneOf(&'static [&'static str]),
    /// A file that the command reads.
    Input,
    /// A report that the command writes. It is checked before the command starts.
    Report,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Effect {
    Works,
    /// Accepted, and listed once.
    None,
    /// It would change the result, and we do not implement it. The help text says what to do instead.
    Refused,
}

#[derive(Clone, Copy, Debug)]
pub struct Flag {
    /// Every spelling, between spaces. An argument without a flag has one name, with no dash.
    pub names: &'static str,
    pub takes: Takes,
    pub value_name: &'static str,
    pub help: &'static str,
    /// The environment variables that give its default, between spaces.
    variables: &'static str,
    pub effect: Effect,
    /// One of the dozen that the help shows first.
    pub prominent: bool,
}

/// Flags that commands take together, under one heading of the help.
pub struct Group {
    pub heading: &'static str,
    pub flags: &'static [Flag],
}

pub const fn switch(names: &'static str, help: &'static str) -> Flag {
    Flag { names, takes: Takes::Nothing, value_name: "", help, variables: "", effect: Effect::Works, prominent: false }
}

pub const fn value(names: &'static str, value_name: &'static str, help: &'static str) -> Flag {
    Flag { takes: Takes::Value, value_name, ..switch(names, help) }
}

pub const fn input(names: &'static str, help: &'static str) -> Flag {
    Flag { takes: Takes::Input, ..value(names, "FILE", help) }
}

pub const fn report(names: &'static str, help: &'static str) -> Flag {
    Flag { takes: Takes::Report, ..value(names, "FILE", help) }
}

/// Unrelated flags may share such a row.
pub const fn ignored(names: &'static str, takes: Takes) -> Flag {
    Flag { takes, effect: Effect::None, ..switch(names, "") }
}

pub const fn refused(names: &'static str, reason: &'static str) -> Flag {
    Flag { effect: Effect::Refused, ..switch(names, reason) }
}

impl Flag {
    pub const fn env(self, variables: &'static str) -> Self {
        Self { variables, ..self }
    }

    /// The first of its variables that is set, or else the first.
    pub fn variable(&self) -> Option<&'static str> {
        let mut names = self.variables.split_whitespace();
        names.clone().find(|name| std::env::var_os(name).is_some_and(|value| !value.is_empty())).or(names.next())
    }

    pub const fn prominent(self) -> Self {
        Self { prominent: true, ..self }
    }

    pub fn spellings(&self) -> impl Iterator<Item = &'static str> + use<> {
        self.names.split_whitespace()
    }

    /// What code and messages call it: its first spelling with two dashes.
    pub fn name(&self) -> &'static str {
        self.spellings().find(|name| name.starts_with("--")).unwrap_or(self.names)
    }

    /// An argument without a flag. A name that ends in `...` takes all that remain.
    pub fn is_positional(&self) -> bool {
        !self.names.starts_with('-')
    }

    pub(super) fn to_clap(self, heading: &'static str) -> Arg {
        let name = self.name();
        let is_file = matches!(self.takes, Takes::Input | Takes::Report);
        let with_value = |arg: Arg| {
            arg.value_parser(ValueParser::os_string()).value_hint(if is_file {
                ValueHint::FilePath
            } else {
                ValueHint::Other
            })
        };
        let mut arg = Arg::new(name).help(self.help);
        if self.is_positional() {
            let single = name.strip_suffix("...");
            let action = if single.is_some() { ArgAction::Append } else { ArgAction::Set };
            return with_value(arg.value_name(single.unwrap_or(name)).action(action));
        }
        // clap knows no long names after one dash, so the help text has to mention those.
        let mut others = vec![];
        for spelling in self.spellings().filter(|&spelling| spelling != name) {
            match spelling.as_bytes() {
                &[b'-', letter] => arg = arg.short(char::from(letter)),
                _ => others.push(spelling),
            }
        }
        if !others.is_empty() {
            arg = arg.help(format!("{} [also {}]", self.help, others.join(", ")));
        }
        arg = arg.long(&name[2..]).env(self.variable()).hide_env_values(true);
        arg = arg.help_heading(if self.prominent { "Main options" } else { heading });
        match self.takes {
            Takes::Nothing => arg.action(ArgAction::SetTrue).value_parser(FalseyValueParser::new()),
            _ => with_value(arg.value_name(self.value_name).action(ArgAction::Append)),
        }
    }
}
