//! pprof's format, laid out as Go's own profiles are, since that is what its readers expect.

use std::borrow::Borrow;
use std::collections::HashMap;
use std::io::Write;
use std::path::Path;

use flate2::Compression;
use flate2::write::GzEncoder;
use libdd_profiling_protobuf::prost_impls as schema;
use prost::Message;

use super::caption;
use super::notes::Notes;
use crate::profile::{Frame, Metric, Profile, Sample, TRUNCATED, Unit};
use crate::query::packed::{frame_bytes, pack, unpack};
use crate::query::{Charge, PackedProfile, Selection};
use crate::record::Account;
use crate::text::printable;
use crate::time::start_of;
use crate::trace::{Trace, TraceId};
use crate::{Result, Source};

/// What the encoder holds for each stack beside its locations: its key, its values, and the outline
/// from which the caption is made.
const BYTES_PER_STACK: usize = 192;
/// The encoder holds this many copies of a frame: in the outline, in its keys, and in pprof's tables.
const COPIES_OF_A_FRAME: usize = 4;
/// Stacks are encoded and passed on in pieces of about this size.
const PIECE_BYTES: usize = 64 << 10;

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
        gzip(self.pieces(), &mut Charge::default()).expect("without a meter there is no limit")
    }

    /// What [`Self::compressed`] would give for these columns, which are unpacked one stack at a time.
    /// `charge` grows by the memory that this takes.
    pub fn compress_packed(
        columns: Vec<PackedProfile>,
        default: Metric,
        charge: &mut Charge,
    ) -> Result<Vec<u8>> {
        let most = |size: fn(&PackedProfile) -> usize| columns.iter().map(size).max().unwrap_or(0);
        let frames = most(|column| column.header().frames.iter().map(frame_bytes).sum());
        let stacks = most(PackedProfile::sample_count);
        charge.add(stacks * BYTES_PER_STACK + frames * COPIES_OF_A_FRAME)?;
        let main = columns.iter().find(|column| column.header().metric == default);
        let main = main.unwrap_or(&columns[0]).outline();
        // A column's locations take the place of its frames, so its charge must last to the end.
        let mut columns: Vec<_> = columns.into_iter().map(PackedProfile::into_parts).collect();
        let borrowed = columns.iter_mut().map(|(header, samples)| (&*header, samples));
        gzip(Builder::of(&main, default, borrowed).into_pieces(), charge)
    }

    /// About how much memory a column takes, together with what encoding makes of it.
    pub fn bytes_to_encode(column: &Profile) -> usize {
        let stacks = column.samples.iter().map(|sample| 2 * size_of_val(&sample.frames[..]));
        let frames = column.frames.iter().map(frame_bytes);
        stacks.map(|bytes| bytes + BYTES_PER_STACK).chain(frames).sum()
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
        self.pieces().collect::<Vec<_>>().concat()
    }

    fn pieces(&self) -> impl Iterator<Item = Vec<u8>> {
        let columns = self.columns.iter().map(|profile| (profile, profile.samples.iter()));
        Builder::of(self.main(), self.default, columns).into_pieces()
    }
}

fn gzip(pieces: impl Iterator<Item = Vec<u8>>, charge: &mut Charge) -> Result<Vec<u8>> {
    let mut gzip = GzEncoder::new(Vec::new(), Compression::fast());
    for piece in pieces {
        let before = gzip.get_ref().len();
        gzip.write_all(&piece).expect("a vector takes any write");
        charge.add(gzip.get_ref().len() - before)?;
    }
    Ok(gzip.finish().expect("a vector takes any write"))
}

/// Fills pprof's tables, with each entry once. Their IDs count up from 1, which Parca insists on.
#[derive(Default)]
struct Builder {
    /// Everything but the samples.
    out: schema::Profile,
    strings: HashMap<String, i64>,
    mappings: HashMap<(i64, i64), u64>,
    functions: HashMap<(i64, i64), u64>,
    locations: HashMap<Vec<Frame>, u64>,
    labels: HashMap<TraceId, Vec<schema::Label>>,
    /// The index of each sample, by its trace and its packed location IDs.
    samples: HashMap<(TraceId, Box<[u8]>), usize>,
    /// Each sample has one value here for each column.
    values: Vec<i64>,
    columns: usize,
}

