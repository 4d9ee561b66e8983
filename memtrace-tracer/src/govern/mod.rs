//! Decides what one trace may cost: its budget, its sampling, and its share of the table of blocks.
//!
//! All of this is pure. Readings and their times go in, and decisions come out.

mod bursts;
mod governor;
mod sampling;
mod usage;

pub(crate) use self::bursts::Phase;
pub(crate) use self::governor::{Decision, Governor, STEP, Watching};
pub(crate) use self::sampling::{BlockCapacity, SampleCount, SamplingOrders};
pub(crate) use self::usage::Usage;
