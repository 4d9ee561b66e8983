//! The grid of history: one-second periods for five minutes, then aligned powers of two that
//! widen with age.

use super::tick::Tick;

/// Periods stay one second wide for this long.
const FINE_SECONDS: u64 = 300;
/// Beyond that, a period is at least this many times as old as it is wide.
const AGE_PER_WIDTH: u64 = 8;

/// The first tick and the width in seconds of the period that holds `tick`, as of `now`.
///
/// As `now` advances, periods only ever merge. So what was filed under a period's first tick at
/// any earlier time falls wholly inside one period at every later time.
#[inline]
pub fn period_of(tick: Tick, now: Tick) -> (Tick, u32) {
    let (tick, now) = (u64::from(tick.0), u64::from(now.0));
    let mut width: u64 = 1;
    for _ in 0..24 {
        let wider = width * 2;
        let end = (tick | (wider - 1)) + 1;
        if end + FINE_SECONDS > now || end + wider * AGE_PER_WIDTH > now {
            break;
        }
        width = wider;
    }
    (Tick((tick & !(width - 1)) as u32), width as u32)
}

#[cfg(test)]
mod tests {
    use super::*;

    const NOW: Tick = Tick(1_800_000_123);

    #[test]
    fn the_last_five_minutes_are_single_seconds() {
        for tick in (0..305).map(|second| NOW - 300 + second) {
            assert_eq!(period_of(tick, NOW), (tick, 1));
        }
    }

    #[test]
    fn a_day_takes_few_periods_each_within_an_eighth_of_its_age() {
        let (mut tick, _) = period_of(NOW - 86_400, NOW);
        let mut periods = 0;
        while tick < NOW {
            let (start, width) = period_of(tick, NOW);
            assert_eq!(start, tick);
            assert_eq!(period_of(start + width - 1, NOW), (start, width));
            assert!(width == 1 || width * 8 <= NOW.since(start + width));
            tick = tick + width;
            periods += 1;
        }
        assert!(periods < 450, "{periods} periods");
    }

    #[test]
    fn periods_only_merge() {
        let mut before = (NOW, 1);
        for now in (0..100_000).map(|age| NOW + age) {
            let (start, width) = period_of(NOW, now);
            assert!(start <= before.0 && start + width >= before.0 + before.1);
            before = (start, width);
        }
    }
}
