//! Which subjects a question about surveys covers, and which of their surveys answer it.

use std::collections::{BTreeMap, HashMap};
use std::path::Path;

use super::plan::Plan;
use super::question::{At, Query, Scope, SurveyQuery};
use crate::store::{Detail, Entry, Snapshot, StoredSubject};
use crate::survey::{Series, Subject, Survey};
use crate::time::{UnixMs, start_of};
use crate::trace::{End, EndReason};
use crate::{Error, Result};

/// A kill is noticed in a process and in its cgroup within this time of each other.
const SAME_KILL_MS: u64 = 5000;

/// A subject, with the first and the last moment that is asked for.
struct Covered {
    stored: StoredSubject,
    since: Option<UnixMs>,
    at: UnixMs,
}

pub(super) fn answer(
    store: &Snapshot<'_>,
    question: &SurveyQuery,
    now: UnixMs,
) -> Result<Vec<Series>> {
    let SurveyQuery { query, cgroup, scope } = question;
    let all = subjects(store)?;
    let processes = match Plan::new(store, query, now) {
        // A cgroup that was only watched has no trace.
        Err(Error::NotCovered(_)) => Vec::new(),
        plan => processes(&all, &plan?, query),
    };
    let filter = &query.filter;
    let names_processes =
        !filter.pids.is_empty() || !filter.names.is_empty() || filter.trace.is_some();
    let own = || if names_processes { Ok(Vec::new()) } else { cgroups(store, &all, question, now) };
    let holds = |it: &StoredSubject, process: &Covered| it.subject.holds(&process.stored.subject);
    let mut covered = match scope {
        Scope::Roots => {
            let is_root = |process: &Covered| {
                names_processes || cgroup.is_none() && !all.iter().any(|it| holds(it, process))
            };
            own()?.into_iter().chain(processes.into_iter().filter(is_root)).collect()
        }
        Scope::Traces | Scope::Everything => {
            let mut cgroups = if *scope == Scope::Everything { own()? } else { Vec::new() };
            for stored in &all {
                if let Some(process) = processes.iter().find(|process| holds(stored, process)) {
                    cgroups.retain(|it| it.stored.subject != stored.subject);
                    cgroups.push(Covered { stored: stored.clone(), ..*process });
                }
            }
            cgroups.into_iter().chain(processes).collect::<Vec<_>>()
        }
        Scope::Heaps if query.previous && !processes.is_empty() => processes,
        Scope::Heaps => untraced(&all, query, now)?.into_iter().chain(processes).collect(),
    };
    // Whoever asks for the previous life wants the one that was killed, and not what ended beside it.
    if query.previous
        && *scope == Scope::Roots
        && covered.iter().any(|it| was_killed(&it.stored.subject))
    {
        covered.retain(|it| was_killed(&it.stored.subject));
    }
    let series = covered.into_iter().map(|covered| {
        let surveys = surveys(store, &covered, question)?;
        Ok(Series { subject: covered.stored.subject, surveys })
    });
    series.filter(|series| !series.as_ref().is_ok_and(|it| it.surveys.is_empty())).collect()
}

fn was_killed(subject: &Subject) -> bool {
    subject.end.is_some_and(|end| end.reason == EndReason::OomKilled)
}

/// All subjects. A process ends as its trace does, and a cgroup that vanished ends as its processes did.
fn subjects(store: &Snapshot<'_>) -> Result<Vec<StoredSubject>> {
    let mut all = store.subjects()?;
    let traces = if all.is_empty() { Vec::new() } else { store.traces(None)? };
    let ends: HashMap<_, _> =
        traces.iter().map(|stored| (stored.trace.id, stored.trace.end)).collect();
    for StoredSubject { subject, .. } in &mut all {
        subject.end = subject.trace.map_or(subject.end, |id| ends.get(&id).copied().flatten());
    }
    let killed: Vec<Subject> = all.iter().map(|it| it.subject.clone()).filter(was_killed).collect();
    for StoredSubject { subject, .. } in &mut all {
        let victim_ends = killed.iter().filter(|it| subject.holds(it)).filter_map(|it| it.end);
        let last_kill = victim_ends.max_by_key(|end| end.at_ms);
        // A daemon that exits with its last process leaves the cgroup ended at its last survey.
        let is_same = |kill: &End| {
            subject.end.is_some_and(|end| {
                end.reason != EndReason::OomKilled && end.at_ms < kill.at_ms + SAME_KILL_MS
            })
        };
        subject.end = last_kill.filter(is_same).or(subject.end);
    }
    Ok(all)
}

fn processes(all: &[StoredSubject], plan: &Plan, query: &Query) -> Vec<Covered> {
    let windows: HashMap<_, _> =
        plan.parts.iter().map(|(stored, window)| (stored.trace.id, window)).collect();
    let covered = all.iter().filter_map(|stored| {
        let window = windows.get(&stored.subject.trace?)?;
        let since = query.since.map(|_| start_of(window.since));
        Some(Covered { stored: stored.clone(), since, at: start_of(window.at) })
    });
    covered.collect()
}

