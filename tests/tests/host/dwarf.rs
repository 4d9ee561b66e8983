//! DWARF gives the same frames and lines in each form in which it is shipped.

use std::fs;

use memtrace_tests::{
    Cgroup, Daemon, Recording, Report, Running, Scratch, Source, Truth, command, program, stdout_of,
};

fn directory(scratch: &Scratch, name: &str) -> String {
    let path = scratch.path(name);
    fs::create_dir_all(&path).unwrap();
    path
}

/// Runs a command in the directory `build`.
pub(crate) fn run(scratch: &Scratch, words: &[&str]) {
    stdout_of(command(words).current_dir(directory(scratch, "build")));
}

/// Builds `inlined.cpp` from `main.o` and `steps.o`, in the directory `build`. Returns the program,
/// which is `bin/service`.
pub(crate) fn build(scratch: &Scratch, flags: &[&str]) -> String {
    build_by("g++", scratch, flags)
}

fn build_by(compiler: &str, scratch: &Scratch, flags: &[&str]) -> String {
    let (source, service) = (program("source/inlined.cpp"), scratch.path("bin/service"));
    let compiler = [&[compiler, "-O2", "-g", "-fno-optimize-sibling-calls"], flags].concat();
    let compile = |words: &[&str]| run(scratch, &[&compiler, words].concat());
    compile(&["-c", &source, "-DMAIN", "-o", "main.o"]);
    compile(&["-c", &source, "-o", "steps.o"]);
    compile(&["main.o", "steps.o", "-o", &service]);
    service
}

/// Moves most of a program's DWARF into `build/shared.debug`, to which it then links as `link`.
pub(crate) fn dwz(scratch: &Scratch, service: &str, link: &str, options: &[&str]) -> String {
    let sibling = scratch.copy(service, "build/sibling");
    run(
        scratch,
        &[&["dwz", "-m", "shared.debug", "-M", link, service, &sibling], options].concat(),
    );
    scratch.path("build/shared.debug")
}

/// The frames from `main` on, each with its line.
pub(crate) fn frames(report: &Report) -> Vec<(&str, Option<u64>)> {
    let sample = report.samples.iter().find(|sample| sample.value == 1000).unwrap();
    let frames = sample.stack.iter().zip(&sample.frames).skip_while(|(name, _)| *name != "main");
    frames
        .map(|(name, frame)| {
            let is_in_source =
                frame["file"].as_str().is_some_and(|it| it.ends_with("/inlined.cpp"));
            (name.as_str(), frame["line"].as_u64().filter(|_| is_in_source))
        })
        .collect()
}

