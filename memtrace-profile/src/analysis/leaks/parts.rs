//! Judges the parts of the surveys, and sets the suspects against them. Growth that no suspect explains
//! becomes a finding.

use super::account::Account;
use super::adjust::adjust_suspects;
use super::free_share;
use super::levels::Level;
use super::suspect::Suspect;
use super::tracks::Track;
use super::verdict::Growth;
use crate::analysis::explain::{Finding, Place, advice};
use crate::survey::{Kind, Part, Series};
use crate::time::start_of;
use crate::trace::{Point, Trace};
use crate::units::{bytes, duration, rate};

/// Less growth than this is not even mentioned, since warming up does that much.
const NOISE_BYTES: u64 = 128 << 10;
/// Suspects explain a part if they hold this much of its growth. The rest is sampling and rounding.
const EXPLAINED: f64 = 0.7;
/// Sampling errs less in a large amount, so of this much growth they must hold more.
const LARGE_BYTES: u64 = 256 << 20;
const EXPLAINED_OF_LARGE: f64 = 0.85;
/// What an allocator adds to a block, at most, for its header and for rounding.
const BLOCK_OVERHEAD: u64 = 24;
/// Go collects when its heap is this many times what was live, so a leak brings as much garbage again.
const GO_HEADROOM: u64 = 2;
/// So many more threads are growth, whatever their stacks take.
const MIN_THREADS: i64 = 8;

#[derive(Default)]
pub(super) struct Judged {
    pub(super) account: Account,
    pub(super) findings: Vec<Finding>,
    /// Growth that is too small to judge.
    pub(super) doubts: Vec<String>,
    /// Growth that is too large to pass over, and too new to judge.
    pub(super) gaps: Vec<String>,
    /// The shared memory that suspects have mapped, in the processes whose cgroups count it.
    mapped_shared_bytes: u64,
}

/// The least growth of a part that is a finding, in a subject of this size.
fn min_bytes(kind: Kind, whole: u64) -> u64 {
    // The size of a file is exact, and warming up does not change it.
    if kind == Kind::SharedMemory { NOISE_BYTES } else { (whole / 200).clamp(512 << 10, 4 << 20) }
}

/// A part, or a share of an allocator's, and what is known of its growth.
struct Case<'a> {
    place: Place<'a>,
    change: i64,
    growth: Option<Growth>,
    late_rise: u64,
    /// The suspects hold this much that could lie in it.
    explained: u64,
}

impl<'a> Case<'a> {
    fn of(track: &Track<'a>) -> Self {
        let level = track.level();
        let late_rise = if level.is_long_enough() { level.late_rise() } else { 0 };
        Self {
            place: track.place(),
            change: level.change(),
            growth: level.judge(),
            late_rise,
            explained: 0,
        }
    }

    /// The case of one of the heap's own parts, which has this `share` of its growth.
    fn within(&self, heap: &'a Part, part: &'a Part, share: f64) -> Self {
        let growth = self.growth.map(|it| Growth {
            bytes: (it.bytes as f64 * share) as u64,
            bytes_per_second: it.bytes_per_second * share,
            ..it
        });
        let (change, late_rise) =
            ((self.change as f64 * share) as i64, (self.late_rise as f64 * share) as u64);
        Self {
            place: Place { heap: Some(heap), part, ..self.place },
            change,
            growth,
            late_rise,
            explained: 0,
        }
    }
}

