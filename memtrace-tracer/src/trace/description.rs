//! What a trace says of itself in the store and in the log.

use std::collections::HashSet;
use std::hash::BuildHasher;
use std::mem::discriminant;

use memtrace_binary::{Binary, BlindSpot, Declaration, GoProgram};
use memtrace_profile::text::printable;
use memtrace_profile::time::{self, UnixMs};
use memtrace_profile::trace::{End, Levels, Pod, Trace, TraceId};

use crate::model::{AttachFailure, Notice, Policy, Settings};
use crate::target::{Cgroup, Process};

/// A trace stores this many notices of each kind, so that no kind can crowd out another.
const MAX_OF_A_KIND: usize = 16;
/// The log gets this many of the notices that are not stored.
const MAX_ONLY_LOGGED: usize = 1000;

pub(super) struct Description {
    /// This keeps its list of notices empty. [`Self::stored`] fills that in from `notices`.
    trace: Trace,
    notices: Vec<Notice>,
    /// Those of the notices that hold only for as long as the runtimes repeat them.
    of_runtimes: Vec<Notice>,
    /// The hashes of the notices that were past their kind's limit.
    only_logged: HashSet<u64>,
    /// Each allocator that the user has declared, as its functions and whether the process has each.
    declared: Vec<Vec<(String, bool)>>,
    /// A rule has selected the process, so that it need not have any of those allocators.
    is_selected: bool,
}

impl Description {
    /// Describes a process that is about to be traced. This is the first look at it, so it can fail.
    pub(super) fn of(
        process: &Process,
        id: TraceId,
        cgroup: &Cgroup,
        policy: &Policy,
        settings: &Settings,
    ) -> Result<Self, AttachFailure> {
        let executable =
            process.executable().map_err(|error| AttachFailure::NotPermitted(error.to_string()))?;
        if process.is_32_bit() {
            return Err(AttachFailure::ForeignProgram);
        }
        let trace = Trace {
            id,
            pid: process.pid().0,
            name: process.name().map_err(|_| AttachFailure::Gone)?,
            executable: executable.to_string_lossy().into_owned(),
            container: cgroup.container().map(str::to_owned),
            pod: policy.pod.clone(),
            ..Trace::default()
        };
        Ok(Self::new(trace, &settings.declarations, policy.is_selected))
    }

    fn new(trace: Trace, declarations: &[Declaration], is_selected: bool) -> Self {
        let unseen = |it: &Declaration| it.names().map(|name| (name.to_owned(), false)).collect();
        let declared = declarations.iter().map(unseen).collect();
        Self {
            trace,
            notices: Vec::new(),
            of_runtimes: Vec::new(),
            only_logged: HashSet::new(),
            declared,
            is_selected,
        }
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

    /// Takes back what was said of allocators without a gate, once every allocator has one.
    pub(super) fn forget_refusals(&mut self) {
        self.notices
            .retain(|notice| !matches!(notice, Notice::NoGate { .. } | Notice::CodeMoved { .. }));
    }

    /// Describes the runtimes. Their `notices` take the place of those that were given here last time.
    pub(super) fn set_runtime(&mut self, runtime: Option<String>, notices: Vec<Notice>) {
        self.trace.runtime = runtime;
        let earlier = std::mem::replace(&mut self.of_runtimes, notices.clone());
        self.notices.retain(|it| !earlier.contains(it) || notices.contains(it));
        for notice in notices {
            // This one holds of every Go program, so it is no warning.
            if notice == Notice::GoHeapHasNoAges {
                _ = self.note(notice)
            } else {
                self.warn(notice)
            }
        }
    }

    pub(super) fn add_allocator(&mut self, allocator: &str) {
        if !self.trace.has_allocator(allocator) {
            self.trace.allocators.push(allocator.to_owned());
            self.notices.retain(|notice| *notice != Notice::NoAllocator);
        }
    }

    /// Notes a binary's allocators, and any heap in it that the trace cannot see.
    pub(super) fn add_binary(&mut self, binary: &Binary) {
        let go = binary.go().and_then(GoProgram::heap_profile).map(|_| &Trace::GO);
        for allocator in binary.plan().allocators().iter().chain(go) {
            self.add_allocator(allocator);
        }
        for (name, is_found) in self.declared.iter_mut().flatten() {
            *is_found |= binary.plan().declared_functions().contains(name);
        }
        let file = || binary.name().to_owned();
        match binary.blind_spot() {
            Some(BlindSpot::Go) => {
                let cause =
                    "it has none that memtrace can find, which takes Go 1.21 or later".to_owned();
                self.warn(Notice::GoHeapUnread { file: file(), cause })
            }
            Some(&BlindSpot::Unnamed(allocator)) if binary.is_stripped() => {
                self.warn(Notice::StrippedAllocator { file: file(), allocator })
            }
            Some(&BlindSpot::Unnamed(allocator)) => {
                self.warn(Notice::RenamedAllocator { file: file(), allocator })
            }
            Some(BlindSpot::UnknownFunctions(names)) => {
                self.warn(Notice::UnknownFunctions { file: file(), names: names.join(", ") })
            }
            Some(&BlindSpot::Inlined { ref functions, allocates }) => {
                self.warn(Notice::InlinedAllocator {
                    file: file(),
                    names: functions.join(", "),
                    allocates,
                })
            }
            None => {}
        }
    }

    /// Warns if no allocator has been found and no other notice says why, or if a declared one is missing.
    pub(super) fn check_for_allocator(&mut self) {
        // A program that has just begun is still loading its libraries.
        let has_settled = self.trace.resident_at_attach > 0
            || !self.trace.is_live()
            || time::now() > self.trace.started_ms + 1000;
        if has_settled {
            if self.trace.allocators.is_empty() && !self.notices.iter().any(Notice::means_blind) {
                self.warn(Notice::NoAllocator);
            }
            self.check_declarations();
        }
    }

    /// Names the declared functions that the process lacks. A library that is loaded later may have them.
    fn check_declarations(&mut self) {
        let missing = self.declared.iter().filter_map(|functions| {
            let lacking = functions.iter().filter(|(_, is_found)| !is_found);
            let names: Vec<&str> = lacking.map(|(name, _)| name.as_str()).collect();
            let has_others = names.len() < functions.len();
            (!names.is_empty() && (has_others || !self.is_selected))
                .then(|| Notice::DeclaredMissing { names: names.join(", "), has_others })
        });
        let missing: Vec<Notice> = missing.collect();
        self.notices
            .retain(|it| !matches!(it, Notice::DeclaredMissing { .. }) || missing.contains(it));
        missing.into_iter().for_each(|notice| self.warn(notice));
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
        notices.sort_by_key(|it| (!it.means_blind(), matches!(it, Notice::UnreadableFile { .. })));
        let rest =
            (!self.only_logged.is_empty()).then_some(Notice::MoreInLog(self.only_logged.len()));
        Trace {
            blind: self.notices.iter().any(Notice::means_blind),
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
        let mut description = Description::new(Trace::default(), &[], false);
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
