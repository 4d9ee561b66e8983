//! Parses `/proc/PID/smaps`: each mapping, with how much of it is resident.

use std::fs::File;
use std::io::{self, BufRead, BufReader};
use std::ops::Range;

use super::maps;
use super::process::Process;
use crate::model::Mapping;

/// The kernel allows 65,530 unless that is raised, and some distributions raise it to a million.
const MAX_REGIONS: usize = 1 << 18;
/// The paths of all of a process's mappings may take this much.
const MAX_PATH_BYTES: usize = 32 << 20;

/// A mapping and its figures, which are bytes.
#[derive(Clone, Debug)]
pub(crate) struct Region {
    pub(crate) mapping: Mapping,
    pub(crate) device: u64,
    pub(crate) resident: u64,
    /// The part of `resident` that no file backs. In a private mapping of a file, that is what was written.
    pub(crate) anonymous: u64,
    /// Like `anonymous`, but with each page divided among the processes that share it.
    pub(crate) proportional: u64,
    pub(crate) swapped: u64,
    /// The part of `resident` that is in transparent huge pages.
    pub(crate) huge: u64,
    /// Pages of hugetlbfs come from a pool of their own, and are no part of `resident`.
    pub(crate) hugetlb: u64,
}

impl Region {
    pub(crate) fn all_of(process: &Process) -> io::Result<Vec<Self>> {
        parse(BufReader::with_capacity(64 << 10, File::open(process.path("smaps"))?))
    }

    pub(crate) fn range(&self) -> Range<u64> {
        self.mapping.range.start.0..self.mapping.range.end.0
    }

    pub(crate) fn is_anonymous(&self) -> bool {
        self.mapping.inode == 0 && self.device == 0
    }

    pub(crate) fn has_pages(&self) -> bool {
        self.resident > 0 || self.swapped > 0
    }

    fn begin(line: &[u8]) -> Option<Self> {
        let device = str::from_utf8(line.split(|&byte| byte == b' ').nth(3)?).ok()?;
        let (major, minor) = device.split_once(':')?;
        let hex = |digits: &str| u32::from_str_radix(digits, 16).ok();
        Some(Self {
            mapping: maps::parse(line).filter(|it| it.range.start < it.range.end)?,
            device: libc::makedev(hex(major)?, hex(minor)?),
            resident: 0,
            anonymous: 0,
            proportional: 0,
            swapped: 0,
            huge: 0,
            hugetlb: 0,
        })
    }

    fn add_figure(&mut self, line: &[u8]) -> Option<()> {
        let (name, value) = str::from_utf8(line).ok()?.split_once(':')?;
        let figure = match name {
            "Rss" => &mut self.resident,
            "Anonymous" => &mut self.anonymous,
            "Pss" => &mut self.proportional,
            "Swap" => &mut self.swapped,
            "AnonHugePages" | "ShmemPmdMapped" | "FilePmdMapped" => &mut self.huge,
            "Shared_Hugetlb" | "Private_Hugetlb" => &mut self.hugetlb,
            _ => return None,
        };
        let kibibytes: u64 = value.trim().strip_suffix(" kB")?.parse().ok()?;
        *figure = figure.saturating_add(kibibytes.saturating_mul(1024));
        Some(())
    }
}

pub(super) fn parse(mut text: impl BufRead) -> io::Result<Vec<Region>> {
    let (mut regions, mut line) = (Vec::<Region>::new(), Vec::new());
    let (mut is_repeated, mut path_bytes) = (false, 0);
    while text.read_until(b'\n', &mut line)? > 0 {
        line.pop_if(|&mut byte| byte == b'\n');
        // An address is in lower case, and the name of a figure begins with a capital.
        if line.first().is_some_and(u8::is_ascii_uppercase) {
            regions.last_mut().filter(|_| !is_repeated).and_then(|it| it.add_figure(&line));
        } else if let Some(region) = Region::begin(&line) {
            path_bytes += region.mapping.path.as_os_str().len();
            // A mapping that grows or merges between two reads of the file is listed a second time.
            while regions.pop_if(|last| last.range().start >= region.range().start).is_some() {}
            is_repeated =
                regions.last().is_some_and(|last| last.range().end > region.range().start);
            regions.extend((!is_repeated).then_some(region));
        }
        if regions.len() > MAX_REGIONS || path_bytes > MAX_PATH_BYTES {
            return Err(io::Error::other(format!(
                "it has more than {MAX_REGIONS} mappings, or their paths are too long"
            )));
        }
        line.clear();
    }
    regions.iter_mut().for_each(|it| it.proportional = it.proportional.min(it.anonymous));
    Ok(regions)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_mapping_that_is_listed_twice_counts_once() {
        let text = "1000-3000 rw-p 00000000 00:00 0\nRss:  8 kB\n\
                    1000-4000 rw-p 00000000 00:00 0\nRss: 12 kB\nAnonymous: 12 kB\nPss: 6 kB\n\
                    f000-f400 rw-s 00000000 00:1c 7  /dev/shm/Rss: 1 kB (deleted)\nRss: 4 kB\nPss: 4 kB\n";
        let regions = parse(text.as_bytes()).unwrap();
        let figures: Vec<_> = regions.iter().map(|it| (it.resident, it.proportional)).collect();
        assert_eq!(figures, [(12 << 10, 6 << 10), (4 << 10, 0)]);
        assert!(regions[0].is_anonymous() && regions[1].device == libc::makedev(0, 0x1c));
    }
}
