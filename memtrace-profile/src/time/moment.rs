//! Moments in history: how they are typed, and how they are shown.

use std::fmt;
use std::str::FromStr;

use jiff::{Timestamp, ZonedDateTime};

use super::zone;
use crate::units::parse_duration;

/// Milliseconds since the Unix epoch.
pub type UnixMs = u64;

/// A number this large is a Unix time, since as seconds ago it would be over 31 years.
const MIN_UNIX_SECONDS: f64 = 1e9;
/// A Unix time this large is in milliseconds, as JSON's `started_ms` is. In seconds, it would lie past
/// the year 5000.
const MIN_UNIX_MILLISECONDS: f64 = 1e11;

pub fn now() -> UnixMs {
    Timestamp::now().as_millisecond().try_into().unwrap_or(0)
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Time {
    /// So many milliseconds before some other moment.
    Ago(u64),
    Absolute(UnixMs),
}

impl Time {
    pub fn counted_from(self, base: UnixMs) -> UnixMs {
        match self {
            Self::Ago(milliseconds) => base.saturating_sub(milliseconds),
            Self::Absolute(moment) => moment,
        }
    }

    fn parse(text: &str, now: &ZonedDateTime) -> Result<Self, String> {
        let text = text.trim();
        if text.parse::<f64>().is_ok_and(|number| number < MIN_UNIX_SECONDS) {
            return Err(format!(
                "`{text}` is ambiguous: write {text}s or {text}m for a time ago, or @{text} for Unix seconds"
            ));
        }
        if text == "now" {
            return Ok(Self::Ago(0));
        }
        if let Ok(duration) = parse_duration(text.trim_suffix("ago")) {
            return Ok(Self::Ago(duration.as_millis() as u64));
        }
        let moment = match (absolute(text, now), text.rsplit_once(' ')) {
            (None, Some((clock, name))) => {
                let mut moments = zone::moments(clock.trim_end(), name, now).into_iter();
                match (moments.next(), moments.next()) {
                    (Some(one), Some(other)) => {
                        return Err(format!(
                            "`{text}` is ambiguous: `{name}` could make it {one} or {other}. Write \
                             one of those, or put an offset such as +08:00 in the place of `{name}`"
                        ));
                    }
                    (moment, _) => moment,
                }
            }
            (moment, _) => moment,
        };
        let moment = moment.and_then(|moment| moment.as_millisecond().try_into().ok());
        moment.map(Self::Absolute).ok_or_else(|| {
            format!(
                "`{text}` is not a time. Try 10m, 1h30m, 14:05, 2026-01-31T14:05:00Z or @1769868300"
            )
        })
    }
}

/// Reads a Unix time, an RFC 3339 time, or what the local clock showed.
fn absolute(text: &str, now: &ZonedDateTime) -> Option<Timestamp> {
    if let Ok(number) = text.trim_prefix('@').parse::<f64>() {
        let milliseconds = if number < MIN_UNIX_MILLISECONDS { number * 1000.0 } else { number };
        let milliseconds = milliseconds.is_finite().then(|| milliseconds.round() as i64)?;
        return Timestamp::from_millisecond(milliseconds).ok();
    }
    text.parse().ok().or_else(|| now.time_zone().to_timestamp(zone::reading(text, now)?).ok())
}

impl FromStr for Time {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        Self::parse(text, &ZonedDateTime::now())
    }
}

/// Writes a time in a form that is read again as the same time.
impl fmt::Display for Time {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self::Ago(ago) if ago.is_multiple_of(3_600_000) => write!(f, "{}h", ago / 3_600_000),
            Self::Ago(ago) if ago.is_multiple_of(60_000) => write!(f, "{}m", ago / 60_000),
            Self::Ago(ago) => write!(f, "{}s", ago as f64 / 1000.0),
            Self::Absolute(moment) => write!(f, "@{}", moment as f64 / 1000.0),
        }
    }
}

fn timestamp(moment: UnixMs) -> Timestamp {
    let milliseconds = moment.try_into().unwrap_or(i64::MAX);
    Timestamp::from_millisecond(milliseconds).unwrap_or(Timestamp::MAX)
}

fn local(moment: UnixMs) -> ZonedDateTime {
    timestamp(moment).to_zoned_datetime(jiff::tz::TimeZone::system())
}

