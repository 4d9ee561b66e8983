//! What the reports of a trace must say. A notice becomes a sentence only when it is stored or logged.

use std::fmt;
use std::path::PathBuf;
use std::time::Duration;

use memtrace_profile::units::{bytes, duration, percent};

use super::policy::Budget;

const RAISE_BUDGET: &str = "To accept the cost, raise --max-overhead";

/// A `cause` is a failure as the system or a parser gave it.
#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Notice {
    /// The process ran untraced for this long after a fork or an exec.
    LateStart(Duration),
    NoAllocator,
    GoHeapUnread {
        file: String,
        cause: String,
    },
    GoProfileOff {
        file: String,
    },
    GoProfileTurnedOn,
    GoHeapHasNoAges,
    UnknownPython {
        release: String,
    },
    /// Python's own allocator has no gate. If one was tried, there is a `cause`.
    ObjectsUnseen {
        cause: Option<String>,
    },
    GateForObjects,
    NodeWithoutPerfMap,
    StrippedAllocator {
        file: String,
        allocator: &'static str,
    },
    /// The file has symbols, and none of them is that allocator's.
    RenamedAllocator {
        file: String,
        allocator: &'static str,
    },
    UnknownFunctions {
        file: String,
        names: String,
    },
    /// These functions hold a copy of an allocator's code. Unless one `allocates`, they only free.
    InlinedAllocator {
        file: String,
        names: String,
        allocates: bool,
    },
    /// The process lacks these functions of an allocator that the user has declared.
    DeclaredMissing {
        names: String,
        has_others: bool,
    },
    /// Anonymous memory has grown by far more than all that the trace has seen.
    UnexplainedGrowth {
        growth: u64,
        seen: u64,
    },
    UnreadableFile {
        path: PathBuf,
        cause: String,
    },
    PerfMapUnused {
        path: PathBuf,
        cause: String,
    },
    PerfMapTooLong {
        bytes_read: u64,
    },
    NoGate {
        file: String,
        cause: String,
    },
    SecondCopyUnwatched {
        file: String,
    },
    ProbesFailed {
        cause: String,
    },
    NoCpuSamples {
        cause: String,
    },
    /// The tables by which a runtime's frames are walked and named cannot be read.
    NoRuntimeFrames {
        language: &'static str,
        cause: String,
    },
    /// The probes were silent, or may have been, between the exit of their thread and their move.
    MissedCalls {
        is_certain: bool,
    },
    /// The process has put a copy of an allocator's code in place of the file's.
    CodeMoved {
        file: String,
    },
    /// A gate that was there already is used, though this trace cannot choose its sampling.
    GateShared,
    /// A gate that was there already is used, though none was wanted.
    GateKept {
        cause: String,
    },
    MovedToGate(Overrun),
    GateForMovedCode {
        file: String,
    },
    /// Of the blocks from before the gate, only so many are still watched.
    Resampled {
        blocks: usize,
        kept: usize,
    },
    SampledLess(Overrun),
    MappingsSampled(Overrun),
    FewerCpuSamples(Overrun),
    CpuSamplesPaused(Overrun),
    WatchedInBursts(Overrun),
    ClockStepped {
        milliseconds: i64,
    },
    /// This many notices were past the limit of their kind.
    MoreInLog(usize),
    /// A part of a file's DWARF is in a `.dwo` file or a dwz supplement, which was not found.
    DwarfMissing {
        file: String,
        part: String,
    },
    /// A file's DWARF takes more bytes than all symbol files together may.
    DwarfTooLarge {
        file: String,
        needed: u64,
        allowance: u64,
    },
}

/// What tracing cost at the moment that it went over its budget.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Overrun {
    pub(crate) overhead: f64,
    pub(crate) hits_per_second: f64,
    pub(crate) budget: Budget,
}

impl fmt::Display for Overrun {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "tracing added {} to its CPU time, at {:.0} probe hits a second, and the budget is {}",
            percent(self.overhead),
            self.hits_per_second,
            percent(self.budget.0)
        )
    }
}

impl Notice {
    /// Whether it is more than a failure that the process's exit may have caused.
    pub(crate) fn holds_after_exit(&self) -> bool {
        matches!(
            self,
            Self::MissedCalls { .. }
                | Self::CodeMoved { .. }
                | Self::MovedToGate(_)
                | Self::GateForMovedCode { .. }
                | Self::GateForObjects
        )
    }

    /// Whether it says that the process may have heap memory which the trace does not see.
    pub(crate) fn means_blind(&self) -> bool {
        matches!(
            self,
            Self::NoAllocator
                | Self::GoHeapUnread { .. }
                | Self::GoProfileOff { .. }
                | Self::StrippedAllocator { .. }
                | Self::RenamedAllocator { .. }
                | Self::UnknownFunctions { .. }
                | Self::InlinedAllocator { allocates: true, .. }
                | Self::DeclaredMissing { has_others: true, .. }
                | Self::UnexplainedGrowth { .. }
                | Self::SecondCopyUnwatched { .. }
                | Self::ProbesFailed { .. }
                | Self::CodeMoved { .. }
        )
    }
}

