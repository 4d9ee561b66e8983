//! How much slower real programs run. A tracer's own CPU time is counted against it.

use std::process::Command;
use std::thread::sleep;
use std::time::Duration;

use anyhow::Result;

use super::tools::{JEMALLOC, LIBC, Lab, Tool};
use super::{Spread, chart};
use crate::session::Session;
use crate::shell::Run;

#[derive(Clone, Copy, PartialEq)]
enum Workload {
    Sqlite,
    Python,
    Redis,
    Compile,
}

const WORKLOADS: [(&str, Workload); 4] = [
    ("sqlite3", Workload::Sqlite),
    ("python3", Workload::Python),
    ("redis", Workload::Redis),
    ("cc1plus", Workload::Compile),
];

/// Each with the tool that it is measured against, and its share of the full work, so that the slow
/// ones end too.
const TOOLS: [(&str, Tool, Tool, u32); 6] = [
    (
        "memtrace, gate, `--sample 512KiB`",
        Tool::Memtrace("--gate --sample 512KiB"),
        Tool::Untraced,
        100,
    ),
    ("memtrace, gate, `--sample auto`", Tool::Memtrace("--gate"), Tool::Untraced, 100),
    (
        "jemalloc, `prof:true`",
        Tool::Jemalloc { profiles: true },
        Tool::Jemalloc { profiles: false },
        25,
    ),
    ("memtrace, direct probes", Tool::Memtrace("--sample 512KiB"), Tool::Untraced, 4),
    ("heaptrack", Tool::Heaptrack, Tool::Untraced, 4),
    ("bpftrace, three probes", Tool::Bpftrace, Tool::Untraced, 1),
];

pub(super) fn run(lab: &Lab) -> Result<()> {
    println!(
        "| Slowdown | {} |\n|---|---|---|---|---|",
        WORKLOADS.map(|workload| workload.0).join(" | ")
    );
    let mut rows = Vec::new();
    for (name, tool, baseline, percent) in TOOLS {
        let mut row = vec![Spread::default(); WORKLOADS.len()];
        for ((_, workload), ratios) in WORKLOADS.into_iter().zip(&mut row) {
            for _ in 0..lab.runs {
                let plain = workload.cpu_time(lab, baseline, percent)?;
                ratios.add(workload.cpu_time(lab, tool, percent)?.div_duration_f64(plain));
            }
        }
        println!(
            "| {name} | {} |",
            row.iter().map(Spread::to_string).collect::<Vec<_>>().join(" | ")
        );
        rows.push((name.replace('`', ""), row.iter().map(Spread::median).collect()));
    }
    let path = lab.target_dir.join("overhead.svg");
    std::fs::write(&path, chart::draw(&WORKLOADS.map(|workload| workload.0), &rows))?;
    println!("\nThe chart is in {}.", path.display());
    Ok(())
}

impl Workload {
    /// Every workload starts, waits for its input, works, and exits.
    fn cpu_time(self, lab: &Lab, tool: Tool, percent: u32) -> Result<Duration> {
        let compiler = Command::new("g++").arg("-print-prog-name=cc1plus").read()?;
        let words: &[&str] = match self {
            Self::Sqlite => &["sqlite3"],
            Self::Python => &["/usr/bin/python3", "-"],
            Self::Redis => &["redis-server", "--port", "0", "--unixsocket", "redis", "--save", ""],
            Self::Compile => &[compiler.trim(), "-quiet", "-O2", "-o", "/dev/null"],
        };
        let mut target = Session::start(lab.command(tool, words))?;
        match self {
            Self::Redis => _ = target.read_until("eady to accept connections")?,
            _ => sleep(Duration::from_millis(50)),
        }
        let tracer =
            lab.attach(tool, target.pid(), if self == Self::Redis { JEMALLOC } else { LIBC })?;
        match self {
            Self::Sqlite => target.send(&sql(percent * 6000))?,
            Self::Python => target.send(&python(percent * 40))?,
            Self::Compile => target.send(&source(percent * 4))?,
            Self::Redis => {
                let client = |words: &str| {
                    Command::new("sh").args(["-c", words]).current_dir(&lab.scratch).read()
                };
                client(&format!(
                    "redis-benchmark -s redis -q -P 16 -r 100000 -n {} -t set,get,lpush,lpop,hset",
                    percent * 5000
                ))?;
                client("redis-cli -s redis shutdown")?;
            }
        }
        Ok(target.finish()? + tracer.map_or(Ok(Duration::ZERO), |tracer| tracer.finish())?)
    }
}

fn sql(rows: u32) -> String {
    format!(
        "create table t as with recursive n(i) as (select 1 union all select i + 1 from n where i < {rows})
            select i, printf('%x', i * 2654435761 % 4294967296) || upper(printf('row %d', i)) as s from n;
        create index by_text on t(s);
        select count(*), max(length(g)) from (select group_concat(s) as g from t group by substr(s, 1, 4) order by 1);"
    )
}

fn python(rounds: u32) -> String {
    format!(
        "import json\ndata = [{{'id': i, 'name': str(i) * 5, 'tags': [i / 3, None]}} for i in range(300)]\n\
         for _ in range({rounds}): json.loads(json.dumps(data))"
    )
}

fn source(functions: u32) -> String {
    let template = "template <int N> int f(int *a, int n) {
        int s = N;
        for (int i = 0; i < n; i++) for (int j = 0; j < i; j++) s += a[i] % (N + 2) > a[j] ? a[i * j] * N : s / 3;
        return s;
    }\n";
    (0..functions).fold(template.to_owned(), |text, n| {
        text + &format!("int g{n}(int *a) {{ return f<{n}>(a, *a) + f<{n}>(a + 1, 9); }}\n")
    })
}
