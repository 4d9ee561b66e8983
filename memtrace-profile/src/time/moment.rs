//! Moments in history: how they are typed, and how they are shown.

use std::str::FromStr;

use jiff::{Timestamp, ZonedDateTime, civil};

use crate::units::parse_duration;

/// Milliseconds since the Unix epoch.
pub type UnixMs = u64;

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
        if text.parse::<f64>().is_ok() {
            return Err(format!(
                "`{text}` is ambiguous: write {text}s or {text}m for a time ago, or @{text} for Unix seconds"
            ));
        }
        if text == "now" {
            return Ok(Self::Ago(0));
        }
        if let Ok(duration) = parse_duration(text.strip_suffix("ago").unwrap_or(text)) {
            return Ok(Self::Ago(duration.as_millis() as u64));
        }
        absolute(text, now).map(Self::Absolute).ok_or_else(|| {
            format!(
                "`{text}` is not a time. Try 10m, 1h30m, 14:05, 2026-01-31T14:05:00Z or @1769868300"
            )
        })
    }
}

fn absolute(text: &str, now: &ZonedDateTime) -> Option<UnixMs> {
    let timestamp = if let Some(seconds) = text.strip_prefix('@') {
        let seconds = seconds.parse::<f64>().ok().filter(|seconds| seconds.is_finite())?;
        Timestamp::from_millisecond((seconds * 1000.0).round() as i64).ok()?
    } else if let Ok(timestamp) = text.parse::<Timestamp>() {
        timestamp
    } else if let Ok(local) = text.parse::<civil::DateTime>() {
        local.to_zoned_datetime(now.time_zone().clone()).ok()?.timestamp()
    } else {
        let padded = if text.find(':')? == 1 { format!("0{text}") } else { text.to_owned() };
        let today = now.with().time(padded.parse().ok()?).build().ok()?;
        // History lies in the past: 23:50, typed after midnight, means yesterday.
        if today > *now { today.yesterday().ok()? } else { today }.timestamp()
    };
    timestamp.as_millisecond().try_into().ok()
}

impl FromStr for Time {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        Self::parse(text, &ZonedDateTime::now())
    }
}

fn timestamp(moment: UnixMs) -> Timestamp {
    let milliseconds = moment.try_into().unwrap_or(i64::MAX);
    Timestamp::from_millisecond(milliseconds).unwrap_or(Timestamp::MAX)
}

fn local(moment: UnixMs) -> ZonedDateTime {
    timestamp(moment).to_zoned_datetime(jiff::tz::TimeZone::system())
}

pub fn rfc3339(moment: UnixMs) -> String {
    timestamp(moment).to_string()
}

/// `2026-01-31 14:05:00 CET`
pub fn describe(moment: UnixMs) -> String {
    local(moment).strftime("%F %T %Z").to_string()
}

/// `2026-01-31 14:05:00 to 14:15:00 CET`
pub fn describe_range(from: UnixMs, to: UnixMs) -> String {
    let (from, to) = (local(from), local(to));
    let format = if from.date() == to.date() { "%T %Z" } else { "%F %T %Z" };
    format!("{} to {}", from.strftime("%F %T"), to.strftime(format))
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
        ] {
            assert_eq!(parse(text), Ok(time), "{text}");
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
