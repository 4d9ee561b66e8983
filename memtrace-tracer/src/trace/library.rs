//! A module as one process has mapped it.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::sync::Arc;

use memtrace_binary::{Binary, Stamp};
use memtrace_common::address::{Address, Bias};

use crate::modules::Module;
use crate::target::page_bytes;

pub(crate) struct Library {
    module: Arc<Module>,
    /// The very file through which the process maps an allocator, since probes bind to that file.
    allocator_file: Option<File>,
    stamp: Stamp,
    range: Range<Address>,
    bias: Bias,
}

impl Library {
    pub(super) fn new(
        module: Arc<Module>,
        file: File,
        range: Range<Address>,
        bias: Bias,
    ) -> io::Result<Self> {
        let stamp = Stamp::of(&file)?;
        let allocator_file = Some(file).filter(|_| !module.binary().plan().allocators().is_empty());
        Ok(Self { module, allocator_file, stamp, range, bias })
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

    pub(super) fn range(&self) -> &Range<Address> {
        &self.range
    }

    pub(super) fn bias(&self) -> Bias {
        self.bias
    }

    /// The rest of the last page of the library's code, which is executable and holds nothing.
    pub(super) fn unused_text(&self) -> Option<Range<Address>> {
        let ends = self.binary().code_ends().map(|end| self.bias.apply(end));
        ends.filter_map(|end| Some(end..Address(end.0.checked_next_multiple_of(page_bytes())?)))
            .find(|text| self.range.contains(&text.start) && text.end <= self.range.end)
    }
}
