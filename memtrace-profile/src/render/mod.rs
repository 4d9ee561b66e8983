//! Reports. Each is a function of a profile, of an analysis, or of the traces' summaries.

pub mod caption;
pub mod diff;
pub mod explain;
pub mod flame;
pub mod folded;
pub mod graph;
pub mod heap;
pub mod json;
pub mod leaks;
pub mod names;
pub mod notes;
mod picture;
pub mod pprof;
pub mod status;
pub mod top;
pub mod verdict;

#[cfg(test)]
mod tests;
