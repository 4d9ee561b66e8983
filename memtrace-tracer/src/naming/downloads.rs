//! Which debug files are asked of debuginfod, when a failed request is repeated, and how long a file
//! that has arrived stays open.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use memtrace_binary::SymbolFile;

use super::debug_cache::DebugCache;
use super::debuginfod::{Answer, Debuginfod};

/// The pause after a failure begins at this, and doubles with each further one.
const FIRST_PAUSE: Duration = Duration::from_secs(1);
/// This is also how long elfutils believes that a server has no such file.
const LONGEST_PAUSE: Duration = Duration::from_secs(600);
/// A trace that has ended waits for a file until this many requests for it have failed.
const PROMPT_TRIES: u32 = 3;
/// An open file keeps its disk space even when the cache has deleted it, so an unused one is closed.
const KEEP_OPEN: Duration = Duration::from_secs(30);

/// When a file that was asked for may come.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Prospect {
    Arrived,
    Soon,
    Later,
}

enum Download {
    Requested { failures: u32 },
    Paused { failures: u32, until: Instant },
    Open { file: Arc<SymbolFile>, last_used: Instant },
}

pub(super) struct Downloads {
    debuginfod: Debuginfod,
    cache: DebugCache,
    by_build_id: HashMap<String, Download>,
}

impl Downloads {
    /// `None` if no server is named.
    pub(super) fn from_environment(cache: DebugCache) -> Option<Self> {
        let debuginfod = Debuginfod::from_environment(cache.clone())?;
        Some(Self { debuginfod, cache, by_build_id: HashMap::new() })
    }

    /// The file with this build ID, if it is at hand. Otherwise it is requested, when that is due.
    pub(super) fn get(&mut self, build_id: &str) -> Option<Arc<SymbolFile>> {
        let failures = match self.by_build_id.get_mut(build_id) {
            Some(Download::Open { file, last_used }) => {
                *last_used = Instant::now();
                return Some(Arc::clone(file));
            }
            Some(Download::Paused { failures, until }) if *until <= Instant::now() => *failures,
            Some(Download::Paused { .. } | Download::Requested { .. }) => return None,
            None => 0,
        };
        let cached = self.cache.get(build_id).map(Arc::new);
        let download = match cached.clone() {
            Some(file) => Download::Open { file, last_used: Instant::now() },
            None if self.debuginfod.request(build_id) => Download::Requested { failures },
            None => Download::unavailable(),
        };
        self.by_build_id.insert(build_id.to_owned(), download);
        cached
    }

    /// Like [`Self::get`], this repeats the request when that is due.
    pub(super) fn prospect(&mut self, build_id: &str) -> Prospect {
        self.get(build_id);
        match self.by_build_id[build_id] {
            Download::Open { .. } => Prospect::Arrived,
            Download::Requested { failures } | Download::Paused { failures, .. } => {
                if failures < PROMPT_TRIES { Prospect::Soon } else { Prospect::Later }
            }
        }
    }

    /// Takes in the answers that have come, after waiting up to `patience` for the first.
    pub(super) fn receive(&mut self, patience: Duration) {
        for (build_id, answer) in self.debuginfod.answers(patience) {
            let Some(download) = self.by_build_id.get_mut(&build_id) else { continue };
            let Download::Requested { failures } = *download else { continue };
            let now = Instant::now();
            *download = match answer {
                Answer::Found(file) => Download::Open { file: Arc::new(file), last_used: now },
                Answer::Unavailable => Download::unavailable(),
                Answer::Failed => {
                    Download::Paused { failures: failures + 1, until: now + pause_after(failures) }
                }
            };
        }
    }

    /// Closes the files that no reader has any more, and forgets the requests that nobody has repeated.
    pub(super) fn forget_idle(&mut self) {
        self.by_build_id.retain(|_, download| match download {
            Download::Requested { .. } => true,
            Download::Paused { until, .. } => until.elapsed() < LONGEST_PAUSE,
            Download::Open { file, last_used } => {
                Arc::strong_count(file) > 1 || last_used.elapsed() < KEEP_OPEN
            }
        });
    }
}

impl Download {
    fn unavailable() -> Self {
        Self::Paused { failures: PROMPT_TRIES, until: Instant::now() + LONGEST_PAUSE }
    }
}

fn pause_after(earlier_failures: u32) -> Duration {
    FIRST_PAUSE.saturating_mul(2_u32.saturating_pow(earlier_failures)).min(LONGEST_PAUSE)
}
