//! Tells the chunks in the threads' caches, which are free though their neighbours call them in use.
//!
//! Each has a link to the next in its first word, and a key in its second, which `malloc` clears. The lists
//! themselves change too fast to be followed. Before glibc 2.32 a link is a plain pointer, so there a scan
//! needs no help: it finds such chunks held by their thread.

use std::ops::Range;

use foldhash::HashSet;

use crate::survey::claims::Claims;
use crate::survey::pages::{MAX_ADDRESS, Pages};

/// The size of the chunk of a `tcache_perthread_struct` in 2.32 and 2.33, where its address is the key.
const CACHE_BYTES: u64 = 0x290;
const MAX_KEYS: usize = 1 << 16;

pub(super) struct Tcaches<'a> {
    pages: &'a Pages,
    /// From 2.34 on the key is a random number among libc's variables, and so is one of these.
    keys: HashSet<u64>,
}

impl<'a> Tcaches<'a> {
    pub(super) fn new(pages: &'a Pages, claims: &Claims<'_>, data: Range<u64>) -> Self {
        let words = pages.each_word(data).map(|(_, word)| word);
        let random = words.filter(|&word| {
            (word as i64).unsigned_abs() >> 32 != 0 && claims.region_at(word).is_none()
        });
        Self { pages, keys: random.take(MAX_KEYS).collect() }
    }

    /// Whether the block at `address`, which begins with these two words, is in a cache.
    #[inline]
    pub(super) fn contain(&self, address: u64, [link, key]: [u64; 2]) -> bool {
        // A link is stored XORed with the page number of its own address.
        let next = link ^ (address >> 12);
        let is_link = next.is_multiple_of(16) && next < MAX_ADDRESS && link >> 8 != 0;
        is_link && key != 0 && (self.keys.contains(&key) || self.is_cache(key, link, next))
    }

    fn is_cache(&self, key: u64, link: u64, next: u64) -> bool {
        // Reading at the key is dear, so that is done only if the first word is a link and no plain pointer.
        let is_link = next == 0 || next >> 32 == key >> 32 && !self.pages.map().is_present(link);
        is_link && key.is_multiple_of(16) && self.pages.word(key - 8) & !7 == CACHE_BYTES
    }
}
