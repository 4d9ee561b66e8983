//! From an address in Go code to the functions and lines there, as Go's own stack traces give them.

use memtrace_common::address::ElfAddress;
use memtrace_profile::record::Function;

use super::program::GoProgram;
use crate::binary::Binary;
use crate::file::MappedFile;
use crate::truncation::guarded;

/// No real function has inlined calls this deep.
const MAX_DEPTH: usize = 128;

pub struct GoNames {
    program: GoProgram,
    file: MappedFile,
}

/// One function at an address, inlined or not.
pub struct GoCall {
    pub function: Function,
    /// An address whose innermost function is this one. Go's profiles have such an address for each.
    pub address: ElfAddress,
    is_wrapper: bool,
}

impl GoNames {
    /// `None` if the binary is no Go program, or if its file has been overwritten.
    pub fn of(binary: &Binary) -> Option<Self> {
        Some(Self { program: binary.go()?.clone(), file: binary.map()? })
    }

    /// The functions at an address, innermost first. There are none outside of Go's code.
    pub fn calls_at(&self, ElfAddress(mut address): ElfAddress) -> Vec<GoCall> {
        let read = || {
            let outer = self.program.table(self.file.bytes()).function_at(address)?;
            let text = |bytes| String::from_utf8_lossy(bytes).into_owned();
            let mut calls = Vec::new();
            while calls.len() < MAX_DEPTH {
                let inlined = outer.inlined_at(address);
                let (name, id) =
                    inlined.as_ref().map_or((outer.name(), outer.id()), |it| (it.name, it.id));
                let (file, line) = (outer.file_at(address).map(text), outer.line_at(address));
                calls.push(GoCall {
                    function: Function { name: text(name), file, line },
                    address: ElfAddress(address),
                    is_wrapper: self.program.is_wrapper(id),
                });
                let Some(inlined) = inlined else { break };
                address = inlined.call_site;
            }
            Some(calls)
        };
        guarded(read).flatten().unwrap_or_default()
    }

    /// The function at an address, then each one inlined there. Wrappers are left out, unless that leaves none.
    pub(crate) fn functions(&self, address: ElfAddress) -> Vec<Function> {
        let mut calls = self.calls_at(address);
        if calls.iter().any(|call| !call.is_wrapper) {
            calls.retain(|call| !call.is_wrapper);
        }
        calls.into_iter().rev().map(|call| call.function).collect()
    }
}
