//! Go, whose runtime samples its own heap. That profile is read from outside, while the program runs.

mod buckets;
#[cfg(feature = "fuzz")]
pub(crate) mod fuzz;
mod program;
mod rate;
mod stacks;

pub(crate) use self::buckets::{Buckets, MAX_BUCKETS, Totals};
pub(super) use self::program::DETECTOR;
pub(crate) use self::rate::ProfileRate;
pub(crate) use self::stacks::physical_frames;
