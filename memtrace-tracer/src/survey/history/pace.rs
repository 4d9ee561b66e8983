//! When one subject is surveyed next, and how deeply. This is pure: readings go in, and decisions come out.

use std::time::{Duration, Instant};

use crate::survey::process::Depth;

/// A subject that changes is surveyed this often, and one that does not, ever more seldom.
const SHORTEST: Duration = Duration::from_millis(1500);
/// A smaller change than this, or than a thousandth, is none.
const MIN_CHANGE_BYTES: u64 = 128 << 10;
/// A new subject may spend at once what it would earn in this time.
const ADVANCE: Duration = Duration::from_secs(20);
/// What a census is expected to cost for each byte, until one has been timed.
const CENSUS_SECONDS_PER_BYTE: f64 = 0.5 / (1 << 30) as f64;
/// How full a cgroup is when it is near its limit, and when it no longer is.
const NEAR: f64 = 0.9;
const CLEAR: f64 = 0.8;

/// How much a survey is likely to tell.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Interest {
    /// The subject is growing, or is in danger.
    Keen,
    Routine,
}

/// The shares of one core that a subject's surveys may take. Half of a share is for outlines, and half for
/// censuses.
#[derive(Clone, Copy)]
pub(super) struct Shares {
    pub(super) usual: f64,
    /// They take more than the usual share only to keep to their [`Rhythm`], and never more than this.
    pub(super) most: f64,
}

/// The limits on the interval between two surveys.
#[derive(Clone, Copy)]
pub(super) struct Rhythm {
    /// A subject of a given age that does not change is surveyed this often, if its share allows.
    pub(super) when_still: fn(Duration) -> Duration,
    /// The same just after a change, by the time that the change took.
    pub(super) after_change: fn(Duration) -> Duration,
    /// At a given age, a survey waits no longer than this for the usual share to pay for the last.
    pub(super) patience: fn(Interest, Duration) -> Duration,
}

/// When a survey ended, and what it cost.
#[derive(Clone, Copy)]
struct Expense {
    at: Instant,
    seconds: f64,
}

impl Expense {
    fn time_to_earn(self, share: f64) -> Duration {
        Duration::from_secs_f64((2.0 * self.seconds / share).min(86_400.0))
    }
}

pub(super) struct Pace {
    shares: Shares,
    rhythm: Rhythm,
    begun: Instant,
    last: Option<(Instant, u64)>,
    interval: Duration,
    outline: Expense,
    census: Option<Expense>,
}

pub(super) fn differ(bytes: u64, other: u64) -> bool {
    bytes.abs_diff(other) >= MIN_CHANGE_BYTES.max(bytes / 1000)
}

/// Whether `bytes` are more than `other`, by enough to count as a change.
pub(super) fn exceed(bytes: u64, other: u64) -> bool {
    bytes > other && differ(bytes, other)
}

impl Pace {
    pub(super) fn new(shares: Shares, rhythm: Rhythm, now: Instant) -> Self {
        let outline = Expense { at: now, seconds: 0.0 };
        Self { shares, rhythm, begun: now, last: None, interval: SHORTEST, outline, census: None }
    }

    pub(super) fn set_shares(&mut self, shares: Shares) {
        self.shares = shares;
    }

    /// How long the next survey waits if nothing changes.
    pub(super) fn interval(&self) -> Duration {
        self.interval
    }

    /// Whether the last survey found nothing that calls for another soon.
    pub(super) fn is_calm(&self) -> bool {
        self.interval > SHORTEST
    }

    /// Whether a survey may follow the `last` of its depth.
    fn affords(&self, last: Expense, interest: Interest, now: Instant) -> bool {
        let patience = (self.rhythm.patience)(interest, now - self.begun);
        let pause = last.time_to_earn(self.shares.usual).min(patience);
        now >= last.at + pause.max(last.time_to_earn(self.shares.most))
    }

    fn is_time(&self, bytes: u64, now: Instant) -> bool {
        self.last.is_none_or(|(at, then)| {
            now >= at + if differ(bytes, then) { SHORTEST } else { self.interval }
        })
    }

    /// Whether the last survey without a census has been paid for.
    pub(super) fn affords_outline(&self, interest: Interest, now: Instant) -> bool {
        self.affords(self.outline, interest, now)
    }

    /// Whether such a survey is due, for a subject that now has this many bytes.
    pub(super) fn is_outline_due(&self, bytes: u64, interest: Interest, now: Instant) -> bool {
        self.is_time(bytes, now) && self.affords_outline(interest, now)
    }

    /// The survey that is due, for a subject that may have a census.
    pub(super) fn due(&self, bytes: u64, interest: Interest, now: Instant) -> Option<Depth> {
        let affords_census = match self.census {
            Some(last) => self.affords(last, interest, now),
            None => {
                let first =
                    Expense { at: self.begun, seconds: bytes as f64 * CENSUS_SECONDS_PER_BYTE };
                now >= first.at + first.time_to_earn(self.shares.most).saturating_sub(ADVANCE)
            }
        };
        if self.is_time(bytes, now) && affords_census {
            return Some(Depth::Census);
        }
        self.is_outline_due(bytes, interest, now).then_some(Depth::Outline)
    }

