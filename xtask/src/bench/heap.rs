//! How long `memtrace heap` takes on a large heap, what memory it needs, and what it does to its target.

use std::process::Command;

use anyhow::Result;

use super::explain::{measure, resident_kibibytes};
use super::table::{Spread, Table};
use super::tools::Lab;
use crate::session::Session;

/// Each heap has its description, its allocator, and its shape in `bulk.c`.
const HEAPS: [(&str, &str, &str); 5] = [
    ("glibc, all lost", "glibc", "lost"),
    ("glibc, held by one table", "glibc", "table"),
    ("glibc, one list", "glibc", "list"),
    ("jemalloc, one list", "jemalloc", "list"),
    ("glibc, two pointers in each block, both to random others", "glibc", "tangle"),
];

pub(super) fn run(lab: &Lab) -> Result<Vec<Table>> {
    let columns = [
        "GiB resident",
        "s for each GiB",
        "with --holders",
        "memtrace's memory with --holders, % of the heap",
        "Change in the target, kB",
    ];
    let mut table = Table::new("Heap of 256 B blocks", &columns);
    for (description, allocator, shape) in HEAPS {
        for mebibytes in ["1024", "8192"] {
            let mut bulk = Command::new(lab.target_dir.join(format!("programs/bulk-{allocator}")));
            bulk.args([shape, mebibytes]);
            let mut target = Session::start(bulk)?;
            target.read_until("ready")?;
            let (mut plain, mut with_holders, mut share) = <(Spread, Spread, Spread)>::default();
            let before = resident_kibibytes(target.pid())?;
            let size = before as f64 / f64::from(1 << 20);
            for _ in 0..lab.runs {
                plain.add(measure(lab, &["heap"], target.pid())?[0] / size);
                let [time, peak_kibibytes] = measure(lab, &["heap", "--holders"], target.pid())?;
                with_holders.add(time / size);
                share.add(100.0 * peak_kibibytes / before as f64);
            }
            let change = Spread::of((resident_kibibytes(target.pid())? - before) as f64);
            table.add(description, &[Spread::of(size), plain, with_holders, share, change]);
        }
    }
    Ok(vec![table])
}
