//! Where the memory is: one tree made of the latest surveys, and what a reader should conclude from it.

pub(super) mod advice;
mod bands;
mod finding;
mod free_memory;
pub(super) mod notable;
mod place;

pub use self::bands::Bands;
pub use self::finding::{Cause, Finding};
pub(super) use self::place::Place;
use crate::query::{Scope, SurveyQuery};
use crate::survey::{Kind, Part, Series, Subject, Survey, Usage};
use crate::time::{self, UnixMs};
use crate::units::{bytes, duration};
use crate::{Error, Result, Source};

pub struct Explanation {
    /// With several subjects, the parts of this are their roots, in the order of `subjects`.
    pub root: Part,
    pub subjects: Vec<(Subject, Option<Usage>)>,
    pub at_ms: UnixMs,
    /// The same tree at the start of the window, if one was asked for.
    pub before: Option<(UnixMs, Part)>,
    /// Largest first.
    pub findings: Vec<Finding>,
    pub notices: Vec<String>,
}

impl Explanation {
    /// Explains what `source` has stored.
    pub fn stored(question: &SurveyQuery, source: &dyn Source) -> Result<Self> {
        let query = &question.query;
        let series = source.surveys(&SurveyQuery { scope: Scope::Roots, ..question.clone() })?;
        if !series.is_empty() {
            return Ok(Self::new(series, query.since.is_some()));
        }
        if let Some(cgroup) = &question.cgroup {
            return Err(Error::NotCovered(format!(
                "no stored survey of the cgroup {cgroup} matches. A daemon surveys the containers and \
                 services of the processes that it selects. For one process, use --pid"
            )));
        }
        let coarse = source.timelines(query)?.iter().map(Series::from_points).collect();
        let mut explanation = Self::new(coarse, query.since.is_some());
        explanation.findings.clear();
        explanation.notices.push(
            "there is no survey, so only the kernel's totals are known. The process was traced for \
             under two seconds, or by an older memtrace"
                .to_owned(),
        );
        Ok(explanation)
    }

    /// Explains the last survey of each series. With `shows_change`, it is set against the first.
    pub fn new(mut series: Vec<Series>, shows_change: bool) -> Self {
        series.retain(|it| !it.surveys.is_empty());
        series.sort_by_cached_key(|it| std::cmp::Reverse(last(it).root.bytes));
        let (mut roots, mut subjects, mut findings, mut notices) =
            (Vec::new(), Vec::new(), Vec::new(), Vec::new());
        for it in &series {
            let mut survey = last(it).clone();
            let prefix = if series.len() > 1 { format!("{}: ", it.subject) } else { String::new() };
            let census = it.surveys.iter().rfind(|survey| survey.has_census());
            if let Some(census) =
                census.filter(|census| borrow_census(&mut survey.root, &census.root))
            {
                let age = duration(survey.at_ms.saturating_sub(census.at_ms));
                survey.notices.push(format!(
                    "what is in use and what is free is from a census {age} earlier"
                ));
            }
            notices.extend(survey.notices.iter().map(|notice| format!("{prefix}{notice}")));
            findings.extend(notable::of(&survey, &it.subject));
            subjects.push((it.subject.clone(), survey.usage));
            roots.push(survey.root);
        }
        findings.sort_by_key(|finding| std::cmp::Reverse(finding.bytes));
        let processes = || series.iter().filter(|it| !it.subject.is_cgroup());
        if processes().count() > 1 {
            let once =
                bytes(processes().map(|it| last(it).share_bytes).fold(0, u64::saturating_add));
            notices.push(format!(
                "a page that these processes share counts in each. Counted once, their anonymous memory \
                 is {once}. With --cgroup, every page counts once"
            ));
        }
        let firsts = || series.iter().map(|it| &it.surveys[0]);
        let before = firsts().map(|first| first.at_ms).min().filter(|_| shows_change);
        let before =
            before.map(|at_ms| (at_ms, join(firsts().map(|it| it.root.clone()).collect())));
        let mut root = join(roots);
        before.iter().for_each(|(_, before)| add_departed(&mut root, before));
        let at_ms = series.iter().map(|it| last(it).at_ms).max().unwrap_or_else(time::now);
        Self { root, subjects, at_ms, before, findings, notices }
    }

    /// The memory limit of the subjects, if they are all in one cgroup and that has one.
    pub fn limit_bytes(&self) -> Option<u64> {
        let ((first, usage), others) = self.subjects.split_first()?;
        usage.filter(|_| others.iter().all(|(it, _)| it.cgroup == first.cgroup))?.limit_bytes
    }
}

/// The newest survey of a series that is not empty.
fn last(series: &Series) -> &Survey {
    &series.surveys[series.surveys.len() - 1]
}

/// One root over several. It keeps their order.
fn join(mut roots: Vec<Part>) -> Part {
    if roots.len() == 1 {
        return roots.remove(0);
    }
    let (kind, name) = match roots.iter().all(|root| root.kind == Kind::Process) {
        true => (Kind::Process, "the selected processes"),
        false => (Kind::Cgroup, "containers and services"),
    };
    let mut sum = Part { count: Some(roots.len() as u64), ..Part::new(kind, name, 0) };
    roots.iter().for_each(|root| sum.add_figures(root));
    Part { parts: roots, ..sum }
}

/// Gives each heap that was not walked the parts that an earlier census found. Returns whether any got some.
fn borrow_census(part: &mut Part, earlier: &Part) -> bool {
    if part.kind == Kind::Malloc && part.parts.is_empty() && !earlier.parts.is_empty() {
        let mut census = earlier.clone();
        census.scale_to(part.bytes.min(earlier.bytes));
        let growth = Part::new(
            Kind::Unexplained,
            "added since its blocks were last counted",
            part.bytes - census.bytes,
        );
        census.parts.extend((growth.bytes > 0).then_some(growth));
        (part.parts, part.arenas, part.sizes, part.pools) =
            (census.parts, census.arenas, census.sizes, census.pools);
        return true;
    }
    let pairs = part.parts.iter_mut().filter_map(|own| Some((earlier.counterpart(own)?, own)));
    pairs.fold(false, |any, (earlier, own)| borrow_census(own, earlier) | any)
}

/// Adds an empty part for each that has gone since `before`, so that the changes add up too.
fn add_departed(part: &mut Part, before: &Part) {
    if part.parts.is_empty() {
        return;
    }
    for old in &before.parts {
        match part.parts.iter_mut().find(|own| own.is_same_as(old)) {
            Some(own) => add_departed(own, old),
            None => part.parts.push(Part { pid: old.pid, ..Part::new(old.kind, &old.name, 0) }),
        }
    }
}
