//! A leak verdict in words. The terminal and the web page both show this, so they cannot disagree.

use serde::Serialize;

use super::{caption, heap, names};
use crate::analysis::explain::Finding;
use crate::analysis::interpreter;
use crate::analysis::leaks::{Account, Leaks, MIN_HISTORY_MS, Suspect, cleared};
use crate::profile::{Frame, TRUNCATED};
use crate::text::printable;
use crate::trace::TraceId;
use crate::units::{bytes, duration, percent, rate, signed_bytes};

/// The account lists this many parts, and none that has changed by less than this.
const MAX_PARTS: usize = 8;
const MIN_PART_BYTES: u64 = 64 << 10;

/// The native memory of these Java classes waits for a garbage collection, and may only look leaked until then.
const COLLECTED: [&str; 3] =
    ["java.nio.DirectByteBuffer.", "java.util.zip.Deflater.", "java.util.zip.Inflater."];

#[derive(Serialize)]
pub struct Verdict {
    /// The answer in one line.
    pub(super) answer: String,
    /// How much the memory has grown, and how much of that is explained.
    pub(super) growth: Option<String>,
    /// The change and the name of each part that has changed much.
    pub(super) parts: Vec<(String, String)>,
    /// The first suspects and findings, fastest first.
    pub(super) entries: Vec<Entry>,
    pub(super) unlisted: usize,
    pub(super) innocents: Option<String>,
    /// What the stacks that were judged cover, and how far their figures can be trusted.
    headline: String,
}

#[derive(Serialize)]
pub(super) struct Entry {
    pub(super) title: String,
    pub(super) figures: String,
    pub(super) history: Vec<u64>,
    pub(super) sentences: Vec<String>,
    /// A finding has no stack.
    pub(super) stack: Option<Stack>,
}

#[derive(Serialize)]
pub(super) struct Stack {
    trace: TraceId,
    metric: &'static str,
    /// The names that lead to the stack in a flamegraph, from its process on.
    path: Vec<String>,
    /// Innermost first.
    pub(super) calls: Vec<Call>,
}

#[derive(Serialize)]
pub(super) struct Call {
    pub(super) name: String,
    pub(super) source: Option<String>,
    is_origin: bool,
}

impl Verdict {
    /// The verdict with its first `count` entries.
    pub fn new(leaks: &Leaks, count: usize) -> Self {
        let suspects = leaks.suspects.iter().take(count);
        let suspects = suspects.map(|it| (it.bytes_per_second, Entry::of_suspect(it, leaks)));
        let findings = leaks.findings.iter().map(|it| (it.speed(), Entry::of_finding(it)));
        let mut entries: Vec<(f64, Entry)> = suspects.chain(findings).collect();
        entries.sort_by(|a, b| b.0.total_cmp(&a.0));
        // An account of a few seconds would say nothing.
        let account = Some(&leaks.account)
            .filter(|it| leaks.has_verdict || it.seconds * 1000 >= MIN_HISTORY_MS);
        Self {
            answer: answer(leaks),
            innocents: innocents(leaks),
            headline: headline(leaks),
            growth: account.map(|it| growth(it, leaks.is_narrowed)),
            parts: account.map(parts).unwrap_or_default(),
            entries: entries.into_iter().take(count).map(|(_, entry)| entry).collect(),
            unlisted: (leaks.suspects.len() + leaks.findings.len()).saturating_sub(count),
        }
    }
}

/// The total in a profile's headline could be taken for that of the verdict, so this says what it is.
pub fn headline(leaks: &Leaks) -> String {
    let profile = &leaks.profile;
    let has_others =
        leaks.suspects.iter().any(|it| it.metric().account() != profile.metric.account());
    let scope = if has_others { ", without the mappings" } else { "" };
    format!("Traced {}{scope}: {}", profile.title().to_lowercase(), caption::headline(profile))
}

