//! Names each tick's new stacks, and passes the tick on. This has a thread of its own, since reading
//! a large program's DWARF takes seconds.

mod debuginfod;
mod demangle;
mod stacks;
mod symbols;

use std::collections::HashMap;
use std::sync::mpsc::Receiver;
use std::time::{Duration, Instant};

use anyhow::Result;
use memtrace_profile::record::Update;
use memtrace_profile::trace::{EndReason, TraceId};

use self::stacks::TraceNames;
use self::symbols::Symbols;
use crate::collect::RawTick;
use crate::kernel::KernelNames;

/// How long the end of tracing waits for debug files that are on their way.
const PATIENCE: Duration = Duration::from_secs(15);

pub(crate) fn run(
    ticks: Receiver<RawTick>,
    kernel: KernelNames,
    mut store: impl FnMut(Vec<Update>) -> Result<()>,
) -> Result<()> {
    let mut symbols = Symbols::new(kernel);
    let mut traces: HashMap<TraceId, TraceNames> = HashMap::new();
    for RawTick { updates, waiting } in ticks {
        let mut named = rename(&mut symbols, &mut traces, Duration::ZERO);
        for update in updates {
            // A forked child that only went on to exec is not worth a trace.
            let is_fleeting = update.trace.end.is_some_and(|end| end.reason == EndReason::Exec)
                && update.changes.is_empty()
                && !traces.contains_key(&update.trace.id);
            if !is_fleeting {
                named.push(traces.entry(update.trace.id).or_default().name(update, &mut symbols));
            }
        }
        store(named)?;
        drop(waiting);
        traces.retain(|_, names| {
            names.is_live() || names.modules().any(|module| symbols.is_fetching(module))
        });
        symbols.evict_idle();
    }
    let deadline = Instant::now() + PATIENCE;
    while let Some(patience) = deadline.checked_duration_since(Instant::now())
        && traces.values().flat_map(TraceNames::modules).any(|module| symbols.is_fetching(module))
    {
        store(rename(&mut symbols, &mut traces, patience))?;
    }
    Ok(())
}

/// Names anew the frames of the modules whose debug files have arrived.
fn rename(
    symbols: &mut Symbols,
    traces: &mut HashMap<TraceId, TraceNames>,
    patience: Duration,
) -> Vec<Update> {
    let build_ids = symbols.take_fetched(patience);
    let mut updates = Vec::new();
    for build_id in &build_ids {
        updates.extend(traces.values().filter_map(|names| names.rename(build_id, symbols)));
    }
    updates
}

#[cfg(feature = "fuzz")]
pub(crate) fn fuzz(symbol: &str) {
    demangle::plain_name(symbol);
}
