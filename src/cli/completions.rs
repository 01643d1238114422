//! `completions`: prints a shell's completion script, made from the table of flags.

use anyhow::{Context, Result};
use clap_complete::Shell;

use super::flag::{Group, value};
use super::{COMMANDS, Given, Session, Subcommand, Usage};

pub static COMMAND: Subcommand = Subcommand {
    name: "completions",
    about: "Prints the completion script for a shell",
    groups: &[&Group { heading: "Shell", flags: &[value("SHELL", "", "bash, zsh, fish, elvish or powershell")] }],
    run,
};

fn run(given: &Given, session: &Session) -> Result<()> {
    let shell: Shell = given.variant("SHELL")?.context(Usage("name a shell, such as bash, zsh or fish".into()))?;
    let others = COMMANDS[1..]
        .iter()
        .map(|command| command.to_clap().name(command.name).bin_name(clap::builder::Resettable::Reset));
    let mut all = COMMANDS[0].to_clap().disable_help_subcommand(true).subcommands(others);
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut all, "gperplexity", &mut script);
    session.console.print(&String::from_utf8(script)?)
}
