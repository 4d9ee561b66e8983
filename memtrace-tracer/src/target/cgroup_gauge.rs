//! A memory cgroup's total and its count of OOM kills, as cheaply as they can be read again and again.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;

use super::charge::figure;

/// The files stay bound to one cgroup. Once that is removed, reads fail, even if another takes its name.
pub(crate) struct CgroupGauge {
    total: File,
    events: File,
}

impl CgroupGauge {
    pub(super) fn new(total: File, events: File) -> Self {
        Self { total, events }
    }

    pub(crate) fn total(&self) -> io::Result<u64> {
        read(&self.total, |text| text.trim().parse().ok())
    }

    pub(crate) fn oom_kills(&self) -> io::Result<u64> {
        read(&self.events, |text| Some(figure(text, "oom_kill")))
    }
}

fn read(file: &File, parse: impl FnOnce(&str) -> Option<u64>) -> io::Result<u64> {
    let mut bytes = [0; 512];
    let length = file.read_at(&mut bytes, 0)?;
    str::from_utf8(&bytes[..length]).ok().and_then(parse).ok_or(io::ErrorKind::InvalidData.into())
}
