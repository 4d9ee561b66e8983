//! The answer to a query: stacks with a value each, and how far they can be trusted.

use std::borrow::Cow;
use std::str::FromStr;

use regex::Regex;
use serde::Serialize;

use crate::record::{Account, CodeKind, Cut, Location, Weight};
use crate::time::Tick;
use crate::trace::{Losses, Trace, TraceId};
use crate::units;

/// Stands for the missing part of a cut stack.
pub const TRUNCATED: &str = "[truncated]";
/// The one frame under which all of CPython's arenas are mapped, since no line is to blame for one.
pub const PYTHON_ARENAS: &str = "[Python's arenas]";

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub enum Metric {
    #[default]
    InuseSpace,
    InuseObjects,
    AllocSpace,
    AllocObjects,
    MappedSpace,
    Cpu,
}

impl Metric {
    pub const ALL: [Self; 6] = [
        Self::InuseSpace,
        Self::InuseObjects,
        Self::AllocSpace,
        Self::AllocObjects,
        Self::MappedSpace,
        Self::Cpu,
    ];

    /// The metrics of the heap, in the order of the columns of Go's heap profiles.
    pub const HEAP: [Self; 4] =
        [Self::AllocObjects, Self::AllocSpace, Self::InuseObjects, Self::InuseSpace];

    pub fn name(self) -> &'static str {
        match self {
            Self::InuseSpace => "inuse_space",
            Self::InuseObjects => "inuse_objects",
            Self::AllocSpace => "alloc_space",
            Self::AllocObjects => "alloc_objects",
            Self::MappedSpace => "mapped_space",
            Self::Cpu => "cpu",
        }
    }

    fn title(self) -> &'static str {
        match self {
            Self::InuseSpace => "Heap memory not freed",
            Self::InuseObjects => "Heap blocks not freed",
            Self::AllocSpace => "Heap memory allocated",
            Self::AllocObjects => "Heap blocks allocated",
            Self::MappedSpace => "Memory mapped and not unmapped",
            Self::Cpu => "CPU time",
        }
    }

    pub fn unit(self) -> Unit {
        match self {
            Self::InuseSpace | Self::AllocSpace | Self::MappedSpace => Unit::Bytes,
            Self::InuseObjects | Self::AllocObjects => Unit::Objects,
            Self::Cpu => Unit::Nanoseconds,
        }
    }

    pub fn account(self) -> Account {
        match self {
            Self::MappedSpace => Account::Mapped,
            Self::Cpu => Account::Cpu,
            Self::InuseSpace | Self::InuseObjects | Self::AllocSpace | Self::AllocObjects => {
                Account::Heap
            }
        }
    }

    /// Whether what has been freed is left out.
    pub fn is_outstanding(self) -> bool {
        match self {
            Self::InuseSpace | Self::InuseObjects | Self::MappedSpace => true,
            Self::AllocSpace | Self::AllocObjects | Self::Cpu => false,
        }
    }
}

impl FromStr for Metric {
    type Err = String;

    fn from_str(name: &str) -> Result<Self, String> {
        Self::ALL.into_iter().find(|metric| metric.name() == name).ok_or_else(|| {
            format!(
                "`{name}` is not a metric. Choose from {}",
                Self::ALL.map(Self::name).join(", ")
            )
        })
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Unit {
    Bytes,
    Objects,
    Nanoseconds,
}

impl Unit {
    pub fn name(self) -> &'static str {
        match self {
            Self::Bytes => "bytes",
            Self::Objects => "objects",
            Self::Nanoseconds => "nanoseconds",
        }
    }

    /// The figure of a weight that this unit measures. CPU time is recorded in the place of bytes.
    pub fn of(self, weight: Weight) -> u64 {
        match self {
            Self::Bytes | Self::Nanoseconds => weight.bytes,
            Self::Objects => weight.objects,
        }
    }

    pub fn format_change(self, change: i64) -> String {
        format!("{}{}", if change < 0 { '-' } else { '+' }, self.format(change.unsigned_abs()))
    }

    pub fn format(self, value: u64) -> String {
        match self {
            Self::Bytes => units::bytes(value),
            Self::Objects => format!("{value} objects"),
            Self::Nanoseconds => format!("{:.2} s", value as f64 / 1e9),
        }
    }
}

/// What was allocated in `since..until`, as things stood when tick `at` began.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Window {
    pub since: Tick,
    pub until: Tick,
    pub at: Tick,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Profile {
    pub metric: Metric,
    /// As it was snapped to the periods of history.
    pub window: Window,
    /// By ascending ID.
    pub traces: Vec<Trace>,
    /// How much of `since..until` was watched.
    pub watched_ms: u64,
    /// The heap was watched in bursts. What is outstanding has outlived its burst, and may have been
    /// freed unseen since.
    pub in_bursts: bool,
    /// The largest mean distance between the samples of this metric's memory, in bytes; 0 if that was
    /// not sampled.
    pub sample_interval: u64,
    pub losses: Losses,
    pub notices: Vec<String>,
    pub frames: Vec<Frame>,
    /// Largest first.
    pub samples: Vec<Sample>,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Sample {
    pub trace: TraceId,
    /// Indices into the profile's frames, outermost first.
    pub frames: Vec<u32>,
    pub cut: Option<Cut>,
    pub value: u64,
    /// The estimated variance of `value`, where that counts bytes.
    pub variance: f64,
    /// Oldest first, if the query asked for it.
    pub history: Vec<Slice>,
}

/// One part of a window, for one stack. The figures are bytes.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Slice {
    pub seconds: u32,
    /// What the stack held at the slice's end.
    pub held: u64,
    /// What it allocated in the slice, and still held at the window's end.
    pub kept: u64,
    pub kept_variance: f64,
    /// What it freed, at any time, when that was as old as the slice is at the window's end.
    pub freed_at_this_age: u64,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize)]
