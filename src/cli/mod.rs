//! The command line: picks the command, reads its flags, runs it, and says how it ended.
//!
//! A command is one file here, with a [`Subcommand`], and one line in [`COMMANDS`]. It turns raw flags into validated
//! settings, calls [`crate::commands`], and reports through its [`Session`].

mod check;
mod compare;
mod completions;
mod diff;
mod doctor;
mod faults;
pub mod flag;
mod gates;
mod given;
mod imatrix;
mod logits;
mod pages;
mod perplexity;
mod quantize;
mod session;
pub mod settings;
mod status;
pub mod table;
mod tasks;
mod work;

use std::ffi::OsString;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use anyhow::{Result, anyhow};

use flag::{Effect, Flag, Group};
pub use given::Given;
pub use session::Session;
pub use status::{Status, Usage};

/// The first runs when no other is named.
pub static COMMANDS: &[&Subcommand] = &[
    &perplexity::COMMAND,
    &check::COMMAND,
    &compare::COMMAND,
    &diff::COMMAND,
    &imatrix::COMMAND,
    &quantize::COMMAND,
    &doctor::COMMAND,
    // One command a line.
    &completions::COMMAND,
];

pub struct Subcommand {
    pub name: &'static str,
    pub about: &'static str,
    /// Besides [`table::COMMON`]. Where two have the same spelling, the first wins.
    pub groups: &'static [&'static Group],
    /// The kind of its error decides the exit status: see [`Status::of`].
    pub run: fn(&Given, &Session) -> Result<()>,
}

impl Subcommand {
    fn groups(&self) -> impl Iterator<Item = &'static Group> + use<> {
        let keeps_work = self.groups.iter().any(|group| group.heading == work::FLAGS.heading);
        self.groups.iter().copied().chain([&table::COMMON]).chain((!keeps_work).then_some(&work::REFUSAL))
    }

    pub fn flags(&self) -> impl Iterator<Item = &'static Flag> + use<> {
        self.groups().flat_map(|group| group.flags)
    }

    fn to_clap(&self) -> clap::Command {
        let mut flags: Vec<_> =
            self.groups().flat_map(|group| group.flags.iter().map(|flag| (flag, group.heading))).collect();
        flags.sort_by_key(|(flag, _)| !flag.prominent);
        let working = flags.iter().filter(|(flag, _)| flag.effect == Effect::Works);
        let standard = |name: &'static str, help, action| {
            clap::Arg::new(name).long(name).help(help).action(action).help_heading(table::COMMON.heading)
        };
        let is_default = self.name == COMMANDS[0].name;
        clap::Command::new("gperplexity")
            .bin_name(if is_default { "gperplexity".into() } else { format!("gperplexity {}", self.name) })
            .version(env!("CARGO_PKG_VERSION"))
            .about(if is_default { overview() } else { self.about.into() })
            .args_override_self(true)
            .disable_help_flag(true)
            .disable_version_flag(true)
            .args(working.map(|(flag, heading)| flag.to_clap(heading)))
            .arg(standard("help", "Print this help", clap::ArgAction::Help).short('h'))
            .arg(standard("version", "Print the version", clap::ArgAction::Version))
            .after_help(
                self.unlisted("Accepted without effect", Effect::None) + &self.unlisted("Refused", Effect::Refused),
            )
    }

    /// A section of the help that only names flags.
    fn unlisted(&self, heading: &str, effect: Effect) -> String {
        let rows = self.flags().filter(|flag| flag.effect == effect);
        let rows: String = rows.map(|flag| format!("  {}\n", flag.names)).collect();
        if rows.is_empty() { rows } else { format!("{heading}:\n{rows}\n") }
    }
}

fn command_names() -> impl Iterator<Item = &'static str> {
    COMMANDS.iter().map(|command| command.name)
}

fn overview() -> String {
    let others = COMMANDS[1..].iter().map(|command| format!("\n  {:12} {}", command.name, command.about));
    format!("{}\n\nOther commands, each with its own --help:{}", COMMANDS[0].about, others.collect::<String>())
}

/// Runs a command line, without the program's name. Setting `interrupted` stops the work. Gives the exit status.
pub fn run(arguments: &[OsString], interrupted: Arc<AtomicBool>) -> u8 {
    let named = COMMANDS.iter().find(|command| arguments.first().is_some_and(|first| first == command.name));
    let (command, arguments) = named.map_or((COMMANDS[0], arguments), |command| (*command, &arguments[1..]));
    let given = match Given::read(command, arguments) {
        Ok(given) => given,
        Err(answer) if answer.use_stderr() => return answer.print().map_or(Status::Error, |()| Status::Usage) as u8,
        Err(answer) => return answer.print().map_or(Status::Error, |()| Status::Ok) as u8,
    };
    let mut session = Session::new(command.name, interrupted);
    let work = || session.prepare(&given).and_then(|()| (command.run)(&given, &session));
    let outcome =
        catch_unwind(AssertUnwindSafe(work)).unwrap_or_else(|_| Err(anyhow!("a bug in gperplexity ended the run")));
    session.finish(outcome)
}
