//! What the page can ask, and the JSON that it gets.

use memtrace_profile::analysis::leaks::{Extent, Leaks};
use memtrace_profile::profile::Metric;
use memtrace_profile::query::{self, Filter};
use memtrace_profile::render::leaks;
use memtrace_profile::{Error, Result, Source};
use serde::Serialize;

use super::overview::{Overview, SourceKind};
use super::panel::Panel;
use super::stacks::Stacks;
use crate::origin::Origin;
use crate::selection::Selection;

/// [`Error::Unavailable`] means that the source is out of reach. The page then keeps what it shows, and tries again.
pub(super) fn to(
    question: &str,
    parameters: Vec<(String, String)>,
    options: &Selection,
) -> Result<String> {
    if question == "options" {
        return text(&options.chosen().parameters());
    }
    let (source, kind) = open(&options.origin)?;
    let (held, parameters): (Vec<_>, Vec<_>) =
        parameters.into_iter().partition(|it| it.0 == "held");
    let held = held.first().and_then(|(_, moment)| moment.parse().ok());
    // The page sends its whole selection, so that its user can undo the command line's options.
    let whole = || query::Selection::default().with_parameters(&parameters);
    // The page of the first release asked the last four questions, and added to those options.
    let added = || options.chosen().with_parameters(&parameters);
    match question {
        "overview" => text(&Overview::new(whole()?, held, &*source, kind)?),
        "stacks" => text(&Panel::new(Stacks::new(&whole()?, &*source), &*source)?),
        "profile" => text(&Stacks::new(&added()?, &*source)?),
        "status" => text(&source.status(&Filter { trace: None, ..added()?.query.filter })?),
        "timelines" => {
            let query = query::Query { since: None, until: None, ..added()?.query };
            text(&source.timelines(&query)?)
        }
        "leaks" => {
            let mut selection = added()?;
            if selection.query.metric != Metric::MappedSpace {
                selection.query.metric = Metric::InuseSpace;
            }
            text(&leaks::json(&Leaks::find(&selection, Extent::Metric, &*source)?))
        }
        _ => Err(Error::Invalid("there is no such page".to_owned())),
    }
}

fn open(origin: &Origin) -> Result<(Box<dyn Source>, SourceKind)> {
    let opened = match origin.is_file() {
        true => origin.open().map(|file| (file, SourceKind::File)),
        false => match origin.daemon() {
            Ok(daemon) => return Ok((Box::new(daemon), SourceKind::Daemon)),
            Err(_) => origin.open().map(|history| (history, SourceKind::StoppedDaemon)),
        },
    };
    opened.map_err(|error| Error::Unavailable(format!("{error:#}")))
}

fn text(answer: &impl Serialize) -> Result<String> {
    serde_json::to_string(answer).map_err(|error| Error::Invalid(error.to_string()))
}
