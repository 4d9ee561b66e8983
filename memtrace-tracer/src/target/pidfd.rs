//! Tells a process from a later one that has been given its ID.

use std::io;
use std::os::fd::{AsFd, OwnedFd};

use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use rustix::process::{PidfdFlags, Signal, pidfd_open, pidfd_send_signal};

use crate::model::Pid;

#[derive(Debug)]
pub(crate) struct PidFd(OwnedFd);

impl PidFd {
    pub(crate) fn open(pid: Pid) -> io::Result<Self> {
        let pid = pid.0.try_into().ok().and_then(rustix::process::Pid::from_raw);
        Ok(Self(pidfd_open(pid.ok_or(io::ErrorKind::InvalidInput)?, PidfdFlags::empty())?))
    }

    pub(crate) fn resume(&self) -> io::Result<()> {
        Ok(pidfd_send_signal(&self.0, Signal::CONT)?)
    }

    pub(crate) fn has_exited(&self) -> bool {
        is_readable(&self.0)
    }
}

pub(crate) fn is_readable(fd: impl AsFd) -> bool {
    poll(&mut [PollFd::new(fd.as_fd(), PollFlags::POLLIN)], PollTimeout::ZERO) == Ok(1)
}
