//! Samples the CPU time of a process's threads, present and future.

use std::os::fd::{AsFd, OwnedFd};
use std::time::Duration;

use anyhow::Result;
use aya_obj::generated::bpf_prog_type::BPF_PROG_TYPE_PERF_EVENT;

use super::programs::Programs;
use super::sys::{self, AttachType};
use crate::model::Pid;
use crate::target::{Process, perf};

pub(super) struct CpuSampler {
    program: OwnedFd,
    /// The CPU time that one sample stands for.
    period_ns: u64,
}

impl CpuSampler {
    /// `None` if `hz` is 0.
    pub(super) fn load(programs: &Programs, hz: u32) -> Result<Option<Self>> {
        let Some(period_ns) = 1_000_000_000_u64.checked_div(hz.into()) else { return Ok(None) };
        let program =
            programs.load("cpu_sample", BPF_PROG_TYPE_PERF_EVENT, AttachType::Unspecified, 0)?;
        Ok(Some(Self { program, period_ns }))
    }

    pub(super) fn period_ns(&self) -> u64 {
        self.period_ns
    }

    /// Takes one sample in place of each `stride`, until the links are dropped.
    pub(super) fn attach(&self, process: &Process, stride: u64) -> Result<Vec<OwnedFd>> {
        let mut attempts = 0;
        loop {
            let threads = process.threads()?;
            let mut links = Vec::new();
            for &thread in &threads {
                match self.attach_thread(thread, stride) {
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

    fn attach_thread(&self, thread: Pid, stride: u64) -> std::io::Result<OwnedFd> {
        let mut attributes = perf::cpu_timer(Duration::from_nanos(self.period_ns * stride));
        attributes.set_inherit(1);
        attributes.set_inherit_thread(1);
        attributes.set_remove_on_exec(1);
        let event = perf::open_event(attributes, None, thread)?;
        sys::link_perf_event(self.program.as_fd(), event.as_fd(), 0)
    }
}
