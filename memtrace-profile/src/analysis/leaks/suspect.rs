//! A suspect: code that keeps what it allocates, with the evidence.

use serde::Serialize;

use super::group::Finding;
use super::origin;
use super::pools::{self, Pool};
use super::verdict::Shape;
use crate::analysis::labels::Labels;
use crate::profile::{Frame, Metric, Profile, Slice};
use crate::record::CodeKind;
use crate::survey::reach::Reach;
use crate::trace::{Summary, TraceId};
use crate::units::{self, duration};

const SPARKLINE_POINTS: u64 = 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum SuspectKind {
    Heap,
    Mapping,
    /// The stack refills a pool, from which other code takes its memory.
    Pool,
}

#[derive(Serialize)]
pub struct Suspect {
    /// Of the stack that has kept the most, outermost first.
    pub stack: Vec<String>,
    pub bytes: u64,
    pub bytes_per_second: f64,
    /// The function that all its stacks share.
    pub function: String,
    pub stacks: usize,
    pub trace: TraceId,
    pub pid: u32,
    pub process: String,
    pub evidence: String,
    pub limit_bytes: Option<u64>,
    /// At this suspect's rate alone.
    pub seconds_to_limit: Option<u64>,
    /// What it held, at even steps through the window.
    pub history: Vec<u64>,
    pub frames: Vec<Frame>,
    pub kind: SuspectKind,
    /// The innermost frame of the user's own program.
    pub origin: Option<Frame>,
    pub pool: Option<Pool>,
    /// How many threads it has started whose stacks are still there.
    pub threads: Option<u64>,
    /// What keeps its sampled blocks, if the heap has been scanned for that.
    pub reach: Option<Reach>,
    /// Whether its bytes are mapped, and not taken from the heap. A pool may be filled either way.
    #[serde(skip)]
    pub(super) is_mapped: bool,
    /// How long it has grown, and what is known of the ages of its blocks.
    #[serde(skip)]
    grounds: (u32, String),
}

impl Suspect {
    pub(super) fn new(
        finding: &Finding<'_>,
        profile: &Profile,
        labels: &Labels,
        summary: &Summary,
    ) -> Self {
        let (Summary { trace, totals }, growth) = (summary, finding.growth);
        let old = match (growth.shape, growth.lifetime_seconds) {
            (Shape::Buffer, _) => "it is one buffer that never shrinks".to_owned(),
            (Shape::Doubling, _) => {
                "it is a vector or a table that keeps being replaced by a larger one".to_owned()
            }
            (Shape::Blocks, _) if profile.metric == Metric::MappedSpace => {
                "it calls mmap, and never unmaps some or all of that memory".to_owned()
            }
            (Shape::Blocks, 0) => "it frees almost nothing".to_owned(),
            (Shape::Blocks, age) => {
                format!(
                    "it almost never frees a block that is older than {}",
                    duration(u64::from(age) * 1000)
                )
            }
        };
        let frames: Vec<Frame> = profile.frames_of(finding.samples[0]).cloned().collect();
        let (pool, is_mapped) =
            (pools::refilled_by(&frames), profile.metric == Metric::MappedSpace);
        let mut suspect = Self {
            stack: profile.names_of(finding.samples[0]),
            bytes: growth.bytes,
            bytes_per_second: growth.bytes_per_second,
            function: labels.text(finding.function).to_owned(),
            stacks: finding.samples.len(),
            trace: trace.id,
            pid: trace.pid,
            process: trace.name.clone(),
            evidence: String::new(),
            limit_bytes: totals.levels.limit_bytes,
            seconds_to_limit: None,
            history: evenly(&finding.history),
            kind: match (&pool, is_mapped) {
                (Some(_), _) => SuspectKind::Pool,
                (None, true) => SuspectKind::Mapping,
                (None, false) => SuspectKind::Heap,
            },
            origin: origin::of(&Vec::from_iter(&frames)).cloned(),
            frames,
            pool,
            threads: None,
            reach: None,
            is_mapped,
            grounds: (growth.seconds, old),
        };
        suspect.write_evidence();
        suspect
    }

    /// The metric under which its stacks appear.
    pub fn metric(&self) -> Metric {
        if self.is_mapped { Metric::MappedSpace } else { Metric::InuseSpace }
    }

    /// All that it holds now, also what is too young to be judged.
    pub(super) fn held_bytes(&self) -> u64 {
        self.history.last().copied().unwrap_or(0).max(self.bytes)
    }

