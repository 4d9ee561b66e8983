//! The parsers, on small dumps of each format and on damaged ones.

use std::io::{self, Read, Write};

use flate2::Compression;
use flate2::write::GzEncoder;
use libdd_profiling_protobuf::prost_impls as schema;
use memtrace_profile::profile::Metric;
use prost::Message;

use super::read;
use crate::dump::{Dump, Format};
use crate::fuzz;

const MAPS: &str = "
MAPPED_LIBRARIES:
1000-2000 r-xp 00003000 fe:00 41    /lib/libc.so.6
4000-5000 r--p 00000000 fe:00 42    /opt/my server (deleted)
5000-6000 r-xp 00001000 fe:00 42    /opt/my server (deleted)
7000-8000 rw-p 00000000 00:00 0     [stack]
";

fn jemalloc() -> String {
    let stacks = "heap_v2/1000
  t*: 3: 3000 [0: 0]
  t0: 3: 3000 [0: 0] worker: 1
@ 0x5011 0x1021
  t*: 2: 2000 [0: 0]
  t0: 2: 2000 [0: 0]
  f: 5000 1000 1024 20 0 0
@ 0x9001
  t*: 1: 1000 [0: 0]
  t0: 1: 1000 [0: 0]
frag_util: 0 20 1024 4096 4 1 1 3 1
";
    stacks.to_owned() + MAPS
}

fn gperftools(kind: &str) -> String {
    format!("heap profile: 2: 2000 [ 2: 2000] @ {kind}\n  2: 2000 [ 2: 2000] @ 0x5011\n{MAPS}")
}

const GO_TEXT: &str = "heap profile: 1: 1000 [2: 2000] @ heap/2000
1: 1000 [2: 2000] @ 0x47 0x4a2 0x4b2
#\t0x4a1\tmain.(*T).grow+0x25\t\t/my src/main.go:12
#\t0x4b1

# runtime.MemStats
# Alloc = 1000
";

