//! `/proc/PID/status`, of a process or of one thread.

use std::str::FromStr;
use std::{fs, io};

use crate::model::Pid;

pub(crate) struct Status(String);

impl Status {
    pub(crate) fn of(pid: Pid) -> io::Result<Self> {
        Ok(Self::parse(&fs::read(format!("/proc/{pid}/status"))?))
    }

    pub(super) fn parse(bytes: &[u8]) -> Self {
        Self(String::from_utf8_lossy(bytes).into_owned())
    }

    pub(crate) fn is_zombie(&self) -> bool {
        self.text("State").is_some_and(|state| state.starts_with('Z'))
    }

    /// A kernel thread has no memory, and nor has a thread that has all but exited.
    pub(crate) fn has_memory(&self) -> bool {
        self.text("VmRSS").is_some()
    }

    pub(crate) fn text(&self, field: &str) -> Option<&str> {
        self.0.lines().find_map(|line| Some(line.strip_prefix(field)?.strip_prefix(':')?.trim()))
    }

    /// A set of signals, with a bit for each.
    pub(crate) fn signals(&self, field: &str) -> Option<u64> {
        u64::from_str_radix(self.text(field)?, 16).ok()
    }

    pub(crate) fn number<T: FromStr>(&self, field: &str) -> Option<T> {
        self.text(field)?.trim_end_matches(" kB").parse().ok()
    }

    /// The ID that the process knows itself by.
    pub(crate) fn innermost_pid(&self) -> Option<u32> {
        self.text("NStgid")?.rsplit('\t').next()?.parse().ok()
    }

    pub(crate) fn effective_user(&self) -> Option<u32> {
        self.text("Uid")?.split('\t').nth(1)?.parse().ok()
    }

    pub(crate) fn bytes(&self, field: &str) -> Option<u64> {
        self.number::<u64>(field)?.checked_mul(1024)
    }
}
