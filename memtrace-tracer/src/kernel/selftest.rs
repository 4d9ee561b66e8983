//! Finds the best kind of link that works, and what a hit costs, by probing ourselves.

use std::fs::File;
use std::sync::Arc;
use std::thread;

use anyhow::{Context, Result, ensure};
use memtrace_common::address::{Address, FileOffset};
use memtrace_common::probe::{Flags, Probe, Role, Site};
use memtrace_common::trace::Hits;
use memtrace_profile::trace::TraceId;

use super::slots::Slots;
use super::uprobes::{LinkKind, Uprobes};
use crate::model::{DebugSwitches, Pid};
use crate::target::thread_cpu_time;
use crate::target::{Process, arch};

/// A trap also slows the code that runs after it, which a loop of nothing but traps does not show.
const AFTERMATH: f64 = 1.2;
/// At each hit, the kernel's `handler_chain` asks every link on the instruction whether the process is its.
const OTHER_LINK_NS: u64 = 20;

/// The CPU time of one hit of each kind, with the short path of our program.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Costs {
    emulated_ns: u64,
    stepped_ns: u64,
    return_ns: u64,
}

impl Costs {
    /// The time that these hits took, on a file where `others` other traces have links too.
    pub(super) fn of(self, hits: Hits, others: u64) -> u64 {
        // A session link to another process asks for a return probe on every allocation, and the
        // kernel does not report those returns to the link that declined them.
        let returns = if others > 0 { hits.returns.max(hits.emulated / 2) } else { hits.returns };
        hits.emulated * self.emulated_ns
            + hits.stepped * self.stepped_ns
            + returns * self.return_ns
            + (hits.emulated + hits.stepped + returns) * others * OTHER_LINK_NS
    }
}

pub(super) fn best_link(
    uprobes: &Uprobes,
    slots: &Arc<Slots>,
    debug: DebugSwitches,
) -> Result<(LinkKind, Costs)> {
    let kinds: &[LinkKind] = if debug.contains(DebugSwitches::CLASSIC_LINKS) {
        &[LinkKind::Classic]
    } else if debug.contains(DebugSwitches::MULTI_LINKS) {
        &[LinkKind::Multi, LinkKind::Classic]
    } else {
        &[LinkKind::Session, LinkKind::Multi, LinkKind::Classic]
    };
    let mut outcome = Err(anyhow::anyhow!("no kind of link is allowed"));
    for &kind in kinds {
        outcome = measure(uprobes, slots, kind).map(|costs| (kind, costs));
        match &outcome {
            Ok((_, costs)) => {
                tracing::debug!("using {kind}: {costs:?}");
                break;
            }
            Err(error) => tracing::debug!("{kind} do not work: {error:#}"),
        }
    }
    outcome
        .context("cannot attach a uprobe. Before Linux 6.6 that takes CAP_SYS_ADMIN: run as root")
}

fn measure(uprobes: &Uprobes, slots: &Arc<Slots>, kind: LinkKind) -> Result<Costs> {
    let functions: [(extern "C" fn(), Probe); 3] = [
        (arch::emulated_function, Probe::new(Role::FREE, Flags::empty())),
        (arch::stepped_function, Probe::new(Role::FREE, Flags::STEPPED)),
        (arch::failing_malloc, Probe::new(Role::ALLOCATE, Flags::empty())),
    ];
    let mappings = Process::open(Pid::own())?.mappings()?;
    let site = |(function, probe): (extern "C" fn(), Probe)| {
        let address = Address(function as usize as u64);
        let mapping = mappings.iter().find(|mapping| mapping.range.contains(&address))?;
        Some(Site { offset: FileOffset(mapping.offset.0 + (address - mapping.range.start)), probe })
    };
    let sites: Option<Vec<Site>> = functions.into_iter().map(site).collect();
    let slot = slots.take(TraceId(u32::MAX), Box::new(|| {})).context("there is no free slot")?;
    let program = File::open("/proc/self/exe")?;
    let _links = uprobes.attach(
        kind,
        &program,
        &sites.context("our own code is not mapped")?,
        Pid::own(),
        &slot,
    )?;
    slot.start();

    // The calls are made on another thread, because the pid filter of multi-uprobe links lets only
    // the first thread through on Linux 6.6 to 6.9.
    let timing =
        thread::spawn(move || functions.map(|(function, _)| nanoseconds_per_call(function)));
    let [emulated_ns, stepped_ns, both_ns] =
        timing.join().ok().context("the timing thread failed")?;
    let hits = slot.totals().hits;
    ensure!(hits.emulated > 0 && hits.stepped > 0 && hits.returns > 0, "probes missed a thread");
    let [emulated_ns, stepped_ns, return_ns] =
        [emulated_ns, stepped_ns, both_ns.saturating_sub(emulated_ns)]
            .map(|ns| (ns as f64 * AFTERMATH) as u64);
    Ok(Costs { emulated_ns, stepped_ns, return_ns })
}

/// The median of several short runs, in CPU time.
fn nanoseconds_per_call(function: extern "C" fn()) -> u64 {
    const CALLS: u32 = 100;
    let mut runs = [(); 9].map(|()| {
        let start = thread_cpu_time();
        (0..CALLS).for_each(|_| function());
        thread_cpu_time().saturating_sub(start) / CALLS
    });
    runs.sort_unstable();
    runs[runs.len() / 2].as_nanos() as u64
}
