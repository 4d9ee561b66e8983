//! A process's resident memory, as cheaply as it can be read again and again.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;

use super::page::page_bytes;
use super::process::Process;

pub(crate) struct Resident(File);

impl Resident {
    pub(crate) fn open(process: &Process) -> io::Result<Self> {
        File::open(process.path("statm")).map(Self)
    }

    /// Returns all of the resident bytes, and then the anonymous ones. `None` once the process has gone.
    pub(crate) fn read(&self) -> Option<(u64, u64)> {
        let mut line = [0; 128];
        let length = self.0.read_at(&mut line, 0).ok()?;
        let mut pages =
            str::from_utf8(&line[..length]).ok()?.split(' ').skip(1).map(str::parse::<u64>);
        let (all, shared) = (pages.next()?.ok()?, pages.next()?.ok()?);
        (all > 0).then(|| (all * page_bytes(), all.saturating_sub(shared) * page_bytes()))
    }
}
