//! Whether a level keeps growing: a figure, such as a part of a survey, that has no stacks and no ages.
//!
//! The level's floor is what it never fell back from, and its ceiling is the most that it has been. In a
//! sawtooth the floor rises only in the last tooth and the ceiling only in the first. In a leak both rise.

use super::MIN_HISTORY_MS;
use super::verdict::{Growth, judge};
use crate::profile::Slice;
use crate::time::{UnixMs, start_of};
use crate::trace::Point;

/// A level keeps its pace if it grows at least this fast at the end, against the start.
const MIN_PACE: f64 = 0.8;

/// The level at some moments, oldest first.
pub(super) struct Level(Vec<(UnixMs, u64)>);

impl FromIterator<(UnixMs, u64)> for Level {
    fn from_iter<T: IntoIterator<Item = (UnixMs, u64)>>(readings: T) -> Self {
        let mut readings: Vec<_> = readings.into_iter().collect();
        // A verdict goes by whole seconds, so the last reading of each stands for it.
        readings.dedup_by(|later, earlier| {
            let is_same_second = later.0 / 1000 <= earlier.0 / 1000;
            if is_same_second {
                earlier.1 = later.1;
            }
            is_same_second
        });
        Self(readings)
    }
}

/// Whether the memory that the kernel cannot drop keeps growing, by a trace's own points.
pub(super) fn judge_resident(points: &[Point]) -> Option<Growth> {
    points
        .iter()
        .map(|point| (start_of(point.end), point.levels.held_bytes()))
        .collect::<Level>()
        .judge()
}

impl Level {
    pub(super) fn milliseconds(&self) -> u64 {
        self.0.first().zip(self.0.last()).map_or(0, |(first, last)| last.0 - first.0)
    }

    /// The first survey comes a moment after its trace begins, and the last a moment before the end.
    pub(super) fn is_long_enough(&self) -> bool {
        self.milliseconds() >= MIN_HISTORY_MS * 3 / 4
    }

    pub(super) fn last(&self) -> u64 {
        self.0.last().map_or(0, |&(_, bytes)| bytes)
    }

    pub(super) fn change(&self) -> i64 {
        self.last().wrapping_sub(self.0.first().map_or(0, |&(_, bytes)| bytes)) as i64
    }

    /// How far it has ever been above its start.
    pub(super) fn highest_rise(&self) -> u64 {
        let first = self.0.first().map_or(0, |&(_, bytes)| bytes);
        self.0.iter().map(|&(_, bytes)| bytes.saturating_sub(first)).max().unwrap_or(0)
    }

    /// How far it now stands above all that it had been before the last fifth of its time.
    pub(super) fn late_rise(&self) -> u64 {
        let late = self.0.last().map_or(0, |&(at_ms, _)| at_ms - self.milliseconds() / 5);
        let early = self.0.iter().filter(|&&(at_ms, _)| at_ms <= late).map(|&(_, bytes)| bytes);
        self.last().saturating_sub(early.max().unwrap_or(u64::MAX))
    }

    /// The rises of `bounds`, which has one figure for each reading, as the history of a stack.
    fn history(&self, bounds: &[u64]) -> Vec<Slice> {
        let steps = self.0.array_windows().zip(bounds.array_windows());
        let slice = |([earlier, later], [low, high]): (&[(UnixMs, u64); 2], &[u64; 2])| Slice {
            seconds: (later.0 / 1000 - earlier.0 / 1000) as u32,
            kept: high - low,
            ..Slice::default()
        };
        steps.map(slice).collect()
    }

