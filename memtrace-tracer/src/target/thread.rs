//! What can be learned of a process's threads without stopping them.

use std::ops::Range;
use std::{fmt, fs};

use super::process::Process;
use crate::model::Pid;

pub(crate) struct Thread {
    id: Pid,
    name: String,
    descriptor: Option<u64>,
    /// The kernel shows these only of a thread that waits: the arguments of its call, if it is in one, and its
    /// stack pointer.
    arguments: Vec<u64>,
    stack_pointer: Option<u64>,
}

impl Thread {
    /// The first thread comes first.
    pub(crate) fn all_of(process: &Process) -> Vec<Self> {
        let mut ids = Vec::from_iter(process.threads().unwrap_or_default());
        ids.sort_by_key(|&id| id != process.pid());
        let read = |id: Pid| {
            let text = |entry: &str| {
                let bytes = fs::read(format!("/proc/{}/task/{id}/{entry}", process.pid())).ok()?;
                Some(String::from_utf8_lossy(&bytes).trim_end_matches('\n').to_owned())
            };
            // The number of the call comes first, and the stack pointer and the program counter last.
            let call = text("syscall").unwrap_or_default();
            let hex = |word: &str| u64::from_str_radix(word.strip_prefix("0x")?, 16).ok();
            let mut arguments: Vec<u64> = call.split(' ').filter_map(hex).collect();
            let stack_pointer = arguments.pop().and(arguments.pop());
            Some(Self {
                id,
                name: text("comm")?,
                descriptor: descriptor_of(id),
                arguments,
                stack_pointer,
            })
        };
        ids.into_iter().filter_map(read).collect()
    }

    pub(crate) fn has_descriptor(&self) -> bool {
        self.descriptor.is_some()
    }

    pub(crate) fn has_descriptor_in(&self, range: &Range<u64>) -> bool {
        self.descriptor.is_some_and(|address| range.contains(&address))
    }

    pub(crate) fn stack_pointer(&self) -> Option<u64> {
        self.stack_pointer
    }

    /// The addresses that the thread is known to use. Few calls have more than two pointers, and the registers
    /// of the arguments that a call lacks hold stale values.
    pub(crate) fn registers(&self) -> impl Iterator<Item = u64> {
        self.arguments.iter().copied().take(2).chain(self.stack_pointer).chain(self.descriptor)
    }
}

impl fmt::Display for Thread {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "thread {} ({})", self.id, self.name)
    }
}

/// An address in a thread's descriptor, if the thread has told the kernel one. glibc does that for every thread,
/// when it registers the list of its robust mutexes.
pub(super) fn descriptor_of(thread: Pid) -> Option<u64> {
    let (mut head, mut length) = (0_u64, 0_usize);
    // SAFETY: the call writes one pointer and one length, and both have a place here.
    let result = unsafe {
        libc::syscall(libc::SYS_get_robust_list, thread.0, &raw mut head, &raw mut length)
    };
    (result == 0 && head != 0).then_some(head)
}
