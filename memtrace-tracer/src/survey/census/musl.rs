//! musl's malloc, from 1.2.1 on. It keeps a `struct meta` for each group of slots, in areas of their own.

use std::collections::BTreeSet;
use std::ops::Range;

use super::{Census, Heap, Search};
use crate::survey::pages::{MAX_ADDRESS, Pages};

/// musl's `size_classes`, in units of 16 bytes.
const CLASSES: [u64; 48] = [
    1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 12, 15, 18, 20, 25, 31, 36, 42, 50, 63, 72, 84, 102, 127, 146,
    170, 204, 255, 292, 340, 409, 511, 584, 682, 818, 1023, 1169, 1364, 1637, 2047, 2340, 2730,
    3276, 4095, 4680, 5460, 6552, 8191,
];
const UNIT: u64 = 16;
/// An *area* of records has this size whatever the size of a page. It is also the unit of a group's `maplen`.
const AREA_BYTES: u64 = 4096;
const RECORD_WORDS: usize = 5;
/// In the allocator's context, the link to the first area lies this many words after the secret.
const LINK_DISTANCES: [u64; 2] = [7, 8];

pub(super) fn read(search: &mut Search<'_, '_>, data: Range<u64>) {
    let pages = search.pages;
    let Some((mut area, secret)) = first_area(pages, data) else { return };
    let ((owner, tables_owner), mut census) = (search.next_owners(), Census::default());
    // Several areas share a page of 16 or 64 KiB, so none is claimed until all have been read.
    let mut areas = BTreeSet::new();
    while search.claims.unclaimed_from(area).is_some() && pages.fuel().spend(1) {
        let words: [u64; AREA_BYTES as usize / 8] = pages.fresh(area);
        let [check, next, _, records @ ..] = &words;
        if *check != secret || !areas.insert(area) {
            break;
        }
        for &[_, _, group, masks, bits] in records.as_chunks::<RECORD_WORDS>().0 {
            let (slots, index, mapped) =
                ((bits & 31) + 1, bits >> 6 & 63, (bits >> 12) * AREA_BYTES);
            if group == 0 || group.max(mapped) >= MAX_ADDRESS {
                continue;
            }
            search.claims.claim(group..group + mapped, &owner);
            // A group of one slot that has a mapping to itself fills that, whatever its class.
            let stride = match CLASSES.get(index as usize) {
                Some(units) if slots > 1 || mapped == 0 => units * UNIT,
                _ => mapped.saturating_sub(UNIT),
            };
            let free = (masks | masks >> 32) & ((1 << slots) - 1);
            census.add_in_use(0, stride, slots - u64::from(free.count_ones()));
            for slot in (0..slots).filter(|slot| free >> slot & 1 == 1) {
                let start = group + UNIT + slot * stride;
                census.add_free(
                    0,
                    stride,
                    stride,
                    pages.map().resident_bytes(start..start + stride),
                );
            }
            if mapped == 0 {
                census.remove_in_use(0, enclosing_slot(UNIT + slots * stride));
            }
        }
        area = *next;
    }
    areas.into_iter().for_each(|area| search.claims.claim(area..area + AREA_BYTES, &tables_owner));
    search.add(Heap { allocator: "musl", arenas: None, census: Some(Ok(census)) });
}

/// A small group has no mapping, and lies in a slot of a larger group. That slot must not count too.
fn enclosing_slot(group_bytes: u64) -> u64 {
    let mut sizes = CLASSES.iter().map(|units| units * UNIT);
    sizes.find(|&size| size >= group_bytes).unwrap_or(group_bytes)
}

/// The context begins with a random secret, which each area repeats.
fn first_area(pages: &Pages, data: Range<u64>) -> Option<(u64, u64)> {
    let mut links = pages.each_word(data).filter(|(_, word)| word.is_multiple_of(AREA_BYTES));
    links.find_map(|(place, area)| {
        let [secret, _, slots] = pages.words(area);
        let is_context = |words: &u64| pages.word(place.wrapping_sub(8 * words)) == secret;
        let records = (AREA_BYTES - 24) / (8 * RECORD_WORDS as u64);
        (secret != 0 && slots as u32 == records as u32 && LINK_DISTANCES.iter().any(is_context))
            .then_some((area, secret))
    })
}