    /// Its growth, with `bytes` counted from when that began.
    pub(super) fn judge(&self) -> Option<Growth> {
        let running = |bound: &mut Option<u64>, bytes: u64, pick: fn(u64, u64) -> u64| {
            Some(*bound.insert(bound.map_or(bytes, |it| pick(it, bytes))))
        };
        let levels = || self.0.iter().map(|&(_, bytes)| bytes);
        let mut floor: Vec<u64> =
            levels().rev().scan(None, |low, it| running(low, it, u64::min)).collect();
        floor.reverse();
        let ceiling: Vec<u64> =
            levels().scan(None, |high, it| running(high, it, u64::max)).collect();
        let rises = self.history(&floor);
        let growth = judge(&rises).filter(|_| self.is_long_enough())?;
        // A tooth cannot be twice as long as all the time before it, in which the last one must have ended.
        let is_long = u64::from(growth.seconds) * 1000 >= self.milliseconds() * 2 / 3
            && has_risen_for(&rises, self.milliseconds() * 2 / 3);
        let bytes = (growth.bytes_per_second * f64::from(growth.seconds)) as u64;
        (is_long || judge(&self.history(&ceiling)).is_some()).then_some(Growth { bytes, ..growth })
    }

    /// Whether it grew about as fast in the last third of its time as in the first, which a filling cache does not.
    pub(super) fn keeps_its_pace(&self) -> bool {
        let Some(&(start, first)) = self.0.first() else { return false };
        let at = |thirds: u64| {
            let moment = start + self.milliseconds() * thirds / 3;
            self.0
                .iter()
                .min_by_key(|(at_ms, _)| at_ms.abs_diff(moment))
                .copied()
                .unwrap_or_default()
        };
        let rate = |(from_ms, from): (UnixMs, u64), (to_ms, to): (UnixMs, u64)| {
            (to as f64 - from as f64) / to_ms.abs_diff(from_ms).max(1) as f64
        };
        let early = rate((start, first), at(1));
        early > 0.0 && rate(at(2), at(3)) >= MIN_PACE * early
    }

    /// Whether each of its last few readings is above the one before. The very last may be of a moment only.
    pub(super) fn is_rising(&self) -> bool {
        self.0.len() > 4
            && self
                .0
                .array_windows()
                .rev()
                .skip(1)
                .take(3)
                .all(|[before, after]| before.1 < after.1)
    }
}

/// Whether a hundredth of the rise had come at least this long before the end.
fn has_risen_for(history: &[Slice], milliseconds: u64) -> bool {
    let (all, mut so_far) = (history.iter().map(|slice| slice.kept).sum::<u64>(), 0);
    let rising = history.iter().skip_while(|slice| {
        so_far += slice.kept;
        so_far <= all / 100
    });
    rising.map(|slice| u64::from(slice.seconds) * 1000).sum::<u64>() >= milliseconds
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The rate that is found in a minute of readings, two seconds apart.
    fn rate(level: fn(u64) -> u64) -> Option<u64> {
        let readings = (0..=60).step_by(2).map(|second| (1_000_000 + second * 1000, level(second)));
        readings.collect::<Level>().judge().map(|growth| growth.bytes_per_second.round() as u64)
    }

    #[test]
    fn growth_is_found_under_a_sawtooth_and_after_a_spike() {
        assert_eq!(rate(|second| 100 * second), Some(100));
        assert!(rate(|second| 100 * second.saturating_sub(40)).is_some());
        assert!(rate(|second| 100 * second + 300 * (second % 8)).is_some());
        assert!(rate(|second| 100 * second + if second < 4 { 1_000_000 } else { 0 }).is_some());
    }

    #[test]
    fn a_sawtooth_a_step_and_a_cache_that_has_filled_are_not_growth() {
        let levels: [fn(u64) -> u64; 7] = [
            |second| 100 * second.min(2) + 100 * (second % 22),
            |second| 100 * (second % 14),
            |second| 100 * (second % 32),
            |second| 100 * ((second + 20) % 42),
            |second| if second < 50 { 0 } else { 5000 },
            |second| 100 * second.min(48),
            |_| 5000,
        ];
        assert_eq!(levels.map(rate), [None; 7]);
    }
}