pub(crate) fn true_frames(truth: &Truth) -> [(&'static str, Option<u64>); 4] {
    ["main", "depot::outer_step", "depot::Crate::middle_step", "depot::inner_step"]
        .map(|name| (name, Some(truth.0[name.rsplit(':').next().unwrap()])))
}

#[track_caller]
pub(crate) fn assert_named(recording: &Recording) {
    let report = recording.report(&[]);
    assert_eq!(frames(&report), true_frames(&recording.truth), "{:?}", report.notices);
    assert!(!report.notices.iter().any(|notice| notice.contains("DWARF")), "{:?}", report.notices);
}

#[track_caller]
fn assert_lacks(service: &str, file: &str) {
    let report = Recording::of(&[service]).report(&[]);
    let names: Vec<_> = frames(&report).into_iter().map(|(name, _)| name).collect();
    assert_eq!(names, ["main", "depot::outer_step"]);
    let tells = |notice: &String| notice.contains(file) && notice.contains("--debug-dir");
    assert!(report.notices.iter().any(tells), "{:?}", report.notices);
}

fn with_debug_dir(scratch: &Scratch, service: &str) -> Recording {
    Recording::with(&["--debug-dir", &directory(scratch, "debug")], &[service], |_| {})
}

fn move_to(scratch: &Scratch, from: &str, to: &str) {
    fs::rename(scratch.path(from), scratch.path(to)).unwrap();
}

#[test]
fn plain_or_compressed_in_the_program_or_its_debug_file() {
    for compression in ["none", "zlib-gnu", "zlib-gabi", "zstd"] {
        let scratch = Scratch::default();
        let service = build(&scratch, &[]);
        run(&scratch, &["objcopy", &format!("--compress-debug-sections={compression}"), &service]);
        assert_named(&Recording::of(&[&service]));
        scratch.copy(&service, "bin/service.debug");
        run(&scratch, &["strip", &service]);
        assert_named(&Recording::of(&[&service]));
    }
}

#[test]
fn split_into_dwo_files_where_they_were_built_or_in_a_debug_directory() {
    for flags in [
        &["-gdwarf-4"][..],
        &["-gdwarf-5"],
        &["-gdwarf-5", "-fdebug-types-section", "-ffunction-sections", "-gz=zlib-gnu"],
    ] {
        let scratch = Scratch::default();
        let service = build(&scratch, &[flags, &["-gsplit-dwarf"]].concat());
        assert_named(&Recording::of(&[&service]));
        move_to(&scratch, "build", "debug");
        assert_named(&with_debug_dir(&scratch, &service));
    }
}

#[test]
fn split_into_a_package_beside_the_program_or_in_a_debug_directory() {
    // The packager of binutils knows only DWARF 4, and that of LLVM 14 never finishes on gcc's DWARF 5.
    for (compiler, version, packager) in
        [("g++", "-gdwarf-4", "dwp"), ("clang++", "-gdwarf-5", "llvm-dwp")]
    {
        let scratch = Scratch::default();
        let service = build_by(compiler, &scratch, &[version, "-gsplit-dwarf"]);
        run(&scratch, &[packager, "main.dwo", "steps.dwo", "-o", "../bin/service.dwp"]);
        run(&scratch, &["rm", "main.dwo", "steps.dwo"]);
        assert_named(&Recording::of(&[&service]));
        move_to(&scratch, "bin/service.dwp", "debug/service.dwp");
        scratch.copy(&service, "debug/service.debug");
        run(&scratch, &["strip", &service]);
        assert_named(&with_debug_dir(&scratch, &service));
    }
}

#[test]
fn a_dwo_file_that_is_stale_or_no_file_is_not_read_and_the_trace_says_so() {
    let scratch = Scratch::default();
    let service = build(&scratch, &["-gsplit-dwarf"]);
    move_to(&scratch, "build/main.dwo", "bin/main.dwo");
    scratch.copy(scratch.path("bin/main.dwo"), "build/steps.dwo");
    run(&scratch, &["mkfifo", "../bin/steps.dwo"]);
    assert_lacks(&service, "build/steps.dwo");
}

#[test]
fn with_any_section_damaged_the_functions_keep_their_names() {
    let scratch = Scratch::default();
    let intact = build(&scratch, &[]);
    let noise: Vec<u8> = (0..4096_u32).map(|index| (index * index % 251) as u8).collect();
    fs::write(scratch.path("build/noise"), noise).unwrap();
    for section in ["info", "abbrev", "aranges", "line", "rnglists"] {
        let (update, damaged) = (format!(".debug_{section}=noise"), scratch.path("bin/damaged"));
        run(&scratch, &["objcopy", "--update-section", &update, &intact, &damaged]);
        let report = Recording::of(&[&damaged]).report(&[]);
        let names: Vec<_> = frames(&report).into_iter().map(|(name, _)| name).collect();
        assert!(names.starts_with(&["main", "depot::outer_step"]), "{section}: {names:?}");
    }
}

#[test]
fn linked_files_are_found_in_the_root_of_the_target() {
    let (split, shared) = (Scratch::default(), Scratch::default());
    let services = [build(&split, &["-gsplit-dwarf"]), build(&shared, &[])];
    dwz(&shared, &services[1], &shared.path("build/shared.debug"), &[]);
    for (scratch, service) in [&split, &shared].into_iter().zip(&services) {
        // Only the target sees the files at the path that its DWARF names.
        move_to(scratch, "build", "elsewhere");
        let (from, to) = (scratch.path("elsewhere"), directory(scratch, "build"));
        let script = r#"mount --bind "$1" "$2" && exec "$0""#;
        let mut target =
            Running::target(&["unshare", "--mount", "sh", "-c", script, service, &from, &to]);
        let daemon = Daemon::exact(&target.pid());
        let truth = target.step();
        assert_eq!(frames(&daemon.report(&[])), true_frames(&truth));
    }
}

#[test]
fn shared_by_dwz_through_a_relative_link() {
    for (version, options) in [("-gdwarf-4", &[][..]), ("-gdwarf-5", &["--dwarf-5"])] {
        let scratch = Scratch::default();
        let service = build(&scratch, &[version]);
        dwz(&scratch, &service, "../build/shared.debug", options);
        assert_named(&Recording::of(&[&service]));
    }
}

#[test]
fn shared_by_dwz_in_a_debug_directory_though_the_link_leads_nowhere() {
    let scratch = Scratch::default();
    let service = build(&scratch, &[]);
    dwz(&scratch, &service, "/usr/lib/debug/.dwz/depot/shared.debug", &[]);
    // This has the right name, but not the right build ID.
    scratch.copy(program("names.debug"), "bin/shared.debug");
    assert_lacks(&service, "/usr/lib/debug/.dwz/depot/shared.debug");

    scratch.copy(&service, "debug/service.debug");
    run(&scratch, &["strip", &service]);
    let mut place = "build/shared.debug".to_owned();
    let by_id = crate::names::build_id_path(&scratch.path(&place));
    for next in ["shared.debug", ".dwz/depot/shared.debug", &by_id] {
        move_to(&scratch, &place, &format!("debug/{next}"));
        place = format!("debug/{next}");
        assert_named(&with_debug_dir(&scratch, &service));
    }
}

#[test]
fn a_linked_file_past_the_allowance_is_not_inflated() {
    let (split, shared) = (Scratch::default(), Scratch::default());
    let services = [build(&split, &["-gsplit-dwarf"]), build(&shared, &[])];
    dwz(&shared, &services[1], "../build/shared.debug", &[]);
    let linked =
        [(&split, "steps.dwo", ".debug_loc.dwo"), (&shared, "shared.debug", ".debug_ranges")];
    for ((scratch, file, section), service) in linked.into_iter().zip(&services) {
        run(scratch, &["truncate", "--size=160M", "zeros"]);
        run(scratch, &["objcopy", "--add-section", &format!("{section}=zeros"), file]);
        run(scratch, &["objcopy", "--compress-debug-sections=zlib-gnu", file]);
        let cgroup = Cgroup::with_limit("linked-file", 128 << 20);
        let mut target = Running::target(&[service]);
        let daemon = Daemon::exact(&target.pid());
        cgroup.add(&daemon.process.pid());
        target.step();
        let report = daemon.report(&[]);
        assert_eq!(frames(&report).last(), Some(&("depot::outer_step", None)));
        let tells = |notice: &String| notice.contains("Raise that limit");
        assert!(report.notices.iter().any(tells), "{:?}", report.notices);
    }
}
