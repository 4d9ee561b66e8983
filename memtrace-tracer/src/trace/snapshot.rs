//! Finishes a walk that the kernel handed over, from a copy of the stack.

use memtrace_common::address::Address;
use memtrace_common::arch::Rule;
use memtrace_common::event;
use memtrace_common::frame::Frame;
use memtrace_common::memory::{Memory, ReturnProbes, replaced_at};
use memtrace_common::walk::{RuntimeWalker, Target, Walk, hotspot, python};

use super::code_map::CodeMap;
use crate::model::RawStack;
use crate::runtime::Runtimes;
use crate::target::TargetMemory;

/// What lies within this many bytes past the copy is taken for the rest of the stack.
const REST_OF_STACK_BYTES: u64 = 64 << 10;

/// `bytes` are those of the stack, from the stack pointer up. `python` are the words of any Python frames.
pub(super) fn walk(
    event::Snapshot { registers, return_probes, .. }: &event::Snapshot,
    bytes: &[u8],
    python: &[Frame],
    code: &CodeMap,
    runtimes: &Runtimes,
) -> RawStack {
    let stack =
        StackCopy { base: registers.sp, bytes, return_probes, elsewhere: runtimes.memory() };
    let walk = Walk::run(registers, python, &Snapshot { code, walkers: runtimes.walkers(), stack });
    RawStack::new(walk.frames[..walk.depth() as usize].into(), walk.outcome())
}

struct Snapshot<'a> {
    code: &'a CodeMap,
    walkers: Vec<RuntimeWalker>,
    stack: StackCopy<'a>,
}

impl Target for Snapshot<'_> {
    fn locate(&self, pc: u64) -> (Frame, Rule) {
        let mut runtimes = self.walkers.iter().filter_map(RuntimeWalker::code);
        match runtimes.find(|(range, _)| range.contains(&Address(pc))) {
            Some((_, marker)) => (Frame::new(marker, pc), Rule::UNKNOWN),
            None => self.code.locate(Address(pc)),
        }
    }

    /// Events are taken in in order, so all code that the stack can pass through is known by now.
    fn is_new_code(&self, _: u64) -> bool {
        false
    }

    fn stack(&self) -> impl Memory {
        StackCopy { elsewhere: None, ..self.stack }
    }

    fn stack_and_runtime(&self) -> impl Memory {
        self.stack
    }

    fn hotspot(&self) -> Option<&hotspot::Walker> {
        self.walkers.iter().find_map(RuntimeWalker::as_hotspot)
    }

    fn python(&self) -> Option<&python::Walker> {
        self.walkers.iter().find_map(RuntimeWalker::as_python)
    }
}

#[derive(Clone, Copy)]
struct StackCopy<'a> {
    base: u64,
    bytes: &'a [u8],
    return_probes: &'a ReturnProbes,
    /// The process's memory as it is now, which is good only for a runtime's own structures.
    elsewhere: Option<&'a TargetMemory>,
}

impl Memory for StackCopy<'_> {
    fn read(&self, address: u64) -> Option<u64> {
        let offset = address.wrapping_sub(self.base);
        // The part of the stack that was not copied has changed since, and must not be read.
        if offset < self.bytes.len() as u64 + REST_OF_STACK_BYTES {
            self.bytes.get(offset as usize..)?.first_chunk().map(|&word| u64::from_le_bytes(word))
        } else {
            self.elsewhere?.read(address)
        }
    }

    fn replaced_return_address(&self, slot: u64) -> Option<u64> {
        replaced_at(self.return_probes, slot)
    }
}
