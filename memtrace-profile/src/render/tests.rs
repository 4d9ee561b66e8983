//! Reports of small profiles whose names are hostile.

use super::*;
use crate::analysis::graph::Graph;
use crate::analysis::top::{By, rows};
use crate::profile::{Frame, Profile, Sample};
use crate::record::Cut;
use crate::trace::{End, EndReason, Levels, Point, Summary, Trace};

fn profile(process: &str, functions: &[&str]) -> Profile {
    let named = |name: &&str| Frame { function: Some((*name).to_owned()), ..Frame::default() };
    Profile {
        traces: vec![Trace { name: process.to_owned(), ..Trace::default() }],
        frames: functions.iter().map(named).collect(),
        samples: vec![Sample {
            frames: (0..functions.len() as u32).collect(),
            value: 7,
            ..Sample::default()
        }],
        ..Profile::default()
    }
}

fn text(write: impl FnOnce(&mut Vec<u8>) -> std::io::Result<()>) -> String {
    let mut out = Vec::new();
    write(&mut out).unwrap();
    String::from_utf8(out).unwrap()
}

#[test]
fn a_name_stays_one_frame_of_one_folded_line() {
    let profile = profile("# x", &["f<[u8; 4]>", "a\nb", "worker 2"]);
    assert_eq!(text(|out| folded::write(&profile, out)), "_ x;f<[u8: 4]>;a\u{fffd}b;worker_2 7\n");
}

#[test]
fn a_cut_stack_and_a_nameless_frame_say_so() {
    let mut profile = profile("p", &["f"]);
    profile.frames[0] = Frame { library: "libz.so.1".into(), offset: 0x2a, ..Frame::default() };
    profile.samples[0].cut = Some(Cut::TooDeep);
    assert_eq!(text(|out| folded::write(&profile, out)), "p;[truncated];libz.so.1+0x2a 7\n");
    assert_eq!(
        notes::Notes::of(&profile).sentences(),
        ["100% has a truncated stack: deeper than 256 frames"]
    );
}

#[test]
fn names_stay_text_in_a_flamegraph_even_an_empty_one() {
    let mut profile = profile("<b>\x1b", &["<img src=x>"]);
    for _ in 0..2 {
        let svg = text(|out| flame::write(&profile, false, out));
        assert!(svg.contains("&lt;b&gt;") && svg.trim_end().ends_with("</svg>"));
        assert!(!svg.contains("<b>") && !svg.contains("<img") && !svg.contains('\x1b'));
        profile.samples.clear();
    }
}

#[test]
fn a_frame_too_thin_to_draw_still_counts_for_its_callers() {
    let mut profile = profile("p", &["main", "wide", "thin"]);
    let sample =
        |frames: &[u32], value| Sample { frames: frames.to_vec(), value, ..Sample::default() };
    profile.samples = vec![sample(&[0, 1], 900_000), sample(&[0], 5000), sample(&[0, 2], 7)];
    for (reverse, main) in [(false, "main (905,007 bytes"), (true, "main (5,000 bytes")] {
        let svg = text(|out| flame::write(&profile, reverse, out));
        for title in ["all (905,007 bytes", "wide (900,000 bytes", main] {
            assert!(svg.contains(title), "{title}");
        }
        assert!(!svg.contains("thin ("));
    }
}

#[test]
fn status_explains_growth_that_the_heap_does_not() {
    let status = |heap_bytes| {
        let levels = Levels {
            heap_bytes,
            resident_bytes: 100 << 20,
            anonymous_bytes: 99 << 20,
            ..Levels::default()
        };
        let summary =
            Summary { trace: Trace::default(), totals: Point { levels, ..Point::default() } };
        text(|out| status::write(&[summary], out))
    };
    assert!(status(10 << 20).contains("+90.0 MiB, likely memory that the allocator keeps"));
    assert!(status(200 << 20).contains("-100.0 MiB, likely allocated but not touched"));
    assert!(!status(98 << 20).contains("the rest"));
}

#[test]
fn names_stay_text_in_a_call_graph_and_a_table() {
    let profile = profile("p", &["a\"]; b [x=\"\\", "<img src=x>\x1b"]);
    let calls = Graph::new(&profile, 10);
    let dot = text(|out| graph::write_dot(&profile, &calls, out));
    assert!(dot.contains(r#"label="a\"]; b [x=\"\\\n0 of"#), "{dot}");
    let svg = text(|out| graph::write_svg(&profile, &calls, out));
    assert!(svg.contains("&lt;img") && !svg.contains("<img"));
    let table = text(|out| top::write(&profile, &rows(&profile, By::Function, false), out));
    assert!(![dot, svg, table].concat().contains('\x1b'));
}

#[test]
fn recursion_counts_once_and_a_pruned_caller_leaves_an_indirect_call() {
    let mut profile = profile("p", &["main", "walk", "rare", "leaf"]);
    let sample =
        |frames: &[u32], value| Sample { frames: frames.to_vec(), value, ..Sample::default() };
    profile.samples =
        vec![sample(&[0, 1, 1, 1], 600), sample(&[0, 1, 3], 6), sample(&[0, 2, 3], 2)];
    let figures: Vec<_> = rows(&profile, By::Function, false)
        .into_iter()
        .map(|row| (row.flat, row.cumulative))
        .collect();
    assert_eq!(figures, [(600, 606), (8, 8), (0, 608), (0, 2)]);
    let graph = Graph::new(&profile, 10);
    let edges: Vec<_> = graph.edges.iter().map(|edge| (edge.value, edge.is_direct)).collect();
    assert_eq!((graph.pruned_nodes, edges), (1, vec![(606, true), (6, true), (2, false)]));
}

#[test]
fn an_oom_kill_is_never_hidden_behind_minor_notes_and_json_keeps_its_order() {
    let reasons = [EndReason::Detached, EndReason::Exec, EndReason::Detached, EndReason::OomKilled];
    let ended = |reason| Trace { end: Some(End { at_ms: 0, reason }), ..Trace::default() };
    let profile = Profile { traces: reasons.map(ended).into(), ..Profile::default() };
    let sorted = notes::Notes::of(&profile).sorted();
    std::assert_matches!(&sorted.important[..], [note] if note.contains("OOM-killed"));
    assert_eq!(sorted.gist, "tracing has ended");
    let sentences = notes::Notes::of(&profile).sentences();
    assert!(sentences[1].contains("called exec") && sentences[3] == "and 1 more like that");
}

#[test]
fn a_small_heap_beside_large_mappings_points_to_those() {
    let important = |mapped_bytes| {
        let levels = Levels { mapped_bytes, anonymous_bytes: 75 << 20, ..Levels::default() };
        let summary =
            Summary { trace: Trace::default(), totals: Point { levels, ..Point::default() } };
        let mut notes = notes::Notes::default();
        notes.point_to_mappings(&profile("p", &["f"]), &[summary]);
        notes.sorted().important.concat()
    };
    assert!(important(1 << 30).contains("about 75.0 MiB more") && important(0).is_empty());
}
