//! How much slower real programs run. A tracer's own CPU time is counted against it.
//!
//! The traced and the untraced program run at once, on one core, so that both meet the same drift.

use std::process::Command;
use std::thread::sleep;
use std::time::Duration;

use anyhow::Result;

use super::chart;
use super::table::{Spread, Table};
use super::tools::{Attached, JEMALLOC, LIBC, Lab, Tool, work_of_a_minute};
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

/// This amount of work is timed first, to learn how much takes a minute.
const TRIAL_AMOUNT: u32 = 300;
/// A minute's work divided by this is over so soon that what tracing adds to it is what is paid once.
const MOMENT: u32 = 60;
const GATE: Tool = Tool::Memtrace("--gate");

/// Each comes with the tool that it is measured against, and the number by which it divides a minute's work.
/// The slow ones get less work, and so does jemalloc, which pays nothing once.
const TOOLS: [(&str, Tool, Tool, u32); 5] = [
    ("memtrace, `--gate`", GATE, Tool::Untraced, 1),
    (
        "jemalloc, `prof:true`",
        Tool::Jemalloc { profiles: true },
        Tool::Jemalloc { profiles: false },
        8,
    ),
    ("memtrace, direct probes", Tool::Memtrace("--sample 512KiB"), Tool::Untraced, 400),
    ("heaptrack", Tool::Heaptrack, Tool::Untraced, 400),
    ("bpftrace, three probes", Tool::Bpftrace, Tool::Untraced, 1500),
];

/// The CPU times of one run, in seconds.
struct Times {
    plain: f64,
    traced: f64,
    /// What the tracer took until it had attached, and from then on.
    setup: f64,
    tracer: f64,
}

/// Every run of every workload.
struct Runs(Vec<Vec<Times>>);

impl Runs {
    fn take(lab: &Lab, tool: Tool, baseline: Tool, minutes: &[u32], divisor: u32) -> Result<Self> {
        let run = |workload: Workload, amount: u32| {
            let (mut plain, mut traced) =
                (workload.start(lab, baseline, "plain")?, workload.start(lab, tool, "traced")?);
            let setup = traced.tracer.as_ref().map_or(0.0, |it| it.setup().as_secs_f64());
            plain.work(lab, amount)?;
            traced.work(lab, amount)?;
            let ([traced, tracer], [plain, _]) = (traced.finish()?, plain.finish()?);
            Ok(Times { plain, traced, setup, tracer })
        };
        let runs = |((_, workload), minute): (_, &u32)| {
            (0..lab.runs).map(|_| run(workload, minute.div_ceil(divisor))).collect()
        };
        WORKLOADS.into_iter().zip(minutes).map(runs).collect::<Result<_>>().map(Self)
    }

    fn row(&self, figure: fn(&Times) -> f64) -> Vec<Spread> {
        self.0.iter().map(|runs| runs.iter().map(figure).collect()).collect()
    }
}

/// Measures the tools whose names hold `only`.
pub(super) fn run(lab: &Lab, only: &str) -> Result<Vec<Table>> {
    let columns = WORKLOADS.map(|workload| workload.0);
    let (mut table, mut bars, mut has_gate) = (Table::new("Slowdown", &columns), Vec::new(), false);
    let minutes = WORKLOADS.into_iter().map(|it| it.1.minute(lab)).collect::<Result<Vec<_>>>()?;
    for (name, tool, baseline, divisor) in TOOLS.into_iter().filter(|tool| tool.0.contains(only)) {
        let runs = Runs::take(lab, tool, baseline, &minutes, divisor)?;
        let slowdowns = runs.row(|it| (it.traced + it.tracer) / it.plain);
        table.add(name, &slowdowns);
        if tool == GATE {
            table.add("… without memtraced's own CPU", &runs.row(|it| it.traced / it.plain));
            table.add("… in a run that takes, untraced, s", &runs.row(|it| it.plain));
            has_gate = true;
        }
        bars.push((name.replace('`', ""), slowdowns.iter().map(Spread::median).collect()));
    }
    let path = lab.target_dir.join("overhead.svg");
    std::fs::write(&path, chart::draw(&columns, &bars))?;
    eprintln!("the chart is in {}", path.display());
    let once = has_gate.then(|| paid_once(lab, &columns, &minutes)).transpose()?;
    Ok([table].into_iter().chain(once).collect())
}

fn paid_once(lab: &Lab, columns: &[&'static str], minutes: &[u32]) -> Result<Table> {
    let runs = Runs::take(lab, GATE, Tool::Untraced, minutes, MOMENT)?;
    let mut table = Table::new("Paid once, s of CPU time", columns);
    table.add("by memtraced, until it has attached", &runs.row(|it| it.setup));
    table.add("by memtraced, from then on", &runs.row(|it| it.tracer));
    table.add("by the program", &runs.row(|it| it.traced - it.plain));
    Ok(table)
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
    /// The amount of this work that takes a minute untraced.
    fn minute(self, lab: &Lab) -> Result<u32> {
        let mut trial = self.start(lab, Tool::Untraced, "plain")?;
        trial.work(lab, TRIAL_AMOUNT)?;
        Ok(work_of_a_minute(TRIAL_AMOUNT, trial.finish()?[0]))
    }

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
    fn work(&mut self, lab: &Lab, amount: u32) -> Result<()> {
        match self.workload {
            Workload::Sqlite => self.target.send(&sql(amount * 15_000))?,
            Workload::Python => self.target.send(&python(amount * 60))?,
            Workload::Compile => self.target.send(&source(amount * 4))?,
            Workload::Redis => {
                let (socket, requests) = (self.socket, amount * 6000);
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

    /// The seconds of CPU time of the process, and of its tracer.
    fn finish(self) -> Result<[f64; 2]> {
        self.client.map(Session::finish).transpose()?;
        let own = self.target.finish()?;
        let tracer = self.tracer.map_or(Ok(Duration::ZERO), Attached::finish)?;
        Ok([own, tracer].map(|time| time.as_secs_f64()))
    }
}

/// Much work is done in several rounds, to keep the table within a few hundred megabytes.
fn sql(rows: u32) -> String {
    let rounds = rows.div_ceil(4_500_000);
    let rows = rows / rounds;
    let round = format!(
        "create table t as with recursive n(i) as (select 1 union all select i + 1 from n where i < {rows})
            select i, printf('%x', i * 2654435761 % 4294967296) || upper(printf('row %d', i)) as s from n;
        create index by_text on t(s);
        select count(*), max(length(g)) from (select group_concat(s) as g from t group by substr(s, 1, 4) order by 1);
        drop table t;\n"
    );
    round.repeat(rounds as usize)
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
