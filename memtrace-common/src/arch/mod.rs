//! What differs between processors. The rest of the crate uses only the names exported here.

mod x86_64;

pub use self::x86_64::*;
