//! How fast a process's memory has grown lately.

use std::collections::VecDeque;
use std::time::Duration;

/// A leak of half a kibibyte a second takes a new page in this time.
const SPAN: Duration = Duration::from_secs(8);

#[derive(Default)]
pub(super) struct Trend {
    /// The readings of the last two spans, and the one before them. Each has its time since the start.
    readings: VecDeque<(Duration, u64)>,
}

impl Trend {
    /// Takes in the bytes that the process holds, `elapsed` after the last reading. Returns the bytes by which it
    /// grows each second, or `None` unless it has grown both in the last [`SPAN`] and in any before that.
    pub(super) fn follow(&mut self, bytes: u64, elapsed: Duration) -> Option<f64> {
        let now = self.readings.back().map_or(Duration::ZERO, |&(at, _)| at) + elapsed;
        self.readings.push_back((now, bytes));
        while self.readings.get(1).is_some_and(|&(at, _)| now - at >= 2 * SPAN) {
            self.readings.pop_front();
        }
        let middle = self.readings.iter().rposition(|&(at, _)| now - at >= SPAN).unwrap_or(0);
        let ((_, first), (then, before)) = (self.readings[0], self.readings[middle]);
        (bytes > before && (middle == 0 || before > first))
            .then(|| (bytes - before) as f64 / (now - then).as_secs_f64())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn one_step_is_no_growth_unless_the_trace_has_just_begun() {
        let rates = |levels: [u64; 6]| {
            let mut trend = Trend::default();
            levels.map(|bytes| trend.follow(bytes, SPAN))
        };
        assert_eq!(rates([0, 0, 80, 80, 80, 0]), [None; 6]);
        assert_eq!(
            rates([0, 80, 80, 160, 320, 0]),
            [None, Some(10.0), None, None, Some(20.0), None]
        );
    }
}
