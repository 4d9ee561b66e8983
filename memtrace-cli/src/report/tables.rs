//! `memtrace top` and `memtrace diff`.

use std::path::PathBuf;

use anyhow::{Context, Result};
use clap::builder::{PossibleValuesParser, TypedValueParser};
use memtrace_profile::analysis::{self, diff::Diff as Sides, top::By};
use memtrace_profile::profile::Profile;
use memtrace_profile::render::notes::Notes;
use memtrace_profile::render::{caption, diff, top};
use memtrace_profile::time::{Time, start_of};
use memtrace_profile::trace::Trace;
use memtrace_profile::{Source, query};
use serde_json::json;

use super::footer::Footer;
use super::output::{Format, Output};
use crate::progress::Progress;
use crate::selection::Selection;

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum Charge {
    /// The innermost line of your own program, past standard headers, libraries and wrappers of malloc
    Origin,
    /// The function that called the allocator, wherever that is
    Caller,
}

#[derive(clap::Args)]
struct Rows {
    /// What each row stands for
    #[arg(long, default_value = "function", value_parser = PossibleValuesParser::new(By::NAMES).try_map(|name| name.parse::<By>()))]
    by: By,
    /// Which frame of a stack is charged with its memory [default: origin for text with --by line, else caller]
    #[arg(long, value_name = "FRAME")]
    charge: Option<Charge>,
    /// Sort by the cum column, which counts a function together with all that it calls
    #[arg(long)]
    cum: bool,
    /// How many rows to show; 0 for all
    #[arg(short = 'n', long, value_name = "N", default_value_t = 20)]
    rows: usize,
}

impl Rows {
    fn charge(&self, profile: &mut Profile, is_text: bool) {
        let usual = if is_text && self.by == By::Line { Charge::Origin } else { Charge::Caller };
        if self.charge.unwrap_or(usual) == Charge::Origin {
            analysis::leaks::cut_at_origins(profile);
        }
    }

    fn first<'a, T>(&self, all: &'a [T]) -> &'a [T] {
        all.get(..self.rows).filter(|_| self.rows != 0).unwrap_or(all)
    }

    /// Says what the columns are, and how many rows are not shown.
    fn explain<T>(&self, all: &[T], is_text: bool) {
        if is_text && !all.is_empty() {
            let hint = if self.by == By::Function {
                " --by line shows the lines of your own code."
            } else {
                ""
            };
            eprintln!("flat is what a row allocates itself, and cum adds all that it calls.{hint}");
        }
        if self.first(all).len() < all.len() {
            eprintln!("These are {} of {} rows. --rows shows more.", self.rows, all.len());
        }
    }
}

#[derive(clap::Args)]
#[command(after_help = "\
The flat column is the memory charged to a row itself. The cum column adds that of all the functions it calls.

Examples:
  memtrace top --since 10m
  memtrace top --by line --metric alloc_space -n 40")]
pub(crate) struct Top {
    #[command(flatten)]
    rows: Rows,
    /// Write a table, or JSON with every name whole
    #[arg(long, default_value = "text")]
    format: Format,
    #[command(flatten)]
    output: Output,
    #[command(flatten)]
    footer: Footer,
    #[command(flatten)]
    selection: Selection,
}

