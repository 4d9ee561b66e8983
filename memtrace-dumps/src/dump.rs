//! What one file says, whatever its format.

use std::path::Path;

use memtrace_profile::profile::Metric;
use memtrace_profile::record::Function;
use memtrace_profile::time::UnixMs;

use crate::figures::Figures;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Format {
    Jemalloc,
    /// gperftools' heap profiler, which counts every block.
    HeapProfiler,
    /// tcmalloc's `GetHeapSample`.
    HeapSample,
    /// tcmalloc's `GetHeapGrowthStacks`.
    HeapGrowth,
    GoText,
    Pprof,
}

impl Format {
    /// Who wrote a dump of this format, as a report names the allocator.
    pub(crate) fn writer(self) -> &'static str {
        match self {
            Self::Jemalloc => "jemalloc",
            Self::HeapProfiler | Self::HeapSample | Self::HeapGrowth => "tcmalloc",
            Self::GoText => "Go's runtime",
            Self::Pprof => "not stated",
        }
    }
}

#[derive(Debug)]
pub(crate) struct Dump {
    pub(crate) format: Format,
    /// The metrics that it has figures for. There is at least one.
    pub(crate) metrics: Vec<Metric>,
    /// The mean distance between samples in bytes, or 0 if every block was counted.
    pub(crate) sample_interval: u64,
    /// When it was taken, if it says so itself.
    pub(crate) taken_ms: Option<UnixMs>,
    /// Whether it says that it leaves memory out.
    pub(crate) is_incomplete: bool,
    pub(crate) notices: Vec<String>,
    /// The mappings of code. The program's own comes first.
    pub(crate) modules: Vec<Module>,
    /// Where the main thread's stack ends. The kernel draws that anew at each exec, so it tells runs apart.
    pub(crate) stack_end: Option<u64>,
    pub(crate) sites: Vec<Site>,
    /// There is one part for each process. Only a pprof file can have several.
    pub(crate) parts: Vec<Part>,
}

impl Dump {
    pub(crate) fn new(format: Format, metrics: &[Metric], sample_interval: u64) -> Self {
        Self {
            format,
            metrics: metrics.into(),
            sample_interval,
            taken_ms: None,
            is_incomplete: false,
            notices: Vec::new(),
            modules: Vec::new(),
            stack_end: None,
            sites: Vec::new(),
            parts: Vec::new(),
        }
    }
}

/// A piece of a file that the process had mapped as code.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub(crate) struct Module {
    pub(crate) path: String,
    pub(crate) build_id: Option<String>,
    pub(crate) inode: Option<u64>,
    pub(crate) offset: u64,
    pub(crate) length: u64,
    /// Whether the mapping is known to be all of one segment of the file.
    pub(crate) is_whole: bool,
}

impl Module {
    pub(crate) fn file_name(&self) -> &str {
        Path::new(&self.path).file_name().and_then(|name| name.to_str()).unwrap_or(&self.path)
    }
}

/// A place in the code that a stack passes through. For a caller, it lies inside the call instruction.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub(crate) struct Site {
    /// An index into the modules.
    pub(crate) module: Option<usize>,
    /// The offset in the module's file, or the address if there is no module.
    pub(crate) offset: u64,
    /// The names that the dump itself gives, outermost first.
    pub(crate) functions: Vec<Function>,
}

#[derive(Debug, Default)]
pub(crate) struct Part {
    pub(crate) pid: Option<u32>,
    pub(crate) name: Option<String>,
    pub(crate) samples: Vec<Sample>,
}

#[derive(Debug)]
pub(crate) struct Sample {
    /// Indices into the sites, innermost first.
    pub(crate) sites: Vec<u32>,
    pub(crate) figures: Figures,
}
