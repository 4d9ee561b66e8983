//! Where everything lies, in bytes from the start of a gate.

use std::ffi::CStr;
use std::ops::Range;

use bytemuck::{Pod, Zeroable};

/// The name of the memory file, by which `/proc/PID/maps` shows a gate.
pub const NAME: &CStr = c"memtrace-gate";

// The file, which is mapped for reading and running. It begins with `gate.s`.

/// A count, then the start and end of each piece of code from which a call is a nested one.
pub(crate) const ALLOCATOR_CODE: Range<u64> = 0x1000..0x3000;
pub const STUBS: Range<u64> = 0x3000..0x8000;
/// The patches, so that anyone can undo them.
pub(crate) const MANIFEST: Range<u64> = 0x8000..FILE_BYTES;
pub const FILE_BYTES: u64 = 0xa000;

// Private memory, zero at first.

pub const SETTINGS: u64 = FILE_BYTES;
/// A cache line for each: the bytes left until a sample, then the interval they were drawn at.
pub const COUNTDOWNS: Range<u64> = SETTINGS + 0x1000..SETTINGS + 0x1000 + (64 << COUNTDOWN_BITS);
/// For each hash of an address, how many sampled blocks have it.
pub const FILTER: u64 = COUNTDOWNS.end;
/// The sampled blocks, in buckets of eight. Four hashes, far apart, share a bucket.
pub(crate) const SET: u64 = FILTER + (1 << FILTER_BITS);
pub const TOTAL_BYTES: u64 = SET + (16 << FILTER_BITS);

pub(crate) const COUNTDOWN_BITS: u32 = 10;
pub(crate) const FILTER_BITS: u32 = 16;
/// 2^16 over the golden ratio, which spreads addresses that are evenly spaced.
pub(crate) const HASH_FACTOR: i32 = 0x9e37;
/// Gives blocks 16 bytes apart the next byte of the filter, so that a program's working set needs
/// few cache lines of it; and being odd, still spreads blocks that are pages apart.
pub(crate) const FILTER_FACTOR: i32 = 4255;

/// How many blocks the set holds with room to spare: three to a bucket.
pub const CAPACITY: u64 = 3 << (FILTER_BITS - 2);

#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct Settings {
    /// The mean number of bytes between samples; 0 samples everything.
    pub interval: u64,
    /// How many samples may be taken before the gate doubles the interval by itself. So a gate that
    /// nobody attends soon samples next to nothing.
    pub credit: u64,
    /// The credit after each doubling.
    pub refill: u64,
    pub random_state: u64,
}

/// What a stub tells `gate.s` about a function.
pub(crate) mod flags {
    /// Its first argument is a block that it replaces.
    pub(crate) const RESIZES: i32 = 1;
    /// It stores the block at its first argument, and returns zero if it did.
    pub(crate) const STORES: i32 = 2;
    /// It is `xallocx`.
    pub(crate) const IN_PLACE: i32 = 4;
    pub(crate) const THROWS: i32 = 8;
    /// Its substitute takes the first two arguments the other way round.
    pub(crate) const SWAPS: i32 = 16;
}
