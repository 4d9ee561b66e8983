//! `memtrace doctor`: whether tracing will work here, what it will cost, and how to mend what will not.

mod trial;

use std::fs;

use anyhow::{Result, ensure};
use memtrace_profile::text::printable;
use memtrace_profile::trace::Trace;
use memtrace_profile::units::percent;
use memtrace_setup::TracingOptions;
use memtrace_tracer::{
    AbandonedGate, Budget, Examination, GateUse, Pid, Policy, Process, Tracer, ptrace_ban,
};

use self::trial::{Outcome, Trial};

/// Of a server's processes, this many are reported on: the first, and the busiest others.
const MAX_LISTED: usize = 8;

/// Each with its bit, and what it is needed for.
const CAPABILITIES: [(&str, u32, &str); 6] = [
    ("BPF", 39, "tracing"),
    ("PERFMON", 38, "tracing"),
    ("SYS_PTRACE", 19, "other users' processes"),
    ("DAC_OVERRIDE", 1, "other users' files, and patching an allocator with --gate"),
    ("CHECKPOINT_RESTORE", 40, "deleted libraries, and patching an allocator with --gate"),
    (
        "SYS_ADMIN",
        21,
        "kernels before 6.6, a process whose first thread has exited, and --gate on a process with \
         a seccomp filter",
    ),
];

#[derive(clap::Args)]
#[command(after_help = "\
Each line of output starts with ok, warn or FAIL, and the exit status is 1 if any check fails. \
With --pid, give the tracing options that you plan to use, and doctor judges the process by \
them. It ignores --duration.

Examples:
  sudo memtrace doctor               check the kernel and your privileges
  sudo memtrace doctor --pid 1234    also check a process, and what tracing it would cost")]
pub(crate) struct Doctor {
    /// Also check this process and its descendants, by tracing them for up to a second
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
            true => self.say(Good, "privileges", "memtrace has every capability that it needs"),
            false => self.say(
                Warning,
                "privileges",
                &format!(
                    "memtrace lacks {}. Use sudo, or add those capabilities",
                    missing.join(", ")
                ),
            ),
        }
        if let Some(ban) = ptrace_ban() {
            let text = format!(
                "{ban}. Tracing with uprobes works, but --gate, Java and Python frames and Go's \
                 heap do not"
            );
            self.say(Warning, "ptrace", &text);
        }
    }

    fn kernel(&mut self, Examination { links, trap_ns, has_only_classic_links, .. }: &Examination) {
        let release = fs::read_to_string("/proc/sys/kernel/osrelease").unwrap_or_default();
        let text = format!(
            "Linux {} runs memtrace's BPF programs, through {links}; each probe hit takes \
             {trap_ns} ns",
            release.trim()
        );
        match has_only_classic_links {
            true => self.say(
                Warning,
                "kernel",
                &format!(
                    "{text}. On Linux 6.6 or later, probes are cheaper and do not need \
                     CAP_SYS_ADMIN"
                ),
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
            true => self.say(Good, "symbols", "every library has symbols"),
            false => self.say(Warning, "symbols", &format!(
                "only exported functions have names in {}. Install their debug packages, or use --debug-dir or DEBUGINFOD_URLS",
                stripped.join(", ")
            )),
        }
    }

    fn leftover(&mut self, process: &Process) -> Option<AbandonedGate> {
        let (gate, pid) = (AbandonedGate::of(process)?, process.pid());
        self.say(
            Warning,
            "gate",
            &format!(
                "pid {pid} still has a gate (a sampler patched into its allocator) that an earlier \
                 memtrace left behind. A new trace reuses it, or `memtrace detach --pid {pid}` \
                 removes it"
            ),
        );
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
            &format!("{trace} makes {bound} {rate:.0} allocations a second untraced"),
        );
        let text = format!(
            "tracing every allocation takes {} of a core for {trace}, at {:.0} probe hits a second",
            percent(outcome.cost()),
            outcome.hits_per_second()
        );
        let (verdict, advice) = match refusal {
            _ if !outcome.is_too_busy(budget) => (Good, ""),
            None if may_patch => (
                Warning,
                ". The process is too busy for direct probes (a uprobe on every allocation), so \
                 tracing it with --pid moves it to the gate, a cheaper sampler patched into its \
                 allocator. Use --gate if you choose it in any other way",
            ),
            None => (
                Warning,
                ". That is too costly, so the process would be traced only in short bursts. Use \
                 --gate, which patches a cheaper sampler into its allocator",
            ),
            Some(_) => (
                Warning,
                ". That is too costly, and the process cannot use the gate (see the next line), so \
                 it would be traced only in short bursts. To trace it continuously, raise \
                 --max-overhead",
            ),
        };
        self.say(verdict, "overhead", &(text + advice));
        match refusal {
            None => self.say(
                Good,
                "gate",
                &format!(
                    "if needed, the gate (a sampler patched into the allocator) would go into \
                     {trace}"
                ),
            ),
            Some(reason) => self.say(
                Warning,
                "gate",
                &format!(
                    "the gate (a sampler patched into the allocator) cannot go into {trace}: \
                     {reason}"
                ),
            ),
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
        ensure!(report.failures == 0, "tracing will not work until you fix the checks marked FAIL");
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
    let may_patch = options.settings().may_patch && policy.gate != GateUse::Never;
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
        report.load(outcome, budget, refusal, may_patch);
    }
    if let Some(more @ 1..) = outcomes.len().checked_sub(MAX_LISTED) {
        report.say(
            Good,
            "children",
            &format!("{more} more processes were checked, and cost less to trace than those above"),
        );
    }
    Ok(())
}
