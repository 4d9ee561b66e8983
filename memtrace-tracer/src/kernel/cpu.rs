//! Samples the CPU time of a process's threads, present and future.

use std::os::fd::{AsFd, OwnedFd};

use anyhow::Result;
use aya_obj::generated::bpf_prog_type::BPF_PROG_TYPE_PERF_EVENT;
use perf_event_open_sys::bindings::{PERF_COUNT_SW_CPU_CLOCK, PERF_TYPE_SOFTWARE, perf_event_attr};

use super::programs::Programs;
use super::sys::{self, AttachType};
use crate::model::Pid;
use crate::target::Process;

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

    /// Sampling goes on until the links are dropped.
    pub(super) fn attach(&self, process: &Process) -> Result<Vec<OwnedFd>> {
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
