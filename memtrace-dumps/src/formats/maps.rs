//! The copy of `/proc/self/maps` with which a text dump ends.

use std::ops::Range;

use super::lines::hexadecimal;
use crate::dump::{Module, Site};

/// This is `PATH_MAX`. Each frame gets a copy of its file's name, so a longer one would multiply.
const MAX_PATH_BYTES: usize = 4096;

struct Entry<'a> {
    addresses: Range<u64>,
    is_code: bool,
    offset: u64,
    inode: u64,
    path: &'a str,
}

impl<'a> Entry<'a> {
    fn parse(line: &'a str) -> Option<Self> {
        let mut rest = line.trim();
        let mut word = || {
            let (word, after) = rest.split_once([' ', '\t']).unwrap_or((rest, ""));
            rest = after.trim_start();
            word
        };
        let (range, permissions, offset, _device, inode) = (word(), word(), word(), word(), word());
        let (start, end) = range.split_once('-')?;
        let entry = Self {
            addresses: hexadecimal(start)?..hexadecimal(end)?,
            is_code: permissions.contains('x'),
            offset: hexadecimal(offset)?,
            inode: inode.parse().ok()?,
            path: rest.strip_suffix(" (deleted)").unwrap_or(rest),
        };
        (!entry.addresses.is_empty() && entry.path.len() <= MAX_PATH_BYTES).then_some(entry)
    }
}

pub(super) struct Maps {
    /// The program's own module comes first.
    modules: Vec<Module>,
    /// Where each module starts, and its index, in the order of addresses.
    starts: Vec<(u64, usize)>,
    stack_end: Option<u64>,
}

impl Maps {
    /// Passes over the lines that it cannot read, and a last line without an end, whose path may be cut.
    pub(super) fn parse(text: &str) -> Self {
        let lines = text.split_inclusive('\n').filter(|it| it.ends_with(['\n', ']']));
        let mut entries: Vec<_> = lines.filter_map(Entry::parse).collect();
        let stack_end = entries.iter().find(|it| it.path == "[stack]").map(|it| it.addresses.end);
        entries.retain(|entry| entry.is_code);
        entries.sort_by_key(|entry| entry.addresses.start);

        // Code that lies right beside other code may be one segment that `mprotect` or `mremap` has split.
        let runs = entries.chunk_by(|low, high| low.addresses.end == high.addresses.start);
        let entries = runs.flat_map(|run| run.iter().map(|entry| (entry, run.len() == 1)));
        let mut modules: Vec<(u64, Module)> = entries
            .filter(|(entry, _)| !entry.path.is_empty())
            .map(|(Entry { addresses, offset, inode, path, .. }, is_whole)| {
                let (path, length) = ((*path).to_owned(), addresses.end - addresses.start);
                let (offset, inode) = (*offset, Some(*inode));
                (addresses.start, Module { path, build_id: None, inode, offset, length, is_whole })
            })
            .collect();
        modules.sort_by_key(|(_, it)| !it.path.starts_with('/') || it.file_name().contains(".so"));
        let mut starts: Vec<_> = modules.iter().map(|&(start, _)| start).zip(0..).collect();
        starts.sort_unstable();
        Self { modules: modules.into_iter().map(|(_, module)| module).collect(), starts, stack_end }
    }

    pub(super) fn site(&self, address: u64) -> Site {
        let below = &self.starts[..self.starts.partition_point(|&(start, _)| start <= address)];
        match below.last() {
            Some(&(start, index)) if address - start < self.modules[index].length => {
                let offset = self.modules[index].offset.wrapping_add(address - start);
                Site { module: Some(index), offset, functions: Vec::new() }
            }
            Some(_) | None => Site { offset: address, ..Site::default() },
        }
    }

    pub(super) fn stack_end(&self) -> Option<u64> {
        self.stack_end
    }

    pub(super) fn into_modules(self) -> Vec<Module> {
        self.modules
    }
}
