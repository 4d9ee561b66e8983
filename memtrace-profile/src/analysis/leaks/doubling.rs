//! Whether a history is that of a vector or a hash table that keeps doubling.
//!
//! Such a buffer is filled at an even pace, but grows in ever rarer steps. The last two steps give that
//! pace, and the pace says when the next step is due. A buffer whose step is overdue has stopped.

use super::verdict::{Growth, Shape};
use crate::profile::Slice;

/// Libraries grow a buffer by a half at least, and sampling may take a little off that.
const MIN_FACTOR: f64 = 1.3;
const MIN_BYTES: u64 = 64 << 10;
/// A step may be this much later than it is due.
const PATIENCE: f64 = 1.25;

/// With `is_filling`, the process's resident memory grows steadily, and two steps are enough in place of three.
pub(super) fn judge(history: &[Slice], is_filling: bool) -> Option<Growth> {
    let size = history.last()?.held;
    let is_the_buffer = |slice: &Slice| slice.kept as f64 >= 0.9 * size as f64;
    if size < MIN_BYTES || !history.iter().any(is_the_buffer) {
        return None;
    }
    // Each step has the second at which it was seen, its size, and how long its slice was.
    let (mut steps, mut now) = (Vec::<(f64, u64, f64)>::new(), 0.0);
    for slice in history {
        let (before, width) = (steps.last().map_or(0, |step| step.1), f64::from(slice.seconds));
        now += width;
        match slice.held.cmp(&before) {
            std::cmp::Ordering::Greater => steps.push((now, slice.held, width)),
            std::cmp::Ordering::Equal => {}
            // A slice can end while a table is being copied, and then it holds both the old and the new.
            std::cmp::Ordering::Less if slice.held >= before / 2 => {
                steps.last_mut()?.1 = slice.held
            }
            std::cmp::Ordering::Less => return None,
        }
    }
    let &[.., (earlier, smaller, _), (latest, _, width)] = &steps[..] else { return None };
    if (size as f64) < MIN_FACTOR * smaller as f64 {
        return None;
    }
    // The buffer before last was full at the earlier step, and the last but one at the latest.
    let filled = smaller as f64 * (1.0 - smaller as f64 / size as f64);
    let (rate, slowest) = (filled / (latest - earlier), filled / (latest - earlier + width));
    let is_overdue = now - latest > PATIENCE * (size - smaller) as f64 / slowest;
    // What doubled a few times in one moment is a single step.
    let has_lasted = latest - steps[0].0 >= now / 8.0;
    (has_lasted && !is_overdue && steps.len() >= 3 - usize::from(is_filling)).then_some(Growth {
        bytes: size,
        bytes_per_second: rate,
        seconds: (now - steps[0].0) as u32,
        lifetime_seconds: 0,
        shape: Shape::Doubling,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The rate that is found for a vector that gains 100 KiB in each of its first `filling` seconds.
    fn rate(seconds: u64, filling: u64) -> Option<u64> {
        let capacity = |second: u64| (second.min(filling) * (100 << 10)).next_power_of_two();
        let last = capacity(seconds);
        let kept =
            |second| if capacity(second) == last && capacity(second - 1) < last { last } else { 0 };
        let slice = |second| Slice {
            seconds: 1,
            held: capacity(second),
            kept: kept(second),
            ..Slice::default()
        };
        judge(&(1..=seconds).map(slice).collect::<Vec<_>>(), false)
            .map(|it| it.bytes_per_second as u64 >> 10)
    }

    #[test]
    fn a_vector_that_keeps_doubling_is_found_at_every_moment() {
        for seconds in 20..200 {
            assert!(
                rate(seconds, seconds).is_some_and(|rate| (90..115).contains(&rate)),
                "{seconds}"
            );
        }
    }

    #[test]
    fn a_heap_that_shrinks_bit_by_bit_is_none() {
        let history =
            [8, 9, 7, 4, 3].map(|held| Slice { seconds: 1, held: held << 20, ..Slice::default() });
        assert_eq!(judge(&history, true), None);
    }

    #[test]
    fn one_whose_next_step_is_overdue_has_stopped() {
        assert_eq!([rate(25, 3), rate(25, 9), rate(60, 15)], [None; 3]);
    }
}
