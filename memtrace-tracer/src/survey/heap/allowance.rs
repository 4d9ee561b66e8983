//! How much memory a scan may take for itself, and how much it needs.

use procfs_core::{FromRead, Meminfo};

use super::failure::{Result, ScanFailure};
use crate::model::Pid;
use crate::target::{Cgroup, Process};

/// The tables that have a fixed bound, such as those of shapes and of paths, stay under this together.
const TABLES_BYTES: u64 = 32 << 20;
/// A block takes 12 bytes while the blocks are sorted. Later it takes 4 in their table, 4 for its mark, 2 for
/// its digest, and a few bits.
const BLOCK_BYTES: u64 = 12;
const POINTER_BYTES: u64 = 4;

#[derive(Clone, Copy)]
pub(super) struct Allowance {
    bytes: u64,
    remedy: &'static str,
}

impl Allowance {
    pub(super) fn of(bytes: u64) -> Self {
        Self { bytes, remedy: "Raise --max-memory" }
    }

    /// Half of what is left to memtrace, which may share its cgroup or its machine with the target. A daemon's
    /// `share` and a user's `max_bytes` can only lower that.
    pub(super) fn now(share: Option<u64>, max_bytes: Option<u64>) -> Self {
        let in_machine = Meminfo::from_file("/proc/meminfo").ok().and_then(|it| it.mem_available);
        let in_cgroup = || {
            let own = Process::open(Pid::own()).ok()?;
            Cgroup::of(&own).of_memory(&own)?.charge().ok()?.usage().room_bytes
        };
        let halves = in_machine.into_iter().chain(in_cgroup()).map(|left| left / 2);
        let bytes = halves.chain(share).min().unwrap_or(u64::MAX);
        let remedy = "That is all that memtrace can spare. Give it more memory, as by a higher limit on its container";
        max_bytes.filter(|&most| most < bytes).map_or(Self { bytes, remedy }, Self::of)
    }

    pub(super) fn max_blocks(self) -> usize {
        (self.bytes.saturating_sub(TABLES_BYTES) / BLOCK_BYTES) as usize
    }

    /// Fails unless there is room for so many blocks, their index, and so many pointers between them.
    pub(super) fn check(self, blocks: usize, index_bytes: u64, pointers: u64) -> Result<()> {
        let needed =
            TABLES_BYTES + blocks as u64 * BLOCK_BYTES + index_bytes + pointers * POINTER_BYTES;
        match needed <= self.bytes {
            true if pointers > u32::MAX.into() => Err(ScanFailure::Countless),
            true => Ok(()),
            false => {
                Err(ScanFailure::TooLarge { needed, allowed: self.bytes, remedy: self.remedy })
            }
        }
    }
}
