//! The series that Pyroscope has answered with 429. Each stays behind the others, at its first window
//! that has not been sent, and catches up in order.

use std::collections::HashMap;
use std::fmt;
use std::time::{Duration, Instant};

use memtrace_profile::profile::Metric;
use memtrace_profile::time::Tick;
use memtrace_profile::trace::TraceId;

/// The pause after a refusal begins at this, and doubles with each further one.
const FIRST_PAUSE: Duration = Duration::from_secs(1);
const LONGEST_PAUSE: Duration = Duration::from_secs(64);

/// The profiles of one trace's heap, or those of its CPU time.
pub(super) type Series = (TraceId, Metric);

struct Held {
    cursor: Tick,
    pause: Duration,
    due: Instant,
}

#[derive(Default)]
pub(super) struct Backlog(HashMap<Series, Held>);

impl Backlog {
    /// Reads what [`fmt::Display`] has written. A damaged line only skips what was waiting.
    pub(super) fn parse(text: &str) -> Self {
        let entry = |line: &str| {
            let mut words = line.split(' ');
            let (trace, name, cursor) = (words.next()?, words.next()?, words.next()?);
            let metric = Metric::ALL.into_iter().find(|metric| metric.name() == name)?;
            let cursor = Tick(cursor.parse().ok()?);
            let held = Held { cursor, pause: Duration::ZERO, due: Instant::now() };
            Some(((trace.parse().ok()?, metric), held))
        };
        Self(text.lines().filter_map(entry).collect())
    }

    pub(super) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub(super) fn holds(&self, series: Series) -> bool {
        self.0.contains_key(&series)
    }

    /// The series whose pause is over, each with its cursor. The one that has waited longest is first.
    pub(super) fn due(&self) -> Vec<(Series, Tick)> {
        let now = Instant::now();
        let mut due: Vec<_> = self.0.iter().filter(|(_, held)| held.due <= now).collect();
        due.sort_by_key(|(_, held)| held.due);
        due.into_iter().map(|(&series, held)| (series, held.cursor)).collect()
    }

    /// Notes that the window which begins at `cursor` was refused.
    pub(super) fn hold(&mut self, series: Series, cursor: Tick) {
        let last = self.0.get(&series).map_or(Duration::ZERO, |held| held.pause);
        let pause = (2 * last).clamp(FIRST_PAUSE, LONGEST_PAUSE);
        self.0.insert(series, Held { cursor, pause, due: Instant::now() + pause });
    }

    /// Notes that a series has been sent up to `cursor`, and may go on at once.
    pub(super) fn advance(&mut self, series: Series, cursor: Tick) {
        self.0.insert(series, Held { cursor, pause: Duration::ZERO, due: Instant::now() });
    }

    pub(super) fn release(&mut self, series: Series) {
        self.0.remove(&series);
    }
}

impl fmt::Display for Backlog {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.iter().try_for_each(|((trace, metric), held)| {
            writeln!(f, "{trace} {} {}", metric.name(), held.cursor.0)
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_held_series_pauses_and_is_due_at_its_cursor_after_a_restart() {
        let (mut backlog, series) = (Backlog::default(), (TraceId(7), Metric::Cpu));
        (0..10).for_each(|_| backlog.hold(series, Tick(100)));
        assert!(backlog.holds(series) && backlog.due().is_empty());
        assert_eq!(Backlog::parse(&format!("{backlog}8 cp")).due(), [(series, Tick(100))]);
    }
}