impl Builder {
    /// Takes in the samples of each column. The caption and the times are those of `main`.
    fn of<'a>(
        main: &Profile,
        default: Metric,
        columns: impl ExactSizeIterator<Item = (&'a Profile, impl Iterator<Item: Borrow<Sample>>)>,
    ) -> Self {
        let mut builder = Self { columns: columns.len(), ..Self::default() };
        builder.text("");
        if let Some(program) =
            main.traces.first().and_then(|trace| Path::new(&trace.executable).file_name())
        {
            // The first mapping is the program's.
            let library = program.to_string_lossy().into_owned();
            let own = main.frames.iter().find(|frame| frame.library == library).cloned();
            builder.mapping(&own.unwrap_or(Frame { library, ..Frame::default() }));
        }
        for (column, (profile, samples)) in columns.enumerate() {
            let unit = profile.metric.unit();
            let value_type = builder.value_type(
                profile.metric.name(),
                if unit == Unit::Objects { "count" } else { unit.name() },
            );
            builder.out.sample_types.push(value_type);
            builder.add(profile, samples, column);
        }
        let is_cpu = main.metric == Metric::Cpu;
        let notices = Notes::of(main).sentences();
        builder.out = schema::Profile {
            period_type: Some(if is_cpu {
                builder.value_type("cpu", "nanoseconds")
            } else {
                builder.value_type("space", "bytes")
            }),
            period: main.sample_interval.max(1) as i64,
            default_sample_type: builder.text(default.name()),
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
        };
        builder
    }

    /// The encoded profile. Protobuf messages merge when they are joined, so the samples can be
    /// encoded a few at a time, between the fields that come before and after them.
    fn into_pieces(self) -> impl Iterator<Item = Vec<u8>> {
        let Self { mut out, samples, values, labels, columns, .. } = self;
        let sample_types = std::mem::take(&mut out.sample_types);
        let before = schema::Profile { sample_types, ..schema::Profile::default() }.encode_to_vec();
        let mut samples: Vec<_> = samples.into_iter().collect();
        samples.sort_unstable_by_key(|&(_, index)| index);
        let mut encoded = samples.into_iter().map(move |((trace, locations), index)| {
            let sample = schema::Sample {
                location_ids: unpack(&locations).collect(),
                values: values[index * columns..][..columns].to_vec(),
                labels: labels[&trace].clone(),
            };
            schema::Profile { samples: vec![sample], ..schema::Profile::default() }.encode_to_vec()
        });
        let pieces = std::iter::from_fn(move || {
            let mut piece = encoded.next()?;
            while piece.len() < PIECE_BYTES
                && let Some(sample) = encoded.next()
            {
                piece.extend(sample);
            }
            Some(piece)
        });
        std::iter::once(before)
            .chain(pieces)
            .chain(std::iter::once_with(move || out.encode_to_vec()))
    }

    fn text(&mut self, text: &str) -> i64 {
        *self.strings.entry(printable(text).into_owned()).or_insert_with_key(|text| {
            self.out.string_table.push(text.clone());
            self.out.string_table.len() as i64 - 1
        })
    }

    fn value_type(&mut self, name: &str, unit: &str) -> schema::ValueType {
        schema::ValueType { r#type: self.text(name), unit: self.text(unit) }
    }

    fn add(
        &mut self,
        profile: &Profile,
        samples: impl Iterator<Item: Borrow<Sample>>,
        column: usize,
    ) {
        let truncated = self.location(vec![Frame {
            function: Some(TRUNCATED.to_owned()),
            library: TRUNCATED.to_owned(),
            ..Frame::default()
        }]);
        let frame = |index: &u32| profile.frames.get(*index as usize);
        let mut known: foldhash::HashMap<Vec<u32>, u64> = foldhash::HashMap::default();
        for sample in samples {
            let sample: &Sample = sample.borrow();
            // A location is a frame with those that were inlined into it. The leaf comes first.
            let groups =
                sample.frames.chunk_by(|_, inner| frame(inner).is_some_and(|frame| frame.inlined));
            let locations = groups.rev().map(|group| {
                known.get(group).copied().unwrap_or_else(|| {
                    let id = self.location(group.iter().filter_map(frame).cloned().collect());
                    known.insert(group.to_vec(), id);
                    id
                })
            });
            let locations = pack(locations.chain(sample.cut.map(|_| truncated)));
            let next = self.samples.len();
            let index = *self.samples.entry((sample.trace, locations)).or_insert(next);
            if !self.labels.contains_key(&sample.trace) {
                let labels = profile.trace_of(sample).map(|trace| self.labels(trace));
                self.labels.insert(sample.trace, labels.unwrap_or_default());
            }
            self.values.resize(self.samples.len() * self.columns, 0);
            self.values[index * self.columns + column] += sample.value as i64;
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
