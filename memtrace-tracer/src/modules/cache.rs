//! Shares modules between traces, and keeps any one trace from using up the room for them.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow, ensure};
use memtrace_binary::{Binary, Contents, Inspection, Interests};
use memtrace_common::frame::ModuleId;
use memtrace_gate::unwind_rules;

use super::module::{FreeIds, Module};
use crate::kernel::{Pages, Table};

/// An unused module is kept this long, since a script or a build starts the same programs again.
const KEEP_UNUSED: Duration = Duration::from_secs(30);
/// At most this many unused modules are kept. Each holds a few descriptors.
const MAX_UNUSED: usize = 256;
/// The unused modules have at most this many pages of tables together, which is 32 MiB.
const MAX_UNUSED_PAGES: usize = 8192;
/// One process may have this many distinct files mapped as code at once.
const MAX_MODULES_OF_A_PROCESS: usize = 4096;

/// What the modules that one process has mapped come to.
#[derive(Clone, Copy, Default)]
pub(crate) struct Holdings {
    modules: usize,
    pages: usize,
}

impl<'a> FromIterator<&'a Module> for Holdings {
    fn from_iter<I: IntoIterator<Item = &'a Module>>(modules: I) -> Self {
        modules.into_iter().fold(Self::default(), |sum, module| Self {
            modules: sum.modules + 1,
            pages: sum.pages + module.page_count(),
        })
    }
}

#[derive(Default)]
enum Progress {
    #[default]
    New,
    /// The file cannot be inspected, for this reason.
    Failed(String),
    /// No trace that wanted the file has had room for its table.
    Inspected(Arc<Binary>),
    Loaded(Arc<Module>),
}

struct Entry {
    /// A worker holds this lock while it inspects the file. So only the traces that want that very
    /// file wait for it.
    progress: Arc<Mutex<Progress>>,
    last_used: Instant,
}

pub(crate) struct ModuleCache {
    pages: Arc<Pages>,
    free_ids: Arc<FreeIds>,
    interests: Interests,
    entries: Mutex<HashMap<Contents, Entry>>,
    _gate_table: Table,
}

impl ModuleCache {
    pub(crate) fn new(pages: Arc<Pages>, interests: Interests) -> Result<Self> {
        let rows = unwind_rules(None).into_iter().map(|(offset, rule)| (offset, rule.to_bits()));
        Ok(Self {
            _gate_table: pages.store(Some(ModuleId::GATE.into()), rows)?,
            pages,
            free_ids: FreeIds::new(),
            interests,
            entries: Mutex::default(),
        })
    }

    fn entries(&self) -> MutexGuard<'_, HashMap<Contents, Entry>> {
        self.entries.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Returns the module of a file, for a process that has `holdings` already. This is slow if the
    /// file is new.
    pub(super) fn get(&self, inspection: &Inspection, holdings: Holdings) -> Result<Arc<Module>> {
        let shared = Arc::clone(
            &(self.entries().entry(inspection.contents().clone()))
                .and_modify(|entry| entry.last_used = Instant::now())
                .or_insert_with(|| Entry { progress: Arc::default(), last_used: Instant::now() })
                .progress,
        );
        let mut progress = shared.lock().unwrap_or_else(PoisonError::into_inner);
        let binary = match &*progress {
            Progress::Failed(cause) => return Err(anyhow!(cause.clone())),
            Progress::Loaded(module) if module.binary().is_intact() => {
                return Ok(Arc::clone(module));
            }
            Progress::Inspected(binary) if binary.is_intact() => Arc::clone(binary),
            // A binary whose file has been overwritten can name nothing, so this copy takes its place.
            Progress::New | Progress::Loaded(_) | Progress::Inspected(_) => {
                self.evict(Instant::now());
                let binary = Binary::new(inspection, &self.interests);
                Arc::new(
                    binary
                        .inspect_err(|error| *progress = Progress::Failed(format!("{error:#}")))?,
                )
            }
        };
        *progress = Progress::Inspected(Arc::clone(&binary));
        if !self.is_within_share(&binary, holdings) {
            self.evict(Instant::now() + KEEP_UNUSED);
        }
        ensure!(
            self.is_within_share(&binary, holdings),
            "the process has used its share of the room for unwind tables"
        );
        let module = Arc::new(Module::load(binary, &self.pages, &self.free_ids)?);
        *progress = Progress::Loaded(Arc::clone(&module));
        Ok(module)
    }

