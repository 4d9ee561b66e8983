//! Java frames, on real JVMs with no flags that help.

use std::process::Command;

use memtrace_tests::{
    Daemon, Recording, Report, Running, Sample, Source, Truth, arch, command, program, text,
    with_stolen_time,
};

const FONT: &str = "/usr/share/fonts/truetype/dejavu/DejaVuSans.ttf";
/// In JDK 25 the native function ends in a jump, and leaves no frame.
const UNSAFE: &str = "Unsafe_AllocateMemory|allocateMemory0;os::malloc";
/// How many of each thing Leaks.java keeps.
const COUNT: u64 = 50;

pub(crate) fn tool(release: u32, name: &str) -> String {
    match release {
        17 => format!("/usr/lib/jvm/java-17-openjdk-{}/bin/{name}", arch::DEBIAN),
        _ => program(&format!("openjdk-{release}/bin/{name}")),
    }
}

fn words(release: u32, flags: &[&str], arguments: &[&str]) -> Vec<String> {
    let classes = program("java");
    let path = format!("-Djava.library.path={classes}");
    let java = tool(release, "java");
    let words = [
        &[&*java],
        flags,
        &["-Djava.awt.headless=true", &path, "-cp", &classes, "app.Leaks"],
        arguments,
    ];
    words.concat().into_iter().map(str::to_owned).collect()
}

fn borrowed(words: &[String]) -> Vec<&str> {
    words.iter().map(String::as_str).collect()
}

pub(crate) fn leaks(release: u32, flags: &[&str], arguments: &[&str]) -> Command {
    command(&borrowed(&words(release, flags, arguments)))
}

pub(crate) fn start(command: Command) -> Running {
    let mut jvm = Running::start(command);
    jvm.read_until("ready");
    jvm
}

/// Whether the folded stack holds one of these, which `|` separates.
fn has_part(sample: &Sample, parts: &str) -> bool {
    parts.split('|').any(|part| sample.stack.join(";").contains(part))
}

/// Linking classes allocates under the same methods, so a native function is named too.
fn bytes(report: &Report, method: &str, native: &str) -> u64 {
    let samples =
        report.samples.iter().filter(|sample| sample.has(method) && has_part(sample, native));
    samples.map(|sample| sample.value).sum()
}

fn java_frames(sample: &Sample) -> Vec<String> {
    let frames = sample.frames.iter().rev().filter(|frame| frame["kind"] == "java");
    frames
        .map(|frame| {
            format!(
                "at {} {}",
                frame["function"].as_str().unwrap(),
                frame["line"].as_u64().unwrap_or(0)
            )
        })
        .collect()
}

#[track_caller]
fn assert_all_found(report: &Report, truth: &Truth, output: &[&str]) {
    for (method, native) in [
        ("app.Leaks.directBuffer", UNSAFE),
        ("app.Leaks.unsafeMemory", UNSAFE),
        ("app.Leaks.jni", "forget_block"),
        ("app.Leaks.inlined", "forget_block"),
    ] {
        assert_eq!(
            bytes(report, method, native),
            truth.0[method],
            "{method}: {:?}",
            report.notices
        );
    }
    assert_eq!(bytes(report, "library.Buffers.take", UNSAFE), COUNT * 4096);
    // zlib.h gives 7 KiB for inflating, before its window, and 256 KiB and a little for deflating.
    assert!(
        (7000..45_000).contains(&(bytes(report, "app.Leaks.inflater", "Inflater_init") / COUNT))
    );
    assert!(
        (262_144..400_000)
            .contains(&(bytes(report, "app.Leaks.deflater", "Deflater_init") / COUNT))
    );

    let leaked = |sample: &&Sample| sample.has("app.Leaks.inlined") && sample.has("forget_block");
    let sample = report.samples.iter().find(leaked).unwrap();
    let thrown: Vec<&str> =
        output.iter().copied().filter(|line| line.starts_with("at app.")).collect();
    assert_eq!(java_frames(sample)[1..], thrown);
    let order = [
        "JavaMain",
        "app.Leaks.main",
        "app.Leaks.callBack",
        "call_java",
        "app.Leaks.calledBack",
        "app.Leaks.leak",
        "forget_block",
    ];
    assert!(sample.passes_through(&order) && sample.truncated.is_none(), "{:?}", sample.stack);
    for sample in report.samples.iter().filter(leaked) {
        assert_eq!(java_frames(sample)[1..], thrown);
    }
}

