//! The addresses at which a process has mapped code that its table of code does not show yet.
//!
//! Each mapping of code takes the next serial number. Userspace says up to which number its table
//! is complete. While later numbers exist, one range covers all of their mappings, and a walk that
//! enters this range is handed to userspace.

use crate::shared::Shared;

/// A bound keeps its address in the low bits of one word, and a serial number above them.
const BOUND_BITS: u32 = 36;
const BOUND_MASK: u64 = (1 << BOUND_BITS) - 1;
/// Bounds count in units of the smallest page of any architecture.
const UNIT_BITS: u32 = 12;
/// An attempt fails only if another CPU changed the bound within a few instructions.
const MAX_ATTEMPTS: usize = 8;

#[repr(C)]
#[derive(Default)]
pub struct NewCode {
    mapped: Shared,
    known: Shared,
    /// The start is kept inverted, so that both bounds widen by growing.
    start: Shared,
    end: Shared,
}

impl NewCode {
    /// Marks a mapping as new, and returns its serial number. Any number of CPUs may do so at once.
    #[inline(always)]
    pub fn add(&self, start: u64, end: u64) -> u64 {
        let serial = self.mapped.add(1);
        self.widen(&self.start, !(start >> UNIT_BITS) & BOUND_MASK, serial);
        self.widen(&self.end, end.div_ceil(1 << UNIT_BITS).min(BOUND_MASK), serial);
        serial
    }

    /// A bound starts afresh once the latest mapping that it covers is known. It carries that
    /// mapping's number itself, so that this test and the update are one atomic step.
    #[inline(always)]
    fn widen(&self, bound: &Shared, wanted: u64, serial: u64) {
        let is_later = |a: u64, b: u64| (a.wrapping_sub(b) << BOUND_BITS) as i64 > 0;
        for _ in 0..MAX_ATTEMPTS {
            let old = bound.get();
            let (mut latest, mut value) = (serial, wanted);
            if is_later(old >> BOUND_BITS, self.known.get()) {
                value = value.max(old & BOUND_MASK);
                if is_later(old >> BOUND_BITS, serial) {
                    latest = old >> BOUND_BITS;
                }
            }
            if bound.replace_if(old, latest << BOUND_BITS | value) {
                return;
            }
        }
    }

    /// The start and the length of the range, which is empty when all code is known.
    #[inline(always)]
    pub fn range(&self) -> (u64, u64) {
        let is_current = self.known.get() == self.mapped.get();
        let start = (!self.start.get() & BOUND_MASK) << UNIT_BITS;
        let end = (self.end.get() & BOUND_MASK) << UNIT_BITS;
        (start, if is_current { 0 } else { end.saturating_sub(start) })
    }

    /// The serial number of the latest mapping.
    pub fn mapped(&self) -> u64 {
        self.mapped.get()
    }

    /// Says that the table of code shows every mapping up to this serial number.
    pub fn set_known(&self, serial: u64) {
        self.known.set(serial);
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Barrier;

    use super::*;

    #[test]
    fn the_range_covers_what_is_unknown_and_starts_afresh_once_all_is_known() {
        let code = NewCode::default();
        code.add(0x5000, 0x6000);
        code.add(0x9000, 0x9001);
        code.set_known(1);
        code.add(0x7000, 0x8000);
        assert_eq!(code.range(), (0x5000, 0x5000));
        code.set_known(3);
        assert_eq!(code.range().1, 0);
        code.add(0x7000, 0x8000);
        assert_eq!(code.range(), (0x7000, 0x1000));
    }

    #[test]
    fn a_bound_outlasts_the_wrapping_of_its_serial_number() {
        let code = NewCode::default();
        for before in [1 << 26, 1 << 27, (1 << 28) - 2, 3 << 27] {
            code.mapped.set(before);
            code.set_known(before);
            code.add(0x5000, 0x6000);
            code.add(0x1000, 0x2000);
            code.add(0x3000, 0x4000);
            assert_eq!(code.range(), (0x1000, 0x5000));
        }
    }

    #[test]
    fn two_threads_that_map_code_at_once_both_mark_it() {
        let (code, barrier) = (NewCode::default(), Barrier::new(2));
        let map = |start: u64| {
            let rounds = (0..20_000).map(|_| {
                barrier.wait();
                code.add(start, start + 0x1000);
                barrier.wait();
                let range = code.range();
                barrier.wait();
                code.set_known(code.mapped());
                range
            });
            rounds.filter(|&range| range != (0x1000, 0x9000)).count()
        };
        std::thread::scope(|scope| {
            let other = scope.spawn(|| map(0x9000));
            assert_eq!((map(0x1000), other.join().unwrap()), (0, 0));
        });
    }
}
