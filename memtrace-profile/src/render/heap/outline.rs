//! A scan in words. The terminal and the web page both show this, so they cannot disagree.

use std::cmp::Reverse;

use serde::Serialize;

use super::reach::{phrase, way};
use crate::analysis::scan::Scan;
use crate::render::names::short;
use crate::survey::heap::{Call, Group, Heap, Holding, Shape};
use crate::survey::reach::Holder;
use crate::text::printable;
use crate::time;
use crate::units::{bytes, counted, percent};

/// A stack is shown by this many of its calls.
const MAX_CALLS: usize = 3;
const MAX_STACKS: usize = 5;
/// A holder is listed if it has at least this fraction of the heap.
const MIN_HOLDER_SHARE: f64 = 0.001;

#[derive(Serialize)]
pub struct Outline {
    /// The answer in a sentence or two.
    pub(super) answer: String,
    pub(super) moment: String,
    pub(super) groups: Vec<Row>,
    pub(super) holders: Vec<Row>,
    pub(super) stacks: Vec<Row>,
}

#[derive(Default, Serialize)]
pub(super) struct Row {
    pub(super) bytes: String,
    pub(super) blocks: String,
    pub(super) size: String,
    pub(super) title: String,
    pub(super) details: Vec<String>,
    /// Whether it is a group within the structure above it.
    pub(super) is_part: bool,
}

impl Outline {
    /// The first `count` groups and holders. A structure counts as one.
    pub fn new(scan: &Scan, count: usize) -> Self {
        let holding = scan.heap.holding.as_ref();
        Self {
            answer: answer(scan),
            moment: format!("As of {}.", time::describe(scan.at_ms)),
            groups: groups(&scan.heap, count),
            holders: holding.map(|it| holders(it, count)).unwrap_or_default(),
            stacks: holding.map(|it| stacks(it, count)).unwrap_or_default(),
        }
    }
}

fn answer(Scan { subject, heap, .. }: &Scan) -> String {
    let Some(first) = heap.groups.first() else {
        return format!("{subject} has no blocks that memtrace can list.");
    };
    let allocators = printable(&heap.allocators.join(" and ")).into_owned();
    let total = format!(
        "{subject} has {} in {} of {allocators}.",
        bytes(heap.bytes),
        counted(heap.blocks, "block")
    );
    let Some(Holding { reach, has_verdict, .. }) = &heap.holding else {
        let share = percent(first.bytes as f64 / heap.bytes.max(1) as f64);
        let kind = first.type_name.as_deref().map_or_else(|| format!("{} B", first.size), short);
        return format!(
            "{total} The largest group, {} of {kind}, is {share} of that.",
            counted(first.blocks, "block")
        );
    };
    let lost = match reach.lost_bytes {
        _ if !has_verdict => "There is no verdict on what is lost.".to_owned(),
        0 => "No block was found lost.".to_owned(),
        lost => format!("{} is lost: nothing points to it.", bytes(lost)),
    };
    match reach.holders.first().filter(|it| it.bytes > reach.lost_bytes) {
        Some(Holder { name, bytes: held, sole_bytes, .. }) => {
            let shared =
                if *sole_bytes < held / 2 { ", most of which other holders reach too" } else { "" };
            format!(
                "{total} The largest holder is {}, with {}{shared}. {lost}",
                short(name),
                bytes(*held)
            )
        }
        None => format!("{total} {lost}"),
    }
}

fn groups(heap: &Heap, count: usize) -> Vec<Row> {
    let parts_of =
        |index: usize| heap.groups.iter().filter(move |it| it.structure == Some(index as u32));
    let alone = heap
        .groups
        .iter()
        .filter(|it| it.structure.is_none_or(|index| index as usize >= heap.structures.len()));
    let mut entries: Vec<(u64, Vec<&Group>, Option<u64>)> =
        alone.map(|it| (it.bytes, vec![it], None)).collect();
    entries.extend(
        heap.structures
            .iter()
            .enumerate()
            .map(|(index, it)| (it.bytes, parts_of(index).collect(), Some(it.count))),
    );
    entries.sort_by_key(|&(bytes, ..)| Reverse(bytes));
    let (mut rows, mut left) = (Vec::new(), (heap.bytes, heap.blocks));
    for (total, parts, structures) in entries.into_iter().take(count) {
        rows.extend(structures.map(|count| structure(total, count, &parts)));
        for group in parts {
            rows.push(Row { is_part: structures.is_some(), ..row(group) });
            left = (left.0.saturating_sub(group.bytes), left.1.saturating_sub(group.blocks));
        }
    }
    let title = "in smaller groups".to_owned();
    rows.extend((left.1 > 0).then(|| Row {
        bytes: bytes(left.0),
        blocks: left.1.to_string(),
        title,
        ..Row::default()
    }));
    rows
}

