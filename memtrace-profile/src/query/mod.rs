//! Questions about history, and how a store answers them.

mod choose;
mod column;
mod estimate;
mod filter;
mod frames;
mod history;
mod local;
mod locations;
mod meter;
pub(crate) mod packed;
mod peak;
mod plan;
mod question;
mod rows;
mod selection;
mod source;
mod sum;
mod surveys;
mod table;
mod values;

pub use filter::{Filter, globs};
pub use frames::{NamedStack, Names};
pub use local::View;
pub use meter::{Charge, Meter};
pub use packed::PackedProfile;
pub use question::{At, Query, ScanRequest, Scope, SurveyQuery};
pub use selection::{Selection, parse_pattern};
pub use source::Source;

#[cfg(test)]
mod tests;
