//! `memtrace leaks`.

use anyhow::{Context, Result, ensure};
use memtrace_profile::analysis::leaks::{Extent, add_holders, can_be_scanned};
use memtrace_profile::analysis::scan::Scan;
use memtrace_profile::query::{Filter, Query, ScanRequest};
use memtrace_profile::render::{leaks, verdict};
use memtrace_profile::trace::Trace;
use memtrace_profile::units::{parse_rate, rate};
use memtrace_profile::{Source, analysis};

use super::footer::Footer;
use super::leave_to_exit;
use super::output::{Format, Output};
use crate::progress::Progress;
use crate::scanner;
use crate::selection::Selection;

#[derive(clap::Args)]
#[command(after_help = "\
It needs at least 20 seconds of tracing. A suspect is a stack that keeps what it allocates. A finding is a part
of the memory that grows without such a stack, such as free memory that malloc keeps, or a file in /dev/shm.

Examples:
  memtrace leaks
  sudo memtrace leaks --holders
  memtrace leaks -i soak.memtrace --fail-above 1MiB/h")]
pub(crate) struct Leaks {
    /// Exit with 1 if the memory keeps growing faster than this, such as 1MiB/h, or cannot be judged
    #[arg(long, value_name = "RATE", value_parser = parse_rate)]
    fail_above: Option<f64>,
    /// Scan the heap of each suspect's process, to tell whether its blocks are lost or held, and by what
    #[arg(long)]
    holders: bool,
    /// How many suspects and findings to show as text
    #[arg(short = 'n', long, value_name = "N", default_value_t = 10)]
    suspects: usize,
    /// Write text for a person, or JSON for a script
    #[arg(long, default_value = "text")]
    format: Format,
    #[command(flatten)]
    output: Output,
    #[command(flatten)]
    footer: Footer,
    #[command(flatten)]
    selection: Selection,
}

impl Leaks {
    pub(crate) fn run(self) -> Result<()> {
        let (selection, source) = self.selection.open()?;
        let extent = if self.selection.has_metric() { Extent::Metric } else { Extent::Everything };
        let find = || analysis::leaks::Leaks::find(&selection, extent, &*source);
        let mut found = Progress::during("Judging the growth", find)?;
        if self.holders {
            let scans = self.scans(&mut found, &selection.query, &*source)?;
            add_holders(&mut found, &scans);
        }
        let found = leave_to_exit(found);
        let written = self.output.write(|out| match self.format {
            Format::Text => leaks::write_text(found, self.suspects, out),
            Format::Json => writeln!(out, "{}", leaks::json(found)),
        });
        self.footer.begin(&verdict::headline(found));
        self.footer.note(leaks::notes(found));
        written?;
        if let Some(most) = self.fail_above {
            ensure!(
                found.has_verdict && !found.has_gaps,
                "a process has no verdict, so --fail-above cannot pass"
            );
            let total = found.bytes_per_second;
            ensure!(
                total <= most,
                "the suspects and findings grow by {}, and --fail-above is {}",
                rate(total),
                rate(most)
            );
        }
        Ok(())
    }

    /// A scan of each suspect's process: a new one if it still runs, and otherwise the last that was stored.
    /// Where there is none, a notice says why.
    fn scans(
        &self,
        found: &mut analysis::leaks::Leaks,
        query: &Query,
        source: &dyn Source,
    ) -> Result<Vec<Scan>> {
        let (origin, mut scans) = (&self.selection.origin, Vec::new());
        let is_suspected = |trace: &&Trace| {
            found.suspects.iter().any(|it| it.trace == trace.id && can_be_scanned(it))
        };
        for trace in found.profile.traces.iter().filter(is_suspected) {
            let filter = Filter { pids: vec![trace.pid], ..Filter::default() };
            let scan = match trace.is_live() && !origin.is_file() {
                true => scanner::scan(
                    origin,
                    &ScanRequest { filter, with_holders: true, max_bytes: None },
                ),
                false => {
                    let mut stored = Scan::stored(query, source)?.into_iter();
                    let own = stored
                        .find(|it| it.subject.trace == Some(trace.id) && it.heap.holding.is_some());
                    own.context("no scan of them is stored, and only a daemon that still traces it can make one")
                }
            };
            match scan {
                Ok(scan) => scans.push(scan),
                Err(error) => {
                    found.notices.push(format!("the holders in {trace} are unknown: {error:#}"))
                }
            }
        }
        Ok(scans)
    }
}
