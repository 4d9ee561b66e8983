//! What a reader should know beside a report's figures.
//!
//! Scripts match the wording of these sentences in JSON, so it must not change. A person gets the ones that
//! may change what to do next, and the others gathered into one line.

use std::collections::BTreeMap;

use serde::Serialize;

use crate::analysis::leaks::origin_of;
use crate::profile::{Frame, Metric, Profile};
use crate::record::{CodeKind, Cut};
use crate::text::printable;
use crate::time::{self, start_of};
use crate::trace::{EndReason, Loss, Losses, Point, Summary, Trace};
use crate::units;

/// With more traces than this, their notices are counted and not listed.
const MAX_LISTED: usize = 3;
/// Stacks that are truncated or have no names are a minor matter while they hold less than this share of the total.
const MINOR_SHARE: f64 = 0.05;
/// Only so many of the largest stacks are searched for frames without names.
const MAX_EXAMINED: usize = 200;
/// Mappings that have grown by less than this are not worth a look.
const MIN_MAPPED_BYTES: u64 = 8 << 20;
/// Samples that lie further apart than this many bytes may be too few for a useful margin.
const ROUGH_INTERVAL: u64 = 1 << 20;

/// The notices that leave nothing for the reader to do: a phrase of each, and its gist. They are told by their
/// words because a store keeps them as sentences.
const MINOR: [(&str, &str); 13] = [
    (" were not traced", "the trace began late"),
    ("The trace goes on through the gate", "the process was patched with the gate"),
    ("The trace uses the gate", "the process was patched with the gate"),
    ("seen through the gate, a sampler", "the process was patched with the gate"),
    ("blocks from before the gate", "older blocks are estimated"),
    ("another memtrace has put a gate", "the gate is shared"),
    ("Its heap is sampled less often", "sampling was reduced"),
    ("Its mapping calls are sampled", "sampling was reduced"),
    ("It gets fewer CPU samples", "sampling was reduced"),
    ("Go's heap comes from its own profile", "Go's heap comes from its own profile"),
    ("what is trivial beside the growth", "trivial growth is not listed"),
    ("which is too little to judge yet", "some growth is too small to judge yet"),
    ("is from a census", "malloc's parts are from an earlier census"),
];

struct Note {
    sentence: String,
    /// What the sentence means for the figures, where a newcomer could not tell.
    meaning: &'static str,
    /// A few words that stand for the sentence if it is minor.
    gist: Option<String>,
}

impl Note {
    fn new(sentence: &str, gist: Option<&str>) -> Self {
        Self {
            sentence: printable(sentence).into_owned(),
            meaning: "",
            gist: gist.map(str::to_owned),
        }
    }

    /// The first few of some sentences, each with its gist if it is minor, and a count of the rest.
    fn first_few(notes: &[(Option<&str>, String)]) -> Vec<Self> {
        let (first, rest) = notes.split_at(notes.len().min(MAX_LISTED));
        let count = rest.first().map(|&(gist, _)| Self {
            meaning: "`memtrace status` has the notes of each process",
            ..Self::new(&format!("and {} more like that", rest.len()), gist)
        });
        first.iter().map(|(gist, sentence)| Self::new(sentence, *gist)).chain(count).collect()
    }
}

/// The notes of one report, in order.
#[derive(Default)]
pub struct Notes {
    for_scripts: Vec<String>,
    for_people: Vec<Note>,
}

/// The notes as a person gets them.
#[derive(Default, Serialize)]
pub struct Sorted {
    /// These may change what the reader should do.
    pub important: Vec<String>,
    pub minor: Vec<String>,
    /// All the minor ones in a few words each.
    pub gist: String,
}

impl Notes {
    /// The notes of an analysis, such as `leaks` or `explain`.
    pub fn from_sentences(sentences: &[String]) -> Self {
        let mut notes = Self::default();
        for sentence in sentences {
            notes.add(sentence, minor_gist(sentence));
        }
        notes
    }

    pub fn of(profile: &Profile) -> Self {
        Self::default().and_those_of(profile)
    }

