//! All that a user can choose of a report: a query, and which of its stacks to keep.

use regex::Regex;

use super::local::View;
use super::packed::PackedProfile;
use super::question::Query;
use super::source::Source;
use crate::analysis::interpreter;
use crate::profile::{Metric, Profile};
use crate::record::Account;
use crate::{Error, Result};

#[derive(Clone, Debug, Default)]
pub struct Selection {
    pub query: Query,
    pub focus: Option<Regex>,
    pub ignore: Option<Regex>,
    /// Pictures and tables keep CPython's own C frames.
    pub shows_interpreter: bool,
}

impl Selection {
    /// From a URL's parameters, which are named as the command line's options are. An empty value
    /// changes nothing.
    pub fn with_parameters(mut self, parameters: &[(String, String)]) -> Result<Self> {
        for (name, value) in parameters.iter().filter(|(_, value)| !value.is_empty()) {
            self.set(name, value)
                .map_err(|problem| Error::Invalid(format!("{name}: {problem}")))?;
        }
        Ok(self)
    }

    fn set(&mut self, name: &str, value: &str) -> Result<(), Box<dyn std::error::Error>> {
        let query = &mut self.query;
        match name {
            "metric" => query.metric = value.parse()?,
            "since" => query.since = Some(value.parse()?),
            "until" => query.until = Some(value.parse()?),
            "at" => query.at = Some(value.parse()?),
            "previous" => query.previous = value == "1" || value.parse()?,
            "pid" => query.filter.pids.push(value.parse()?),
            "name" => query.filter.names.push(value.to_owned()),
            "container" => query.filter.containers.push(value.to_owned()),
            "pod" => query.filter.pods.push(value.to_owned()),
            "namespace" => query.filter.namespaces.push(value.to_owned()),
            "trace" => query.filter.trace = Some(value.parse()?),
            "focus" => self.focus = Some(value.parse()?),
            "ignore" => self.ignore = Some(value.parse()?),
            "interpreter-frames" => self.shows_interpreter = value == "1" || value.parse()?,
            _ => Err("no such parameter. They are named as the options of `memtrace flame` are")?,
        }
        Ok(())
    }

    #[must_use]
    pub fn with_metric(&self, metric: Metric) -> Self {
        Self { query: Query { metric, ..self.query.clone() }, ..self.clone() }
    }

    /// Asks `source` for the query's profile, and keeps the selected stacks of it.
    pub fn profile(&self, source: &dyn Source) -> Result<Profile> {
        Ok(self.narrow(source.profile(&self.query)?))
    }

    /// Like [`Self::profile`], with the frames that a picture or a table is to show.
    pub fn shown_profile(&self, source: &dyn Source) -> Result<Profile> {
        let mut profile = self.profile(source)?;
        if !self.shows_interpreter {
            interpreter::fold(&mut profile);
        }
        Ok(profile)
    }

    /// Like [`Self::profile`], for the four profiles of [`Source::heap_profiles`].
    pub fn heap_profiles(&self, source: &dyn Source) -> Result<Vec<Profile>> {
        let profiles = source.heap_profiles(&self.query)?;
        Ok(profiles.into_iter().map(|profile| self.narrow(profile)).collect())
    }

    /// The selected stacks of the query's profile. Any metric of the heap brings all four profiles.
    pub fn packed_profiles(&self, view: &View<'_>) -> Result<Vec<PackedProfile>> {
        let mut profiles = match self.query.metric.account() {
            Account::Heap => view.packed_heap_profiles(&self.query)?,
            Account::Mapped | Account::Cpu => vec![view.packed_profile(&self.query)?],
        };
        for profile in &mut profiles {
            for (pattern, is_wanted) in self.patterns() {
                profile.retain_matching(pattern, is_wanted);
            }
        }
        Ok(profiles)
    }

    /// Each pattern, and whether the stacks that match it are the ones to keep.
    fn patterns(&self) -> impl Iterator<Item = (&Regex, bool)> {
        let both = [(&self.focus, true), (&self.ignore, false)].into_iter();
        both.filter_map(|(pattern, is_wanted)| Some((pattern.as_ref()?, is_wanted)))
    }

    fn narrow(&self, mut profile: Profile) -> Profile {
        for (pattern, is_wanted) in self.patterns() {
            profile.retain_matching(pattern, is_wanted);
        }
        profile
    }

    /// Whether a stack with these names is kept.
    pub fn keeps(&self, names: &[String]) -> bool {
        let is_found = |pattern: &Regex| names.iter().any(|name| pattern.is_match(name));
        self.focus.as_ref().is_none_or(is_found) && !self.ignore.as_ref().is_some_and(is_found)
    }
}
