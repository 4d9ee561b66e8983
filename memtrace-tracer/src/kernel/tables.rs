//! Builds sorted tables as pages, and keeps them in the kernel for as long as they are held.

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use memtrace_common::table::{MAX_LEVELS, MAX_PAGES, PAGE_ENTRIES, Page, PageId, UNUSED_KEY};

use super::map::Map;

/// Lower IDs are those of modules, each the root of its unwind table.
const FIRST_ANONYMOUS_PAGE: u32 = 1 << 16;

/// Where pages are kept. That is the kernel's map, except in tests.
trait PageStore: Send + Sync {
    fn insert(&self, id: PageId, page: &Page) -> io::Result<()>;
    fn remove(&self, id: PageId);
}

impl PageStore for Map<PageId, Page> {
    /// The map takes its memory from a small cache, which is refilled in the background.
    fn insert(&self, id: PageId, page: &Page) -> io::Result<()> {
        for _ in 0..100 {
            match self.set(&id, page) {
                Err(error) if error.kind() == io::ErrorKind::OutOfMemory => {
                    std::thread::sleep(Duration::from_micros(200));
                }
                result => return result,
            }
        }
        self.set(&id, page)
    }

    fn remove(&self, id: PageId) {
        Map::remove(self, &id);
    }
}

#[cfg(test)]
impl PageStore for () {
    fn insert(&self, _: PageId, _: &Page) -> io::Result<()> {
        Ok(())
    }

    fn remove(&self, _: PageId) {}
}

pub(crate) struct Pages {
    store: Box<dyn PageStore>,
    capacity: usize,
    used: AtomicUsize,
    next: AtomicU32,
}

/// A table that stays in the kernel until this is dropped.
pub(crate) struct Table {
    pages: Arc<Pages>,
    /// The root is last.
    ids: Vec<PageId>,
}

impl Pages {
    pub(super) fn new(map: Map<PageId, Page>) -> Arc<Self> {
        Self::with_store(Box::new(map), MAX_PAGES as usize)
    }

    /// Makes pages that are counted, and kept nowhere.
    #[cfg(test)]
    pub(crate) fn without_kernel(capacity: usize) -> Arc<Self> {
        Self::with_store(Box::new(()), capacity)
    }

    fn with_store(store: Box<dyn PageStore>, capacity: usize) -> Arc<Self> {
        Arc::new(Self { store, capacity, used: 0.into(), next: FIRST_ANONYMOUS_PAGE.into() })
    }

    /// How many more pages there is room for.
    pub(crate) fn free(&self) -> usize {
        self.capacity.saturating_sub(self.used.load(Relaxed))
    }

    /// How many pages a table of this many entries takes.
    pub(crate) fn needed_for(entries: usize) -> usize {
        match entries.div_ceil(PAGE_ENTRIES) {
            ..=1 => 1,
            leaves => leaves + Self::needed_for(leaves),
        }
    }

    /// Stores entries whose keys ascend from 0, under the root ID given or a new one.
    pub(crate) fn store(
        self: &Arc<Self>,
        root: Option<PageId>,
        entries: impl Iterator<Item = (u64, u64)>,
    ) -> io::Result<Table> {
        let mut table = Table { pages: Arc::clone(self), ids: Vec::new() };
        build(entries.collect(), |page, is_root| {
            let id = root.filter(|_| is_root).unwrap_or_else(|| self.new_id());
            table.ids.push(id);
            self.used.fetch_add(1, Relaxed);
            self.store.insert(id, page).map(|()| id)
        })?;
        Ok(table)
    }

    fn new_id(&self) -> PageId {
        let after = |id: u32| id.checked_add(1).unwrap_or(FIRST_ANONYMOUS_PAGE);
        PageId(self.next.update(Relaxed, Relaxed, after))
    }
}

impl Table {
    pub(crate) fn root(&self) -> PageId {
        self.ids.last().copied().unwrap_or(PageId(0))
    }

    pub(crate) fn page_count(&self) -> usize {
        self.ids.len()
    }
}

impl Drop for Table {
    fn drop(&mut self) {
        self.ids.iter().rev().for_each(|&id| self.pages.store.remove(id));
        self.pages.used.fetch_sub(self.ids.len(), Relaxed);
    }
}

/// Gives `store` each page, leaves first, and whether it is the root.
fn build(
    mut entries: Vec<(u64, u64)>,
    mut store: impl FnMut(&Page, bool) -> io::Result<PageId>,
) -> io::Result<()> {
    for level in 0..MAX_LEVELS {
        let is_root = entries.len() <= PAGE_ENTRIES;
        let pages = entries.chunks(PAGE_ENTRIES).map(|chunk| {
            let is_leaf = (level == 0).into();
            let mut page =
                Page { keys: [UNUSED_KEY; PAGE_ENTRIES], values: [0; PAGE_ENTRIES], is_leaf };
            for (index, &(key, value)) in chunk.iter().enumerate() {
                (page.keys[index], page.values[index]) = (key, value);
            }
            Ok((page.keys[0], store(&page, is_root)?.0.into()))
        });
        entries = pages.collect::<io::Result<_>>()?;
        if is_root {
            return Ok(());
        }
    }
    Err(io::Error::other("the table has too many rows"))
}

#[cfg(test)]
mod tests {
    use memtrace_common::table::lookup;

    use super::*;

    #[test]
    fn a_lookup_finds_the_last_entry_at_or_below_its_key() {
        for count in [1, 2, 247, 248, 249, 61_504, 61_505] {
            let mut pages = Vec::new();
            build((0..count).map(|index| (index * 10, index)).collect(), |page, _| {
                pages.push(*page);
                Ok(PageId(pages.len() as u32 - 1))
            })
            .unwrap();
            assert_eq!(pages.len(), Pages::needed_for(count as usize));
            for key in (0..count * 10 + 30).step_by(3) {
                let found =
                    lookup(PageId(pages.len() as u32 - 1), key, |id| pages.get(id.0 as usize));
                assert_eq!(found, Some((key / 10).min(count - 1)), "{key} of {count}");
            }
        }
    }
}
