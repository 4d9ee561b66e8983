//! The table that pprof's `top` prints.

use std::io::{self, Write};

use super::names;
use crate::analysis::top::Row;
use crate::profile::Profile;

pub fn write(profile: &Profile, rows: &[Row], out: &mut dyn Write) -> io::Result<()> {
    let (unit, total, mut sum) = (profile.metric.unit(), profile.total(), 0);
    let share = |value: u64| format!("{:.1}%", 100.0 * value as f64 / total as f64);
    let mut line = |[flat, flat_share, sum, cumulative, cumulative_share, name]: [&str; 6]| {
        writeln!(
            out,
            "{flat:>14} {flat_share:>6} {sum:>6} {cumulative:>14} {cumulative_share:>6}  {name}"
        )
    };
    line(["flat", "flat%", "sum%", "cum", "cum%", "name"])?;
    let names = names::all_short(rows.iter().map(|row| &*row.name));
    for (Row { flat, cumulative, .. }, name) in rows.iter().zip(names) {
        sum += flat;
        line([
            &unit.format(*flat),
            &share(*flat),
            &share(sum),
            &unit.format(*cumulative),
            &share(*cumulative),
            &name,
        ])?;
    }
    Ok(())
}
