//! The registers, system calls and stack frames of x86-64.

pub mod hotspot;
pub(crate) mod pthread;
mod step;

pub use self::step::{Cfa, Registers, Rule, Saved};

/// A process gets higher addresses than these only if it asks for them.
pub const USER_ADDRESS_BITS: u32 = 47;
/// No kernel for this processor has larger pages.
pub const MAX_PAGE_BYTES: u64 = 4096;

/// The byte offset of `rdi`, a function's first argument, in the kernel's `pt_regs`.
pub(crate) const FIRST_ARGUMENT_OFFSET: u8 = 14 * 8;
/// The byte offset of `rax`, a function's result, in the kernel's `pt_regs`.
pub(crate) const RESULT_OFFSET: u8 = 10 * 8;

/// In a test, this is the rule for a frame that holds nothing but its return address.
#[cfg(test)]
pub(crate) const ONE_WORD: Rule = Rule::NO_FRAME;

/// The field in which the kernel keeps the thread pointer.
pub(crate) const THREAD_POINTER_FIELD: &str = "task_struct.thread.fsbase";

/// The numbers of the system calls that the programs watch.
pub mod syscall {
    pub const MMAP: u64 = 9;
    pub const MPROTECT: u64 = 10;
    pub const MUNMAP: u64 = 11;
    pub const BRK: u64 = 12;
    pub const MREMAP: u64 = 25;
    pub const PKEY_MPROTECT: u64 = 329;
}
