//! How much slower Python, Go and Java run, measured as in `programs`: two twins at once, on one core.

use std::env;
use std::path::Path;
use std::process::Command;
use std::time::Duration;

use anyhow::Result;

use super::table::{Spread, Table};
use super::tools::{Attached, LIBC, Lab, Tool, work_of_a_minute};
use crate::session::Session;
use crate::shell::{Run, target_dir};
use crate::{install, programs};

const PYTHON: &str = "/usr/bin/python3";
const WHEELS: &[&str] = &["flask==3.1.3", "lxml==6.2.1", "memray==1.21.1", "numpy==2.4.6"];

/// Each has a number of rounds that is timed first, to learn how many take a minute.
const WORKLOADS: [(&str, Workload, u32); 4] = [
    ("python3, Flask", Workload::Python("flask"), 60_000),
    ("python3, JSON", Workload::Python("json"), 36_000),
    ("Go service", Workload::Go, 320_000),
    ("JVM service", Workload::Java, 52_000),
];

/// No package has async-profiler, so it is measured only if this variable has the path of its library.
const ASYNC_PROFILER: &str = "ASYNC_PROFILER";

/// Each has the number by which it divides a minute's work, so that the slow ones end too.
const PROFILERS: [(&str, Profiler, u32); 6] = [
    ("memtrace, `--gate`", Profiler::Memtrace, 1),
    ("memray, without small objects", Profiler::OfPython("-m memray run -qfo /dev/null"), 10),
    (
        "memray, with them",
        Profiler::OfPython("-m memray run --trace-python-allocators -qfo /dev/null"),
        20,
    ),
    ("tracemalloc, 1 frame", Profiler::OfPython("-X tracemalloc=1"), 20),
    ("tracemalloc, 25 frames", Profiler::OfPython("-X tracemalloc=25"), 40),
    ("async-profiler, `nativemem=512k`", Profiler::Async, 3),
];

#[derive(Clone, Copy, PartialEq)]
enum Workload {
    Python(&'static str),
    Go,
    Java,
}

#[derive(Clone, Copy)]
enum Profiler {
    Memtrace,
    /// Python's own, with the interpreter's options for it.
    OfPython(&'static str),
    Async,
}

pub(super) fn prepare() -> Result<()> {
    install::debian_packages(&["libnetty-java", "openjdk-17-jdk", "python3-pip"])?;
    programs::build(&["java/libleak.so"])?;
    programs::link(&install::wheels("bench-packages", Path::new(PYTHON), WHEELS)?)?;
    let mut go = Command::new(install::conda_package("go-nocgo")?.join("bin/go"));
    go.args(["build", "-ldflags=-s -w", "-o", "busy-go", "source/go/busy.go"]);
    go.env("CGO_ENABLED", "0").env("GOTOOLCHAIN", "local").env("HOME", target_dir().join("go"));
    go.current_dir(target_dir().join("programs")).run()
}

impl Profiler {
    /// The tool that attaches and the runtime's options, or `None` if it cannot profile this workload.
    fn setup(self, workload: Workload) -> Option<(Tool, String)> {
        match (self, workload) {
            (Self::Memtrace, _) => Some((Tool::Memtrace("--gate"), String::new())),
            (Self::OfPython(options), Workload::Python(_)) => {
                Some((Tool::Untraced, options.to_owned()))
            }
            (Self::Async, Workload::Java) => {
                let library = env::var(ASYNC_PROFILER).ok()?;
                Some((
                    Tool::Untraced,
                    format!("-agentpath:{library}=start,nativemem=512k,file=profile.jfr"),
                ))
            }
            (Self::OfPython(_) | Self::Async, _) => None,
        }
    }
}

/// Measures the profilers whose names hold `only`.
pub(super) fn run(lab: &Lab, only: &str) -> Result<Vec<Table>> {
    let mut table = Table::new("Slowdown", &WORKLOADS.map(|it| it.0));
    let minutes = (WORKLOADS.into_iter())
        .map(|(_, workload, trial)| Ok((workload, workload.minute(lab, trial)?)))
        .collect::<Result<Vec<_>>>()?;
    for (name, profiler, divisor) in PROFILERS.into_iter().filter(|it| it.0.contains(only)) {
        let cell = |&(workload, rounds): &(Workload, u32)| {
            let Some((tool, options)) = profiler.setup(workload) else {
                return Ok(Spread::default());
            };
            (0..lab.runs)
                .map(|_| workload.slowdown(lab, tool, &options, rounds / divisor))
                .collect()
        };
        table.add(name, &minutes.iter().map(cell).collect::<Result<Vec<_>>>()?);
    }
    Ok(vec![table])
}

struct Twin {
    target: Session,
    /// The CPU time that it took to start.
    setup: Duration,
    tracer: Option<Attached>,
}

impl Workload {
    /// The number of rounds that take a minute untraced.
    fn minute(self, lab: &Lab, trial: u32) -> Result<u32> {
        let mut twin = self.start(lab, Tool::Untraced, "")?;
        twin.target.send(&trial.to_string())?;
        Ok(work_of_a_minute(trial, twin.finish()?.as_secs_f64()))
    }

    fn slowdown(self, lab: &Lab, tool: Tool, options: &str, rounds: u32) -> Result<f64> {
        let mut twins = [self.start(lab, Tool::Untraced, "")?, self.start(lab, tool, options)?];
        twins.iter_mut().try_for_each(|twin| twin.target.send(&rounds.to_string()))?;
        let [plain, traced] = twins.map(Twin::finish);
        Ok(traced?.div_duration_f64(plain?))
    }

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
            Self::Java => command
                .args(["java", "-Xms128m", "-Xmx128m"])
                .args(options.split_whitespace())
                .arg("-cp")
                .arg(programs.join("java"))
                .arg("app.Gateway"),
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
