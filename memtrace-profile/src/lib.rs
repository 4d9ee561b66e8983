//! History, and what can be asked of it. The tracer's [`record`]s go into a [`store`]; a [`query`]
//! of any [`Source`] gives a [`profile`] or a timeline; [`analysis`] draws conclusions from those, and
//! [`render`] makes reports.
//!
//! Nothing here knows of BPF or `/proc`: a recording opens on any machine.

pub mod analysis;
mod error;
#[cfg(feature = "fuzz")]
pub mod fuzz;
pub mod profile;
pub mod query;
pub mod record;
pub mod render;
pub mod store;
pub mod survey;
pub mod text;
pub mod time;
pub mod trace;
pub mod units;

pub use error::{Error, Result};
pub use query::Source;