    /// Notes a survey that has just ended. It `has_changed` if it found anything that the last did not.
    pub(super) fn note(
        &mut self,
        depth: Depth,
        cost: Duration,
        bytes: u64,
        has_changed: bool,
        now: Instant,
    ) {
        let expense = Expense { at: now, seconds: cost.as_secs_f64() };
        match depth {
            Depth::Outline => self.outline = expense,
            // A census tells all that an outline would.
            Depth::Census => (self.census, self.outline.at) = (Some(expense), now),
        }
        let gap = self.last.map_or(Duration::ZERO, |(at, _)| now - at);
        let wanted = if has_changed { (self.rhythm.after_change)(gap) } else { 3 * self.interval };
        self.interval = wanted.min((self.rhythm.when_still)(now - self.begun)).max(SHORTEST);
        self.last = Some((now, bytes));
    }
}

/// Asks for one census, beyond the pace, when a cgroup comes near its limit.
#[derive(Default)]
pub(super) struct Alarm {
    has_rung: bool,
    /// A cgroup that swings toward its limit and back gets no other such census before this.
    quiet_until: Option<Instant>,
}

impl Alarm {
    /// `fullness` is the share of the limit that the kernel cannot reclaim.
    pub(super) fn rings(&mut self, fullness: f64, now: Instant) -> bool {
        let rings =
            !self.has_rung && fullness >= NEAR && self.quiet_until.is_none_or(|it| now >= it);
        self.has_rung = rings || self.has_rung && fullness >= CLEAR;
        rings
    }

    /// Notes how long the census took that the alarm asked for.
    pub(super) fn note(&mut self, cost: Duration, now: Instant) {
        self.quiet_until = Some(now + 200 * cost);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The outlines and the censuses of an hour, and the seconds that they took.
    fn hour(most: f64, interest: Interest, bytes: fn(u64) -> u64) -> (u32, u32, f64) {
        let start = Instant::now();
        let patience = |interest, _| match interest {
            Interest::Keen => Duration::from_secs(4),
            Interest::Routine => Duration::MAX,
        };
        let rhythm = Rhythm {
            when_still: |_| Duration::from_secs(30),
            after_change: |gap| gap / 2,
            patience,
        };
        let (mut pace, mut counts, mut before) =
            (Pace::new(Shares { usual: 0.002, most }, rhythm, start), (0, 0, 0.0), 0);
        for second in 0..3600 {
            let (now, bytes) = (start + Duration::from_secs(second), bytes(second));
            let Some(depth) = pace.due(bytes, interest, now) else { continue };
            let (count, cost) = match depth {
                Depth::Outline => (&mut counts.0, 0.01),
                Depth::Census => (&mut counts.1, 0.5),
            };
            (*count, counts.2) = (*count + 1, counts.2 + cost);
            pace.note(depth, Duration::from_secs_f64(cost), bytes, differ(bytes, before), now);
            before = bytes;
        }
        counts
    }

    #[test]
    fn cheap_surveys_come_often_and_dear_ones_seldom_inside_the_share() {
        for share in [0.002, 0.025] {
            let (outlines, censuses, seconds) =
                hour(share, Interest::Keen, |second| (1 << 30) + (second << 20));
            assert!(outlines > 8 * censuses && censuses > 2, "{outlines} {censuses}");
            assert!(seconds <= share * 3600.0 + 0.5, "{seconds}");
        }
    }

    #[test]
    fn surveys_take_more_than_the_usual_share_only_to_keep_their_rhythm() {
        let growing = |second: u64| second << 20;
        // The usual share pays for an outline in 10 s, and for a census in 500 s.
        let (outlines, censuses, _) = hour(0.025, Interest::Routine, growing);
        assert!((outlines + censuses).abs_diff(360) <= 5 && censuses == 8, "{outlines} {censuses}");
        // The larger one pays for a census in 40 s.
        let (outlines, censuses, _) = hour(0.025, Interest::Keen, growing);
        assert!(
            (outlines + censuses).abs_diff(900) <= 5 && censuses == 90,
            "{outlines} {censuses}"
        );
    }

    #[test]
    fn a_still_subject_soon_reaches_its_longest_interval() {
        let (outlines, censuses, _) = hour(0.025, Interest::Keen, |_| 1 << 30);
        assert!((120..130).contains(&(outlines + censuses)), "{outlines} {censuses}");
    }

    #[test]
    fn the_alarm_rings_once_for_each_approach_and_rests_after_a_dear_census() {
        let (mut alarm, now) = (Alarm::default(), Instant::now());
        let rings = [0.5, 0.91, 0.99, 0.85, 0.95, 0.7, 0.95, 0.7].map(|it| alarm.rings(it, now));
        assert_eq!(rings, [false, true, false, false, false, false, true, false]);
        alarm.note(Duration::from_secs(1), now);
        assert_eq!(
            [100, 200].map(|it| alarm.rings(0.95, now + Duration::from_secs(it))),
            [false, true]
        );
    }
}
