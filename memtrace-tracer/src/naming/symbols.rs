//! The sources of names that all traces share: parsed symbol files, downloads, and the kernel.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use memtrace_binary::{Binary, SymbolFile, plain_name};
use memtrace_common::address::ElfAddress;
use memtrace_profile::record::Function;

use super::debuginfod::Debuginfod;
use super::memory::return_free_memory;
use super::readers::{Eviction, Lines, Readers};
use crate::kernel::KernelNames;

const TRIM_INTERVAL: Duration = Duration::from_secs(15);

pub(super) enum Download {
    Pending,
    Failed,
    Done(SymbolFile),
}

pub(super) struct Symbols {
    kernel: KernelNames,
    readers: Readers,
    debuginfod: Option<Debuginfod>,
    /// The key is a build ID.
    downloads: HashMap<String, Download>,
    last_trim: Instant,
}

impl Symbols {
    pub(super) fn new(kernel: KernelNames) -> Self {
        Self {
            kernel,
            readers: Readers::new(),
            debuginfod: Debuginfod::from_environment(),
            downloads: HashMap::new(),
            last_trim: Instant::now(),
        }
    }

    /// The function at `address`, then each one inlined there.
    pub(super) fn functions(
        &mut self,
        binary: &Arc<Binary>,
        address: ElfAddress,
        eviction: Eviction,
    ) -> (Vec<Function>, Lines) {
        self.request_debug_file(binary);
        let downloaded = match binary.build_id().and_then(|id| self.downloads.get(id)) {
            Some(Download::Done(file)) => Some(file),
            Some(Download::Pending | Download::Failed) | None => None,
        };
        self.readers.functions(binary, downloaded, address, eviction)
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

    fn request_debug_file(&mut self, binary: &Binary) {
        if let (Some(debuginfod), Some(build_id)) = (&self.debuginfod, binary.build_id())
            && !binary.has_dwarf()
            && !self.downloads.contains_key(build_id)
            && debuginfod.request(build_id)
        {
            self.downloads.insert(build_id.to_owned(), Download::Pending);
        }
    }

    /// How the download of a binary's debug file stands, if there is one.
    pub(super) fn download(&self, binary: &Binary) -> Option<&Download> {
        self.downloads.get(binary.build_id()?)
    }

    /// Takes in the debug files that have arrived, after waiting up to `patience` for any answer.
    pub(super) fn receive_downloads(&mut self, patience: Duration) {
        for (build_id, file) in self.debuginfod.iter().flat_map(|server| server.answers(patience)) {
            let file = file.and_then(|file| SymbolFile::with_build_id(file, &build_id));
            self.downloads.insert(build_id, file.map_or(Download::Failed, Download::Done));
        }
    }

    /// `is_needed` tells whether a live trace has frames in the binary with a given fingerprint.
    pub(super) fn evict_idle(&mut self, is_needed: impl Fn(u64) -> bool) {
        self.readers.close_idle(is_needed);
        if self.last_trim.elapsed() > TRIM_INTERVAL {
            self.last_trim = Instant::now();
            // This also returns what queries and ended traces have freed meanwhile.
            return_free_memory();
        }
    }
}
