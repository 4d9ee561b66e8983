//! Reports. Each is a function of a profile, of an analysis, or of the traces' summaries.

pub mod caption;
pub mod diff;
pub mod explain;
pub mod flame;
pub mod folded;
pub mod graph;
pub mod json;
pub mod leaks;
mod picture;
pub mod pprof;
pub mod status;
pub mod top;

#[cfg(test)]
mod tests;
