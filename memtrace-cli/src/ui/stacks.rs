//! The page's flamegraph, and the list of functions beside it.

use memtrace_profile::analysis::leaks::cut_at_origins;
use memtrace_profile::analysis::top::{self, By, Row};
use memtrace_profile::analysis::tree::Tree;
use memtrace_profile::profile::{Frame, Profile};
use memtrace_profile::query::Selection;
use memtrace_profile::render::notes::{Notes, Sorted};
use memtrace_profile::render::{caption, names};
use memtrace_profile::{Result, Source};
use serde::Serialize;

const TOP_ROWS: usize = 30;

#[derive(Serialize)]
pub(super) struct Stacks {
    title: &'static str,
    headline: String,
    notices: Vec<String>,
    notes: Sorted,
    metric: &'static str,
    unit: &'static str,
    total: u64,
    top: Vec<Row>,
    /// The same as `top`, with each stack charged to the nearest function of the user's own.
    origins: Vec<Row>,
    tree: Tree,
    /// The short form of each of the tree's labels, where that differs.
    short_labels: Vec<Option<String>>,
    /// For each node of the tree, an index into `sources`, which holds each frame's file and line.
    frames: Vec<Option<u32>>,
    sources: Vec<Option<String>>,
}

impl Stacks {
    pub(super) fn new(selection: &Selection, source: &dyn Source) -> Result<Self> {
        let mut profile = selection.shown_profile(source)?;
        let (tree, notes) = (Tree::new(&profile, false), Notes::of(&profile));
        let short =
            |(name, _): &(String, _)| Some(names::short(name)).filter(|short| short != name);
        Ok(Self {
            title: profile.title(),
            headline: caption::headline(&profile),
            notices: notes.sentences(),
            notes: notes.sorted(),
            metric: profile.metric.name(),
            unit: profile.metric.unit().name(),
            total: profile.total(),
            top: largest(&profile),
            short_labels: tree.labels.iter().map(short).collect(),
            frames: tree.frames(&profile),
            sources: profile.frames.iter().map(Frame::source).collect(),
            tree,
            // This cuts the stacks short, so it comes last.
            origins: {
                cut_at_origins(&mut profile);
                largest(&profile)
            },
        })
    }
}

fn largest(profile: &Profile) -> Vec<Row> {
    let rows = top::rows(profile, By::Function, false).into_iter();
    rows.take_while(|row| row.flat > 0).take(TOP_ROWS).collect()
}
