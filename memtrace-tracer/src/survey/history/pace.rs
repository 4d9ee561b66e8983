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

pub(super) struct Pace {
    /// The share of one core that the subject's surveys may take. Half is for outlines, and half for censuses.
    share: f64,
    begun: Instant,
    /// The longest interval, for a subject of a given age.
    longest: fn(Duration) -> Duration,
    last: Option<(Instant, u64)>,
    interval: Duration,
    /// The cost of the last survey has been earned at this time, and that of the last census at the other.
    outline_at: Instant,
    census_at: Option<Instant>,
}

pub(super) fn differ(bytes: u64, other: u64) -> bool {
    bytes.abs_diff(other) >= MIN_CHANGE_BYTES.max(bytes / 1000)
}

impl Pace {
    pub(super) fn new(share: f64, longest: fn(Duration) -> Duration, now: Instant) -> Self {
        Self {
            share,
            begun: now,
            longest,
            last: None,
            interval: SHORTEST,
            outline_at: now,
            census_at: None,
        }
    }

    pub(super) fn set_share(&mut self, share: f64) {
        self.share = share;
    }

    /// Whether the last survey found nothing new.
    pub(super) fn is_calm(&self) -> bool {
        self.interval > SHORTEST
    }

    /// Whether a survey is due, for a subject that has no censuses.
    pub(super) fn is_outline_due(&self, bytes: u64, now: Instant) -> bool {
        self.due(bytes, now).is_some() && now >= self.outline_at
    }

    fn time_to_earn(&self, seconds: f64) -> Duration {
        Duration::from_secs_f64((2.0 * seconds / self.share).min(86_400.0))
    }

    /// The survey that is due for a subject that now has this many bytes.
    pub(super) fn due(&self, bytes: u64, now: Instant) -> Option<Depth> {
        let is_time = self.last.is_none_or(|(at, then)| {
            now >= at + if differ(bytes, then) { SHORTEST } else { self.interval }
        });
        let expected = self.time_to_earn(bytes as f64 * CENSUS_SECONDS_PER_BYTE);
        let census_at = self.census_at.unwrap_or(self.begun + expected.saturating_sub(ADVANCE));
        match is_time {
            true if now >= census_at => Some(Depth::Census),
            true if now >= self.outline_at => Some(Depth::Outline),
            _ => None,
        }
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
        let earned_at = now + self.time_to_earn(cost.as_secs_f64());
        match depth {
            Depth::Outline => self.outline_at = earned_at,
            Depth::Census => self.census_at = Some(earned_at),
        }
        let longest = (self.longest)(now - self.begun).max(SHORTEST);
        self.interval = if has_changed { SHORTEST } else { (3 * self.interval).min(longest) };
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
    fn hour(share: f64, bytes: fn(u64) -> u64) -> (u32, u32, f64) {
        let start = Instant::now();
        let (mut pace, mut counts, mut before) =
            (Pace::new(share, |_| Duration::from_secs(30), start), (0, 0, 0.0), 0);
        for second in 0..3600 {
            let (now, bytes) = (start + Duration::from_secs(second), bytes(second));
            let Some(depth) = pace.due(bytes, now) else { continue };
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
            let (outlines, censuses, seconds) = hour(share, |second| (1 << 30) + (second << 20));
            assert!(outlines > 10 * censuses && censuses > 2, "{outlines} {censuses}");
            assert!(seconds <= share * 3600.0 + 0.5, "{seconds}");
        }
    }

    #[test]
    fn a_still_subject_soon_reaches_its_longest_interval() {
        let (outlines, censuses, _) = hour(0.025, |_| 1 << 30);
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
