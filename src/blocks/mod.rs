//! The blocks that architectures are made of. Each reads its keys and tensors, and appends its steps to a program.

mod attention;
mod builder;
mod cache;
pub mod delta_net;
mod ends;
mod ffn;
pub mod mla;
mod moe;
mod options;
mod rope;
pub mod short_conv;
mod source;

pub use attention::Attention;
pub use builder::{Builder, Sink};
pub use ends::{embed, head};
pub use ffn::Ffn;
pub use moe::Moe;
pub use options::{Options, RopeOverrides, RopeScaling};
pub use rope::Rotation;
pub use source::{Linear, Source};
