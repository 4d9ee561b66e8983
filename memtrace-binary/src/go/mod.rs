//! Go programs, read through the table that their runtime uses for its own stack traces. Stripping
//! leaves that table in.

#[cfg(feature = "fuzz")]
pub(crate) mod fuzz;
mod names;
mod program;
mod rules;
mod table;

pub use self::names::{GoCall, GoNames};
pub(crate) use self::program::minor_version;
pub use self::program::{GoProgram, HeapProfile};
pub(crate) use self::rules::rules;