pub struct Frame {
    pub function: Option<String>,
    pub file: Option<String>,
    pub line: Option<u32>,
    /// Whether the function was inlined into the frame before.
    pub inlined: bool,
    pub kind: CodeKind,
    pub library: String,
    pub build_id: Option<String>,
    pub offset: u64,
}

impl Frame {
    /// `file:line`, as far as they are known.
    pub fn source(&self) -> Option<String> {
        let file = self.file.as_ref()?;
        Some(self.line.map_or_else(|| file.clone(), |line| format!("{file}:{line}")))
    }

    /// Go's frames are native ones, and are told by their source files.
    pub fn is_go(&self) -> bool {
        let is_assembly = |file: &str| file.ends_with(".s") && self.name().starts_with("runtime.");
        self.kind == CodeKind::Native
            && self.file.as_ref().is_some_and(|it| it.ends_with(".go") || is_assembly(it))
    }

    /// One frame for each function at the location.
    pub fn all_at(location: Location) -> Vec<Self> {
        let Location { kind, library, build_id, offset, functions } = location;
        let unnamed = Self { kind, library, build_id, offset, ..Self::default() };
        if functions.is_empty() {
            return vec![unnamed];
        }
        let named = functions.into_iter().enumerate().map(|(depth, function)| Self {
            function: Some(function.name),
            file: function.file,
            line: function.line,
            inlined: depth > 0,
            ..unnamed.clone()
        });
        named.collect()
    }

    pub fn name(&self) -> Cow<'_, str> {
        match &self.function {
            Some(function) => function.into(),
            None => format!("{}+{:#x}", self.library, self.offset).into(),
        }
    }
}

impl Profile {
    pub fn total(&self) -> u64 {
        self.samples.iter().fold(0, |total, sample| total.saturating_add(sample.value))
    }

    pub fn title(&self) -> &'static str {
        if self.in_bursts && self.metric.is_outstanding() {
            "Survivors of bursts"
        } else {
            self.metric.title()
        }
    }

    /// Whether a process may have memory of this kind that its trace does not see.
    pub fn is_blind(&self) -> bool {
        self.metric.account() == Account::Heap && self.traces.iter().any(|trace| trace.blind)
    }

    /// Whether nothing is known to have been missed, other than by sampling.
    pub fn is_complete(&self) -> bool {
        !self.is_blind() && !self.in_bursts && self.losses.is_empty()
    }

    /// Whether the figures are counts, and not estimates. They may still leave something out.
    pub fn is_exact(&self) -> bool {
        self.sample_interval == 0 && !self.in_bursts && self.metric != Metric::Cpu
    }

    /// How far an estimate of bytes may lie from the truth, 95 times in 100.
    pub fn margin(&self) -> Option<u64> {
        let interval = self.sample_interval as f64;
        let variance: f64 = self.samples.iter().map(|sample| sample.variance).sum();
        // The terms in `interval` cover a handful of samples, or none, whose variance says little.
        let margin = 1.96 * (variance + interval * interval).sqrt() + interval;
        (self.sample_interval != 0 && !self.in_bursts && self.metric.unit() == Unit::Bytes)
            .then_some(margin as u64)
    }

    pub fn frames_of<'a>(
        &'a self,
        sample: &'a Sample,
    ) -> impl DoubleEndedIterator<Item = &'a Frame> {
        sample.frames.iter().filter_map(|&index| self.frames.get(index as usize))
    }

    pub fn trace_of(&self, sample: &Sample) -> Option<&Trace> {
        let index = self.traces.binary_search_by_key(&sample.trace, |trace| trace.id);
        self.traces.get(index.ok()?)
    }

    /// The names of a stack's frames, outermost first.
    pub fn names_of(&self, sample: &Sample) -> Vec<String> {
        let names = self.frames_of(sample).map(|frame| frame.name().into_owned());
        sample.cut.map(|_| TRUNCATED.to_owned()).into_iter().chain(names).collect()
    }

    /// Keeps the stacks that have a frame whose name matches, or with `wanted` false, that have none.
    pub fn retain_matching(&mut self, pattern: &Regex, wanted: bool) {
        let matches: Vec<bool> =
            self.frames.iter().map(|frame| pattern.is_match(&frame.name())).collect();
        self.samples.retain(|sample| {
            sample.frames.iter().any(|&index| matches.get(index as usize) == Some(&true)) == wanted
        });
    }
}
