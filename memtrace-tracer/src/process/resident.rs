//! A process's resident memory, as cheaply as it can be read again and again.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;

use super::Process;

const PAGE_BYTES: u64 = 4096;

pub struct Resident(File);

impl Resident {
    pub fn open(process: &Process) -> io::Result<Self> {
        File::open(process.path("statm")).map(Self)
    }

    /// All its resident bytes, and the anonymous ones. `None` once it has gone.
    pub fn read(&self) -> Option<(u64, u64)> {
        let mut line = [0; 128];
        let length = self.0.read_at(&mut line, 0).ok()?;
        let mut pages =
            str::from_utf8(&line[..length]).ok()?.split(' ').skip(1).map(str::parse::<u64>);
        let (all, shared) = (pages.next()?.ok()?, pages.next()?.ok()?);
        (all > 0).then(|| (all * PAGE_BYTES, all.saturating_sub(shared) * PAGE_BYTES))
    }
}
