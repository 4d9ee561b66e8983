//! `memtrace top` and `memtrace diff`.

use std::path::PathBuf;

use anyhow::{Context, Result};
use clap::builder::{PossibleValuesParser, TypedValueParser};
use memtrace_profile::analysis::{self, top::By};
use memtrace_profile::render::{caption, diff, top};
use memtrace_profile::store::Reader;
use serde_json::json;

use super::output::{Format, Output, describe};
use crate::selection::Selection;

#[derive(clap::Args)]
struct Rows {
    /// What a row is
    #[arg(long, default_value = "function", value_parser = PossibleValuesParser::new(By::NAMES).try_map(|name| name.parse::<By>()))]
    by: By,
    /// Sort by what a function and all that it calls account for
    #[arg(long)]
    cum: bool,
    /// How many rows to show; 0 for all
    #[arg(short = 'n', long, value_name = "N", default_value_t = 20)]
    rows: usize,
}

impl Rows {
    fn first<T>(&self, mut all: Vec<T>) -> Vec<T> {
        if self.rows != 0 && all.len() > self.rows {
            eprintln!("note: these are {} of {} rows. --rows shows more", self.rows, all.len());
            all.truncate(self.rows);
        }
        all
    }
}

#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  memtrace top --since 10m
  memtrace top --by line --metric alloc_space -n 40")]
pub(crate) struct Top {
    #[command(flatten)]
    rows: Rows,
    #[arg(long, default_value = "text")]
    format: Format,
    #[command(flatten)]
    output: Output,
    #[command(flatten)]
    selection: Selection,
}

impl Top {
    pub(crate) fn run(self) -> Result<()> {
        let profile = self.selection.profile()?;
        describe(&profile);
        let rows = self.rows.first(analysis::top::rows(&profile, self.rows.by, self.rows.cum));
        self.output.write(|out| match self.format {
            Format::Text => top::write(&profile, &rows, out),
            Format::Json => writeln!(out, "{}", json!({ "total": profile.total(), "rows": rows })),
        })
    }
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum DiffFormat {
    #[value(alias = "table")]
    Text,
    Json,
    /// A flamegraph in which red has grown, as SVG
    #[value(alias = "svg")]
    Flame,
}

#[derive(clap::Args)]
#[command(after_help = "\
Without --base, the two moments are --since and --until.

Examples:
  memtrace diff --since 1h
  memtrace diff -i new.memtrace --base old.memtrace -o growth.svg")]
pub(crate) struct Diff {
    /// Compare with the same selection of this recording
    #[arg(long, value_name = "FILE")]
    base: Option<PathBuf>,
    #[command(flatten)]
    rows: Rows,
    /// [default: text, or flame for -o FILE.svg]
    #[arg(long)]
    format: Option<DiffFormat>,
    #[command(flatten)]
    output: Output,
    #[command(flatten)]
    selection: Selection,
}

impl Diff {
    pub(crate) fn run(self) -> Result<()> {
        let (selection, source) = self.selection.open()?;
        let sides = match &self.base {
            Some(path) => analysis::diff::Diff {
                base: selection.shown_profile(&Reader::open(path)?).context("in --base")?,
                later: selection.shown_profile(&*source)?,
            },
            None => analysis::diff::Diff::between_moments(&selection, &*source)?,
        };
        eprintln!("{}", diff::headline(&sides));
        caption::notices(&sides.later).iter().for_each(|notice| eprintln!("note: {notice}"));
        let rows = || self.rows.first(sides.rows(self.rows.by, self.rows.cum));
        let usual =
            if self.output.has_extension("svg") { DiffFormat::Flame } else { DiffFormat::Text };
        match self.format.unwrap_or(usual) {
            DiffFormat::Text => self.output.write(|out| diff::write_table(&sides, &rows(), out)),
            DiffFormat::Json => self.output.write(|out| {
                writeln!(out, "{}", json!({ "change": sides.change(), "rows": rows() }))
            }),
            DiffFormat::Flame => {
                self.output
                    .refuse_terminal("a flamegraph is an SVG file, for a browser", "out.svg")?;
                self.output.write(|out| diff::write_flame(&sides, out))
            }
        }
    }
}
