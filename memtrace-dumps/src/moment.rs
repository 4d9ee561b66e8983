//! One dump of one process, once its stacks have been numbered.

use memtrace_profile::profile::Metric;
use memtrace_profile::time::{Tick, UnixMs, tick_of};

use crate::dump::Dump;
use crate::figures::Figures;
use crate::file_name::FileName;

pub(crate) struct Moment {
    file: FileName,
    taken_ms: UnixMs,
    /// The second by which queries know it. No two moments of a process share one.
    tick: Tick,
    metrics: Vec<Metric>,
    sample_interval: u64,
    is_incomplete: bool,
    notices: Vec<String>,
    /// The figures of each stack, by that stack's number in its process.
    rows: Vec<(u32, Figures)>,
    totals: Figures,
}

impl Moment {
    /// `written_ms` is the time of the dump's file, which counts if the dump gives no time itself.
    pub(crate) fn new(
        file: FileName,
        written_ms: UnixMs,
        dump: &Dump,
        mut rows: Vec<(u32, Figures)>,
    ) -> Self {
        // A sum of floats depends on their order, and a report should be the same each time.
        rows.sort_unstable_by_key(|&(stack, _)| stack);
        let mut totals = Figures::default();
        rows.iter().for_each(|&(_, figures)| totals += figures);
        let taken_ms = dump.taken_ms.unwrap_or(written_ms);
        Self {
            file,
            taken_ms,
            tick: tick_of(taken_ms),
            metrics: dump.metrics.clone(),
            sample_interval: dump.sample_interval,
            is_incomplete: dump.is_incomplete,
            notices: dump.notices.clone(),
            rows,
            totals,
        }
    }

    /// Sorts the moments of a process, and gives each a second of its own.
    ///
    /// The allocator's numbers decide if all have one, since copying changes the times of files.
    pub(crate) fn put_in_order(moments: &mut [Self]) {
        let are_numbered = moments.iter().all(|moment| moment.file.sequence.is_some());
        moments.sort_by_cached_key(|Self { file, tick, taken_ms, .. }| {
            (file.sequence.filter(|_| are_numbered), *tick, file.numbers(), *taken_ms)
        });
        // The first period of a timeline begins one tick before the first moment.
        let mut earliest = Tick(1);
        for moment in moments {
            moment.tick = moment.tick.max(earliest);
            earliest = moment.tick + 1;
        }
    }

    /// Whether its second is not the one in which it was taken.
    pub(crate) fn was_moved(&self) -> bool {
        self.tick != tick_of(self.taken_ms)
    }

    pub(crate) fn file_name(&self) -> &str {
        &self.file.text
    }

    pub(crate) fn taken_ms(&self) -> UnixMs {
        self.taken_ms
    }

    pub(crate) fn tick(&self) -> Tick {
        self.tick
    }

    pub(crate) fn has(&self, metric: Metric) -> bool {
        self.metrics.contains(&metric)
    }

    pub(crate) fn sample_interval(&self) -> u64 {
        self.sample_interval
    }

    pub(crate) fn is_incomplete(&self) -> bool {
        self.is_incomplete
    }

    pub(crate) fn notices(&self) -> &[String] {
        &self.notices
    }

    pub(crate) fn rows(&self) -> &[(u32, Figures)] {
        &self.rows
    }

    /// The sum over all stacks, or 0 if the dump lacks this metric.
    pub(crate) fn total(&self, metric: Metric) -> u64 {
        if self.has(metric) { self.totals.get(metric).round() as u64 } else { 0 }
    }
}
