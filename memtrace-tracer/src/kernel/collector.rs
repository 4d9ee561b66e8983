//! Takes in what the programs produce: the ring of events, and each tick's maps of changes. There is
//! one collector, and only the engine's loop uses it.

use std::collections::HashMap;
use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;

use anyhow::Result;
use aya::maps::{MapData, RingBuf};
use memtrace_common::event::RING_BYTES;
use memtrace_common::ledger::{ChangeKey, Clock};
use memtrace_common::sampling::RawWeight;
use memtrace_common::shared::Shared;
use memtrace_profile::time::Tick;
use memtrace_profile::trace::TraceId;

use super::events::{Event, raw_change};
use super::loaded::Kernel;
use super::map::{Map, SharedArray};
use super::programs::Log;
use crate::model::RawChange;

/// For each key, this has what was allocated and what was freed.
pub(super) type Changes = Map<ChangeKey, [RawWeight; 2]>;

/// The changes that the maps gathered between two turns.
pub(crate) type Gathered = HashMap<TraceId, Vec<RawChange>>;

pub(crate) struct Collector {
    kernel: Arc<Kernel>,
    events: RingBuf<MapData>,
    lost_life_events: SharedArray<Shared>,
    clock: Clock,
    clock_map: Map<u32, Clock>,
    /// The programs fill one of these while the other is emptied.
    changes: [Changes; 2],
    spilled: SharedArray<Shared>,
    log: Log,
}

impl Collector {
    pub(crate) fn new(kernel: Arc<Kernel>, tick: Tick) -> Result<Self> {
        let programs = kernel.programs();
        let (clock, clock_map) = (Clock::new(tick.0), programs.map("CLOCK")?);
        clock_map.set(&0, &clock)?;
        Ok(Self {
            events: programs.take_ring("EVENTS")?,
            lost_life_events: programs.shared_array("LOST_LIFE_EVENTS")?,
            clock,
            clock_map,
            changes: [programs.map("CHANGES_0")?, programs.map("CHANGES_1")?],
            spilled: programs.shared_array("SPILLED")?,
            log: programs.take_log()?,
            kernel,
        })
    }

    pub(crate) fn clock(&self) -> Clock {
        self.clock
    }

    /// The tick that the programs are filling.
    pub(crate) fn tick(&self) -> Tick {
        Tick(self.clock.second())
    }

    /// Has the programs fill `next`, which may be the same tick again, and returns what they have
    /// gathered until now.
    pub(crate) fn turn_over(&mut self, next: Tick) -> io::Result<Gathered> {
        let (filled, period_ns) = (self.clock, self.kernel.cpu_period_ns());
        self.clock = filled.flipped(next.0);
        self.clock_map.set(&0, &self.clock)?;
        // A program that read the old clock may still be adding to the old side.
        self.kernel.wait_for_programs()?;
        self.log.flush();
        let mut gathered = Gathered::new();
        let mut visit = |key: &ChangeKey, &weights: &[RawWeight; 2]| {
            let change = raw_change(key, weights, filled, period_ns);
            gathered.entry(TraceId(key.trace)).or_default().push(change);
        };
        if self.spilled.as_slice()[filled.side()].take() != 0
            && let Some(more) = self.kernel.more_changes(filled)
        {
            more.drain(&mut visit)?;
        }
        self.changes[filled.side()].drain(visit)?;
        Ok(gathered)
    }

    /// The descriptor is readable while there are events, also while the first is still being written.
    pub(crate) fn events_fd(&self) -> BorrowedFd<'_> {
        self.events.as_fd()
    }

    /// Takes every event that is ready, but no more than one ringful, however fast they come.
    pub(crate) fn take_events(&mut self) -> Vec<Event> {
        let (mut events, mut bytes) = (Vec::new(), 0);
        while bytes < RING_BYTES
            && let Some(record) = self.events.next()
        {
            bytes += record.len();
            events.extend(Event::decode(&record, self.kernel.cpu_period_ns()));
        }
        events
    }

    /// Whether the ring has turned away a fork, an exec or an exit since the last call.
    pub(crate) fn has_lost_life_events(&mut self) -> bool {
        self.lost_life_events.as_slice()[0].take() != 0
    }
}
