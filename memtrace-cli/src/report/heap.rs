//! `memtrace heap`.

use anyhow::{Context, Result, ensure};
use memtrace_profile::Source;
use memtrace_profile::analysis::scan::Scan;
use memtrace_profile::query::{At, Filter, Query, ScanRequest};
use memtrace_profile::render::heap;
use memtrace_profile::render::notes::Notes;
use memtrace_profile::time::Time;
use memtrace_profile::units::parse_size;

use super::footer::Footer;
use super::output::{Output, PictureFormat as Format};
use crate::origin::Origin;
use crate::scanner::{self, Refusal};
use crate::selection::Traces;

const USUAL_COUNT: usize = 10;

#[derive(clap::Args)]
#[command(after_help = "\
It reads the heap of a running process, with all that was allocated before anyone traced it. It never stops the
process, and shows only sizes and the names of types and variables. A daemon stores the result.

Examples:
  sudo memtrace heap --pid 1234                     what is in the heap, by size and type
  sudo memtrace heap --pid 1234 --holders           what is lost, and which variable keeps the rest
  sudo memtrace heap --pid 1234 -o holders.svg      the same as a flamegraph
  memtrace heap --previous                          the last scan of a process that has ended")]
pub(crate) struct Heap {
    /// Also find the blocks to which nothing points, and the variables and threads that keep the others
    #[arg(long)]
    holders: bool,
    /// How many groups and holders to show [default: 10, and all in JSON]
    #[arg(short = 'n', long, value_name = "N")]
    groups: Option<usize>,
    /// Write text, JSON for a script, or a flamegraph of the holders [default: text, or svg for -o FILE.svg]
    #[arg(long)]
    format: Option<Format>,
    /// Refuse to scan if that would take more of memtrace's own memory [default: half of what it has left]
    #[arg(long, value_name = "SIZE", value_parser = parse_size)]
    max_memory: Option<u64>,
    #[command(flatten)]
    output: Output,
    #[command(flatten)]
    footer: Footer,
    /// Show the last scan that was stored before this time: 10m (ago), 14:05, RFC 3339 or @UNIX_SECONDS
    #[arg(long, value_name = "TIME", help_heading = "Selection")]
    at: Option<Time>,
    /// Show the last stored scan of the process that ended last, such as by an OOM kill
    #[arg(long, help_heading = "Selection")]
    previous: bool,
    #[command(flatten)]
    traces: Traces,
    #[command(flatten)]
    origin: Origin,
}

impl Heap {
    pub(crate) fn run(self) -> Result<()> {
        let format = self.output.picture_format(self.format)?;
        let with_holders = self.holders || format == Format::Svg;
        let (filter, at, previous) = (self.traces.filter(), self.at.map(At::Time), self.previous);
        let is_past = at.is_some() || previous || filter.trace.is_some() || self.origin.is_file();
        let query = Query { filter, at, previous, ..Query::default() };
        let scan = if is_past { self.stored(&query)? } else { self.now(&query, with_holders)? };
        ensure!(
            scan.heap.holding.is_some() || !with_holders,
            "the last stored scan of {} was made without --holders. Leave out --holders to see it as text",
            scan.subject
        );
        let written = self.output.write(|out| match format {
            Format::Text => heap::write_text(&scan, self.groups.unwrap_or(USUAL_COUNT), out),
            Format::Json => writeln!(out, "{}", heap::json(&scan, self.groups)),
            Format::Svg => heap::write_svg(&scan, out),
        });
        self.footer.note(Notes::from_sentences(&scan.notices));
        written
    }

    fn stored(&self, query: &Query) -> Result<Scan> {
        Scan::stored(query, &*self.origin.open()?)?.into_iter().next().context(
            "no stored scan matches. A daemon stores one each time that it is asked with `memtrace heap --pid PID`",
        )
    }

    fn now(&self, query: &Query, with_holders: bool) -> Result<Scan> {
        let mut filter = query.filter.clone();
        // As in the other reports, no selection means whatever the daemon traces.
        if filter == Filter::default()
            && let Some(daemon) = self.origin.daemon_if_any()?
        {
            let traces = daemon.status(&filter)?.into_iter().map(|summary| summary.trace);
            filter.pids = traces.filter(|trace| trace.is_live()).map(|trace| trace.pid).collect();
        }
        let request = ScanRequest { filter, with_holders, max_bytes: self.max_memory };
        scanner::scan(&self.origin, &request).or_else(|error| {
            let stored = error.is::<Refusal>().then(|| self.stored(query).ok()).flatten();
            let notice = format!("this is the last stored scan, and no new one: {error}");
            let mut scan =
                stored.filter(|it| it.heap.holding.is_some() || !with_holders).ok_or(error)?;
            scan.notices.insert(0, notice);
            Ok(scan)
        })
    }
}
