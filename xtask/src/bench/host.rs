//! What a daemon costs that looks after many processes. They all live in a PID namespace of their own.

use std::fs;
use std::process::Command;
use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

use super::attach::memory;
use super::cgroup::{Cgroup, Controller};
use super::table::{Spread, Table};
use super::tools::Lab;
use crate::session::{Session, cpu_time};
use crate::shell::{Run, quoted};

/// New processes and cgroups are surveyed more often, which is paid once and is over after this long.
const SETTLING: Duration = Duration::from_secs(60);
/// This is as long as the period of any of the daemon's chores but the surveys of a still process.
const WINDOW: Duration = Duration::from_secs(64);
/// While nothing is traced, these threads do nothing but take surveys and store them.
const SURVEYING_THREADS: [&str; 2] = ["surveyor", "naming"];

struct Host {
    holder: Session,
    /// The namespace's first process. When it ends, all do.
    daemon: u32,
}

impl Host {
    /// Runs the shell's commands in `processes`, and then a daemon with these options.
    fn start(lab: &Lab, processes: &str, options: &str) -> Result<Self> {
        let daemon = quoted(lab.target_dir.join("release/memtraced"));
        let script = format!(
            "{processes}
             sleep 1; exec {daemon} {options} --listen unix:socket --data-dir $(mktemp -d -p .)"
        );
        let mut unshare = Command::new("unshare");
        unshare
            .args(["--pid", "--fork", "--kill-child", "--mount-proc", "sh", "-c", &script])
            .current_dir(&lab.scratch);
        let mut holder = Session::start(unshare)?;
        holder.read_until("watching for processes")?;
        let daemon = fs::read_to_string(format!("/proc/{0}/task/{0}/children", holder.pid()))?
            .trim()
            .parse()?;
        Ok(Self { holder, daemon })
    }

    /// The percentages of a core that the daemon takes: in all, and in its surveying threads.
    fn load(&self, lab: &Lab) -> Result<[Spread; 2]> {
        let mut loads: [Spread; 2] = Default::default();
        let times = || anyhow::Ok([cpu_time(self.daemon)?, self.surveying_time()?]);
        sleep(SETTLING);
        for _ in 0..lab.runs {
            let before = times()?;
            sleep(WINDOW);
            for ((load, after), before) in loads.iter_mut().zip(times()?).zip(before) {
                load.add(100.0 * (after - before).div_duration_f64(WINDOW));
            }
        }
        Ok(loads)
    }

    fn surveying_time(&self) -> Result<Duration> {
        let mut nanoseconds = 0;
        for thread in fs::read_dir(format!("/proc/{}/task", self.daemon))? {
            let thread = thread?.path();
            // A passing thread may have ended since it was listed.
            let read = |name| fs::read_to_string(thread.join(name)).unwrap_or_default();
            if SURVEYING_THREADS.contains(&read("comm").trim()) {
                nanoseconds +=
                    read("schedstat").split(' ').next().unwrap_or_default().parse::<u64>()?;
            }
        }
        Ok(Duration::from_nanos(nanoseconds))
    }

    /// Stops the daemon, and with it the namespace. Returns how long the daemon took to give up its memory.
    fn stop(mut self) -> Result<Duration> {
        let begun = Instant::now();
        kill(Pid::from_raw(self.daemon as i32), Signal::SIGTERM)?;
        while fs::read_to_string(format!("/proc/{}/statm", self.daemon))
            .is_ok_and(|pages| !pages.starts_with('0'))
        {
            sleep(Duration::from_millis(5));
        }
        let elapsed = begun.elapsed();
        self.holder.read_to_end().map(|()| elapsed)
    }
}

impl Drop for Host {
    fn drop(&mut self) {
        // The holder has not been waited for, so its ID is still its own. It takes the rest with it.
        let _ = kill(Pid::from_raw(self.holder.pid() as i32), Signal::SIGKILL);
    }
}

/// Nanoseconds for a malloc/free pair in a process that is not selected: with the libc that the others
/// have probes in, or with a copy of it.
fn pair(lab: &Lab, host: &Host, has_own_libc: bool) -> Result<f64> {
    let mut command = Command::new("nsenter");
    command.args(["-t", &host.daemon.to_string(), "-p", &lab.volume(), "pairs", "50000000"]);
    command.envs(has_own_libc.then_some(("LD_LIBRARY_PATH", lab.scratch.path())));
    let output = command.stdin(std::process::Stdio::null()).read()?;
    let figure = output.lines().find_map(|line| line.strip_prefix("truth picoseconds "));
    Ok(figure.context("no figure")?.parse::<f64>()? / 1000.0)
}

/// The commands that start `count` processes, which each leak at `kib_per_second` in ten calls.
fn leaking(lab: &Lab, count: u32, kib_per_second: u32) -> String {
    let grow = quoted(lab.target_dir.join("programs/grow-glibc"));
    let seconds = if kib_per_second == 0 { 0 } else { 3600 };
    format!("for i in $(seq {count}); do {grow} {kib_per_second} {seconds} >/dev/null & done")
}

/// The loads of a daemon that watches 100 containers, as the chart has it do. Their memory keeps changing.
fn node(lab: &Lab) -> Result<[Spread; 2]> {
    let swing = quoted(lab.target_dir.join("programs/swing"));
    let (mut cgroups, mut processes) = (Vec::new(), String::new());
    for index in 0..100 {
        let cgroup = Cgroup::create(Controller::Memory, &index.to_string())?;
        cgroup.limit_memory(256 << 20)?;
        processes += &format!("(echo 0 > {} && exec {swing}) &\n", quoted(cgroup.members_file()));
        cgroups.push(cgroup);
    }
    let host = Host::start(lab, &processes, "--all --when-growing")?;
    let loads = host.load(lab)?;
    host.stop().map(|_| loads)
}

pub(super) fn run(lab: &Lab) -> Result<Vec<Table>> {
    let mut table = Table::new("A whole host", &["Result"]);
    let [idle, _] = Host::start(lab, &leaking(lab, 1000, 0), "--all --when-growing")?.load(lab)?;
    table.add("watching 1,000 idle processes, % of a core", &[idle]);
    let [all, surveys] = node(lab)?;
    table.add("watching 100 containers, % of a core", &[all]);
    table.add("of that, taking and storing their surveys", &[surveys]);

    let quiet = Host::start(lab, &leaking(lab, 100, 1), "--name grow-glibc")?;
    let [all, _] = quiet.load(lab)?;
    table.add("tracing 100 processes that each allocate ten times a second, % of a core", &[all]);
    let megabytes = Spread::of((memory(quiet.daemon)? / 1_000_000) as f64);
    table.add("the daemon's memory then, BPF maps included, MB", &[megabytes]);
    let [mut alone, mut beside] = [(); 2].map(|()| Spread::default());
    for _ in 0..lab.runs * 5 {
        beside.add(pair(lab, &quiet, false)?);
        alone.add(pair(lab, &quiet, true)?);
    }
    table.add("a malloc/free pair in a process that is not selected, ns", &[beside]);
    table.add("the same, with a copy of libc that has no probes, ns", &[alone]);
    table.add(
        "time from SIGTERM to the daemon's exit, s",
        &[Spread::of(quiet.stop()?.as_secs_f64())],
    );
    Ok(vec![table])
}
