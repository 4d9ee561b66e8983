//! `memtrace explain`.

use anyhow::{Result, anyhow};
use memtrace_api::Fresh;
use memtrace_profile::analysis::explain::Explanation;
use memtrace_profile::query::{At, Filter, Query, Scope, SurveyQuery};
use memtrace_profile::render::explain::{self, Detail};
use memtrace_profile::render::notes::Notes;
use memtrace_profile::survey::Series;
use memtrace_profile::time::Time;
use memtrace_profile::{Error, Source};

use super::footer::Footer;
use super::output::{Output, PictureFormat as Format};
use crate::origin::Origin;
use crate::progress::Progress;
use crate::selection::Traces;

#[derive(clap::Args)]
#[command(after_help = "\
It divides all the memory that the kernel charges into parts that add up. It only reads, and needs no tracing.

Examples:
  sudo memtrace explain                      rank this machine's containers and services
  sudo memtrace explain --pid 1234           where one process's memory is, now
  sudo memtrace explain --cgroup /system.slice/nginx.service
  memtrace explain --since 1h                how each part has changed, from a daemon's history
  memtrace explain --previous                what filled it before the OOM kill")]
pub(crate) struct Explain {
    /// Show every part, and each allocator's memory by arena and by size
    #[arg(long)]
    full: bool,
    /// Write text, JSON for a script, or a picture [default: text, or svg for -o FILE.svg]
    #[arg(long)]
    format: Option<Format>,
    #[command(flatten)]
    output: Output,
    #[command(flatten)]
    footer: Footer,
    /// Explain this cgroup: its directory, or its path as /proc/PID/cgroup shows it
    #[arg(long, value_name = "PATH", help_heading = "Selection")]
    #[arg(conflicts_with_all = ["pid", "name", "container", "pod", "namespace", "trace"])]
    cgroup: Option<String>,
    /// Show how each part has changed since this time: 10m, 14:05, RFC 3339 or @UNIX_SECONDS
    #[arg(long, value_name = "TIME", help_heading = "Selection")]
    since: Option<Time>,
    /// Show the memory as it was at this time, or at its largest [default: now, or when tracing ended]
    #[arg(long, value_name = "TIME|peak", help_heading = "Selection")]
    at: Option<At>,
    /// Show the process or container that ended last, such as by an OOM kill, and not its replacement
    #[arg(long, help_heading = "Selection")]
    previous: bool,
    #[command(flatten)]
    traces: Traces,
    #[command(flatten)]
    origin: Origin,
}

impl Explain {
    pub(crate) fn run(self) -> Result<()> {
        let Self { since, at, previous, .. } = self;
        let query = Query { filter: self.traces.filter(), since, at, previous, ..Query::default() };
        let is_past = since.is_some() || at.is_some() || previous || query.filter.trace.is_some();
        let question = SurveyQuery { query, cgroup: self.cgroup.clone(), scope: Scope::Roots };
        let format = self.output.picture_format(self.format)?;
        let explanation =
            Progress::during("Measuring the memory", || match is_past || self.origin.is_file() {
                true => Ok(Explanation::stored(&question, &*self.origin.open()?)?),
                false => self.now(&question),
            })?;
        let detail = if self.full { Detail::Full } else { Detail::Brief };
        let written = self.output.write(|out| match format {
            Format::Text => explain::write_text(&explanation, detail, out),
            Format::Json => writeln!(out, "{}", explain::json(&explanation)),
            Format::Svg => explain::write_svg(&explanation, detail, out),
        });
        let mut notes = Notes::from_sentences(&explanation.notices);
        let pids = &question.query.filter.pids;
        if !is_past && !self.origin.is_file() && self.origin.is_local() {
            left_out_children(pids).inspect(|note| notes.advise(note, None));
        }
        self.footer.note(notes);
        written
    }

    /// Has the daemon look, or looks without one. Where neither can, the stored surveys answer.
    fn now(&self, question: &SurveyQuery) -> Result<Explanation> {
        let (filter, cgroup) = (&question.query.filter, question.cgroup.as_deref());
        let fresh = |series| Ok(Explanation::new(series, false));
        let Some(daemon) = self.origin.daemon_if_any()? else {
            return match look(filter, cgroup) {
                Ok(series) => fresh(series),
                Err(error) => self.origin.open().map_or(Err(anyhow!("{error:#}")), |source| {
                    stored_instead(question, &*source, error)
                }),
            };
        };
        let refusal = match daemon.take_surveys(filter, cgroup) {
            Ok(Fresh::Taken(series)) => return fresh(series),
            Ok(Fresh::Refused(reason)) => anyhow!(reason),
            Ok(Fresh::Unknown) if self.origin.is_local() => return fresh(look(filter, cgroup)?),
            Ok(Fresh::Unknown) => anyhow!("the daemon is too old to take surveys. Upgrade it"),
            Err(error @ Error::NotCovered(_)) => error.into(),
            Err(error) => return Err(error.into()),
        };
        stored_instead(question, &daemon, refusal)
    }
}

/// The latest stored surveys, with the `reason` that there is no fresh one.
fn stored_instead(
    question: &SurveyQuery,
    source: &dyn Source,
    reason: anyhow::Error,
) -> Result<Explanation> {
    let Ok(mut explanation) = Explanation::stored(question, source) else { return Err(reason) };
    explanation
        .notices
        .insert(0, format!("this is the last stored survey, and no fresh one: {reason:#}"));
    Ok(explanation)
}

#[cfg(has_tracer)]
fn look(filter: &Filter, cgroup: Option<&str>) -> Result<Vec<Series>> {
    memtrace_tracer::survey_now(filter, cgroup, &())
}

/// `memtraced --pid` traces a process's children too, so a reader may take them to be in this report as well.
#[cfg(has_tracer)]
fn left_out_children(pids: &[u32]) -> Option<String> {
    const MAX_LISTED: usize = 16;
    let below = pids
        .iter()
        .flat_map(|&pid| memtrace_tracer::descendants(memtrace_tracer::Pid(pid)))
        .flatten();
    let children: std::collections::BTreeSet<u32> =
        below.map(|(child, _)| child.0).filter(|it| !pids.contains(it)).collect();
    let listed: Vec<String> = children.iter().take(MAX_LISTED).map(u32::to_string).collect();
    (!children.is_empty()).then(|| {
        format!(
            "child processes are not included, and there are {}. To see them, add --pid {}",
            children.len(),
            listed.join(",")
        )
    })
}

#[cfg(not(has_tracer))]
fn left_out_children(_: &[u32]) -> Option<String> {
    None
}

#[cfg(not(has_tracer))]
fn look(_: &Filter, _: Option<&str>) -> Result<Vec<Series>> {
    Err(anyhow!(
        "memtrace can survey only on Linux, on x86-64 or arm64. Ask a daemon with --server, or read a recording with -i"
    ))
}
