//! The parts that are worth showing, as the lines of a tree. The text, the picture and the web page all draw these.

use serde::Serialize;

use super::pair::Pair;
use crate::analysis::explain::Explanation;
use crate::profile::Metric;
use crate::survey::{Kind, Part, Subject, Usage};
use crate::text::printable;
use crate::units::{bytes, counted, percent};

/// A part with less than this share of the whole is shown without its own parts.
const MIN_OPEN_SHARE: f64 = 0.02;
/// Siblings past this many are summed up in one line.
const MAX_SIBLINGS: usize = 12;

/// One line of the tree.
#[derive(Serialize)]
pub struct Line {
    /// The strokes that tie it to its parent, such as `│  └─ `.
    pub(super) branches: String,
    pub(super) label: String,
    pub(super) kind: Kind,
    /// If the root's parts were laid end to end, this one would begin so many bytes in.
    pub(super) offset: u64,
    pub(super) bytes: u64,
    pub(super) change: Option<i64>,
    pub(super) remarks: Vec<String>,
    /// The metric that has stacks for this part, if one does.
    metric: Option<&'static str>,
}

impl Line {
    fn new(pair: Pair<'_>, branches: String, offset: u64) -> Self {
        let (part, change) = (pair.now(), pair.change());
        let label = printable(&label(part)).into_owned();
        Self {
            branches,
            label,
            kind: part.kind,
            offset,
            bytes: part.bytes,
            change,
            remarks: remarks(part),
            metric: metric(part).map(Metric::name),
        }
    }
}

/// How much of the tree is shown.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Detail {
    Brief,
    /// Every part, and each census by arena and by size.
    Full,
}

pub(super) fn label(part: &Part) -> String {
    match (part.kind, part.pid, part.count) {
        (_, Some(pid), _) => format!("{} (pid {pid})", part.name),
        (Kind::Malloc, _, Some(arenas)) => {
            format!("{}, {})", part.name.trim_end_matches(')'), counted(arenas, "arena"))
        }
        (Kind::MallocInUse, ..) | (_, _, None) => part.name.clone(),
        (_, _, Some(count)) => format!("{} ({count})", part.name),
    }
}

fn metric(part: &Part) -> Option<Metric> {
    let is_heap =
        matches!(part.kind, Kind::Malloc | Kind::MallocInUse | Kind::GoHeap | Kind::PythonArenas);
    let is_traced_mapping = part.kind == Kind::ThreadStacks || part.name == Part::TRACED_MAPPINGS;
    is_heap.then_some(Metric::InuseSpace).or(is_traced_mapping.then_some(Metric::MappedSpace))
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
                _ => format!("{} allocated, not all resident", bytes(size)),
            }
        }),
        part.returnable_bytes.map(|it| format!("{} can be given back", bytes(it))),
        part.traced_bytes.map(|it| format!("stacks for {}", bytes(it))),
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

/// Adds the lines below that of `pair`, which is the last of `lines`.
fn add_parts(
    pair: Pair<'_>,
    indent: &str,
    min_open_bytes: u64,
    most: usize,
    lines: &mut Vec<Line>,
) {
    let is_minor = |pair: &Pair<'_>| {
        pair.now().held_bytes().max(pair.now().bytes) < min_open_bytes
            && pair.change().is_none_or(|it| it.unsigned_abs() < min_open_bytes)
    };
    let mut parts: Vec<Pair<'_>> = pair.parts().collect();
    // Of a list of files, only those that matter are named.
    let is_list = matches!(pair.now().kind, Kind::Files | Kind::SharedMemory);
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
    let mut offset = lines.last().map_or(0, |line| line.offset);
    for (index, &part) in parts.iter().enumerate() {
        let (branch, below) = branch(index + 1 == parts.len() && rest.is_empty());
        lines.push(Line::new(part, format!("{indent}{branch}"), offset));
        offset = offset.saturating_add(part.now().bytes);
        if !is_minor(&part) {
            add_parts(part, &format!("{indent}{below}"), min_open_bytes, most, lines);
        }
    }
    if !rest.is_empty() {
        lines.push(Line {
            branches: format!("{indent}{}", branch(true).0),
            label: format!("{} more", rest.len()),
            kind: pair.now().kind,
            offset,
            bytes: rest.iter().map(|it| it.now().bytes).fold(0, u64::saturating_add),
            change: rest.iter().try_fold(0_i64, |sum, it| Some(sum.wrapping_add(it.change()?))),
            remarks: Vec::new(),
            metric: None,
        });
    }
}

pub fn lines(explanation: &Explanation, detail: Detail) -> Vec<Line> {
    let root = Pair::root(explanation);
    let whole = root.now().bytes.max(root.now().held_bytes());
    let (min_open_bytes, most) = match detail {
        Detail::Brief => ((whole as f64 * MIN_OPEN_SHARE) as u64, MAX_SIBLINGS),
        Detail::Full => (0, usize::MAX),
    };
    let mut lines = vec![Line::new(root, String::new(), 0)];
    if let [(subject, usage)] = &explanation.subjects[..] {
        lines[0].remarks.splice(..0, standing(subject, *usage));
        add_parts(root, "", min_open_bytes, most, &mut lines);
        return lines;
    }
    let mut offset = 0_u64;
    for (index, (pair, (subject, usage))) in root.parts().zip(&explanation.subjects).enumerate() {
        let (branch, below) = branch(index + 1 == explanation.subjects.len());
        lines
            .push_mut(Line::new(pair, branch.to_owned(), offset))
            .remarks
            .splice(..0, standing(subject, *usage).filter(|_| subject.is_cgroup()));
        offset = offset.saturating_add(pair.now().bytes);
        if pair.now().bytes >= 2 * min_open_bytes {
            add_parts(pair, below, 2 * min_open_bytes, most, &mut lines);
        }
    }
    lines
}
