//! Where the kernel finds the unwind rules of a gate.
//!
//! A gate's stubs depend on its allocator, so their rules are kept at the far end of that allocator's own
//! table, where no file has code. A gate whose allocator is not known gets the table of [`ModuleId::GATE`].

use memtrace_binary::Binary;
use memtrace_common::address::{Address, Bias};
use memtrace_common::arch::Rule;
use memtrace_common::frame::{CodeRange, Frame, ModuleId};
use memtrace_gate::unwind_rules;

/// In an allocator's table, its gate begins at this address.
const START: u64 = 0xffff_fff0_0000;

/// The rows of a binary's table: its own, and then those of any gate that it can get.
pub(super) fn with_own(binary: &Binary) -> impl Iterator<Item = (u64, Rule)> {
    let own = binary.rules().map(|(address, rule)| (address.0, rule));
    let of_gate = binary.plan().gate().map(|plan| unwind_rules(Some(plan))).unwrap_or_default();
    own.take_while(|&(address, _)| address < START)
        .chain(of_gate.into_iter().map(|(offset, rule)| (START + offset, rule)))
}

/// What the table of a process's code holds for the gate at an address.
pub(crate) fn code_range(Address(gate): Address, allocator: Option<ModuleId>) -> CodeRange {
    match allocator {
        Some(module) => CodeRange::new(module, Bias(gate.wrapping_sub(START))),
        None => CodeRange::new(ModuleId::GATE, Bias(gate)),
    }
}

/// Gives a frame back to the gate, if it has passed for one of the allocator's.
pub(crate) fn restore(frame: &mut Frame) {
    if frame.module().is_file() && frame.address() >= START {
        *frame = Frame::new(ModuleId::GATE, frame.address() - START);
    }
}