impl Top {
    pub(crate) fn run(self) -> Result<()> {
        self.output.spare(self.selection.origin.inputs())?;
        let (mut profile, notes) = self.selection.profile()?;
        let all = Progress::during("Adding up", || {
            self.rows.charge(&mut profile, self.format == Format::Text);
            analysis::top::rows(&profile, self.rows.by, self.rows.cum)
        });
        let rows = self.rows.first(&all);
        let written = self.output.write(|out| match self.format {
            Format::Text => top::write(&profile, rows, out),
            Format::Json => writeln!(out, "{}", json!({ "total": profile.total(), "rows": rows })),
        });
        self.footer.begin(&caption::headline(&profile));
        self.rows.explain(&all, self.format == Format::Text);
        self.footer.note(notes);
        written
    }
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum DiffFormat {
    #[value(alias = "table")]
    Text,
    Json,
    /// A flamegraph in which red has grown and blue has shrunk, as SVG
    #[value(alias = "svg")]
    Flame,
}

#[derive(clap::Args)]
#[command(after_help = "\
It compares the memory held at --since with that held at --until, which is now by default. With --base, it
compares two recordings or two heap dumps instead.

Examples:
  memtrace diff --since 1h
  memtrace diff -i new.memtrace --base old.memtrace -o growth.svg")]
pub(crate) struct Diff {
    /// Compare with this earlier recording or heap dump
    #[arg(long, value_name = "FILE")]
    base: Option<PathBuf>,
    #[command(flatten)]
    rows: Rows,
    /// What to write [default: text, or flame for -o FILE.svg]
    #[arg(long)]
    format: Option<DiffFormat>,
    #[command(flatten)]
    output: Output,
    #[command(flatten)]
    footer: Footer,
    #[command(flatten)]
    selection: Selection,
}

impl Diff {
    pub(crate) fn run(self) -> Result<()> {
        self.output.spare(self.selection.origin.inputs())?;
        self.output.spare(self.base.as_slice())?;
        let usual =
            if self.output.has_extension("svg") { DiffFormat::Flame } else { DiffFormat::Text };
        let format = self.format.unwrap_or(usual);
        let (selection, source) = self.selection.open()?;
        let compare = || self.compare(&selection, &*source, format == DiffFormat::Text);
        let sides = Progress::during("Comparing the stacks", compare)?;
        let all = match format {
            DiffFormat::Text | DiffFormat::Json => {
                Progress::during("Adding up", || sides.rows(self.rows.by, self.rows.cum))
            }
            DiffFormat::Flame => {
                self.output
                    .refuse_terminal("a flamegraph is an SVG file, for a browser", "out.svg")?;
                Vec::new()
            }
        };
        let rows = self.rows.first(&all);
        let written = self.output.write(|out| match format {
            DiffFormat::Text => diff::write_table(&sides, rows, out),
            DiffFormat::Json => {
                writeln!(out, "{}", json!({ "change": sides.change(), "rows": rows }))
            }
            DiffFormat::Flame => diff::write_flame(&sides, out),
        });
        self.footer.begin(&diff::headline(&sides));
        self.rows.explain(&all, format == DiffFormat::Text);
        self.footer.note(self.notes(&sides, &selection));
        written
    }

    fn compare(
        &self,
        selection: &query::Selection,
        source: &dyn Source,
        is_text: bool,
    ) -> Result<Sides> {
        let mut sides = match &self.base {
            Some(path) => Sides {
                base: selection
                    .shown_profile(&*self.selection.origin.open_base(path)?)
                    .context("in --base")?,
                later: selection.shown_profile(source)?,
            },
            None => Sides::between_moments(selection, source)?,
        };
        for side in [&mut sides.base, &mut sides.later] {
            self.rows.charge(side, is_text);
        }
        Ok(sides)
    }

    fn notes(&self, Sides { base, later }: &Sides, selection: &query::Selection) -> Notes {
        let (mut notes, seconds) = (Notes::of(later), later.window.at.since(base.window.at));
        let is_series = later.traces.iter().all(Trace::is_from_dumps) && seconds > 1;
        if self.base.is_some() {
            for note in Notes::of(base).sorted().important {
                notes.advise(&format!("in --base: {note}"), None);
            }
        } else if is_series && selection.query.since.is_none() {
            let middle = Time::Absolute(start_of(later.window.at - seconds / 2));
            let advice = format!(
                "this includes the program's start-up. To see what still grew in the second half, add --since {middle}"
            );
            notes.advise(&advice, None);
        }
        notes
    }
}
