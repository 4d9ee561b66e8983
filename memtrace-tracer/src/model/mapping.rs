//! One mapping of a process, whether `/proc` listed it or the kernel reported it.

use std::ops::Range;
use std::path::PathBuf;

use memtrace_common::address::{Address, FileOffset};

/// Anonymous memory whose mapping a trace has seen.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct TracedMapping {
    pub(crate) range: Range<Address>,
    /// Whether an allocator mapped it, and not the program itself.
    pub(crate) is_allocators: bool,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Mapping {
    pub(crate) range: Range<Address>,
    pub(crate) is_accessible: bool,
    pub(crate) is_executable: bool,
    pub(crate) is_writable: bool,
    pub(crate) offset: FileOffset,
    /// The inode is 0 for private anonymous memory.
    pub(crate) inode: u64,
    /// The path as the process sees it, or a name such as `[heap]`.
    pub(crate) path: PathBuf,
}
