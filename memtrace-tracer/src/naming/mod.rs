//! Names each tick's new stacks, and passes the tick on. This has a thread of its own, since reading
//! a large program's DWARF takes seconds.

mod coverage;
mod debug_cache;
mod debuginfod;
mod downloads;
mod locations;
mod memory;
mod readers;
mod stacks;
mod symbols;
mod totals;

use std::collections::HashMap;
use std::sync::mpsc::Receiver;
use std::time::{Duration, Instant};

use anyhow::Result;
use memtrace_common::ledger::StackHash;
use memtrace_profile::record::Update;
use memtrace_profile::time::Tick;
use memtrace_profile::trace::{EndReason, TraceId};

pub(crate) use self::debug_cache::DebugCache;
pub use self::memory::return_free_memory;
use self::memory::return_unused_code;
use self::stacks::TraceNames;
use self::symbols::Symbols;
use crate::kernel::KernelNames;
use crate::model::{NamedTick, RawTick};
use crate::survey::Surveyor;

/// After this many ticks, the work that only memtrace's start takes is done.
const STARTING_TICKS: u64 = 2;
/// How long the end of tracing waits for debug files that are on their way.
const PATIENCE: Duration = Duration::from_secs(15);
/// Meanwhile it looks this often whether a failed request is due to be repeated.
const RETRY_CHECK: Duration = Duration::from_millis(200);

/// Runs until `ticks` ends. `on_allocator_stacks` is told of the stacks through which a trace's
/// allocator turns out to map memory.
pub(crate) fn run(
    ticks: Receiver<RawTick>,
    kernel: KernelNames,
    debug_cache: DebugCache,
    surveyor: &Surveyor,
    on_allocator_stacks: impl Fn(TraceId, Vec<StackHash>),
    mut store: impl FnMut(NamedTick) -> Result<()>,
) -> Result<()> {
    let mut symbols = Symbols::new(kernel, debug_cache);
    let mut traces: HashMap<TraceId, TraceNames> = HashMap::new();
    let mut last_complete = Tick::default();
    for (count, RawTick { updates, complete_before, queries }) in (1_u64..).zip(ticks) {
        let mut named = rename(&mut symbols, &mut traces, Duration::ZERO);
        for mut update in updates {
            let id = update.trace.id;
            update.extras.surveyed = surveyor.growth_of(id);
            // A forked child that only went on to exec is not worth a trace.
            let is_fleeting = update.trace.end.is_some_and(|end| end.reason == EndReason::Exec)
                && update.changes.is_empty()
                && !traces.contains_key(&id);
            if !is_fleeting {
                let (update, allocators) = traces.entry(id).or_default().name(update, &mut symbols);
                named.push(update);
                if !allocators.is_empty() {
                    on_allocator_stacks(id, allocators);
                }
            }
        }
        let surveys = surveyor.exchange(&mut named);
        store(NamedTick { updates: named, surveys, complete_before })?;
        surveyor.answer_for_stacks(|id, stack| traces.get(&id)?.number_of(stack));
        drop(queries);
        last_complete = complete_before;
        traces.retain(|_, names| names.is_live() || names.awaits_debug_files());
        symbols.evict_idle(|binary| traces.values().any(|names| names.has_frames_in(binary)));
        if count == STARTING_TICKS {
            return_free_memory();
            // Locked memory cannot be given back, and then merely stays.
            let _ = return_unused_code();
        }
    }
    let deadline = Instant::now() + PATIENCE;
    while let Some(patience) = deadline.checked_duration_since(Instant::now())
        && traces.values().any(TraceNames::awaits_debug_files)
    {
        let updates = rename(&mut symbols, &mut traces, patience.min(RETRY_CHECK));
        if !updates.is_empty() {
            store(NamedTick { updates, surveys: Vec::new(), complete_before: last_complete })?;
        }
    }
    Ok(())
}

/// Names anew the frames of the binaries whose debug files have arrived.
fn rename(
    symbols: &mut Symbols,
    traces: &mut HashMap<TraceId, TraceNames>,
    patience: Duration,
) -> Vec<Update> {
    symbols.receive_downloads(patience);
    traces.values_mut().filter_map(|names| names.rename(symbols)).collect()
}
