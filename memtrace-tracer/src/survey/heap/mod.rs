//! Scans the heap of a running process: what is in it, what is lost, and who holds the rest.
//!
//! A survey lists the `blocks`. One `sweep` then reads them all, in the order of their addresses, and keeps
//! only the `shapes` of their first words and the `graph` of their pointers. `marks` spread through that
//! graph from the `terrain` outside the heap. The process runs on meanwhile, so the blocks that no mark has
//! reached are only candidates, until later passes `settle` which of them are lost.

mod allowance;

mod blocks;
mod buffer;
mod failure;
mod frontier;
#[cfg(any(test, feature = "fuzz"))]
pub(super) mod fuzz;
mod graph;
mod groups;
mod holders;
mod holding;
mod huge;
mod islands;
mod links;
mod live;
mod marking;
mod marks;
mod modules;
mod notices;
mod pass;
mod paths;
mod pieces;
mod process;
mod pulse;
mod recount;
mod roll;
mod roots;
mod samples;
mod scan;
mod settle;
mod shapes;
mod source;
mod structures;
mod sweep;
mod tally;
mod terrain;
mod types;

pub use self::failure::ScanFailure;
pub use self::live::scan_now;
pub use self::samples::Sample;

/// The names of types and variables are cut to this many bytes.
const MAX_NAME_BYTES: usize = 200;
