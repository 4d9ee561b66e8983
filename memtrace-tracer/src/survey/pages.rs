//! Reads a process's memory without changing it.
//!
//! Reading a page that is not resident would fault it in, or fetch it from swap. So only resident pages
//! are read, and the others count as zeros. The reads go through `/proc/PID/mem`, because
//! `process_vm_readv` pins pages, and so makes a private copy of each that was shared by a fork.

use std::cell::RefCell;
use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;

use memtrace_binary::memory_file;
use memtrace_common::arch::USER_ADDRESS_BITS;

use super::fuel::Fuel;
use super::pagemap::Pagemap;
use crate::target::restrictions::explain_memory_refusal;
use crate::target::{Process, page_bytes};

/// No process has memory here or above, and sums of the addresses below cannot overflow.
pub(super) const MAX_ADDRESS: u64 = 1 << USER_ADDRESS_BITS;

/// Small reads are cached in lines of this many words, since most are near an earlier one.
const LINE_WORDS: usize = 512;
const LINE_BYTES: u64 = 8 * LINE_WORDS as u64;
const LINES: usize = 256;

/// The words are aligned for the same reason as those of a [`Window`](super::window::Window).
#[derive(Clone)]
#[repr(C, align(64))]
struct Line {
    words: [u64; LINE_WORDS],
    start: Option<u64>,
}

pub(super) struct Pages {
    memory: File,
    map: Pagemap,
    /// Each line has one place here, which follows from its address.
    lines: RefCell<Vec<Option<Box<Line>>>>,
}

impl Pages {
    pub(super) fn open(process: &Process, fuel: Fuel) -> io::Result<Self> {
        let open = |entry| File::open(process.path(entry)).map_err(explain_memory_refusal);
        Ok(Self::new(open("mem")?, Pagemap::new(open("pagemap")?, fuel)))
    }

    /// Stands in for the memory of a process that may not be read. None of it is resident.
    pub(super) fn unreadable() -> io::Result<Self> {
        Ok(Self::new(memory_file()?, Pagemap::new(memory_file()?, Fuel::for_resident(0))))
    }

    pub(super) fn new(memory: File, map: Pagemap) -> Self {
        Self { memory, map, lines: RefCell::new(vec![None; LINES]) }
    }

    pub(super) fn map(&self) -> &Pagemap {
        &self.map
    }

    pub(super) fn fuel(&self) -> &Fuel {
        self.map.fuel()
    }

    pub(super) fn file(&self) -> &File {
        &self.memory
    }

    /// Reads the words from `address` on as they are now, with zeros for what is not resident.
    pub(super) fn fill(&self, address: u64, words: &mut [u64]) {
        let bytes: &mut [u8] = bytemuck::cast_slice_mut(words);
        if address >= MAX_ADDRESS {
            return bytes.fill(0);
        }
        let (page, end) = (page_bytes(), address + bytes.len() as u64);
        let mut start = address;
        while start < end {
            let is_present = self.map.is_present(start);
            let mut later_pages = ((start + 1).next_multiple_of(page)..end).step_by(page as usize);
            let until =
                later_pages.find(|&it| self.map.is_present(it) != is_present).unwrap_or(end);
            let run = &mut bytes[(start - address) as usize..(until - address) as usize];
            let may_read = is_present && self.fuel().spend(1 + run.len() as u64 / page);
            if !may_read || self.memory.read_exact_at(run, start).is_err() {
                run.fill(0);
            }
            start = until;
        }
    }

    /// A few words as they are now.
    pub(super) fn fresh<const N: usize>(&self, address: u64) -> [u64; N] {
        let mut words = [0; N];
        self.fill(address, &mut words);
        words
    }

    /// Calls `look` with the words from `address` to the end of its line, which may have been read a moment ago.
    #[inline]
    fn with_line<T>(&self, address: u64, look: impl FnOnce(&[u64]) -> T) -> T {
        let (start, mut lines) = (address - address % LINE_BYTES, self.lines.borrow_mut());
        let place = &mut lines[(start / LINE_BYTES) as usize % LINES];
        let line = place.get_or_insert_with(|| Box::new(Line { words: [0; _], start: None }));
        if line.start.replace(start) != Some(start) {
            self.fill(start, &mut line.words);
        }
        look(&line.words[(address % LINE_BYTES / 8) as usize..])
    }

    /// One word, which may have been read a moment ago. It is 0 if the address is not that of a word.
    #[inline]
    pub(super) fn word(&self, address: u64) -> u64 {
        if address.is_multiple_of(8) { self.with_line(address, |words| words[0]) } else { 0 }
    }

    /// The same for a few words in a row.
    #[inline]
    pub(super) fn words<const N: usize>(&self, address: u64) -> [u64; N] {
        let in_one_line = address
            .is_multiple_of(8)
            .then(|| self.with_line(address, |it| it.first_chunk().copied()));
        let one_by_one =
            || std::array::from_fn(|index| self.word(address.wrapping_add(8 * index as u64)));
        in_one_line.flatten().unwrap_or_else(one_by_one)
    }

    /// The address and the words of each resident page in `range`, cut to that range.
    pub(super) fn each_page(&self, range: Range<u64>) -> impl Iterator<Item = (u64, Vec<u64>)> {
        let end = range.end.min(MAX_ADDRESS);
        let mut next = range.start.min(end).next_multiple_of(8);
        std::iter::from_fn(move || {
            let start = self.map.first_present(next..end)?;
            next = (start + 1).next_multiple_of(page_bytes());
            let mut words = vec![0; (next.min(end) - start) as usize / 8];
            self.fill(start, &mut words);
            Some((start, words))
        })
    }

    /// The address and the value of each word in `range` that is not zero.
    pub(super) fn each_word(&self, range: Range<u64>) -> impl Iterator<Item = (u64, u64)> {
        let words =
            self.each_page(range).flat_map(|(start, words)| (start..).step_by(8).zip(words));
        words.filter(|&(_, word)| word != 0)
    }
}