    #[must_use]
    pub fn and_those_of(mut self, profile: &Profile) -> Self {
        if let Some(losses) = losses(&profile.losses) {
            self.add(&losses, None).meaning = "memtrace could not record these events, so the figures may be wrong by what they allocated or freed";
        }
        self.add_cuts(profile);
        self.add_method(profile);
        self.add_missing_names(profile);
        let traces = || profile.traces.iter();
        // Only the first few are listed, so those of a blind trace come first.
        let (blind, others): (Vec<_>, Vec<_>) = traces().partition(|trace| trace.blind);
        let own = (blind.into_iter().chain(others))
            .flat_map(|trace| trace.notices.iter().map(move |notice| format!("{trace}: {notice}")));
        self.add_some(own.map(|sentence| (minor_gist(&sentence), sentence)).collect());
        self.add_some(traces().filter_map(|trace| ending(trace, profile)).collect());
        self.add_some(profile.notices.iter().map(|it| (minor_gist(it), it.clone())).collect());
        let unseen: u64 = traces().map(|trace| trace.resident_at_attach).sum();
        if unseen > 0 && profile.metric != Metric::Cpu {
            let unseen = units::bytes(unseen);
            let has_go = traces().any(|it| it.has_allocator(Trace::GO));
            let exception = if has_go { ", outside of Go's own profile" } else { "" };
            self.add(
                &format!("only what was allocated while tracing is shown{exception}; {unseen} was resident before"),
                Some(&format!("{unseen} was resident before tracing began, which `memtrace heap` looks into")),
            );
        }
        self
    }

    /// Every note, in the words that JSON and pprof have.
    pub fn sentences(&self) -> Vec<String> {
        self.for_scripts.clone()
    }

    pub fn sorted(self) -> Sorted {
        let (mut sorted, mut gists) = (Sorted::default(), Vec::new());
        for Note { sentence, meaning, gist } in self.for_people {
            let text = if meaning.is_empty() { sentence } else { format!("{sentence}. {meaning}") };
            match gist {
                None => sorted.important.push(text),
                Some(gist) => {
                    sorted.minor.push(text);
                    gists.extend((!gists.contains(&gist)).then_some(gist));
                }
            }
        }
        Sorted { gist: gists.join("; "), ..sorted }
    }

    fn add(&mut self, sentence: &str, gist: Option<&str>) -> &mut Note {
        let note = self.for_people.push_mut(Note::new(sentence, gist));
        self.for_scripts.push(note.sentence.clone());
        note
    }

    /// Warns the reader of a profile of the heap if its processes have grown mostly by mappings.
    pub fn point_to_mappings(&mut self, profile: &Profile, summaries: &[Summary]) {
        let is_covered = |it: &&Summary| {
            profile.traces.binary_search_by_key(&it.trace.id, |trace| trace.id).is_ok()
        };
        let beside_heap = |Summary { trace, totals: Point { levels, .. } }: &Summary| {
            let growth = levels.anonymous_bytes.saturating_sub(trace.anonymous_at_attach);
            growth.saturating_sub(levels.heap_bytes).min(levels.mapped_bytes)
        };
        let mapped =
            summaries.iter().filter(is_covered).map(beside_heap).fold(0, u64::saturating_add);
        if mapped > profile.total().max(MIN_MAPPED_BYTES) {
            let size = units::bytes(mapped);
            self.advise(&format!("this shows only the heap, and about {size} more may be in mappings. See those with --metric mapped_space"), None);
        }
    }

    /// Adds a note that only a person gets.
    pub fn advise(&mut self, sentence: &str, gist: Option<&str>) {
        self.for_people.push(Note::new(sentence, gist));
    }

    fn add_some(&mut self, mut notes: Vec<(Option<&str>, String)>) {
        self.for_scripts.extend(Note::first_few(&notes).into_iter().map(|note| note.sentence));
        // For a person, a minor note must not take the place of an important one.
        notes.sort_by_key(|(gist, _)| gist.is_some());
        self.for_people.extend(Note::first_few(&notes));
    }

