//! The ID of a process or a thread.

use std::fmt;
use std::str::FromStr;

/// The ID of a process or a thread, in our own PID namespace.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Pid(pub u32);

impl Pid {
    pub fn own() -> Self {
        Self(std::process::id())
    }

    pub(crate) fn for_nix(self) -> nix::unistd::Pid {
        nix::unistd::Pid::from_raw(self.0 as i32)
    }
}

impl fmt::Display for Pid {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

impl FromStr for Pid {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match text.trim().parse::<i32>() {
            Ok(pid @ 1..) => Ok(Self(pid as u32)),
            _ => Err(format!("`{text}` is not a process ID. Find one with `pgrep` or `ps`")),
        }
    }
}
