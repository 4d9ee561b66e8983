//! A copy of a process's code, and what a later copy says about the gate's patches.
//!
//! Detaching may leave two kinds of change behind, and both are told by their place: a jump that lies in
//! the padding between functions, and a borrowed thread's detour, which lies after the end of a file's code.

use std::fs::{self, File};
use std::ops::Range;
use std::os::unix::fs::FileExt;

const JUMP: u8 = 0xe9;
const SHORT_JUMP: u8 = 0xeb;
const JUMP_BYTES: usize = 5;
/// Compilers align nothing to more than a cache line.
const MAX_PADDING_BYTES: usize = 64;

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
    pub new_byte: u8,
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
        self.live_changes(later).iter().any(|change| matches!(change.new_byte, JUMP | SHORT_JUMP))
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
            } else if later[index] == JUMP && is_dead(&self.bytes, index..index + JUMP_BYTES) {
                index += JUMP_BYTES;
            } else {
                let (path, file_offset) = (self.path.clone(), self.file_offset + index as u64);
                changes.push(Change { path, file_offset, new_byte: later[index] });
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

/// Whether `place` lies inside a run of padding that follows a return or a jump, and that ends at an
/// aligned address.
fn is_dead(code: &[u8], place: Range<usize>) -> bool {
    let runs_past_the_place = |start: usize| {
        let mut ends = std::iter::successors(Some(start), |&at| Some(at + padding(&code[at..])?));
        ends.any(|end| end >= place.end && end % 8 == 0)
    };
    (place.start.saturating_sub(MAX_PADDING_BYTES)..=place.start)
        .any(|start| never_falls_through(&code[..start]) && runs_past_the_place(start))
}

/// Whether the code ends with a `ret`, or with a direct or an indirect `jmp`.
fn never_falls_through(code: &[u8]) -> bool {
    matches!(
        code,
        [.., 0xc3]
            | [.., SHORT_JUMP, _]
            | [.., JUMP, _, _, _, _]
            | [.., 0xff, 0x20..=0x27 | 0xe0..=0xe7]
            | [.., 0xff, 0x60..=0x67, _]
            | [.., 0xff, 0x25 | 0xa0..=0xa7, _, _, _, _]
    )
}

/// The length of the `nop` or `int3` with which the code begins, if it does.
fn padding(code: &[u8]) -> Option<usize> {
    match code {
        [0x66 | 0x2e, rest @ ..] => Some(1 + padding(rest)?),
        [0x90 | 0xcc, ..] => Some(1),
        [0x0f, 0x1f, 0x00, ..] => Some(3),
        [0x0f, 0x1f, 0x40, 0, ..] => Some(4),
        [0x0f, 0x1f, 0x44, 0, 0, ..] => Some(5),
        [0x0f, 0x1f, 0x80, 0, 0, 0, 0, ..] => Some(7),
        [0x0f, 0x1f, 0x84, 0, 0, 0, 0, 0, ..] => Some(8),
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use super::is_dead;

    #[test]
    fn padding_is_dead_only_where_nothing_runs_into_it() {
        let after = |instruction: u8| [instruction, 0x0f, 0x1f, 0x80, 0, 0, 0, 0, 0x55, 0x55];
        let (ret, push) = (0xc3, 0x55);
        assert!(is_dead(&after(ret), 1..6) && is_dead(&after(ret), 3..8));
        assert!(!is_dead(&after(ret), 0..5) && !is_dead(&after(ret), 4..9));
        assert!(!is_dead(&after(push), 1..6));
    }
}
