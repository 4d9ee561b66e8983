//! Has one stopped thread of the target map a gate.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, ensure};
use libc::user_regs_struct;
use memtrace_common::address::Address;
use memtrace_gate::layout;
pub(crate) use memtrace_gate::x86_64::GatePlan;
pub(crate) use memtrace_gate::x86_64::runtime::{installer, probe_offsets};
use nix::errno::Errno;
use nix::sys::ptrace;

use crate::model::Pid;
use crate::target::arch::{ERESTARTNOHAND, hide_interruption};
use crate::target::seccomp::{self, SystemCall};
use crate::target::stop::{NotNow, SYSCALL_STOP, next_stop, resume, signal_of};

const RED_ZONE: u64 = 128;
const PATIENCE: Duration = Duration::from_secs(2);

/// Runs the installer from `scratch`, which is executable memory that nothing uses. The mapping
/// itself may fail, which the caller sees by its absence.
pub(crate) fn map_gate(
    thread: Pid,
    memory: &File,
    Address(scratch): Address,
    Address(gate): Address,
) -> Result<()> {
    seccomp::allows(thread, &calls(gate))?;
    // At an exec, the system call has yet to return. A signal that is due is delivered first, and
    // the thread stops again at the start of its handler.
    hide_interruption(thread);
    stop_again(thread, next_stop(thread, Instant::now()).ok().flatten().map_or(0, signal_of))?;
    let original = ptrace::getregs(thread.for_nix())?;
    if is_in_restartable_sequence(thread, memory, original.rip) {
        return Err(NotNow::InRestartableSequence.into());
    }
    let mut mask = 0_u64;
    transfer(libc::PTRACE_GETSIGMASK, thread, &mut mask)?;
    let frame = frame(gate, mask, original);
    let rsp = original.rsp.wrapping_sub(RED_ZONE + size_of_val(&frame) as u64);
    memory.write_all_at(bytemuck::bytes_of(&frame), rsp).context("its stack has no room")?;
    let mut covered = vec![0; installer().len()];
    memory.read_exact_at(&mut covered, scratch)?;
    memory.write_all_at(installer(), scratch).context("its code cannot be written to")?;

    // From here the thread finds its own way back. So the registers go before the mask.
    ptrace::setregs(
        thread.for_nix(),
        user_regs_struct { rip: scratch, rsp, orig_rax: u64::MAX, ..original },
    )?;
    transfer(libc::PTRACE_SETSIGMASK, thread, &mut { u64::MAX })?;
    let mut signal = 0;
    loop {
        resume(libc::PTRACE_SYSCALL, thread, signal);
        let code = wait(thread)?;
        let now = ptrace::getregs(thread.for_nix())?;
        if code == SYSCALL_STOP && (now.orig_rax, now.rax) == (libc::SYS_rt_sigprocmask as u64, 0) {
            break;
        }
        signal = signal_of(code);
    }
    // Put back exactly as it was found, it lets the kernel decide between restart and EINTR.
    ptrace::setregs(thread.for_nix(), original)?;
    stop_again(thread, 0)?;
    Ok(memory.write_all_at(&covered, scratch)?)
}

fn wait(thread: Pid) -> Result<i32> {
    // A thread that has stopped and then does not run has been frozen, and a retry would only wait again.
    let code = next_stop(thread, Instant::now() + PATIENCE)
        .map_err(|_| anyhow!("thread {thread} did not run within {PATIENCE:?}: is it frozen?"))?;
    code.filter(|code| code >> 8 != libc::PTRACE_EVENT_EXIT).context("it has exited")
}

/// Lets a thread go as far as the point where it would return to user mode.
fn stop_again(thread: Pid, signal: i32) -> Result<()> {
    ptrace::interrupt(thread.for_nix())?;
    resume(libc::PTRACE_CONT, thread, signal);
    ensure!(wait(thread)? >> 8 == libc::PTRACE_EVENT_STOP, NotNow::Signalled);
    Ok(())
}

/// What the installer expects on its stack.
fn frame(gate: u64, mask: u64, mut r: user_regs_struct) -> [u64; 15] {
    const ERESTARTSYS: i64 = 512;
    const ERESTART_RESTARTBLOCK: i64 = 516;
    // Should it return by itself, an interrupted system call must be made again.
    match (r.orig_rax as i64, (r.rax as i64).wrapping_neg()) {
        (0.., ERESTARTSYS..=ERESTARTNOHAND) => (r.rax, r.rip) = (r.orig_rax, r.rip - 2),
        (0.., ERESTART_RESTARTBLOCK) => {
            (r.rax, r.rip) = (libc::SYS_restart_syscall as u64, r.rip - 2)
        }
        _ => {}
    }
    let mut name = [0_u8; 16];
    name[..layout::NAME.count_bytes()].copy_from_slice(layout::NAME.to_bytes());
    let name: [u64; 2] = bytemuck::cast(name);
    [
        gate, mask, name[0], name[1], r.rax, r.rcx, r.rdx, r.rsi, r.rdi, r.r8, r.r9, r.r10, r.r11,
        r.eflags, r.rip,
    ]
}

/// The installer's system calls, with the arguments that are known beforehand.
fn calls(gate: u64) -> [SystemCall; 5] {
    let mmap = |address, length, protection, flags| {
        let arguments = [Some(address), Some(length), Some(protection), Some(flags), None, Some(0)];
        SystemCall { name: "mmap", number: libc::SYS_mmap, arguments }
    };
    [
        SystemCall {
            name: "memfd_create",
            number: libc::SYS_memfd_create,
            arguments: [None, Some(1), None, None, None, None],
        },
        mmap(gate, layout::TOTAL_BYTES, 5, 0x10_0002),
        mmap(gate + layout::FILE_BYTES, layout::TOTAL_BYTES - layout::FILE_BYTES, 3, 0x32),
        SystemCall { name: "close", number: libc::SYS_close, arguments: [None; 6] },
        SystemCall {
            name: "rt_sigprocmask",
            number: libc::SYS_rt_sigprocmask,
            arguments: [Some(2), None, Some(0), Some(8), None, None],
        },
    ]
}

/// Makes one of the requests that take the size of a buffer and then its address.
fn transfer<T: bytemuck::Pod>(
    request: libc::c_uint,
    thread: Pid,
    buffer: &mut T,
) -> nix::Result<()> {
    // SAFETY: the kernel keeps within the size given, and any bytes are a valid `T`.
    Errno::result(unsafe { libc::ptrace(request, thread.0, size_of::<T>(), &raw mut *buffer) })
        .map(drop)
}

/// The kernel aborts a restartable sequence when its thread is interrupted, but would not notice if the
/// thread went elsewhere first and was then put back.
fn is_in_restartable_sequence(thread: Pid, memory: &File, pc: u64) -> bool {
    let word = |address: u64| {
        let mut bytes = [0; 8];
        memory.read_exact_at(&mut bytes, address).ok().map(|()| u64::from_le_bytes(bytes))
    };
    let mut configuration = [0_u64; 3];
    let mut is_inside = || {
        transfer(libc::PTRACE_GET_RSEQ_CONFIGURATION, thread, &mut configuration).ok()?;
        let sequence = word(configuration[0].wrapping_add(8))?;
        Some(pc.wrapping_sub(word(sequence.wrapping_add(8))?) < word(sequence.wrapping_add(16))?)
    };
    is_inside() == Some(true)
}
