//! Tells which cgroup a page is charged to. A page stays charged where it was first touched, also when
//! its process is moved to another cgroup.

use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::FileExt;

use super::pagemap::Pagemap;
use crate::target::MemoryCgroup;

/// Pages that were touched together tend to have neighbouring frames, so this many are read at once.
const BATCH: usize = 8;

pub(super) struct Frames {
    file: File,
    inodes: Vec<u64>,
}

impl Frames {
    /// `None` if memtrace may not see physical frames, which takes `CAP_SYS_ADMIN`.
    pub(super) fn of(cgroup: &MemoryCgroup) -> Option<Self> {
        Some(Self { file: File::open("/proc/kpagecgroup").ok()?, inodes: cgroup.inodes() })
    }

    /// The share of the resident pages in `range` that are not charged to another cgroup.
    pub(super) fn own_share(&self, map: &Pagemap, range: Range<u64>) -> f64 {
        let (mut own, mut all) = (0_u64, 0_u64);
        let (mut batch, mut inodes) = (None, [0_u64; BATCH]);
        for frame in map.frames(range).filter(|&frame| frame != 0) {
            let first = frame - frame % BATCH as u64;
            if batch.replace(first) != Some(first) {
                inodes.fill(0);
                let _ = self.file.read_at(bytemuck::bytes_of_mut(&mut inodes), 8 * first);
            }
            // The page of zeros is charged to nobody.
            let inode = inodes[frame as usize % BATCH];
            all += u64::from(inode != 0);
            own += u64::from(self.inodes.contains(&inode));
        }
        if all == 0 { 1.0 } else { own as f64 / all as f64 }
    }
}
