//! What attaching takes: time, memory, and with the gate, a pause.

use std::fs;
use std::path::Path;
use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use nix::fcntl::{PosixFadviseAdvice, posix_fadvise};

use super::micro;
use super::table::{Spread, Table};
use super::tools::{Lab, Tool};
use crate::session::Session;

const PYTHON: &str = "
import json, time
print('ready', flush=True)
kept = []
while True:
    kept.append(json.dumps(list(range(300))))
    time.sleep(0.01)";

pub(super) fn run(lab: &Lab) -> Result<Vec<Table>> {
    forget_cached(&lab.target_dir.join("release/memtraced"))?;
    let [mut seconds, mut megabytes, mut idle_pause, mut busy_pause] =
        [(); 4].map(|()| Spread::default());
    for _ in 0..lab.runs {
        let mut python =
            Session::start(lab.command(Tool::Untraced, &["/usr/bin/python3", "-c", PYTHON]))?;
        python.read_until("ready")?;
        let begun = Instant::now();
        let mut daemon = Session::start(lab.memtraced(python.pid(), ""))?;
        daemon.read_until("tracing pid")?;
        seconds.add(begun.elapsed().as_secs_f64());
        sleep(Duration::from_secs(3));
        megabytes.add(memory(daemon.pid())? as f64 / 1e6);
        drop(daemon);

        idle_pause.add(pause(lab, &["idle", "1", "32"])?);
        busy_pause.add(pause(lab, &["pairs", "1000000000000", "32"])?);
    }
    let mut table = Table::new("Attaching", &["Result"]);
    table.add("time from the daemon's start until it traces python3, s", &[seconds]);
    table.add("the daemon's memory 3 s later, BPF maps included, MB", &[megabytes]);
    table.add(
        "the pause of one thread while the gate is installed, with 32 idle threads, ms",
        &[idle_pause],
    );
    table.add("the same pause, with 32 threads that all want a CPU, ms", &[busy_pause]);
    Ok(vec![table])
}

/// Drops a file from the page cache. The cache holds a file that was just written in larger pieces than one that
/// was read from disk, and the kernel maps a piece whole, which adds megabytes to a program's RSS.
fn forget_cached(path: &Path) -> Result<()> {
    let file = fs::File::open(path)?;
    file.sync_all()?;
    Ok(posix_fadvise(&file, 0, 0, PosixFadviseAdvice::POSIX_FADV_DONTNEED)?)
}

/// Resident memory, and what the kernel charges for each map. A map that is mapped too counts once.
pub(super) fn memory(pid: u32) -> Result<u64> {
    let field = |text: &str, name: &str| {
        text.lines().find_map(|line| {
            line.strip_prefix(name)?.trim().trim_end_matches(" kB").parse::<u64>().ok()
        })
    };
    let mut maps = std::collections::HashMap::new();
    for entry in fs::read_dir(format!("/proc/{pid}/fdinfo"))? {
        let info = fs::read_to_string(entry?.path()).unwrap_or_default();
        maps.extend(field(&info, "map_id:").zip(field(&info, "memlock:")));
    }
    let smaps = fs::read_to_string(format!("/proc/{pid}/smaps"))?;
    let others = smaps.split("VmFlags:").filter(|mapping| !mapping.contains("anon_inode:bpf-map"));
    let resident: u64 = others.filter_map(|mapping| field(mapping, "Rss:")).sum();
    Ok(resident * 1024 + maps.values().sum::<u64>())
}

/// The time for which a thread is borrowed, to map the gate and then to patch it in, as the daemon logs it.
fn pause(lab: &Lab, arguments: &[&str]) -> Result<f64> {
    let mut target = micro::start(lab, Tool::Untraced, arguments)?;
    target.send("")?;
    let mut command = lab.memtraced(target.pid(), "--gate");
    command.env("MEMTRACE_LOG", "debug");
    let mut daemon = Session::start(command)?;
    let mut next = || -> Result<f64> {
        let line = daemon.read_until("borrowed a thread")?;
        Ok(line.rsplit(' ').nth(1).context("no figure")?.parse()?)
    };
    Ok(next()? + next()?)
}
