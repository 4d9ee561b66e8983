//! Surveys what a user has selected, now.

use std::collections::BTreeMap;
use std::io::{self, ErrorKind};

use anyhow::{Context, Result, anyhow, bail, ensure};
use memtrace_profile::query::Filter;
use memtrace_profile::survey::{Series, Subject, Survey};
use memtrace_profile::time;
use memtrace_profile::trace::TraceId;

use super::acquaintance::Acquaintance;
use super::amounts::Measure;
use super::frames::Frames;
use super::group::Group;
use super::images::Outlines;
use super::inventory::Inventory;
use super::process::{self, Depth, Request};
use super::unit::Unit;
use crate::model::Pid;
use crate::target::{Cgroup, MemoryCgroup, Process, all_processes};

struct Visit<'a> {
    known: &'a dyn Acquaintance,
    outlines: Outlines,
}

/// Surveys the cgroup at `cgroup`, or what `filter` selects: processes if it names any, and otherwise
/// containers. With no selection, it gives the charge of each container and service, and reads no process.
pub fn survey_now(
    filter: &Filter,
    cgroup: Option<&str>,
    known: &dyn Acquaintance,
) -> Result<Vec<Series>> {
    let mut visit = Visit { known, outlines: Outlines::default() };
    let series = match cgroup {
        Some(path) => vec![visit.named_cgroup(path)?],
        None if !filter.pids.is_empty() => {
            let processes = filter.pids.iter().map(|&pid| Process::select(Pid(pid)));
            let processes: Vec<Process> = processes.collect::<Result<_>>()?;
            let selected = visit.select(processes, filter)?;
            selected
                .into_iter()
                .map(|(process, ..)| visit.process(&process))
                .collect::<Result<_>>()?
        }
        None => visit.matching(filter)?,
    };
    ensure!(
        !series.is_empty(),
        "{}",
        match filter == &Filter::default() {
            true =>
                "no process is in a cgroup that accounts for memory. Choose a process with --pid",
            false =>
                "no running process matches. For one that has ended, add --previous. For a cgroup \
                that is no container's, use --cgroup with its path. Pods are \
                known only to a daemon that runs with --kubernetes",
        }
    );
    Ok(series)
}

/// A process's survey, with the figures of its cgroup beside it.
pub(super) fn of_process(
    inventory: &Inventory,
    cgroup: Option<&MemoryCgroup>,
    at_ms: time::UnixMs,
) -> Survey {
    Survey {
        at_ms,
        root: inventory.tree(Measure::Resident),
        usage: cgroup.and_then(|cgroup| Some(cgroup.charge().ok()?.usage())),
        share_bytes: inventory.tree(Measure::Charged).bytes,
        notices: inventory.notices(),
        heap: None,
    }
}

pub(super) fn explain_failure(pid: Pid, error: io::Error) -> anyhow::Error {
    match error.kind() {
        ErrorKind::PermissionDenied => {
            anyhow!("you may not read the memory of pid {pid}. Use sudo")
        }
        ErrorKind::NotFound => {
            anyhow!("pid {pid} has exited. If a daemon traced it, add --previous")
        }
        _ => anyhow!("cannot survey pid {pid}: {error}"),
    }
}

pub(super) fn describe(process: &Process, known: &dyn Acquaintance) -> (Subject, Option<Unit>) {
    let cgroup = Cgroup::of(process);
    let pod = cgroup.container().and_then(|id| known.pod(id));
    let unit = Unit::of(process, &cgroup).map(|unit| Unit { pod: pod.clone(), ..unit });
    let subject = Subject {
        pid: Some(process.pid().0),
        name: process.name().unwrap_or_default(),
        executable: process.executable().unwrap_or_default().to_string_lossy().into_owned(),
        cgroup: unit.as_ref().map(|unit| unit.cgroup.path()),
        container: cgroup.container().map(str::to_owned),
        pod,
        started_ms: time::now(),
        ..Subject::default()
    };
    (subject, unit)
}

