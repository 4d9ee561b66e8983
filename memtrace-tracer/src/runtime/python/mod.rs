//! CPython 3.9 to 3.14, whose frames are read from outside. Nothing is loaded into the interpreter.

mod allocator;
mod calls;
mod code;
#[cfg(feature = "fuzz")]
pub(crate) mod fuzz;
mod interpreter;
mod layout;
mod lines;

pub(crate) use self::allocator::ObjectAllocator;
pub(super) use self::interpreter::DETECTOR;