impl Judged {
    /// Judges one process, with its `trace`, that trace's `points` and its `suspects`.
    pub(super) fn add_process(
        &mut self,
        trace: &Trace,
        series: &Series,
        points: &[Point],
        suspects: &mut Vec<Suspect>,
        has_cgroup: bool,
    ) {
        let tracks = Track::all(series);
        let whole: u64 =
            tracks.iter().map(|track| track.level().last()).fold(0, u64::saturating_add);
        let is_surveyed = tracks.iter().all(|track| track.part().name != Part::UNSURVEYED);
        tracks.iter().for_each(|track| adjust_suspects(track, suspects));
        let held = |wanted: fn(&Suspect) -> bool| {
            suspects
                .iter()
                .filter(|it| wanted(it))
                .map(Suspect::held_bytes)
                .fold(0, u64::saturating_add)
        };
        let heap_bytes = with_overhead(held(|it| !it.is_mapped && !it.is_in_go_heap()), points);
        let go_bytes = held(Suspect::is_in_go_heap);
        let heap_speed: f64 =
            suspects.iter().filter(|it| !it.is_mapped).map(|it| it.bytes_per_second).sum();
        // Behind the gate, no stack tells a Python object in an arena from one that `malloc` has served.
        let sees_objects = trace.has_allocator(Trace::PYTHON);
        let rise = |kind| -> u64 {
            tracks
                .iter()
                .filter(|it| it.part().kind == kind)
                .map(|it| it.level().change().max(0) as u64)
                .sum()
        };
        let seen_in_arenas = if sees_objects { rise(Kind::PythonArenas) } else { 0 };
        let in_arenas =
            seen_in_arenas as f64 / seen_in_arenas.saturating_add(rise(Kind::Malloc)).max(1) as f64;
        let arena_bytes = (heap_bytes as f64 * in_arenas) as u64;
        let (stack_bytes, mut mapped_bytes) =
            (held(Suspect::starts_threads), held(|it| it.is_mapped && !it.starts_threads()));
        let ledger: Level =
            points.iter().map(|point| (start_of(point.end), point.levels.heap_bytes)).collect();
        for track in &tracks {
            let mut case = Case::of(track);
            match track.part().kind {
                Kind::Malloc => {
                    self.add_heap(track, case, heap_bytes - arena_bytes, &ledger, whole);
                    continue;
                }
                Kind::PythonArenas if sees_objects => {
                    case.explained = arena_bytes;
                    // The gate goes in only once the arenas have grown, so the suspects lack that first part.
                    case.growth
                        .take_if(|it| heap_speed * in_arenas >= EXPLAINED * it.bytes_per_second);
                    self.clear_if_ledger_does(&mut case, track.level(), &ledger);
                }
                Kind::GoHeap => {
                    case.explained = go_bytes.saturating_mul(GO_HEADROOM);
                    // Go's profile is up to two collections behind, in which the heap may double again.
                    if case.change <= case.explained.saturating_mul(2) as i64 {
                        (case.growth, case.late_rise) = (None, 0);
                    }
                }
                // The cgroup has the same files, and those that nobody holds open too.
                Kind::SharedMemory if has_cgroup => {
                    let shared = mapped_bytes.min(case.change.max(0) as u64);
                    (mapped_bytes, self.mapped_shared_bytes) =
                        (mapped_bytes - shared, self.mapped_shared_bytes + shared);
                    continue;
                }
                Kind::ThreadStacks => {
                    case.explained = stack_bytes;
                    if self.add_threads(track, &case) {
                        continue;
                    }
                }
                Kind::Unexplained if !is_surveyed => {
                    case.explained = heap_bytes
                        .saturating_add(go_bytes.saturating_mul(GO_HEADROOM))
                        .saturating_add(mapped_bytes)
                        .saturating_add(stack_bytes);
                    self.clear_if_ledger_does(&mut case, track.level(), &ledger);
                }
                // The gate's tables fill up as it samples, to a size that is fixed.
                Kind::Mapped if track.part().name == Part::GATE => case.growth = None,
                // These grow with Go's heap, which is judged itself.
                Kind::Mapped if track.part().name == Part::GO_TABLES => case.growth = None,
                Kind::Mapped | Kind::Unexplained | Kind::SharedMemory => {
                    case.explained = mapped_bytes.min(case.change.max(0) as u64);
                    mapped_bytes -= case.explained;
                }
                // No stack leads to these, or a process has none of them.
                Kind::JavaHeap
                | Kind::PythonArenas
                | Kind::Files
                | Kind::Cgroup
                | Kind::Process
                | Kind::MallocInUse
                | Kind::MallocFree
                | Kind::PageCache
                | Kind::Sockets
                | Kind::Kernel => {}
            }
            self.add(track, &case, whole);
        }
    }

