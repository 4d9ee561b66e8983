//! Finds the cheapest hooks on mapping calls that work, by trying them on ourselves.

use std::os::fd::OwnedFd;
use std::sync::{Arc, Mutex, PoisonError, Weak};

use anyhow::{Context, Result, ensure};
use memtrace_common::trace::Followed;
use memtrace_profile::trace::TraceId;

use super::hook::{self, Hook};
use super::layout::Layout;
use super::programs::Programs;
use super::slots::Slots;
use crate::model::{DebugSwitches, Pid};

pub(super) struct MappingHooks {
    hooks: Vec<Hook>,
    links: Mutex<Weak<MappingLinks>>,
    /// The links of the trial stay for the first trace, since linking again at once takes a grace period.
    from_trial: Mutex<Option<Arc<MappingLinks>>>,
}

/// Other processes pay for these links too, so they last only while a trace holds them.
pub(crate) struct MappingLinks {
    _links: Vec<OwnedFd>,
}

impl MappingHooks {
    pub(super) fn choose(
        programs: &Programs,
        layout: &Layout,
        slots: &Arc<Slots>,
        debug: DebugSwitches,
    ) -> Result<Self> {
        let space = layout.space.filter(|_| !debug.contains(DebugSwitches::SYS_EXIT_HOOK));
        let tried =
            space.context("the others cost too much").and_then(|_| try_effects(programs, slots));
        tried.or_else(|error| {
            tracing::debug!("using the tracepoint sys_exit: {error:#}");
            let hooks = vec![Hook::load_sys_exit(programs, layout)?];
            Ok(Self { hooks, links: Mutex::default(), from_trial: Mutex::default() })
        })
    }

    pub(super) fn link(&self) -> Result<Arc<MappingLinks>> {
        let mut shared = self.links.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(links) = shared.upgrade() {
            return Ok(links);
        }
        let links = Arc::new(MappingLinks { _links: hook::link_all(&self.hooks)? });
        *shared = Arc::downgrade(&links);
        Ok(links)
    }

    pub(super) fn has_spares(&self) -> bool {
        self.hooks.iter().all(Hook::has_spare)
    }

    /// Whether a call may have been skipped since the last turn. The first turn also ends the trial.
    pub(super) fn take_skips(&self) -> bool {
        self.from_trial.lock().unwrap_or_else(PoisonError::into_inner).take();
        hook::take_skips(&self.hooks)
    }
}

/// The hooks on an address space's own tracepoints, if they see a few calls of ours and lose none.
fn try_effects(programs: &Programs, slots: &Arc<Slots>) -> Result<MappingHooks> {
    const MAPPINGS: u64 = 8;
    let hooks = vec![
        Hook::load(programs, c"vm_unmapped_area", &["space_search"; 2])?,
        Hook::load(programs, c"ma_write", &["space_store"; 2])?,
        Hook::load(programs, c"mmap_lock_released", &["space_unlock", "unlock_spare"])?,
    ];
    let slot = slots.take(TraceId(u32::MAX), Box::new(|| {})).context("there is no free slot")?;
    let (processes, Pid(own)) = (programs.map::<u32, Followed>("PROCESSES")?, Pid::own());
    let links = Arc::new(MappingLinks { _links: hook::link_all(&hooks)? });
    processes.set(&own, &Followed { ancestor: own, slot: slot.number(), shares_memory: 0 })?;
    slot.start();
    // All but the first are likely to be merged with a neighbour.
    drop((0..MAPPINGS).map(|_| memmap2::MmapMut::map_anon(1)).collect::<Vec<_>>());
    processes.remove(&own);
    let (calls, _) = slot.totals().mappings;
    ensure!(calls >= 2 * MAPPINGS, "the others have seen {calls} of {} calls", 2 * MAPPINGS);
    Ok(MappingHooks { hooks, links: Arc::downgrade(&links).into(), from_trial: Some(links).into() })
}
