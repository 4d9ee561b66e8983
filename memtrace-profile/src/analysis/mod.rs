//! Conclusions from profiles. Each is a pure function, and a renderer shows it.

pub mod calls;
pub mod diff;
pub mod explain;
pub mod graph;
pub mod interpreter;
mod labels;
pub mod leaks;
pub mod scan;
pub mod top;
pub mod tree;
