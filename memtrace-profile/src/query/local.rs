//! Answers queries from a store on this machine. Each answer is read from one snapshot of it.

use std::fs::File;

use super::filter::Filter;
use super::plan::Plan;
use super::question::Query;
use super::source::Source;
use super::sum;
use crate::profile::Profile;
use crate::store::{Excerpt, Reader};
use crate::trace::{Summary, Timeline};
use crate::{Result, time};

impl Source for Reader {
    fn status(&self, filter: &Filter) -> Result<Vec<Summary>> {
        let matcher = filter.matcher()?;
        let traces = self
            .snapshot()?
            .traces(filter.trace)?
            .into_iter()
            .filter(|stored| matcher(&stored.trace));
        Ok(traces.map(|stored| Summary { trace: stored.trace, totals: stored.totals }).collect())
    }

    fn profile(&self, query: &Query) -> Result<Profile> {
        let store = self.snapshot()?;
        sum::profile(&store, Plan::new(&store, query, time::now())?, query)
    }

    fn recording(&self, query: &Query) -> Result<File> {
        let store = self.snapshot()?;
        let plan = Plan::new(&store, query, time::now())?;
        let excerpt = Excerpt::new()?;
        for (stored, window) in &plan.parts {
            excerpt.add(&store, stored, window.since..window.until, window.at)?;
        }
        excerpt.finish()
    }

    fn timelines(&self, query: &Query) -> Result<Vec<Timeline>> {
        let store = self.snapshot()?;
        let parts = Plan::new(&store, query, time::now())?.parts.into_iter();
        parts
            .map(|(stored, window)| {
                let points = store.points(&stored, window.since..window.until)?;
                Ok(Timeline { trace: stored.trace, points })
            })
            .collect()
    }
}
