//! What one call costs, as the calling process measures it.

use anyhow::{Context, Result};

use super::table::{Spread, Table};
use super::tools::{LIBC, Lab, Tool};
use crate::session::Session;

/// Each with the number of pairs that takes it a fraction of a second.
const TOOLS: [(&str, Tool, u64); 12] = [
    ("untraced", Tool::Untraced, 20_000_000),
    ("gate, no samples", Tool::Memtrace("--gate --sample 4GiB"), 20_000_000),
    ("gate, `--sample 512KiB`", Tool::Memtrace("--gate --sample 512KiB"), 20_000_000),
    ("gate, `--sample exact`", Tool::Memtrace("--gate --sample exact"), 200_000),
    ("direct probes, empty programs", Tool::Switched("empty-programs"), 200_000),
    // With these links, every return is probed.
    ("the same, with a return probe", Tool::Switched("empty-programs,multi-links"), 200_000),
    ("direct probes, `--sample 512KiB`", Tool::Memtrace("--sample 512KiB"), 200_000),
    ("direct probes, `--sample exact`", Tool::Memtrace("--sample exact"), 100_000),
    ("bpftrace, three probes", Tool::Bpftrace, 30_000),
    ("heaptrack", Tool::Heaptrack, 300_000),
    ("jemalloc", Tool::Jemalloc { profiles: false }, 20_000_000),
    ("jemalloc, `prof:true`", Tool::Jemalloc { profiles: true }, 20_000_000),
];

pub(super) fn run(lab: &Lab) -> Result<Vec<Table>> {
    let mut figures = vec![[Spread::default(), Spread::default()]; TOOLS.len()];
    for _ in 0..lab.runs {
        for ((_, tool, count), row) in TOOLS.into_iter().zip(&mut figures) {
            for (threads, figure) in ["1", "2"].into_iter().zip(row) {
                let mut target = start(lab, tool, &["pairs", &count.to_string(), threads])?;
                let _tracer = lab.attach(tool, target.pid(), LIBC)?;
                figure.add(nanoseconds(&mut target)?);
                target.finish()?;
            }
        }
    }
    let mut table = Table::new("A malloc/free pair, ns", &["1 thread", "2 threads"]);
    TOOLS.iter().zip(&figures).for_each(|((name, ..), row)| table.add(name, row));
    Ok(vec![table])
}

/// The hooks that watch mappings run for every process on the machine.
pub(super) fn bystander(lab: &Lab) -> Result<Vec<Table>> {
    let traced = start(lab, Tool::Untraced, &["idle", "1"])?;
    let mut table =
        Table::new("In another process, ns", &["untraced", "added", "added by `sys_exit`"]);
    for (name, mode, count) in [
        ("`getppid`", "system-calls", "200000"),
        ("`mmap` and `munmap`", "mappings", "20000"),
        ("a page fault", "page-faults", "20000"),
    ] {
        let mut bystander = start(lab, Tool::Untraced, &[mode, count])?;
        let [mut plain, mut by_effects, mut by_sys_exit] = [(); 3].map(|()| Spread::default());
        // The effect is smaller than the machine's drift, so each figure is the best of many short runs.
        let mut best = || {
            (0..20).try_fold(f64::MAX, |best, _| {
                nanoseconds(&mut bystander).map(|next| next.min(best))
            })
        };
        for _ in 0..lab.runs {
            for (switch, added) in [("", &mut by_effects), ("sys-exit-hook", &mut by_sys_exit)] {
                let before = best()?;
                let _tracer = lab.attach(Tool::Switched(switch), traced.pid(), LIBC)?;
                added.add(best()? - before);
                plain.add(before);
            }
        }
        table.add(name, &[plain, by_effects, by_sys_exit]);
    }
    Ok(vec![table])
}

pub(super) fn start(lab: &Lab, tool: Tool, arguments: &[&str]) -> Result<Session> {
    let mut target =
        Session::start(lab.command(tool, &[&[lab.volume().as_str()], arguments].concat()))?;
    target.read_until("ready")?;
    Ok(target)
}

fn nanoseconds(target: &mut Session) -> Result<f64> {
    target.send("")?;
    let line = target.read_until("truth picoseconds")?;
    Ok(line.rsplit(' ').next().context("no figure")?.parse::<f64>()? / 1000.0)
}
