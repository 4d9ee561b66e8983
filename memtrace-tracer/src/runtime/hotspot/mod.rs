//! HotSpot, read from outside through the tables that it keeps for debuggers. Nothing is sent to the
//! JVM, or loaded into it.

mod areas;
mod code_cache;
mod compiled;
#[cfg(feature = "fuzz")]
pub(super) mod fuzz;
mod jvm;
mod methods;
pub(super) mod names;
mod stream;
mod structs;

pub(crate) use self::areas::JvmAreas;
pub(super) use self::jvm::DETECTOR;
