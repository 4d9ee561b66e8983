//! How long `memtrace explain` takes on a large heap, what memory it needs, and what it does to its target.

use std::fs;
use std::process::Command;

use anyhow::{Context, Result, ensure};

use super::table::{Spread, Table};
use super::tools::Lab;
use crate::session::Session;

/// Each heap has its description, its allocator, and the arguments of `census.c` around its size.
const HEAPS: [(&str, &str, &str, &str); 6] = [
    ("glibc, blocks of 24 B", "glibc", "full", "24"),
    ("glibc, blocks of 24 B, every other one in a fastbin", "glibc", "fastbins", ""),
    ("glibc, blocks of 130–400 B, five in six freed", "glibc", "holes", ""),
    ("glibc, blocks of 4 KiB", "glibc", "full", "4096"),
    ("glibc, blocks of 256 KiB, each mapped", "glibc", "full", "262144"),
    ("jemalloc, blocks of 64 B", "jemalloc", "full", "64"),
];

pub(super) fn run(lab: &Lab) -> Result<Vec<Table>> {
    let columns =
        ["GiB resident", "s for each GiB", "memtrace's memory, MB", "Change in the target, kB"];
    let mut table = Table::new("Heap", &columns);
    for (description, allocator, shape, block) in HEAPS {
        for gibibytes in [1, 8] {
            // A block of 24 bytes takes 32.
            let mebibytes =
                gibibytes * if block == "24" || shape == "fastbins" { 768 } else { 1024 };
            let mut census =
                Command::new(lab.target_dir.join(format!("programs/census-{allocator}")));
            census.args([shape, &mebibytes.to_string(), block]);
            let mut target = Session::start(census)?;
            target.read_until("ready")?;
            let (mut seconds, mut megabytes) = (Spread::default(), Spread::default());
            let before = resident_kibibytes(target.pid())?;
            let size = before as f64 / f64::from(1 << 20);
            for _ in 0..lab.runs {
                let [time, peak_kibibytes] = measure(lab, &["explain"], target.pid())?;
                seconds.add(time / size);
                megabytes.add(peak_kibibytes * 1024.0 / 1e6);
            }
            let change = resident_kibibytes(target.pid())? - before;
            table.add(
                description,
                &[Spread::of(size), seconds, megabytes, Spread::of(change as f64)],
            );
        }
    }
    Ok(vec![table])
}

/// Runs a command of memtrace on a process. Returns the wall time in seconds, and the peak of its own memory.
pub(super) fn measure(lab: &Lab, words: &[&str], pid: u32) -> Result<[f64; 2]> {
    let mut timed = Command::new("time");
    timed.args(["-f", "%e %M"]).arg(lab.target_dir.join("release/memtrace"));
    let output = timed.args(words).args(["--pid", &pid.to_string()]).output()?;
    let said = String::from_utf8_lossy(&output.stderr);
    // Any other note would mean that the work was cut short.
    let lines: Vec<&str> = said.lines().filter(|line| !line.contains("also looks lost")).collect();
    ensure!(output.status.success() && lines.len() == 1, "{} has said: {said}", words[0]);
    let (seconds, kibibytes) = lines[0].split_once(' ').context("time has printed no figures")?;
    Ok([seconds.parse()?, kibibytes.parse()?])
}

pub(super) fn resident_kibibytes(pid: u32) -> Result<i64> {
    let rollup = fs::read_to_string(format!("/proc/{pid}/smaps_rollup"))?;
    let figure = rollup.lines().find_map(|line| line.strip_circumfix("Rss:", "kB"));
    Ok(figure.context("the target has gone")?.trim().parse()?)
}
