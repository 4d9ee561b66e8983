//! A difference between two profiles, as a table or a flamegraph.

use std::collections::BTreeMap;
use std::io::{self, Write};

use inferno::flamegraph;

use super::{caption, flame, folded};
use crate::analysis::diff::{Diff, Row};
use crate::profile::Profile;
use crate::text::printable;
use crate::time::{self, start_of};

/// One line: the two sides, and the change.
pub fn headline(diff: &Diff) -> String {
    let side = |profile: &Profile| {
        format!(
            "{} at {}",
            caption::processes(&profile.traces),
            time::describe(start_of(profile.window.at))
        )
    };
    let is_exact = diff.later.is_exact() && (diff.base.is_exact() || diff.base.samples.is_empty());
    let accuracy = match (is_exact, diff.later.is_blind() || diff.base.is_blind()) {
        (true, false) => "exact",
        (true, true) => "incomplete",
        (false, false) => "estimated",
        (false, true) => "estimated, incomplete",
    };
    let change = diff.later.metric.unit().format_change(diff.change());
    format!("{} → {} · {change}, {accuracy}", side(&diff.base), side(&diff.later))
}

pub fn write_table(diff: &Diff, rows: &[Row], out: &mut dyn Write) -> io::Result<()> {
    let unit = diff.later.metric.unit();
    let mut line = |[flat, cumulative, before, after, name]: [&str; 5]| {
        writeln!(out, "{flat:>14} {cumulative:>14} {before:>14} {after:>14}  {name}")
    };
    line(["flat", "cum", "before", "after", "name"])?;
    rows.iter().try_for_each(|row| {
        let [flat, cumulative] =
            [row.flat_change, row.cumulative_change].map(|change| unit.format_change(change));
        line([
            &flat,
            &cumulative,
            &unit.format(row.before),
            &unit.format(row.after),
            &printable(&row.name),
        ])
    })
}

/// Widths are those of the later profile. Red has grown, and blue has shrunk.
pub fn write_flame(diff: &Diff, out: &mut dyn Write) -> io::Result<()> {
    if diff.later.samples.is_empty() {
        return flame::write_empty(&diff.later, out);
    }
    let mut stacks: BTreeMap<String, [u64; 2]> = BTreeMap::new();
    // Two builds may have two names, so one root serves for all.
    let root = diff.later.traces.first().map_or("", |trace| &trace.name);
    for (side, profile) in [&diff.base, &diff.later].into_iter().enumerate() {
        for (stack, value) in folded::sums(profile, |_| root) {
            stacks.entry(stack).or_default()[side] = value;
        }
    }
    let lines: Vec<String> = stacks
        .into_iter()
        .map(|(stack, [before, after])| format!("{stack} {before} {after}"))
        .collect();
    let mut options = flame::options(&diff.later, headline(diff));
    options.title += ": red has grown, blue has shrunk";
    flamegraph::from_lines(&mut options, lines.iter().map(String::as_str), out)
}
