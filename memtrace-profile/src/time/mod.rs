//! Time, at three scales: moments as people type and read them, the one-second ticks in which history
//! is recorded, and the wider periods into which old ticks merge.

mod moment;
mod period;
mod tick;
mod zone;

pub use moment::{Time, UnixMs, describe, describe_range, now, rfc3339, zone_at};
pub use period::period_of;
pub use tick::{Tick, start_of, tick_of};
