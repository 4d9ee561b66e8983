//! Reads a few bytes of a process's code through BPF, as the probes read its stack.
//!
//! Under Yama's `ptrace_scope` 3 nobody may open `/proc/PID/mem`. But before direct probes go on a
//! process that has had a gate, memtrace must know whether the gate's jumps are still in its code.

use std::io::Read;
use std::os::fd::{AsFd, OwnedFd};

use anyhow::Result;
use memtrace_common::address::Address;
use memtrace_common::kernel::Peek;

use super::layout::Layout;
use super::map::Map;
use super::programs::Programs;
use super::sys;
use crate::model::Pid;

pub(crate) struct Peeker {
    program: OwnedFd,
    request: Map<u32, Peek>,
}

impl Peeker {
    /// This loads a copy of the BPF object, since `memtrace detach` has no tracer.
    pub(crate) fn load() -> Result<Self> {
        let programs = Programs::new(&Layout::read()?)?;
        Ok(Self { program: programs.load_iterator("peek_memory")?, request: programs.map("PEEK")? })
    }

    /// Whether the process has the `expected` bytes, at most [`Peek::MAX_BYTES`], at `address`.
    pub(crate) fn finds(&mut self, pid: Pid, address: Address, expected: &[u8]) -> Result<bool> {
        self.request.set(&0, &Peek { address: address.0, length: expected.len() as u64 })?;
        // Every live thread gives the same bytes, and none gives any if the address is not mapped.
        let mut found = Vec::new();
        sys::iterate_threads(self.program.as_fd(), pid)?.read_to_end(&mut found)?;
        Ok(found.starts_with(expected))
    }
}
