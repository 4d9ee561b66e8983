//! Keeps the parsed symbol files of all traces within an allowance of memory.
//!
//! A file's headers tell about how much it takes to open its DWARF. More is parsed with each new
//! address, so a reader is also charged with what the process gains during its look-ups.

use std::collections::HashMap;
use std::path::PathBuf;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use memtrace_binary::{Binary, Downloaded, Shortfall, SymbolReader};
use memtrace_common::address::ElfAddress;
use memtrace_profile::record::Function;

use super::memory::{OwnMemory, return_free_memory};

/// Parsed DWARF is large, and a service soon stops showing new stacks.
const KEEP_IDLE: Duration = Duration::from_secs(30);
/// A small reader that had to be opened again is kept this long. A quiet process shows a new stack every
/// minute or so, and inflating libc's DWARF for each would cost more than all the rest of its trace.
const KEEP_REOPENED: Duration = Duration::from_secs(600);
/// A large reader that no live trace needs is kept only in case its program is run again at once.
const KEEP_UNNEEDED: Duration = Duration::from_secs(3);
const LARGE_BYTES: u64 = 16 << 20;
/// A reader that outgrows the allowance by itself starts afresh. After this many times in a row,
/// its DWARF is given up, or else every address might inflate the file again.
const MAX_OVERRUNS: u32 = 3;

/// Whether a look-up may close other files to open its own.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Eviction {
    Allowed,
    Forbidden,
}

/// What became of the source lines and inlined functions at an address.
pub(super) enum Lines {
    /// They were read, as far as the binary has any.
    Read,
    /// Some of them are in the file at this path, which was not found.
    Missing(PathBuf),
    /// They fit only if other files are closed.
    Postponed,
    /// The binary's DWARF takes more than the whole allowance.
    GivenUp { needed: u64, allowance: u64 },
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Table {
    Dwarf,
    Symbols,
}

/// A binary's fingerprint, and which of its tables is read.
type Key = (u64, Table);

struct Open {
    /// A file that is inspected again has the same fingerprint, but other descriptors.
    binary: Weak<Binary>,
    reader: SymbolReader,
    estimated_bytes: u64,
    measured_bytes: u64,
    last_used: Instant,
    is_reopened: bool,
}

impl Open {
    fn bytes(&self) -> u64 {
        self.estimated_bytes.max(self.measured_bytes)
    }

    fn reads(&self, binary: &Arc<Binary>, downloaded: &Downloaded) -> bool {
        self.binary.as_ptr() == Arc::as_ptr(binary) && self.reader.downloaded().is_same(downloaded)
    }
}

/// How often a binary's DWARF has outgrown the allowance, each time within [`KEEP_IDLE`] of the last.
struct Overruns {
    count: u32,
    bytes: u64,
    last: Instant,
}

pub(super) struct Readers {
    memory: OwnMemory,
    open: HashMap<Key, Open>,
    /// The sum of what the open readers take.
    bytes: u64,
    /// The key is the binary's fingerprint.
    overruns: HashMap<u64, Overruns>,
    /// When each reader was closed for being idle, if that was lately.
    closed: HashMap<Key, Instant>,
}

impl Readers {
    pub(super) fn new() -> Self {
        let (open, overruns, closed) = Default::default();
        Self { memory: OwnMemory::new(), open, bytes: 0, overruns, closed }
    }

    /// The function at `address`, then each one inlined there. Where the DWARF does not fit, the
    /// function comes from the symbol table.
    pub(super) fn functions(
        &mut self,
        binary: &Arc<Binary>,
        downloaded: Downloaded,
        address: ElfAddress,
        eviction: Eviction,
    ) -> (Vec<Function>, Lines) {
        // A file that is inspected again, or has gained a download, needs new readers.
        for key in [Table::Dwarf, Table::Symbols].map(|table| (binary.fingerprint(), table)) {
            if self.open.get(&key).is_some_and(|open| !open.reads(binary, &downloaded)) {
                self.remove(key);
            }
        }
        let mut lines = Lines::Read;
        if let Some(estimate) = SymbolReader::dwarf_bytes(binary, &downloaded) {
            lines = self.admit(binary, estimate, eviction);
            // A second round follows only if a `.dwo` file needs room, which is then made for it.
            for _ in 0..2 {
                let Lines::Read = lines else { break };
                let reader = || (SymbolReader::with_dwarf(downloaded.clone()), estimate);
                match self.look_up(binary, Table::Dwarf, reader, address) {
                    (functions, None) => return (functions, Lines::Read),
                    (functions, Some(Shortfall::Missing(path))) => {
                        return (functions, Lines::Missing(path));
                    }
                    (_, Some(Shortfall::NoRoom(bytes))) => {
                        lines = self.start_afresh(binary, estimate.saturating_add(bytes), eviction);
                    }
                }
            }
        }
        let reader = || (SymbolReader::without_dwarf(downloaded), 0);
        (self.look_up(binary, Table::Symbols, reader, address).0, lines)
    }

