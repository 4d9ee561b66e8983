//! `gate.s`, assembled with the rest of memtrace and kept as data to be copied into targets.

use std::mem::offset_of;

use memtrace_common::address::FileOffset;
use memtrace_common::probe::OldBlock;
use memtrace_common::sampling::{MAX_INTERVAL, MIN_INTERVAL};

pub use crate::arch::stub::NOP_AFTER_JUMP;
use crate::layout::{self, CallFlags, GateSettings};

std::arch::global_asm!(
    crate::arch::source!(),
    ALLOCATOR_CODE = const layout::ALLOCATOR_CODE.start,
    IS_ADOPTING = const layout::IS_ADOPTING,
    ADOPTED_COUNT = const layout::ADOPTED_COUNT,
    ADOPTED = const layout::ADOPTED,
    FILTER = const layout::FILTER.start,
    OVERFLOWED = const layout::OVERFLOWED,
    FILTER_BITS = const layout::FILTER_BITS,
    BUCKET_BITS = const layout::BUCKET_BITS,
    FILTER_FACTOR = const layout::FILTER_FACTOR,
    HASH_FACTOR = const layout::HASH_FACTOR,
    COUNTDOWN_BITS = const layout::COUNTDOWN_BITS,
    SET = const layout::SET,
    INTERVAL = const layout::SETTINGS + offset_of!(GateSettings, interval) as u64,
    CREDIT = const layout::SETTINGS + offset_of!(GateSettings, credit) as u64,
    REFILL = const layout::SETTINGS + offset_of!(GateSettings, refill) as u64,
    RANDOM_STATE = const layout::SETTINGS + offset_of!(GateSettings, random_state) as u64,
    MIN_INTERVAL = const MIN_INTERVAL,
    MAX_INTERVAL = const MAX_INTERVAL,
    RESIZES = const CallFlags::RESIZES.bits(),
    STORES = const CallFlags::STORES.bits(),
    IN_PLACE = const CallFlags::IN_PLACE.bits(),
    THROWS = const CallFlags::THROWS.bits(),
    SWAPS = const CallFlags::SWAPS.bits(),
    IN_HEAP = const CallFlags::IN_HEAP.bits(),
    RELEASED = const OldBlock::RELEASED.0,
    KEPT = const OldBlock::KEPT.0,
);

/// The address of a label that `gate.s` exports.
macro_rules! label {
    ($name:literal) => {{
        unsafe extern "C" {
            #[link_name = concat!("memtrace_gate_", $name)]
            static LABEL: [u8; 0];
        }
        (&raw const LABEL).cast::<u8>()
    }};
}
#[allow(unused_imports, reason = "only the stubs of arm64 are made of pieces of that code")]
pub(crate) use label;

pub(crate) fn between(start: *const u8, end: *const u8) -> &'static [u8] {
    // SAFETY: both are labels in one constant section, and in this order.
    unsafe { std::slice::from_raw_parts(start, end.addr() - start.addr()) }
}

pub(crate) fn offset(label: *const u8) -> u64 {
    between(label!("start"), label).len() as u64
}

pub(crate) fn code() -> &'static [u8] {
    between(label!("start"), label!("end"))
}

/// The code through which a borrowed thread makes system calls, and the offsets of its entries.
pub struct DetourCode {
    pub bytes: &'static [u8],
    /// This entry is for a call that returns a new descriptor.
    pub opening: u64,
    /// This entry is for an `mmap` of that descriptor.
    pub with_file: u64,
    pub plain: u64,
}

pub fn detour_code() -> DetourCode {
    let offset = |entry| between(label!("detour"), entry).len() as u64;
    DetourCode {
        bytes: between(label!("detour"), label!("detour_end")),
        opening: 0,
        with_file: offset(label!("detour_with_file")),
        plain: offset(label!("detour_plain")),
    }
}

/// The offsets of the routines that stubs jump to.
pub(crate) struct Routines {
    pub(crate) allocate: u64,
    pub(crate) wrap: u64,
    pub(crate) free: u64,
}

pub(crate) fn routines() -> Routines {
    Routines {
        allocate: offset(label!("allocate")),
        wrap: offset(label!("wrap")),
        free: offset(label!("free")),
    }
}

/// The offsets of the jumps to probe. `memtrace_common::probe::Role` says what each reports.
pub struct ProbeOffsets {
    pub free: FileOffset,
    pub take: FileOffset,
    pub sample: FileOffset,
    pub heap: FileOffset,
}

pub fn probe_offsets() -> ProbeOffsets {
    ProbeOffsets {
        free: FileOffset(offset(label!("probe_free"))),
        take: FileOffset(offset(label!("probe_take"))),
        sample: FileOffset(offset(label!("probe_sample"))),
        heap: FileOffset(offset(label!("probe_heap"))),
    }
}
