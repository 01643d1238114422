//! Says why a model gives NaN, and whose fault that is.

pub mod scan;
