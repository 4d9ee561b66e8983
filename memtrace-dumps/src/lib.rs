//! Opens the heap dumps that jemalloc and gperftools write, and pprof files, as a source of reports.
//!
//! `files` finds the dumps, and `formats` parses each. `process` gathers those of one process, `naming`
//! gives their addresses names, and `series` puts them in order. [`Dumps`] answers queries from that.
//!
//! Dumps are kept in memory and not in a store. A store merges its periods as they age, so it could not
//! give each dump's own figures back. Nothing here needs privileges, and every file may be damaged.

mod choice;
mod dump;
mod figures;
mod file_name;
mod files;
mod formats;
#[cfg(any(test, feature = "fuzz"))]
pub mod fuzz;
mod moment;
mod naming;
mod problem;
mod process;
mod series;
mod source;
#[cfg(test)]
mod tests;

pub use files::{is_dump, is_recording};
pub use source::Dumps;

/// A set that numbers its members in the order of their arrival.
type Numbered<T> = indexmap::IndexSet<T, foldhash::fast::RandomState>;