    /// Judges what a cgroup holds beside its processes. Call this after [`Self::add_process`] for those.
    pub(super) fn add_cgroup(&mut self, series: &Series) {
        let tracks = Track::all(series);
        let whole = series.surveys.last().map_or(0, |survey| survey.root.held_bytes());
        let cache = tracks.iter().find(|track| {
            track.part().kind == Kind::PageCache && track.part().reclaimable_bytes > 0
        });
        let cache_change = cache.map_or(0, |track| track.level_by(|part| part.bytes).change());
        self.account.cache_bytes = self.account.cache_bytes.saturating_add(cache_change);
        for track in &tracks {
            let mut case = Case::of(track);
            if track.part().kind == Kind::SharedMemory {
                case.explained = self.mapped_shared_bytes.min(case.change.max(0) as u64);
                self.mapped_shared_bytes -= case.explained;
            }
            // Version 1 counts the inodes and buffers of cached files as the kernel's, though it can reclaim them.
            let is_undivided =
                track.fastest_part().is_some_and(|it| it.name == Part::UNDIVIDED_KERNEL);
            let cache_bytes = cache.filter(|_| cache_change > 0).map_or(0, |it| it.part().bytes);
            if is_undivided && (1..=cache_bytes as i64 / 16).contains(&case.change) {
                self.account.cache_bytes = self.account.cache_bytes.saturating_add(case.change);
                continue;
            }
            self.add(track, &case, whole);
        }
    }

    /// Says so if a cgroup has grown beside its processes, and has too few surveys to be judged.
    pub(super) fn add_thin_cgroup(&mut self, series: &Series) {
        let growth: i64 = Track::all(series).iter().map(|track| track.level().change()).sum();
        if growth >= 8 * NOISE_BYTES as i64 {
            self.gaps.push(format!(
                "no verdict on {}: it has grown by {} beside its processes, and has too few surveys in this window. \
                 Wait, or widen the window",
                series.subject,
                bytes(growth as u64)
            ));
        }
    }

