//! Finds the best kind of link that works, and what a hit costs, by probing ourselves.

use std::fs::File;
use std::sync::Arc;
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use memtrace_common::probe::{Flags, Probe, Role};
use memtrace_common::trace::Hits;
use nix::time::ClockId;

use super::slots::Slots;
use super::{LinkKind, Site, Uprobes};
use crate::process::{Pid, Process};

/// The CPU time of one hit of each kind, with the short path of our program.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Costs {
    emulated_ns: u64,
    stepped_ns: u64,
    return_ns: u64,
}

impl Costs {
    pub(crate) fn of(self, hits: Hits) -> u64 {
        hits.emulated * self.emulated_ns
            + hits.stepped * self.stepped_ns
            + hits.returns * self.return_ns
    }
}

#[unsafe(naked)]
extern "C" fn emulated() {
    std::arch::naked_asm!("push rbx", "pop rbx", "ret")
}

#[unsafe(naked)]
extern "C" fn stepped() {
    std::arch::naked_asm!("xor eax, eax", "ret")
}

/// A `malloc` that always fails.
#[unsafe(naked)]
extern "C" fn returning() {
    std::arch::naked_asm!("push rbx", "pop rbx", "xor eax, eax", "ret")
}

pub(super) fn best_link(
    uprobes: &mut Uprobes,
    slots: &Arc<Slots>,
    kinds: &[LinkKind],
) -> Result<(LinkKind, Costs)> {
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

fn measure(uprobes: &mut Uprobes, slots: &Arc<Slots>, kind: LinkKind) -> Result<Costs> {
    let functions: [(extern "C" fn(), Probe); 3] = [
        (emulated, Probe::new(Role::FREE, Flags::default())),
        (stepped, Probe::new(Role::FREE, Flags::STEPPED)),
        (returning, Probe::new(Role::ALLOCATE, Flags::default())),
    ];
    let mappings = Process::open(Pid::own())?.mappings()?;
    let site = |(function, probe): (extern "C" fn(), Probe)| {
        let address = function as usize as u64;
        let mapping = mappings.iter().find(|mapping| mapping.range.contains(&address))?;
        Some(Site { offset: address - mapping.range.start + mapping.offset, probe })
    };
    let sites: Option<Vec<Site>> = functions.into_iter().map(site).collect();
    let lease = slots.lease()?;
    let program = File::open("/proc/self/exe")?;
    let _links = uprobes.attach(
        kind,
        &program,
        &sites.context("our own code is not mapped")?,
        Pid::own(),
        &lease,
    )?;
    lease.id.set(u32::MAX.into());

    // On another thread, because the pid filter of some kernels lets only the first one through.
    let timing =
        thread::spawn(move || functions.map(|(function, _)| nanoseconds_per_call(function)));
    let [emulated_ns, stepped_ns, both_ns] =
        timing.join().ok().context("the timing thread failed")?;
    let hits = lease.hits()?;
    ensure!(hits.emulated > 0 && hits.stepped > 0 && hits.returns > 0, "probes missed a thread");
    Ok(Costs { emulated_ns, stepped_ns, return_ns: both_ns.saturating_sub(emulated_ns) })
}

/// The median of several short runs, in CPU time.
fn nanoseconds_per_call(function: extern "C" fn()) -> u64 {
    const CALLS: u32 = 100;
    let cpu_time = || ClockId::CLOCK_THREAD_CPUTIME_ID.now().map_or(Duration::ZERO, Duration::from);
    let mut runs = [(); 9].map(|()| {
        let start = cpu_time();
        (0..CALLS).for_each(|_| function());
        cpu_time().saturating_sub(start) / CALLS
    });
    runs.sort_unstable();
    runs[runs.len() / 2].as_nanos() as u64
}