    /// Says how the figures were got, where that was not by counting every call.
    fn add_method(&mut self, profile: &Profile) {
        if profile.metric == Metric::Cpu && profile.samples.is_empty() {
            self.add("there are no CPU samples: it was idle, or traced with --cpu-hz 0", None);
        }
        if profile.in_bursts && profile.metric.is_outstanding() {
            self.add(
                "these are survivors of bursts: blocks that outlived the burst that saw them. Frees between \
                 bursts were not watched, so this shows what is long-lived, and proves no leak",
                None,
            )
            .meaning = "A burst is a short spell of tracing, which memtrace falls back on when tracing all the time costs too much";
        }
        if profile.sample_interval != 0 {
            let interval = units::bytes(profile.sample_interval);
            let what =
                if profile.metric == Metric::MappedSpace { "mappings" } else { "allocations" };
            let is_rough = profile.sample_interval > ROUGH_INTERVAL
                && profile.margin() > Some(profile.total() / 2);
            let gist = (!is_rough).then(|| format!("{what} were sampled"));
            let note = self.add(
                &format!("{what} were sampled, at most {interval} apart on average"),
                gist.as_deref(),
            );
            if is_rough {
                note.meaning = "That is the widest gap in any part of this window, and it makes the margin wide. Leave that \
                     time out with --since, or trace with a higher --max-overhead or a smaller --sample";
            }
        }
        if profile.metric == Metric::MappedSpace {
            let gist = "mappings count address space, resident or not";
            self.advise("a mapping counts at its full size, though only the pages that were touched take memory", Some(gist));
        }
    }

    /// Says how to get names, if much of the total is allocated in a stripped file of the user's own.
    fn add_missing_names(&mut self, profile: &Profile) {
        let mut unnamed: BTreeMap<&str, f64> = BTreeMap::new();
        for sample in profile.samples.iter().take(MAX_EXAMINED) {
            let origin = origin_of(&Vec::from_iter(profile.frames_of(sample)));
            if let Some(frame) = origin.filter(|it| it.function.is_none()) {
                *unnamed.entry(&frame.library).or_default() += sample.value as f64;
            }
        }
        // A dump has notes of its own on each file that gave no names.
        let is_traced = !profile.traces.iter().any(Trace::is_from_dumps);
        unnamed.retain(|_, value| is_traced && *value >= MINOR_SHARE * profile.total() as f64);
        for file in unnamed.into_keys().take(MAX_LISTED) {
            let advice = format!(
                "{file} is stripped, so its frames are offsets and not names. Find its debug file, and trace again with \
                 `memtraced --debug-dir DIR`. Or look up an offset with `addr2line -fe DEBUG_FILE`"
            );
            self.advise(&advice, None);
        }
    }

    fn add_cuts(&mut self, profile: &Profile) {
        let mut by_cause = BTreeMap::new();
        for sample in &profile.samples {
            if let Some(cut) = sample.cut {
                let has_own_limit = |frame: &Frame| frame.kind == CodeKind::Python || frame.is_go();
                let is_runtimes =
                    cut == Cut::TooDeep && profile.frames_of(sample).any(has_own_limit);
                let cause =
                    if is_runtimes { "deeper than is kept of Python or Go" } else { cut.explain() };
                *by_cause.entry((cut, cause)).or_insert(0.0) += sample.value as f64;
            }
        }
        for ((_, cause), value) in by_cause {
            let share = value / profile.total() as f64;
            let gist = (share < MINOR_SHARE).then_some("a few stacks are truncated");
            self.add(&format!("{} has a truncated stack: {cause}", units::percent(share)), gist)
                .meaning = "That memory is counted, but its outermost callers are unknown";
        }
    }
}

/// A few words for a stored notice, if it leaves nothing for the reader to do.
pub fn minor_gist(notice: &str) -> Option<&'static str> {
    MINOR.iter().find(|(phrase, _)| notice.contains(phrase)).map(|&(_, gist)| gist)
}

fn ending(trace: &Trace, profile: &Profile) -> Option<(Option<&'static str>, String)> {
    let end = trace.end.filter(|end| end.at_ms <= start_of(profile.window.at))?;
    let is_expected = match end.reason {
        EndReason::Exited { status } => status == 0,
        EndReason::Exec | EndReason::Detached | EndReason::Dumped => true,
        EndReason::Killed { .. } | EndReason::OomKilled | EndReason::Lost => false,
    };
    let (reason, time) = (end.reason, time::describe(end.at_ms));
    let sentence = format!("{trace} {reason} at {time}, and is shown as it stood then");
    Some((is_expected.then_some("tracing has ended"), sentence))
}

pub(super) fn losses(losses: &Losses) -> Option<String> {
    let counts = losses.iter().map(|(name, count)| format!("{count} {}", name.replace('_', " ")));
    let remedy =
        if losses.get(Loss::Allocations) > 0 { ". Raise --max-blocks, or sample" } else { "" };
    (!losses.is_empty()).then(|| format!("lost: {}{remedy}", counts.collect::<Vec<_>>().join(", ")))
}
