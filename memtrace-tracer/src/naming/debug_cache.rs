//! Keeps the files from debuginfod in a directory, within a number of bytes. Several memtraces may
//! share the directory, so it is all the state there is.

use std::fs::{self, DirBuilder, File, FileTimes};
use std::io::{self, Read, Write};
use std::os::unix::fs::DirBuilderExt;
use std::path::PathBuf;
use std::time::SystemTime;

use memtrace_binary::SymbolFile;
use memtrace_profile::units;

use crate::target::open_regular;

/// Only files with this ending are ever deleted, in case the directory holds anything else.
const SUFFIX: &str = ".debuginfod";
/// Room is made for a download piece by piece, since a server need not say how long it is.
const PIECE_BYTES: u64 = 1 << 20;

#[derive(Debug, thiserror::Error)]
pub(super) enum StoreError {
    #[error("the download broke off: {0}")]
    Download(io::Error),
    #[error("it sent something other than the debug file that was asked for")]
    WrongFile,
    #[error("a file is larger than the whole cache of {}. Raise --debug-cache-size", units::bytes(*.0))]
    TooLarge(u64),
    #[error("cannot write to {}: {cause}. Name another directory with --debug-cache", directory.display())]
    Disk { directory: PathBuf, cause: io::Error },
}

#[derive(Clone)]
pub(crate) struct DebugCache {
    directory: PathBuf,
    max_bytes: u64,
}

impl DebugCache {
    pub(crate) fn new(directory: PathBuf, max_bytes: u64) -> Self {
        Self { directory, max_bytes }
    }

    fn path(&self, build_id: &str) -> PathBuf {
        self.directory.join(format!("{build_id}{SUFFIX}"))
    }

    pub(super) fn get(&self, build_id: &str) -> Option<SymbolFile> {
        let file = open_regular(&self.path(build_id)).ok()?;
        // The time of access marks the use, since a new time of modification would tell the file's
        // other readers that it was overwritten. Without the mark, the file is only deleted sooner.
        let _ = file.set_times(FileTimes::new().set_accessed(SystemTime::now()));
        SymbolFile::with_build_id(file, build_id)
    }

    /// Stores a download, whose `length` the server may have told.
    pub(super) fn store(
        &self,
        build_id: &str,
        mut download: impl Read,
        length: Option<u64>,
    ) -> Result<SymbolFile, StoreError> {
        let on_disk = |cause| StoreError::Disk { directory: self.directory.clone(), cause };
        let fits = |bytes| match bytes <= self.max_bytes {
            true => Ok(()),
            false => Err(StoreError::TooLarge(self.max_bytes)),
        };
        fits(length.unwrap_or(0))?;
        DirBuilder::new().recursive(true).mode(0o700).create(&self.directory).map_err(on_disk)?;
        // If memtrace is killed, this file stays. It has the suffix, so its turn to be deleted comes.
        let partial = tempfile::Builder::new().suffix(SUFFIX).tempfile_in(&self.directory);
        let (mut partial, mut piece, mut total) = (partial.map_err(on_disk)?, Vec::new(), 0);
        loop {
            piece.clear();
            let read = download.by_ref().take(PIECE_BYTES).read_to_end(&mut piece);
            let bytes = read.map_err(StoreError::Download)? as u64;
            if bytes == 0 {
                break;
            }
            total += bytes;
            fits(total)?;
            self.shrink_others_to(self.max_bytes - total, &partial).map_err(on_disk)?;
            partial.write_all(&piece).map_err(on_disk)?;
        }
        let file = File::open(partial.path()).map_err(on_disk)?;
        let file = SymbolFile::with_build_id(file, build_id).ok_or(StoreError::WrongFile)?;
        partial.persist(self.path(build_id)).map_err(|failure| on_disk(failure.error))?;
        Ok(file)
    }

    /// Deletes the files that were used least recently, until all but `partial` take at most `bytes`.
    fn shrink_others_to(&self, bytes: u64, partial: &tempfile::NamedTempFile) -> io::Result<()> {
        let describe = |entry: fs::DirEntry| {
            let name = entry.file_name();
            let is_other =
                name.to_str()?.ends_with(SUFFIX) && name != partial.path().file_name()?;
            let metadata = entry.metadata().ok().filter(|_| is_other)?;
            let used = metadata.accessed().ok()?.max(metadata.modified().ok()?);
            Some((used, metadata.len(), entry.path()))
        };
        let mut files: Vec<_> =
            fs::read_dir(&self.directory)?.flatten().filter_map(describe).collect();
        files.sort_unstable();
        let mut total: u64 = files.iter().map(|&(_, length, _)| length).sum();
        for (_, length, path) in files {
            if total <= bytes {
                break;
            }
            match fs::remove_file(path) {
                Err(error) if error.kind() != io::ErrorKind::NotFound => return Err(error),
                _ => total -= length,
            }
        }
        Ok(())
    }
}
