//! pprof's protobuf format. Its writer has already scaled the figures, so they are taken as they are.

use std::collections::BTreeMap;

use foldhash::HashMap;
use libdd_profiling_protobuf::prost_impls as schema;
use memtrace_binary::plain_name;
use memtrace_profile::profile::Metric;
use memtrace_profile::record::Function;
use prost::Message;

use super::wire::{self, Ending};
use crate::dump::{Dump, Format, Module, Part, Sample, Site};
use crate::figures::Figures;
use crate::problem::Problem;

/// An entry of two bytes in the file can take a hundred once it is decoded.
const MAX_ENTRIES: usize = 8 << 20;
/// A profile refers to its names by number, so a small file can stand for any amount of text.
const MAX_NAME_BYTES: usize = 1 << 30;
const MAX_PROCESSES: usize = 4096;
/// Go, jemalloc and tcmalloc are all usually run with this interval.
const USUAL_INTERVAL: u64 = 512 << 10;
/// memtrace puts one of these in the first comment of an export that may leave memory out.
const MARKS_OF_GAPS: [&str; 3] = [", incomplete", " bursts", " but for losses"];

pub(super) fn parse(bytes: &[u8]) -> Result<Dump, Problem> {
    match wire::walk(bytes) {
        Ending::InsideField => return Err(Problem::CutShort("it ends inside an entry")),
        Ending::Whole { fields } if fields > MAX_ENTRIES => {
            return Err(Problem::Damaged(format!("it has more than {MAX_ENTRIES} entries")));
        }
        Ending::Whole { .. } | Ending::NotAField => {}
    }
    let profile = schema::Profile::decode(bytes).map_err(|it| Problem::Damaged(it.to_string()))?;
    let mut reader = Reader { profile: &profile, room: MAX_NAME_BYTES };
    let columns = reader.columns()?;
    let metrics: Vec<_> = columns.iter().map(|column| column.metric).collect();
    let mut dump = Dump::new(Format::Pprof, &metrics, 0);
    dump.modules = profile.mappings.iter().map(|it| reader.module(it)).collect::<Result<_, _>>()?;
    dump.sites = reader.sites(&dump.modules)?;
    dump.parts = reader.parts(&columns)?;
    reader.describe(&mut dump)?;
    Ok(dump)
}

/// One of the values that each sample has.
struct Column {
    index: usize,
    metric: Metric,
    /// This turns the column's unit into the metric's.
    factor: f64,
}

struct Reader<'a> {
    profile: &'a schema::Profile,
    /// How many more bytes of names may be copied.
    room: usize,
}

fn dangling() -> Problem {
    Problem::CutShort("it refers to entries that it does not have")
}

