//! Samples the CPU time of a process's threads, present and future.

use std::os::fd::{AsFd, OwnedFd};

use anyhow::Result;
use perf_event_open_sys::bindings::{PERF_COUNT_SW_CPU_CLOCK, PERF_TYPE_SOFTWARE, perf_event_attr};

use super::sys;
use crate::process::{Pid, Process};

pub(crate) struct CpuSampler {
    pub(super) program: OwnedFd,
    /// The CPU time that one sample stands for.
    pub(crate) period_ns: u64,
}

impl CpuSampler {
    /// Sampling goes on until the links are dropped.
    pub(crate) fn attach(&self, process: &Process) -> Result<Vec<OwnedFd>> {
        let mut attempts = 0;
        loop {
            let threads = process.threads()?;
            let mut links = Vec::new();
            for &thread in &threads {
                match self.attach_thread(thread) {
                    Ok(link) => links.push(link),
                    Err(error) if error.raw_os_error() == Some(libc::ESRCH) => {}
                    Err(error) => return Err(error.into()),
                }
            }
            // A thread born meanwhile may or may not have inherited an event, and cannot be asked.
            attempts += 1;
            if attempts == 3 || process.threads()?.is_subset(&threads) {
                return Ok(links);
            }
        }
    }

    fn attach_thread(&self, thread: Pid) -> std::io::Result<OwnedFd> {
        let (type_, config) = (PERF_TYPE_SOFTWARE, PERF_COUNT_SW_CPU_CLOCK.into());
        let mut attributes = perf_event_attr { type_, config, ..perf_event_attr::default() };
        attributes.sample_period = self.period_ns;
        attributes.set_inherit(1);
        attributes.set_inherit_thread(1);
        attributes.set_remove_on_exec(1);
        let event = sys::open_perf_event(attributes, None, thread)?;
        sys::link_perf_event(self.program.as_fd(), event.as_fd(), 0)
    }
}
