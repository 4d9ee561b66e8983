//! The system calls that a borrowed thread makes for a gate.

use libc::{c_int, c_long};
use memtrace_common::address::Address;

use crate::target::seccomp::SystemCall;

const CODE: c_int = libc::PROT_READ | libc::PROT_EXEC;

fn call<const N: usize>(name: &'static str, number: c_long, given: [u64; N]) -> SystemCall {
    let mut arguments = [0; 6];
    arguments[..N].copy_from_slice(&given);
    SystemCall { name, number, arguments }
}

/// Maps private memory, unless something is there already.
pub(super) fn map_data(Address(at): Address, length: u64) -> SystemCall {
    let protection = libc::PROT_READ | libc::PROT_WRITE;
    let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_FIXED_NOREPLACE;
    call("mmap", libc::SYS_mmap, [at, length, protection as u64, flags as u64, u64::MAX, 0])
}

/// Maps private memory for code, wherever there is room.
pub(super) fn map_blank_code(length: u64) -> SystemCall {
    let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS;
    call("mmap", libc::SYS_mmap, [0, length, CODE as u64, flags as u64, u64::MAX, 0])
}

pub(super) fn create_file(Address(name): Address) -> SystemCall {
    call("memfd_create", libc::SYS_memfd_create, [name, libc::MFD_CLOEXEC.into()])
}

/// Maps a file in place of what is there.
pub(super) fn map_code(Address(at): Address, length: u64, descriptor: u64) -> SystemCall {
    let flags = libc::MAP_PRIVATE | libc::MAP_FIXED;
    call("mmap", libc::SYS_mmap, [at, length, CODE as u64, flags as u64, descriptor, 0])
}

pub(super) fn unmap(Address(at): Address, length: u64) -> SystemCall {
    call("munmap", libc::SYS_munmap, [at, length])
}

/// Maps the same part of the same file a second time, wherever there is room.
pub(super) fn duplicate(Address(at): Address, length: u64) -> SystemCall {
    let flags = libc::MREMAP_MAYMOVE | libc::MREMAP_DONTUNMAP;
    call("mremap", libc::SYS_mremap, [at, length, length, flags as u64, 0])
}

pub(super) fn grow(Address(at): Address, length: u64, new_length: u64) -> SystemCall {
    call("mremap", libc::SYS_mremap, [at, length, new_length, libc::MREMAP_MAYMOVE as u64, 0])
}

/// Moves a mapping in place of what is at `to`.
pub(super) fn replace(Address(from): Address, length: u64, Address(to): Address) -> SystemCall {
    let flags = libc::MREMAP_MAYMOVE | libc::MREMAP_FIXED;
    call("mremap", libc::SYS_mremap, [from, length, length, flags as u64, to])
}

pub(super) fn make_executable(Address(at): Address, length: u64) -> SystemCall {
    call("mprotect", libc::SYS_mprotect, [at, length, CODE as u64])
}

/// Gives a mapping a flag that its neighbours lack, so that the kernel does not join it with them.
pub(super) fn set_apart(Address(at): Address, length: u64) -> SystemCall {
    call("madvise", libc::SYS_madvise, [at, length, libc::MADV_RANDOM as u64])
}

pub(super) fn lock(Address(at): Address, length: u64) -> SystemCall {
    call("mlock", libc::SYS_mlock, [at, length])
}

pub(super) fn unlock(Address(at): Address, length: u64) -> SystemCall {
    call("munlock", libc::SYS_munlock, [at, length])
}

pub(super) fn close(descriptor: u64) -> SystemCall {
    call("close", libc::SYS_close, [descriptor; 6])
}

pub(super) fn set_signal_mask() -> SystemCall {
    call("rt_sigprocmask", libc::SYS_rt_sigprocmask, [libc::SIG_SETMASK as u64, 0, 0, 8])
}
