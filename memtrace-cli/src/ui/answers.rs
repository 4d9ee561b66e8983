//! What the page asks for, as JSON. Only the page reads these, so they may change freely.

use anyhow::{Result, bail};
use memtrace_profile::analysis::leaks::{Extent, Leaks};
use memtrace_profile::analysis::top::{self, By, Row};
use memtrace_profile::analysis::tree::Tree;
use memtrace_profile::profile::Metric;
use memtrace_profile::query::Filter;
use memtrace_profile::render::{caption, leaks};
use serde::Serialize;
use serde_json::json;

use crate::selection::Selection;

const TOP_ROWS: usize = 30;

/// A tree of a million nodes is too large to go through a `Value`.
#[derive(Serialize)]
struct Profile<'a> {
    title: &'a str,
    headline: String,
    notices: Vec<String>,
    metric: &'a str,
    unit: &'a str,
    total: u64,
    top: Vec<Row>,
    tree: Tree,
}

pub(super) fn to(
    question: &str,
    parameters: Vec<(String, String)>,
    options: &Selection,
) -> Result<String> {
    let (selection, source) = options.open()?;
    let mut selection = selection.with_parameters(&parameters)?;
    let answer = match question {
        "status" => json!(source.status(&Filter { trace: None, ..selection.query.filter })?),
        "timelines" => {
            (selection.query.since, selection.query.until) = (None, None);
            json!(source.timelines(&selection.query)?)
        }
        "leaks" => {
            if selection.query.metric != Metric::MappedSpace {
                selection.query.metric = Metric::InuseSpace;
            }
            leaks::json(&Leaks::find(&selection, Extent::Metric, &*source)?)
        }
        "profile" => {
            let profile = selection.shown_profile(&*source)?;
            let rows = top::rows(&profile, By::Function, false).into_iter();
            return Ok(serde_json::to_string(&Profile {
                title: profile.title(),
                headline: caption::headline(&profile),
                notices: caption::notices(&profile),
                metric: profile.metric.name(),
                unit: profile.metric.unit().name(),
                total: profile.total(),
                top: rows.take_while(|row| row.flat > 0).take(TOP_ROWS).collect(),
                tree: Tree::new(&profile, false),
            })?);
        }
        _ => bail!("there is no such page"),
    };
    Ok(answer.to_string())
}
