//! How a program that traces starts: its tracing options, its log, and who may read its files.
//! `memtraced` and `memtrace record` share these.

pub mod access;
pub mod log;
mod options;

pub use options::TracingOptions;
