//! Reports what the checks of a run found, and makes the command that replays a failing chunk alone.

use std::ffi::{OsStr, OsString};

use anyhow::Result;
use serde_json::{Value, json};

use super::flag::Flag;
use super::{Given, Session, settings, table};
use crate::commands::RunReport;
use crate::diagnose::Fault;
use crate::report::shell_word;

/// The arguments that decide what is computed for a chunk, and where. None if the command has no chunks of a text.
pub(super) fn replay_arguments(given: &Given) -> Option<Vec<OsString>> {
    let has_tasks = table::TASKS.flags.iter().any(|flag| given.has(flag.name()));
    let groups = [&table::TEXT, &table::MODEL, &table::DEVICES];
    let is_kept = |flag: &Flag| match flag.name() {
        "--chunks" | "--first-chunk" => false,
        name => name == "--ppl-stride" || groups.iter().any(|group| group.flags.iter().any(|own| own.name() == name)),
    };
    (!has_tasks && settings::optional_text(given).is_some())
        .then(|| given.words(is_kept).into_iter().map(OsStr::to_owned).collect())
}

fn replay_command(fault: &Fault, arguments: &[OsString]) -> Option<String> {
    let chunk = fault.chunk?.to_string();
    let device = fault.device.iter().filter(|_| fault.one_of_many).flat_map(|device| ["--device", device]);
    let start = ["gperplexity".as_ref(), "--model".as_ref(), fault.model.as_os_str()];
    let end = device.chain(["--first-chunk", &chunk, "--chunks", "1"]).map(OsStr::new);
    let words = start.into_iter().chain(arguments.iter().map(OsString::as_os_str)).chain(end);
    Some(words.map(shell_word).collect::<Vec<_>>().join(" "))
}

impl Session {
    /// Later runs of a command add to the list of overflows.
    pub(super) fn report_checks(&self, report: &RunReport) -> Result<()> {
        self.json.update("fault", |_| {});
        self.json.set("findings", &report.findings);
        self.json.update("f16_overflows", |all| {
            let earlier = all.as_array().into_iter().flatten().cloned();
            *all = Value::Array(earlier.chain(report.overflows.iter().map(|overflow| json!(overflow))).collect());
        });
        let Some((file, trace)) = self.report("--trace").zip(report.trace.as_ref()) else { return Ok(()) };
        file.write(|out| Ok(writeln!(out, "{}", serde_json::to_string_pretty(trace)?)?))
    }

    /// Puts a fault in the JSON, and gives the message for any error.
    pub(super) fn explain(&self, error: &anyhow::Error) -> String {
        let Some(fault) = error.downcast_ref::<Fault>() else { return format!("{error:#}") };
        // A plain run's default is not that of a run which measures KL divergence.
        let is_fine = self.json.document()["settings"]["precision"] == "fine";
        let command = self.replay.clone().and_then(|mut arguments| {
            if is_fine && !arguments.contains(&"--precision".into()) {
                arguments.extend(["--precision", "fine"].map(OsString::from));
            }
            replay_command(fault, &arguments)
        });
        self.json.set("fault", fault);
        self.json.set("replay", &command);
        fault.bad_chunks.iter().for_each(|chunks| self.json.set("bad_chunks", chunks));
        let replay =
            command.map_or(String::new(), |command| format!("\n\nThis replays that chunk alone:\n  {command}"));
        format!("{error:#}{replay}")
    }
}