fn pprof(kind: &str, unit: &str, value: i64) -> schema::Profile {
    let strings = ["", kind, unit, "/bin/server", "outer", "_ZN5cache4growEv"];
    let line = |function_id| schema::Line { function_id, line: 7 };
    let function = |id, name| schema::Function { id, name, ..Default::default() };
    schema::Profile {
        sample_types: vec![schema::ValueType { r#type: 1, unit: 2 }],
        samples: vec![schema::Sample {
            location_ids: vec![9],
            values: vec![value],
            labels: vec![],
        }],
        mappings: vec![schema::Mapping {
            id: 3,
            memory_start: 0x5000,
            memory_limit: 0x6000,
            file_offset: 0x1000,
            filename: 3,
            ..Default::default()
        }],
        locations: vec![schema::Location {
            id: 9,
            mapping_id: 3,
            address: 0x5010,
            lines: vec![line(2), line(1)],
            is_folded: false,
        }],
        functions: vec![function(1, 4), function(2, 5)],
        string_table: strings.map(str::to_owned).into(),
        ..Default::default()
    }
}

fn gzip(bytes: &[u8]) -> Vec<u8> {
    let mut encoder = GzEncoder::new(Vec::new(), Compression::fast());
    encoder.write_all(bytes).unwrap();
    encoder.finish().unwrap()
}

fn total(dump: &Dump, metric: Metric) -> u64 {
    let samples = dump.parts.iter().flat_map(|part| &part.samples);
    samples.map(|sample| sample.figures.get(metric)).sum::<f64>().round() as u64
}

fn problem(bytes: impl AsRef<[u8]>) -> String {
    read(bytes.as_ref()).unwrap_err().to_string()
}

#[test]
fn jemallocs_stacks_count_once_whatever_other_records_follow_them() {
    let dump = read(jemalloc().as_bytes()).unwrap();
    assert_eq!(total(&dump, Metric::InuseSpace), 4746);
    assert_eq!(dump.metrics, [Metric::InuseObjects, Metric::InuseSpace]);
    assert_eq!((dump.stack_end, dump.notices.len()), (Some(0x8000), 0));
    let places =
        dump.sites.iter().map(|it| (it.module.map(|at| &*dump.modules[at].path), it.offset));
    assert_eq!(
        Vec::from_iter(places),
        [(Some("/opt/my server"), 0x1010), (Some("/lib/libc.so.6"), 0x3020), (None, 0x9000)]
    );
    assert_eq!(dump.modules[0].file_name(), "my server");

    let accumulated = read(jemalloc().replace("[0: 0]", "[5: 5000]").as_bytes()).unwrap();
    assert_eq!(accumulated.metrics, Metric::HEAP);
    assert_eq!(total(&accumulated, Metric::AllocObjects), 16);
}

#[test]
fn each_kind_of_gperftools_dump_has_its_own_metrics_and_scale() {
    for (kind, format, metrics, metric, bytes) in [
        ("heapprofile", Format::HeapProfiler, 4, Metric::AllocSpace, 2000),
        ("heap_v2/1000", Format::HeapSample, 2, Metric::InuseSpace, 3164),
        ("growth", Format::HeapGrowth, 1, Metric::MappedSpace, 2000),
    ] {
        let dump = read(gperftools(kind).as_bytes()).unwrap();
        assert_eq!(
            (dump.format, dump.metrics.len(), total(&dump, metric)),
            (format, metrics, bytes)
        );
    }
    let unsampled = format!("%warn\n%warn no data\n{}", gperftools("heap_v2/0"));
    assert!(problem(unsampled).contains("TCMALLOC_SAMPLE_PARAMETER"));
}

#[test]
fn gos_text_is_named_by_its_comments_and_scaled_by_half_its_period() {
    let dump = read(GO_TEXT.as_bytes()).unwrap();
    assert_eq!(total(&dump, Metric::InuseSpace), 1582);
    let function = &dump.sites[0].functions[0];
    assert_eq!(function.name, "main.(*T).grow");
    assert_eq!((function.file.as_deref(), function.line), (Some("/my src/main.go"), Some(12)));
    assert!(dump.sites[1].functions.is_empty());
}

#[test]
fn a_pprof_file_gives_inlined_functions_outermost_first() {
    let dump = read(&pprof("inuse_space", "bytes", 70).encode_to_vec()[..]).unwrap();
    assert_eq!((total(&dump, Metric::InuseSpace), dump.sites[0].offset), (70, 0x1010));
    let names = dump.sites[0].functions.iter().map(|function| &*function.name);
    assert_eq!(Vec::from_iter(names), ["outer", "cache::grow"]);
}

#[test]
fn a_pprof_file_is_exact_only_if_it_says_that_every_byte_was_sampled() {
    for (period, interval) in [(0, 512 << 10), (1, 0), (4096, 4096)] {
        let profile = schema::Profile { period, ..pprof("inuse_space", "bytes", 70) };
        assert_eq!(read(&profile.encode_to_vec()[..]).unwrap().sample_interval, interval);
    }
}

#[test]
fn a_dump_reads_the_same_however_it_was_saved() {
    let text = jemalloc();
    let windows = format!("\u{feff}{}", text.replace('\n', "\r\n"));
    let utf_16 = windows.encode_utf16().flat_map(u16::to_le_bytes).collect();
    let expected = format!("{:?}", read(text.as_bytes()));
    for form in [gzip(text.as_bytes()), utf_16, windows.into(), text.trim_end().into()] {
        assert_eq!(format!("{:?}", read(&form[..])), expected);
    }
}

#[test]
fn a_dump_that_is_cut_anywhere_says_so() {
    let profile = pprof("inuse_space", "bytes", 70).encode_to_vec();
    let go = &GO_TEXT[..GO_TEXT.find("Stats").unwrap()];
    let texts = [jemalloc(), gperftools("heapprofile"), go.to_owned()].map(String::into_bytes);
    for whole in texts.into_iter().chain([gzip(&profile), profile]) {
        // The first two bytes tell no format, and a text's last is only the end of a line.
        for length in 3..whole.len() - 1 {
            let said =
                read(&whole[..length]).map_or_else(|it| it.to_string(), |it| it.notices.concat());
            assert!(said.contains("cut short"), "{length} of {}: {said}", whole.escape_ascii());
            fuzz::dumps(&whole[..length]);
        }
    }
}

#[test]
fn a_file_that_cannot_be_used_gets_its_cause() {
    let huge = jemalloc().replace("2: 2000", "2: 18446744073709551615");
    let mut corrupt = gzip(jemalloc().as_bytes());
    *corrupt.iter_mut().nth_back(5).unwrap() ^= 1;
    for (bytes, cause) in [
        (Vec::new(), "is empty"),
        (b"\nHello, this is a letter.\n".into(), "-i opens a recording"),
        (gzip(&[0; 9000]), "-i opens a recording"),
        (huge.into(), "larger than any process's"),
        (jemalloc().replace("2: 2000", "2: -1").into(), "line 5 should be four counts"),
        (jemalloc().replace("0x9001", "0xZ").into(), "line 8 should be addresses"),
        (jemalloc().replace("  t*: 2: 2000 [0: 0]\n", "").into(), "line 4 should be followed by"),
        (corrupt, "is damaged"),
        (pprof("goroutine", "count", 1).encode_to_vec(), "measures goroutine (count)"),
        (pprof("inuse_space", "bytes", -1).encode_to_vec(), "difference of two profiles"),
    ] {
        assert!(problem(&bytes).contains(cause), "{cause}: {}", problem(&bytes));
    }
}

#[test]
fn an_endless_file_is_read_no_further_than_the_limit() {
    let start = pprof("inuse_space", "bytes", 70).encode_to_vec();
    let problem = read(start.chain(io::repeat(0x48))).unwrap_err().to_string();
    assert!(problem.contains("it takes more than 128"), "{problem}");
}
