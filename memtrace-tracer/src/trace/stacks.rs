//! Keeps the stacks that the kernel has reported until a change uses them.
//!
//! The kernel reports a stack once, and from then on sends only its hash. Some stacks are never used,
//! such as that of an `mprotect` which changes nothing. Before one of those is dropped, the kernel is
//! made to forget it, so that it is reported again if it comes back.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use memtrace_common::ledger::StackHash;

use crate::model::{RawChange, RawStack};

/// A stack waits this long for a change, and then as long again after the kernel has forgotten it.
const PATIENCE: Duration = Duration::from_secs(1);

#[derive(Clone, Copy)]
enum Since {
    Reported(Instant),
    Forgotten(Instant),
}

#[derive(Default)]
pub(super) struct StackBuffer(HashMap<StackHash, (RawStack, Since)>);

impl StackBuffer {
    /// With its map full the kernel reports a stack again and again, so `stack` is called only for a new one.
    pub(super) fn add(&mut self, hash: StackHash, now: Instant, stack: impl FnOnce() -> RawStack) {
        let since = Since::Reported(now);
        self.0.entry(hash).or_insert_with(|| (stack(), since)).1 = since;
    }

    /// A stack that no change has used yet.
    pub(super) fn unused(&self, hash: StackHash) -> Option<&RawStack> {
        self.0.get(&hash).map(|(stack, _)| stack)
    }

    pub(super) fn take(&mut self, hash: StackHash) -> Option<RawStack> {
        self.0.remove(&hash).map(|(stack, _)| stack)
    }

    pub(super) fn take_used(&mut self, changes: &[RawChange]) -> HashMap<StackHash, RawStack> {
        let hashes = changes.iter().flat_map(|change| [change.stack, change.origin]);
        hashes.filter_map(|hash| Some((hash, self.take(hash)?))).collect()
    }

    /// Moves the unused stacks a step toward being dropped. All changes from before `turn_began` must
    /// have been seen. `forget` makes the kernel forget a stack, and returns the instant after that.
    pub(super) fn expire(
        &mut self,
        turn_began: Instant,
        mut forget: impl FnMut(StackHash) -> Instant,
    ) {
        self.0.retain(|&hash, (_, since)| match *since {
            Since::Reported(at) if at + PATIENCE < turn_began => {
                *since = Since::Forgotten(forget(hash));
                true
            }
            Since::Reported(_) => true,
            Since::Forgotten(at) => at + PATIENCE >= turn_began,
        });
        self.0.shrink_to(2 * self.0.len());
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_unused_stack_is_dropped_only_after_the_kernel_has_forgotten_it() {
        let (mut buffer, start, mut forgotten) =
            (StackBuffer::default(), Instant::now(), Vec::new());
        (1..=2).for_each(|hash| buffer.add(StackHash(hash), start, RawStack::lost));
        let mut turn = |buffer: &mut StackBuffer, seconds: u32| {
            let now = start + PATIENCE * seconds;
            buffer.expire(now, |hash| {
                forgotten.push((seconds, hash.0));
                now
            });
            buffer.0.len()
        };
        assert_eq!([1, 2, 3].map(|seconds| turn(&mut buffer, seconds)), [2, 2, 2]);
        // The kernel knows the second stack again, so that one starts afresh.
        buffer.add(StackHash(2), start + PATIENCE * 3, || unreachable!());
        assert_eq!([4, 5, 6, 7].map(|seconds| turn(&mut buffer, seconds)), [1, 1, 1, 0]);
        forgotten.sort_unstable();
        assert_eq!(forgotten, [(2, 1), (2, 2), (5, 2)]);
    }
}