impl fmt::Display for Notice {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::LateStart(gap) => {
                write!(f, "its first {} were not traced", duration(gap.as_millis() as u64))
            }
            Self::NoAllocator => f.write_str(
                "it has no allocator that memtrace can see. If the binary is static and stripped, \
                 pass its debug file with --debug-dir; or try --metric mapped_space",
            ),
            Self::GoHeapUnread { file, cause } => write!(
                f,
                "{file} is written in Go, and memtrace cannot read all of its heap profile: {cause}. Use \
                 Go's own pprof for that heap"
            ),
            Self::GoProfileOff { file } => write!(
                f,
                "{file} is written in Go and has its heap profile turned off, as the linker does when \
                 nothing reads that profile. So its Go heap is not seen. To turn the profile on while it is \
                 traced, use --go-heap-profile"
            ),
            Self::GoProfileTurnedOn => f.write_str(
                "memtrace has turned its Go heap profile on, so what Go had allocated before is not shown",
            ),
            Self::GoHeapHasNoAges => f.write_str(
                "Go's heap comes from its own profile, which is up to two collections behind and keeps no \
                 ages. For that heap, a window shows the change between two readings: how far each stack has \
                 risen from its lowest point in the window. All from before the trace counts as its first second",
            ),
            Self::UnknownPython { release } => write!(
                f,
                "it gets only native frames, since memtrace does not know the layout of {release}. It knows \
                 the usual builds of 3.9 to 3.14"
            ),
            Self::ObjectsUnseen { cause: None } => f.write_str(
                "the arenas that hold Python's small objects have grown, and only the gate sees those \
                 objects. To name their lines use --gate, and not --sample exact",
            ),
            Self::ObjectsUnseen { cause: Some(cause) } => {
                write!(f, "Python's small objects are not seen, since their allocator gets no gate: {cause}")
            }
            Self::GateForObjects => f.write_str(
                "the arenas that hold Python's small objects have grown. From then on those objects are \
                 seen through the gate, a sampler that memtrace has put in front of their allocator until \
                 tracing ends. To forbid that, use --no-gate",
            ),
            Self::NodeWithoutPerfMap => f.write_str(
                "its JavaScript frames have no names, since Node has written no perf map. To get one, start \
                 it with NODE_OPTIONS='--perf-basic-prof-only-functions --interpreted-frames-native-stack'",
            ),
            Self::StrippedAllocator { file, allocator } => write!(
                f,
                "{file} has {allocator} linked in and its symbols stripped, so memtrace cannot see \
                 that heap. Pass its debug file with --debug-dir, or try --metric mapped_space"
            ),
            Self::RenamedAllocator { file, allocator } => write!(
                f,
                "{file} has {allocator} linked in under names that memtrace does not know, so it \
                 cannot see that heap. Declare them with --allocator, or try --metric mapped_space"
            ),
            Self::UnknownFunctions { file, names } => write!(
                f,
                "{file} has allocation functions that memtrace does not know, so it misses any blocks \
                 that go through them: {names}. Declare them with --allocator"
            ),
            Self::InlinedAllocator { file, names, allocates } => write!(
                f,
                "{file} has its allocator inlined into {names}, so {}",
                match allocates {
                    true => "memtrace misses the blocks that are allocated there",
                    false => "a block that is freed there is shown until its address is used again",
                }
            ),
            Self::DeclaredMissing { names, .. } => write!(
                f,
                "it has no function that --allocator names as {names}. Check the spelling with `nm`, \
                 give an overloaded function by its symbol, or pass a debug file with --debug-dir"
            ),
            Self::UnexplainedGrowth { growth, seen } => write!(
                f,
                "its anonymous memory had grown by {} when memtrace had seen only {}. The rest may be in \
                 an allocator that memtrace cannot see, which --allocator can declare. Or the allocator \
                 keeps it after free, or it was allocated before tracing and first used since",
                bytes(*growth),
                bytes(*seen)
            ),
            Self::GateForMovedCode { file } => write!(
                f,
                "it has moved the code of {file} to other memory, where no probe can follow. The trace \
                 uses the gate, a sampler that memtrace has patched into its allocator until tracing \
                 ends. To forbid that, use --no-gate"
            ),
            Self::UnreadableFile { path, cause } => {
                write!(f, "cannot read {}: {cause}", path.display())
            }
            Self::PerfMapUnused { path, cause } => {
                write!(f, "{} is not used: {cause}", path.display())
            }
            Self::PerfMapTooLong { bytes_read } => {
                write!(
                    f,
                    "its perf map is so long that only its last {} were read",
                    bytes(*bytes_read)
                )
            }
            Self::NoGate { file, cause } => {
                write!(f, "no gate for {file}: {cause}. Using direct probes")
            }
            Self::SecondCopyUnwatched { file } => {
                write!(f, "a second copy of {file} is not watched. Use --no-gate")
            }
            Self::ProbesFailed { cause } => f.write_str(cause),
            Self::NoCpuSamples { cause } => {
                write!(f, "its CPU time is not sampled: {cause}. --cpu-hz 0 does without")
            }
            Self::NoRuntimeFrames { language, cause } => {
                write!(f, "it gets no {language} frames, since its memory cannot be read: {cause}")
            }
            Self::MissedCalls { is_certain } => write!(
                f,
                "calls {} missed for a moment when the thread that the probes were tied to exited",
                if *is_certain { "were" } else { "may have been" }
            ),
            Self::CodeMoved { file } => write!(
                f,
                "it has moved the code of {file} to other memory, where no probe can follow, so that \
                 heap is not seen. Only the gate works there: use --gate, and not --sample exact"
            ),
            Self::GateShared => f.write_str(
                "another memtrace has put a gate into it, and sets the sampling for as long as it runs",
            ),
            Self::GateKept { cause } => {
                write!(f, "the gate that it has already is used, since that cannot be removed: {cause}")
            }
            Self::MovedToGate(overrun) => write!(
                f,
                "it is too busy for direct probes: {overrun}. The trace goes on through the gate, a \
                 sampler that memtrace has patched into its allocator until tracing ends. To forbid \
                 that, use --no-gate"
            ),
            Self::Resampled { blocks, kept } => write!(
                f,
                "{kept} of the {blocks} blocks from before the gate stand for all of them, so their \
                 frees are estimates"
            ),
            Self::SampledLess(overrun) => write!(
                f,
                "{overrun}. Its heap is sampled less often while it is this busy. {RAISE_BUDGET}"
            ),
            Self::MappingsSampled(overrun) => write!(
                f,
                "{overrun}. Its mapping calls are sampled while it makes so many, so mapped_space is \
                 an estimate. {RAISE_BUDGET}"
            ),
            Self::FewerCpuSamples(overrun) => write!(
                f,
                "{overrun}. It gets fewer CPU samples while they cost so much, and each counts for \
                 more. {RAISE_BUDGET}"
            ),
            Self::CpuSamplesPaused(overrun) => write!(
                f,
                "{overrun}. Its CPU time is not sampled while it switches between threads this often, \
                 so `cpu` shows too little. {RAISE_BUDGET}"
            ),
            Self::WatchedInBursts(overrun) => write!(
                f,
                "{overrun}. The probes come off, and it is watched in bursts while it is this busy. \
                 For continuous figures raise --max-overhead, or use --gate and not --sample exact"
            ),
            Self::ClockStepped { milliseconds } => write!(
                f,
                "the clock was set {} by {}, and a new trace goes on from there",
                if *milliseconds < 0 { "back" } else { "forward" },
                duration(milliseconds.unsigned_abs())
            ),
            Self::MoreInLog(count) => write!(f, "the log has {count} more notices like these"),
            Self::DwarfMissing { file, part } => write!(
                f,
                "frames in {file} may lack inlined functions, and show a line of one instead: a \
                 part of its DWARF is in {part}, which is missing or from another build. Pass a \
                 directory that holds that file with --debug-dir"
            ),
            Self::DwarfTooLarge { file, needed, allowance } => write!(
                f,
                "frames in {file} lack source lines and inlined functions: its DWARF takes {} of \
                 memory, and may have {}, a quarter of memtrace's own limit. Raise that limit, or \
                 decompress the debug file with `objcopy --decompress-debug-sections`",
                bytes(*needed),
                bytes(*allowance)
            ),
        }
    }
}