/// The name that [`describe`] gives the local zone at a moment, and how many seconds that is ahead of UTC.
pub fn zone_at(moment: UnixMs) -> (String, i32) {
    let local = local(moment);
    (local.strftime("%Z").to_string(), local.offset().seconds())
}

pub fn rfc3339(moment: UnixMs) -> String {
    timestamp(moment).to_string()
}

fn show(moment: &ZonedDateTime) -> String {
    moment.strftime("%F %T %Z").to_string()
}

/// `2026-01-31 14:05:00 CET`, which [`Time`] reads again.
pub fn describe(moment: UnixMs) -> String {
    show(&local(moment))
}

/// Both ends have their date and zone, so that either means the same on any later day, anywhere.
pub fn describe_range(from: UnixMs, to: UnixMs) -> String {
    format!("{} to {}", describe(from), describe(to))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(text: &str) -> Result<Time, String> {
        Time::parse(text, &"2026-01-31T12:00:00+01:00[+01:00]".parse().unwrap())
    }

    #[test]
    fn every_documented_form_is_read() {
        let noon = 1_769_857_200_000;
        for (text, time) in [
            ("10m", Time::Ago(600_000)),
            ("10m ago", Time::Ago(600_000)),
            ("10 minutes ago", Time::Ago(600_000)),
            ("now", Time::Ago(0)),
            ("11:00", Time::Absolute(noon - 3_600_000)),
            ("9:00:30", Time::Absolute(noon - 3 * 3_600_000 + 30_000)),
            ("13:00", Time::Absolute(noon - 23 * 3_600_000)),
            ("2026-01-31 12:00", Time::Absolute(noon)),
            ("2026-01-31T11:00:00Z", Time::Absolute(noon)),
            ("@1769857200.5", Time::Absolute(noon + 500)),
            ("1769857200", Time::Absolute(noon)),
            ("1769857200500", Time::Absolute(noon + 500)),
            ("@1769857200500", Time::Absolute(noon + 500)),
            ("2026-01-31T11:00:00.500123Z", Time::Absolute(noon + 500)),
            ("2026-01-31 11:00:00 UTC", Time::Absolute(noon)),
            ("2026-01-31 12:00:00 +01:00", Time::Absolute(noon)),
            ("2026-01-31 20:00 Asia/Tokyo", Time::Absolute(noon)),
            ("10:00:00 UTC", Time::Absolute(noon - 3_600_000)),
        ] {
            assert_eq!(parse(text), Ok(time), "{text}");
        }
    }

    #[test]
    fn what_is_printed_in_any_zone_is_read_there_as_the_same_moment() {
        // The hour from 02:00 comes twice in Berlin on that day, and these are half past in each.
        let moments = ["2026-10-25T00:30:00Z", "2026-10-25T01:30:00Z", "2026-01-31T11:00:00Z"];
        for name in jiff::tz::db().available() {
            for moment in moments.map(|text| text.parse::<Timestamp>().unwrap()) {
                let zoned = moment.in_tz(name.as_str()).unwrap();
                let expected = Time::Absolute(moment.as_millisecond() as u64);
                assert_eq!(Time::parse(&show(&zoned), &zoned), Ok(expected), "{zoned}");
            }
        }
    }

    #[test]
    fn another_zones_abbreviation_is_read_unless_several_zones_use_it() {
        let noon = Ok(Time::Absolute(1_769_857_200_000));
        assert_eq!(parse("2026-01-31 20:00:00 JST"), noon);
        assert_eq!(parse("2026-01-31 16:45:00 +0545"), noon);
        assert!(parse("2026-01-31 19:00:00 CST").unwrap_err().contains("`CST` could make it"));
        assert!(parse("2026-01-31 19:00:00 XYZ").unwrap_err().contains("is not a time"));
    }

    #[test]
    fn every_length_of_time_that_is_printed_is_read() {
        for milliseconds in [0, 350, 42_000, 90_000, 3_900_000, 47 * 3_600_000, 51 * 3_600_000] {
            assert_eq!(parse(&crate::units::duration(milliseconds)), Ok(Time::Ago(milliseconds)));
        }
    }

    #[test]
    fn a_bare_number_is_refused_as_ambiguous() {
        assert!(parse("10").unwrap_err().contains("ambiguous"));
        for text in ["", "soon", "25:00", "@", "@-5", "@1e30", "@nan"] {
            assert!(parse(text).is_err(), "{text}");
        }
    }
}
