//! A difference between two profiles, as a table or a flamegraph.

use std::cmp::Ordering;
use std::io::{self, Write};

use inferno::flamegraph::color::Color;

use super::{caption, flame, folded, names};
use crate::analysis::diff::{Diff, Row};
use crate::profile::Profile;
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
    let names = names::all_short(rows.iter().map(|row| &*row.name));
    rows.iter().zip(names).try_for_each(|(row, name)| {
        let [flat, cumulative] =
            [row.flat_change, row.cumulative_change].map(|change| unit.format_change(change));
        line([&flat, &cumulative, &unit.format(row.before), &unit.format(row.after), &name])
    })
}

/// A frame is as wide as the stacks under it have changed, whichever way. Red has grown, and blue has shrunk.
///
/// inferno's own differential mode is of no use here. It takes the widths of the later profile, which hides
/// what has been freed, and gives a caller none of the change of its callees.
pub fn write_flame(diff: &Diff, out: &mut dyn Write) -> io::Result<()> {
    let ([before, after], unit) = (diff.trees(), diff.later.metric.unit());
    let change = |node: usize| after.value[node].wrapping_sub(before.value[node]) as i64;
    let mut widths = vec![0_u64; after.value.len()];
    for node in (0..widths.len()).rev() {
        let own = after.children(node).fold(change(node), |own, it| own.wrapping_sub(change(it)));
        widths[node] =
            after.children(node).fold(own.unsigned_abs(), |sum, it| sum.saturating_add(widths[it]));
    }
    let title = diff.later.title();
    if widths.iter().all(|&width| width == 0) {
        return flame::write_lines(&[format!("{title}: nothing has changed"), headline(diff)], out);
    }
    let look = |node: usize| {
        let name = folded::frame_name(&after.labels[after.label[node]].0);
        let [from, to] = [&before, &after].map(|side| unit.format(side.value[node]));
        let label = format!("{name} [{}: {from} → {to}]", unit.format_change(change(node)));
        (label, color(change(node), widths[0]))
    };
    let mut options = flame::options(&diff.later, headline(diff));
    options.title =
        format!("{title}: red has grown, blue has shrunk, and width is the size of the change");
    options.count_name += " of change";
    flame::draw(options, &after, &widths, look, out)
}

/// The larger a frame's change is beside the `whole`, the deeper its colour.
fn color(change: i64, whole: u64) -> Color {
    let pale = 200 - (90.0 * (change.unsigned_abs() as f64 / whole as f64).sqrt()) as u8;
    match change.cmp(&0) {
        Ordering::Greater => Color { r: 250, g: pale, b: pale },
        Ordering::Less => Color { r: pale, g: pale + 25, b: 250 },
        Ordering::Equal => flame::GREY,
    }
}
