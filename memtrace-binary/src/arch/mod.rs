//! All that is learnt from a processor's instructions and registers. The other modules use only the
//! names exported here.

mod x86_64;

pub(crate) use self::x86_64::{body, branches, cfi, derive, fiber, operands, site};
