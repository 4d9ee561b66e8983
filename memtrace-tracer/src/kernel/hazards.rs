//! Ways in which some kernels would let tracing do harm.

use nix::sys::wait::{WaitStatus, waitpid};
use nix::unistd::{ForkResult, fork};

use crate::target::arch::SYS_URETPROBE;

/// Whether seccomp filters see the system call in a return probe's trampoline, as they do on
/// Linux 6.11 to 6.13 without a later fix. A filter that does not know the call kills the process.
pub(super) fn seccomp_filters_return_probes() -> bool {
    const FILTERED: i32 = 42;
    const PASSED: i32 = 43;
    extern "C" fn passed(_: i32) {
        // SAFETY: `_exit` is async-signal-safe.
        unsafe { libc::_exit(PASSED) }
    }

    let Some(uretprobe) = SYS_URETPROBE else { return false };
    let step = |code: u32, jf: u8, k: u32| libc::sock_filter { code: code as u16, jt: 0, jf, k };
    let mut filter = [
        step(libc::BPF_LD | libc::BPF_W | libc::BPF_ABS, 0, 0),
        step(libc::BPF_JMP | libc::BPF_JEQ, 1, uretprobe),
        step(libc::BPF_RET, 0, libc::SECCOMP_RET_ERRNO | libc::EDOM as u32),
        step(libc::BPF_RET, 0, libc::SECCOMP_RET_ALLOW),
    ];
    let program = libc::sock_fprog { len: filter.len() as u16, filter: filter.as_mut_ptr() };
    // SAFETY: the child makes only raw system calls, on memory that is its own.
    match unsafe { fork() } {
        // SAFETY: as above. Made from anywhere but the trampoline, the call raises SIGILL.
        Ok(ForkResult::Child) => unsafe {
            libc::signal(libc::SIGILL, passed as *const () as libc::sighandler_t);
            libc::prctl(libc::PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0);
            libc::prctl(libc::PR_SET_SECCOMP, libc::SECCOMP_MODE_FILTER, &raw const program);
            libc::syscall(uretprobe.into());
            libc::_exit(if nix::errno::Errno::last_raw() == libc::EDOM { FILTERED } else { PASSED })
        },
        Ok(ForkResult::Parent { child }) => {
            waitpid(child, None) != Ok(WaitStatus::Exited(child, PASSED))
        }
        Err(_) => true,
    }
}

/// Whether user memory may be read from an interrupt that arrived in kernel mode.
///
/// Before commit d319f344561d, which is in Linux 6.4 and 6.1.113, `copy_from_user_nofault` can
/// take a lock that the interrupted code holds. The only test for that would lock the machine up, so
/// here alone the version decides. Distributions give the upstream version last in `/proc/version`.
pub(super) fn may_read_in_interrupts(proc_version: &str) -> bool {
    let versions = proc_version.split([' ', '-', '+', '~']).filter_map(|word| {
        let mut numbers = word.split('.').map(|number| number.parse::<u32>().ok());
        Some((numbers.next()??, numbers.next()??, numbers.next()??))
    });
    let mut versions = versions.peekable();
    match versions.peek() {
        Some((6, 1, _)) => versions.any(|version| matches!(version, (6, 1, 113..))),
        Some(&release) => release >= (6, 4, 0),
        None => false,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_upstream_version_decides_on_reads_in_interrupts() {
        for (version, is_safe) in [
            (
                "Linux version 6.1.0-18-amd64 (gcc 12.2.0) #1 SMP Debian 6.1.76-1 (2024-02-01)",
                false,
            ),
            (
                "Linux version 6.1.0-40-amd64 (gcc 12.2.0) #1 SMP Debian 6.1.153-1 (2025-09-20)",
                true,
            ),
            ("Linux version 6.2.0-39-generic (gcc 12.3.0)", false),
            ("Linux version 6.12.48+deb13-amd64", true),
        ] {
            assert_eq!(may_read_in_interrupts(version), is_safe, "{version}");
        }
    }
}
