//! Sorted tables, kept as B-trees of fixed pages in one BPF hash map.
//!
//! Unwind tables and each process's code ranges are both such tables. A map of arrays would be the
//! obvious home, but each insertion into one waits for an RCU grace period, and a large process
//! has hundreds of libraries.

use bytemuck::{Pod, Zeroable};

use crate::frame::ModuleId;

/// All tables together have at most this many pages.
pub const MAX_PAGES: u32 = 1 << 16;
/// With the hash map's own header, a page just fits the kernel's 4 KiB size class.
pub const PAGE_ENTRIES: usize = 248;
pub const MAX_LEVELS: usize = 3;
/// The key of every unused entry. Real keys are addresses, and far smaller.
pub const UNUSED_KEY: u64 = i64::MAX as u64;

/// The key of a page. The root of a module's unwind table has the module's own number.
#[repr(transparent)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Pod, Zeroable)]
pub struct PageId(pub u32);

impl From<ModuleId> for PageId {
    #[inline(always)]
    fn from(module: ModuleId) -> Self {
        Self(module.0.into())
    }
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Page {
    pub keys: [u64; PAGE_ENTRIES],
    /// In a leaf, the table's values; elsewhere, the IDs of the pages below.
    pub values: [u64; PAGE_ENTRIES],
    pub is_leaf: u64,
}

impl Page {
    /// The value of the last entry whose key is at most `key`, or else of the first.
    #[inline(always)]
    fn search(&self, key: u64) -> Option<u64> {
        let (mut index, mut remaining) = (0, PAGE_ENTRIES);
        while remaining > 1 {
            let half = remaining / 2;
            // This has no branch, or the verifier would explore one path for every entry. The black box
            // keeps the compiler from making one.
            let is_above = (key.wrapping_sub(*self.keys.get(index + half)?) as i64 >> 63) as usize;
            index += half & !core::hint::black_box(is_above);
            remaining -= half;
        }
        self.values.get(index).copied()
    }
}

/// Looks `key` up in the table whose root is `root`. Every table has an entry for key 0.
#[inline(always)]
pub fn lookup<'a>(
    root: PageId,
    key: u64,
    page: impl Fn(PageId) -> Option<&'a Page>,
) -> Option<u64> {
    let mut id = root;
    for _ in 0..MAX_LEVELS {
        let page = page(id)?;
        let value = page.search(key)?;
        if page.is_leaf != 0 {
            return Some(value);
        }
        id = PageId(value as u32);
    }
    None
}
