//! `memtrace doctor`: whether tracing will work here, what it will cost, and how to mend what will not.

mod trial;

use std::fs;

use anyhow::{Result, ensure};
use memtrace_profile::text::printable;
use memtrace_profile::trace::Trace;
use memtrace_profile::units::percent;
use memtrace_setup::TracingOptions;
use memtrace_tracer::{
    AbandonedGate, Budget, Examination, Pid, Policy, Process, Tracer, ptrace_ban,
};

use self::trial::{Outcome, Trial};

/// Of a server's processes, this many are reported on: the first, and the busiest others.
const MAX_LISTED: usize = 8;

/// Each with its bit, and what it is needed for.
const CAPABILITIES: [(&str, u32, &str); 6] = [
    ("BPF", 39, "tracing"),
    ("PERFMON", 38, "tracing"),
    ("SYS_PTRACE", 19, "other users' processes"),
    ("DAC_OVERRIDE", 1, "other users' files, and the gate"),
    ("CHECKPOINT_RESTORE", 40, "deleted libraries, and the gate"),
    (
        "SYS_ADMIN",
        21,
        "kernels before 6.6, a process whose first thread has exited, and the gate under a seccomp filter",
    ),
];

#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  sudo memtrace doctor
  sudo memtrace doctor --pid 1234")]
pub(crate) struct Doctor {
    /// Examine this process and its children too, by tracing them for up to a second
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
        if let Some(ban) = ptrace_ban() {
            let text = format!(
                "{ban}. Direct probes work, but the gate, Java and Python frames and Go's heap do not"
            );
            self.say(Warning, "ptrace", &text);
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

    fn leftover(&mut self, process: &Process) -> Option<AbandonedGate> {
        let (gate, pid) = (AbandonedGate::of(process)?, process.pid());
        self.say(Warning, "gate", &format!(
            "pid {pid} has a gate that an earlier memtrace left behind. Tracing takes it over, and `memtrace detach --pid {pid}` removes it"
        ));
        Some(gate)
    }

    fn load(
        &mut self,
        outcome: &Outcome,
        budget: Budget,
        refusal: Option<&String>,
        may_patch: bool,
    ) {
        let trace = outcome.trace();
        let (rate, is_least) = outcome.untraced_rate();
        let bound = if is_least { "at least" } else { "about" };
        self.say(
            Good,
            "allocations",
            &format!("{trace} makes {bound} {rate:.0} a second untraced"),
        );
        let text = format!(
            "{} of a core for {trace}, at {:.0} probe hits a second",
            percent(outcome.cost()),
            outcome.hits_per_second()
        );
        let (verdict, advice) = match refusal {
            _ if !outcome.is_too_busy(budget) => (Good, ""),
            None if may_patch => (
                Warning,
                ". That is too busy for direct probes, so --pid moves it to the gate. Use --gate with any other selector",
            ),
            None => (Warning, ", so it would be watched in bursts. Use --gate"),
            Some(_) => {
                (Warning, ", and it can have no gate. Accept bursts, or raise --max-overhead")
            }
        };
        self.say(verdict, "overhead", &(text + advice));
        match refusal {
            None => self.say(Good, "gate", &format!("it would go into {trace}")),
            Some(reason) => self.say(Warning, "gate", &format!("{trace} can have none: {reason}")),
        }
    }
}

impl Doctor {
    pub(crate) fn run(self) -> Result<()> {
        let process = self.pid.map(Process::select).transpose()?;
        let mut report = Report::default();
        report.privileges();
        let trial = process.map(|process| Trial::new(process, !self.tracing.no_children));
        let options =
            TracingOptions { duration: trial.as_ref().map(Trial::duration), ..self.tracing };
        match Tracer::new(options.settings()) {
            Err(error) => report.say(Failure, "kernel", &format!("{error:#}")),
            Ok(mut tracer) => {
                report.kernel(&tracer.examine()?);
                trial.map(|trial| try_out(&trial, tracer, &options, &mut report)).transpose()?;
            }
        }
        ensure!(report.failures == 0, "tracing will not work until what failed is mended");
        Ok(())
    }
}

fn try_out(
    trial: &Trial,
    mut tracer: Tracer,
    options: &TracingOptions,
    report: &mut Report,
) -> Result<()> {
    let _left_in: Vec<_> =
        trial.processes().filter_map(|process| report.leftover(process)).collect();
    let policy = options.pid_policy();
    // The trial is short, and bursts or a move to the gate would spoil its figures.
    let (budget, policy) = (policy.budget, Policy { budget: Budget::NONE, ..policy });
    if let Err(error) = tracer.follow(trial.root(), policy) {
        report.say(Failure, "process", &format!("{error:#}"));
        return Ok(());
    }
    let examination = tracer.examine()?;
    let outcomes = trial.run(tracer)?;
    // A shell or a supervisor may be what has no allocator, and the server one of its children.
    let telling = outcomes.iter().find(|outcome| !outcome.trace().allocators.is_empty());
    telling.or(outcomes.first()).inspect(|outcome| report.process(outcome.trace(), &examination));
    for outcome in outcomes.iter().take(MAX_LISTED).filter(|it| !it.trace().allocators.is_empty()) {
        let refusal = examination.gate_refusals.get(&Pid(outcome.trace().pid));
        report.load(outcome, budget, refusal, options.settings().allows_gate());
    }
    if let Some(more @ 1..) = outcomes.len().checked_sub(MAX_LISTED) {
        report.say(Good, "children", &format!("{more} more were tried, and cost less"));
    }
    Ok(())
}
