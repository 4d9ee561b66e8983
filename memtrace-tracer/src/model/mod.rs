//! The values that the other modules pass to each other. Nothing here has an effect.

mod error;
mod mapping;
mod notice;
mod pid;
mod policy;
mod range_map;
mod settings;
mod tick;

pub use self::error::AttachError;
pub(crate) use self::error::AttachFailure;
pub(crate) use self::mapping::{Mapping, TracedMapping};
pub(crate) use self::notice::{Notice, Overrun};
pub use self::pid::Pid;
pub use self::policy::{Budget, GateUse, Policy, ReleaseScope};
pub(crate) use self::policy::{KernelMember, Start, TraceFacts};
pub(crate) use self::range_map::RangeMap;
pub use self::settings::{DebugSwitches, Sampling, Settings};
pub use self::tick::NamedTick;
pub(crate) use self::tick::{Extras, RawChange, RawStack, RawTick, RawUpdate, Surveyed};
