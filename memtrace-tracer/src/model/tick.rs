//! One tick's data on its way to the store: first with raw stacks, and then with names.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::mpsc::Sender;

use memtrace_binary::Binary;
use memtrace_common::frame::{Frame, ModuleId};
use memtrace_common::ledger::StackHash;
use memtrace_common::memory::Outcome;
use memtrace_profile::record::{Account, Cut, Location, SurveyUpdate, Update, Weight};
use memtrace_profile::time::Tick;
use memtrace_profile::trace::{Point, Trace};

/// A stack whose frames are still addresses.
#[derive(Clone)]
pub(crate) struct RawStack {
    /// The innermost frame comes first.
    pub(crate) frames: Vec<Frame>,
    pub(crate) cut: Option<Cut>,
    /// The files that the frames lie in. A stack carries these itself, because the library may be
    /// unloaded and its ID given to another before the stack is named.
    pub(crate) binaries: Vec<(ModuleId, Arc<Binary>)>,
}

impl RawStack {
    pub(crate) fn new(frames: Vec<Frame>, outcome: Outcome) -> Self {
        Self { frames, cut: Self::cut_for(outcome), binaries: Vec::new() }
    }

    pub(crate) fn cut_for(outcome: Outcome) -> Option<Cut> {
        match outcome {
            Outcome::Complete => None,
            Outcome::TooDeep => Some(Cut::TooDeep),
            Outcome::Unreadable => Some(Cut::Unreadable),
            Outcome::NoRule => Some(Cut::NoUnwindTable),
            Outcome::NewCode => Some(Cut::Lost),
        }
    }

    /// Stands for every stack whose frames did not arrive.
    pub(crate) fn lost() -> Self {
        Self { frames: Vec::new(), cut: Some(Cut::Lost), binaries: Vec::new() }
    }

    pub(crate) fn binary_of(&self, frame: Frame) -> Option<&Arc<Binary>> {
        self.binaries.iter().find(|(id, _)| *id == frame.module()).map(|(_, binary)| binary)
    }
}

#[derive(Clone, Copy)]
pub(crate) struct RawChange {
    pub(crate) account: Account,
    pub(crate) stack: StackHash,
    /// For a mapping, this is the stack that first made the memory accessible.
    pub(crate) origin: StackHash,
    pub(crate) born: Tick,
    pub(crate) allocated: Weight,
    pub(crate) freed: Weight,
}

/// All that happened to one trace in one tick.
pub(crate) struct RawUpdate {
    pub(crate) trace: Trace,
    /// The point still lacks the levels and flows that follow from the changes.
    pub(crate) point: Point,
    /// The frames of runtimes that have been named, or named anew.
    pub(crate) names: Vec<(Frame, Location)>,
    /// The stacks that the changes use, unless an earlier update had them.
    pub(crate) stacks: HashMap<StackHash, RawStack>,
    /// Those of mappings come in the order in which they were made.
    pub(crate) changes: Vec<RawChange>,
    pub(crate) extras: Extras,
}

/// What a tick's changes do not tell.
#[derive(Clone, Copy, Default)]
pub(crate) struct Extras {
    /// How far the heap's bytes and its blocks rose in the tick, at their highest.
    pub(crate) rise: [u64; 2],
    /// How much the anonymous memory has grown since the trace began, in swap or not.
    pub(crate) anonymous_growth: u64,
    /// The most that a runtime's own heap has grown since then.
    pub(crate) managed_growth: u64,
    pub(crate) surveyed: Surveyed,
}

/// How a process's memory has grown from its first census to its last.
#[derive(Clone, Copy, Default)]
pub(crate) struct Surveyed {
    pub(crate) growth: u64,
    /// The part of that which is no block in use: free memory, stacks, and a runtime's own areas.
    pub(crate) elsewhere: u64,
}

pub(crate) struct RawTick {
    pub(crate) updates: Vec<RawUpdate>,
    pub(crate) complete_before: Tick,
    /// Queries wait until these are dropped, which is done once the updates are stored.
    pub(crate) queries: Vec<Sender<()>>,
}

/// What the tracer hands to the store, about once a second.
pub struct NamedTick {
    /// A trace that is behind may be missing here, and have several updates in a later tick.
    pub updates: Vec<Update>,
    /// The surveys that have been taken since the last tick.
    pub surveys: Vec<SurveyUpdate>,
    /// With these updates, every trace is complete up to the start of this tick.
    pub complete_before: Tick,
}
