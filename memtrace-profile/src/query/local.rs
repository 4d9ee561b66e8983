//! Answers queries from a store on this machine. Each answer is read from one snapshot of it.

use std::cmp::Reverse;
use std::fs::File;
use std::mem::take;

use super::estimate;
use super::filter::Filter;
use super::packed::{PackedProfile, PackedSamples};
use super::plan::Plan;
use super::question::{Query, Scope, SurveyQuery};
use super::source::Source;
use super::{sum, surveys};
use crate::profile::{Metric, Profile, Sample, Slice};
use crate::store::{Excerpt, Reader, Snapshot};
use crate::survey::Series;
use crate::time::{self, UnixMs};
use crate::trace::{Summary, Timeline};
use crate::{Error, Result};

/// A store held still, so that the answers to several queries agree with each other.
///
/// The writer goes on meanwhile, but SQLite cannot shorten its log while a view is open. Drop a view
/// before waiting for anything.
pub struct View<'a> {
    store: Snapshot<'a>,
    /// The moment from which every query counts its relative times.
    now: UnixMs,
}

impl<'a> View<'a> {
    pub fn new(reader: &'a Reader) -> Result<Self> {
        Ok(Self { store: reader.snapshot()?, now: time::now() })
    }

    fn plan(&self, query: &Query) -> Result<Plan> {
        Plan::new(&self.store, query, self.now)
    }

    fn packed(&self, plan: Plan, query: &Query) -> Result<PackedProfile> {
        let mut samples = PackedSamples::new(self.store.charge(0)?);
        let (header, charge) = sum::profile(&self.store, plan, query, |it| samples.push(it))?;
        Ok(samples.finish(header, charge))
    }

    /// What [`Source::profile`] gives, in less memory.
    pub fn packed_profile(&self, query: &Query) -> Result<PackedProfile> {
        self.packed(self.plan(query)?, query)
    }

    /// What [`Source::heap_profiles`] gives, in less memory.
    pub fn packed_heap_profiles(&self, query: &Query) -> Result<Vec<PackedProfile>> {
        let plan = self.plan(query)?;
        let profile = |metric| self.packed(plan.clone(), &Query { metric, ..query.clone() });
        Metric::HEAP.into_iter().map(profile).collect()
    }
}

impl Source for View<'_> {
    fn status(&self, filter: &Filter) -> Result<Vec<Summary>> {
        let matcher = filter.matcher()?;
        let traces = self.store.traces(filter.trace)?.into_iter();
        let matching = traces.filter(|stored| matcher(&stored.trace));
        Ok(matching.map(|stored| Summary { trace: stored.trace, totals: stored.totals }).collect())
    }

    fn profile(&self, query: &Query) -> Result<Profile> {
        // All the histories and the sums that they are made from would be too much to hold at once.
        if query.with_history {
            return Ok(self.packed_profile(query)?.unpack());
        }
        self.sifted_profile(query, |_| false)
    }

    fn sifted_profile(&self, query: &Query, is_wanted: fn(&[Slice]) -> bool) -> Result<Profile> {
        let (mut samples, mut charge) = (Vec::new(), self.store.charge(0)?);
        let (header, _charge) = sum::profile(&self.store, self.plan(query)?, query, |sample| {
            let history =
                if is_wanted(&sample.history) { take(&mut sample.history) } else { Vec::new() };
            let frames = take(&mut sample.frames);
            charge
                .add(size_of::<Sample>() + size_of_val(&frames[..]) + size_of_val(&history[..]))?;
            samples.push(Sample { frames, history, ..*sample });
            Ok(())
        })?;
        samples.sort_by_cached_key(|sample| Reverse(sample.value));
        Ok(Profile { samples, ..header })
    }

    fn heap_profiles(&self, query: &Query) -> Result<Vec<Profile>> {
        Ok(self.packed_heap_profiles(query)?.into_iter().map(PackedProfile::unpack).collect())
    }

    fn timelines(&self, query: &Query) -> Result<Vec<Timeline>> {
        let parts = self.plan(query)?.parts.into_iter();
        parts
            .map(|(stored, window)| {
                let mut points = self.store.points(&stored, window.since..window.until)?;
                points.shrink_to_fit();
                self.store.charge(size_of_val(&points[..]))?.keep();
                Ok(Timeline { trace: stored.trace, points })
            })
            .collect()
    }

    fn surveys(&self, question: &SurveyQuery) -> Result<Vec<Series>> {
        surveys::answer(&self.store, question, self.now)
    }

    fn recording(&self, query: &Query) -> Result<File> {
        let question = SurveyQuery { query: query.clone(), cgroup: None, scope: Scope::Everything };
        let series = if query.without_surveys { Vec::new() } else { self.surveys(&question)? };
        let parts = match self.plan(query) {
            // A cgroup that was only watched has surveys, and no trace.
            Err(Error::NotCovered(_)) if !series.is_empty() => Vec::new(),
            plan => plan?.parts,
        };
        let excerpt = Excerpt::new(!query.without_surveys)?;
        series.into_iter().try_for_each(|series| excerpt.add_surveys(series))?;
        for (stored, window) in &parts {
            let bytes = estimate::recording_bytes(&self.store, stored, *window)?;
            let _charge = self.store.charge(bytes)?;
            excerpt.add(&self.store, stored, window.since..window.until, window.at)?;
        }
        excerpt.finish()
    }
}

/// A reader answers each query from a fresh [`View`].
impl Source for Reader {
    fn status(&self, filter: &Filter) -> Result<Vec<Summary>> {
        View::new(self)?.status(filter)
    }

    fn profile(&self, query: &Query) -> Result<Profile> {
        View::new(self)?.profile(query)
    }

    fn sifted_profile(&self, query: &Query, is_wanted: fn(&[Slice]) -> bool) -> Result<Profile> {
        View::new(self)?.sifted_profile(query, is_wanted)
    }

    fn heap_profiles(&self, query: &Query) -> Result<Vec<Profile>> {
        View::new(self)?.heap_profiles(query)
    }

    fn timelines(&self, query: &Query) -> Result<Vec<Timeline>> {
        View::new(self)?.timelines(query)
    }

    fn surveys(&self, question: &SurveyQuery) -> Result<Vec<Series>> {
        View::new(self)?.surveys(question)
    }

    fn recording(&self, query: &Query) -> Result<File> {
        View::new(self)?.recording(query)
    }
}
