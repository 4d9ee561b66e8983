//! `memtrace doctor`: whether tracing will work here, what it will cost, and how to mend what will not.

use std::fs;
use std::time::Duration;

use anyhow::{Result, ensure};
use memtrace_profile::text::printable;
use memtrace_profile::trace::{Flows, Trace};
use memtrace_profile::units::percent;
use memtrace_setup::TracingOptions;
use memtrace_tracer::{Budget, Examination, Pid, Process, Tracer};

const TRIAL: Duration = Duration::from_secs(1);

/// Each with its bit, and what it is needed for.
const CAPABILITIES: [(&str, u32, &str); 6] = [
    ("BPF", 39, "tracing"),
    ("PERFMON", 38, "tracing"),
    ("SYS_PTRACE", 19, "other users' processes"),
    ("DAC_OVERRIDE", 1, "other users' files, and the gate"),
    ("CHECKPOINT_RESTORE", 40, "deleted libraries, and the gate"),
    ("SYS_ADMIN", 21, "kernels before 6.6, and the gate under a seccomp filter"),
];

#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  sudo memtrace doctor
  sudo memtrace doctor --pid 1234")]
pub(crate) struct Doctor {
    /// Examine this process too, by tracing it for a second
    #[arg(long, value_name = "PID")]
    pid: Option<Pid>,
    #[command(flatten)]
    tracing: TracingOptions,
}

#[derive(Clone, Copy, PartialEq)]
enum Verdict {
    Good,
    Warning,
    Failure,
}

use Verdict::{Failure, Good, Warning};

#[derive(Default)]
struct Report {
    failures: usize,
}

impl Report {
    fn say(&mut self, verdict: Verdict, topic: &str, text: &str) {
        self.failures += usize::from(verdict == Failure);
        println!("{:<5} {topic:<11} {}", ["ok", "warn", "FAIL"][verdict as usize], printable(text));
    }

    fn privileges(&mut self) {
        let status = fs::read_to_string("/proc/self/status").unwrap_or_default();
        let held = status
            .lines()
            .find_map(|line| u64::from_str_radix(line.strip_prefix("CapEff:")?.trim(), 16).ok());
        let has = |bit: u32| held.is_some_and(|held| held >> bit & 1 != 0);
        // SYS_ADMIN stands in for the capabilities that were split off it.
        let missing =
            CAPABILITIES.iter().filter(|&&(_, bit, _)| !(has(bit) || bit >= 38 && has(21)));
        let missing: Vec<_> =
            missing.map(|(name, _, purpose)| format!("{name} (for {purpose})")).collect();
        match missing.is_empty() {
            true => self.say(Good, "privileges", "all that memtrace can use"),
            false => self.say(
                Warning,
                "privileges",
                &format!("it lacks {}. Use sudo, or add those capabilities", missing.join(", ")),
            ),
        }
    }

    fn kernel(&mut self, Examination { links, trap_ns, has_only_classic_links, .. }: &Examination) {
        let release = fs::read_to_string("/proc/sys/kernel/osrelease").unwrap_or_default();
        let text = format!(
            "Linux {} runs the programs, through {links}; a probe hit takes {trap_ns} ns",
            release.trim()
        );
        match has_only_classic_links {
            true => self.say(
                Warning,
                "kernel",
                &format!("{text}. From Linux 6.6 probes are cheaper, and need no SYS_ADMIN"),
            ),
            false => self.say(Good, "kernel", &text),
        }
    }

    fn process(&mut self, trace: &Trace, examination: &Examination) {
        match trace.allocators.is_empty() {
            true => self.say(Failure, "allocator", &trace.notices.join("; ")),
            false => self.say(Good, "allocator", &trace.allocators.join(" and ")),
        }
        trace.runtime.iter().for_each(|runtime| self.say(Good, "runtime", runtime));
        let stripped: Vec<&str> = examination.stripped.iter().map(String::as_str).collect();
        match stripped.is_empty() {
            true => self.say(Good, "symbols", "every library has them"),
            false => self.say(Warning, "symbols", &format!(
                "only exported functions have names in {}. Install their debug packages, or use --debug-dir or DEBUGINFOD_URLS",
                stripped.join(", ")
            )),
        }
    }

    fn overhead(&mut self, flows: &Flows, budget: Budget, examination: &Examination) {
        let seconds = flows.watched_ms.saturating_sub(flows.skipped_ms).max(1) as f64 / 1000.0;
        let share = flows.overhead_ns as f64 / 1e9 / seconds;
        let text = format!(
            "{} of a core, at {:.0} probe hits a second",
            percent(share),
            flows.probe_hits as f64 / seconds
        );
        match &examination.gate_refusal {
            _ if share <= budget.0 && flows.skipped_ms == 0 => self.say(Good, "overhead", &text),
            None => self.say(Warning, "overhead", &format!("{text}, so it would be watched in bursts. Use --gate")),
            Some(reason) => self.say(Warning, "overhead", &format!("{text}, and it can have no gate: {reason}. Accept bursts, or raise --max-overhead")),
        }
    }
}

impl Doctor {
    pub(crate) fn run(self) -> Result<()> {
        let process = self.pid.map(Process::select).transpose()?;
        let mut report = Report::default();
        report.privileges();
        let options = TracingOptions { duration: Some(TRIAL), no_children: true, ..self.tracing };
        let policy = options.policy(Budget::FOR_PID);
        match Tracer::new(options.settings()) {
            Err(error) => report.say(Failure, "kernel", &format!("{error:#}")),
            Ok(mut tracer) => {
                report.kernel(&tracer.examine()?);
                match process.map(|process| tracer.follow(&process, policy.clone())) {
                    Some(Ok(())) => try_out(tracer, policy.budget, &mut report)?,
                    Some(Err(error)) => report.say(Failure, "process", &format!("{error:#}")),
                    None => {}
                }
            }
        }
        ensure!(report.failures == 0, "tracing will not work until what failed is mended");
        Ok(())
    }
}

fn try_out(mut tracer: Tracer, budget: Budget, report: &mut Report) -> Result<()> {
    let (examination, mut trace, mut flows) =
        (tracer.examine()?, Trace::default(), Flows::default());
    tracer.run(|tick| {
        for update in tick.updates {
            update.point.inspect(|point| flows.add(&point.flows));
            trace = update.trace;
        }
        Ok(())
    })?;
    report.process(&trace, &examination);
    report.overhead(&flows, budget, &examination);
    Ok(())
}
