//! What the reports of a trace must say, and its log.

use memtrace_profile::text::printable;
use memtrace_profile::time;

use super::live::LiveTrace;
use crate::inspect::BlindSpot;
use crate::process::Process;

const NO_ALLOCATOR: &str = "it has no allocator that memtrace can see. If the binary is static and stripped, \
    pass its debug file with --debug-dir; or try --metric mapped_space";

impl LiveTrace {
    /// Says where memory may lie that the trace cannot see.
    pub(super) fn note_blind_spots(&mut self) {
        let spots = self
            .code
            .libraries()
            .filter_map(|library| Some((library.module.blind_spot?, &library.module.name)));
        let mut notices: Vec<String> = spots.map(|(spot, name)| match spot {
            BlindSpot::Go => format!("{name} is written in Go, whose heap memtrace cannot see. Use Go's own pprof for that, or try --metric mapped_space"),
            BlindSpot::Stripped(allocator) => format!("{name} has {allocator} linked in and its symbols stripped, so memtrace cannot see that heap. Pass its debug file with --debug-dir, or try --metric mapped_space"),
        }).collect();
        // A program that has just begun is still loading its libraries.
        let has_settled = self.trace.resident_at_attach > 0
            || !self.trace.is_live()
            || time::now() > self.trace.started_ms + 1000;
        if !self.trace.allocators.is_empty() {
            self.trace.notices.retain(|notice| notice != NO_ALLOCATOR);
        } else if notices.is_empty() && has_settled {
            notices.push(NO_ALLOCATOR.to_owned());
        }
        notices.extend(std::mem::take(&mut self.code.problems));
        notices.into_iter().for_each(|notice| self.warn(notice));
    }

    /// Whatever is being done to a process fails when it exits, and that is no news.
    pub(super) fn warn_unless_gone(&mut self, error: &anyhow::Error) {
        if Process::open(self.process.pid()).is_ok() {
            self.warn(format!("{error:#}"));
        }
    }

    pub(super) fn warn(&mut self, notice: String) {
        let line = format!("{}: {}", self.trace, printable(&notice));
        if self.notice(notice) {
            tracing::warn!("{line}");
        }
    }

    /// Returns whether it is new.
    pub(super) fn notice(&mut self, notice: String) -> bool {
        const MAX_NOTICES: usize = 16;
        let is_new =
            !self.trace.notices.contains(&notice) && self.trace.notices.len() < MAX_NOTICES;
        self.trace.notices.extend(is_new.then_some(notice));
        is_new
    }
}
