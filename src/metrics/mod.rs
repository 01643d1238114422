//! What is measured: how a text becomes samples, and how their losses become a score.

pub mod budget;
pub mod diff;
pub mod divergence;
pub mod error;
pub mod interval;
pub mod perplexity;
pub mod tasks;
