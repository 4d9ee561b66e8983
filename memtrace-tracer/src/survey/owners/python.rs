//! Finds the arenas in which CPython keeps objects of up to 512 bytes. It maps them itself, past `malloc`.
//!
//! An arena is cut into pools, and each pool that has ever been used begins with a `struct pool_header`.

use std::ops::Range;

use fixedbitset::FixedBitSet;
use memtrace_profile::survey::Kind;

use crate::survey::claims::{Claims, Owner};
use crate::survey::lister::{Found, Lister};
use crate::survey::pages::Pages;

/// The size of a pool from 3.10 on, and before.
const POOL_BYTES: [u64; 2] = [16 << 10, 4 << 10];
const CLASSES: u64 = 32;
const CLASS_STEP: u64 = 16;
const HEADER_BYTES: u64 = 48;

pub(in crate::survey) fn claim(pages: &Pages, claims: &mut Claims<'_>, lister: Option<Lister<'_>>) {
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
                lister.inspect(|&it| list(pages, pool..next, (class + 1) * CLASS_STEP, it));
            }
        }
    }
}

/// Lists the blocks of a pool that have been handed out, and are not on its list of free ones.
fn list(pages: &Pages, pool: Range<u64>, size: u64, lister: Lister<'_>) {
    let mut words = vec![0; (pool.end - pool.start) as usize / 8];
    pages.fill(pool.start, &mut words);
    let (used, first_free, fresh) = (words[0] as u32, words[1], words[5] as u32);
    let mut free = FixedBitSet::with_capacity(words.len());
    let index_of = |block: u64| pool.contains(&block).then(|| (block - pool.start) as usize / 8);
    let mut next = index_of(first_free);
    while let Some(index) = next.filter(|&index| !free.put(index)) {
        next = index_of(words[index]);
    }
    let end = if used == 0 { pool.start } else { pool.end.min(pool.start + u64::from(fresh)) };
    for block in (pool.start + HEADER_BYTES..end).step_by(size as usize) {
        if block + size <= pool.end && index_of(block).is_some_and(|index| !free[index]) {
            lister.tell(pages, Found::Block(block..block + size));
        }
    }
}