    /// `new_reader` makes the reader if it is not open, and tells about how many bytes it will take.
    fn look_up(
        &mut self,
        binary: &Arc<Binary>,
        table: Table,
        new_reader: impl FnOnce() -> (SymbolReader, u64),
        address: ElfAddress,
    ) -> (Vec<Function>, Option<Shortfall>) {
        let key = (binary.fingerprint(), table);
        let mut open = self.remove(key).unwrap_or_else(|| {
            let (binary, (reader, estimated_bytes)) = (Arc::downgrade(binary), new_reader());
            let (last_used, is_reopened) = (Instant::now(), self.closed.remove(&key).is_some());
            Open { binary, reader, estimated_bytes, measured_bytes: 0, last_used, is_reopened }
        });
        let room = self.memory.allowance().saturating_sub(self.bytes + open.bytes());
        let (found, growth) =
            self.memory.growth_during(|| open.reader.functions(binary, address, room));
        open.measured_bytes += growth;
        open.last_used = Instant::now();
        self.put_back(key, open);
        found
    }

    pub(super) fn has_dwarf_of(&self, binary: &Binary) -> bool {
        self.open.contains_key(&(binary.fingerprint(), Table::Dwarf))
    }

    /// Decides whether a binary's DWARF is read, and makes room for it if so.
    fn admit(&mut self, binary: &Binary, estimate: u64, eviction: Eviction) -> Lines {
        if self.has_dwarf_of(binary) {
            return Lines::Read;
        }
        let overruns = self.overruns.get(&binary.fingerprint());
        let measured = overruns.filter(|overruns| overruns.count >= MAX_OVERRUNS);
        let needed = measured.map_or(estimate, |overruns| overruns.bytes);
        let allowance = self.memory.allowance();
        match allowance.checked_sub(needed) {
            None => Lines::GivenUp { needed, allowance },
            Some(rest) if self.bytes > rest && eviction == Eviction::Forbidden => Lines::Postponed,
            Some(rest) => {
                self.shrink_to(rest);
                Lines::Read
            }
        }
    }

    /// Closes a binary's DWARF, and makes room for it to be opened again with `needed` bytes. If that
    /// cannot be done, what has been parsed stays for the binary's other addresses.
    fn start_afresh(&mut self, binary: &Binary, needed: u64, eviction: Eviction) -> Lines {
        let allowance = self.memory.allowance();
        match allowance.checked_sub(needed) {
            None => Lines::GivenUp { needed, allowance },
            Some(_) if eviction == Eviction::Forbidden => Lines::Postponed,
            Some(rest) => {
                self.remove((binary.fingerprint(), Table::Dwarf));
                self.shrink_to(rest);
                return_free_memory();
                Lines::Read
            }
        }
    }

    /// Keeps a reader that has just been used, at the cost of others if it has grown.
    fn put_back(&mut self, key @ (fingerprint, table): Key, open: Open) {
        let (bytes, allowance) = (open.bytes(), self.memory.allowance());
        if bytes > allowance && table == Table::Dwarf {
            let count = self.overruns.get(&fingerprint).map_or(0, |overruns| overruns.count) + 1;
            self.overruns.insert(fingerprint, Overruns { count, bytes, last: Instant::now() });
            drop(open);
            return return_free_memory();
        }
        self.shrink_to(allowance.saturating_sub(bytes));
        self.bytes += bytes;
        self.open.insert(key, open);
    }

    /// Closes the readers that were used least recently, until the rest take at most `bytes`.
    fn shrink_to(&mut self, bytes: u64) {
        let before = self.bytes;
        while self.bytes > bytes
            && let Some((&key, _)) = self.open.iter().min_by_key(|(_, open)| open.last_used)
        {
            self.remove(key);
        }
        if self.bytes < before {
            return_free_memory();
        }
    }

    fn remove(&mut self, key: Key) -> Option<Open> {
        self.open.remove(&key).inspect(|open| self.bytes -= open.bytes())
    }

    /// Closes the readers that are idle, at the end of each tick. `is_needed` tells whether a live
    /// trace has frames in the binary with a given fingerprint.
    pub(super) fn close_idle(&mut self, is_needed: impl Fn(u64) -> bool) {
        self.memory.forget_limit();
        self.overruns.retain(|_, overruns| overruns.last.elapsed() < KEEP_IDLE);
        let idle = self.open.extract_if(|&(fingerprint, _), open| {
            let (idle, is_large) = (open.last_used.elapsed(), open.bytes() > LARGE_BYTES);
            open.binary.strong_count() == 0
                || idle > if open.is_reopened && !is_large { KEEP_REOPENED } else { KEEP_IDLE }
                || idle > KEEP_UNNEEDED && is_large && !is_needed(fingerprint)
        });
        self.closed.retain(|_, at| at.elapsed() < KEEP_REOPENED);
        let mut freed = 0;
        for (key, open) in idle {
            self.closed.insert(key, Instant::now());
            freed += open.bytes();
        }
        self.bytes -= freed;
        if freed > LARGE_BYTES {
            return_free_memory();
        }
    }
}
