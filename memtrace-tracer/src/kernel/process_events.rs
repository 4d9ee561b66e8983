//! Which processes are new, or have a new name or cgroup. With this nobody need scan `/proc`.

use std::os::fd::OwnedFd;

use anyhow::Result;
use aya::maps::{MapData, RingBuf};

use super::hook::{self, Hook};
use super::loaded::Kernel;
use crate::model::Pid;

pub struct ProcessEvents {
    ring: RingBuf<MapData>,
    hooks: [Hook; 3],
    _links: Vec<OwnedFd>,
}

impl ProcessEvents {
    /// There is only one ring of these events, so a second call fails.
    pub(crate) fn attach(kernel: &Kernel) -> Result<Self> {
        let ring = kernel.programs().take_ring("PROCESS_EVENTS")?;
        let load = |tracepoint, name| Hook::load(kernel.programs(), tracepoint, &[name]);
        let hooks = [
            load(c"sched_process_fork", "announce_fork")?,
            load(c"task_rename", "announce_name")?,
            load(c"cgroup_attach_task", "announce_cgroup")?,
        ];
        Ok(Self { ring, _links: hook::link_all(&hooks)?, hooks })
    }

    /// The processes that have changed since the last call. `None` if some may be missing, because the
    /// ring was full or the kernel has skipped a program.
    pub fn take(&mut self) -> Option<Vec<Pid>> {
        /// This is nearly all that the ring holds.
        const MOST: usize = 16_000;
        let has_skipped = hook::take_skips(&self.hooks);
        let next = || Some(Pid(u32::from_ne_bytes(*self.ring.next()?.first_chunk()?)));
        Some(std::iter::from_fn(next).take(MOST).collect::<Vec<_>>())
            .filter(|pids| pids.len() < MOST && !has_skipped)
    }
}
