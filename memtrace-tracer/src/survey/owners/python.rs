//! Finds the arenas in which CPython keeps objects of up to 512 bytes. It maps them itself, past `malloc`.
//!
//! An arena is cut into pools, and each pool that has ever been used begins with a `struct pool_header`.

use memtrace_profile::survey::Kind;

use crate::survey::claims::{Claims, Owner};
use crate::survey::pages::Pages;

/// The size of a pool from 3.10 on, and before.
const POOL_BYTES: [u64; 2] = [16 << 10, 4 << 10];
const CLASSES: u64 = 32;
const CLASS_STEP: u64 = 16;

pub(in crate::survey) fn claim(pages: &Pages, claims: &mut Claims<'_>) {
    let owner = Owner::alone(Kind::PythonArenas, "Python's small objects");
    // All pools have the size of the first that is found.
    let mut sizes = &POOL_BYTES[..];
    for gap in claims.unclaimed() {
        let mut next = gap.start;
        while let Some(present) = pages.map().first_present(next..gap.end) {
            let step = sizes[sizes.len() - 1];
            let pool = present.next_multiple_of(step);
            let [.., arena_and_class, offsets] = pages.fresh::<6>(pool);
            let (class, fresh, last) =
                (arena_and_class >> 32, offsets & 0xffff_ffff, offsets >> 32);
            let fits = |size: &u64| {
                class < CLASSES
                    && last + (class + 1) * CLASS_STEP == *size
                    && fresh <= *size
                    && fresh > 0
            };
            next = pool + step;
            if let Some(index) =
                sizes.iter().position(|size| pool.is_multiple_of(*size) && fits(size))
            {
                sizes = &sizes[index..=index];
                next = pool + sizes[0];
                claims.claim(pool..next.min(gap.end), &owner);
            }
        }
    }
}
