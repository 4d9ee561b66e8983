//! Numbers the stacks that a query meets, so that their sums can lie in vectors.

use foldhash::HashMap;

use crate::record::StackId;

/// IDs are dense, and changes come in their order. An entry for each would miss the cache at every change.
const IDS_PER_PAGE: u32 = 32;

#[derive(Default)]
pub(super) struct Rows {
    pages: HashMap<u32, [Option<u32>; IDS_PER_PAGE as usize]>,
    /// The stack of each row.
    pub(super) stacks: Vec<StackId>,
}

impl Rows {
    /// About how much memory a row takes here.
    pub(super) const BYTES_EACH: usize = 24;

    /// A stack that has no row gets the next, after a call of `grow`.
    pub(super) fn of(&mut self, stack: StackId, grow: impl FnOnce()) -> usize {
        let page = self.pages.entry(stack.0 / IDS_PER_PAGE).or_default();
        *page[(stack.0 % IDS_PER_PAGE) as usize].get_or_insert_with(|| {
            grow();
            self.stacks.push(stack);
            (self.stacks.len() - 1) as u32
        }) as usize
    }
}
