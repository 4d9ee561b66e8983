//! Tells from scans of their heaps whether the suspects' blocks are lost or held.

use super::Leaks;
use super::suspect::Suspect;
use crate::analysis::calls::innermost;
use crate::analysis::scan::Scan;
use crate::survey::heap::{Call, SampledStack};
use crate::survey::reach::Reach;

/// A scan sees only the blocks of an allocator, and of Python.
pub fn can_be_scanned(suspect: &Suspect) -> bool {
    !suspect.is_mapped && !suspect.is_in_go_heap()
}

/// Gives each suspect what the scan of its process has found of its blocks.
pub fn add_holders(leaks: &mut Leaks, scans: &[Scan]) {
    for suspect in leaks.suspects.iter_mut().filter(|it| can_be_scanned(it)) {
        let Some(scan) = scans.iter().find(|scan| scan.subject.trace == Some(suspect.trace)) else {
            continue;
        };
        let stacks = scan.heap.holding.as_ref().map_or(&[][..], |holding| &holding.stacks);
        suspect.reach = reach_of(&innermost(&suspect.frames), stacks);
        let unmatched = suspect
            .reach
            .is_none()
            .then(|| format!("the scan has found no block of the suspect {}", suspect.function));
        for notice in scan.notices.iter().cloned().chain(unmatched) {
            if !leaks.notices.contains(&notice) {
                leaks.notices.push(notice);
            }
        }
    }
}

/// A suspect has many stacks, and knows the frames of only one. The others differ in the calls outside its origin.
fn reach_of(calls: &[Call], stacks: &[SampledStack]) -> Option<Reach> {
    let from_origin = &calls[calls.iter().position(|call| call.is_origin).unwrap_or(0)..];
    let matching = |end: &[Call]| {
        let mut reaches = stacks.iter().filter(|it| it.calls.ends_with(end)).map(|it| &it.reach);
        let mut sum = reaches.next()?.clone();
        reaches.for_each(|reach| sum.absorb(reach));
        Some(sum)
    };
    matching(calls).or_else(|| matching(from_origin)).filter(|_| !calls.is_empty())
}
