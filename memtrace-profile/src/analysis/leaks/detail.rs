//! Whether enough of a trace's history is still kept in detail for a verdict.
//!
//! A verdict goes by the ages of blocks. Retention folds old periods into one, the baseline, in which
//! all blocks have the same age. And old periods are long, so a short window may hold only one or two.

use super::MIN_HISTORY_MS;
use crate::time::period_of;
use crate::trace::Point;
use crate::units::duration;

/// In fewer periods than this, steady growth cannot be told from a few steps.
const MIN_PERIODS: usize = 8;

/// The part of a window in which the ages of blocks are known.
pub(super) struct Detail<'a> {
    points: &'a [Point],
    /// Whether the window begins with the baseline.
    is_folded: bool,
}

fn seconds(point: &Point) -> u32 {
    point.end.since(point.start)
}

impl<'a> Detail<'a> {
    /// `points` are those of the window, and `totals` covers the trace's whole life.
    pub(super) fn of(points: &'a [Point], totals: &Point) -> Self {
        // A recording that was cut out of old history has long periods throughout, and no baseline.
        let is_folded = points.first().is_some_and(|first| {
            seconds(first) > period_of(first.start, totals.end - 1).1
                && points.get(1).is_none_or(|second| seconds(first) > 2 * seconds(second))
        });
        Self { points: &points[usize::from(is_folded)..], is_folded }
    }

    pub(super) fn points(&self) -> &'a [Point] {
        self.points
    }

    fn milliseconds(&self) -> u64 {
        let ends = self.points.first().zip(self.points.last());
        ends.map_or(0, |(first, last)| u64::from(last.end.since(first.start)) * 1000)
    }

    /// Why there can be no verdict.
    pub(super) fn shortfall(&self) -> Option<String> {
        if self.is_folded && self.milliseconds() < MIN_HISTORY_MS {
            Some(format!(
                "its history has been folded away but for {}, and a verdict takes {}. Raise the \
                 daemon's --retain or --max-disk",
                duration(self.milliseconds()),
                duration(MIN_HISTORY_MS)
            ))
        } else if self.points.len() < MIN_PERIODS {
            Some(format!(
                "a verdict takes {MIN_PERIODS} periods of history, and this window holds only {}. \
                 Periods grow longer as they age, so widen it with --since",
                self.points.len()
            ))
        } else {
            None
        }
    }

    /// How much history a verdict rests on, if that is less than the window.
    pub(super) fn unfolded_ms(&self) -> Option<u64> {
        self.is_folded.then_some(self.milliseconds())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::time::Tick;

    const END: Tick = Tick(1 << 30);

    /// The shortfall of periods of these lengths, the last of which ended `age` seconds ago.
    fn shortfall(lengths: &[u32], age: u32) -> Option<String> {
        let mut end = END - age - lengths.iter().sum::<u32>();
        let point = |&length| {
            end = end + length;
            Point { start: end - length, end, ..Point::default() }
        };
        let points: Vec<Point> = lengths.iter().map(point).collect();
        Detail::of(&points, &Point { end: END, ..Point::default() }).shortfall()
    }

    #[test]
    fn a_baseline_does_not_count_as_history() {
        let after_baseline = |seconds| shortfall(&[vec![3600], vec![1; seconds]].concat(), 0);
        assert!(after_baseline(19).unwrap().contains("folded away but for 19s"));
        assert_eq!([after_baseline(20), shortfall(&[1; 20], 0)], [None, None]);
    }

    #[test]
    fn a_short_window_in_old_history_has_too_few_periods() {
        assert!(shortfall(&[1024; 2], 16_384).unwrap().contains("holds only 2"));
        assert_eq!(shortfall(&[1024; MIN_PERIODS], 16_384), None);
    }
}
