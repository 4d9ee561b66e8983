//! Where the memory is, as a tree for a person or as JSON.

use std::io::{self, Write};

use serde_json::{Value, json};

use crate::analysis::explain::Explanation;
use crate::analysis::explain::Finding;
use crate::survey::{Kind, Part, Row, Subject, Usage};
use crate::text::printable;
use crate::time::{self, rfc3339};
use crate::trace::EndReason;
use crate::units::{bytes, counted, percent, signed_bytes};

/// A part with less than this share of the whole is shown without its own parts.
const MIN_OPEN_SHARE: f64 = 0.02;
/// Siblings past this many are summed up in one line.
const MAX_SIBLINGS: usize = 12;

/// One line of the tree.
struct Line {
    label: String,
    bytes: u64,
    change: Option<i64>,
    remarks: Vec<String>,
}

/// How much of the tree is shown.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Detail {
    Brief,
    /// Every part, and each census by arena and by size.
    Full,
}

/// A part, and the same part at the start of the window.
#[derive(Clone, Copy)]
struct Pair<'a> {
    now: &'a Part,
    before: Before<'a>,
}

#[derive(Clone, Copy)]
enum Before<'a> {
    /// No window was asked for, or the earlier survey did not look this deep.
    Unknown,
    Absent,
    Present(&'a Part),
}

impl<'a> Pair<'a> {
    fn root(explanation: &'a Explanation) -> Self {
        let before =
            explanation.before.as_ref().map_or(Before::Unknown, |(_, root)| Before::Present(root));
        Self { now: &explanation.root, before }
    }

    fn change(self) -> Option<i64> {
        match self.before {
            Before::Unknown => None,
            Before::Absent => Some(self.now.bytes as i64),
            Before::Present(before) => Some(self.now.bytes.wrapping_sub(before.bytes) as i64),
        }
    }

    fn parts(self) -> impl Iterator<Item = Self> {
        self.now.parts.iter().map(move |now| {
            let before = match self.before {
                Before::Present(outer) if outer.parts.is_empty() && outer.bytes > 0 => {
                    Before::Unknown
                }
                Before::Present(outer) => {
                    outer.counterpart(now).map_or(Before::Absent, Before::Present)
                }
                other => other,
            };
            Self { now, before }
        })
    }

    fn line(self, indent: &str) -> Line {
        let label = format!("{indent}{}", printable(&label(self.now)));
        Line { label, bytes: self.now.bytes, change: self.change(), remarks: remarks(self.now) }
    }
}

fn label(part: &Part) -> String {
    match (part.kind, part.pid, part.count) {
        (_, Some(pid), _) => format!("{} (pid {pid})", part.name),
        (Kind::Malloc, _, Some(arenas)) => {
            format!("{}, {})", part.name.trim_end_matches(')'), counted(arenas, "arena"))
        }
        (Kind::MallocInUse, ..) | (_, _, None) => part.name.clone(),
        (_, _, Some(count)) => format!("{} ({count})", part.name),
    }
}

fn remarks(part: &Part) -> Vec<String> {
    let is_leaf = part.parts.is_empty();
    let size =
        part.size_bytes.filter(|&size| is_leaf && size > part.bytes + part.bytes / 20 + (1 << 20));
    let remarks = [
        part.count.filter(|_| part.kind == Kind::MallocInUse).map(|count| counted(count, "block")),
        size.filter(|_| !matches!(part.kind, Kind::MallocFree | Kind::ThreadStacks)).map(|size| {
            match part.kind {
                Kind::SharedMemory => format!("the whole file takes {}", bytes(size)),
                _ => format!("{} allocated", bytes(size)),
            }
        }),
        part.returnable_bytes.map(|it| format!("{} can be given back", bytes(it))),
        part.traced_bytes.map(|it| format!("the trace has seen {} of it", bytes(it))),
        (is_leaf && part.reclaimable_bytes == part.bytes && part.bytes > 0)
            .then(|| "the kernel can reclaim it".to_owned()),
        (part.huge_bytes > 0).then(|| {
            format!("{} in huge pages", percent(part.huge_bytes as f64 / part.bytes.max(1) as f64))
        }),
        (part.swapped_bytes > 0).then(|| format!("{} more in swap", bytes(part.swapped_bytes))),
    ];
    remarks.into_iter().flatten().collect()
}

/// What stands beside a subject's root: its limit, and its working set.
fn standing(subject: &Subject, usage: Option<Usage>) -> Option<String> {
    let usage = usage?;
    let limit =
        usage.limit_bytes.map(|limit| format!(" of a {} limit", bytes(limit))).unwrap_or_default();
    let working_set = bytes(usage.working_set_bytes);
    Some(match subject.is_cgroup() {
        true => {
            format!("{limit}{}working set {working_set}", if limit.is_empty() { "" } else { "; " })
                .trim_start()
                .to_owned()
        }
        false => format!("its cgroup has {}{limit}; working set {working_set}", bytes(usage.bytes)),
    })
}

/// What is drawn before a part, and before each line below that part.
fn branch(is_last: bool) -> (&'static str, &'static str) {
    if is_last { ("└─ ", "   ") } else { ("├─ ", "│  ") }
}

