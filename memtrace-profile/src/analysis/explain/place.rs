//! A part of a survey together with what it lies in, which decides how it is named and what can be done.

use super::finding::{Cause, Finding};
use crate::survey::{Kind, Part, Subject};

#[derive(Clone, Copy)]
pub(in crate::analysis) struct Place<'a> {
    pub(in crate::analysis) subject: &'a Subject,
    pub(in crate::analysis) process: Option<&'a Part>,
    /// The allocator, if this is one of its parts.
    pub(in crate::analysis) heap: Option<&'a Part>,
    pub(in crate::analysis) part: &'a Part,
}

impl<'a> Place<'a> {
    /// The parts of a tree that a finding can be about. None of them lies in another.
    pub(in crate::analysis) fn all(root: &'a Part, subject: &'a Subject) -> Vec<Self> {
        let (mut pending, mut places) =
            (vec![Self { subject, process: None, heap: None, part: root }], Vec::new());
        while let Some(place) = pending.pop() {
            let Part { kind, parts, .. } = place.part;
            let process = (*kind == Kind::Process).then_some(place.part).or(place.process);
            if parts.is_empty() || ![Kind::Cgroup, Kind::Process, Kind::Malloc].contains(kind) {
                places.push(Self { process, ..place });
                continue;
            }
            let heap = (*kind == Kind::Malloc).then_some(place.part);
            pending.extend(parts.iter().map(|part| Self { subject, process, heap, part }));
        }
        places
    }

    pub(super) fn pid(&self) -> Option<u32> {
        self.process?.pid
    }

    /// The process's ID, as it is to be typed.
    pub(super) fn typed_pid(&self) -> String {
        self.pid().map_or("PID".to_owned(), |pid| pid.to_string())
    }

    /// The part's name, in a form that is clear outside the tree.
    pub(in crate::analysis) fn title(&self) -> String {
        match self.heap {
            Some(heap) => format!("{}: {}", heap.name, self.part.name),
            None => self.part.name.clone(),
        }
    }

    /// Whose the part is: a process, or else the cgroup.
    pub(in crate::analysis) fn owner(&self) -> String {
        match (self.process, self.pid()) {
            (Some(process), Some(pid)) => format!("{} (pid {pid})", process.name),
            (Some(process), None) => process.name.clone(),
            (None, _) => self.subject.name.clone(),
        }
    }

    /// The size by which the part is weighed. Page cache counts whole, though the kernel can reclaim it.
    pub(super) fn bytes(&self) -> u64 {
        if self.part.kind == Kind::PageCache { self.part.bytes } else { self.part.held_bytes() }
    }

    /// Whether the process has a part of this kind, as a JVM has a Java heap.
    pub(super) fn process_has(&self, kind: Kind) -> bool {
        self.process.is_some_and(|process| process.part(kind).is_some())
    }

    pub(super) fn finding(&self, cause: Cause, text: String, remedy: String) -> Finding {
        Finding {
            kind: self.part.kind,
            cause,
            name: self.title(),
            owner: self.owner(),
            pid: self.pid(),
            bytes: self.bytes(),
            bytes_per_second: None,
            returnable_bytes: None,
            count: None,
            text,
            remedy,
        }
    }

    /// How to see the stacks behind the heap or the mappings.
    pub(super) fn tracing_remedy(&self) -> String {
        let has_traced_part =
            self.process.is_some_and(|it| it.parts.iter().any(|it| it.traced_bytes.is_some()));
        match has_traced_part || self.subject.trace.is_some() {
            true => {
                "`memtrace leaks` names the code that keeps adding to it, if any does.".to_owned()
            }
            false => format!(
                "If it keeps growing, run `sudo memtraced --pid {}`, and a minute later `memtrace leaks`.",
                self.typed_pid()
            ),
        }
    }
}