fn answer(leaks: &Leaks) -> String {
    let finding_speed = leaks.findings.first().map(Finding::speed);
    let suspect = leaks.suspects.first().filter(|it| Some(it.bytes_per_second) >= finding_speed);
    let first = match (suspect, leaks.findings.first()) {
        (Some(suspect), _) => {
            let code = match (&suspect.pool, &suspect.origin) {
                (Some(pool), _) => pool.kind.to_owned(),
                (None, Some(origin)) if suspect.threads.is_some() => {
                    format!("threads started by {}", place(origin))
                }
                (None, Some(origin)) => place(origin),
                (None, None) => names::short(&suspect.function),
            };
            let (process, speed) = (process(suspect, leaks), rate(suspect.bytes_per_second));
            format!("Suspected leak in {process}: {speed} in {code}.")
        }
        (None, Some(finding)) => {
            format!("Growing: {}, by {}.", subject(finding), rate(finding.speed()))
        }
        (None, None) if !leaks.has_verdict => "No verdict.".to_owned(),
        (None, None) if leaks.has_gaps => {
            "No leak found where there is a verdict, but some of the memory has none.".to_owned()
        }
        (None, None) if leaks.is_still => "No leak found: nothing keeps growing.".to_owned(),
        (None, None) => {
            "No leak found: no stack that was judged keeps growing without freeing its old blocks."
                .to_owned()
        }
    };
    let is_spread = leaks.suspects.array_windows().any(|[one, other]| one.trace != other.trace);
    let place = if is_spread { ", in this and other processes" } else { "" };
    match (leaks.suspects.len() + leaks.findings.len()).saturating_sub(1) {
        0 => first,
        more => format!(
            "{first} With {more} more below{place}, the growth is {}.",
            rate(leaks.bytes_per_second)
        ),
    }
}

fn process(suspect: &Suspect, leaks: &Leaks) -> String {
    let trace = leaks.profile.traces.iter().find(|trace| trace.id == suspect.trace);
    trace.map_or_else(|| printable(&suspect.process).into(), ToString::to_string)
}

/// The sentence on the large holders that are no suspects, if there are any.
fn innocents(leaks: &Leaks) -> Option<String> {
    let holder =
        |(function, held): (String, u64)| format!("{} ({})", names::short(&function), bytes(held));
    let holders: Vec<String> = cleared(leaks).into_iter().map(holder).collect();
    (!holders.is_empty()).then(|| format!("Large, but not suspected: {}.", holders.join(", ")))
}

/// A function, with its file and line if those are known.
fn place(frame: &Frame) -> String {
    let source = frame.source().map(|source| format!(", at {source}")).unwrap_or_default();
    format!("{}{}", names::short(&frame.name()), printable(&source))
}

fn subject(finding: &Finding) -> String {
    let Finding { name, owner, .. } = finding;
    printable(&if owner.is_empty() { name.clone() } else { format!("{name} in {owner}") })
        .into_owned()
}

fn growth(account: &Account, is_narrowed: bool) -> String {
    let (time, change) =
        (duration(account.seconds.saturating_mul(1000)), account.bytes.unsigned_abs());
    let share = |bytes: u64| percent(bytes as f64 / change.max(1) as f64);
    let explained = match (account.explained_bytes, account.found_bytes) {
        (0, 0) => String::new(),
        (explained, 0) => format!(" The suspects explain {} of that.", share(explained)),
        (0, found) => format!(" The findings explain {} of that.", share(found)),
        (explained, found) => format!(
            " The suspects explain {} of that, and the findings {}.",
            share(explained),
            share(found)
        ),
    };
    let verb = if account.bytes < 0 { "shrunk" } else { "grown" };
    let scope = if is_narrowed { ", counting the stacks that you have left out" } else { "" };
    format!("In {time}, the memory has {verb} by {}{scope}.{explained}", bytes(change))
}

