//! How a command ended: the exit status, and `status` in the JSON.

use super::gates::Exceeded;
use crate::commands::Cancelled;
use crate::commands::work::Suspect;
use crate::diagnose::Fault;
use crate::placement::NoSuchDevice;

/// The command line is wrong. As an error, or as the context of one, it gives [`Status::Usage`].
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct Usage(pub String);

#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Status {
    /// A trustworthy result.
    Ok = 0,
    /// Bad input, or a failed read or write.
    Error = 1,
    Usage = 2,
    /// Non-finite values or damaged weights.
    Fault = 3,
    /// A sound result is beyond a gate.
    Threshold = 4,
    Interrupted = 130,
}

impl Status {
    pub fn of(error: &anyhow::Error) -> Self {
        match error {
            _ if error.is::<Usage>() || error.is::<NoSuchDevice>() => Self::Usage,
            _ if error.is::<Cancelled>() => Self::Interrupted,
            _ if error.is::<Fault>() || error.is::<Suspect>() => Self::Fault,
            _ if error.is::<Exceeded>() => Self::Threshold,
            _ => Self::Error,
        }
    }
}
