//! Remembers the frame and the rule at addresses that were walked lately. A program allocates from few
//! places, and each search of the tables costs a dozen cache misses.

use aya_ebpf::macros::map;
use aya_ebpf::maps::Array;
use memtrace_common::frame::Frame;
use memtrace_common::shared::Shared;

const BITS: u32 = 12;
const GOLDEN_RATIO: u64 = 0x9e37_79b9_7f4a_7c15;

#[map]
static RECENT: Array<Entry> = Array::with_max_entries(1 << BITS, 0);

/// All CPUs share these without a lock. One that is read while it is being written fails its check.
#[repr(C)]
struct Entry {
    /// The exclusive or of the key and the other two fields.
    check: Shared,
    frame: Shared,
    rule: Shared,
}

/// An address under one table of code ranges. A process gets a new table whenever its code changes,
/// so nothing has to be forgotten.
#[derive(Clone, Copy)]
pub(super) struct Key(u64);

impl Key {
    #[inline(always)]
    pub(super) fn new(code_ranges: u64, pc: u64) -> Self {
        Self((code_ranges.wrapping_mul(GOLDEN_RATIO) ^ pc).wrapping_mul(GOLDEN_RATIO))
    }

    #[inline(always)]
    fn entry(self) -> Option<&'static Entry> {
        RECENT.get((self.0 >> (64 - BITS)) as u32)
    }

    #[inline(always)]
    pub(super) fn recall(self) -> Option<(Frame, u64)> {
        let entry = self.entry()?;
        let (frame, rule) = (entry.frame.get(), entry.rule.get());
        (entry.check.get() == self.0 ^ frame ^ rule).then_some((Frame(frame), rule))
    }

    #[inline(always)]
    pub(super) fn remember(self, frame: Frame, rule: u64) {
        if let Some(entry) = self.entry() {
            entry.frame.set(frame.0);
            entry.rule.set(rule);
            entry.check.set(self.0 ^ frame.0 ^ rule);
        }
    }
}