fn parts(account: &Account) -> Vec<(String, String)> {
    let fiftieths = account.parts.iter().map(|part| part.bytes.unsigned_abs() / 50);
    let least = fiftieths.fold(MIN_PART_BYTES, u64::max);
    let large = account.parts.iter().filter(|part| part.bytes.unsigned_abs() >= least);
    let cache = (account.cache_bytes >= least as i64).then_some((
        account.cache_bytes,
        "page cache, which the kernel can reclaim, and which does not count",
    ));
    let all = large.take(MAX_PARTS).map(|part| (part.bytes, &*part.name)).chain(cache);
    all.map(|(change, name)| (signed_bytes(change), printable(name).into_owned())).collect()
}

impl Entry {
    fn of_finding(finding: &Finding) -> Self {
        Self {
            title: subject(finding),
            figures: format!("{} more, growing by {}", bytes(finding.bytes), rate(finding.speed())),
            history: Vec::new(),
            sentences: [&finding.text, &finding.remedy].map(|it| printable(it).into_owned()).into(),
            stack: None,
        }
    }

    fn of_suspect(suspect: &Suspect, leaks: &Leaks) -> Self {
        let name = match (&suspect.pool, suspect.threads, &suspect.origin) {
            (Some(pool), ..) => pool.kind.to_owned(),
            (None, Some(_), Some(origin)) => {
                format!("threads started by {}", names::short(&origin.name()))
            }
            (None, ..) => names::short(&suspect.function),
        };
        let process = process(suspect, leaks);
        let spread = match suspect.stacks {
            0 | 1 => String::new(),
            stacks => format!(", through {stacks} stacks"),
        };
        let origin = suspect.origin.as_ref().filter(|_| suspect.pool.is_none());
        let limit = suspect.limit_bytes.zip(suspect.seconds_to_limit).map(|(limit, seconds)| {
            let time = duration(seconds.saturating_mul(1000).min(1 << 60));
            format!("At this rate the limit of {} is reached in {time}.", bytes(limit))
        });
        let sentences = [
            Some(printable(&suspect.evidence).into_owned()),
            suspect.reach.as_ref().map(heap::reach::of_samples),
            origin.map(|origin| format!("The nearest code of your own is {}.", place(origin))),
            limit,
            suspect.stack.iter().any(|name| COLLECTED.iter().any(|class| name.starts_with(class))).then(|| {
                format!("Java frees this when it collects the objects that own it. To rule out uncollected garbage, run `jcmd {} GC.run` and look again.", suspect.pid)
            }),
        ];
        Self {
            title: format!("{name} in {process}{spread}"),
            figures: format!(
                "{}, growing by {}",
                bytes(suspect.bytes),
                rate(suspect.bytes_per_second)
            ),
            history: suspect.history.clone(),
            sentences: sentences.into_iter().flatten().collect(),
            stack: Some(Stack::of(suspect, leaks.shows_interpreter)),
        }
    }
}

impl Stack {
    fn of(suspect: &Suspect, shows_interpreter: bool) -> Self {
        let mut shown: Vec<u32> = (0..suspect.frames.len() as u32).collect();
        if !shows_interpreter {
            interpreter::fold_stack(&mut shown, &suspect.frames);
        }
        let frames = || shown.iter().map(|&index| &suspect.frames[index as usize]);
        let cut = suspect.stack.first().filter(|name| *name == TRUNCATED);
        let start = std::iter::once(&suspect.process).chain(cut).cloned();
        let call = |frame: &Frame| Call {
            name: names::short(&frame.name()),
            source: frame.source().map(|it| printable(&it).into_owned()),
            is_origin: suspect.origin.as_ref() == Some(frame),
        };
        Self {
            trace: suspect.trace,
            metric: suspect.metric().name(),
            path: start.chain(frames().map(|frame| frame.name().into_owned())).collect(),
            calls: frames().rev().map(call).collect(),
        }
    }
}
