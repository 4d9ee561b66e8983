//! Finds the stacks of threads, also of those that have ended and were never joined.
//!
//! glibc and musl keep a thread's descriptor near the top of its stack. Two neighbouring words in it hold
//! the start and the size of the stack's mapping, and so describe the very place where they lie.

use std::collections::BTreeSet;
use std::ops::Range;

use memtrace_common::walk::pthread::{MAX_BYTES_ABOVE, descriptor_marked_by};
use memtrace_profile::survey::Kind;

use crate::survey::claims::{Claims, Owner};
use crate::survey::pages::Pages;
use crate::target::page_bytes;

const MAX_SIZES: usize = 8;
const MAX_DESCRIPTOR_WORDS: usize = 512;
const SIZES: Range<u64> = 16 << 10..64 << 30;

pub(in crate::survey) struct Stack {
    pub(in crate::survey) range: Range<u64>,
    /// Where its thread's descriptor begins. The stack that the kernel has made for the first thread has none.
    pub(in crate::survey) descriptor: Option<u64>,
}

pub(in crate::survey) fn owner() -> Owner {
    Owner::alone(Kind::ThreadStacks, "thread stacks")
}

/// Claims the stacks, and returns them. `descriptors` are addresses in the descriptors of live
/// threads, for a stack that the kernel lists as one with the mapping above it.
pub(in crate::survey) fn claim(
    pages: &Pages,
    claims: &mut Claims<'_>,
    descriptors: &[u64],
) -> Vec<Stack> {
    let (owner, page, mut stacks) = (owner(), page_bytes(), Vec::new());
    for region in claims.regions().iter().filter(|it| it.mapping.path.as_os_str() == "[stack]") {
        claims.claim(region.range(), &owner);
        stacks.push(Stack { range: region.range(), descriptor: None });
    }
    let mut tops: Vec<u64> = claims.unclaimed().iter().map(|gap| gap.end - page).collect();
    tops.extend(descriptors.iter().map(|address| address - address % page));
    let mut sizes = BTreeSet::new();
    while let Some(top) = tops.pop() {
        if claims.unclaimed_from(top).is_some()
            && pages.fuel().spend(1)
            && let Some((stack, descriptor)) = described_at(pages, claims, top)
        {
            // Without a guard page of its own, another stack may lie just below in the same mapping.
            tops.extend(stack.start.checked_sub(page));
            // Other stacks are likely to have this size too, counted from their guard pages.
            let size = stack.end - stack.start;
            if sizes.len() < MAX_SIZES && sizes.insert(size) {
                let guards = claims.regions().iter().filter(|it| !it.mapping.is_accessible);
                tops.extend(guards.map(|guard| (guard.range().start + size - 1) / page * page));
            }
            claims.claim(stack.clone(), &owner);
            stacks.push(Stack { range: stack, descriptor: Some(descriptor) });
        }
    }
    stacks
}

/// The stack whose last page is at `top`, or whose descriptor lies there, and that descriptor.
fn described_at(pages: &Pages, claims: &Claims<'_>, top: u64) -> Option<(Range<u64>, u64)> {
    let page = page_bytes();
    let first = top.saturating_sub(MAX_BYTES_ABOVE);
    // A descriptor that has variables above it can reach into the next page.
    let last = if MAX_BYTES_ABOVE == 0 { top } else { top + page };
    let mut words = vec![0; (last + page - first) as usize / 8];
    pages.fill(first, &mut words);
    words.array_windows().enumerate().find_map(|(index, &[start, size])| {
        let end = start.checked_add(size).filter(|_| SIZES.contains(&size))?;
        let is_here = start.is_multiple_of(page)
            && start <= top
            && top < end
            && end <= top + page + MAX_BYTES_ABOVE;
        (is_here && claims.region_at(start).is_some()).then_some(())?;
        // The descriptor points into itself, which rules out most data that happens to look like a range.
        let mut before = words[..index].iter().enumerate().rev().take(MAX_DESCRIPTOR_WORDS);
        let descriptor = before
            .find_map(|(index, &word)| descriptor_marked_by(first + 8 * index as u64, word))?;
        Some((start..end, descriptor))
    })
}
