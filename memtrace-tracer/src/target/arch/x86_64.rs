//! A process on x86-64: its registers under ptrace, its system calls, and code for a self-test.

use anyhow::Result;
use libc::c_long;

use crate::model::Pid;
use crate::target::Process;

/// The architecture as a seccomp filter sees it.
pub(crate) const AUDIT_ARCH: u32 = 0xc000_003e;

/// The system call that a return probe's trampoline makes, from Linux 6.11 on.
pub(crate) const SYS_URETPROBE: Option<u32> = Some(335);
/// A kernel that has that call has a function with one of these names.
pub(crate) const URETPROBE_FUNCTIONS: [&str; 3] =
    ["__x64_sys_uretprobe", "__do_sys_uretprobe", "__ia32_sys_uretprobe"];

/// The instruction that a uprobe puts in place: `int3`.
pub(crate) const BREAKPOINT: [u8; 1] = [0xcc];

/// Calls that only older architectures have, and that the kernel resumes after a stop.
pub(crate) const OLD_RESUMABLE_CALLS: &[c_long] =
    &[libc::SYS_pause, libc::SYS_poll, libc::SYS_select];
/// The call that libc's `epoll_wait` makes.
pub(crate) const SYS_EPOLL_WAIT: c_long = libc::SYS_epoll_wait;

/// Whether a running process may be patched without the user's asking for that.
pub const PATCHES_UNASKED: bool = true;

/// The BPF programs for this processor.
pub(crate) static BPF_OBJECT: &[u8] = aya::include_bytes_aligned!("../../../bpf/x86_64.bpf.o");

/// The kernel's own code for a system call that starts again unless a signal handler runs.
pub(crate) const ERESTARTNOHAND: i64 = 514;

/// A shadow stack holds a second copy of each return address, and the processor compares the two.
pub(crate) fn has_shadow_stack(process: &Process) -> Result<bool> {
    Ok(process.status()?.text("x86_Thread_features").is_some_and(|it| it.contains("shstk")))
}

/// Has a call that a stop has failed with `EINTR` start again, unless a signal handler runs first.
///
/// This is for an untimed `epoll_wait`. The other calls are met only if a thread wakes and enters one
/// in the microseconds between the last look at it and its stop, or gets a signal that it would
/// have ignored while it is under ptrace.
pub(crate) fn repeat_interrupted_call(thread: Pid, _seen: Option<(c_long, [u64; 6])>) {
    use libc::*;
    const CALLS: [c_long; 24] = [
        SYS_epoll_wait,
        SYS_epoll_pwait,
        SYS_epoll_pwait2,
        SYS_rt_sigtimedwait,
        SYS_semop,
        SYS_semtimedop,
        SYS_io_getevents,
        SYS_io_uring_enter,
        SYS_accept,
        SYS_accept4,
        SYS_read,
        SYS_readv,
        SYS_recvfrom,
        SYS_recvmsg,
        SYS_recvmmsg,
        SYS_write,
        SYS_writev,
        SYS_sendto,
        SYS_sendmsg,
        SYS_sendmmsg,
        SYS_preadv2,
        SYS_pwritev2,
        SYS_sendfile,
        SYS_splice,
    ];
    if let Ok(mut registers) = nix::sys::ptrace::getregs(thread.for_nix())
        && registers.rax as i64 == -i64::from(EINTR)
        && CALLS.contains(&(registers.orig_rax as c_long))
    {
        registers.rax = -ERESTARTNOHAND as u64;
        let _ = nix::sys::ptrace::setregs(thread.for_nix(), registers);
    }
}

/// A function whose first instruction the kernel emulates under a uprobe.
#[unsafe(naked)]
pub(crate) extern "C" fn emulated_function() {
    std::arch::naked_asm!("push rbx", "pop rbx", "ret")
}

/// A function whose first instruction the kernel must single-step.
#[unsafe(naked)]
pub(crate) extern "C" fn stepped_function() {
    std::arch::naked_asm!("xor eax, eax", "ret")
}

/// A `malloc` that always fails, and whose first instruction is emulated.
#[unsafe(naked)]
pub(crate) extern "C" fn failing_malloc() {
    std::arch::naked_asm!("push rbx", "pop rbx", "xor eax, eax", "ret")
}

/// A function that begins with the `nop` of ten bytes, which the kernel's `arch_uprobe_optimize` turns
/// into a system call. Linux 6.18 did that to the `nop` of five bytes instead, but left the code that
/// makes the call out of a forked child, which then crashed.
#[unsafe(naked)]
pub(crate) extern "C" fn nop_function() {
    std::arch::naked_asm!(".byte 0x66, 0x2e, 0x0f, 0x1f, 0x84, 0, 0, 0, 0, 0", "ret")
}
