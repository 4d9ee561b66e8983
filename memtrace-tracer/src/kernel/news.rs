//! Which processes are new, or have a new name or cgroup. With this nobody need scan `/proc`.

use std::os::fd::OwnedFd;

use anyhow::Result;
use aya::maps::{MapData, RingBuf};

use super::programs::Programs;
use crate::process::Pid;

pub struct News {
    ring: RingBuf<MapData>,
    _links: Vec<OwnedFd>,
}

impl News {
    pub(super) fn attach(ring: RingBuf<MapData>, programs: &Programs) -> Result<Self> {
        let links = [
            ("news_of_fork", c"sched_process_fork"),
            ("news_of_name", c"task_rename"),
            ("news_of_cgroup", c"cgroup_attach_task"),
        ];
        Ok(Self { ring, _links: programs.attach_raw(&links)? })
    }

    /// Those since the last call. `None` if the ring was full, so that some may be missing.
    pub fn take(&mut self) -> Option<Vec<Pid>> {
        /// Nearly all that the ring holds.
        const MOST: usize = 16_000;
        let next = || Some(Pid(u32::from_ne_bytes(*self.ring.next()?.first_chunk()?)));
        Some(std::iter::from_fn(next).take(MOST).collect::<Vec<_>>())
            .filter(|pids| pids.len() < MOST)
    }
}
