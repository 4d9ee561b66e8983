//! What a daemon costs that looks after many processes. They all live in a PID namespace of their own.

use std::fs;
use std::process::Command;
use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

use super::Spread;
use super::attach::memory;
use super::tools::Lab;
use crate::session::{Session, cpu_time};
use crate::shell::{Run, quoted};

/// Longer than the period of any of the daemon's chores but merging.
const WINDOW: Duration = Duration::from_secs(32);

struct Host {
    holder: Session,
    /// The namespace's first process. When it ends, all do.
    daemon: u32,
}

impl Host {
    /// `count` processes that leak at `kib_per_second`, in ten calls, beside a daemon with these options.
    fn start(lab: &Lab, count: u32, kib_per_second: u32, options: &str) -> Result<Self> {
        let [grow, daemon] = ["programs/grow-glibc", "release/memtraced"]
            .map(|name| quoted(lab.target_dir.join(name)));
        let seconds = if kib_per_second == 0 { 0 } else { 3600 };
        let script = format!(
            "for i in $(seq {count}); do {grow} {kib_per_second} {seconds} >/dev/null & done; sleep 1
             exec {daemon} {options} --listen unix:socket --data-dir data-{count}"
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

    /// Percentages of a core.
    fn load(&self, lab: &Lab) -> Result<Spread> {
        let mut load = Spread::default();
        sleep(Duration::from_secs(8));
        for _ in 0..lab.runs {
            let before = cpu_time(self.daemon)?;
            sleep(WINDOW);
            load.add(100.0 * (cpu_time(self.daemon)? - before).div_duration_f64(WINDOW));
        }
        Ok(load)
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

pub(super) fn run(lab: &Lab) -> Result<()> {
    println!("| A whole host | |\n|---|---|");
    let idle = Host::start(lab, 1000, 0, "--all --when-growing")?;
    println!("| watching 1,000 idle processes, % of a core | {} |", idle.load(lab)?);
    drop(idle);

    let [mut alone, mut beside] = [(); 2].map(|()| Spread::default());

    let quiet = Host::start(lab, 100, 1, "--name grow-glibc")?;
    println!(
        "| tracing 100 that each allocate ten times a second, % of a core | {} |",
        quiet.load(lab)?
    );
    println!(
        "| the daemon's memory then, BPF maps included, MB | {} |",
        memory(quiet.daemon)? / 1_000_000
    );
    for _ in 0..lab.runs * 5 {
        beside.add(pair(lab, &quiet, false)?);
        alone.add(pair(lab, &quiet, true)?);
    }
    println!("| a malloc/free pair in a process that is not selected, ns | {beside} |");
    println!("| and with a copy of libc that has no probe, ns | {alone} |");

    let begun = Instant::now();
    kill(Pid::from_raw(quiet.daemon as i32), Signal::SIGTERM)?;
    while fs::read_to_string(format!("/proc/{}/statm", quiet.daemon))
        .is_ok_and(|pages| !pages.starts_with('0'))
    {
        sleep(Duration::from_millis(5));
    }
    println!("| from SIGTERM to its exit, s | {:.2} |\n", begun.elapsed().as_secs_f64());
    Ok(())
}
