//! Follows the arenas from which CPython takes its small objects.
//!
//! An arena is mapped for whichever line needs one more object at a new peak, and a leak then fills what
//! that line's temporaries have left. So the stack of the call blames the wrong line, and is never shown.

use std::collections::HashMap;

use memtrace_common::arch::syscall;
use memtrace_common::event::Mapping as Call;
use memtrace_common::frame::ModuleId;

use super::library::Library;
use crate::model::RawStack;
use crate::runtime::ObjectAllocator;

/// The arenas count as growing once they have gained this much in the trace.
const GROWTH_BYTES: u64 = 1 << 20;
/// An allocator that has mapped all in advance shows its growth only in that of the whole process.
const ANONYMOUS_GROWTH_BYTES: u64 = 4 << 20;

/// How far the arenas have come in a trace.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Stage {
    Unseen,
    /// One has been mapped, so the interpreter has chosen its allocator.
    InUse,
    Growing,
}

pub(super) struct Arenas {
    allocator: ObjectAllocator,
    module: ModuleId,
    stage: Stage,
    /// The size of each arena that has been mapped in the trace, by its address, until they count as growing.
    new: HashMap<u64, u64>,
}

impl Arenas {
    pub(super) fn of(library: &Library) -> Option<Self> {
        let allocator = ObjectAllocator::of(library.binary(), library.bias())?;
        Some(Self {
            allocator,
            module: library.module().id(),
            stage: Stage::Unseen,
            new: HashMap::new(),
        })
    }

    pub(super) fn stage(&self) -> Stage {
        self.stage
    }

    /// Takes in a call that was made from this `stack`, and returns whether it has mapped an arena.
    pub(super) fn on_call(&mut self, call: &Call, stack: Option<&RawStack>) -> bool {
        let [address, length, ..] = call.arguments;
        if call.number == syscall::MUNMAP {
            self.new.remove(&address);
        }
        // The innermost frame is libc's.
        let caller = stack.and_then(|stack| stack.frames.get(1));
        let is_arena =
            self.allocator.is_arena(call) && caller.is_some_and(|it| it.module() == self.module);
        if is_arena && self.stage < Stage::Growing {
            self.stage = Stage::InUse;
            self.new.insert(call.result, length);
        }
        is_arena
    }

    /// Judges the arenas at the end of a tick, by when a passing peak has given its own back.
    pub(super) fn on_turn(&mut self, anonymous_growth: u64) {
        let has_grown = match self.allocator.maps_as_it_grows() {
            true => self.new.values().sum::<u64>() >= GROWTH_BYTES,
            false => anonymous_growth >= ANONYMOUS_GROWTH_BYTES,
        };
        if has_grown {
            (self.stage, self.new) = (Stage::Growing, HashMap::new());
        }
    }
}
