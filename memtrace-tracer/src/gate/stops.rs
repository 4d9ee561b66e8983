//! Takes a borrowed thread from one stop under ptrace to the next.

use anyhow::{Result, bail, ensure};
use nix::errno::Errno;
use nix::sys::ptrace;

use crate::model::Pid;
use crate::target::borrow::{LONG_WAIT, NotNow};
use crate::target::ptrace::{Wait, next_stop, resume};

/// The thread has been sent to make a call, and will make it once it runs.
#[derive(Debug, thiserror::Error)]
#[error("its thread did not run within {LONG_WAIT:?}: is it frozen?")]
pub(crate) struct Stalled;

/// Returns the code of the thread's next stop.
pub(super) fn wait(thread: Pid) -> Result<i32> {
    match next_stop(thread, LONG_WAIT) {
        Wait::Stopped(code) if code >> 8 != libc::PTRACE_EVENT_EXIT => Ok(code),
        Wait::Stopped(_) | Wait::Exited => bail!("it has exited"),
        Wait::TimedOut => bail!(Stalled),
    }
}

/// Lets a thread go as far as the point where it would return to user mode.
pub(super) fn stop_again(thread: Pid, signal: i32) -> Result<()> {
    ptrace::interrupt(thread.for_nix())?;
    resume(libc::PTRACE_CONT, thread, signal);
    ensure!(wait(thread)? >> 8 == libc::PTRACE_EVENT_STOP, NotNow::Signalled);
    Ok(())
}

/// Makes one of the requests that take the size of a buffer and then its address.
pub(super) fn transfer<T: bytemuck::Pod>(
    request: libc::c_uint,
    thread: Pid,
    buffer: &mut T,
) -> nix::Result<()> {
    // SAFETY: the kernel keeps within the size given, and any bytes are a valid `T`.
    Errno::result(unsafe { libc::ptrace(request, thread.0, size_of::<T>(), &raw mut *buffer) })
        .map(drop)
}

pub(super) fn signal_mask(thread: Pid) -> nix::Result<u64> {
    let mut mask = 0;
    transfer(libc::PTRACE_GETSIGMASK, thread, &mut mask).map(|()| mask)
}

pub(super) fn set_signal_mask(thread: Pid, mut mask: u64) -> nix::Result<()> {
    transfer(libc::PTRACE_SETSIGMASK, thread, &mut mask)
}
