//! How much slower real programs run. A tracer's own CPU time is counted against it.
//!
//! The traced and the untraced program run at once, on one core, so that both meet the same drift.

use std::process::Command;
use std::thread::sleep;
use std::time::Duration;

use anyhow::Result;

use super::tools::{Attached, JEMALLOC, LIBC, Lab, Tool};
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

/// Each with the tool that it is measured against, and its amount of work, of which 100 takes
/// about four seconds untraced, so that the slow ones end too.
const TOOLS: [(&str, Tool, Tool, u32); 6] = [
    (
        "memtrace, gate, `--sample 512KiB`",
        Tool::Memtrace("--gate --sample 512KiB"),
        Tool::Untraced,
        300,
    ),
    ("memtrace, gate, `--sample auto`", Tool::Memtrace("--gate"), Tool::Untraced, 300),
    (
        "jemalloc, `prof:true`",
        Tool::Jemalloc { profiles: true },
        Tool::Jemalloc { profiles: false },
        15,
    ),
    ("memtrace, direct probes", Tool::Memtrace("--sample 512KiB"), Tool::Untraced, 4),
    ("heaptrack", Tool::Heaptrack, Tool::Untraced, 4),
    ("bpftrace, three probes", Tool::Bpftrace, Tool::Untraced, 1),
];

/// Measures the tools whose names hold `only`.
pub(super) fn run(lab: &Lab, only: &str) -> Result<()> {
    println!(
        "| Slowdown | {} |\n|---|---|---|---|---|",
        WORKLOADS.map(|workload| workload.0).join(" | ")
    );
    let mut rows = Vec::new();
    for (name, tool, baseline, percent) in TOOLS.into_iter().filter(|tool| tool.0.contains(only)) {
        let [mut row, mut alone] = [(); 2].map(|()| vec![Spread::default(); WORKLOADS.len()]);
        for (column, (_, workload)) in WORKLOADS.into_iter().enumerate() {
            for _ in 0..lab.runs {
                let (mut plain, mut traced) =
                    (workload.start(lab, baseline, "plain")?, workload.start(lab, tool, "traced")?);
                plain.work(lab, percent)?;
                traced.work(lab, percent)?;
                let ((process, tracer), (plain, _)) = (traced.finish()?, plain.finish()?);
                row[column].add((process + tracer).div_duration_f64(plain));
                alone[column].add(process.div_duration_f64(plain));
            }
        }
        let cells =
            |row: &[Spread]| row.iter().map(Spread::to_string).collect::<Vec<_>>().join(" | ");
        println!("| {name} | {} |", cells(&row));
        if name.contains("gate") {
            println!("| … without memtraced's own CPU | {} |", cells(&alone));
        }
        rows.push((name.replace('`', ""), row.iter().map(Spread::median).collect()));
    }
    let path = lab.target_dir.join("overhead.svg");
    std::fs::write(&path, chart::draw(&WORKLOADS.map(|workload| workload.0), &rows))?;
    println!("\nThe chart is in {}.", path.display());
    Ok(())
}

/// Every workload starts, waits for its input, works, and exits.
struct Trial {
    workload: Workload,
    socket: &'static str,
    target: Session,
    tracer: Option<Attached>,
    client: Option<Session>,
}

impl Workload {
    fn start(self, lab: &Lab, tool: Tool, socket: &'static str) -> Result<Trial> {
        let compiler = Command::new("g++").arg("-print-prog-name=cc1plus").read()?;
        let words: &[&str] = match self {
            Self::Sqlite => &["sqlite3"],
            Self::Python => &["/usr/bin/python3", "-"],
            Self::Redis => &["redis-server", "--port", "0", "--unixsocket", socket, "--save", ""],
            Self::Compile => &[compiler.trim(), "-quiet", "-O2", "-o", "/dev/null"],
        };
        let mut target = Session::start(lab.command(tool, words))?;
        match self {
            Self::Redis => _ = target.read_until("eady to accept connections")?,
            _ => sleep(Duration::from_millis(if tool == Tool::Heaptrack { 200 } else { 50 })),
        }
        Command::new("taskset").args(["-apc", "0", &target.pid().to_string()]).read()?;
        let tracer =
            lab.attach(tool, target.pid(), if self == Self::Redis { JEMALLOC } else { LIBC })?;
        Ok(Trial { workload: self, socket, target, tracer, client: None })
    }
}

impl Trial {
    fn work(&mut self, lab: &Lab, percent: u32) -> Result<()> {
        match self.workload {
            Workload::Sqlite => self.target.send(&sql(percent * 15_000))?,
            Workload::Python => self.target.send(&python(percent * 60))?,
            Workload::Compile => self.target.send(&source(percent * 4))?,
            Workload::Redis => {
                let (socket, requests) = (self.socket, percent * 6000);
                let script = format!(
                    "redis-benchmark -s {socket} -q -P 16 -r 100000 -n {requests} -t set,get,lpush,lpop,hset >/dev/null
                    redis-cli -s {socket} shutdown"
                );
                self.client =
                    Some(Session::start(lab.command(Tool::Untraced, &["sh", "-c", &script]))?);
            }
        }
        self.target.close_input();
        Ok(())
    }

    /// The CPU time of the process, and of its tracer.
    fn finish(self) -> Result<(Duration, Duration)> {
        self.client.map(Session::finish).transpose()?;
        Ok((self.target.finish()?, self.tracer.map_or(Ok(Duration::ZERO), Attached::finish)?))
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
