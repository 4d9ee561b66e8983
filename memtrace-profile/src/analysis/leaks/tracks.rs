//! Follows each part of a subject from one survey to the next.

use super::levels::Level;
use crate::analysis::explain::Place;
use crate::survey::{Kind, Part, Series, Subject};

/// One of the parts of a series' root.
pub(super) struct Track<'a> {
    series: &'a Series,
    /// The part as it was last seen.
    part: &'a Part,
    level: Level,
}

impl<'a> Track<'a> {
    /// A track for each part that any survey has, other than a cgroup's processes.
    pub(super) fn all(series: &'a Series) -> Vec<Self> {
        let mut parts: Vec<&Part> = Vec::new();
        for part in series.surveys.iter().rev().flat_map(|survey| &survey.root.parts) {
            if part.kind != Kind::Process && !parts.iter().any(|known| known.is_same_as(part)) {
                parts.push(part);
            }
        }
        let track =
            |part: &'a Part| Self { series, part, level: level_of(series, part, Part::held_bytes) };
        parts.into_iter().map(track).collect()
    }

    pub(super) fn part(&self) -> &'a Part {
        self.part
    }

    /// What the kernel cannot reclaim of the part.
    pub(super) fn level(&self) -> &Level {
        &self.level
    }

    /// Another figure of the part, over the same time.
    pub(super) fn level_by(&self, figure: fn(&Part) -> u64) -> Level {
        level_of(self.series, self.part, figure)
    }

    pub(super) fn subject(&self) -> &'a Subject {
        &self.series.subject
    }

    pub(super) fn place(&self) -> Place<'a> {
        let root = self.series.surveys.last().map(|survey| &survey.root);
        let process = root.filter(|root| root.kind == Kind::Process);
        Place { subject: self.subject(), process, heap: None, part: self.part }
    }

    /// The part in each survey that looked into it, oldest first.
    pub(super) fn censuses(&self) -> impl DoubleEndedIterator<Item = &'a Part> {
        let parts = self.series.surveys.iter().filter_map(|it| it.root.counterpart(self.part));
        parts.filter(|it| !it.parts.is_empty())
    }

    /// The first and the last of [those](Self::censuses), if they are two.
    pub(super) fn ends(&self) -> Option<[&'a Part; 2]> {
        let mut parts = self.censuses();
        Some([parts.next()?, parts.next_back()?])
    }

    /// The one of the part's own parts that has grown most.
    pub(super) fn fastest_part(&self) -> Option<&'a Part> {
        let first = self.series.surveys.first()?.root.counterpart(self.part);
        let before =
            |part: &Part| first.and_then(|it| it.counterpart(part)).map_or(0, Part::held_bytes);
        self.part.parts.iter().max_by_key(|part| part.held_bytes().saturating_sub(before(part)))
    }
}

fn level_of(series: &Series, part: &Part, figure: fn(&Part) -> u64) -> Level {
    series
        .surveys
        .iter()
        .map(|survey| (survey.at_ms, survey.root.counterpart(part).map_or(0, figure)))
        .collect()
}
