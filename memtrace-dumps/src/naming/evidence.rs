//! Judges whether a file is the binary that a process ran. A wrong name is worse than none.
//!
//! A text dump has no build IDs. Inodes and times prove little, since dumps are copied from other machines
//! together with their binaries. But a stack is made of return addresses, and in the right binary each
//! of those follows a call instruction. In another build, few do.

use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::{FileExt, MetadataExt};

use memtrace_binary::{Binary, Machine};
use memtrace_profile::time::UnixMs;

use crate::dump::Module;
use crate::files::modified_ms;

/// A signal leaves addresses on a stack that follow no call, so one in this many may fail.
const TOLERANCE: usize = 20;
/// More may fail in a file that has the dump's inode and is older than the dump.
const TOLERANCE_IF_UNTOUCHED: usize = 3;

/// How a file differs from the one that ran. Each message continues a sentence about the file.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub(super) enum Mismatch {
    #[error("its build ID is {found:.12}, and the dump's is {stated:.12}")]
    BuildId { found: String, stated: String },
    #[error("its code has another size or place than the process had mapped")]
    Layout,
    #[error("{missed} of the dump's {all} return addresses in it follow no call")]
    Calls { missed: usize, all: usize },
    #[error("it is newer than the dump, and nothing shows that its code is the same")]
    Newer,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Match {
    Same,
    /// The code fits, but the file was written after the dump.
    FitsButNewer,
}

/// What a process's dumps say of one module.
pub(super) struct Evidence {
    taken_ms: UnixMs,
    /// Some writers of pprof files leave return addresses as they are, and others step back into the call.
    may_be_unadjusted: bool,
    /// The offset of each site in the file, and whether it must be a call.
    sites: Vec<(u64, bool)>,
}

impl Evidence {
    pub(super) fn new(taken_ms: UnixMs, may_be_unadjusted: bool) -> Self {
        Self { taken_ms, may_be_unadjusted, sites: Vec::new() }
    }

    pub(super) fn add(&mut self, offset: u64, must_be_call: bool) {
        self.sites.push((offset, must_be_call));
    }

    /// Compares `binary`, which was read from `file`, with what the dumps say of `module`.
    pub(super) fn judge(
        &self,
        module: &Module,
        binary: &Binary,
        file: &File,
    ) -> Result<Match, Mismatch> {
        if let (Some(stated), Some(found)) = (&module.build_id, binary.build_id()) {
            let mismatch = || Mismatch::BuildId { found: found.into(), stated: stated.clone() };
            return stated.eq_ignore_ascii_case(found).then_some(Match::Same).ok_or_else(mismatch);
        }
        let mut segments = binary.code().filter_map(|code| {
            let start = binary.offset_of(code.start)?.0;
            Some(start..start + (code.end.0 - code.start.0))
        });
        let machine = binary.machine();
        let is_mapped = |segment: Range<u64>| {
            machine.page_sizes().iter().any(|&page| is_mapping_of(module, &segment, page))
        };
        if !segments.any(is_mapped) {
            return Err(Mismatch::Layout);
        }

        let (mut confirmed, mut missed) = (0, 0);
        for &(offset, must_be_call) in &self.sites {
            let is_call = follows_call(machine, file, offset.wrapping_add(1))
                || self.may_be_unadjusted && follows_call(machine, file, offset);
            confirmed += usize::from(is_call);
            missed += usize::from(must_be_call && !is_call);
        }
        let metadata = file.metadata().ok();
        let is_newer = metadata.as_ref().is_none_or(|it| modified_ms(it) > self.taken_ms);
        let is_untouched = !is_newer && metadata.map(|it| it.ino()) == module.inode;
        let all = confirmed + missed;
        if missed * if is_untouched { TOLERANCE_IF_UNTOUCHED } else { TOLERANCE } > all {
            return Err(Mismatch::Calls { missed, all });
        }
        match (is_newer, confirmed) {
            (false, _) => Ok(Match::Same),
            (true, 0) => Err(Mismatch::Newer),
            (true, _) => Ok(Match::FitsButNewer),
        }
    }
}

/// Whether the loader could have made the module's mapping from the code at these offsets in a file.
fn is_mapping_of(module: &Module, segment: &Range<u64>, page_bytes: u64) -> bool {
    let pages = segment.start / page_bytes * page_bytes..segment.end.next_multiple_of(page_bytes);
    let mapped = module.offset..module.offset.saturating_add(module.length);
    match module.is_whole {
        true => mapped == pages,
        // pprof joins neighbouring mappings, so its own may reach past the code on either side.
        false => mapped.start < pages.end && pages.start < mapped.end,
    }
}

fn follows_call(machine: Machine, file: &File, offset: u64) -> bool {
    let mut code = [0; Machine::LONGEST_CALL];
    let start = offset.checked_sub(Machine::LONGEST_CALL as u64);
    start.is_some_and(|start| file.read_exact_at(&mut code, start).is_ok())
        && machine.ends_in_call(&code)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_whole_mapping_has_the_pages_of_its_segment() {
        let module = Module { offset: 0x1000, length: 0x2000, is_whole: true, ..Module::default() };
        assert!(is_mapping_of(&module, &(0x1040..0x2001), 4096));
        assert!(!is_mapping_of(&module, &(0x1040..0x2000), 4096));
        assert!(!is_mapping_of(&module, &(0x1040..0x3001), 4096));
        assert!(is_mapping_of(&Module { is_whole: false, ..module }, &(0x1040..0x3001), 4096));
    }
}
