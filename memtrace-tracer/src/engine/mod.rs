//! The only loop. It drains the kernel's events, asks the family what to do, and turns the ticks.
//!
//! Nothing slow runs on the loop. All that touches a process or its files is a job for a worker, and
//! a trace travels with its job, so that one trace's wait is never another's.

mod clock;
mod doze;
mod event_loop;
mod family_edge;
mod handle;
mod housekeeping;
mod inbox;
mod message;
mod seats;
mod ticks;
mod tracer;
mod workers;

pub use self::handle::{Attention, Freshness, TracerHandle};
pub use self::tracer::{Examination, Tracer};
