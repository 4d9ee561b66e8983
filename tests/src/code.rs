//! A copy of a process's code, and what a later copy says about the gate's patches.
//!
//! Detaching may leave two kinds of change behind, and both are told by their place: a jump that lies in
//! the padding between functions, and a borrowed thread's detour, which lies after the end of a file's code.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;

use crate::arch;

/// The executable mappings of files in one process, apart from the gate's own.
#[derive(PartialEq)]
pub struct Code(Vec<Mapping>);

#[derive(PartialEq)]
struct Mapping {
    path: String,
    start: u64,
    file_offset: u64,
    bytes: Vec<u8>,
}

#[derive(Debug)]
pub struct Change {
    pub path: String,
    pub file_offset: u64,
    /// Whether the byte is a part of a new jump.
    pub is_jump: bool,
}

impl Code {
    pub fn of(pid: &str) -> Self {
        let memory = File::open(format!("/proc/{pid}/mem")).unwrap();
        let maps = fs::read_to_string(format!("/proc/{pid}/maps")).unwrap();
        let lines = maps.lines().filter(|line| {
            line.contains(" r-xp ") && line.contains('/') && !line.contains("memtrace-gate")
        });
        let read = |line: &str| {
            let fields: Vec<_> = line.split(' ').collect();
            let (start, end) = fields[0].split_once('-').unwrap();
            let [start, end, file_offset] =
                [start, end, fields[2]].map(|number| u64::from_str_radix(number, 16).unwrap());
            let mut bytes = vec![0; (end - start) as usize];
            memory.read_exact_at(&mut bytes, start).unwrap();
            Mapping { path: line[line.find('/').unwrap()..].to_owned(), start, file_offset, bytes }
        };
        // Patching splits a mapping where the changed pages begin and end.
        let mut mappings: Vec<Mapping> = Vec::new();
        for piece in lines.map(read) {
            match mappings.last_mut().filter(|last| last.leads_to(&piece)) {
                Some(last) => last.bytes.extend(piece.bytes),
                None => mappings.push(piece),
            }
        }
        Self(mappings)
    }

    /// Leaves out one second mapping of a file that was mapped `before`. A memtrace that is killed as it
    /// swaps pages leaves that behind, and nothing runs it.
    pub fn without_spare_copy(mut self, before: &Self) -> Self {
        let is_spare = |new: &Mapping| {
            before.0.iter().any(|old| old.path == new.path)
                && before.0.iter().all(|old| old.start != new.start)
        };
        if let Some(index) = self.0.iter().position(is_spare) {
            self.0.remove(index);
        }
        self
    }

    /// The bytes in which `later` differs, in code that the program may run.
    pub fn live_changes(&self, later: &Self) -> Vec<Change> {
        assert_eq!(self.0.len(), later.0.len(), "the process has mapped or unmapped code");
        self.0.iter().zip(&later.0).flat_map(|(old, new)| old.live_changes(&new.bytes)).collect()
    }

    /// Whether `later` has a jump in place of code that the program may run, as a gated process has.
    pub fn has_new_jump(&self, later: &Self) -> bool {
        self.live_changes(later).iter().any(|change| change.is_jump)
    }
}

impl Mapping {
    fn leads_to(&self, next: &Self) -> bool {
        let length = self.bytes.len() as u64;
        (&self.path, self.start + length, self.file_offset + length)
            == (&next.path, next.start, next.file_offset)
    }

    fn live_changes(&self, later: &[u8]) -> Vec<Change> {
        let mut changes = Vec::new();
        if self.bytes == later {
            return changes;
        }
        let (mut index, end) = (0, self.code_length());
        while index < end {
            if self.bytes[index] == later[index] {
                index += 1;
            } else if let Some(length) = arch::jump_in_padding(&self.bytes, later, index) {
                index += length;
            } else {
                let (path, file_offset) = (self.path.clone(), self.file_offset + index as u64);
                changes.push(Change { path, file_offset, is_jump: arch::is_jump(later, index) });
                index += 1;
            }
        }
        changes
    }

    /// How many of the mapping's bytes belong to the file's executable segment, by its program headers.
    fn code_length(&self) -> usize {
        const PT_LOAD: u64 = 1;
        const PF_X: u64 = 1;
        let file = File::open(&self.path).unwrap();
        let field = |offset: u64, size: usize| {
            let mut bytes = [0; 8];
            file.read_exact_at(&mut bytes[..size], offset).unwrap();
            u64::from_le_bytes(bytes)
        };
        let (e_phoff, e_phentsize, e_phnum) = (field(32, 8), field(54, 2), field(56, 2));
        let ends = (0..e_phnum).map(|index| e_phoff + index * e_phentsize).filter_map(|header| {
            let (p_type, p_flags) = (field(header, 4), field(header + 4, 4));
            let (p_offset, p_filesz) = (field(header + 8, 8), field(header + 32, 8));
            (p_type == PT_LOAD && p_flags & PF_X != 0).then_some(p_offset + p_filesz)
        });
        ((ends.max().unwrap() - self.file_offset) as usize).min(self.bytes.len())
    }
}
