//! The programs on one tracepoint, and whether the kernel may have skipped an event for all of them.
//!
//! `memtrace-ebpf/src/spare.rs` says why a tracepoint may have two.

use std::ffi::CStr;
use std::os::fd::{AsFd, OwnedFd};
use std::panic::resume_unwind;
use std::sync::atomic::{AtomicU64, Ordering};
use std::thread;

use anyhow::{Context, Result};
use aya_obj::generated::bpf_prog_type::{BPF_PROG_TYPE_RAW_TRACEPOINT, BPF_PROG_TYPE_TRACING};

use super::layout::Layout;
use super::programs::Programs;
use super::sys::{self, AttachType};

pub(super) struct Hook {
    /// This is `None` for `sys_exit`, whose program knows its tracepoint.
    tracepoint: Option<&'static CStr>,
    /// Each program comes with the number of its runs that had been skipped when that was last asked.
    programs: Vec<(OwnedFd, AtomicU64)>,
}

impl Hook {
    pub(super) fn load(
        programs: &Programs,
        tracepoint: &'static CStr,
        names: &[&str],
    ) -> Result<Self> {
        let load =
            |name| programs.load(name, BPF_PROG_TYPE_RAW_TRACEPOINT, AttachType::Unspecified, 0);
        // The verifier takes up to 70 ms for each, which delays the first attach.
        let loaded = thread::scope(|scope| {
            let threads: Vec<_> = names.iter().map(|name| scope.spawn(|| load(name))).collect();
            let outcomes = threads
                .into_iter()
                .map(|thread| thread.join().unwrap_or_else(|it| resume_unwind(it)));
            outcomes.map(|program| Ok((program?, AtomicU64::new(0)))).collect::<Result<_>>()
        });
        Ok(Self { tracepoint: Some(tracepoint), programs: loaded? })
    }

    /// The hook at the end of every system call. All processes pay for it, so it gets no spare.
    pub(super) fn load_sys_exit(programs: &Programs, layout: &Layout) -> Result<Self> {
        let (kind, id) = (AttachType::BtfTracepoint, layout.sys_exit_type);
        let program = programs.load("syscall_exit", BPF_PROG_TYPE_TRACING, kind, id)?;
        Ok(Self { tracepoint: None, programs: vec![(program, AtomicU64::new(0))] })
    }

    pub(super) fn has_spare(&self) -> bool {
        self.programs.len() > 1
    }

    /// Whether each of the programs has been skipped since the last call, for any process at all.
    fn take_skips(&self) -> bool {
        let was_skipped = |(program, before): &&(OwnedFd, AtomicU64)| {
            // Asking about a program of our own cannot fail.
            let now = sys::skipped_runs(program.as_fd()).unwrap_or(0);
            before.swap(now, Ordering::Relaxed) != now
        };
        self.programs.iter().filter(was_skipped).count() == self.programs.len()
    }
}

/// Has each hook's programs run, in their order, until the links are dropped.
pub(super) fn link_all(hooks: &[Hook]) -> Result<Vec<OwnedFd>> {
    let links = hooks.iter().flat_map(|Hook { tracepoint, programs }| {
        programs.iter().map(|(program, _)| {
            sys::link_tracepoint(program.as_fd(), *tracepoint).with_context(|| {
                format!("cannot attach to {:?}", tracepoint.unwrap_or(c"sys_exit"))
            })
        })
    });
    let mut links = links.collect::<Result<Vec<_>>>()?;
    // `tracepoint_remove_func` waits for a grace period if a first program goes before its spare.
    links.reverse();
    Ok(links)
}

/// Whether any of the hooks may have missed an event since the last call.
pub(super) fn take_skips(hooks: &[Hook]) -> bool {
    hooks.iter().filter(|hook| hook.take_skips()).count() > 0
}