/// A JVM that is starting, with a large heap that it commits at once.
fn from_cold_code(release: u32) {
    let words = words(release, &["-XX:+UseG1GC", "-Xms1g"], &["cold"]);
    let recording = Recording::with(&["--sample", "exact"], &borrowed(&words), |_| {});
    let output = text(&recording.output.stdout);
    assert_all_found(&recording.report(&[]), &recording.truth, &output.lines().collect::<Vec<_>>());

    let all = recording.report(&["--metric", "alloc_objects"]);
    assert!(all.whole_share() > 0.99, "{:?}", all.notices);
    assert!(all.samples.iter().any(|sample| {
        has_part(sample, "G1")
            && !sample.has("JavaMain")
            && java_frames(sample).is_empty()
            && sample.truncated.is_none()
    }));
    assert!(recording.report(&["--metric", "mapped_space"]).total < 300 << 20);
}

/// A JVM that has run for long enough to have compiled it all. `-Xbatch` only makes sure of that.
fn from_hot_code(release: u32, option: &[&str], adjust: fn(&mut Command)) {
    let mut command = leaks(release, &["-Xbatch"], &["hot"]);
    adjust(&mut command);
    let mut jvm = start(command);
    let daemon = Daemon::start(&jvm.pid(), &[option, &["--max-overhead", "none"]].concat());
    let truth = jvm.step();
    assert_all_found(&daemon.report(&[]), &truth, &borrowed(&jvm.lines));
    assert!(daemon.status().contains(&format!("JDK {release} (HotSpot")), "{}", daemon.status());
}

fn through_the_font_scaler(release: u32) {
    let mut jvm = start(leaks(release, &[], &["fonts", FONT]));
    let daemon = Daemon::exact(&jvm.pid());
    jvm.step();
    let report = daemon.report(&[]);
    assert!(bytes(&report, "app.Leaks.fonts", "Java_sun_font_FreetypeFontScaler") > COUNT * 5000);
    let in_freetype = |sample: &&Sample| has_part(sample, "FT_");
    assert!(report.samples.iter().filter(in_freetype).all(|sample| sample.has("app.Leaks.fonts")));
}

fn in_cpu_samples(release: u32) {
    let mut jvm = start(leaks(release, &[], &["spin"]));
    let daemon = Daemon::start(&jvm.pid(), &["--cpu-hz", "499"]);
    let (truth, stolen) = with_stolen_time(&jvm.pid(), || jvm.step());
    let report = daemon.report(&["--metric", "cpu"]);
    report.assert_near_or_above(&truth, 0.15, stolen);
    let whole = report.samples.iter().filter(|sample| sample.truncated.is_none());
    for sample in whole.filter(|sample| sample.has("java.lang.Integer.toString")) {
        assert!(
            sample.passes_through(&["app.Leaks.main", "java.lang.Integer.toString"]),
            "{:?}",
            sample.stack
        );
    }
}

macro_rules! on {
    ($($name:ident: $release:literal),*) => {$(
        mod $name {
            #[test]
            fn leaks_are_named_from_cold_code() {
                crate::java::from_cold_code($release);
            }

            #[test]
            fn leaks_are_named_from_hot_code() {
                crate::java::from_hot_code($release, &["--sample", "exact"], |_| {});
            }

            #[test]
            fn fonts_are_named_through_the_scaler() {
                crate::java::through_the_font_scaler($release);
            }

            #[test]
            fn cpu_time_goes_to_its_method() {
                crate::java::in_cpu_samples($release);
            }
        }
    )*};
}

on!(jdk_8: 8, jdk_17: 17, jdk_25: 25);

mod slow {
    on!(jdk_11: 11, jdk_21: 21);
}

#[test]
fn leaks_are_named_through_the_gate_with_jemalloc_preloaded() {
    from_hot_code(17, &["--gate"], |java| _ = java.env("LD_PRELOAD", "libjemalloc.so.2"));
}

#[test]
fn a_jvm_in_namespaces_of_its_own_is_named_too() {
    let words = words(17, &[], &["cold"]);
    let unshare = ["unshare", "--pid", "--fork", "--kill-child", "--mount-proc"];
    let mut jvm = start(command(&[&unshare[..], &borrowed(&words)].concat()));
    let mut daemon = Daemon::exact(&jvm.pid());
    daemon.process.read_until("(java)");
    let truth = jvm.step();
    assert_all_found(&daemon.report(&[]), &truth, &borrowed(&jvm.lines));
}