fn add_parts(
    pair: Pair<'_>,
    indent: &str,
    min_open_bytes: u64,
    most: usize,
    lines: &mut Vec<Line>,
) {
    let is_minor = |pair: &Pair<'_>| {
        pair.now.held_bytes().max(pair.now.bytes) < min_open_bytes
            && pair.change().is_none_or(|it| it.unsigned_abs() < min_open_bytes)
    };
    let mut parts: Vec<Pair<'_>> = pair.parts().collect();
    // Of a list of files, only those that matter are named.
    let is_list = matches!(pair.now.kind, Kind::Files | Kind::SharedMemory);
    let shown = if is_list {
        parts.iter().rposition(|it| !is_minor(it)).map_or(0, |last| last + 1)
    } else {
        most
    };
    if shown == 0 {
        return;
    }
    let rest =
        if parts.len() > shown.saturating_add(1) { parts.split_off(shown) } else { Vec::new() };
    for (index, &part) in parts.iter().enumerate() {
        let (branch, below) = branch(index + 1 == parts.len() && rest.is_empty());
        lines.push(part.line(&format!("{indent}{branch}")));
        if !is_minor(&part) {
            add_parts(part, &format!("{indent}{below}"), min_open_bytes, most, lines);
        }
    }
    if !rest.is_empty() {
        lines.push(Line {
            label: format!("{indent}└─ {} more", rest.len()),
            bytes: rest.iter().map(|it| it.now.bytes).fold(0, u64::saturating_add),
            change: rest.iter().try_fold(0_i64, |sum, it| Some(sum.wrapping_add(it.change()?))),
            remarks: Vec::new(),
        });
    }
}

fn lines(explanation: &Explanation, detail: Detail) -> Vec<Line> {
    let root = Pair::root(explanation);
    let whole = root.now.bytes.max(root.now.held_bytes());
    let (min_open_bytes, most) = match detail {
        Detail::Brief => ((whole as f64 * MIN_OPEN_SHARE) as u64, MAX_SIBLINGS),
        Detail::Full => (0, usize::MAX),
    };
    let mut lines = vec![root.line("")];
    if let [(subject, usage)] = &explanation.subjects[..] {
        lines[0].remarks.splice(..0, standing(subject, *usage));
        add_parts(root, "", min_open_bytes, most, &mut lines);
        return lines;
    }
    for (index, (pair, (subject, usage))) in root.parts().zip(&explanation.subjects).enumerate() {
        let (branch, below) = branch(index + 1 == explanation.subjects.len());
        lines
            .push_mut(pair.line(branch))
            .remarks
            .splice(..0, standing(subject, *usage).filter(|_| subject.is_cgroup()));
        if pair.now.bytes >= 2 * min_open_bytes {
            add_parts(pair, below, 2 * min_open_bytes, most, &mut lines);
        }
    }
    lines
}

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

pub fn write_text(
    explanation: &Explanation,
    detail: Detail,
    out: &mut dyn Write,
) -> io::Result<()> {
    writeln!(out, "{}\n", headline(explanation))?;
    let lines = lines(explanation, detail);
    let width = lines
        .iter()
        .map(|line| line.label.chars().count())
        .filter(|&it| it <= 60)
        .max()
        .unwrap_or(0);
    for Line { label, bytes: size, change, remarks } in lines {
        let change = explanation
            .before
            .as_ref()
            .map(|_| format!(" {:>11}", change.map(signed_bytes).unwrap_or_default()));
        let line = format!(
            "{label:width$} {:>11}{}   {}",
            bytes(size),
            change.unwrap_or_default(),
            remarks.join("; ")
        );
        writeln!(out, "{}", line.trim_end())?;
    }
    if detail == Detail::Full {
        write_censuses(&explanation.root, out)?;
    }
    if explanation.findings.is_empty() {
        writeln!(out, "\nNo part stands out.")?;
    }
    explanation.findings.iter().try_for_each(|Finding { text, remedy, .. }| {
        writeln!(out, "\n{}\n{}", printable(text), printable(remedy))
    })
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

fn part_json(pair: Pair<'_>) -> Value {
    let mut value = json!(Part { parts: Vec::new(), ..pair.now.clone() });
    value["parts"] = pair.parts().map(part_json).collect();
    if let Some(change) = pair.change() {
        value["change_bytes"] = change.into();
    }
    value
}

fn add_subject(value: &mut Value, (subject, usage): &(Subject, Option<Usage>)) {
    value["limit_bytes"] = json!(usage.and_then(|usage| usage.limit_bytes));
    value["cgroup_bytes"] = json!(usage.map(|usage| usage.bytes));
    value["working_set_bytes"] = json!(usage.map(|usage| usage.working_set_bytes));
    value["subject"] = json!(subject);
}

pub fn json(explanation: &Explanation) -> Value {
    let mut root = part_json(Pair::root(explanation));
    root["limit_bytes"] = Value::Null;
    match &explanation.subjects[..] {
        [subject] => add_subject(&mut root, subject),
        subjects => subjects
            .iter()
            .enumerate()
            .for_each(|(index, it)| add_subject(&mut root["parts"][index], it)),
    }
    root["at"] = rfc3339(explanation.at_ms).into();
    root["since"] = json!(explanation.before.as_ref().map(|&(since, _)| rfc3339(since)));
    root["findings"] = json!(explanation.findings);
    root["notices"] = json!(explanation.notices);
    root
}
