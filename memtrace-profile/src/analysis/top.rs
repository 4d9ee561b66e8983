//! What each function, line, library or process accounts for: itself, and with all that it calls.

use std::cmp::Reverse;
use std::str::FromStr;

use serde::Serialize;

use super::labels::Labels;
use crate::profile::Profile;
use crate::record::CodeKind;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum By {
    Function,
    Line,
    Library,
    Process,
}

impl By {
    pub const NAMES: [&str; 4] = ["function", "line", "library", "process"];
}

impl FromStr for By {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let mut all =
            Self::NAMES.into_iter().zip([Self::Function, Self::Line, Self::Library, Self::Process]);
        all.find_map(|(name, by)| (name == text).then_some(by))
            .ok_or_else(|| format!("choose from {}", Self::NAMES.join(", ")))
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize)]
pub struct Row {
    pub name: String,
    /// Of the stacks that end here.
    pub flat: u64,
    /// Of the stacks that pass through here, once each however often they do.
    pub cumulative: u64,
}

/// Largest first, by the flat value or the cumulative one.
pub fn rows(profile: &Profile, by: By, is_cumulative: bool) -> Vec<Row> {
    let mut labels = Labels::new(profile, |frame| match (by, frame.source()) {
        (By::Line, Some(source)) => format!("{} {source}", frame.name()).into(),
        (By::Library, _) => frame.library.as_str().into(),
        _ => frame.name(),
    });
    let (mut rows, mut stack) = (Vec::new(), Vec::new());
    for sample in &profile.samples {
        stack.clear();
        match profile.trace_of(sample).filter(|_| by == By::Process) {
            Some(trace) => stack.push(labels.number(trace.to_string().into(), CodeKind::Native)),
            None => stack.extend(labels.of(sample)),
        }
        rows.resize(labels.len(), Row::default());
        if let Some(&innermost) = stack.last() {
            rows[innermost].flat += sample.value;
        }
        stack.sort_unstable();
        stack.dedup();
        stack.iter().for_each(|&label| rows[label].cumulative += sample.value);
    }
    let named = rows.into_iter().zip(labels.into_all()).map(|(row, (name, _))| Row { name, ..row });
    let mut rows: Vec<Row> = named.filter(|row| row.cumulative > 0).collect();
    rows.sort_by_key(|row| {
        Reverse((if is_cumulative { row.cumulative } else { row.flat }, row.cumulative, row.flat))
    });
    rows
}
