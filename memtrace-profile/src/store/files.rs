//! Looks at a store's files before SQLite does, to find out whether they are all there.
//!
//! SQLite reads the missing end of a file as zeros, and takes a missing write-ahead log for an empty
//! one. Either would give wrong figures without a word. The header's fields are described at
//! <https://sqlite.org/fileformat.html>.

use std::fs::File;
use std::io::{self, ErrorKind};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

const MAGIC: &[u8] = b"SQLite format 3\0";
const HEADER_BYTES: usize = 100;
/// The offsets of fields in the header.
const PAGE_SIZE: usize = 16;
const READ_VERSION: usize = 19;
const PAGE_COUNT: usize = 28;
/// The read version of a file that is in WAL mode.
const WAL_MODE: u8 = 2;

/// The state of the write-ahead log, which holds the latest ticks until they are moved to the main file.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Log {
    /// The store was closed, and is one file.
    Unneeded,
    Present,
    /// The store was not closed, and its log is gone or empty.
    Missing,
}

pub(super) struct Files {
    log: Log,
    bytes: u64,
    /// The main file's length by its own header. It is 0 if this is no SQLite file.
    claimed_bytes: u64,
    page_bytes: u64,
}

pub(super) fn log_path(path: &Path) -> PathBuf {
    [path.as_os_str(), "-wal".as_ref()].join("".as_ref()).into()
}

impl Files {
    /// `file` is open on `path`, which must not be a symbolic link. Nobody may be writing the store.
    pub(super) fn of(file: &File, path: &Path) -> io::Result<Self> {
        let (bytes, mut header) = (file.metadata()?.len(), [0; HEADER_BYTES]);
        let present = &mut header[..bytes.min(HEADER_BYTES as u64) as usize];
        file.read_exact_at(present, 0)?;
        let is_sqlite = bytes > 0 && present.iter().zip(MAGIC).all(|(found, due)| found == due);
        let number = |offset: usize, length: usize| {
            header[offset..][..length].iter().fold(0, |sum, &byte| sum << 8 | u64::from(byte))
        };
        let page_bytes = number(PAGE_SIZE, 2).max(512);
        let claimed_bytes = if is_sqlite { page_bytes * number(PAGE_COUNT, 4).max(1) } else { 0 };
        let log = match is_sqlite && header[READ_VERSION] == WAL_MODE {
            true => look_for_log(path)?,
            false => Log::Unneeded,
        };
        Ok(Self { log, bytes, claimed_bytes, page_bytes })
    }

    pub(super) fn log(&self) -> Log {
        self.log
    }

    /// Whether the main file has fewer pages than its header says.
    pub(super) fn lacks_pages(&self) -> bool {
        self.bytes < self.claimed_bytes
    }

    /// Says how much is missing, if the main file was certainly cut short.
    ///
    /// A writer that dies while it moves its log into the main file may have written the header, and
    /// not yet the last pages. Those are still in the log then. It never leaves part of a page.
    pub(super) fn cut(&self) -> Option<String> {
        let is_excused = self.log == Log::Present && self.bytes.is_multiple_of(self.page_bytes);
        (self.lacks_pages() && !is_excused).then(|| match self.bytes < HEADER_BYTES as u64 {
            true => format!("cut short, after {} bytes", self.bytes),
            false => format!("cut short, after {} of its {} bytes", self.bytes, self.claimed_bytes),
        })
    }
}

fn look_for_log(path: &Path) -> io::Result<Log> {
    let path = log_path(path);
    match File::open(&path).and_then(|log| log.metadata()) {
        Ok(metadata) if metadata.len() > 0 => Ok(Log::Present),
        Err(error) if error.kind() != ErrorKind::NotFound => {
            Err(io::Error::new(error.kind(), format!("its log {}: {error}", path.display())))
        }
        Ok(_) | Err(_) => Ok(Log::Missing),
    }
}
