//! The registers, system calls and stack frames of arm64.

pub mod hotspot;
pub(crate) mod pthread;
mod step;

pub use self::step::{Cfa, Registers, Rule, Saved};

/// A process gets higher addresses than these only if it asks for them. Some kernels have fewer.
pub const USER_ADDRESS_BITS: u32 = 48;
/// A kernel for this processor has pages of 4, 16 or 64 KiB.
pub const MAX_PAGE_BYTES: u64 = 64 << 10;

/// The byte offset of `x0`, a function's first argument, in the kernel's `pt_regs`.
pub(crate) const FIRST_ARGUMENT_OFFSET: u8 = 0;
/// A function's result is in `x0` too.
pub(crate) const RESULT_OFFSET: u8 = 0;

/// In a test, this is the rule for a frame that holds nothing but its return address.
#[cfg(test)]
pub(crate) const ONE_WORD: Rule = Rule { lr: Saved::below_cfa(1), ..Rule::new(Cfa::SP, 8) };

/// The field in which the kernel keeps the thread pointer, `TPIDR_EL0`. A thread sets that register
/// without the kernel's help, so the field is as of the thread's creation or its last switch.
pub(crate) const THREAD_POINTER_FIELD: &str = "task_struct.thread.uw.tp_value";

/// The numbers of the system calls that the programs watch.
pub mod syscall {
    pub const BRK: u64 = 214;
    pub const MUNMAP: u64 = 215;
    pub const MREMAP: u64 = 216;
    pub const MMAP: u64 = 222;
    pub const MPROTECT: u64 = 226;
    pub const PKEY_MPROTECT: u64 = 288;
}
