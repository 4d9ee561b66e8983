//! Decides what one trace may cost: its budget, its sampling, and its share of the table of blocks.
//!
//! All of this is pure. Readings and their times go in, and decisions come out.

mod backoff;
mod bursts;
mod governor;
mod resample;
mod sampling;
#[cfg(test)]
mod tests;
mod throttle;
mod trend;
mod usage;

pub(crate) use self::backoff::Backoff;
pub(crate) use self::bursts::Phase;
pub(crate) use self::governor::{Decision, GateWish, Governor, Orders, STEP, Watching};
pub(crate) use self::resample::{Group, Resampled, resample};
pub(crate) use self::sampling::{BlockCapacity, SampleCount, SamplingOrders};
pub(crate) use self::throttle::Source;
pub(crate) use self::usage::{Costs, Usage};
