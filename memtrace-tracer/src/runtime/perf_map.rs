//! `/tmp/perf-PID.map`, in which a JIT lists its code: a start, a size and a name on each line.
//!
//! Some runtimes append to it, and some rewrite it. Either way, the newest line for an address holds.

use std::fs::{File, Metadata};
use std::io::{self, BufRead, BufReader, Read, Seek, SeekFrom};
use std::ops::Range;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use memtrace_common::address::Address;

use crate::model::{Notice, RangeMap};
use crate::target::{Process, Root};

/// If more than this many bytes are unread, only the last so many are read.
const MAX_READ_BYTES: u64 = 64 << 20;
/// Past this many entries, the older entries are dropped.
const MAX_ENTRIES: usize = 400_000;
const MAX_LINE_BYTES: u64 = 4096;
/// Any further lines wait for the next turn, which comes no sooner than ten times as long as this one took.
const MAX_LINES_AT_ONCE: usize = 500_000;
const MAX_NAME_BYTES: usize = 300;
/// So many of the last bytes that were read tell a file that has grown from one that is new.
const TAIL_BYTES: u64 = 256;

#[derive(Default)]
pub(super) struct PerfMap {
    path: Option<PathBuf>,
    /// Each name, with the number of its line.
    entries: RangeMap<(usize, Arc<str>)>,
    lines: usize,
    /// The file's inode, size and time of change, when it was last read.
    seen: (u64, u64, Option<SystemTime>),
    read_to: u64,
    /// `read_to` lies inside a line that is being skipped.
    is_mid_line: bool,
    is_unfinished: bool,
    next_turn: Option<Instant>,
    tail: Vec<u8>,
    has_skipped: bool,
}

impl PerfMap {
    /// The path of the map as the process sees it, once the map has been found.
    pub(super) fn path(&self) -> Option<&Path> {
        self.path.as_deref()
    }

    pub(super) fn name(&self, address: Address) -> Option<&str> {
        self.entries.get(address).map(|(_, name)| &**name)
    }

    /// Says so if the start of the file was never read.
    pub(super) fn skipped(&self) -> Option<Notice> {
        self.has_skipped.then_some(Notice::PerfMapTooLong { bytes_read: MAX_READ_BYTES })
    }

    /// Returns whether the file has changed, or why it is not used.
    pub(super) fn refresh(&mut self, process: &Process, root: &Root) -> Result<bool, Notice> {
        let begun = Instant::now();
        if self.next_turn.is_some_and(|turn| begun < turn) {
            return Ok(false);
        }
        let status = process.status().ok();
        let pid = status.as_ref().and_then(|status| status.innermost_pid());
        let path = pid.map(|pid| format!("/tmp/perf-{pid}.map").into()).or(self.path.clone());
        let Some(path): Option<PathBuf> = path else { return Ok(false) };
        let mut read = || {
            let file = root.open_no_link(&path)?;
            let metadata = file.metadata()?;
            if let Some(user) = status.as_ref().and_then(|status| status.effective_user()) {
                check_origin(&metadata, user, process.age().unwrap_or(Duration::MAX))?;
            }
            self.path = Some(path.clone());
            self.read(&file, &metadata)
        };
        let outcome = read();
        self.next_turn = Some(begun.elapsed())
            .filter(|took| took.as_millis() > 50)
            .map(|took| begun + 10 * took);
        match outcome {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(false),
            outcome => {
                outcome.map_err(|error| Notice::PerfMapUnused { path, cause: error.to_string() })
            }
        }
    }

    pub(super) fn read(&mut self, file: &File, metadata: &Metadata) -> io::Result<bool> {
        let seen = (metadata.ino(), metadata.len(), metadata.modified().ok());
        if seen == self.seen && !self.is_unfinished {
            return Ok(false);
        }
        let may_go_on = seen == self.seen || seen.0 == self.seen.0 && seen.1 > self.seen.1;
        if !may_go_on || tail(file, self.read_to).ok().as_ref() != Some(&self.tail) {
            (self.entries, self.read_to, self.is_mid_line) = Default::default();
        }
        self.seen = seen;
        if seen.1 - self.read_to > MAX_READ_BYTES {
            (self.read_to, self.is_mid_line, self.has_skipped) =
                (seen.1 - MAX_READ_BYTES, true, true);
        }
        let (mut reader, mut line) = (BufReader::new(file), Vec::new());
        reader.seek(SeekFrom::Start(self.read_to))?;
        let mut reader = reader.take(seen.1 - self.read_to);
        self.is_unfinished = true;
        for _ in 0..MAX_LINES_AT_ONCE {
            line.clear();
            let length = (&mut reader).take(MAX_LINE_BYTES).read_until(b'\n', &mut line)? as u64;
            let whole = line.strip_suffix(b"\n");
            if whole.is_none() && length < MAX_LINE_BYTES {
                self.is_unfinished = false;
                break;
            }
            if let Some((range, name)) = whole.filter(|_| !self.is_mid_line).and_then(parse) {
                self.insert(range, &name);
            }
            (self.read_to, self.is_mid_line) = (self.read_to + length, whole.is_none());
        }
        self.tail = tail(file, self.read_to).unwrap_or_default();
        Ok(true)
    }

