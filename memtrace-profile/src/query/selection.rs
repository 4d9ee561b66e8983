//! All that a user can choose of a report: a query, and which of its stacks to keep.

use regex::Regex;

use super::local::View;
use super::packed::PackedProfile;
use super::question::Query;
use super::source::Source;
use crate::analysis::interpreter;
use crate::profile::{Metric, Profile, Slice};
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

/// Reads the pattern of `--focus` or `--ignore`, which is a regular expression.
///
/// People paste names such as `operator[]` and `main.(*Cache).Put`, which are not valid as one. Those are taken
/// as plain text. Any other fault, such as an open bracket or the glob `*alloc*`, stays an error.
pub fn parse_pattern(text: &str) -> Result<Regex, regex::Error> {
    let is_closed =
        |[open, close]: [char; 2]| text.matches(open).count() == text.matches(close).count();
    let is_name = text.contains(['(', '[']) && [['(', ')'], ['[', ']']].into_iter().all(is_closed);
    Regex::new(text).or_else(|error| match is_name {
        true => Regex::new(&regex::escape(text)),
        false => Err(error),
    })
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

    /// The parameters from which [`Self::with_parameters`] would make this selection.
    pub fn parameters(&self) -> Vec<(&'static str, String)> {
        fn each<T: ToString>(
            name: &'static str,
            values: impl IntoIterator<Item = T>,
        ) -> Vec<(&'static str, String)> {
            values.into_iter().map(|value| (name, value.to_string())).collect()
        }
        let Query { metric, filter, previous, since, until, at, .. } = &self.query;
        [
            each("metric", (*metric != Metric::default()).then_some(metric.name())),
            each("since", since),
            each("until", until),
            each("at", at),
            each("previous", previous.then_some(true)),
            each("pid", &filter.pids),
            each("name", &filter.names),
            each("container", &filter.containers),
            each("pod", &filter.pods),
            each("namespace", &filter.namespaces),
            each("trace", filter.trace),
            each("focus", &self.focus),
            each("ignore", &self.ignore),
            each("interpreter-frames", self.shows_interpreter.then_some(true)),
        ]
        .concat()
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
            "focus" => self.focus = Some(parse_pattern(value)?),
            "ignore" => self.ignore = Some(parse_pattern(value)?),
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

    /// Like [`Self::profile`], for the profile of [`Source::sifted_profile`].
    pub(crate) fn sifted_profile(
        &self,
        source: &dyn Source,
        is_wanted: fn(&[Slice]) -> bool,
    ) -> Result<Profile> {
        Ok(self.narrow(source.sifted_profile(&self.query, is_wanted)?))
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_selection_goes_through_its_parameters_unchanged() {
        let given = [
            ("metric", "cpu"),
            ("since", "90m"),
            ("until", "@1769857200.5"),
            ("at", "peak"),
            ("previous", "true"),
            ("pid", "7"),
            ("pid", "8"),
            ("pod", "web-*"),
            ("focus", "a|b"),
        ];
        let owned = given.map(|(name, value)| (name.to_owned(), value.to_owned()));
        let selection = Selection::default().with_parameters(&owned).unwrap();
        assert_eq!(selection.parameters(), given.map(|(name, value)| (name, value.to_owned())));
    }

    #[test]
    fn a_pasted_name_matches_itself_and_an_open_bracket_is_an_error() {
        for name in ["std::map<int>::operator[]", "main.(*Cache).Put"] {
            assert!(parse_pattern(name).unwrap().is_match(name), "{name}");
        }
        assert!(parse_pattern("(parse|load").is_err() && parse_pattern("*alloc*").is_err());
    }
}
