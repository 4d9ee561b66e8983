//! Which processes are new, or have a new name or cgroup. With this nobody need scan `/proc`.

use std::os::fd::OwnedFd;

use anyhow::Result;
use aya::maps::{MapData, RingBuf};

use super::loaded::Kernel;
use crate::model::Pid;

pub struct ProcessEvents {
    ring: RingBuf<MapData>,
    _links: Vec<OwnedFd>,
}

impl ProcessEvents {
    /// There is only one ring of these events, so a second call fails.
    pub(crate) fn attach(kernel: &Kernel) -> Result<Self> {
        let ring = kernel.programs().take_ring("PROCESS_EVENTS")?;
        let links = [
            ("announce_fork", c"sched_process_fork"),
            ("announce_name", c"task_rename"),
            ("announce_cgroup", c"cgroup_attach_task"),
        ];
        Ok(Self { ring, _links: kernel.programs().attach_raw(&links)? })
    }

    /// The processes that have changed since the last call. `None` if the ring was full, so that
    /// some may be missing.
    pub fn take(&mut self) -> Option<Vec<Pid>> {
        /// This is nearly all that the ring holds.
        const MOST: usize = 16_000;
        let next = || Some(Pid(u32::from_ne_bytes(*self.ring.next()?.first_chunk()?)));
        Some(std::iter::from_fn(next).take(MOST).collect::<Vec<_>>())
            .filter(|pids| pids.len() < MOST)
    }
}
