//! The sources of names that all traces share: parsed symbol files, downloads, and the kernel.

use std::collections::HashMap;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use memtrace_binary::{Binary, SymbolFile, SymbolReader, plain_name};
use memtrace_common::address::ElfAddress;
use memtrace_profile::record::Function;

use super::debuginfod::Debuginfod;
use crate::kernel::KernelNames;

/// Parsed DWARF is large, and a service soon stops showing new stacks.
const KEEP_IDLE: Duration = Duration::from_secs(30);

struct Parsed {
    /// A file that is inspected again has the same fingerprint, but other descriptors.
    binary: Weak<Binary>,
    reader: SymbolReader,
    last_used: Instant,
}

pub(super) enum Download {
    Pending,
    Failed,
    Done(SymbolFile),
}

pub(super) struct Symbols {
    kernel: KernelNames,
    /// The key is the binary's fingerprint.
    parsed: HashMap<u64, Parsed>,
    debuginfod: Option<Debuginfod>,
    /// The key is a build ID.
    downloads: HashMap<String, Download>,
    last_trim: Instant,
}

impl Symbols {
    pub(super) fn new(kernel: KernelNames) -> Self {
        Self {
            kernel,
            parsed: HashMap::new(),
            debuginfod: Debuginfod::from_environment(),
            downloads: HashMap::new(),
            last_trim: Instant::now(),
        }
    }

    /// The function at `address`, then each one inlined there.
    pub(super) fn functions(&mut self, binary: &Arc<Binary>, address: ElfAddress) -> Vec<Function> {
        self.request_debug_file(binary);
        let weak = Arc::downgrade(binary);
        let known =
            self.parsed.remove(&binary.fingerprint()).filter(|old| old.binary.ptr_eq(&weak));
        let reader = known.map(|known| known.reader).unwrap_or_default();
        let downloaded = match self.download(binary) {
            Some(Download::Done(file)) => Some(file),
            Some(Download::Pending | Download::Failed) | None => None,
        };
        let functions = reader.functions(binary, downloaded, address);
        let parsed = Parsed { binary: weak, reader, last_used: Instant::now() };
        self.parsed.insert(binary.fingerprint(), parsed);
        functions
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

    pub(super) fn evict_idle(&mut self) {
        self.parsed.retain(|_, parsed| {
            parsed.binary.strong_count() > 0 && parsed.last_used.elapsed() < KEEP_IDLE
        });
        if self.last_trim.elapsed() > KEEP_IDLE / 2 {
            self.last_trim = Instant::now();
            // This also returns what queries and ended traces have freed meanwhile.
            return_free_memory();
        }
    }
}

/// Gives back to the system what the allocator would otherwise keep after a passing need.
pub(crate) fn return_free_memory() {
    // SAFETY: the call has no preconditions.
    #[cfg(target_env = "gnu")]
    unsafe {
        libc::malloc_trim(0)
    };
}