    /// A process never takes more room than it leaves. So one alone gets half, and however many are
    /// greedy, something remains for the next.
    fn is_within_share(&self, binary: &Binary, holdings: Holdings) -> bool {
        let needed = Pages::needed_for(binary.rules().len());
        let (pages_left, ids_left) =
            (self.pages.free().saturating_sub(needed), self.free_ids.count());
        // Without its allocator a trace sees no heap at all, so that file may go over the share.
        let allowance = if binary.plan().allocators().is_empty() { 1 } else { 2 };
        holdings.pages + needed <= pages_left * allowance
            && holdings.modules < ids_left.min(MAX_MODULES_OF_A_PROCESS) * allowance
    }

    /// Drops the modules that have been unused for too long as of `now`, and the oldest unused ones
    /// that are past the limits.
    pub(crate) fn evict(&self, now: Instant) {
        let mut entries = self.entries();
        let mut unused = Vec::new();
        for (contents, entry) in entries.iter_mut() {
            match entry.pages_if_unused() {
                Some(pages) => unused.push((entry.last_used, pages, contents)),
                None => entry.last_used = Instant::now(),
            }
        }
        unused.sort_unstable_by_key(|&(last_used, ..)| std::cmp::Reverse(last_used));
        let mut kept_pages = 0;
        let is_kept = |&(rank, (last_used, pages, _)): &(usize, (Instant, usize, &Contents))| {
            kept_pages += pages;
            // The newest is spared the limit on pages, so that one large program can be run again.
            (rank == 0 || kept_pages <= MAX_UNUSED_PAGES)
                && rank < MAX_UNUSED
                && now.saturating_duration_since(last_used) < KEEP_UNUSED
        };
        let doomed = unused.into_iter().enumerate().skip_while(is_kept);
        let doomed: Vec<Contents> = doomed.map(|(_, (.., contents))| contents.clone()).collect();
        let evicted: Vec<_> =
            doomed.iter().filter_map(|contents| entries.remove(contents)).collect();
        // Deleting a table takes a system call for each page, so it is done outside the lock.
        drop(entries);
        drop(evicted);
    }
}

impl Entry {
    /// The size of the entry's table, unless a trace has the module or a worker is making it.
    fn pages_if_unused(&self) -> Option<usize> {
        let progress =
            (Arc::strong_count(&self.progress) == 1).then(|| self.progress.try_lock().ok())??;
        match &*progress {
            Progress::Loaded(module) => {
                (Arc::strong_count(module) == 1).then(|| module.page_count())
            }
            Progress::Inspected(binary) => Some(Pages::needed_for(binary.rules().len())),
            Progress::New | Progress::Failed(_) => Some(0),
        }
    }
}

#[cfg(test)]
mod tests {
    use std::fs::File;
    use std::path::Path;

    use memtrace_binary::DebugSearch;

    use super::*;

    /// The same small library passes for another one under each name.
    fn load(cache: &ModuleCache, name: usize, held: &[Arc<Module>]) -> Result<Arc<Module>> {
        let search = DebugSearch::nowhere();
        let file = File::open(format!("/lib/{}-linux-gnu/libdl.so.2", std::env::consts::ARCH))?;
        let inspection = Inspection::begin(file, Path::new(&format!("/{name}.so")), &search)?;
        cache.get(&inspection.unwrap(), held.iter().map(Arc::as_ref).collect())
    }

    fn load_until_refused(cache: &ModuleCache, first_name: usize) -> Vec<Arc<Module>> {
        let mut held = Vec::new();
        while let Ok(module) = load(cache, first_name + held.len(), &held) {
            held.push(module);
        }
        held
    }

    #[test]
    fn each_greedy_process_gets_half_of_what_is_left_and_an_innocent_one_still_fits() {
        let cache = ModuleCache::new(Pages::without_kernel(65), Interests::default()).unwrap();
        let greedy = [0, 100, 200].map(|first_name| load_until_refused(&cache, first_name));
        assert_eq!(greedy.each_ref().map(Vec::len), [32, 16, 8]);
        assert!(load(&cache, 300, &[]).is_ok());
        // A module that is loaded already costs nothing more.
        assert!(Arc::ptr_eq(&load(&cache, 100, &greedy[0]).unwrap(), &greedy[1][0]));
    }

    #[test]
    fn libraries_that_come_and_go_never_use_up_the_room() {
        for capacity in [20, 10_000] {
            let pages = Pages::without_kernel(capacity);
            let cache = ModuleCache::new(Arc::clone(&pages), Interests::default()).unwrap();
            let kept = [load(&cache, 0, &[]).unwrap()];
            (1..2 * MAX_UNUSED).for_each(|name| drop(load(&cache, name, &kept).unwrap()));
            assert!(cache.entries().len() <= MAX_UNUSED + 2);
            cache.evict(Instant::now() + KEEP_UNUSED);
            assert_eq!((cache.entries().len(), pages.free()), (1, capacity - 2));
            assert!(Arc::ptr_eq(&load(&cache, 0, &[]).unwrap(), &kept[0]));
        }
    }
}
