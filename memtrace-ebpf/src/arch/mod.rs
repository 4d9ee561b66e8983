//! What differs between processors. No other module names a register.

mod x86_64;

pub(crate) use self::x86_64::*;
