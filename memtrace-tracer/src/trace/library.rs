//! A module as one process has mapped it.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use memtrace_binary::{Binary, Stamp};
use memtrace_common::address::{Address, Bias};
use memtrace_common::probe::Site;

use crate::gate::Edit;
use crate::modules::Module;
use crate::target::arch::BREAKPOINT;
use crate::target::page_bytes;

pub(crate) struct Library {
    module: Arc<Module>,
    /// The very file through which the process maps an allocator, since probes bind to that file.
    allocator_file: Option<File>,
    stamp: Stamp,
    /// The file's inode, as the process's mappings give it.
    inode: u64,
    bias: Bias,
}

impl Library {
    pub(super) fn new(module: Arc<Module>, file: File, inode: u64, bias: Bias) -> io::Result<Self> {
        let stamp = Stamp::of(&file)?;
        let allocator_file = (!module.binary().plan().allocators().is_empty()).then_some(file);
        Ok(Self { module, allocator_file, stamp, inode, bias })
    }

    pub(super) fn module(&self) -> &Module {
        &self.module
    }

    pub(super) fn binary(&self) -> &Arc<Binary> {
        self.module.binary()
    }

    /// `None` if the library holds no allocator.
    pub(super) fn allocator_file(&self) -> Option<&File> {
        self.allocator_file.as_ref()
    }

    pub(super) fn stamp(&self) -> Stamp {
        self.stamp
    }

    /// All of the library's code, however many mappings that has been split into.
    pub(super) fn code(&self) -> Range<Address> {
        let segments =
            self.binary().code().map(|it| self.bias.apply(it.start)..self.bias.apply(it.end));
        segments.reduce(|a, b| a.start.min(b.start)..a.end.max(b.end)).unwrap_or_default()
    }

    /// The addresses at which its allocators would be probed.
    pub(super) fn entry_points(&self) -> impl Iterator<Item = Address> {
        let sites = self.binary().plan().sites(true).into_iter();
        sites.filter_map(|site| Some(self.bias.apply(self.binary().address_of(site.offset)?)))
    }

    /// The edits that put the file's bytes back in place of breakpoints at these sites.
    pub(super) fn without_breakpoints(&self, sites: &[Site]) -> Vec<Edit> {
        let edit = |site: &Site| {
            let mut bytes = [0; BREAKPOINT.len()];
            self.allocator_file()?.read_exact_at(&mut bytes, site.offset.0).ok()?;
            Some(Edit::new(self.bias.apply(self.binary().address_of(site.offset)?), &bytes))
        };
        sites.iter().filter_map(edit).collect()
    }

    pub(super) fn inode(&self) -> u64 {
        self.inode
    }

    pub(super) fn bias(&self) -> Bias {
        self.bias
    }

    /// The rest of the last page of each segment of code, which is executable and holds nothing.
    pub(super) fn unused_text(&self) -> impl Iterator<Item = Range<Address>> {
        let ends = self.binary().code().map(|segment| self.bias.apply(segment.end));
        ends.filter_map(|end| Some(end..Address(end.0.checked_next_multiple_of(page_bytes())?)))
    }
}
