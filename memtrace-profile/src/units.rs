//! Sizes and durations, as people type them and as they like to read them.

use std::time::Duration;

use jiff::{SignedDuration, Span, SpanRelativeTo};

/// Parses `4096`, `512k` and `512KiB` (binary) or `1.5 MB` (decimal).
pub fn parse_size(text: &str) -> Result<u64, String> {
    let text = text.trim();
    let (number, unit) = text.split_at(text.find(char::is_alphabetic).unwrap_or(text.len()));
    let scale = |unit: &str| -> Option<f64> {
        let Some(power) = "kmgt".find(unit.chars().next().unwrap_or('b')) else {
            return matches!(unit, "" | "b").then_some(1.0);
        };
        let base: f64 = match &unit[1..] {
            "" | "i" | "ib" => 1024.0,
            "b" => 1000.0,
            _ => return None,
        };
        Some(base.powi(power as i32 + 1))
    };
    let bytes = number.trim().parse::<f64>().ok().zip(scale(&unit.to_lowercase()));
    bytes
        .map(|(number, scale)| number * scale)
        .filter(|bytes| (0.0..i64::MAX as f64).contains(bytes))
        .map(|bytes| bytes.round() as u64)
        .ok_or_else(|| format!("`{text}` is not a size. Try 4096, 512k, 512KiB or 1 MB"))
}

/// Parses `10m`, `1h30m`, `0.5h`, `2d` or `10 minutes`.
pub fn parse_duration(text: &str) -> Result<Duration, String> {
    let text = text.trim();
    if text.parse::<f64>().is_ok() {
        return Err(format!("`{text}` needs a unit: {text}s, {text}m or {text}h"));
    }
    // `14:05:30` would parse, and is a time of day.
    let span = text.parse::<Span>().ok().filter(|_| !text.contains(':'));
    span.and_then(|span| span.to_duration(SpanRelativeTo::days_are_24_hours()).ok())
        .and_then(|duration: SignedDuration| Duration::try_from(duration).ok())
        .ok_or_else(|| format!("`{text}` is not a length of time. Try 30s, 10m, 1h30m or 2d"))
}

/// Bytes a second, from `10MiB/h`, `1k/5m`, or a size alone.
pub fn parse_rate(text: &str) -> Result<f64, String> {
    let (size, time) = text.split_once('/').unwrap_or((text, "s"));
    let count = if time.trim_start().starts_with(char::is_alphabetic) { "1" } else { "" };
    match (parse_size(size), parse_duration(&format!("{count}{}", time.trim()))) {
        (Ok(size), Ok(time)) if !time.is_zero() => Ok(size as f64 / time.as_secs_f64()),
        _ => Err(format!("`{text}` is not a rate. Try 1KiB/s, 10MB/min or 1GiB/h")),
    }
}

/// For the shortest time in which it comes to a good many bytes.
pub fn rate(bytes_per_second: f64) -> String {
    let (seconds, unit) = if bytes_per_second < 100.0 { (3600.0, "h") } else { (1.0, "s") };
    format!("{}/{unit}", bytes((bytes_per_second * seconds) as u64))
}

pub fn bytes(count: u64) -> String {
    let mut value = count as f64;
    for unit in ["B", "KiB", "MiB", "GiB"] {
        if value < 1023.95 {
            return format!("{value:.*} {unit}", usize::from(unit != "B"));
        }
        value /= 1024.0;
    }
    format!("{value:.1} TiB")
}

pub fn signed_bytes(count: i64) -> String {
    format!("{}{}", if count < 0 { '-' } else { '+' }, bytes(count.unsigned_abs()))
}

/// `1 block`, `2 blocks`.
pub fn counted(count: u64, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

/// The two largest units: `1h5m`, `42s`, `350ms`.
pub fn duration(milliseconds: u64) -> String {
    let pair = |large: u64, unit: &str, small: u64, subunit: &str| match small {
        0 => format!("{large}{unit}"),
        _ => format!("{large}{unit}{small}{subunit}"),
    };
    match (milliseconds + 500) / 1000 {
        _ if milliseconds < 1000 => format!("{milliseconds}ms"),
        seconds @ ..60 => format!("{seconds}s"),
        seconds @ ..3600 => pair(seconds / 60, "m", seconds % 60, "s"),
        seconds @ ..172_800 => pair(seconds / 3600, "h", seconds / 60 % 60, "m"),
        seconds => pair(seconds / 86_400, "d", seconds / 3600 % 24, "h"),
    }
}

/// A share of one, with as many digits as mean something.
pub fn percent(share: f64) -> String {
    format!("{:.*}%", usize::from(share < 0.0995), share * 100.0)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_are_binary_unless_they_end_in_a_plain_b() {
        for (text, size) in [
            ("4096", 4096),
            ("512k", 524_288),
            ("512KiB", 524_288),
            ("512Mi", 512 << 20),
            ("1 MB", 1_000_000),
            ("1.5gb", 1_500_000_000),
            ("10 B", 10),
        ] {
            assert_eq!(parse_size(text), Ok(size), "{text}");
        }
        for text in ["", "k", "-1k", "1x", "1kx", "1é", "1e99", "99999999999T"] {
            assert!(parse_size(text).is_err(), "{text}");
        }
    }

    #[test]
    fn durations_need_a_unit() {
        for (text, seconds) in
            [("10m", 600), ("1h30m", 5400), ("0.5h", 1800), ("10 minutes", 600), ("2d", 172_800)]
        {
            assert_eq!(parse_duration(text), Ok(Duration::from_secs(seconds)), "{text}");
        }
        assert!(parse_duration("10").unwrap_err().contains("10s, 10m or 10h"));
        assert!(parse_duration("-5m").is_err());
    }

    #[test]
    fn figures_are_short() {
        assert_eq!([bytes(1023), bytes(1536), bytes(1_048_570)], ["1023 B", "1.5 KiB", "1.0 MiB"]);
        assert_eq!(
            [duration(350), duration(600_000), duration(3_900_000)],
            ["350ms", "10m", "1h5m"]
        );
        assert_eq!([percent(0.0123), percent(0.5)], ["1.2%", "50%"]);
    }
}
