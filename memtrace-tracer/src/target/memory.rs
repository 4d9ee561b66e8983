//! Reads a running process's memory, which may hold anything and change at any moment.

use std::cell::{Cell, RefCell};
use std::collections::HashMap;
use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;

use memtrace_common::memory::Memory;

use super::process::Process;
use super::restrictions::explain_memory_refusal;

const PIECE_BYTES: u64 = 1024;
const MAX_PIECES: usize = 8192;
/// The most reads for one batch of events. They take about a second, and a real runtime needs far fewer.
const MAX_READS: u32 = 30_000_000;

type Piece = Box<[u8; PIECE_BYTES as usize]>;
type Source = dyn Fn(&mut [u8], u64) -> Option<()> + Send;

pub(crate) struct TargetMemory {
    source: Box<Source>,
    /// Memory is cached in pieces, because most reads are small and near the last one.
    pieces: RefCell<HashMap<u64, Option<Piece>>>,
    reads: Cell<u32>,
}

impl TargetMemory {
    pub(crate) fn open(process: &Process) -> io::Result<Self> {
        File::open(process.path("mem")).map(Self::of).map_err(explain_memory_refusal)
    }

    pub(crate) fn of(file: File) -> Self {
        Self::through(move |bytes, address| file.read_exact_at(bytes, address).ok())
    }

    /// Reads through `source`, which fills its buffer from an address. No buffer crosses a page's end.
    pub(crate) fn through(source: impl Fn(&mut [u8], u64) -> Option<()> + Send + 'static) -> Self {
        Self { source: Box::new(source), pieces: RefCell::default(), reads: Cell::new(0) }
    }

    /// What has been read so far is read anew from here on.
    pub(crate) fn reread(&self) {
        self.pieces.take();
    }

    /// Begins a new batch of reads, which sees the memory as it is then.
    pub(crate) fn forget(&self) {
        self.reread();
        if !self.is_exhausted() {
            self.reads.set(0);
        }
    }

    /// Whether one batch has used up all of its reads. From then on nothing more can be read.
    pub(crate) fn is_exhausted(&self) -> bool {
        self.reads.get() >= MAX_READS
    }

    fn fill(&self, mut address: u64, mut bytes: &mut [u8]) -> Option<()> {
        (!self.is_exhausted()).then(|| self.reads.update(|reads| reads + 1))?;
        let mut pieces = self.pieces.borrow_mut();
        while !bytes.is_empty() {
            if pieces.len() >= MAX_PIECES {
                pieces.clear();
            }
            let piece =
                pieces.entry(address - address % PIECE_BYTES).or_insert_with_key(|&start| {
                    let mut piece = Box::new([0; _]);
                    (self.source)(&mut *piece, start).map(|()| piece)
                });
            let available = &piece.as_ref()?[(address % PIECE_BYTES) as usize..];
            let part = bytes.split_off_mut(..available.len().min(bytes.len()))?;
            part.copy_from_slice(&available[..part.len()]);
            address = address.checked_add(part.len() as u64)?;
        }
        Some(())
    }

    /// An unsigned number of up to eight bytes.
    pub(crate) fn number(&self, address: u64, width: u64) -> Option<u64> {
        let mut bytes = [0; 8];
        self.fill(address, bytes.get_mut(..width as usize)?)?;
        Some(u64::from_le_bytes(bytes))
    }

    /// The bytes from `address` on, for as long as they can be read.
    pub(crate) fn bytes(&self, address: u64) -> impl Iterator<Item = u8> {
        (address..u64::MAX).map_while(|address| Some(self.number(address, 1)? as u8))
    }

    pub(crate) fn words<const N: usize>(&self, address: u64) -> Option<[u64; N]> {
        let mut words = [0; N];
        self.fill(address, bytemuck::cast_slice_mut(&mut words)).map(|()| words)
    }

    pub(crate) fn copy(&self, address: u64, length: usize) -> Option<Vec<u8>> {
        let mut bytes = vec![0; length];
        self.fill(address, &mut bytes).map(|()| bytes)
    }

    pub(crate) fn text(&self, address: u64, length: usize) -> Option<String> {
        self.copy(address, length).map(String::from_utf8_lossy_owned)
    }

    /// The C string that the pointer at `address` leads to.
    pub(crate) fn string_at(&self, address: u64) -> Option<String> {
        self.string(self.read(address)?)
    }

    /// The C string that begins at `start`.
    pub(crate) fn string(&self, start: u64) -> Option<String> {
        const MAX_BYTES: usize = 256;
        self.text(start, self.bytes(start).take(MAX_BYTES).position(|byte| byte == 0)?)
    }
}

impl Memory for TargetMemory {
    fn read(&self, address: u64) -> Option<u64> {
        self.number(address, 8)
    }
}
