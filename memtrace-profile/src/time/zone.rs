//! Reads a time that ends in the name of its zone, as memtrace prints it: `2026-01-31 14:05:00 CET`.

use std::collections::BTreeSet;

use jiff::fmt::temporal::DateTimeParser;
use jiff::tz::{self, TimeZone};
use jiff::{Timestamp, ZonedDateTime, civil};

/// What a clock in the zone of `now` showed: a date and a time, or only a time of day.
pub(super) fn reading(text: &str, now: &ZonedDateTime) -> Option<civil::DateTime> {
    text.parse().ok().or_else(|| {
        let padded = if text.find(':')? == 1 { format!("0{text}") } else { text.to_owned() };
        let today = now.date().to_datetime(padded.parse().ok()?);
        // History lies in the past: 23:50, typed after midnight, means yesterday.
        if today > now.datetime() { today.yesterday().ok() } else { Some(today) }
    })
}

/// Every moment that `clock` can mean in the zone called `name`.
///
/// That is an offset such as `+0545`, a name such as `Europe/Berlin`, or an abbreviation. An
/// abbreviation is the local zone's if that has used it. Otherwise the time was printed on another
/// machine, and all zones are asked, which may disagree: `CST` is used in Chicago and in China.
pub(super) fn moments(clock: &str, name: &str, now: &ZonedDateTime) -> BTreeSet<Timestamp> {
    let candidates = |zone: &TimeZone| {
        let reading = reading(clock, &now.with_time_zone(zone.clone()))?;
        // When clocks go back, an hour comes twice, and only its abbreviation tells the two apart.
        let ambiguous = zone.to_ambiguous_timestamp(reading);
        Some([ambiguous.earlier().ok()?, ambiguous.later().ok()?])
    };
    let abbreviated = |zone: &TimeZone| -> BTreeSet<Timestamp> {
        let is_so_called = |&moment: &Timestamp| {
            zone.to_offset_info(moment).abbreviation().eq_ignore_ascii_case(name)
        };
        candidates(zone).into_iter().flatten().filter(is_so_called).collect()
    };
    if name.eq_ignore_ascii_case("UTC") {
        return abbreviated(&TimeZone::UTC);
    }
    if name.starts_with(['+', '-']) || name.contains('/') {
        let zone = DateTimeParser::new().parse_time_zone(name).ok();
        return zone.as_ref().and_then(candidates).into_iter().flatten().collect();
    }
    let local = abbreviated(now.time_zone());
    if !local.is_empty() || reading(clock, now).is_none() {
        return local;
    }
    let zones = tz::db().available().filter_map(|name| tz::db().get(name.as_str()).ok());
    zones.flat_map(|zone| abbreviated(&zone)).collect()
}
