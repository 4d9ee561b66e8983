//! The part of installing a gate that depends on the processor's registers.

mod x86_64;

pub(super) use self::x86_64::{Detour, GatePlan, NOP_AFTER_JUMP, REACH, Stalled, probe_offsets};
