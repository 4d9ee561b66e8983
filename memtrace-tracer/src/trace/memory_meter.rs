//! Follows a process's resident memory and its limit, as the kernel counts them.

use std::time::{Duration, Instant};

use memtrace_profile::trace::Levels;

use crate::target::{MemoryLimit, Process, Resident};

/// Swap and the limit cost more to read, and are read only this often.
const SLOW_FIGURES: Duration = Duration::from_secs(10);
/// So is shared memory, unless the pages that are not anonymous change by this much at once.
const BACKED_STEP_BYTES: u64 = 256 << 10;
/// Memory stands still if it changes by less than this many bytes in this long.
const STILL_BYTES: u64 = 128 << 10;
const STILL_TIME: Duration = Duration::from_secs(16);

pub(super) struct MemoryMeter {
    /// Once the process has gone, its last figures stand.
    levels: Levels,
    limit: MemoryLimit,
    resident: Option<Resident>,
    all_read_at: Instant,
    /// The time and the bytes of the reading from which stillness is being measured.
    mark: (Instant, u64),
    is_still: bool,
}

impl MemoryMeter {
    pub(super) fn new(process: &Process, limit: MemoryLimit) -> Self {
        let (levels, resident) = (Levels::default(), Resident::open(process).ok());
        let now = Instant::now();
        let mut meter =
            Self { levels, limit, resident, all_read_at: now, mark: (now, 0), is_still: false };
        meter.read_all(process);
        meter
    }

    pub(super) fn levels(&self) -> &Levels {
        &self.levels
    }

    pub(super) fn is_still(&self) -> bool {
        self.is_still
    }

    /// Reads what changes often, and now and then the rest.
    pub(super) fn follow(&mut self, process: &Process) {
        let backed = self.levels.resident_bytes.saturating_sub(self.levels.anonymous_bytes);
        match self.resident.as_ref().and_then(Resident::read) {
            // Memory that has gone may have gone to swap, so a fall has everything read.
            Some((all, anonymous))
                if all >= self.levels.resident_bytes
                    && (all - anonymous).abs_diff(backed) < BACKED_STEP_BYTES
                    && self.all_read_at.elapsed() < SLOW_FIGURES =>
            {
                (self.levels.resident_bytes, self.levels.anonymous_bytes) = (all, anonymous);
            }
            _ => self.read_all(process),
        }
        let (now, bytes) = (Instant::now(), self.levels.held_bytes());
        let has_moved = bytes.abs_diff(self.mark.1) >= STILL_BYTES;
        if has_moved || now >= self.mark.0 + STILL_TIME {
            (self.mark, self.is_still) = ((now, bytes), !has_moved);
        }
    }

    pub(super) fn read_all(&mut self, process: &Process) {
        let Ok(status) = process.status() else { return };
        let Some(resident) = status.bytes("VmRSS") else { return };
        self.levels.resident_bytes = resident;
        self.levels.anonymous_bytes = status.bytes("RssAnon").unwrap_or(0);
        self.levels.shared_bytes = status.bytes("RssShmem").unwrap_or(0);
        self.levels.swapped_bytes = status.bytes("VmSwap").unwrap_or(0);
        self.levels.limit_bytes = self.limit.bytes();
        self.all_read_at = Instant::now();
    }
}
