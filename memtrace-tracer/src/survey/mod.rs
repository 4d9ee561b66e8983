//! Reads from outside where the memory of a process or a cgroup is. It never stops a target or writes
//! to it, and needs no BPF.
//!
//! The kernel says how much of each mapping is resident. The `owners` and the `census` put `claims` on
//! addresses, by what they find in the target's `pages`. Then `amounts` shares out the kernel's figures
//! among the claims, so a tree always adds up, and what nobody has claimed shows as unexplained.
//! A scan of the `heap` builds on a survey, and looks into each block.

mod acquaintance;
mod amounts;
mod census;
mod claims;
mod frames;
mod fuel;
#[cfg(any(test, feature = "fuzz"))]
pub(crate) mod fuzz;
mod group;
mod heap;
mod history;
mod images;
mod inventory;
mod lister;
mod listing;
mod live;
mod owners;
mod pagemap;
mod pages;
mod pointers;
mod process;
mod unit;
mod window;

pub use self::acquaintance::{Acquaintance, Traced};
pub use self::heap::{Sample, ScanFailure, scan_now};
pub use self::history::{Surveyor, Watch};
pub use self::live::survey_now;
