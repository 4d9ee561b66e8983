//! One scan of a heap, whether it is new or stored.

use crate::query::{Query, Scope, SurveyQuery};
use crate::survey::heap::Heap;
use crate::survey::{Series, Subject};
use crate::time::UnixMs;
use crate::{Result, Source};

pub struct Scan {
    pub subject: Subject,
    pub at_ms: UnixMs,
    pub heap: Heap,
    pub notices: Vec<String>,
}

impl Scan {
    /// The scans among some series, newest first.
    pub fn among(series: Vec<Series>) -> Vec<Self> {
        let of_one = |Series { subject, surveys }: Series| {
            surveys.into_iter().filter_map(move |survey| {
                let (at_ms, notices) = (survey.at_ms, survey.notices);
                Some(Self { subject: subject.clone(), at_ms, heap: survey.heap?, notices })
            })
        };
        let mut scans: Vec<Self> = series.into_iter().flat_map(of_one).collect();
        scans.sort_by_key(|scan| std::cmp::Reverse(scan.at_ms));
        scans
    }

    /// The last scan that `source` has of each process that `query` covers, newest first.
    pub fn stored(query: &Query, source: &dyn Source) -> Result<Vec<Self>> {
        let question = SurveyQuery { query: query.clone(), cgroup: None, scope: Scope::Heaps };
        source.surveys(&question).map(Self::among)
    }
}
