//! Whether one history is that of a leak.
//!
//! A leak keeps some of what it allocates in every period, however old that gets. So this sets aside
//! the blocks that are young enough to be freed yet, and asks whether the rest came in steadily, and
//! up to now. docs/leaks.md says what each test clears.

use crate::profile::Slice;

/// Of the blocks that have reached some age, so few may be freed later for it to count as for ever.
pub(super) const MAX_FREED_SHARE: f64 = 0.05;
/// How many standard deviations growth must stand above the noise of sampling.
const MIN_SIGMAS: f64 = 2.9;
/// What each third of the time must bring, of the whole.
const MIN_SHARE_OF_A_THIRD: f64 = 0.12;
/// The least ratio of the last third to the first. Below it, growth is levelling off.
const MIN_TREND: f64 = 0.6;
const LEVEL: f64 = 0.95;
/// A slice with less than this share of the mean rate is a pause.
const PAUSE_RATE: f64 = 0.25;
const MIN_SLICES: usize = 4;
/// A leak that began late must have gone on for a fifth of the window, or for this long.
const ENOUGH_SECONDS: f64 = 300.0;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Growth {
    /// What has been kept, and is too old to be freed.
    pub(super) bytes: u64,
    pub(super) bytes_per_second: f64,
    /// How long it has gone on.
    pub(super) seconds: u32,
    /// The age up to which the same code does free blocks.
    pub(super) lifetime_seconds: u32,
    pub(super) shape: Shape,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Shape {
    Blocks,
    /// It is one block, which is replaced by a slightly larger one again and again.
    Buffer,
    /// It is one block, which is replaced by one about twice as large.
    Doubling,
}

fn seconds(slices: &[Slice]) -> f64 {
    slices.iter().map(|slice| f64::from(slice.seconds)).sum()
}

fn kept(slices: &[Slice]) -> f64 {
    slices.iter().map(|slice| slice.kept as f64).sum()
}

/// What was kept in the first `until` seconds, taking each slice as even.
fn kept_until(slices: &[Slice], mut until: f64) -> f64 {
    let part = |slice: &Slice| {
        let width = f64::from(slice.seconds.max(1));
        let share = (until / width).clamp(0.0, 1.0);
        until -= width;
        slice.kept as f64 * share
    };
    slices.iter().map(part).sum()
}

/// The growth with the earliest onset that passes every test.
pub(super) fn judge(history: &[Slice]) -> Option<Growth> {
    let earliest = |history: &[Slice]| {
        (0..settled_bound(history)).find_map(|onset| from_onset(history, onset))
    };
    if history.iter().filter(|slice| slice.kept > 0).count() >= 3 {
        earliest(history)
    } else if is_growing_buffer(history) {
        earliest(&by_increase(history)).map(|growth| Growth { shape: Shape::Buffer, ..growth })
    } else {
        None
    }
}

/// A buffer's history as if each byte had stayed in the block that it was first put in.
fn by_increase(history: &[Slice]) -> Vec<Slice> {
    let before = std::iter::once(0).chain(history.iter().map(|slice| slice.held));
    let increase = |(slice, before): (&Slice, u64)| Slice {
        kept: slice.held - before,
        freed_at_this_age: 0,
        ..*slice
    };
    history.iter().zip(before).map(increase).collect()
}

/// Whether a history could be one of many that leak together, though too thin to tell alone.
pub(super) fn could_contribute(history: &[Slice]) -> bool {
    let old = &history[..history.len() * 2 / 3];
    let freed: f64 = old.iter().map(|slice| slice.freed_at_this_age as f64).sum();
    let kept = kept(history.get(1..).unwrap_or_default());
    kept > 0.0 && freed <= kept * MAX_FREED_SHARE
}

/// Whether it is one buffer that is replaced by a larger one, again and again.
fn is_growing_buffer(history: &[Slice]) -> bool {
    let held = || history.array_windows().map(|[before, after]| (before.held, after.held));
    let last = history.last().map_or(0, |slice| slice.held);
    history.iter().any(|slice| slice.kept == last)
        && held().all(|(before, after)| before <= after)
        && held().filter(|(before, after)| before < after).count() >= 3
        && history.get(history.len() / 3).is_some_and(|early| early.held <= last / 2)
}

fn from_onset(history: &[Slice], onset: usize) -> Option<Growth> {
    let (before, since) = history.split_at(onset);
    let (window, duration) = (seconds(history), seconds(since));
    if duration < (window / 5.0).min(ENOUGH_SECONDS) {
        return None;
    }
    let (settled, young) = since.split_at(settled_count(before, since)?);
    let (total, span) = (kept(settled), seconds(settled));
    let variance: f64 = settled.iter().map(|slice| slice.kept_variance).sum();
    if span < seconds(young) || total <= MIN_SIGMAS * variance.sqrt() {
        return None;
    }

    let [one, two] = [1.0, 2.0].map(|thirds| kept_until(settled, span * thirds / 3.0));
    let thirds = [one, two - one, total - two];
    if thirds.iter().any(|&third| third < total * MIN_SHARE_OF_A_THIRD)
        || thirds[2] < thirds[0] * MIN_TREND
    {
        return None;
    }

    // The tail of a curve that flattens looks straight, so what came just before must not be steeper.
    // For a short stretch to mean anything, it must be far flatter.
    let just_before = kept(before) - kept_until(before, seconds(before) - span / 3.0);
    let allowed = match duration / window {
        // Long and level, it has only changed its pace.
        0.25.. if duration >= ENOUGH_SECONDS && thirds[2] >= thirds[0] * LEVEL => f64::INFINITY,
        0.5.. => 1.5,
        _ => 0.5,
    };
    let rate = total / span;
    (just_before <= allowed * total / 3.0 && goes_on(settled, rate)).then_some(Growth {
        bytes: (kept(before) + total) as u64,
        bytes_per_second: rate,
        seconds: duration as u32,
        lifetime_seconds: seconds(young) as u32,
        shape: Shape::Blocks,
    })
}

/// No onset from this index on can pass, because nothing that was kept after it is settled.
///
/// Trying an onset takes a pass over the history. This clears most stacks in a single one: a later
/// onset counts the same frees against fewer kept bytes, so it never settles more than the first.
fn settled_bound(history: &[Slice]) -> usize {
    let settled = &history[..settled_count(&[], history).unwrap_or(0)];
    settled.iter().rposition(|slice| slice.kept > 0).map_or(0, |last| last + 1)
}

/// How many slices of `since` are so old that next to nothing of their age was ever freed.
fn settled_count(before: &[Slice], since: &[Slice]) -> Option<usize> {
    let mut freed: f64 = before.iter().map(|slice| slice.freed_at_this_age as f64).sum();
    let (mut kept, mut count) = (0.0, None);
    for (index, slice) in since.iter().enumerate() {
        freed += slice.freed_at_this_age as f64;
        kept += slice.kept as f64;
        if freed <= kept * MAX_FREED_SHARE {
            count = Some(index + 1);
        }
    }
    count.filter(|&count| count >= MIN_SLICES)
}

/// Whether the present pause, if there is one, is like those that growth has resumed after.
fn goes_on(slices: &[Slice], rate: f64) -> bool {
    let is_active =
        |slice: &Slice| slice.kept as f64 >= PAUSE_RATE * rate * f64::from(slice.seconds);
    let pauses: Vec<f64> = slices.split(is_active).map(seconds).collect();
    let [_, earlier @ .., present] = &pauses[..] else { return false };
    let longest = earlier.iter().copied().fold(0.0, f64::max);
    earlier.len() >= 2 && *present <= 1.5 * longest + (seconds(slices) / 20.0).max(2.0)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    /// For a minute, `blocks` gives the sizes and lifetimes of what each second allocates.
    fn history(blocks: impl Fn(usize) -> Vec<(u64, usize)>) -> Vec<Slice> {
        let mut slices = vec![Slice { seconds: 1, ..Slice::default() }; 60];
        for second in 0..60 {
            for (size, lifetime) in blocks(second) {
                match second + lifetime {
                    ..60 => slices[59 - lifetime].freed_at_this_age += size,
                    _ => slices[second].kept += size,
                }
            }
        }
        slices
    }

    type Workload = fn(usize) -> Vec<(u64, usize)>;

    const EVER: usize = 1000;

    fn when(condition: bool, size: u64) -> (u64, usize) {
        (size * u64::from(condition), EVER)
    }

    #[test]
    fn leaks_are_found_with_their_rate() {
        let cases: [Workload; 5] = [
            |_| vec![(100, EVER)],
            |second| vec![when(second % 10 == 5, 1000)],
            |second| vec![when(second >= 45, 100)],
            |_| vec![(100, EVER), (1_000_000, 12)],
            |second| vec![(100, EVER), when(second == 0, 1 << 30)],
        ];
        for (index, case) in cases.into_iter().enumerate() {
            let rate = judge(&history(case)).map(|growth| growth.bytes_per_second);
            assert!(rate.is_some_and(|rate| (70.0..130.0).contains(&rate)), "{index}: {rate:?}");
        }
    }

    #[test]
    fn their_look_alikes_are_cleared() {
        let cases: [Workload; 8] = [
            |second| vec![when(second < 2, 5000)],
            |second| vec![when(second < 48, 100)],
            |second| vec![when(second == 20 || second == 55, 5000)],
            |second| vec![((1e6 * (-(second as f64) / 20.0).exp()) as u64, EVER)],
            |second| vec![(100, 35 - second % 35)],
            |_| vec![(100, 40)],
            |second| vec![(100 * second as u64, 3), when(second == 0, 1 << 30)],
            |_| {
                (0..100)
                    .map(|step| (1, (-60.0 * (1.0 - f64::from(step) / 100.0).ln()) as usize))
                    .collect()
            },
        ];
        for (index, case) in cases.into_iter().enumerate() {
            assert_eq!(judge(&history(case)), None, "{index}");
        }
    }

    #[test]
    fn a_leak_that_changes_its_pace_is_still_one() {
        let slice = |hour| Slice {
            seconds: 3600,
            kept: if hour < 12 { 1000 } else { 300 },
            ..Slice::default()
        };
        assert!(judge(&(0..24).map(slice).collect::<Vec<_>>()).is_some());
    }

    #[test]
    fn a_buffer_that_grows_steadily_leaks_until_it_stops() {
        let buffer = |stop: u64| {
            let slice = |second: u64| Slice {
                seconds: 1,
                held: 100 * second.min(stop),
                kept: if second == stop { 100 * stop } else { 0 },
                ..Slice::default()
            };
            judge(&(1..=60).map(slice).collect::<Vec<_>>()).map(|growth| growth.bytes_per_second)
        };
        assert_eq!([60, 45].map(buffer), [Some(100.0), None]);
    }

    #[test]
    fn a_doubling_vector_is_a_growing_buffer() {
        let slice = |second: u64| Slice {
            held: second.next_power_of_two(),
            kept: if second == 33 { 64 } else { 0 },
            ..Slice::default()
        };
        let history: Vec<_> = (1..60).map(slice).collect();
        assert!(is_growing_buffer(&history) && !is_growing_buffer(&history[..32]));
    }

    #[test]
    fn no_onset_is_tried_where_blocks_are_freed_at_every_age_that_they_reach() {
        assert_eq!(settled_bound(&history(|_| vec![(100, 12)])), 0);
        assert_eq!(settled_bound(&history(|_| vec![(100, EVER), (1_000_000, 12)])), 47);
    }

    proptest! {
        #[test]
        fn no_onset_beyond_the_settled_bound_passes(
            figures in prop::collection::vec(
                (prop_oneof![1 => Just(0), 4 => 80..120_u64], prop_oneof![9 => Just(0), 1 => 0..200_u64]),
                0..30,
            ),
        ) {
            let slice = |(kept, freed_at_this_age)| Slice { seconds: 400, kept, freed_at_this_age, ..Slice::default() };
            let history = Vec::from_iter(figures.into_iter().map(slice));
            for onset in settled_bound(&history)..history.len() {
                prop_assert_eq!(from_onset(&history, onset), None);
            }
        }
    }

    #[test]
    fn a_few_samples_are_noise() {
        let mut history = history(|second| vec![when(second % 10 == 5, 1000)]);
        history.iter_mut().for_each(|slice| slice.kept_variance = (slice.kept as f64).powi(2));
        assert_eq!(judge(&history), None);
    }
}
