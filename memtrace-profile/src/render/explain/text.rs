//! An explanation for a terminal.

use std::io::{self, Write};

use super::outline::{Detail, Line, label, lines};
use crate::analysis::explain::{Explanation, Finding};
use crate::survey::{Kind, Part, Row};
use crate::text::printable;
use crate::time;
use crate::trace::EndReason;
use crate::units::{bytes, signed_bytes};

/// The answer where there is no finding.
pub const ALL_CLEAR: &str = "No part stands out. Parts under 8 MiB are too small to be judged.";
/// A label that is longer than this pushes its own figures aside, and not those of the other lines.
const MAX_ALIGNED_CHARS: usize = 60;

/// Says when the survey was taken, and how its subjects ended.
pub fn headline(explanation: &Explanation) -> String {
    let mut text = match &explanation.before {
        Some((since, _)) => {
            format!("Changes from {}.", time::describe_range(*since, explanation.at_ms))
        }
        None => format!("As of {}.", time::describe(explanation.at_ms)),
    };
    for (subject, _) in &explanation.subjects {
        match subject.end.filter(|end| end.reason == EndReason::OomKilled) {
            Some(end) if subject.is_cgroup() => {
                text += &format!(
                    " The OOM killer struck in {subject} at {}.",
                    time::describe(end.at_ms)
                )
            }
            Some(end) => {
                text += &format!(" {subject} was OOM-killed at {}.", time::describe(end.at_ms))
            }
            None => {}
        }
    }
    text
}

/// Writes the largest finding, which is the answer, then the tree, and then the other findings.
pub fn write_text(
    explanation: &Explanation,
    detail: Detail,
    out: &mut dyn Write,
) -> io::Result<()> {
    let mut findings = (explanation.findings.iter())
        .map(|Finding { text, remedy, .. }| format!("{}\n{}", printable(text), printable(remedy)));
    // Among several subjects the answer is their ranking, and a finding about one of them would pass for it.
    if explanation.subjects.len() <= 1 {
        writeln!(out, "{}\n", findings.next().unwrap_or_else(|| ALL_CLEAR.to_owned()))?;
    }
    writeln!(out, "{}\n", headline(explanation))?;
    let lines = lines(explanation, detail);
    let lengths = lines.iter().map(|it| it.branches.chars().count() + it.label.chars().count());
    let width = lengths.filter(|&it| it <= MAX_ALIGNED_CHARS).max().unwrap_or(0);
    for Line { branches, label, bytes: size, change, remarks, .. } in lines {
        let change = explanation
            .before
            .as_ref()
            .map(|_| format!(" {:>11}", change.map(signed_bytes).unwrap_or_default()));
        let line = format!(
            "{:width$} {:>11}{}   {}",
            branches + &label,
            bytes(size),
            change.unwrap_or_default(),
            remarks.join("; ")
        );
        writeln!(out, "{}", line.trim_end())?;
    }
    if detail == Detail::Full {
        write_censuses(&explanation.root, out)?;
    }
    findings.try_for_each(|finding| writeln!(out, "\n{finding}"))
}

fn write_censuses(root: &Part, out: &mut dyn Write) -> io::Result<()> {
    for process in root.all().filter(|part| part.kind == Kind::Process) {
        for heap in &process.parts {
            for (title, rows) in
                [("ARENA", &heap.arenas), ("SIZE", &heap.sizes), ("POOL", &heap.pools)]
            {
                if !rows.is_empty() {
                    writeln!(out, "\n{} in {}", printable(&heap.name), printable(&label(process)))?;
                    writeln!(
                        out,
                        "{title:24} {:>12} {:>11} {:>11} {:>11}",
                        "COUNT", "IN USE", "FREE", "RETURNABLE"
                    )?;
                }
                for Row { name, blocks, in_use_bytes, free_bytes, returnable_bytes } in rows {
                    let [used, free, returnable] =
                        [in_use_bytes, free_bytes, returnable_bytes].map(|&it| bytes(it));
                    writeln!(
                        out,
                        "{:24} {blocks:>12} {used:>11} {free:>11} {returnable:>11}",
                        printable(name)
                    )?;
                }
            }
        }
    }
    Ok(())
}
