//! Decides when the gate goes in front of the allocator of CPython's objects, and keeps it there.

use std::time::Instant;

use anyhow::{Result, ensure};
use memtrace_common::sampling::MAX_INTERVAL;

use super::arenas::Stage;
use super::code_map::CodeMap;
use super::gating::{Allocator, Gated, Gating};
use super::links::Linker;
use crate::gate::{Gate, Plan, object_tables};
use crate::govern::Backoff;
use crate::kernel::TraceSlot;
use crate::model::{GateUse, Notice};
use crate::runtime::ObjectAllocator;
use crate::target::{Hold, Process};

enum State {
    /// Nobody has looked yet whether the process has such a gate already.
    Unexamined,
    Absent(Backoff),
    Present(Gated),
    /// The interpreter takes all its objects from `malloc`.
    Needless,
}

/// What speaks for the gate, and the means to put it in.
pub(super) struct Occasion<'a> {
    pub(super) code: &'a CodeMap,
    pub(super) process: &'a Process,
    pub(super) hold: Option<&'a Hold>,
    pub(super) arenas: Stage,
    pub(super) malloc_has_gate: bool,
    pub(super) linker: Linker<'a>,
    pub(super) slot: &'a TraceSlot,
}

pub(super) struct ObjectGate {
    state: State,
    /// Why there is no gate, though one is wanted.
    refusal: Option<String>,
}

impl ObjectGate {
    pub(super) fn new() -> Self {
        Self { state: State::Unexamined, refusal: None }
    }

    pub(super) fn gated(&mut self) -> Option<&mut Gated> {
        match &mut self.state {
            State::Present(gated) => Some(gated),
            State::Unexamined | State::Absent(_) | State::Needless => None,
        }
    }

    pub(super) fn gate(&self) -> Option<&Gate> {
        match &self.state {
            State::Present(gated) => Some(&gated.gate),
            State::Unexamined | State::Absent(_) | State::Needless => None,
        }
    }

    /// Stops listening to the gate. Its pointers stay until the process is cleaned.
    pub(super) fn unlink(&mut self) {
        if let Some(gate) = self.gate() {
            // A hook that is not Python's own may hide the pointers from the cleaning. Writing to the gate
            // fails only if the process has gone.
            if !gate.is_applied() {
                let _ = gate.steer(MAX_INTERVAL, 1, 1);
            }
            *self = Self::new();
        }
    }

    /// Says why the objects are not seen, if that matters with the arenas at this stage.
    pub(super) fn notice(&self, arenas: Stage) -> Option<Notice> {
        let matters = matches!(self.state, State::Absent(_))
            && (arenas == Stage::Growing || self.refusal.is_some());
        matters.then(|| Notice::ObjectsUnseen { cause: self.refusal.clone() })
    }

    /// Drops a gate whose pointers the interpreter has set back, as it does while it starts. Returns whether
    /// there was one, whose frees have then gone unseen.
    pub(super) fn drop_if_bypassed(&mut self) -> bool {
        let is_bypassed = self.gate().is_some_and(Gate::is_bypassed);
        if is_bypassed {
            *self = Self::new();
        }
        is_bypassed
    }

    /// Takes over a gate that is there, or puts one in if it is time. Returns whether it has done either.
    pub(super) fn attend(
        &mut self,
        occasion: &Occasion<'_>,
        gating: &mut Gating,
        notices: &mut Vec<Notice>,
    ) -> bool {
        let &Occasion { code, process, hold, arenas, linker, slot, .. } = occasion;
        let mut interpreters = code
            .libraries()
            .filter_map(|it| Some((it, ObjectAllocator::of(it.binary(), it.bias())?)));
        let (State::Unexamined | State::Absent(_), Some((library, objects))) =
            (&self.state, interpreters.next())
        else {
            return false;
        };
        let (is_new, is_wanted) =
            (matches!(self.state, State::Unexamined), self.is_wanted(occasion, gating));
        if is_new {
            self.state = State::Absent(Backoff::new(Instant::now()));
            // A launched interpreter is not ready for the gate until it maps its first arena.
            slot.hold_on_mappings(if gating.needs_holds() { objects.arena_sizes() } else { 0..0 });
        } else if !is_wanted && hold.is_none() {
            return false;
        }
        let mut obtain = || -> Result<Option<State>> {
            let Some(tables) = object_tables(process, objects.tables(), &library.code())? else {
                return Ok(Some(State::Needless));
            };
            // pymalloc serves both domains with the same functions, and mimalloc does not.
            let is_usual =
                objects.largest().is_none() || tables[0].functions == tables[1].functions;
            ensure!(is_usual, "it runs with PYTHONMALLOC=mimalloc");
            let plan = Some(Plan::Tables { tables, largest: objects.largest() });
            let allocator = Allocator { library, code, process, linker, plan };
            Ok(match gating.existing(allocator, notices)? {
                None if is_wanted => {
                    let gated = gating.add(allocator, hold)?;
                    let is_for_growth =
                        arenas == Stage::Growing && gating.usage() == GateUse::WhenBusy;
                    notices.extend(is_for_growth.then_some(Notice::GateForObjects));
                    Some(State::Present(gated))
                }
                found => found.map(State::Present),
            })
        };
        match obtain() {
            Ok(Some(state)) => *self = Self { state, refusal: None },
            Err(error) if is_wanted => self.put_off(&error),
            Ok(None) | Err(_) => return false,
        }
        slot.hold_on_mappings(0..0);
        self.gate().is_some()
    }

    fn is_wanted(&self, occasion: &Occasion<'_>, gating: &Gating) -> bool {
        let is_due =
            !matches!(self.state, State::Absent(attempts) if !attempts.is_due(Instant::now()));
        is_due
            && match gating.usage() {
                GateUse::Never => false,
                _ if gating.needs_holds() => {
                    occasion.hold.is_some() && occasion.arenas >= Stage::InUse
                }
                GateUse::Always => true,
                GateUse::WhenBusy => occasion.malloc_has_gate || occasion.arenas == Stage::Growing,
            }
    }

    fn put_off(&mut self, error: &anyhow::Error) {
        self.refusal = Some(format!("{error:#}"));
        if let State::Absent(attempts) = &mut self.state {
            attempts.put_off(Instant::now());
        }
    }
}
