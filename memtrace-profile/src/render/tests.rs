//! Reports of small profiles whose names are hostile.

use super::*;
use crate::profile::{Frame, Profile, Sample};
use crate::record::Cut;
use crate::trace::{Levels, Point, Summary, Trace};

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
    assert_eq!(caption::notices(&profile), ["100% has a truncated stack: deeper than 256 frames"]);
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
