//! The sources of names that all traces share: parsed symbol files, downloads, and the kernel.

use std::sync::Arc;
use std::time::{Duration, Instant};

use memtrace_binary::{Binary, Downloaded, plain_name};
use memtrace_common::address::ElfAddress;
use memtrace_profile::record::Function;

use super::debug_cache::DebugCache;
use super::downloads::{Downloads, Prospect};
use super::memory::return_free_memory;
use super::readers::{Eviction, Lines, Readers};
use crate::kernel::KernelNames;

const TRIM_INTERVAL: Duration = Duration::from_secs(15);

/// What a look-up has found at an address.
pub(super) struct Found {
    /// The function there, then each one inlined there.
    pub(super) functions: Vec<Function>,
    pub(super) lines: Lines,
    /// The build ID of a file that debuginfod has yet to give, and that would make these better.
    pub(super) awaited: Option<String>,
}

pub(super) struct Symbols {
    kernel: KernelNames,
    readers: Readers,
    downloads: Option<Downloads>,
    last_trim: Instant,
}

impl Symbols {
    pub(super) fn new(kernel: KernelNames, debug_cache: DebugCache) -> Self {
        Self {
            kernel,
            readers: Readers::new(),
            downloads: Downloads::from_environment(debug_cache),
            last_trim: Instant::now(),
        }
    }

    pub(super) fn look_up(
        &mut self,
        binary: &Arc<Binary>,
        address: ElfAddress,
        eviction: Eviction,
    ) -> Found {
        let gather = |downloads: &mut Downloads| Downloaded::gather(binary, |id| downloads.get(id));
        let (downloaded, awaited) = self.downloads.as_mut().map(gather).unwrap_or_default();
        let (functions, lines) = self.readers.functions(binary, downloaded, address, eviction);
        Found { functions, lines, awaited }
    }

    /// Whether the binary's DWARF is in memory now.
    pub(super) fn has_dwarf_of(&self, binary: &Binary) -> bool {
        self.readers.has_dwarf_of(binary)
    }

    /// The kernel function at `address`, and the offset into it.
    pub(super) fn kernel_function(&mut self, address: u64) -> Option<(Function, u64)> {
        let (name, offset) = self.kernel.function(address)?;
        Some((Function { name: plain_name(&name), ..Function::default() }, offset))
    }

    /// How the download of an awaited file stands. To ask keeps it being tried.
    pub(super) fn prospect(&mut self, build_id: &str) -> Prospect {
        self.downloads.as_mut().map_or(Prospect::Later, |downloads| downloads.prospect(build_id))
    }

    /// Takes in the debug files that have arrived, after waiting up to `patience` for any answer.
    pub(super) fn receive_downloads(&mut self, patience: Duration) {
        self.downloads.iter_mut().for_each(|downloads| downloads.receive(patience));
    }

    /// `is_needed` tells whether a live trace has frames in the binary with a given fingerprint.
    pub(super) fn evict_idle(&mut self, is_needed: impl Fn(u64) -> bool) {
        self.readers.close_idle(is_needed);
        self.downloads.iter_mut().for_each(Downloads::forget_idle);
        if self.last_trim.elapsed() > TRIM_INTERVAL {
            self.last_trim = Instant::now();
            // This also returns what queries and ended traces have freed meanwhile.
            return_free_memory();
        }
    }
}
