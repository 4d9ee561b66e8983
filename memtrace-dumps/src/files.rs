//! Finds the dumps among the paths that a user has given, and reads each.

use std::fs::{self, File};
use std::io::{self, Read};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use foldhash::HashSet;
use memtrace_profile::store::FILE_NAME;
use memtrace_profile::text::printable;
use memtrace_profile::time::UnixMs;
use memtrace_profile::{Error, Result};

use crate::dump::Dump;
use crate::formats;
use crate::problem::{Problem, WHAT_OPENS};

const SQLITE_MAGIC: &[u8] = b"SQLite format 3\0";

/// Whether `path` is for the store's reader: a recording, also a damaged one, or a daemon's data directory.
///
/// So is a path that cannot be read, since that reader knows the remedies.
pub fn is_recording(path: &Path) -> bool {
    if path.is_dir() {
        return !matches!(path.join(FILE_NAME).try_exists(), Ok(false));
    }
    let mut head = Vec::new();
    let read = open_regular(path).and_then(|it| it.take(16).read_to_end(&mut head));
    read.is_err() || !head.is_empty() && SQLITE_MAGIC.starts_with(&head)
}

/// Whether `path` is a dump, also a damaged one.
pub fn is_dump(path: &Path) -> bool {
    open_regular(path)
        .is_ok_and(|file| !matches!(formats::read(file), Err(Problem::Unknown | Problem::Empty)))
}

/// Opens a file only if it is a regular one. To open a FIFO would wait, and to open a device may act on it.
pub(crate) fn open_regular(path: &Path) -> io::Result<File> {
    let check = |metadata: fs::Metadata| match metadata.is_file() {
        true => Ok(()),
        false => Err(io::Error::other("it is not a regular file")),
    };
    check(path.metadata()?)?;
    // The path may have been given to another file since that check.
    let file = File::options().read(true).custom_flags(libc::O_NONBLOCK).open(path)?;
    check(file.metadata()?).map(|()| file)
}

/// When a file was last written.
pub(crate) fn modified_ms(metadata: &fs::Metadata) -> UnixMs {
    let seconds = u64::try_from(metadata.mtime()).unwrap_or(0);
    seconds.saturating_mul(1000).saturating_add(metadata.mtime_nsec() as u64 / 1_000_000)
}

/// Gives `take` each dump in `paths`, with its path and the time at which its file was written.
///
/// One broken dump should not cost a whole series, so this returns a notice of each that it left out.
/// It fails only if none is left, or if a file that was named is no dump at all.
pub(crate) fn read_each(
    paths: &[PathBuf],
    mut take: impl FnMut(&Path, UnixMs, Dump),
) -> Result<Vec<String>> {
    let (mut seen, mut broken, mut has_any) = (HashSet::default(), Vec::new(), false);
    for given in paths {
        if paths.len() > 1 && is_recording(given) && is_readable(given) {
            return Err(Error::Invalid(format!(
                "{} is a recording, and only dumps can be opened together. Give it to -i alone",
                shown(given)
            )));
        }
        let is_named = !given.is_dir();
        for path in if is_named { vec![given.clone()] } else { files_in(given)? } {
            let opened = open_regular(&path).and_then(|file| Ok((file.metadata()?, file)));
            let read = opened.map_err(Problem::Unreadable).and_then(|(metadata, file)| {
                // A link such as `latest.heap` would otherwise add its dump a second time.
                let is_new = seen.insert((metadata.dev(), metadata.ino()));
                is_new.then(|| Ok((modified_ms(&metadata), formats::read(file)?))).transpose()
            });
            let is_heap = path.extension().is_some_and(|extension| extension == "heap");
            match read {
                Ok(Some((written_ms, dump))) => {
                    has_any = true;
                    take(&path, written_ms, dump);
                }
                Ok(None) => {}
                Err(problem @ (Problem::Unknown | Problem::Unreadable(_))) if is_named => {
                    return Err(Error::Unavailable(describe(&path, &problem)));
                }
                Err(Problem::Unknown | Problem::Empty) if !is_named && !is_heap => {}
                Err(problem) => broken.push(describe(&path, &problem)),
            }
        }
    }
    if has_any {
        return Ok(broken
            .into_iter()
            .map(|it| format!("a dump is left out, since {it}"))
            .collect());
    }
    Err(Error::Unavailable(broken.into_iter().next().unwrap_or_else(|| {
        let places: Vec<_> = paths.iter().map(|path| shown(path)).collect();
        format!("there is no {FILE_NAME} and no dump in {}. {WHAT_OPENS}", places.join(" or "))
    })))
}

fn is_readable(path: &Path) -> bool {
    fs::read_dir(path).is_ok() || open_regular(path).is_ok()
}

/// The regular files in a directory, by name. Links come last, so that a dump goes by its own name.
fn files_in(directory: &Path) -> Result<Vec<PathBuf>> {
    let entries = fs::read_dir(directory).and_then(Iterator::collect::<io::Result<Vec<_>>>);
    let entries = entries
        .map_err(|error| Error::Unavailable(describe(directory, &Problem::Unreadable(error))))?;
    let mut paths: Vec<_> =
        entries.iter().map(fs::DirEntry::path).filter(|it| it.is_file()).collect();
    paths.sort_by_cached_key(|path| (path.is_symlink(), path.clone()));
    Ok(paths)
}

fn shown(path: &Path) -> String {
    printable(&path.to_string_lossy()).into_owned()
}

fn describe(path: &Path, problem: &Problem) -> String {
    format!("{} {}", shown(path), printable(&problem.to_string()))
}
