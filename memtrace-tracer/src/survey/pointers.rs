//! Gives anonymous memory to the library whose own variables lead to it.

use std::collections::HashSet;
use std::ops::Range;

use super::claims::{Claims, Owner};
use super::pages::Pages;
use crate::target::page_bytes;

/// An object's size is not known, so this much of it is looked through.
const OBJECT_BYTES: u64 = 2048;
const MAX_OBJECTS: usize = 4096;

/// Follows the pointers in `roots` through `depth` objects, and claims the unowned mappings whose
/// start they hold.
///
/// The kernel lists neighbouring mappings as one, and puts each new one below the last. So a claim runs
/// from the pointer upward, and takes in no mapping that was made later.
pub(super) fn claim_reached(
    pages: &Pages,
    claims: &mut Claims<'_>,
    roots: &[Range<u64>],
    depth: usize,
    owner: &Owner,
) {
    let (mut level, mut seen, mut starts) = (roots.to_vec(), HashSet::new(), Vec::new());
    for _ in 0..=depth {
        let words = std::mem::take(&mut level).into_iter().flat_map(|range| pages.each_word(range));
        for (_, pointer) in
            words.filter(|&(_, word)| word.is_multiple_of(8) && claims.is_anonymous(word))
        {
            let unclaimed = claims.unclaimed_from(pointer);
            let is_start = pointer.is_multiple_of(page_bytes());
            if let Some(range) = unclaimed
                .filter(|it| is_start || claims.unclaimed_from(it.start.wrapping_sub(1)).is_none())
            {
                starts.extend(
                    (starts.len() < MAX_OBJECTS && seen.insert(range.start)).then_some(range),
                );
            }
            if seen.len() < MAX_OBJECTS && seen.insert(pointer + 1) {
                level.push(pointer..pointer + OBJECT_BYTES);
            }
        }
    }
    starts.into_iter().for_each(|range| claims.claim(range, owner));
}