impl<'a> Reader<'a> {
    fn text(&self, index: i64) -> Result<&'a str, Problem> {
        let text = usize::try_from(index).ok().and_then(|it| self.profile.string_table.get(it));
        text.map(String::as_str).ok_or_else(dangling)
    }

    fn spend(&mut self, bytes: usize) -> Result<(), Problem> {
        let problem = Problem::TooLarge { what: "its names take", limit: MAX_NAME_BYTES as u64 };
        self.room = self.room.checked_sub(bytes).ok_or(problem)?;
        Ok(())
    }

    /// A copy of a string, or `None` if that is empty.
    fn copy(&mut self, index: i64) -> Result<Option<String>, Problem> {
        let text = self.text(index)?;
        self.spend(text.len())?;
        Ok((!text.is_empty()).then(|| text.to_owned()))
    }

    fn columns(&self) -> Result<Vec<Column>, Problem> {
        let (mut columns, mut others) = (Vec::<Column>::new(), Vec::new());
        for (index, kind) in self.profile.sample_types.iter().enumerate() {
            let (metric, factor) = match (self.text(kind.r#type)?, self.text(kind.unit)?) {
                ("inuse_space" | "space", "bytes") => (Metric::InuseSpace, 1.0),
                ("inuse_objects" | "objects", _) => (Metric::InuseObjects, 1.0),
                ("alloc_space", "bytes") => (Metric::AllocSpace, 1.0),
                ("alloc_objects", _) => (Metric::AllocObjects, 1.0),
                ("mapped_space", "bytes") => (Metric::MappedSpace, 1.0),
                ("cpu", "nanoseconds") => (Metric::Cpu, 1.0),
                ("cpu", "microseconds") => (Metric::Cpu, 1e3),
                ("cpu", "milliseconds") => (Metric::Cpu, 1e6),
                (name, unit) => {
                    others.extend((others.len() < 4).then(|| format!("{name:.40} ({unit:.20})")));
                    continue;
                }
            };
            if columns.iter().all(|column| column.metric != metric) {
                columns.push(Column { index, metric, factor });
            }
        }
        match (columns.is_empty(), others.is_empty()) {
            (true, true) => Err(Problem::CutShort("it does not say what it measures")),
            (true, false) => Err(Problem::OtherMeasure(others.join(" and "))),
            (false, _) => Ok(columns),
        }
    }

    fn module(&mut self, mapping: &schema::Mapping) -> Result<Module, Problem> {
        Ok(Module {
            path: self.copy(mapping.filename)?.unwrap_or_default(),
            build_id: self.copy(mapping.build_id)?,
            offset: mapping.file_offset,
            length: mapping.memory_limit.saturating_sub(mapping.memory_start),
            ..Module::default()
        })
    }

    fn sites(&mut self, modules: &[Module]) -> Result<Vec<Site>, Problem> {
        let schema::Profile { mappings, functions, locations, .. } = self.profile;
        let indices: HashMap<u64, usize> = mappings.iter().map(|it| it.id).zip(0..).collect();
        let functions: HashMap<u64, _> = functions.iter().map(|it| (it.id, it)).collect();
        let mut sites = Vec::new();
        for location in locations {
            let mut site = Site { offset: location.address, ..Site::default() };
            let mut library_bytes = 0;
            if location.mapping_id != 0 {
                let index = *indices.get(&location.mapping_id).ok_or_else(dangling)?;
                let (mapping, Module { path, build_id, .. }) = (&mappings[index], &modules[index]);
                let distance = location.address.wrapping_sub(mapping.memory_start);
                (site.module, site.offset) =
                    (Some(index), distance.wrapping_add(mapping.file_offset));
                library_bytes = path.len() + build_id.as_ref().map_or(0, String::len);
            }
            // Each frame will get its own copy of its library's name.
            self.spend((library_bytes + size_of::<Function>()) * location.lines.len().max(1))?;
            // pprof lists the innermost of the inlined functions first.
            for line in location.lines.iter().rev().filter(|line| line.function_id != 0) {
                let function = functions.get(&line.function_id).ok_or_else(dangling)?;
                let name = if function.name == 0 { function.system_name } else { function.name };
                let Some(name) = self.copy(name)? else { continue };
                let is_mangled = name.starts_with("_Z") || name.starts_with("_R");
                site.functions.push(Function {
                    name: if is_mangled { plain_name(&name) } else { name },
                    file: self.copy(function.filename)?,
                    line: u32::try_from(line.line).ok().filter(|&line| line > 0),
                });
            }
            sites.push(site);
        }
        Ok(sites)
    }

    /// Divides the samples by the labels `pid` and `process`, which memtrace's own exports have.
    fn parts(&mut self, columns: &[Column]) -> Result<Vec<Part>, Problem> {
        let profile = self.profile;
        let indices: HashMap<u64, u32> =
            profile.locations.iter().map(|it| it.id).zip(0..).collect();
        let mut parts = BTreeMap::<_, Vec<Sample>>::new();
        for sample in &profile.samples {
            let mut figures = Figures::default();
            for column in columns {
                let value = *sample.values.get(column.index).ok_or_else(dangling)?;
                let value = u64::try_from(value).map_err(|_| Problem::Difference)?;
                figures.set(column.metric, value as f64 * column.factor);
            }
            let (mut pid, mut name) = (None, 0);
            for label in &sample.labels {
                match self.text(label.key)? {
                    "pid" if label.str == 0 => pid = u32::try_from(label.num).ok(),
                    "pid" => pid = self.text(label.str)?.parse().ok(),
                    "process" => name = label.str,
                    _ => {}
                }
            }
            let sites = sample.location_ids.iter().map(|id| indices.get(id).copied());
            let sites = sites.collect::<Option<_>>().ok_or_else(dangling)?;
            parts.entry((pid, name)).or_default().push(Sample { sites, figures });
        }
        if parts.is_empty() || parts.len() > MAX_PROCESSES {
            let samples = parts.into_values().flatten().collect();
            return Ok(vec![Part { samples, ..Part::default() }]);
        }
        let parts = parts.into_iter();
        parts
            .map(|((pid, name), samples)| Ok(Part { pid, name: self.copy(name)?, samples }))
            .collect()
    }

    /// Notes when the profile was taken, and how far it can be trusted.
    fn describe(&self, dump: &mut Dump) -> Result<(), Problem> {
        let schema::Profile { time_nanos, duration_nanos, period, comment, .. } = self.profile;
        let end = u64::try_from(time_nanos.saturating_add(*duration_nanos)).ok();
        dump.taken_ms = end.filter(|_| *time_nanos > 0).map(|nanos| nanos / 1_000_000);
        dump.sample_interval = match u64::try_from(*period) {
            _ if dump.metrics == [Metric::Cpu] => 0,
            Ok(1) => 0,
            Ok(interval @ 2..) => interval,
            Ok(0) | Err(_) => {
                let notice = "the file does not say how it was sampled, so the usual interval is assumed for the margin";
                dump.notices.push(notice.to_owned());
                USUAL_INTERVAL
            }
        };
        if let Some(&first) = comment.first() {
            let first = self.text(first)?;
            dump.is_incomplete = MARKS_OF_GAPS.iter().any(|mark| first.contains(mark));
            dump.notices.push(format!("the file says: {first:.300}"));
        }
        Ok(())
    }
}
