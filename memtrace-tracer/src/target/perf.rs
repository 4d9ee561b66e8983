//! Opens perf events on a thread.

use std::ffi::CStr;
use std::io;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};
use std::time::Duration;

use nix::errno::Errno;
use nix::fcntl::{FcntlArg, OFlag, fcntl};
use perf_event_open_sys::bindings::{
    PERF_COUNT_SW_CPU_CLOCK, PERF_FLAG_FD_CLOEXEC, PERF_TYPE_SOFTWARE, perf_event_attr,
};

use super::restrictions::explain_perf_refusal;
use crate::model::Pid;

/// Opens an event on one thread, wherever it runs. A `uprobe_path` goes in the attributes.
pub(crate) fn open_event(
    mut attributes: perf_event_attr,
    uprobe_path: Option<&CStr>,
    thread: Pid,
) -> io::Result<OwnedFd> {
    attributes.size = size_of::<perf_event_attr>() as u32;
    attributes.config1 = uprobe_path.map_or(0, |path| path.as_ptr().expose_provenance() as u64);
    let flags = PERF_FLAG_FD_CLOEXEC.into();
    // SAFETY: the attributes state their own size, and their one address is a live string.
    match unsafe {
        perf_event_open_sys::perf_event_open(&mut attributes, thread.0 as i32, -1, -1, flags)
    } {
        ..0 => Err(explain_perf_refusal(io::Error::last_os_error(), uprobe_path.is_some())),
        // SAFETY: the descriptor is new.
        fd => Ok(unsafe { OwnedFd::from_raw_fd(fd) }),
    }
}

/// The attributes of a timer that fires each time its thread has been on a CPU for `period`.
pub(crate) fn cpu_timer(period: Duration) -> perf_event_attr {
    let (type_, config) = (PERF_TYPE_SOFTWARE, PERF_COUNT_SW_CPU_CLOCK.into());
    let mut attributes = perf_event_attr { type_, config, ..perf_event_attr::default() };
    attributes.sample_period = period.as_nanos() as u64;
    attributes
}

/// Has a thread sent `signal` when a timer finds it in user mode, until the result is dropped.
///
/// The timer's interrupt raises another, which `perf_event_wakeup` handles before the thread's next
/// instruction. So the signal never finds the thread inside a system call.
pub(super) fn signal_in_user_mode(thread: Pid, signal: i32) -> io::Result<OwnedFd> {
    const PERIOD: Duration = Duration::from_micros(100);
    const F_SETSIG: i32 = 10;
    const F_SETOWN_EX: i32 = 15;
    const F_OWNER_TID: u32 = 0;
    let mut attributes = cpu_timer(PERIOD);
    attributes.set_exclude_kernel(1);
    let event = open_event(attributes, None, thread)?;
    let owner = [F_OWNER_TID, thread.0];
    // SAFETY: `owner` has the layout of a `struct f_owner_ex`, and the other command takes a number.
    unsafe {
        Errno::result(libc::fcntl(event.as_raw_fd(), F_SETOWN_EX, &raw const owner))?;
        Errno::result(libc::fcntl(event.as_raw_fd(), F_SETSIG, signal))?;
    }
    fcntl(&event, FcntlArg::F_SETFL(OFlag::O_ASYNC))?;
    Ok(event)
}
