//! Walks the current thread's user stack, and gives each distinct stack a hash that userspace knows.

mod recent;
mod snapshot;
mod tables;
mod user;
mod walker;
mod window;

pub(crate) use self::snapshot::identify_or_hand_over;
pub(crate) use self::tables::code_range;
pub(crate) use self::user::UserStack;
pub(crate) use self::walker::StackWalker;
