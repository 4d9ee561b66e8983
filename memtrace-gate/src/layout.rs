//! Where everything lies, in bytes from the start of a gate.

use std::ffi::CStr;
use std::ops::Range;

use bitflags::bitflags;
use bytemuck::{Pod, Zeroable};
use memtrace_common::arch::MAX_PAGE_BYTES;

/// The name of the memory file, by which `/proc/PID/maps` shows a gate.
pub const NAME: &CStr = c"memtrace-gate";

// The file, which is mapped for reading and running. It begins with `gate.s`.

/// A count, then the start and end of each piece of code from which a call is a nested one.
pub const ALLOCATOR_CODE: Range<u64> = 0x800..0x1800;
pub const STUBS: Range<u64> = 0x1800..0x8000;
/// The patches and the redirects, so that anyone can undo them.
pub const MANIFEST: Range<u64> = 0x8000..0x9000;
pub const FILE_BYTES: u64 = (MANIFEST.end + 0x1000).next_multiple_of(MAX_PAGE_BYTES);
/// A borrowed thread can run a detour in the rest of the file.
pub const UNUSED: Range<u64> = MANIFEST.end..FILE_BYTES;

// Private memory, zero at first.

pub const SETTINGS: u64 = FILE_BYTES;
/// This word is nonzero while a trace moves here from direct probes. The set does not know that
/// trace's blocks yet, so every free is reported, and every bit of the filter is set.
pub const IS_ADOPTING: u64 = SETTINGS + 0x100;
/// One more than the length of [`ADOPTED`], once that list is complete. The next free then adopts
/// the blocks. Only the gate can do that, since the set takes atomic instructions.
pub const ADOPTED_COUNT: u64 = IS_ADOPTING + 8;
/// A cache line for each: the bytes left until a sample, then the interval they were drawn at.
pub const COUNTDOWNS: Range<u64> = SETTINGS + 0x1000..SETTINGS + 0x1000 + (64 << COUNTDOWN_BITS);
/// A bit for each hash of an address, which is set if a sampled block may have that hash. Every free reads this,
/// so it must be small enough to stay in the cache, and yet have many more bits than there are blocks.
pub const FILTER: Range<u64> = COUNTDOWNS.end..COUNTDOWNS.end + (1 << FILTER_BITS) / 8;
/// A bit for each hash, which is set for good once the set has had no room for a block with that hash.
pub const OVERFLOWED: u64 = FILTER.end;
/// The sampled blocks, in buckets of eight. Hashes with the same low bits share a bucket.
pub const SET: u64 = OVERFLOWED + (1 << FILTER_BITS) / 8;
/// The addresses of the blocks that direct probes have recorded.
pub const ADOPTED: u64 = SET + (64 << BUCKET_BITS);
pub const TOTAL_BYTES: u64 = (ADOPTED + 8 * MAX_ADOPTED).next_multiple_of(MAX_PAGE_BYTES);

pub const COUNTDOWN_BITS: u32 = 10;
pub const FILTER_BITS: u32 = 19;
pub const BUCKET_BITS: u32 = 14;
/// 2^16 over the golden ratio, which spreads addresses that are evenly spaced.
pub const HASH_FACTOR: i32 = 0x9e37;
/// Gives blocks 16 bytes apart the next bit of the filter, so that a program's working set needs
/// few cache lines of it; and being odd, still spreads blocks that are pages apart.
pub const FILTER_FACTOR: i32 = 533;

/// How many blocks the set holds with room to spare: three to a bucket.
pub const CAPACITY: u64 = 3 << BUCKET_BITS;
pub const MAX_ADOPTED: u64 = CAPACITY / 2;

#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct GateSettings {
    /// The mean number of bytes between samples; 0 samples everything.
    pub interval: u64,
    /// How many samples may be taken before the gate doubles the interval by itself. So a gate that
    /// nobody attends soon samples next to nothing.
    pub credit: u64,
    /// The credit after each doubling.
    pub refill: u64,
    pub random_state: u64,
}

bitflags! {
    /// What a stub tells `gate.s` about a function.
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub struct CallFlags: i32 {
        /// The function's first argument is a block that it replaces.
        const RESIZES = 1;
        /// The function stores the block at its first argument, and returns zero if it did.
        const STORES = 2;
        /// The function is `xallocx`.
        const IN_PLACE = 4;
        const THROWS = 8;
        /// The function's substitute takes the first two arguments the other way round.
        const SWAPS = 16;
        /// The function's first argument is a private heap, and any block that it replaces is the second.
        const IN_HEAP = 32;
    }
}
