//! What keeps memtrace itself from a call: a capability that it lacks, its own seccomp filter, or the
//! kernel's hardening. All of them end in the same few error numbers, so a message asks here for the cause.

use std::{fs, io};

use nix::errno::Errno;

use super::status::Status;
use crate::model::Pid;

/// The bits of capabilities, from `linux/capability.h`.
const SYS_PTRACE: u32 = 19;
const SYS_ADMIN: u32 = 21;
const PERFMON: u32 = 38;
const BPF: u32 = 39;

const ADD_SYS_ADMIN: &str = "Add that capability; in the Helm chart, set `sysAdmin: true`";

fn has(capability: u32) -> bool {
    let held = |status: Status| u64::from_str_radix(status.text("CapEff")?, 16).ok();
    Status::of(Pid::own()).ok().and_then(held).is_some_and(|held| held >> capability & 1 != 0)
}

fn sysctl(path: &str) -> Option<i32> {
    fs::read_to_string(format!("/proc/sys/{path}")).ok()?.trim().parse().ok()
}

/// Says so if a seccomp filter keeps memtrace from `bpf` or `perf_event_open`.
///
/// The kernel answers an unknown command of the one, and unknown flags of the other, with `EINVAL`
/// before it checks any permission. So any other answer is the filter's.
fn seccomp_ban(name: &str, number: libc::c_long) -> Option<String> {
    Status::of(Pid::own()).ok()?.number::<u32>("Seccomp").filter(|&mode| mode != 0)?;
    // SAFETY: the first argument is no command of `bpf`, and the last holds flags that
    // `perf_event_open` does not know, so neither call reads or changes anything.
    let result = unsafe { libc::syscall(number, -1_i64, 0_u64, 0_u64, 0_u64, -1_i64) };
    (Errno::result(result) != Err(Errno::EINVAL)).then(|| {
        format!(
            "memtrace's own seccomp filter denies the system call `{name}`, as some versions of \
             CRI-O's default profile do. Use a profile that allows it; in the Helm chart, set \
             `sysAdmin: true`"
        )
    })
}

/// Says so if only its seccomp filter keeps memtrace from loading BPF programs.
pub(crate) fn bpf_ban() -> Option<String> {
    // A container's usual filter lets `bpf` through once the container has the capabilities.
    let is_privileged = has(SYS_ADMIN) || has(BPF) && has(PERFMON);
    is_privileged.then(|| seccomp_ban("bpf", libc::SYS_bpf))?
}

/// Says so if lockdown is why the verifier has rejected a program with this `log`.
///
/// Under `LOCKDOWN_BPF_READ_KERNEL`, the kernel withholds the helper that reads its memory. The file
/// that tells the mode is on securityfs, which a container does not have, so the log counts too.
pub(crate) fn lockdown_ban(log: &str) -> Option<&'static str> {
    const SIGNS: [&str; 2] =
        ["unknown func bpf_probe_read_kernel", "cannot use helper bpf_probe_read_kernel"];
    let mode = fs::read_to_string("/sys/kernel/security/lockdown").unwrap_or_default();
    (mode.contains("[confidentiality]") || SIGNS.iter().any(|sign| log.contains(sign))).then_some(
        "the kernel is locked down in confidentiality mode, in which BPF programs may not read its \
         memory, and memtrace's must. Boot with lockdown=integrity, under which memtrace works",
    )
}

/// Why memtrace may not use ptrace or open another process's memory, if Yama forbids that.
pub fn ptrace_ban() -> Option<&'static str> {
    match sysctl("kernel/yama/ptrace_scope")? {
        3.. => Some(
            "Yama forbids ptrace on this machine (kernel.yama.ptrace_scope is 3, which only a \
             reboot can lower)",
        ),
        2 if !has(SYS_PTRACE) => {
            Some("Yama allows ptrace only with CAP_SYS_PTRACE (kernel.yama.ptrace_scope is 2)")
        }
        _ => None,
    }
}

/// Puts the cause and its remedy in the place of a refusal of `perf_event_open`, where that is known.
pub(super) fn explain_perf_refusal(error: io::Error, is_uprobe: bool) -> io::Error {
    if !matches!(error.raw_os_error(), Some(libc::EPERM | libc::EACCES | libc::ENOSYS)) {
        return error;
    }
    let lacks_capability = || match sysctl("kernel/perf_event_paranoid") {
        _ if has(SYS_ADMIN) => None,
        _ if is_uprobe => Some(format!("a classic uprobe takes CAP_SYS_ADMIN. {ADD_SYS_ADMIN}")),
        Some(level @ 3..) => Some(format!(
            "kernel.perf_event_paranoid is {level}, so that takes CAP_SYS_ADMIN. {ADD_SYS_ADMIN}"
        )),
        _ => None,
    };
    match seccomp_ban("perf_event_open", libc::SYS_perf_event_open).or_else(lacks_capability) {
        Some(cause) => io::Error::new(error.kind(), cause),
        None => error,
    }
}

/// The same for a refusal to open a process's memory.
pub(crate) fn explain_memory_refusal(error: io::Error) -> io::Error {
    match ptrace_ban().filter(|_| error.kind() == io::ErrorKind::PermissionDenied) {
        Some(cause) => io::Error::new(error.kind(), cause),
        None => error,
    }
}
