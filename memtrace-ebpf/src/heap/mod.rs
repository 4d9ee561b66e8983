//! From probe hits to blocks. A hit comes from the allocator's own code, or from a gate.

mod account;
mod direct;
mod gate;
mod private;
mod table;

use memtrace_common::probe::{Flags, Probe, Role};

use crate::arch;
use crate::arch::pt_regs;
use crate::maps::HITS;
use crate::trace::Trace;

/// Handles one hit. Returns `Some` if a call has begun whose return must be seen.
#[inline(always)]
pub(crate) fn hit(probe: Probe, registers: &pt_regs) -> Option<()> {
    let trace = Trace::in_slot(probe.slot)?;
    // SAFETY: the value is this CPU's. Preemption can at worst lose a count.
    let hits = unsafe { &mut *HITS.get_ptr_mut(probe.slot.0.into())? };
    if probe.role == Role::RETURNED {
        hits.returns += 1;
    } else if probe.flags.contains(Flags::STEPPED) {
        hits.stepped += 1;
    } else if probe.flags.contains(Flags::CALLED) {
        hits.called += 1;
    } else {
        hits.emulated += 1;
    }
    match probe.role {
        Role::FREE => account::free(trace, direct::argument(registers, probe.pointer)),
        Role::RETURNED | Role::RET => _ = direct::leave(trace, probe, registers, hits),
        Role::GATE_TAKE => _ = gate::take(trace, registers),
        Role::GATE_SAMPLE => _ = gate::sample(trace, probe, registers),
        Role::DESTROY_HEAP | Role::DELETE_HEAP | Role::SHARE_HEAP => {
            _ = private::called(trace, probe.role, direct::argument(registers, probe.pointer))
        }
        Role::GATE_HEAP => {
            let role = Role(arch::gate_role(registers));
            private::called(trace, role, arch::first_argument(registers));
        }
        _ => return direct::enter(trace, probe, registers, hits),
    }
    None
}
