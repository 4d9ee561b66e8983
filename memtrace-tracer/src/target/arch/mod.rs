//! What differs between processors, for a process seen from outside.

mod x86_64;

pub(crate) use self::x86_64::*;