    /// Whether its mappings are the stacks of new threads.
    pub(super) fn starts_threads(&self) -> bool {
        self.is_mapped && self.stack.iter().any(|name| name.contains("pthread_create"))
    }

    /// Whether its bytes lie in Go's own heap. A stack of `malloc` ends in C.
    pub(super) fn is_in_go_heap(&self) -> bool {
        !self.is_mapped && self.frames.last().is_some_and(Frame::is_go)
    }

    /// Whether its blocks are objects that Python's interpreter has allocated.
    pub(super) fn is_of_python_objects(&self) -> bool {
        let eval_loop =
            self.frames.array_windows().find(|[_, inner]| inner.kind == CodeKind::Python);
        let is_interpreters =
            |frame: &Frame| eval_loop.is_some_and(|[it, _]| it.library == frame.library);
        !self.is_mapped
            && self
                .frames
                .last()
                .is_some_and(|it| it.kind == CodeKind::Python || is_interpreters(it))
    }

    /// Whether any frame lies in a file whose name has this in it.
    pub(super) fn passes_through(&self, library: &str) -> bool {
        self.frames.iter().any(|frame| frame.library.contains(library))
    }

    /// Brings the figures of a mapping down to the `share` of it that is resident.
    pub(super) fn count_only(&mut self, share: f64) {
        let scaled = |bytes: u64| (bytes as f64 * share) as u64;
        (self.bytes, self.bytes_per_second) = (scaled(self.bytes), self.bytes_per_second * share);
        self.history.iter_mut().for_each(|held| *held = scaled(*held));
        self.write_evidence();
    }

    pub(super) fn count_threads(&mut self, threads: u64) {
        self.threads = Some(threads);
        self.write_evidence();
    }

    /// Names the pool that has grown, where the program's own name for it could be read.
    pub(super) fn name_pool(&mut self, name: &str) {
        self.pool.iter_mut().for_each(|pool| pool.name = Some(name.to_owned()));
        self.write_evidence();
    }

    /// Whether both come from one bug: they begin at the same line of the user's, or refill the same pool.
    pub(super) fn has_same_cause(&self, other: &Self) -> bool {
        self.trace == other.trace
            && self.pool == other.pool
            && match (&self.origin, &other.origin) {
                _ if self.pool.is_some() => true,
                (Some(own), Some(theirs)) => origin::is_same_line(own, theirs),
                (None, _) | (_, None) => false,
            }
    }

    /// Takes in a lesser suspect that has the same cause.
    pub(super) fn absorb(&mut self, other: Self) {
        self.bytes = self.bytes.saturating_add(other.bytes);
        self.bytes_per_second += other.bytes_per_second;
        self.stacks += other.stacks;
        self.history
            .iter_mut()
            .zip(&other.history)
            .for_each(|(own, more)| *own = own.saturating_add(*more));
        self.threads = self.threads.max(other.threads);
        if let Some(origin) =
            self.origin.as_ref().filter(|_| self.function != other.function && self.pool.is_none())
        {
            self.function = origin.name().into_owned();
        }
        self.write_evidence();
    }

    fn write_evidence(&mut self) {
        let (seconds, old) = &self.grounds;
        let (rate, time) =
            (units::rate(self.bytes_per_second), duration(u64::from(*seconds) * 1000));
        self.evidence = format!("It has kept {rate} for {time} without levelling off, and {old}.");
        if let Some(threads) = self.threads {
            self.evidence +=
                &format!(" It has started {threads} threads that still run, or were never joined.");
        }
        if let Some(Pool { kind, name }) = &self.pool {
            let name = name
                .as_ref()
                .map(|name| format!(", of which {name} has grown most"))
                .unwrap_or_default();
            self.evidence += &format!(
                " This stack refills {kind}{name}. It may not be the one that holds the memory, since \
                 whoever finds a pool empty refills it."
            );
        }
    }
}

fn evenly(history: &[Slice]) -> Vec<u64> {
    let mut end = 0;
    let ends: Vec<u64> = history
        .iter()
        .map(|slice| {
            end += u64::from(slice.seconds);
            end
        })
        .collect();
    let at = |point| {
        history.get(ends.partition_point(|&slice_end| slice_end * SPARKLINE_POINTS < end * point))
    };
    (1..=SPARKLINE_POINTS).filter_map(|point| Some(at(point)?.held)).collect()
}
