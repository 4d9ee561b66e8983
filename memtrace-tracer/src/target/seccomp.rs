//! Runs a thread's seccomp filters on the system calls that we would have it make. Refusing every
//! filter would shut out most containers; ignoring one could kill the process.

use anyhow::{Context, Result, bail, ensure};
use libc::sock_filter;
use nix::errno::Errno;

use super::arch::AUDIT_ARCH;
use super::status::Status;
use crate::model::Pid;

const PTRACE_SECCOMP_GET_FILTER: libc::c_uint = 0x420c;

#[derive(Clone, Copy)]
pub(crate) struct SystemCall {
    pub(crate) name: &'static str,
    pub(crate) number: libc::c_long,
    pub(crate) arguments: [u64; 6],
}

/// The filters of one thread.
pub(crate) struct Filters(Vec<Vec<sock_filter>>);

impl Filters {
    /// The thread must be stopped under our ptrace.
    pub(crate) fn of(thread: Pid) -> Result<Self> {
        let mut filters = Vec::new();
        match Status::of(thread)?.number("Seccomp").unwrap_or(0) {
            0 => return Ok(Self(filters)),
            libc::SECCOMP_MODE_FILTER => {}
            _ => bail!("it runs in strict seccomp mode"),
        }
        loop {
            let mut filter =
                vec![sock_filter { code: 0, jt: 0, jf: 0, k: 0 }; libc::BPF_MAXINSNS as usize];
            // SAFETY: no filter is longer than the buffer.
            let length = match Errno::result(unsafe {
                libc::ptrace(
                    PTRACE_SECCOMP_GET_FILTER,
                    thread.0,
                    filters.len(),
                    filter.as_mut_ptr(),
                )
            }) {
                Err(Errno::ENOENT) => return Ok(Self(filters)),
                length => length.context(
                    "it has a seccomp filter, and reading that takes CAP_SYS_ADMIN, and no filter \
                     on memtrace itself",
                )?,
            };
            filter.truncate(length as usize);
            filters.push(filter);
        }
    }

    /// Fails unless every filter allows the call.
    pub(crate) fn check(&self, call: &SystemCall) -> Result<()> {
        let allows = |filter: &Vec<sock_filter>| {
            let action =
                evaluate(filter, call).map(|verdict| verdict & libc::SECCOMP_RET_ACTION_FULL);
            matches!(action, Some(libc::SECCOMP_RET_ALLOW | libc::SECCOMP_RET_LOG))
        };
        ensure!(self.0.iter().all(allows), "its seccomp filter forbids {}", call.name);
        Ok(())
    }
}

impl SystemCall {
    /// A word of `struct seccomp_data`. The instruction pointer is not known.
    fn word(&self, offset: u32) -> Option<u32> {
        match offset {
            0 => Some(self.number as u32),
            4 => Some(AUDIT_ARCH),
            _ => {
                let argument = self.arguments.get(offset.checked_sub(16)? as usize / 8)?;
                Some((argument >> (offset % 8 * 8)) as u32)
            }
        }
    }
}

/// Runs classic BPF, as far as filters use it, and gives `None` for anything else. It always ends,
/// because jumps only go forward.
pub(crate) fn evaluate(filter: &[sock_filter], call: &SystemCall) -> Option<u32> {
    use libc::{
        BPF_A, BPF_ABS, BPF_ALU, BPF_AND, BPF_IMM, BPF_JA, BPF_JEQ, BPF_JGE, BPF_JGT, BPF_JMP,
        BPF_JSET,
    };
    use libc::{BPF_K, BPF_LD, BPF_MEM, BPF_OR, BPF_RET, BPF_ST};
    let (mut accumulator, mut scratch, mut next) = (0, [0; 16], 0);
    loop {
        let sock_filter { code, jt, jf, k } = *filter.get(next)?;
        let branch = |is_taken: bool| usize::from(if is_taken { jt } else { jf });
        next += 1;
        match (u32::from(code) & 7, u32::from(code) & !7) {
            (BPF_LD, BPF_ABS) => accumulator = call.word(k)?,
            (BPF_LD, BPF_IMM) => accumulator = k,
            (BPF_LD, BPF_MEM) => accumulator = *scratch.get(k as usize)?,
            (BPF_ST, 0) => *scratch.get_mut(k as usize)? = accumulator,
            (BPF_ALU, BPF_AND) => accumulator &= k,
            (BPF_ALU, BPF_OR) => accumulator |= k,
            (BPF_JMP, BPF_JA) => next += k as usize,
            (BPF_JMP, BPF_JEQ) => next += branch(accumulator == k),
            (BPF_JMP, BPF_JGT) => next += branch(accumulator > k),
            (BPF_JMP, BPF_JGE) => next += branch(accumulator >= k),
            (BPF_JMP, BPF_JSET) => next += branch(accumulator & k != 0),
            (BPF_RET, BPF_K) => return Some(k),
            (BPF_RET, BPF_A) => return Some(accumulator),
            _ => return None,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_filter_is_run_on_the_arguments_and_gives_no_verdict_on_the_instruction_pointer() {
        // This allows a call unless a word has bit 2, as a ban on PROT_EXEC would.
        let verdict = |offset, third| {
            let filter =
                [(0x20, 0, offset), (0x45, 1, 4), (0x06, 0, libc::SECCOMP_RET_ALLOW), (0x06, 0, 0)]
                    .map(|(code, jt, k)| sock_filter { code, jt, jf: 0, k });
            evaluate(
                &filter,
                &SystemCall { name: "", number: 9, arguments: [0, 0, third, 0, 0, 0] },
            )
        };
        assert_eq!(
            [verdict(32, 3), verdict(32, 5), verdict(8, 3)],
            [Some(libc::SECCOMP_RET_ALLOW), Some(0), None]
        );
    }
}
