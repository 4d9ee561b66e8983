//! Reads a Go heap profile from memory that is the fuzzer's.

use memtrace_common::memory::Memory;

use super::buckets::Buckets;
use crate::target::TargetMemory;

/// The first words are three heads of the list, each with a rate. Returns the bytes held in the end.
pub(crate) fn run(memory: &TargetMemory) -> Option<u64> {
    let (mut buckets, mut held) = (Buckets::default(), None);
    for head in [0, 16, 32] {
        let totals = buckets.read(head, memory.read(head + 8)?, memory).unwrap_or_default();
        totals.keys().for_each(|&stack| _ = buckets.addresses(stack, memory));
        held = totals.values().map(|it| it.held.bytes).max().or(held);
    }
    held
}

/// A list of one bucket, with two frames and one block of 64 bytes that has not been freed.
pub(crate) fn seed() -> Vec<u8> {
    bytemuck::cast_slice::<u64, u8>(&[48, 1, 48, 1, 48, 1, 0, 0, 1, 0, 64, 2, 0x1000, 0x2000, 3, 2])
        .to_vec()
}