    fn insert(&mut self, range: Range<Address>, name: &str) {
        self.lines += 1;
        let name = memtrace_binary::bounded_name(name, MAX_NAME_BYTES);
        self.entries.insert(range, (self.lines, name.into()));
        if self.entries.len() > MAX_ENTRIES {
            // A line can split an older entry, and so add two.
            self.entries.retain(|&(line, _)| line + MAX_ENTRIES / 4 > self.lines);
        }
    }
}

/// Anyone may write to `/tmp`, and a map outlives its process.
fn check_origin(metadata: &Metadata, user: u32, process_age: Duration) -> io::Result<()> {
    const CLOCK_SLACK: Duration = Duration::from_secs(2);
    if ![0, user].contains(&metadata.uid()) {
        return Err(io::Error::other("it belongs to another user"));
    }
    let age = metadata.modified()?.elapsed().unwrap_or_default();
    if age.saturating_sub(CLOCK_SLACK) > process_age {
        return Err(io::Error::other("it is older than the process. Have it written again"));
    }
    Ok(())
}

fn tail(file: &File, end: u64) -> io::Result<Vec<u8>> {
    let mut bytes = vec![0; end.min(TAIL_BYTES) as usize];
    file.read_exact_at(&mut bytes, end.saturating_sub(TAIL_BYTES)).map(|()| bytes)
}

fn parse(line: &[u8]) -> Option<(Range<Address>, String)> {
    let line = String::from_utf8_lossy(line);
    let hex = |digits: &str| u64::from_str_radix(digits.trim_start_matches("0x"), 16).ok();
    let (start, rest) = line.trim().split_once([' ', '\t'])?;
    let (size, name) = rest.trim_start().split_once([' ', '\t'])?;
    let start = hex(start)?;
    Some((Address(start)..Address(start.checked_add(hex(size)?)?), name.trim_start().to_owned()))
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use super::*;

    fn append(map: &mut PerfMap, mut file: &File, text: &str) {
        file.write_all(text.as_bytes()).unwrap();
        assert!(map.read(file, &file.metadata().unwrap()).unwrap());
        file.seek(SeekFrom::End(0)).unwrap();
    }

    #[test]
    fn the_newest_whole_line_wins_and_bad_ones_are_skipped() {
        let (mut map, file) = (PerfMap::default(), tempfile::tempfile().unwrap());
        let endless = format!("{} 100 10 wrong\n", " ".repeat(5000));
        append(&mut map, &file, &format!("100 100 old\nnonsense\n{endless}ffffffffffffffff 9 x\n"));
        append(&mut map, &file, "0x0140 0x10 void A.b(int, long)\r\n300 10 unfin");
        let names = |map: &PerfMap| {
            [0x100, 0x140, 0x150, 0x300].map(|at| map.name(Address(at)).unwrap_or("-").to_owned())
        };
        assert_eq!(names(&map), ["old", "void A.b(int, long)", "old", "-"]);
        append(&mut map, &file, "ished\n");
        assert_eq!(map.name(Address(0x30f)), Some("unfinished"));

        file.set_len(0).and_then(|()| (&file).rewind()).unwrap();
        append(&mut map, &file, &"140 1 rewritten\n".repeat(1000));
        assert_eq!(names(&map), ["-", "rewritten", "-", "-"]);
    }

    #[test]
    fn an_enormous_map_keeps_its_newest_entries_in_bounded_memory() {
        let (mut map, mut file) = (PerfMap::default(), tempfile::tempfile().unwrap());
        file.seek(SeekFrom::Start(10 << 30)).unwrap();
        let count = MAX_ENTRIES + 100;
        append(
            &mut map,
            &file,
            &(0..count).map(|at| format!("{at:x} 1 f{at}\n")).collect::<String>(),
        );
        assert!(map.entries.len() <= MAX_ENTRIES);
        assert_eq!(map.name(Address(count as u64 - 1)), Some(&*format!("f{}", count - 1)));
    }
}
