//! How a survey hands over each block that it comes upon, for a scan of the heap.

use std::ops::{ControlFlow, Range};

use super::census::ThreadCache;
use super::pages::Pages;

pub(super) enum Found {
    /// The bytes of a block that is in use. A block that waits in a thread's cache is not.
    Block(Range<u64>),
    /// Memory in a heap that could not be read as blocks, and so may hold any.
    Unparsed(Range<u64>),
    /// Memory in which an allocator keeps pointers of its own. Those hold no block for the program.
    Bookkeeping(Range<u64>),
    /// A cache whose blocks bear no mark of being free.
    Cache(ThreadCache),
}

#[derive(Clone, Copy)]
pub(super) struct Lister<'a>(&'a dyn Fn(Found) -> ControlFlow<()>);

impl<'a> Lister<'a> {
    pub(super) fn new(take: &'a dyn Fn(Found) -> ControlFlow<()>) -> Self {
        Self(take)
    }

    /// If the taker has had enough, this uses up the survey's fuel, which ends any walk.
    #[inline]
    pub(super) fn tell(self, pages: &Pages, found: Found) {
        if (self.0)(found).is_break() {
            pages.fuel().spend(u64::MAX);
        }
    }
}
