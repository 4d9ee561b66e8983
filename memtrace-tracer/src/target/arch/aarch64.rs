//! A process on arm64: its registers under ptrace, its system calls, and code for a self-test.

use std::fs;

use anyhow::Result;
use libc::c_long;
use nix::sys::ptrace;

use crate::model::Pid;
use crate::target::Process;

/// The architecture as a seccomp filter sees it.
pub(crate) const AUDIT_ARCH: u32 = 0xc000_00b7;

/// A return probe's trampoline is a breakpoint, and makes no system call.
pub(crate) const SYS_URETPROBE: Option<u32> = None;
pub(crate) const URETPROBE_FUNCTIONS: [&str; 0] = [];

/// The instruction that a uprobe puts in place: `brk #5`.
pub(crate) const BREAKPOINT: [u8; 4] = 0xd420_00a0_u32.to_le_bytes();
/// The instruction that makes a system call: `svc #0`.
pub(crate) const SVC: [u8; 4] = 0xd400_0001_u32.to_le_bytes();

/// Here libc makes `pause`, `poll` and `select` of `ppoll` and `pselect6`.
pub(crate) const OLD_RESUMABLE_CALLS: &[c_long] = &[];
/// The call that libc's `epoll_wait` makes.
pub(crate) const SYS_EPOLL_WAIT: c_long = libc::SYS_epoll_pwait;

/// Whether a running process may be patched without the user's asking for that. The patching has been
/// tested only under emulation, which has no caches and does not reorder accesses as hardware does.
pub const PATCHES_UNASKED: bool = false;

/// The BPF programs for this processor.
pub(crate) static BPF_OBJECT: &[u8] = aya::include_bytes_aligned!("../../../bpf/aarch64.bpf.o");

/// Arm's shadow stack is the Guarded Control Stack. Only `smaps` shows one, and that is slow to read, so it
/// is read only on a processor that has the feature.
pub(crate) fn has_shadow_stack(process: &Process) -> Result<bool> {
    const HWCAP_GCS: usize = 1 << 32;
    let is_shadow =
        |line: &[u8]| line.starts_with(b"VmFlags:") && line.windows(3).any(|it| it == b" ss");
    Ok(rustix::param::linux_hwcap().0 & HWCAP_GCS != 0
        && fs::read(process.path("smaps"))?.split(|&byte| byte == b'\n').any(is_shadow))
}

/// Has a call that a stop has failed with `EINTR` start again. This is for an untimed `epoll_wait`.
///
/// The result has overwritten the call's first argument, and ptrace cannot read the kernel's copy. So only
/// the call in which the thread was `seen` before its stop can be repeated.
pub(crate) fn repeat_interrupted_call(thread: Pid, seen: Option<(c_long, [u64; 6])>) {
    if let Some((SYS_EPOLL_WAIT, arguments)) = seen
        && let Ok(mut registers) = ptrace::getregs(thread.for_nix())
        && registers.regs[0] as i64 == -i64::from(libc::EINTR)
        && (registers.regs[8], &registers.regs[1..6]) == (SYS_EPOLL_WAIT as u64, &arguments[1..])
        && let call = registers.pc.wrapping_sub(SVC.len() as u64)
        && ptrace::read(thread.for_nix(), call as _)
            .is_ok_and(|it| it.to_le_bytes().starts_with(&SVC))
    {
        (registers.regs[0], registers.pc) = (arguments[0], call);
        let _ = ptrace::setregs(thread.for_nix(), registers);
    }
}

/// A function whose first instruction the kernel emulates under a uprobe.
#[unsafe(naked)]
pub(crate) extern "C" fn emulated_function() {
    std::arch::naked_asm!("b 2f", "2: ret")
}

/// A function whose first instruction the kernel must single-step.
#[unsafe(naked)]
pub(crate) extern "C" fn stepped_function() {
    std::arch::naked_asm!("mov x0, 0", "ret")
}

/// A `malloc` that always fails, and whose first instruction is emulated.
#[unsafe(naked)]
pub(crate) extern "C" fn failing_malloc() {
    std::arch::naked_asm!("b 2f", "2: mov x0, 0", "ret")
}

/// A function that begins with a `nop`. No kernel turns a probe on that into a system call here, as the
/// self-test finds.
#[unsafe(naked)]
pub(crate) extern "C" fn nop_function() {
    std::arch::naked_asm!("nop", "ret")
}
