//! Finds the blocks that glibc has given a mapping each. No list holds them, so they are told by their headers.

use std::ops::Range;

use super::chunks::IS_MMAPPED;
use crate::survey::census::Search;
use crate::survey::pages::{MAX_ADDRESS, Pages};
use crate::target::page_bytes;

/// glibc itself stops at 65,536 unless that is raised.
const MAX_CHUNKS: usize = 1 << 18;

/// The size of them all, by glibc's own count. `mp_.mmapped_mem` and its maximum lie just before
/// `mp_.sbrk_base`, which is the variable that holds the main arena's start.
pub(super) fn total_bytes(pages: &Pages, data: Range<u64>, main_start: u64) -> Option<u64> {
    let mut places = pages.each_word(data).filter(|&(_, word)| word == main_start);
    let (place, None) = (places.next()?.0, places.next()) else { return None };
    let [total, most] = pages.words(place.checked_sub(16)?);
    (total <= most && total.is_multiple_of(page_bytes())).then_some(total)
}

/// Looks at the start of each page that has no owner yet, until it has found the `expected` bytes. That takes a
/// system call for each, so the pages that the program is thought to have mapped for itself come last.
pub(super) fn find(search: &Search<'_, '_>, expected: Option<u64>) -> Vec<Range<u64>> {
    let Search { pages, claims, traced, .. } = search;
    let programs_own = |page: u64| {
        let mapping = traced.get(traced.partition_point(|it| it.range.end.0 <= page))?;
        (!mapping.is_allocators && mapping.range.start.0 <= page).then_some(mapping.range.end.0)
    };
    let (mut chunks, mut missing) = (Vec::new(), expected.unwrap_or(u64::MAX));
    let mut gaps = claims.unclaimed();
    for may_put_off in [true, false] {
        let mut next = 0;
        for gap in std::mem::take(&mut gaps) {
            while missing > 0
                && chunks.len() < MAX_CHUNKS
                && let Some(page) = pages.map().first_present(gap.start.max(next)..gap.end)
            {
                if let Some(end) = programs_own(page).filter(|_| may_put_off) {
                    next = end.min(gap.end);
                    gaps.push(page..next);
                    continue;
                }
                let size = size_at(pages, page).filter(|size| claims.is_anonymous(page + size - 1));
                chunks.extend(size.map(|size| page..page + size));
                missing = missing.saturating_sub(size.unwrap_or(0));
                next = page + size.unwrap_or(page_bytes());
            }
        }
    }
    chunks
}

fn size_at(pages: &Pages, page: u64) -> Option<u64> {
    let [lead, field] = pages.fresh(page);
    // From 2.43 on, the size leaves out the last 16 bytes of the mapping.
    let whole = [field & !7, (field & !7).wrapping_add(16)];
    let size = whole.into_iter().find(|size| size.is_multiple_of(page_bytes()))?;
    (lead == 0 && field & 7 == IS_MMAPPED && (1..MAX_ADDRESS).contains(&size)).then_some(size)
}
