//! Looks an address up in a process's table of code, and then in its module's unwind table.

use memtrace_common::arch::Rule;
use memtrace_common::frame::{CodeRange, Frame, ModuleId};
use memtrace_common::table::{PageId, lookup};

use super::recent;
use crate::maps::{PAGES, find};

/// The frame at an address, and its rule.
#[inline(always)]
pub(super) fn locate(code_ranges: u64, pc: u64) -> (Frame, Rule) {
    let key = recent::Key::new(code_ranges, pc);
    let (frame, rule) = key.recall().unwrap_or_else(|| {
        let frame = code_range(code_ranges, pc).frame(pc);
        let rule = match frame.module() {
            ModuleId::NONE | ModuleId::HOTSPOT => None,
            module => search(module.into(), frame.address()),
        };
        (frame, rule.inspect(|&rule| key.remember(frame, rule)).unwrap_or(0))
    });
    (frame, Rule::from_bits(rule))
}

#[inline(always)]
fn search(root: PageId, key: u64) -> Option<u64> {
    lookup(root, key, |page| find(&PAGES, &page))
}

#[inline(always)]
pub(crate) fn code_range(root: u64, pc: u64) -> CodeRange {
    search(PageId(root as u32), pc).map_or(CodeRange::NONE, CodeRange)
}
