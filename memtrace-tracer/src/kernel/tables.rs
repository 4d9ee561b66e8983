//! Builds sorted tables as pages, and keeps them in the kernel for as long as they are held.

use std::cell::Cell;
use std::io;
use std::rc::Rc;
use std::time::Duration;

use memtrace_common::table::{MAX_LEVELS, PAGE_ENTRIES, Page, PageId, UNUSED_KEY};

use super::map::Map;

/// Lower IDs are those of modules, each the root of its unwind table.
const FIRST_ANONYMOUS_PAGE: PageId = 1 << 16;

pub(crate) struct Pages {
    map: Map<PageId, Page>,
    next: Cell<PageId>,
}

pub(crate) struct Table {
    pages: Rc<Pages>,
    /// The root is last.
    ids: Vec<PageId>,
}

impl Pages {
    pub(super) fn new(map: Map<PageId, Page>) -> Rc<Self> {
        Rc::new(Self { map, next: Cell::new(FIRST_ANONYMOUS_PAGE) })
    }

    /// Stores entries whose keys ascend from 0, under the root ID given or a new one.
    pub(crate) fn store(
        self: &Rc<Self>,
        root: Option<PageId>,
        entries: impl Iterator<Item = (u64, u64)>,
    ) -> io::Result<Table> {
        let mut table = Table { pages: Rc::clone(self), ids: Vec::new() };
        build(entries.collect(), |page, is_root| {
            let id = root.filter(|_| is_root).unwrap_or_else(|| self.new_id());
            table.ids.push(id);
            self.insert(id, page).map(|()| id)
        })?;
        Ok(table)
    }

    fn new_id(&self) -> PageId {
        self.next.replace(self.next.get().checked_add(1).unwrap_or(FIRST_ANONYMOUS_PAGE))
    }

    /// The map takes its memory from a small cache, which is refilled in the background.
    fn insert(&self, id: PageId, page: &Page) -> io::Result<()> {
        for _ in 0..100 {
            match self.map.set(&id, page) {
                Err(error) if error.kind() == io::ErrorKind::OutOfMemory => {
                    std::thread::sleep(Duration::from_micros(200));
                }
                result => return result,
            }
        }
        self.map.set(&id, page)
    }
}

impl Table {
    pub(crate) fn root(&self) -> PageId {
        self.ids.last().copied().unwrap_or(0)
    }
}

impl Drop for Table {
    fn drop(&mut self) {
        self.ids.iter().rev().for_each(|id| self.pages.map.remove(id));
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
            Ok((page.keys[0], store(&page, is_root)?.into()))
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
                Ok(pages.len() as PageId - 1)
            })
            .unwrap();
            for key in (0..count * 10 + 30).step_by(3) {
                let found = lookup(pages.len() as PageId - 1, key, |id| pages.get(id as usize));
                assert_eq!(found, Some((key / 10).min(count - 1)), "{key} of {count}");
            }
        }
    }
}
