//! pprof's format, laid out as Go's own profiles are, since that is what its readers expect.

use std::collections::HashMap;
use std::io::Write;
use std::path::Path;

use flate2::Compression;
use flate2::write::GzEncoder;
use libdd_profiling_protobuf::prost_impls as schema;
use prost::Message;

use super::caption;
use crate::profile::{Frame, Metric, Profile, Sample, TRUNCATED, Unit};
use crate::query::Selection;
use crate::record::Account;
use crate::text::printable;
use crate::time::start_of;
use crate::trace::{Trace, TraceId};
use crate::{Result, Source};

fn metrics(default: Metric) -> Vec<Metric> {
    if default.account() == Account::Heap { Metric::HEAP.into() } else { vec![default] }
}

/// One profile for each sample type.
pub struct Pprof {
    pub columns: Vec<Profile>,
    /// The one that a viewer shows first.
    pub default: Metric,
}

impl Pprof {
    /// Asks `source` for the selection. Any metric of the heap brings all four, as of one moment.
    pub fn of(selection: &Selection, source: &dyn Source) -> Result<Self> {
        let default = selection.query.metric;
        let columns = match default.account() {
            Account::Heap => selection.heap_profiles(source)?,
            Account::Mapped | Account::Cpu => vec![selection.profile(source)?],
        };
        Ok(Self { columns, default })
    }

    /// A profile with the columns that [`Self::of`] would give, and no stacks.
    pub fn empty(default: Metric) -> Self {
        Self {
            columns: metrics(default)
                .into_iter()
                .map(|metric| Profile { metric, ..Profile::default() })
                .collect(),
            default,
        }
    }

    pub fn main(&self) -> &Profile {
        self.columns
            .iter()
            .find(|profile| profile.metric == self.default)
            .unwrap_or(&self.columns[0])
    }

    /// The encoded profile in gzip, which the format requires of a file.
    pub fn compressed(&self) -> Vec<u8> {
        let mut gzip = GzEncoder::new(Vec::new(), Compression::fast());
        gzip.write_all(&self.encode())
            .and_then(|()| gzip.finish())
            .expect("a vector takes any write")
    }

    /// Sums all but the `count` largest stacks of each column into one.
    pub fn fold_tail(&mut self, count: usize) {
        for profile in self.columns.iter_mut().filter(|profile| profile.samples.len() > count) {
            let tail = profile.samples.split_off(count);
            let (frames, value) =
                (vec![profile.frames.len() as u32], tail.iter().map(|sample| sample.value).sum());
            profile
                .frames
                .push(Frame { function: Some("[smaller stacks]".to_owned()), ..Frame::default() });
            profile.samples.push(Sample {
                trace: tail[0].trace,
                frames,
                value,
                ..Sample::default()
            });
        }
    }

    pub fn encode(&self) -> Vec<u8> {
        let (main, mut builder) = (self.main(), Builder::default());
        builder.text("");
        if let Some(program) =
            main.traces.first().and_then(|trace| Path::new(&trace.executable).file_name())
        {
            // The first mapping is the program's.
            let library = program.to_string_lossy().into_owned();
            let own = main.frames.iter().find(|frame| frame.library == library).cloned();
            builder.mapping(&own.unwrap_or(Frame { library, ..Frame::default() }));
        }
        for (column, profile) in self.columns.iter().enumerate() {
            let unit = profile.metric.unit();
            let value_type = builder.value_type(
                profile.metric.name(),
                if unit == Unit::Objects { "count" } else { unit.name() },
            );
            builder.out.sample_types.push(value_type);
            builder.add(profile, column, self.columns.len());
        }
        let is_cpu = main.metric == Metric::Cpu;
        let notices = caption::notices(main);
        schema::Profile {
            period_type: Some(if is_cpu {
                builder.value_type("cpu", "nanoseconds")
            } else {
                builder.value_type("space", "bytes")
            }),
            period: main.sample_interval.max(1) as i64,
            default_sample_type: builder.text(self.default.name()),
            comment: [caption::headline(main)]
                .iter()
                .chain(&notices)
                .map(|line| builder.text(line))
                .collect(),
            time_nanos: start_of(if is_cpu { main.window.since } else { main.window.at }) as i64
                * 1_000_000,
            // Parca takes a heap profile that has a duration for a difference.
            duration_nanos: if is_cpu {
                i64::from(main.window.until.since(main.window.since)) * 1_000_000_000
            } else {
                0
            },
            ..builder.out
        }
        .encode_to_vec()
    }
}

