//! Rounds one matrix so that its product changes least on given inputs: GPTQ, in the form that needs no inverse.
//!
//! With inputs `X`, their Hessian `XᵀX = UᵀU`, and a drift `E` of the outputs that earlier rounding has caused, a row
//! `w` that is stored as `q` leaves the loss
//!
//! ```text
//! |X (w - q) + E|² = |U (w - q) + z|² + a constant,    where z = U⁻ᵀ XᵀE
//! ```
//!
//! `U` is upper triangular, so columns are rounded from the last to the first, each making up for those before it. The
//! most important go first, a group at a time, and a group's scale is chosen by the loss that it really leaves.
//!
//! Every matrix here has one *column* for each row of weights.

mod factor;
mod grid;
mod moments;
mod rows;

pub use factor::Factor;
pub use moments::{Gram, Moments, Token};
pub use rows::{Drift, Loss, ROWS_AT_ONCE, Rounding};

pub type Dense = nalgebra::DMatrix<f32>;
