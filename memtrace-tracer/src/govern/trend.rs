//! How fast a process's memory has grown lately.

use std::collections::VecDeque;
use std::time::Duration;

/// A leak of half a kibibyte a second takes a new page in this time.
const SPAN: Duration = Duration::from_secs(8);

#[derive(Default)]
pub(super) struct Trend {
    /// The readings of the last [`SPAN`], and the one before them. Each has its time since the start.
    readings: VecDeque<(Duration, u64)>,
}

impl Trend {
    /// Takes in the bytes that the process holds, `elapsed` after the last reading. Returns the bytes by which it
    /// grows each second, or `None` if it does not.
    pub(super) fn follow(&mut self, bytes: u64, elapsed: Duration) -> Option<f64> {
        let now = self.readings.back().map_or(Duration::ZERO, |&(at, _)| at) + elapsed;
        self.readings.push_back((now, bytes));
        while self.readings.get(1).is_some_and(|&(at, _)| now - at >= SPAN) {
            self.readings.pop_front();
        }
        let (then, before) = self.readings[0];
        (bytes > before).then(|| (bytes - before) as f64 / (now - then).as_secs_f64())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_step_counts_as_growth_for_one_span() {
        let mut trend = Trend::default();
        let rates = [100, 100, 100, 900, 900, 900, 50]
            .map(|bytes| trend.follow(bytes, Duration::from_secs(4)));
        assert_eq!(rates, [None, None, None, Some(100.0), Some(100.0), None, None]);
    }
}