fn structure(total: u64, count: u64, parts: &[&Group]) -> Row {
    let each = |group: &Group| (group.blocks as f64 / count.max(1) as f64).round() as u64;
    let blocks = counted(parts.iter().map(|it| each(it)).fold(0, u64::saturating_add), "block");
    let library = parts.iter().find_map(|it| it.library.as_deref());
    let of = library.map(|name| format!(" of {}", printable(name))).unwrap_or_default();
    let title =
        format!("{count} structures{of}, each with {blocks} and {}:", bytes(total / count.max(1)));
    Row { bytes: bytes(total), title, ..Row::default() }
}

fn row(group: &Group) -> Row {
    let title = match (&group.type_name, group.shape) {
        (Some(name), _) => short(name),
        (None, Shape::Linked) => "linked to each other".to_owned(),
        (None, Shape::Pointers) => "with pointers".to_owned(),
        (None, Shape::Text) => "text".to_owned(),
        (None, Shape::Data | Shape::Object) => "data".to_owned(),
    };
    let library = group.library.as_deref().filter(|_| group.type_name.is_none());
    let library =
        library.map(|name| format!(", and addresses in {}", printable(name))).unwrap_or_default();
    let likeness = group.likeness.as_ref().map(|it| {
        format!("looks like the blocks that are allocated today by {}", stack(&it.calls))
    });
    Row {
        bytes: bytes(group.bytes),
        blocks: group.blocks.to_string(),
        size: format!("{} B", group.size),
        title: title + &library,
        details: group.reach.as_ref().map(phrase).into_iter().chain(likeness).collect(),
        is_part: false,
    }
}

/// The nearest call in the user's own code, with its line, and a few of its callers up to `main`.
fn stack(calls: &[Call]) -> String {
    let end = calls.iter().position(|call| call.is_origin).map_or(calls.len(), |it| it + 1);
    let start = calls.iter().position(|call| call.function == "main").unwrap_or(0);
    let mut shown = calls[start.min(end.saturating_sub(1))..end].iter().rev().take(MAX_CALLS);
    let first = shown.next().map(|Call { function, source, .. }| match source {
        Some(source) => format!("{} ({})", short(function), printable(source)),
        None => short(function),
    });
    first.into_iter().chain(shown.map(|it| short(&it.function))).collect::<Vec<_>>().join(" ← ")
}

fn holders(Holding { reach, has_verdict, .. }: &Holding, count: usize) -> Vec<Row> {
    let unknown = match has_verdict {
        true => "unknown: these changed during the scan",
        false => "unknown: no holder was found, and yet they may not be lost",
    };
    let mut all = vec![
        (reach.lost_bytes, reach.lost_blocks, "lost".to_owned(), None),
        (reach.unknown_bytes, reach.unknown_blocks, unknown.to_owned(), None),
    ];
    let mut left = (reach.held_bytes, reach.held_blocks);
    for holder in
        reach.holders.iter().take(count).filter(|it| reach.share_of(it.bytes) >= MIN_HOLDER_SHARE)
    {
        let shared = holder.bytes.saturating_sub(holder.sole_bytes);
        let remark = (shared > holder.bytes / 20)
            .then(|| format!("other holders also reach {} of that", bytes(shared)));
        all.push((holder.bytes, holder.blocks, way(holder), remark));
        left = (left.0.saturating_sub(holder.bytes), left.1.saturating_sub(holder.blocks));
    }
    all.sort_by_key(|&(bytes, ..)| Reverse(bytes));
    all.push((left.0, left.1, "smaller holders".to_owned(), None));
    let row = |(total, blocks, title, remark): (u64, u64, String, Option<String>)| Row {
        bytes: bytes(total),
        blocks: blocks.to_string(),
        title,
        details: remark.into_iter().collect(),
        ..Row::default()
    };
    all.into_iter().filter(|&(_, blocks, ..)| blocks > 0).map(row).collect()
}

fn stacks(holding: &Holding, count: usize) -> Vec<Row> {
    let rows = holding.stacks.iter().take(count.min(MAX_STACKS)).map(|it| Row {
        blocks: it.reach.blocks().to_string(),
        title: stack(&it.calls),
        details: vec![phrase(&it.reach)],
        ..Row::default()
    });
    rows.collect()
}
