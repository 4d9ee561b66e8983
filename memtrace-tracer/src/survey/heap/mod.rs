//! Scans the heap of a running process: what is in it, what is lost, and who holds the rest.
//!
//! A survey lists the blocks into a `table`, and finds the `terrain` around them. A `sweep` then reads the blocks in
//! the order of their addresses. `group` sorts them by their first words, and `reach` follows their pointers. `scan`
//! has these steps in order.

mod allowance;
mod failure;
#[cfg(any(test, feature = "fuzz"))]
pub(super) mod fuzz;
mod group;
mod live;
mod notices;
mod process;
mod pulse;
mod reach;
mod scan;
mod sweep;
mod table;
mod terrain;

pub use self::failure::ScanFailure;
pub use self::group::samples::Sample;
pub use self::live::scan_now;

/// The names of types and variables are cut to this many bytes.
const MAX_NAME_BYTES: usize = 200;