/// Fills pprof's tables, with each entry once. Their IDs count up from 1, which Parca insists on.
#[derive(Default)]
struct Builder {
    out: schema::Profile,
    strings: HashMap<String, i64>,
    mappings: HashMap<(i64, i64), u64>,
    functions: HashMap<(i64, i64), u64>,
    locations: HashMap<Vec<Frame>, u64>,
    samples: HashMap<(TraceId, Vec<u64>), usize>,
}

impl Builder {
    fn text(&mut self, text: &str) -> i64 {
        *self.strings.entry(printable(text).into_owned()).or_insert_with_key(|text| {
            self.out.string_table.push(text.clone());
            self.out.string_table.len() as i64 - 1
        })
    }

    fn value_type(&mut self, name: &str, unit: &str) -> schema::ValueType {
        schema::ValueType { r#type: self.text(name), unit: self.text(unit) }
    }

    fn add(&mut self, profile: &Profile, column: usize, columns: usize) {
        let truncated = self.location(vec![Frame {
            function: Some(TRUNCATED.to_owned()),
            library: TRUNCATED.to_owned(),
            ..Frame::default()
        }]);
        let frame = |index: &u32| profile.frames.get(*index as usize);
        let mut known: HashMap<&[u32], u64> = HashMap::new();
        for sample in &profile.samples {
            // A location is a frame with those that were inlined into it. The leaf comes first.
            let groups =
                sample.frames.chunk_by(|_, inner| frame(inner).is_some_and(|frame| frame.inlined));
            let locations = groups.rev().map(|group| {
                *known.entry(group).or_insert_with(|| {
                    self.location(group.iter().filter_map(frame).cloned().collect())
                })
            });
            let locations: Vec<u64> = locations.chain(sample.cut.map(|_| truncated)).collect();
            let next = self.out.samples.len();
            let index = *self.samples.entry((sample.trace, locations.clone())).or_insert(next);
            if index == next {
                let labels =
                    profile.trace_of(sample).map(|trace| self.labels(trace)).unwrap_or_default();
                self.out.samples.push(schema::Sample {
                    location_ids: locations,
                    values: vec![0; columns],
                    labels,
                });
            }
            self.out.samples[index].values[column] += sample.value as i64;
        }
    }

    fn labels(&mut self, trace: &Trace) -> Vec<schema::Label> {
        let labels = trace.labels().into_iter();
        labels
            .map(|(key, text)| schema::Label {
                key: self.text(key),
                str: self.text(&text),
                ..schema::Label::default()
            })
            .collect()
    }

    fn location(&mut self, frames: Vec<Frame>) -> u64 {
        if let Some(&id) = self.locations.get(&frames) {
            return id;
        }
        let id = self.out.locations.len() as u64 + 1;
        let line = |frame: &Frame| schema::Line {
            function_id: self.function(frame),
            line: frame.line.unwrap_or(0).into(),
        };
        let lines = frames.iter().rev().map(line).collect();
        let (mapping, address) =
            frames.first().map_or((0, 0), |frame| (self.mapping(frame), frame.offset));
        self.out.locations.push(schema::Location {
            id,
            mapping_id: mapping,
            address,
            lines,
            is_folded: false,
        });
        self.locations.insert(frames, id);
        id
    }

    fn function(&mut self, frame: &Frame) -> u64 {
        let (name, file) =
            (self.text(&frame.name()), self.text(frame.file.as_deref().unwrap_or_default()));
        *self.functions.entry((name, file)).or_insert_with(|| {
            let id = self.out.functions.len() as u64 + 1;
            self.out.functions.push(schema::Function { id, name, system_name: 0, filename: file });
            id
        })
    }

    fn mapping(&mut self, frame: &Frame) -> u64 {
        let (file, build_id) =
            (self.text(&frame.library), self.text(frame.build_id.as_deref().unwrap_or_default()));
        *self.mappings.entry((file, build_id)).or_insert_with(|| {
            let id = self.out.mappings.len() as u64 + 1;
            self.out.mappings.push(schema::Mapping {
                id,
                // Addresses are offsets into the file.
                memory_start: 0,
                memory_limit: 1 << 48,
                file_offset: 0,
                filename: file,
                build_id,
                // These tell a reader that the addresses are named already.
                has_functions: true,
                has_filenames: true,
                has_line_numbers: true,
                has_inline_frames: true,
            });
            id
        })
    }
}
