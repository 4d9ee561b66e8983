//! Finds the best kind of link that works, and what a hit costs, by probing ourselves.

use std::fs::{self, File};
use std::sync::Arc;
use std::thread;

use anyhow::{Context, Result, ensure};
use memtrace_common::address::{Address, FileOffset};
use memtrace_common::probe::{Flags, Probe, Role, Site};
use memtrace_common::trace::Hits;
use memtrace_profile::trace::TraceId;

use super::closer::Links;
use super::slots::{Slots, TraceSlot};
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
    /// This is `None` unless the kernel turns a probe on a `nop` into a system call.
    called_ns: Option<u64>,
}

impl Costs {
    pub(super) fn has_calling_probes(self) -> bool {
        self.called_ns.is_some()
    }

    /// The time that these hits took, on a file where `others` other traces have links too.
    pub(super) fn of(self, hits: Hits, others: u64) -> u64 {
        // A session link to another process asks for a return probe on every allocation, and the
        // kernel does not report those returns to the link that declined them.
        let returns = if others > 0 { hits.returns.max(hits.emulated / 2) } else { hits.returns };
        hits.emulated * self.emulated_ns
            + hits.stepped * self.stepped_ns
            + hits.called * self.called_ns.unwrap_or(0)
            + returns * self.return_ns
            + (hits.on_instructions() + returns) * others * OTHER_LINK_NS
    }
}

type Probed = (extern "C" fn(), Probe);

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
    let functions: [Probed; 3] = [
        (arch::emulated_function, Probe::new(Role::FREE, Flags::empty())),
        (arch::stepped_function, Probe::new(Role::FREE, Flags::STEPPED)),
        (arch::failing_malloc, Probe::new(Role::ALLOCATE, Flags::empty())),
    ];
    let slot = slots.take(TraceId(u32::MAX), Box::new(|| {})).context("there is no free slot")?;
    let _links = probe_own(uprobes, kind, &functions, &slot)?;
    slot.start();

    // The calls are made on another thread, because the pid filter of multi-uprobe links lets only
    // the first thread through on Linux 6.6 to 6.9.
    let timing =
        thread::spawn(move || functions.map(|(function, _)| nanoseconds_per_call(function)));
    let [emulated_ns, stepped_ns, both_ns] =
        timing.join().ok().context("the timing thread failed")?;
    let hits = slot.totals().hits;
    ensure!(hits.emulated > 0 && hits.stepped > 0 && hits.returns > 0, "probes missed a thread");
    let called_ns = measure_nop(uprobes, kind, &slot)
        .inspect_err(|error| tracing::debug!("a gate's probes will trap: {error:#}"));
    let with_aftermath = |ns: u64| (ns as f64 * AFTERMATH) as u64;
    Ok(Costs {
        emulated_ns: with_aftermath(emulated_ns),
        stepped_ns: with_aftermath(stepped_ns),
        return_ns: with_aftermath(both_ns.saturating_sub(emulated_ns)),
        called_ns: called_ns.ok().map(with_aftermath),
    })
}

/// What a probe on a `nop` costs, if the kernel turns it into a system call that a forked child can make too.
fn measure_nop(uprobes: &Uprobes, kind: LinkKind, slot: &Arc<TraceSlot>) -> Result<u64> {
    let probe = Probe::new(Role::FREE, Flags::CALLED);
    let _links = probe_own(uprobes, kind, &[(arch::nop_function, probe)], slot)?;
    // The first hit is a trap, in which the kernel maps the code that makes the call.
    arch::nop_function();
    let smaps = fs::read_to_string("/proc/self/smaps")?;
    let mut mapping = smaps.lines().skip_while(|line| !line.ends_with("[uprobes-trampoline]"));
    let flags = mapping.find(|line| line.starts_with("VmFlags:")).context("a nop traps too")?;
    ensure!(!flags.contains(" dc"), "a forked child would lack the code for the call");
    Ok(nanoseconds_per_call(arch::nop_function))
}

fn probe_own(
    uprobes: &Uprobes,
    kind: LinkKind,
    functions: &[Probed],
    slot: &Arc<TraceSlot>,
) -> Result<Links> {
    let mappings = Process::open(Pid::own())?.mappings()?;
    let site = |&(function, probe): &Probed| {
        let address = Address(function as usize as u64);
        let mapping = mappings.iter().find(|mapping| mapping.range.contains(&address))?;
        Some(Site { offset: FileOffset(mapping.offset.0 + (address - mapping.range.start)), probe })
    };
    let sites: Option<Vec<Site>> = functions.iter().map(site).collect();
    let sites = sites.context("our own code is not mapped")?;
    uprobes.attach(kind, &File::open("/proc/self/exe")?, &sites, Pid::own(), slot)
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
