//! Asks the kernel for the name of one of its own functions. Reading `/proc/kallsyms` instead would
//! take a tenth of a second, tens of megabytes, and one more capability.

use std::ffi::CStr;
use std::os::fd::{AsFd, OwnedFd};

use anyhow::Result;
use aya_obj::generated::bpf_prog_type::BPF_PROG_TYPE_RAW_TRACEPOINT;
use memtrace_common::kernel::SymbolText;

use super::loaded::Kernel;
use super::map::Map;
use super::sys::{self, AttachType};

pub(crate) struct KernelNames {
    program: OwnedFd,
    answer: Map<u32, SymbolText>,
}

impl KernelNames {
    pub(crate) fn load(kernel: &Kernel) -> Result<Self> {
        let programs = kernel.programs();
        let program = programs.load(
            "name_address",
            BPF_PROG_TYPE_RAW_TRACEPOINT,
            AttachType::Unspecified,
            0,
        )?;
        Ok(Self { program, answer: programs.map("SYMBOL")? })
    }

    /// The function at `address`, and the offset into it.
    pub(crate) fn function(&mut self, address: u64) -> Option<(String, u64)> {
        sys::run_once(self.program.as_fd(), &[address]).ok()?;
        let answer = self.answer.get(&0).ok()?;
        // The answer reads `name+0x1a/0x90 [module]`, or else is the bare address.
        let (name, rest) =
            CStr::from_bytes_until_nul(&answer).ok()?.to_str().ok()?.split_once("+0x")?;
        Some((name.to_owned(), u64::from_str_radix(rest.split_once('/')?.0, 16).ok()?))
    }
}
