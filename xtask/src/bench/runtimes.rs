//! How much slower Python and Go run, measured as in `programs`: two twins at once, on one core.

use std::path::Path;
use std::process::Command;
use std::time::Duration;

use anyhow::Result;

use super::Spread;
use super::tools::{Attached, LIBC, Lab, Tool};
use crate::session::Session;
use crate::shell::{Run, target_dir};
use crate::{install, programs};

const PYTHON: &str = "/usr/bin/python3";
const WHEELS: &[&str] = &["flask==3.1.3", "lxml==6.2.1", "memray==1.21.1", "numpy==2.4.6"];

/// Each has the number of rounds that take about 30 s untraced.
const WORKLOADS: [(&str, Workload, u32); 3] = [
    ("python3, Flask", Workload::Python("flask"), 150_000),
    ("python3, JSON", Workload::Python("json"), 90_000),
    ("Go service", Workload::Go, 800_000),
];

/// Each has the interpreter's options for it, and the number by which it divides the work, so that the slow
/// ones end too. Those that are no memtrace see only Python.
const TOOLS: [(&str, Tool, &str, u32); 5] = [
    ("memtrace, `--gate`", Tool::Memtrace("--gate"), "", 1),
    ("memray, without small objects", Tool::Untraced, "-m memray run -qfo /dev/null", 5),
    (
        "memray, with them",
        Tool::Untraced,
        "-m memray run --trace-python-allocators -qfo /dev/null",
        10,
    ),
    ("tracemalloc, 1 frame", Tool::Untraced, "-X tracemalloc=1", 10),
    ("tracemalloc, 25 frames", Tool::Untraced, "-X tracemalloc=25", 20),
];

#[derive(Clone, Copy, PartialEq)]
enum Workload {
    Python(&'static str),
    Go,
}

pub(super) fn prepare() -> Result<()> {
    install::debian_packages(&["python3-pip"])?;
    programs::link(&install::wheels("bench-packages", Path::new(PYTHON), WHEELS)?)?;
    let mut go = Command::new(install::conda_package("go-nocgo", &[])?.join("bin/go"));
    go.args(["build", "-ldflags=-s -w", "-o", "busy-go", "source/go/busy.go"]);
    go.env("CGO_ENABLED", "0").env("GOTOOLCHAIN", "local").env("HOME", target_dir().join("go"));
    go.current_dir(target_dir().join("programs")).run()
}

/// Measures the tools whose names hold `only`.
pub(super) fn run(lab: &Lab, only: &str) -> Result<()> {
    println!("| Slowdown | {} |\n|---|---|---|---|", WORKLOADS.map(|it| it.0).join(" | "));
    for (name, tool, options, divisor) in TOOLS.into_iter().filter(|tool| tool.0.contains(only)) {
        let mut cells = Vec::new();
        for (_, workload, rounds) in WORKLOADS {
            let mut slowdown = Spread::default();
            for _ in (0..lab.runs).filter(|_| workload != Workload::Go || options.is_empty()) {
                let mut twins =
                    [workload.start(lab, Tool::Untraced, "")?, workload.start(lab, tool, options)?];
                twins
                    .iter_mut()
                    .try_for_each(|twin| twin.target.send(&(rounds / divisor).to_string()))?;
                let [plain, traced] = twins.map(Twin::finish);
                slowdown.add(traced?.div_duration_f64(plain?));
            }
            cells.push(if slowdown.0.is_empty() { String::new() } else { slowdown.to_string() });
        }
        println!("| {name} | {} |", cells.join(" | "));
    }
    Ok(())
}

struct Twin {
    target: Session,
    /// The CPU time that it took to start.
    setup: Duration,
    tracer: Option<Attached>,
}

impl Workload {
    fn start(self, lab: &Lab, tool: Tool, options: &str) -> Result<Twin> {
        let programs = lab.target_dir.join("programs");
        let mut command = lab.command(tool, &["taskset", "-c", "0"]);
        command.env_remove("PYTHONMALLOC").env("PYTHONDONTWRITEBYTECODE", "1");
        // With the same hashes, the twins do the same work.
        command.env("PYTHONHASHSEED", "0").env("PYTHONPATH", programs.join("bench-packages"));
        match self {
            Self::Python(work) => command
                .arg(PYTHON)
                .args(options.split_whitespace())
                .arg(programs.join("source/python/busy.py"))
                .arg(work),
            Self::Go => command.arg(programs.join("busy-go")),
        };
        let mut target = Session::start(command)?;
        target.read_until("ready")?;
        Ok(Twin {
            tracer: lab.attach(tool, target.pid(), LIBC)?,
            setup: target.cpu_time()?,
            target,
        })
    }
}

impl Twin {
    /// The CPU time of the work, with that of the tracer.
    fn finish(self) -> Result<Duration> {
        let own = self.target.finish()?.saturating_sub(self.setup);
        Ok(own + self.tracer.map_or(Ok(Duration::ZERO), Attached::finish)?)
    }
}
