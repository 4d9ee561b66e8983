//! What a trace says of itself in the store and in the log.

use std::collections::HashSet;
use std::hash::BuildHasher;
use std::mem::discriminant;

use memtrace_binary::{Binary, BlindSpot};
use memtrace_profile::text::printable;
use memtrace_profile::time::{self, UnixMs};
use memtrace_profile::trace::{End, Levels, Pod, Trace};

use crate::model::Notice;

/// A trace stores this many notices of each kind, so that no kind can crowd out another.
const MAX_OF_A_KIND: usize = 16;
/// The log gets this many of the notices that are not stored.
const MAX_ONLY_LOGGED: usize = 1000;

pub(super) struct Description {
    /// This keeps its list of notices empty. [`Self::stored`] fills that in from `notices`.
    trace: Trace,
    notices: Vec<Notice>,
    /// The hashes of the notices that were past their kind's limit.
    only_logged: HashSet<u64>,
}

impl Description {
    pub(super) fn new(trace: Trace) -> Self {
        Self { trace, notices: Vec::new(), only_logged: HashSet::new() }
    }

    pub(super) fn name(&self) -> &str {
        &self.trace.name
    }

    /// Notes when recording began, and what the process held already.
    pub(super) fn begin(&mut self, started_ms: UnixMs, unseen: &Levels) {
        self.trace.started_ms = started_ms;
        self.trace.resident_at_attach = unseen.resident_bytes;
        self.trace.anonymous_at_attach = unseen.anonymous_bytes;
        self.trace.shared_at_attach = unseen.shared_bytes;
    }

    pub(super) fn end(&mut self, end: End) {
        self.trace.end = Some(End { at_ms: end.at_ms.max(self.trace.started_ms), ..end });
        tracing::info!("{} {}", self.trace, end.reason);
    }

    pub(super) fn set_pod(&mut self, pod: Option<Pod>) {
        self.trace.pod = pod;
    }

    pub(super) fn set_probes(&mut self, probes: String) {
        self.trace.probes = probes;
    }

    /// Takes back the refusals of a gate, once every allocator has one.
    pub(super) fn forget_refusals(&mut self) {
        self.notices.retain(|notice| !matches!(notice, Notice::NoGate { .. }));
    }

    pub(super) fn set_runtime(&mut self, runtime: Option<String>) {
        self.trace.runtime = runtime;
    }

    /// Notes a binary's allocators, and any heap in it that the trace cannot see.
    pub(super) fn add_binary(&mut self, binary: &Binary) {
        for allocator in binary.plan().allocators() {
            if !self.trace.allocators.iter().any(|name| name == allocator.name) {
                self.trace.allocators.push(allocator.name.to_owned());
                self.notices.retain(|notice| *notice != Notice::NoAllocator);
            }
        }
        let file = || binary.name().to_owned();
        match binary.blind_spot() {
            Some(BlindSpot::Go) => self.warn(Notice::GoHeap { file: file() }),
            Some(BlindSpot::Stripped(allocator)) => {
                self.warn(Notice::StrippedAllocator { file: file(), allocator })
            }
            None => {}
        }
    }

    /// Warns if no allocator has been found, and no other notice says why.
    pub(super) fn check_for_allocator(&mut self) {
        // A program that has just begun is still loading its libraries.
        let has_settled = self.trace.resident_at_attach > 0
            || !self.trace.is_live()
            || time::now() > self.trace.started_ms + 1000;
        let explains = |notice: &Notice| {
            matches!(notice, Notice::GoHeap { .. } | Notice::StrippedAllocator { .. })
        };
        if self.trace.allocators.is_empty() && has_settled && !self.notices.iter().any(explains) {
            self.warn(Notice::NoAllocator);
        }
    }

    /// Adds a notice, and logs it if it is new.
    pub(super) fn warn(&mut self, notice: Notice) {
        if self.note(notice.clone()) {
            tracing::warn!("{}: {}", self.trace, printable(&notice.to_string()));
        }
    }

    /// Adds a notice without logging it, and returns whether it is new.
    pub(super) fn note(&mut self, notice: Notice) -> bool {
        let alike =
            self.notices.iter().filter(|other| discriminant(*other) == discriminant(&notice));
        if self.notices.contains(&notice) {
            false
        } else if alike.count() < MAX_OF_A_KIND {
            self.notices.push(notice);
            true
        } else {
            let hash = self.only_logged.hasher().hash_one(notice.to_string());
            self.only_logged.len() < MAX_ONLY_LOGGED && self.only_logged.insert(hash)
        }
    }

    /// The trace as it is stored. It shows its end only once it `is_finished`, with no more to come.
    pub(super) fn stored(&self, is_finished: bool) -> Trace {
        // A report lists only the first few notices, and there may be many of files that cannot be read.
        let mut notices: Vec<&Notice> = self.notices.iter().collect();
        notices.sort_by_key(|notice| matches!(notice, Notice::UnreadableFile { .. }));
        let rest =
            (!self.only_logged.is_empty()).then_some(Notice::MoreInLog(self.only_logged.len()));
        Trace {
            notices: notices.into_iter().chain(&rest).map(Notice::to_string).collect(),
            end: self.trace.end.filter(|_| is_finished),
            ..self.trace.clone()
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn many_notices_of_one_kind_hide_none_of_another_and_each_is_new_once() {
        let mut description = Description::new(Trace::default());
        let unreadable = |index| Notice::UnreadableFile {
            path: format!("/{index}.so").into(),
            cause: "bad".into(),
        };
        assert!((0..20).all(|index| description.note(unreadable(index))));
        assert!((0..20).all(|index| !description.note(unreadable(index))));
        assert!(description.note(Notice::GateShared));
        let notices = description.stored(false).notices;
        assert_eq!(notices.len(), 1 + MAX_OF_A_KIND + 1);
        assert_eq!(notices[..2], [Notice::GateShared.to_string(), "cannot read /0.so: bad".into()]);
        assert_eq!(notices[MAX_OF_A_KIND + 1], "the log has 4 more notices like these");
    }
}