#[cfg(test)]
mod tests {
    use memtrace_profile::render::notes::minor_gist;

    use super::*;

    /// Reports tell the minor notices by their words.
    #[test]
    fn only_notices_that_need_no_action_are_minor() {
        let overrun = Overrun { overhead: 1.0, hits_per_second: 1.0, budget: Budget(0.25) };
        let file = String::new;
        for (notice, is_minor) in [
            (Notice::LateStart(Duration::ZERO), true),
            (Notice::MovedToGate(overrun), true),
            (Notice::GateForMovedCode { file: file() }, true),
            (Notice::GateForObjects, true),
            (Notice::Resampled { blocks: 2, kept: 1 }, true),
            (Notice::GateShared, true),
            (Notice::SampledLess(overrun), true),
            (Notice::MappingsSampled(overrun), true),
            (Notice::FewerCpuSamples(overrun), true),
            (Notice::GoHeapHasNoAges, true),
            (Notice::WatchedInBursts(overrun), false),
            (Notice::CodeMoved { file: file() }, false),
            (Notice::ObjectsUnseen { cause: None }, false),
            (Notice::MissedCalls { is_certain: true }, false),
        ] {
            assert_eq!(minor_gist(&notice.to_string()).is_some(), is_minor, "{notice}");
        }
    }
}