impl Visit<'_> {
    fn select(
        &self,
        processes: impl IntoIterator<Item = Process>,
        filter: &Filter,
    ) -> Result<Vec<(Process, Option<Unit>)>> {
        let matcher = filter.matcher()?;
        let selected = processes.into_iter().filter_map(|process| {
            let (subject, unit) = describe(&process, self.known);
            matcher(&subject.as_trace()).then_some((process, unit))
        });
        Ok(selected.collect())
    }

    fn matching(&mut self, filter: &Filter) -> Result<Vec<Series>> {
        let (mut series, mut units) = (Vec::new(), BTreeMap::new());
        // Each process takes a descriptor, so only one is open at a time.
        for pid in all_processes()?.into_iter().filter(|&pid| pid != Pid::own()) {
            for (process, unit) in self.select(Process::open(pid), filter)? {
                match self.process_if_named(&process, filter)? {
                    Some(named) => series.push(named),
                    None => units.extend(unit.map(|unit| (unit.cgroup.clone(), unit))),
                }
            }
        }
        if !filter.names.is_empty() {
            return Ok(series);
        }
        let is_ranking = filter == &Filter::default();
        let surveys = units.values().map(|unit| match is_ranking {
            true => ranked(unit, &units),
            false => self.unit(unit),
        });
        // A container may end at any moment, and take its cgroup with it.
        let has_gone = |error: &anyhow::Error| error.downcast_ref::<io::Error>().is_some();
        surveys.filter(|survey| !survey.as_ref().is_err_and(has_gone)).collect()
    }

    fn process_if_named(&mut self, process: &Process, filter: &Filter) -> Result<Option<Series>> {
        match (!filter.names.is_empty()).then(|| self.process(process)).transpose() {
            Err(_) if process.is_dying() => Ok(None),
            outcome => outcome,
        }
    }

    fn inventory(
        &mut self,
        process: &Process,
        frames: Option<&Frames>,
    ) -> io::Result<(Inventory, Option<TraceId>)> {
        let traced = self.known.trace(process.pid());
        let mappings = traced.as_ref().map_or(&[][..], |traced| &traced.mappings);
        let traced_bytes = traced.as_ref().map(|traced| traced.heap_bytes);
        let request = Request { depth: Depth::Census, mappings, traced_bytes, frames };
        Ok((
            process::survey(process, request, &mut self.outlines)?,
            traced.as_ref().map(|traced| traced.id),
        ))
    }

    fn process(&mut self, process: &Process) -> Result<Series> {
        let ((subject, unit), at_ms) = (describe(process, self.known), time::now());
        let (inventory, trace) =
            self.inventory(process, None).map_err(|error| explain_failure(process.pid(), error))?;
        let survey = of_process(&inventory, unit.as_ref().map(|unit| &unit.cgroup), at_ms);
        Ok(Series { subject: Subject { trace, ..subject }, surveys: vec![survey] })
    }

    fn named_cgroup(&mut self, path: &str) -> Result<Series> {
        let Some(cgroup) = MemoryCgroup::named(path.as_ref()) else {
            bail!(
                "{path} is no cgroup that accounts for memory. Give its directory under /sys/fs/cgroup, \
                 or its path as /proc/PID/cgroup shows it. For the whole machine, leave out --cgroup"
            );
        };
        let first = cgroup.members().into_iter().find_map(|pid| Process::open(pid).ok());
        let unit = first
            .and_then(|process| describe(&process, self.known).1)
            .filter(|unit| unit.cgroup == cgroup);
        self.unit(&unit.unwrap_or(Unit { cgroup, container: None, pod: None }))
    }

    fn unit(&mut self, unit: &Unit) -> Result<Series> {
        let (subject, members) = (unit.subject(), unit.cgroup.members());
        let mut group =
            Group::new(unit.cgroup.charge().with_context(|| format!("cannot read {subject}"))?);
        let open = || members.iter().filter_map(|&pid| Process::open(pid).ok());
        let frames = group.is_outweighed_by(open()).then(|| Frames::of(&unit.cgroup)).flatten();
        for process in open() {
            match self.inventory(&process, frames.as_ref()) {
                Ok((inventory, _)) => group.add_surveyed(&inventory, 0),
                Err(error) if error.kind() == ErrorKind::PermissionDenied => {
                    return Err(explain_failure(process.pid(), error));
                }
                Err(_) => group.add_measured(&process),
            }
        }
        open().max_by_key(Process::age).inspect(|oldest| group.search_mounts(oldest, unit));
        Ok(Series { surveys: vec![group.finish(&subject.name)], subject })
    }
}

/// A unit's line in the ranking of `all`. It leaves out the units inside it, which have lines of their own.
fn ranked(unit: &Unit, all: &BTreeMap<MemoryCgroup, Unit>) -> Result<Series> {
    let (subject, mut charge, mut members) =
        (unit.subject(), unit.cgroup.charge()?, unit.cgroup.members());
    // A cgroup is followed by those below it, in the order of their paths.
    let inside = all
        .range(&unit.cgroup..)
        .skip(1)
        .map(|(it, _)| it)
        .take_while(|it| unit.cgroup.contains(it));
    let mut outermost = None::<&MemoryCgroup>;
    for inner in inside {
        if !outermost.is_some_and(|it| it.contains(inner)) {
            let theirs = outermost.insert(inner).members();
            members.retain(|pid| theirs.binary_search(pid).is_err());
            inner.charge().into_iter().for_each(|inner| charge.subtract(&inner));
        }
    }
    let mut group = Group::new(charge);
    group.add_counted(&members);
    Ok(Series { surveys: vec![group.finish(&subject.name)], subject })
}
