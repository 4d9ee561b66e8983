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
        let links =
            links.into_iter().map(|(name, tracepoint)| programs.attach_raw(name, tracepoint));
        Ok(Self { ring, _links: links.collect::<Result<_>>()? })
    }

    /// Those since the last call. In a storm of forks some may be missing.
    pub fn take(&mut self) -> Vec<Pid> {
        const MOST: usize = 1 << 16;
        let next = || Some(Pid(u32::from_ne_bytes(*self.ring.next()?.first_chunk()?)));
        std::iter::from_fn(next).take(MOST).collect()
    }
}