    /// Divides an allocator's growth into what is in use and what is free, as its censuses do.
    fn add_heap<'a>(
        &mut self,
        track: &Track<'a>,
        case: Case<'a>,
        explained: u64,
        ledger: &Level,
        whole: u64,
    ) {
        let divided = track.ends().and_then(|[_, last]| {
            let share = free_share::of(track.censuses());
            Some((
                case.within(last, last.part(Kind::MallocInUse)?, 1.0 - share),
                case.within(last, last.part(Kind::MallocFree)?, share),
            ))
        });
        let (mut used, free) = divided.map_or((case, None), |(used, free)| (used, Some(free)));
        used.explained = explained;
        self.clear_if_ledger_does(&mut used, track.level(), ledger);
        self.add(track, &used, whole);
        if let Some(mut free) = free {
            // Leaked blocks pin free memory around them, which is no second fault.
            if free.change <= explained as i64 {
                (free.growth, free.late_rise) = (None, 0);
            }
            self.add(track, &free, whole);
        }
    }

    /// If the ledger has seen this growth and named no suspect, it has seen the old blocks being freed. Then
    /// the growth counts only if it shows no sign of levelling off, as with a queue that falls ever further behind.
    fn clear_if_ledger_does(&mut self, case: &mut Case<'_>, level: &Level, ledger: &Level) {
        // Its peak counts, since the pages of a batch stay resident when that has been freed.
        if (ledger.highest_rise() as i64) < case.change / 2 {
            return;
        }
        let is_rising = ledger.judge().is_some();
        let goes_on = is_rising && level.keeps_its_pace() && ledger.keeps_its_pace();
        if let Some(growth) = case
            .growth
            .take_if(|_| !goes_on)
            .filter(|it| is_rising && case.explained == 0 && it.bytes >= NOISE_BYTES)
        {
            let (owner, name, size) = (case.place.owner(), case.place.title(), bytes(growth.bytes));
            self.doubts.push(format!("in {owner}, {name} has grown by {size}, but unevenly or ever more slowly, and its old blocks are freed"));
        }
        // A leak that has only just begun is no suspect yet.
        if !ledger.is_rising() {
            case.late_rise = 0;
        }
    }

    /// Makes a finding of threads whose stacks are too small to be one. Returns whether it did.
    fn add_threads(&mut self, track: &Track<'_>, case: &Case<'_>) -> bool {
        let count = track.level_by(|part| part.count.unwrap_or(0));
        let Some(growth) =
            count.judge().filter(|_| count.change() >= MIN_THREADS && case.explained == 0)
        else {
            return false;
        };
        let mut finding = advice::on(&case.place);
        let each = finding.bytes as f64 / count.last().max(1) as f64;
        finding.text = format!(
            "{} That is {} more than {} ago.",
            finding.text,
            count.change(),
            duration(count.milliseconds())
        );
        (finding.bytes, finding.bytes_per_second) =
            (case.change.max(0) as u64, Some(growth.bytes_per_second * each));
        self.account.add(Kind::ThreadStacks, &track.part().name, case.change, 0);
        self.findings.push(finding);
        true
    }

    fn add(&mut self, track: &Track<'_>, case: &Case<'_>, whole: u64) {
        let Case { place, change, explained, .. } = case;
        let name = place.title();
        let is_explained = |bytes: u64| {
            let share = if bytes >= LARGE_BYTES { EXPLAINED_OF_LARGE } else { EXPLAINED };
            *explained as f64 >= share * bytes as f64
        };
        let least = min_bytes(place.part.kind, whole);
        self.account.seconds = self.account.seconds.max(track.level().milliseconds() / 1000);
        match case.growth {
            Some(growth) if is_explained(growth.bytes) => {}
            Some(growth) if growth.bytes - explained >= least => {
                let found = growth.bytes - explained;
                let speed = growth.bytes_per_second * found as f64 / growth.bytes as f64;
                let advice = match (place.part.kind, track.fastest_part()) {
                    (Kind::SharedMemory, Some(file)) => advice::shared_file(place, file),
                    _ => advice::on(place),
                };
                let time = duration(u64::from(growth.seconds) * 1000);
                let text = format!("{} It has grown by {} for {time}.", advice.text, rate(speed));
                self.findings.push(Finding {
                    bytes: found,
                    bytes_per_second: Some(speed),
                    text,
                    ..advice
                });
            }
            Some(growth) if growth.bytes >= NOISE_BYTES && *explained == 0 => {
                self.doubts.push(format!(
                    "in {}, {name} has grown by {}, which is too little to judge yet",
                    place.owner(),
                    bytes(growth.bytes)
                ));
            }
            None if case.late_rise >= (whole / 10).max(8 << 20)
                && !is_explained(case.late_rise) =>
            {
                self.gaps.push(format!(
                    "no verdict on {}: {name} has just grown by {}, and it is too soon to tell whether that goes on",
                    place.owner(),
                    bytes(case.late_rise)
                ));
            }
            Some(_) | None => {}
        }
        self.account.add(place.part.kind, &name, *change, *explained);
    }
}

/// What suspects that hold these `bytes` take of the heap, given how small the trace's blocks are.
fn with_overhead(bytes: u64, points: &[Point]) -> u64 {
    let levels = points.last().map(|point| &point.levels);
    let overhead = levels.map_or(0.0, |it| {
        it.heap_objects as f64 * BLOCK_OVERHEAD as f64 / it.heap_bytes.max(1) as f64
    });
    (bytes as f64 * (1.0 + overhead.min(4.0))) as u64
}
