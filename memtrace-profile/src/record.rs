//! What a tracer produces each tick, and a store takes in.

use std::ops::AddAssign;

use serde::{Deserialize, Serialize};

use crate::survey::{Subject, Survey};
use crate::time::Tick;
use crate::trace::{Point, Trace};

/// Numbers a location within its trace.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct LocationId(pub u32);

/// Numbers a stack within its trace.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct StackId(pub u32);

/// All that happened to one trace in one tick, or in a part of one.
#[derive(Clone, Debug, Default)]
pub struct Update {
    pub trace: Trace,
    /// `None` if the update only renames locations.
    pub point: Option<Point>,
    /// New locations, and better names for old ones.
    pub locations: Vec<(LocationId, Location)>,
    pub stacks: Vec<(StackId, Stack)>,
    pub changes: Vec<(Account, Change)>,
}

/// News of one subject of surveys.
#[derive(Clone, Debug, Default)]
pub struct SurveyUpdate {
    pub subject: Subject,
    /// `None` if the update only says that the subject has ended.
    pub survey: Option<Survey>,
}

/// One address in the code.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Location {
    pub kind: CodeKind,
    pub library: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub build_id: Option<String>,
    /// The address as the library's ELF file counts it.
    pub offset: u64,
    /// The function here, then each one inlined into the last. Empty if there is no name.
    pub functions: Vec<Function>,
}

impl Location {
    /// In code that no file backs, and that has no name.
    pub fn anonymous(address: u64) -> Self {
        Self { library: "[anonymous]".to_owned(), offset: address, ..Self::default() }
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum CodeKind {
    #[default]
    Native,
    Kernel,
    Java,
    /// Any other code that a perf map names.
    Jit,
    Python,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(default)]
pub struct Function {
    pub name: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub file: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub line: Option<u32>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Stack {
    /// Outermost first.
    pub locations: Vec<LocationId>,
    pub cut: Option<Cut>,
}

/// Why a stack lacks its outermost frames.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Cut {
    TooDeep,
    Unreadable,
    NoUnwindTable,
    /// Its frames, or the tables for them, did not arrive in time.
    Lost,
}

impl Cut {
    pub fn explain(self) -> &'static str {
        match self {
            Self::TooDeep => "deeper than 256 frames",
            Self::Unreadable => "stack memory unreadable",
            Self::NoUnwindTable => "code with no unwind table or frame pointer",
            Self::Lost => "the tracer fell behind, or has too many stacks",
        }
    }
}

/// What is being counted.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Account {
    Heap = 0,
    Mapped = 1,
    /// Nanoseconds, as bytes allocated and never freed.
    Cpu = 2,
}

impl Account {
    pub const ALL: [Self; 3] = [Self::Heap, Self::Mapped, Self::Cpu];
}

/// An amount of memory. If allocations were sampled, it is an estimate of all that the samples stand for.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Weight {
    pub bytes: u64,
    pub objects: u64,
    /// The estimated variance of `bytes`, in units of [`VARIANCE_UNIT`]. It is 0 for an exact amount.
    pub variance: u64,
}

/// The unit of [`Weight::variance`], in square bytes. It is large enough that sums do not overflow, and
/// it is part of the stored format.
pub const VARIANCE_UNIT: u64 = 256;

impl Weight {
    /// An amount that was counted, and not estimated from samples.
    pub const fn exact(bytes: u64, objects: u64) -> Self {
        Self { bytes, objects, variance: 0 }
    }
}

/// Sums wrap around, so that allocated minus freed stays right however large each total has grown.
impl AddAssign for Weight {
    #[inline]
    fn add_assign(&mut self, other: Self) {
        self.bytes = self.bytes.wrapping_add(other.bytes);
        self.objects = self.objects.wrapping_add(other.objects);
        self.variance = self.variance.wrapping_add(other.variance);
    }
}

/// What happened to the memory that one stack allocated in one period.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Change {
    pub stack: StackId,
    /// Any tick of that period.
    pub born: Tick,
    pub allocated: Weight,
    pub freed: Weight,
}

impl Change {
    pub fn allocated(stack: StackId, born: Tick, allocated: Weight) -> Self {
        Self { stack, born, allocated, freed: Weight::default() }
    }

    pub fn freed(stack: StackId, born: Tick, freed: Weight) -> Self {
        Self { stack, born, allocated: Weight::default(), freed }
    }
}