/// The processes whose heaps were scanned while they had no trace. Each such scan is a subject of its own.
fn untraced(all: &[StoredSubject], query: &Query, now: UnixMs) -> Result<Vec<Covered>> {
    let matcher = query.filter.matcher()?;
    let at = match query.at {
        Some(At::Time(time)) => time.counted_from(now),
        Some(At::Peak) | None => now,
    };
    let matching = all.iter().filter(|StoredSubject { subject, .. }| {
        subject.trace.or(query.filter.trace).is_none()
            && subject.started_ms <= at
            && matcher(&subject.as_trace())
    });
    let latest: BTreeMap<u32, _> = matching.filter_map(|it| Some((it.subject.pid?, it))).collect();
    Ok(latest.into_values().map(|it| Covered { stored: it.clone(), since: None, at }).collect())
}

/// Whether a cgroup lies at or below the one that a user has named, by its directory or by its path.
fn is_within(subject: &Subject, named: &str) -> bool {
    let path = Path::new(subject.cgroup.as_deref().unwrap_or_default().trim_start_matches('/'));
    let mounts = ["/sys/fs/cgroup/memory/", "/sys/fs/cgroup/", "/", ""];
    mounts.iter().filter_map(|mount| named.strip_prefix(mount)).any(|named| path.starts_with(named))
}

/// The cgroups that a question covers by themselves. They are chosen as traces are.
fn cgroups(
    store: &Snapshot<'_>,
    all: &[StoredSubject],
    question: &SurveyQuery,
    now: UnixMs,
) -> Result<Vec<Covered>> {
    let (query, matcher) = (&question.query, question.query.filter.matcher()?);
    let is_named =
        |subject: &Subject| question.cgroup.as_ref().is_none_or(|it| is_within(subject, it));
    let matches = |it: &&StoredSubject| {
        it.subject.is_cgroup() && is_named(&it.subject) && matcher(&it.subject.as_trace())
    };
    let matching: Vec<&StoredSubject> = all.iter().filter(matches).collect();
    let is_live = |it: &&StoredSubject| it.subject.end.is_none();
    let mut chosen: Vec<&StoredSubject> = matching.iter().copied().filter(is_live).collect();
    if query.previous || chosen.is_empty() {
        chosen = last_to_end(&matching, query.previous || store.is_recording()?);
    }
    let end_of = |it: &StoredSubject| it.subject.end.map_or(now, |end| end.at_ms);
    let end = chosen.iter().map(|it| end_of(it)).max().unwrap_or(now);
    let at = match query.at {
        Some(At::Time(time)) => Some(time.counted_from(end)),
        Some(At::Peak) | None => None,
    };
    if let Some(at) = at {
        chosen = if query.previous { chosen } else { matching };
        // The end of the newest tick lies a little in the future, and a live cgroup covers that too.
        chosen.retain(|it| {
            it.subject.started_ms <= at && it.subject.end.is_none_or(|end| at <= end.at_ms)
        });
    }
    let covered = chosen.into_iter().map(|stored| {
        let at = at.unwrap_or(end_of(stored));
        Covered {
            stored: stored.clone(),
            since: query.since.map(|since| since.counted_from(at)),
            at,
        }
    });
    Ok(covered.collect())
}

/// The last to end of each container or service. With `prefers_kills`, a later, quiet end does not hide an OOM kill.
fn last_to_end<'a>(subjects: &[&'a StoredSubject], prefers_kills: bool) -> Vec<&'a StoredSubject> {
    let rank = |it: &StoredSubject| {
        (prefers_kills && was_killed(&it.subject), it.subject.end.map(|end| end.at_ms))
    };
    // A pod's container has a new cgroup each time that it restarts, but keeps its name.
    let mut last: BTreeMap<&str, &StoredSubject> = Default::default();
    for &stored in subjects.iter().filter(|it| it.subject.end.is_some()) {
        let best = last.entry(&stored.subject.name).or_insert(stored);
        *best = std::cmp::max_by_key(*best, stored, |it| rank(it));
    }
    last.into_values().collect()
}

fn surveys(store: &Snapshot<'_>, covered: &Covered, question: &SurveyQuery) -> Result<Vec<Survey>> {
    let mut entries = store.survey_entries(&covered.stored)?;
    let load = |entry: &Entry| store.survey(&covered.stored, entry.at_ms);
    if question.query.at == Some(At::Peak) && covered.stored.subject.is_cgroup() {
        let sizes: Vec<u64> =
            entries.iter().map(|it| Ok(load(it)?.root.held_bytes())).collect::<Result<_>>()?;
        entries.truncate(sizes.iter().zip(1..).max().map_or(0, |(_, count)| count));
    }
    entries.retain(|entry| entry.at_ms <= covered.at);
    // Growth is counted from the last survey before the window.
    let before = entries.partition_point(|entry| entry.at_ms <= covered.since.unwrap_or(0));
    let first = before.saturating_sub(1);
    let last_census = entries.iter().rposition(|entry| entry.detail >= Detail::Census);
    let last_scan = entries.iter().rposition(|entry| entry.detail == Detail::Blocks);
    let is_wanted = |index: usize| match question.scope {
        Scope::Roots => {
            index + 1 == entries.len()
                || Some(index) == last_census && covered.since.is_none_or(|_| index >= first)
                || covered.since.is_some() && index == first
        }
        Scope::Traces | Scope::Everything => index >= first,
        Scope::Heaps => Some(index) == last_scan,
    };
    (0..entries.len())
        .filter(|&index| is_wanted(index))
        .map(|index| load(&entries[index]))
        .collect()
}
